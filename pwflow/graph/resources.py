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
