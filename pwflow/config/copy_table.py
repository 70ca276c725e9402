"""The policies of `--speculate` that start copies together with a task, and the file that holds a learned one."""

from __future__ import annotations

import os
from bisect import bisect_right
from contextlib import suppress
from math import inf
from typing import NamedTuple

from pwflow.config.yamlfile import Node, load_yaml
from pwflow.errors import PwflowError

FORMAT = 1
USUAL_NAME = "speculation.yml"
MOST_COPIES = 3


class CopyIfSmall(NamedTuple):
    """One copy of each task whose demand, its cores times its expected seconds, is below the threshold."""

    threshold: float

    def copies(self, task: int, demand: float, load: float) -> int:
        return int(demand < self.threshold)


class CopyTable(NamedTuple):
    """How many copies to start. Each row holds from its load on, and each column from its demand on, starting at 0."""

    loads: tuple[float, ...]
    demands: tuple[float, ...]
    rows: tuple[tuple[int, ...], ...]

    def cell(self, demand: float, load: float) -> tuple[int, int]:
        return bisect_right(self.loads, load) - 1, bisect_right(self.demands, demand) - 1

    def copies(self, task: int, demand: float, load: float) -> int:
        row, column = self.cell(demand, load)
        return self.rows[row][column]


def policy_from_the_start(speculate: str | None) -> CopyIfSmall | CopyTable | None:
    """The policy that a checked value of the setting names. It is None for `late`."""
    kind, _, value = (speculate or "").partition(":")
    if kind == "learned":
        return read_table(os.path.expanduser(value or USUAL_NAME))
    return CopyIfSmall(float(value)) if kind == "small" else None


def read_table(path: str) -> CopyTable:
    if not os.path.exists(path):
        raise PwflowError(f"there is no table {path} for `learned`; pwflow --simulate --train {path} makes one")
    document = load_yaml(path)
    fields = document.fields(("format", "demand_from", "load_from"), "key")
    if len(fields) < 3:
        raise document.error("a table needs 'format', 'demand_from' and 'load_from'")
    if fields["format"].text("format") != str(FORMAT):
        raise fields["format"].error(f"only format {FORMAT} is known; use a newer pwflow")
    rows = fields["load_from"].value
    if not isinstance(rows, dict):
        raise fields["load_from"].error("load_from: expected a line 'LOAD: [COPIES, ...]' for each load")
    loads = _edges([Node(load, row.place) for load, row in rows.items()], fields["load_from"])
    demands = _edges(_items(fields["demand_from"]), fields["demand_from"])
    for row in rows.values():
        if len(_items(row)) != len(demands) or any(_number(cell) not in range(MOST_COPIES + 1) for cell in _items(row)):
            raise row.error(f"expected {len(demands)} numbers of copies, each from 0 to {MOST_COPIES}")
    return CopyTable(loads, demands, tuple(tuple(int(_number(cell)) for cell in _items(row)) for row in rows.values()))


def _items(node: Node) -> list[Node]:
    if not isinstance(node.value, list):
        raise node.error("expected a list of numbers")
    return node.value


def _number(node: Node) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(node.text("a number"))) < inf:
            return number
    raise node.error(f"{node.value!r} is not a number of 0 or more")


def _edges(nodes: list[Node], whole: Node) -> tuple[float, ...]:
    edges = tuple(map(_number, nodes))
    if edges[:1] != (0,) or list(edges) != sorted(set(edges)):
        raise whole.error("these must start at 0, and rise")
    return edges


def show_table(table: CopyTable) -> str:
    rows = (f"  {load:<4g}: {list(row)}\n" for load, row in zip(table.loads, table.rows, strict=True))
    return (
        f"# A policy for --speculate learned, made by pwflow. It may be edited.\nformat: {FORMAT}\n"
        "# A column for each demand: a task's cores times its expected seconds.\n"
        f"demand_from: [{', '.join(f'{demand:g}' for demand in table.demands)}]\n"
        f"# A row for each share of busy cores, with the copies to start besides the task.\nload_from:\n{''.join(rows)}"
    )
