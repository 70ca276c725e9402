"""The settings that the core's decisions depend on."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pwflow.core.copying import FromTheStart


class Policy(NamedTuple):
    queue: str = "critical"
    on_failure: str = "wait"
    host_failures: int = 2
    limits: tuple[tuple[str, int], ...] = ()
    affinity: bool = True
    steal: bool = True
    lookahead: bool = False
    speculate: bool = False
    from_the_start: FromTheStart | None = None
    """Without it, speculation copies what is late."""
