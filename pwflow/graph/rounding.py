"""Resources as a task is told them: whole numbers, rounded up."""

from __future__ import annotations

from pwflow.graph.resources import CORE


def whole_cores(thousandths: int) -> int:
    return -(-thousandths // CORE)


def whole_mib(size: int) -> int:
    return -(-size >> 20)
