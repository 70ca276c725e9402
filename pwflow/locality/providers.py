"""Providers answer one question: which hosts store these files?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Written(NamedTuple):
    path: str
    host: str


class Provider(Protocol):
    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        """The hosts of each file, in order. It is called off the master's loop, so it may take its time."""


class WritingHost:
    """A file is where it was written: on that host's disk, or at least in its page cache."""

    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        return [[file.host] for file in files]
