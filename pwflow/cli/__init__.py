"""The command line: flags, settings and exit status."""

import os
import sys


def _guard_against_pythonpath() -> None:
    """A user's `signal.py` on PYTHONPATH would take the place of Python's. This runs before our first import of any."""
    folders = {os.path.abspath(folder) for folder in os.environ["PYTHONPATH"].split(":")}.intersection(sys.path)
    names = (name for folder in folders if os.access(folder + "/.", os.R_OK) for name in os.listdir(folder))
    if any(name.removesuffix(".py") in sys.stdlib_module_names for name in names):
        path, sys.path[:] = sys.path[:], sorted(sys.path, key=folders.__contains__)
        from pwflow.remote.python.isolation import protect

        sys.path[:] = path
        protect()


if "PYTHONPATH" in os.environ:
    _guard_against_pythonpath()
