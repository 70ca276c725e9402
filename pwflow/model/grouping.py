"""Groups tasks into the few rules that views show: one for each line of the workflow that declares any."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from os.path import splitext

_MANY_FAMILIES = 100
_MOST_RULES = 200
_OTHERS = "(others)"


class Grouping:
    """Numbers the rules as tasks are added. `labels` has the name to show for each."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.labels: list[str] = []
        self.by_name: set[int] = set()
        """The rules that stand for names of one shape, such as `out/*.txt`, and not for one line."""

    def add(self, families: Sequence[Hashable], labels: Sequence[str], named: Container[str] = ()) -> list[int]:
        """Return each task's rule. Its family tells its line, and its label is its pattern or else its name.

        A label that is among the `named` is the name of a rule.
        """
        members: dict[Hashable, list[str]] = {}
        for family, label in zip(families, labels, strict=True):
            members.setdefault(family, []).append(label)
        # A generated workflow may have a line for each task.
        is_crowded = len(members) + len(self.labels) > _MANY_FAMILIES
        numbers = {}
        for family, names in members.items():
            if is_crowded and len(names) == 1 and family not in self._numbers and names[0] not in named:
                numbers[family] = self._number(_shape(names[0]), None)
            else:
                numbers[family] = self._number(family, names)
        return [numbers[family] for family in families]

    def _number(self, key: Hashable, names: list[str] | None) -> int:
        if key not in self._numbers and len(self.labels) >= _MOST_RULES:
            key, names = _OTHERS, None
        if key not in self._numbers:
            self._numbers[key] = len(self.labels)
            if names is None:
                self.by_name.add(len(self.labels))
            self.labels.append(str(key) if names is None else common_pattern(names))
        return self._numbers[key]


def _shape(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return (folder + slash) * bool(slash) + "*" + splitext(name)[1]


def common_pattern(names: Sequence[str]) -> str:
    """`out/*.txt` for `out/a1.txt` and `out/a2.txt`. The star stands for whole words."""
    distinct = list(set(names))
    if len(distinct) == 1:
        return distinct[0]
    start = _common_start(distinct)
    end = _common_start([name[len(start) :][::-1] for name in distinct])
    if start or end:
        return f"{start}*{end[::-1]}"
    stems = {name.rstrip("0123456789") for name in distinct}
    return stems.pop() + "*" if len(stems) == 1 else f"{min(distinct)}, ..."


def _common_start(names: list[str]) -> str:
    start, last = min(names), max(names)
    while not last.startswith(start) or start[-1:].isalnum():
        start = start[:-1]
    return start
