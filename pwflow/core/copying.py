"""Policies that start copies of a task together with it. `demand` is its cores times its expected seconds."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple, Protocol

from pwflow.core.state import Node

MOST_COPIES = 3


class FromTheStart(Protocol):
    def copies(self, node: Node, demand: float, load: float) -> int:
        """Besides the first attempt. `load` is the share of the cores that are busy."""


class Small(NamedTuple):
    threshold: float

    def copies(self, node: Node, demand: float, load: float) -> int:
        return int(demand < self.threshold)


class Table(NamedTuple):
    """Each row holds from its load on, and each column from its demand on. Both start at 0."""

    loads: tuple[float, ...]
    demands: tuple[float, ...]
    rows: tuple[tuple[int, ...], ...]

    def cell(self, demand: float, load: float) -> tuple[int, int]:
        return bisect_right(self.loads, load) - 1, bisect_right(self.demands, demand) - 1

    def copies(self, node: Node, demand: float, load: float) -> int:
        row, column = self.cell(demand, load)
        return self.rows[row][column]
