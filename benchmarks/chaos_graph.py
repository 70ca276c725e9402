"""The workflow that `chaos` builds, and the comparison of two builds of it."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.measure import PWFLOW

# Every task appends to its outputs by name, piece by piece, and each piece holds a checksum of all its inputs.
# So a half-written file or a second writer shows in everything downstream.
_WORKFLOW = """
import os, time, zlib

SAMPLES = [m.s for m in match("in/{s}")]

def slowly(reads, *writes):
    appends = "".join(f'echo "$sum $piece" >> {path}; ' for path in writes)
    return (
        f'echo {{task}} >> ../ledger; sum=$(cat {reads} | cksum); '
        f'for piece in 1 2 3 4; do {appends}sleep $CHAOS_PAUSE; done'
    )

def in_python(t):
    with open("../ledger", "a") as ledger:
        print(t.name, file=ledger)
    paths = [path for each in t.input for path in (glob(f"{each}*") if each.endswith("/") else [each])]
    total = zlib.crc32(b"".join(open(path, "rb").read() for path in paths))
    for piece in range(4):
        with open(t.output, "a") as out:
            print(total, piece, file=out)
        time.sleep(float(os.environ["CHAOS_PAUSE"]))

for n, s in enumerate(SAMPLES):
    file(f"out/{s}.raw", f"in/{s}", slowly("{input}", "{output}"), temp=True)
    file([f"out/{s}.left", f"out/{s}.right"], f"out/{s}.raw", slowly("{input}", "{output[0]}", "{output[1]}"),
         atomic=n % 4 == 0)
    file(f"out/{s}.parts/", f"out/{s}.left", slowly("{input}", "{output}/$piece", "{output}/all"), atomic=n % 4 == 1)
    file(f"out/{s}.mixed", [f"out/{s}.parts/", f"out/{s}.right"], in_python, atomic=n % 4 == 2, temp=n % 5 == 0)
    file(f"out/{s}.done", f"out/{s}.mixed", slowly("{input}", "{output}"), atomic=n % 4 == 3)

GROUPS = len(SAMPLES) // 5
for n in range(GROUPS):
    file(f"out/group{n}", expand("out/{s}.done", s=SAMPLES[n::GROUPS]), slowly("$(cat {input_list})", "{output}"))
file("out/total", [f"out/group{n}" for n in range(GROUPS)], in_python)
task("default", "out/total")
"""


def task_count(samples: int) -> int:
    return 5 * samples + samples // 5 + 1


def _lay_out(folder: Path, samples: int, version: str) -> list[str]:
    (folder / "in").mkdir(parents=True, exist_ok=True)
    (folder / "Workflowfile").write_text(_WORKFLOW)
    names = [f"s{number:03}" for number in range(samples)]
    for name in names:
        (folder / "in" / name).write_text(f"{version} {name}\n")
    return names


def _build(folder: Path, *arguments: str) -> None:
    subprocess.run(["env", "CHAOS_PAUSE=0", PWFLOW, "-s", *arguments], cwd=folder, check=True)
    (folder.parent / "ledger").write_text("")


def build_serially(folder: Path, samples: int) -> None:
    _lay_out(folder, samples, "new")
    _build(folder, "-j1")


def prepare(folder: Path, samples: int) -> None:
    """Every task has to run: a third for the first time, a third over old outputs, and a third after their deletion."""
    names = _lay_out(folder, samples, "old")
    _build(folder, *(f"out/{name}.done" for name in names[1::3] + names[2::3]))
    for name in names[2::3]:
        shutil.rmtree(folder / "out" / f"{name}.parts")
        for path in (folder / "out").glob(f"{name}.*"):
            path.unlink()
    _lay_out(folder, samples, "new")


def contents(folder: Path) -> dict[str, bytes | None]:
    """All that is under out/, but for what killed attempts wrote, which is kept on purpose."""
    paths = {str(path.relative_to(folder)): path for path in (folder / "out").rglob("*")}
    return {name: None if path.is_dir() else path.read_bytes() for name, path in paths.items() if "._fail_" not in name}
