"""Installs the checkout into its .venv/, for environment.sh. The argument is `run`, or `dev` for the test tools too.

A stamp is written last, so a set-up that was interrupted is redone. A .venv/ that the user made is never emptied.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
LOCK = VENV / "pwflow.lock"
OURS = VENV / "pwflow.made"


def say(message: str) -> None:
    print(f"pwflow: {message}", file=sys.stderr, flush=True)


def take_lock() -> int:
    lock = os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is setting up {VENV}")
            fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def run(lock: int, python: str | Path, *arguments: str) -> None:
    # `compat` makes the install a plain path entry; the default import hook would slow every start.
    env = {**os.environ, "PIP_CONFIG_SETTINGS": "editable_mode=compat", "PIP_USER": "0"}
    # The child shares the lock, in case it outlives this process.
    subprocess.run([python, "-I", *arguments], cwd=ROOT, env=env, pass_fds=[lock], check=True)


def empty_venv() -> None:
    for path in set(VENV.iterdir()) - {LOCK, OURS}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def set_up(kind: str) -> None:
    VENV.mkdir(exist_ok=True)
    lock = take_lock()
    place = os.fsencode(ROOT) + b"\0"
    wanted = place + (ROOT / "pyproject.toml").read_bytes()
    stamps = {name: VENV / f"pwflow-{name}.stamp" for name in ("run", "dev")}
    found = {name: path.read_bytes() for name, path in stamps.items() if path.exists() and PYTHON.exists()}
    if found.get(kind) == wanted:
        return
    say(f"setting up {VENV}; this is done once, and again when pyproject.toml changes")
    for path in stamps.values():
        path.unlink(missing_ok=True)
    if set(VENV.iterdir()) == {LOCK}:
        OURS.touch()
    if not OURS.exists():
        run(lock, PYTHON, "-m", "ensurepip")
    elif not found.get("run", b"").startswith(place):
        empty_venv()
        run(lock, sys.executable, "-m", "venv", str(VENV))
    project = ".[dev]" if kind == "dev" else "."
    run(lock, PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", project)
    # Where Python is told to write no bytecode, every start would compile the whole package.
    run(lock, PYTHON, "-m", "compileall", "-qq", "pwflow")
    for name in {"run", kind}:
        stamps[name].write_bytes(wanted)


if __name__ == "__main__":
    try:
        set_up(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError:
        say(f"could not set up {VENV}, for the reason above. pip must be able to reach a package index.")
        sys.exit(2)
    except OSError as error:
        say(f"could not set up {VENV}: {error}")
        sys.exit(2)
