"""What an attempt asks of a host."""

from __future__ import annotations

from typing import NamedTuple

CORE = 1000
"""Cores are counted in thousandths, so that fractions add up exactly."""


class Request(NamedTuple):
    cores: int = CORE
    """Zero or less counts back from the host's total."""
    mem: int = 0
    gpus: int = 0
    uses: tuple[tuple[str, int], ...] = ()
    exclusive: bool = False
    reserve: bool = False
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    labels: frozenset[str] = frozenset()
    local: bool = False
    time: float = 0
    """The seconds that its host must have left."""
    resumes: bool = False
    """It has a checkpoint, so its time need not fit."""
    nodes: int = 1
    """On how many hosts it takes all this at once. Units of named limits are taken only once."""
    first: Request | None = None
    """What it takes on the first of them instead."""
    only: tuple[int, ...] = ()
    """The ids of the hosts that have its inputs, if it may not be stolen from those. Set by the core."""
    outfit: str = ""
    """A name for the software that it needs, which a host may be busy getting."""

    def share(self, rank: int) -> Request:
        """What one member of a multi-node task asks of its host."""
        own = self.first if self.first and not rank else self
        return own._replace(uses=() if rank else self.uses, time=self.time, nodes=self.nodes, first=None)
