"""Providers answer one question: which hosts store these files?"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Written(NamedTuple):
    path: str
    host: str
    """Empty for a file that this run has not written."""


class Provider(Protocol):
    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        """The hosts of each file, in order. It is called off the master's loop, so it may take its time."""

    def close(self) -> None:
        """Ends whatever it has started, so that no call of `locate` is left waiting."""


class WritingHost:
    """A file is where it was written: on that host's disk, or at least in its page cache."""

    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        return [[file.host] for file in files]

    def close(self) -> None:
        pass


def choose_provider(command: Sequence[str], is_gfarm: bool) -> Provider:
    if not (command or is_gfarm):
        return WritingHost()
    from pwflow.locality.piped import PipedProvider

    # In a process of its own, libgfarm can hang or crash without harm to the master.
    return PipedProvider(command or [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "gfwhere_pipe.py")])
