"""A task of one run: a declaration with its wildcards filled in and its inputs found."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.errors import Place, PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, Declaration, Spans, respan
from pwflow.model.paths import key_of

FILE, NAMED, GROUP, OPTIONAL, GATE = "file", "named", "group", "optional", "gate"

UNLISTED, LISTING, UNSETTLED, FRESH, DORMANT, ABANDONED = range(6)
"""FRESH is known to be up to date without the core. So is DORMANT, but it is, or stands for, a temp that is gone."""

NO_DEPS: list[Task] = []  # shared, and never changed


class Parts(NamedTuple):
    """Inputs that include tasks which stand for others. Each item is a path or such a task."""

    input: list[Any]
    spans: Spans | None
    needs: list[Any]


class Task:
    """`output` and `input` are spelled as the user did. `makes` and `reads` are keys; `reads` ends with the `needs`.

    While `parts` is set, `input`, `spans` and `reads` are valid only after `Plan.flatten`.
    """

    __slots__ = (
        "name",
        "role",
        "has_action",
        "declaration",
        "wildcards",
        "output",
        "makes",
        "input",
        "spans",
        "reads",
        "deps",
        "parts",
        "status",
    )

    def __init__(
        self,
        name: str,
        role: str,
        declaration: Declaration,
        wildcards: dict[str, str] | None,
        output: tuple[str, ...],
        makes: tuple[str, ...],
        input: tuple[str, ...],
        spans: Spans | None,
        reads: tuple[str, ...],
        deps: list[Task],
        parts: Parts | None = None,
    ) -> None:
        self.name = name
        self.role = role
        self.has_action = role is FILE or role is NAMED
        self.declaration = declaration
        self.wildcards = wildcards
        self.output = output
        self.makes = makes
        self.input = input
        self.spans = spans
        self.reads = reads
        self.deps = deps
        self.parts = parts
        self.status = UNLISTED

    def __repr__(self) -> str:
        return f"<{self.role} {self.name}>"

    @property
    def place(self) -> Place:
        return self.declaration.site.place

    @property
    def is_temp(self) -> bool:
        return self.role is FILE and self.declaration.properties.temp

    def file_deps(self) -> list[Task]:
        """The file tasks that it waits for, directly or through tasks that stand for others."""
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
    """These tasks and all that they wait for, each with those among them that wait for it directly."""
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
    """A task of any role but FILE."""
    return Task(name, role, declaration, wildcards, (), (), (), None, (), deps, parts)


# How a word names a named task: through the namespaces around it, and with arguments as in `name[1,2]`.


def full_name(word: str, scope: str, named: dict[str, Declaration]) -> str | None:
    """From the innermost namespace that has the task. None if the word names no task."""
    bare = word.partition("[")[0] if word[-1] == "]" else word
    while scope + bare not in named:
        if not scope:
            return None
        scope = "".join(scope[:-1].rpartition(":")[:2])
    return scope + word


def read_call(name: str, named: dict[str, Declaration]) -> tuple[Declaration, dict[str, str] | None]:
    """The declaration behind a full name, and the arguments that the name gives it."""
    bare, _, listed = name[:-1].partition("[") if name[-1] == "]" else (name, "", "")
    declaration = named[bare]
    names = declaration.properties.args
    values = [value.strip() for value in listed.split(",")] if listed else []
    if len(values) != len(names):
        usage = f"{bare}[{','.join(names)}]" if names else f"{bare}, with no arguments"
        raise PwflowError(f"'{name}' does not fit this task, which is called as {usage}", declaration.site.place)
    return declaration, dict(zip(names, values, strict=True)) or None


# Puts in what the tasks among a task's inputs stand for: groups, named tasks, `optional` and `later`.


class _Flat(NamedTuple):
    input: tuple[str, ...]
    lengths: list[int]
    """How many paths each item of the input became."""
    reads: tuple[str, ...]


class Flattener:
    def __init__(self, root: str) -> None:
        self._root = root
        self._long: dict[tuple[Any, ...], _Flat] = {}
        """So that the many readers of one large group share one list."""
        self._met_optional = False

    def flatten(self, task: Task) -> None:
        """Set a task's `input`, `spans` and `reads`. Call it when the tasks among its inputs are done."""
        parts = task.parts
        if not parts:
            return
        key = (*parts.input, None, *parts.needs)
        flat = self._long.get(key)
        if flat is None:
            self._met_optional = False
            flat = self._flat(parts)
            if len(flat.reads) > LONG_LIST and not self._met_optional:  # which may yet fail
                self._long[key] = flat
        task.input, task.reads, task.spans = flat.input, flat.reads, respan(parts.spans, flat.lengths)
        for name, span in (parts.spans or {}).items():
            if task.spans and len(task.spans[name]) == 1 and type(parts.input[span[0]]) is not str:
                task.spans[name].append(task.spans[name][0] + 1)  # a list, even if this time it holds one path

    def _flat(self, parts: Parts) -> _Flat:
        needs: list[str] = []
        lists = [self._stood_for(item, needs) for item in parts.input]
        for item in parts.needs:
            needs += self._stood_for(item, needs)
        input = tuple([path for paths in lists for path in paths])
        reads = tuple([key_of(path, self._root) for path in (*input, *needs)])
        return _Flat(input, [len(paths) for paths in lists], reads)

    def _stood_for(self, item: str | Task, needs: list[str]) -> list[str]:
        """The paths that take an item's place. What the tasks on the way have as `needs` is added to `needs`."""
        paths: list[str] = []
        seen = set()
        pending: list[tuple[str | Task, list[str]]] = [(item, paths)]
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
