"""Finding the programs and the other Pythons that tests run."""

from __future__ import annotations

import glob
import os
import shutil
import subprocess


def find_program(program: str) -> str | None:
    """Also looks in `sbin`, which an ordinary user's PATH lacks."""
    return shutil.which(program) or shutil.which(program, path="/usr/local/sbin:/usr/sbin:/sbin")


def find_python38() -> str | None:
    """The interpreter itself, not a shim: a login has no pyenv set up."""
    if chosen := os.environ.get("PWFLOW_TEST_PYTHON38"):
        if found := _as_python38(chosen):
            return found
        raise RuntimeError(f"PWFLOW_TEST_PYTHON38 is {chosen}, which does not run as Python 3.8")
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    candidates = [os.path.join(folder, "python3.8") for folder in os.get_exec_path()]
    candidates += sorted(glob.glob(os.path.join(glob.escape(pyenv), "versions/3.8*/bin/python3.8")))
    return next(filter(None, map(_as_python38, candidates)), None)


def _as_python38(program: str) -> str | None:
    script = "import sys; print(sys.executable if sys.version_info[:2] == (3, 8) else '')"
    try:
        result = subprocess.run([program, "-c", script], capture_output=True, text=True)
    except OSError:
        return None
    return result.stdout.strip() or None
