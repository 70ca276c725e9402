"""The settings that the core's decisions depend on."""

from __future__ import annotations

from typing import NamedTuple


class Policy(NamedTuple):
    queue: str = "critical"
    on_failure: str = "wait"
    host_failures: int = 2
    limits: tuple[tuple[str, int], ...] = ()
    affinity: bool = True
    steal: bool = True
    lookahead: bool = False
