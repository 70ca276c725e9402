"""The tasks of one run, and how inputs that stand for other inputs become plain lists of paths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pwflow.errors import Place
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, Declaration, Spans, respan
from pwflow.frontends.workflowfile.planning.lists import join
from pwflow.model.paths import key_of
from pwflow.remote.patterns import Pattern

# A task's role. Only the first two have an action; the others stand for their inputs.
FILE = "file"
NAMED = "named"
GROUP = "group"  # a declaration with no action, or a set of inputs that many tasks share
OPTIONAL = "optional"
LATER = "later"

# A task's status.
UNLISTED = 0  # the search has found it, but it is not in `Plan.tasks`
LISTING = 1  # its dependencies are being added to `Plan.tasks`
UNSETTLED = 2  # it is in the plan, and may have to run
FRESH = 3  # it is up to date, so the scheduler never sees it
DORMANT = 4  # as FRESH, but it is, or stands for, a temp file that has been removed
ABANDONED = 5  # it has failed, or can no longer run

NO_DEPS: list[Task] = []  # shared, and never changed


class Parts(NamedTuple):
    """A task's inputs before flattening. Each item is a path, or a task that stands for paths."""

    input: list[Any]
    spans: Spans | None
    needs: list[Any]


class Task:
    """A declaration with its wildcards filled in and its inputs found.

    `output` and `input` are spelled as the user wrote them. `makes` and `reads` are keys, and `reads` ends with the
    `needs`. If `parts` is set, `input`, `spans` and `reads` are valid only after `Plan.flatten`.
    """

    __slots__ = (
        "name",
        "role",
        "has_action",
        "declaration",
        "_wildcards",
        "has_wildcards",
        "output",
        "makes",
        "input",
        "spans",
        "reads",
        "deps",
        "parts",
        "status",
        "id",
    )

    def __init__(
        self,
        name: str,
        role: str,
        declaration: Declaration,
        wildcards: dict[str, str] | Pattern | None,
        output: tuple[str, ...],
        makes: tuple[str, ...],
        input: Sequence[str],
        spans: Spans | None,
        reads: Sequence[str],
        deps: list[Task],
        parts: Parts | None = None,
    ) -> None:
        """`wildcards` may be the pattern that finds them in `name`, since a dict is larger than the task itself."""
        self.name = name
        self.role = role
        self.has_action = role is FILE or role is NAMED
        self.declaration = declaration
        self._wildcards = wildcards
        self.has_wildcards = bool(wildcards)
        self.output = output
        self.makes = makes
        self.input = input
        self.spans = spans
        self.reads = reads
        self.deps = deps
        self.parts = parts
        self.status = UNLISTED
        self.id: int | None = None  # its number with the master, which is given only the tasks that may have to run

    def __repr__(self) -> str:
        return f"<{self.role} {self.name}>"

    @property
    def wildcards(self) -> dict[str, str] | None:
        given = self._wildcards
        return given.wildcards_of(self.name) if isinstance(given, Pattern) else given

    @wildcards.setter
    def wildcards(self, values: dict[str, str]) -> None:
        self._wildcards = values

    @property
    def place(self) -> Place:
        return self.declaration.site.place

    @property
    def is_temp(self) -> bool:
        return self.role is FILE and self.declaration.properties.temp

    @property
    def is_partly_temp(self) -> bool:
        return self.role is FILE and bool(self.declaration.properties.temp_at)

    @property
    def temps(self) -> tuple[str, ...]:
        """The keys of its temporary outputs."""
        properties = self.declaration.properties
        return self.makes if properties.temp or not self.makes else tuple([self.makes[at] for at in properties.temp_at])

    def file_deps(self) -> list[Task]:
        """The file tasks that this task waits for, directly or through tasks of other roles."""
        found, seen, pending = [], set(), self.deps[::-1]
        while pending:
            dep = pending.pop()
            if dep not in seen and dep.status != ABANDONED:
                seen.add(dep)
                if dep.role is FILE:
                    found.append(dep)
                else:
                    pending += dep.deps[::-1]
        return found


