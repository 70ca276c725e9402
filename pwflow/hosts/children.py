"""Running one of pwflow's own modules as a child process."""

from __future__ import annotations

import os
import sys

# The current folder leaves the path, so that a user's `random.py` is never taken for the real one.
_START = "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; from {} import main; main()"


def child_command(module: str) -> list[str]:
    """Calls the module's `main`. Arguments may follow."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [sys.executable, "-c", _START.format(module), root]
