"""Runs the same steps under GNU make and under pwflow, each by the name `make`, and compares all that can be seen."""

import os
import re
import shutil
import subprocess
import textwrap
import time
from functools import cache
from pathlib import Path

import pytest

from tests.project import PWFLOW

_AN_HOUR = 3600


def link_named_make(folder, program=PWFLOW):
    """Returns an environment in which `make` is that program."""
    folder.mkdir(exist_ok=True)
    (folder / "make").unlink(missing_ok=True)
    (folder / "make").symlink_to(program)
    return {"PATH": f"{folder}:/usr/bin:/bin", "HOME": "/nonexistent", "LC_ALL": "C.UTF-8"}


@cache
def gnu_make():
    """The reference is conda-forge's make 4.4.1."""
    path = Path(os.environ.get("PWFLOW_TEST_MAKE") or Path(__file__).parents[3] / ".venv-make", "bin/make")
    if not path.exists():
        pytest.skip("needs GNU make 4.4.1: micromamba create -p ./.venv-make -c conda-forge make=4.4.1")
    return str(path)


def observe(tmp_path, program, makefile, steps, files):
    """`files` names files from the oldest to the newest, or maps them to their content. A step is a line of shell.

    Returns what each step showed, and then the files.
    """
    work = tmp_path / "work"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    contents = dict.fromkeys(files.split(), "") if isinstance(files, str) else files
    if makefile is not None:
        contents = {"Makefile": makefile, **contents}
    long_ago = int(time.time()) - _AN_HOUR
    for age, (name, text) in enumerate(contents.items()):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(text if isinstance(text, bytes) else _with_tabs(text).encode())
        os.utime(work / name, (long_ago + age, long_ago + age))
    env, seen = link_named_make(tmp_path / "bin", program), []
    for step in steps:
        done = subprocess.run(
            ["/bin/sh", "-c", step], cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        out, err = (stream.decode(errors="surrogateescape") for stream in (done.stdout, done.stderr))
        seen.append({"step": step, "status": done.returncode, "out": _in_fixed_order(out), "err": err})
    paths = sorted(path for path in work.rglob("*") if path.is_file() and ".pwflow" not in path.parts)
    changed = {str(path.relative_to(work)): path.stat().st_mtime > long_ago + _AN_HOUR / 2 for path in paths}
    return [*seen, {name: (is_new, (work / name).read_bytes()) for name, is_new in changed.items()}]


def _with_tabs(text):
    """A `>` at the start of a line stands for a tab."""
    return re.sub(r"(?m)^> ?", "\t", textwrap.dedent(text).lstrip("\n"))


def _in_fixed_order(out):
    """make removes intermediate files in the order of its hash table."""
    return re.sub(r"(?m)^rm ([^-].*)$", lambda found: "rm " + " ".join(sorted(found[1].split())), out)


def compare(tmp_path, makefile, steps=("make",), files=""):
    expected = observe(tmp_path, gnu_make(), makefile, steps, files)
    found = observe(tmp_path, PWFLOW, makefile, steps, files)
    for ours, makes in zip(found, expected, strict=True):
        assert ours == makes, f"\npwflow: {ours}\nmake:   {makes}\n{makefile}"
    return expected[:-1]


def case(name, makefile, *steps, files=""):
    return pytest.param(makefile, steps or ("make",), files, id=name)


def check(tmp_path, makefile, steps, files):
    seen = compare(tmp_path, makefile, steps, files)
    assert any(step["out"] or step["err"] or step["status"] for step in seen), "the case shows nothing"
