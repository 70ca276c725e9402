"""Chooses the wildcards of a path that fits a rule's pattern in several ways, as a_b_c fits {x}_{y}."""

from __future__ import annotations

import re
from itertools import pairwise, product
from types import CodeType

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of, show_name, with_home
from pwflow.remote.patterns import EXPANDED, Pattern
from pwflow.remote.view import Values

Wildcards = dict[str, str]


class SplitChooser:
    """Picks the split that the user meant, from the values that were given to `expand` and from the reader's own."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._calls_read = 0
        self._rows: dict[str, list[Wildcards]] = {}
        """For each path that `expand` has made, the values that it made it from."""
        self._values: set[tuple[str, str]] = set()
        """Each wildcard's name with each value that `expand` was given for it."""

    def candidates(self, pattern: Pattern, key: str) -> list[Wildcards]:
        """The ways in which the path fits the pattern. If `expand` made the path, only those with its values."""
        splits = pattern.splits(key)
        self._read_calls()
        rows = self._rows.get(key, ())
        given = [each for each in splits if any(_agrees(each, row) for row in rows)]
        return given or splits

    def choose(self, tasks: list[Task], reader_wildcards: Wildcards) -> Task | None:
        """Choose among tasks whose inputs can be had. Returns None if the choice matters and would be a guess."""
        tasks = [task for task in tasks if _has_params(task)] or tasks
        splits = [task.wildcards or {} for task in tasks]
        known = [
            sum(pair in self._values or pair in reader_wildcards.items() for pair in each.items()) for each in splits
        ]
        best = known.index(max(known))
        # Values that are known only in part confirm the usual, greedy split, but are too weak to overrule it.
        if known.count(known[best]) == 1 and (best == 0 or known[best] == len(splits[best])):
            return tasks[best]
        return tasks[0] if all(_do_the_same(tasks[0], task) for task in tasks[1:]) else None

    def _read_calls(self) -> None:
        for pattern, choices in EXPANDED[self._calls_read :]:
            self._values.update((name, value) for name, values in choices.items() for value in values)
            if len(pattern.names) > 1 and all(name in choices for name in pattern.names):
                for values in product(*[choices[name] for name in pattern.names]):
                    row = dict(zip(pattern.names, values, strict=True))
                    self._rows.setdefault(key_of(with_home(pattern.fill(row) or "."), self._root), []).append(row)
        self._calls_read = len(EXPANDED)


def in_doubt(key: str, tasks: list[Task]) -> PwflowError:
    first, second = (", ".join(f"{n}={v}" for n, v in (task.wildcards or {}).items()) for task in tasks[:2])
    name = list(tasks[0].wildcards or ())[-1]
    return PwflowError(
        f"'{show_name(key)}' fits this rule in more than one way: {first}; or {second}. Name the path with `expand`, "
        f"or narrow a wildcard with a regex, such as {{{name}:[A-Za-z0-9]+}}",
        tasks[0].place,
    )


def _agrees(split: Wildcards, row: Wildcards) -> bool:
    return split.items() <= row.items() or list(split.values()) == list(row.values())


def _has_params(task: Task) -> bool:
    """False if the task's `params` function fails, as it does when it looks up a sample that does not exist."""
    params = task.declaration.properties.params
    try:
        if callable(params):
            params(Values(task.wildcards or {}))
    except Exception:
        return False
    return True


def _do_the_same(one: Task, other: Task) -> bool:
    """True if two splits certainly give the same action on the same files."""
    if one.parts or other.parts or (one.makes, one.reads) != (other.makes, other.reads):
        return False
    run, properties = one.declaration.run, one.declaration.properties
    if callable(properties.params) or (callable(run) and _may_read_wildcards(run)):
        return False
    text = f"{run}{vars(properties)}"
    names = [name for name, value in (one.wildcards or {}).items() if value != (other.wildcards or {})[name]]
    return not any(re.search(rf"\{{(wildcards\.)?{name}\b", text) for name in names)


def _may_read_wildcards(action: object) -> bool:
    """False for a function that uses its `t` only to read attributes other than `wildcards`."""
    import dis

    code = getattr(action, "__code__", None)
    if not isinstance(code, CodeType) or not code.co_argcount or code.co_varnames[0] in code.co_cellvars:
        return True
    steps = list(dis.get_instructions(code))
    for step, following in pairwise(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and code.co_varnames[0] in names:
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD") or following.argval == "wildcards":
                return True
    return False
