"""The control groups that the tests' daemons make, which no namespace takes with it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def remove_cgroups(name: str) -> None:
    for top in list(CGROUPS.rglob(name)):
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