def upstream(tasks: list[Task]) -> dict[Task, list[Task]]:
    """Map these tasks, and all that they wait for, to their direct dependents within that set."""
    readers: dict[Task, list[Task]] = {task: [] for task in tasks}
    pending = list(readers)
    while pending:
        task = pending.pop()
        for dep in task.deps:
            if dep not in readers:
                pending.append(dep)
            readers.setdefault(dep, []).append(task)
    return readers


def without_files(
    name: str,
    role: str,
    declaration: Declaration,
    deps: list[Task],
    parts: Parts | None = None,
    wildcards: dict[str, str] | None = None,
) -> Task:
    """Make a task of any role but FILE."""
    return Task(name, role, declaration, wildcards, (), (), (), None, (), deps, parts)


class _Flat(NamedTuple):
    input: Sequence[str]
    lengths: list[int]
    """How many paths each item of the input became."""
    reads: Sequence[str]


class _Behind(NamedTuple):
    """What one item stands for."""

    paths: Sequence[str]
    keys: Sequence[str]
    needs: Sequence[str]
    """The keys that the tasks on the way need."""


class Flattener:
    """Replaces the groups, named tasks, `optional` and `later` among a task's inputs by the paths behind them."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._long: dict[tuple[Any, ...], _Flat] = {}
        self._long_items: dict[str | Task, _Behind] = {}
        """These two hold long results, so that the many readers of one large group share one list."""
        self._met_optional = False

    def abandon(self, task: Task) -> None:
        """A task has failed or can no longer run, so the lists in which it is optional change."""
        task.status = ABANDONED
        if self._met_optional:
            self._long.clear()
            self._long_items.clear()

    def flatten(self, task: Task) -> None:
        """Set a task's `input`, `spans` and `reads`. Call this once the tasks among its inputs are done."""
        parts = task.parts
        if not parts:
            return
        key = (*parts.input, None, *parts.needs)
        flat = self._long.get(key)
        if flat is None:
            flat = self._flat(parts)
            if len(flat.reads) > LONG_LIST:
                self._long[key] = flat
        task.input, task.reads, task.spans = flat.input, flat.reads, respan(parts.spans, enumerate(flat.lengths))
        for name, span in (parts.spans or {}).items():
            if task.spans and len(task.spans[name]) == 1 and type(parts.input[span[0]]) is not str:
                task.spans[name].append(task.spans[name][0] + 1)  # a list, even if this time it holds one path

    def _flat(self, parts: Parts) -> _Flat:
        given, needed = [*map(self._behind, parts.input)], [*map(self._behind, parts.needs)]
        keys = [each.keys for each in given] + [each.needs for each in given]
        keys += [some for each in needed for some in (each.needs, each.keys)]
        return _Flat(join(each.paths for each in given), [len(each.paths) for each in given], join(keys))

    def _behind(self, item: str | Task) -> _Behind:
        if isinstance(item, str):
            return _Behind((item,), (key_of(item, self._root),), ())
        found = self._long_items.get(item)
        if found is None:
            needs: list[str] = []
            paths = tuple(self._stood_for(item, needs))
            found = _Behind(paths, *(tuple([key_of(path, self._root) for path in some]) for some in (paths, needs)))
            if len(paths) + len(needs) > LONG_LIST:
                self._long_items[item] = found
        return found

    def _stood_for(self, group: Task, needs: list[str]) -> list[str]:
        """The paths that take a task's place. The `needs` of the tasks on the way are added to `needs`."""
        paths: list[str] = []
        seen = set()
        pending: list[tuple[str | Task, list[str]]] = [(group, paths)]
        while pending:
            item, into = pending.pop()
            if isinstance(item, str):
                into.append(item)
            elif item not in seen and item.parts:
                seen.add(item)
                if item.role is OPTIONAL:
                    self._met_optional = True
                    if any(dep.status == ABANDONED for dep in item.deps):
                        continue
                pending += [(inner, needs) for inner in reversed(item.parts.needs)]
                pending += [(inner, into) for inner in reversed(item.parts.input)]
        return paths
