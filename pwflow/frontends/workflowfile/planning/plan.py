"""The tasks that a run's targets need, each after its inputs. It grows when a `later` is expanded."""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Callable, Container, Iterator, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError, suggest
from pwflow.frontends.workflowfile.declaring.declaration import (
    COMMAND_LINE,
    Declaration,
    Entries,
    Later,
    Optional,
    read_entries,
)
from pwflow.frontends.workflowfile.declaring.registry import Registry, claimed_twice
from pwflow.frontends.workflowfile.declaring.user_code import explain
from pwflow.frontends.workflowfile.planning.identity import Claims
from pwflow.frontends.workflowfile.planning.missing import Missing, refuse_patterns
from pwflow.frontends.workflowfile.planning.search import Search
from pwflow.frontends.workflowfile.planning.task import (
    FILE,
    GATE,
    LISTING,
    NAMED,
    UNLISTED,
    UNSETTLED,
    Flattener,
    Parts,
    Task,
    upstream,
    without_files,
)
from pwflow.model.paths import key_of

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.planning.directories import Directories


Found = tuple[list[Any], list[Task]]
"""The items that some entries become, and the tasks to wait for."""


class Plan:
    def __init__(
        self, registry: Registry, targets: Sequence[object], watch: Callable[[Sized], object] | None = None
    ) -> None:
        """`watch` is given the files found so far, which grow while the plan is made."""
        self.registry = registry
        self.root = registry.root
        self._search = Search(registry)
        self.producers = self._search.known.producers
        if watch:
            watch(self.producers)
        self.tokens = self._search.known.tokens
        self.aliases = self._search.known.aliases
        self.directories = self._search.known.directories
        self.locations = self._search.spellings.locations
        self.flatten = Flattener(self.root).flatten
        self.open_gates = self._search.gates
        self.read_by_gates = self._search.read_by_gates
        self.tasks: list[Task] = []
        self._seekers: dict[Task, Seeker] = {}
        """The open gates that stand for a target which `later` has yet to declare."""
        self._answers: dict[Task, Found | PwflowError] = {}
        """What each `later` that was asked has led to. A seeker may ask before the gate's turn, or after it."""
        self._claims = Claims(registry, self._search.known, self.locations)
        self._asked = targets
        self._as_declared: Registry | None = None
        """The registry as it was before the first `later` was called."""
        self.targets_were_named = bool(targets)
        self.source_targets: list[str] = []
        self.targets = self._find_targets(targets)
        self._list(self.targets)

    def again(self) -> Plan:
        """A new plan for the same targets. What `later` functions have declared is forgotten, so this one is spent."""
        if self._as_declared:
            vars(self.registry).update(vars(self._as_declared))
        return Plan(self.registry, self._asked)

    def _find_targets(self, targets: Sequence[object]) -> list[Task]:
        registry = self.registry
        default = registry.default
        if not targets and default is None:
            if registry.rules.all:
                raise PwflowError("the workflow has only rules; name a target, or declare a task called 'default'")
            return []
        try:
            entries = read_entries(list(targets) or default)[0]
        except ValueError as error:
            raise PwflowError(f"bad target: {error}") from None
        owner = COMMAND_LINE
        sought = {entry: gate for entry in dict.fromkeys(entries) if targets and (gate := self._seek(entry, owner))}
        found = self._resolve_targets(tuple([entry for entry in entries if entry not in sought]), owner)[1]
        return list(dict.fromkeys([*found, *sought.values()]))

    def _resolve_targets(self, entries: Entries, owner: Declaration) -> Found:
        found = self._search.resolve(entries, owner)
        if isinstance(found, Missing):
            raise found.error(None, None, self.registry)
        keys = [key_of(item, self.root) for item in found[0] if isinstance(item, str)]
        self.source_targets += [key for key in keys if self.producers[key] is None]
        return found

    def _seek(self, entry: object, owner: Declaration) -> Task | None:
        """The gate that stands for a target which only a `later` could declare."""
        registry = self.registry
        if not isinstance(entry, str) or entry in registry.files or entry in registry.named:
            return None

        seeker = Seeker(entry, owner, registry, self._search)
        return self._next_gate(seeker) if seeker.is_worth_it() else None

    def _next_gate(self, seeker: Seeker) -> Task | None:
        if not seeker.advance():
            return None
        gate = without_files(seeker.name, GATE, seeker.asked.declaration, list(seeker.asked.deps), Parts([], None, []))
        self.open_gates[gate] = tuple
        self._seekers[gate] = seeker
        return gate

    def expand(self, gate: Task) -> tuple[list[Task], list[Task]]:
        """Call a gate's function. Returns the tasks that are new, and those that the gate now waits for."""
        seeker = self._seekers.pop(gate, None)
        try:
            found = self._seek_on(seeker) if seeker else self._answer(gate)
        finally:
            del self.open_gates[gate]
        if isinstance(found, PwflowError):
            raise found
        deps = list(dict.fromkeys(found[1]))
        added = self._list(deps, gate)
        gate.parts = Parts(found[0], None, [])
        gate.deps = gate.deps + deps
        if seeker:
            self.targets = [task for target in self.targets for task in (deps if target is gate else [target])]
        return added, deps

    def _answer(self, gate: Task) -> Found | PwflowError:
        if gate not in self._answers:
            try:
                self._answers[gate] = self._call(gate)
            except PwflowError as error:
                self._answers[gate] = error
        return self._answers[gate]

    def _call(self, gate: Task) -> Found:
        registry, declaration = self.registry, gate.declaration
        self._as_declared = self._as_declared or registry.copy()
        declared = len(registry.files)
        outer, registry.scope = registry.scope, declaration.scope
        try:
            result = self.open_gates[gate]()
            entries = read_entries(() if result is None else result)[0]
        except (Exception, SystemExit) as error:
            raise explain(error, f"while expanding {gate.name}", gate.place) from None
        finally:
            registry.scope = outer
        for key, _ in zip(reversed(registry.files), range(len(registry.files) - declared), strict=False):
            self._check_unclaimed(key, registry.files[key])
        found = self._search.resolve(entries, declaration)
        if isinstance(found, Missing):
            raise found.error(gate.name, declaration, registry)
        return found

    def _seek_on(self, seeker: Seeker) -> Found | PwflowError:
        """Ask one more `later`. What takes the place of the seeker's gate is its target, or else its next gate."""
        answer = self._answer(seeker.asked)
        if isinstance(answer, PwflowError):
            return answer
        if not seeker.is_declared():
            seeker.note(answer[1])
            if following := self._next_gate(seeker):
                return [following], [following]
        return self._resolve_targets((seeker.name,), seeker.owner)

    def fail_again(self, gate: Task, error: PwflowError) -> None:
        """Open a gate whose expansion has failed. The next one raises the same error, with no call of the function."""
        self.open_gates[gate] = tuple
        self._answers[gate] = error

    def _check_unclaimed(self, key: str, declaration: Declaration) -> None:
        if key in self.producers:
            other = self.producers[key]
            if other is None:
                message = f"'{key}' is declared by `later`, but this run has already taken it for a source file"
                raise PwflowError(message, declaration.site.place)
            if other.status != UNLISTED:
                raise claimed_twice(key, declaration, other.declaration)
            del self.producers[key]

    def _list(self, roots: list[Task], gate: Task | None = None) -> list[Task]:
        """`gate` is the `later` that has returned the roots, if one has."""
        added = self._in_order(roots)
        try:
            if self.directories:
                while self._writers.connect(self.tasks, added):
                    self.unlist(added)
                    added = self._in_order(roots)
                self._writers.check(added, gate)
            problems = self._search.problems
            if problems and (flawed := next((task for task in added if task in problems), None)):
                raise problems[flawed]
            refuse_patterns(added)
            self._claims.check(added)
        except PwflowError:
            self.unlist(added)
            raise
        self.tasks += added
        return added

    @cached_property
    def _writers(self) -> Directories:
        from pwflow.frontends.workflowfile.planning.directories import Directories

        return Directories(self.registry, self._search)

    def _in_order(self, roots: list[Task]) -> list[Task]:
        """The tasks that the roots need and that are not listed yet, each after its inputs."""
        added: list[Task] = []
        pending = roots[::-1]
        while pending:
            task = pending.pop()
            if task.status == UNLISTED:
                if task.deps:
                    task.status = LISTING
                    pending.append(task)
                    pending += task.deps[::-1]
                    continue
            elif task.status != LISTING:
                continue
            task.status = UNSETTLED
            added.append(task)
        return added

    def add_after(self, tasks: list[Task], wanted: dict[Task, list[str]]) -> list[Task]:
        """Make tasks wait for the makers of these keys, but for a maker that waits for the task itself.

        `tasks` are those that were listed last, and are not settled yet. Returns them with the tasks that this has
        added, each after its inputs; or the same list, if no task has gained an input.
        """
        above: dict[Task, Container[Task]] = {}
        has_grown = False
        for task, keys in wanted.items():
            for maker in map(self._search.task_of, keys):
                if maker and maker not in task.deps:
                    if maker not in above:
                        above[maker] = upstream([maker])
                    if task not in above[maker]:
                        task.deps, has_grown = [*task.deps, maker], True
                        above = {other: found for other, found in above.items() if task not in found}
        if not has_grown:
            return tasks
        roots = list(tasks)
        self.unlist(roots)
        return self._list(roots)

    def unlist(self, tasks: list[Task]) -> None:
        """Take back the tasks that were listed last, so that whatever wants one of them next meets the same error."""
        for task in tasks:
            task.status = UNLISTED
        while self.tasks and self.tasks[-1].status == UNLISTED:
            self.tasks.pop()

    def count_actions(self) -> int:
        roles = [task.role for task in self.tasks]
        return roles.count(FILE) + roles.count(NAMED)

    @property
    def sought(self) -> list[str]:
        """The targets that `later` has yet to declare."""
        return [seeker.name for seeker in self._seekers.values()]

    def is_named(self, task: Task) -> bool:
        return self.targets_were_named and task in self.targets


# Looks for a target that no task makes yet, by calling `later` functions one after another until one declares it.
#
# Only what those functions wait for is built on the way, not the tasks that they return.


class Seeker:
    """For one target. `asked` is the `later` whose function is to be called next."""

    asked: Task

    def __init__(self, name: str, owner: Declaration, registry: Registry, search: Search) -> None:
        self.name = name
        self.owner = owner
        self._key = key_of(name, registry.root)
        self._registry = registry
        self._search = search
        self._roots = _roots(registry)
        self._levels: dict[Task, int] = {}
        """For each task, the length of the longest row of gates that ends with it."""
        self._gates: list[tuple[int, int, int, Task]] = []
        self._numbers = count()

    def is_worth_it(self) -> bool:
        """Seeking builds files, which a mere slip of the hand should not set off."""
        if self.is_declared() or self._key in self._search.known.producers:
            return False
        records = self._search.records
        if records.success([self._key]) or records.unfinished([self._key]):
            return True
        if os.path.lexists(self._key) or self._registry.rules.matches(self._key):
            return False
        return "." in self._key or "/" in self._key or not suggest(self.name, list(self._registry.named))

    def is_declared(self) -> bool:
        """Whether some task makes it by now. If not it is left open, even if such a file exists."""
        known = self._search.known
        was_known = self._key in known.producers
        found = self._search.resolve((self.name,), self.owner)
        if isinstance(found, Missing):
            return False
        is_source = not found[1] or self._key in known.directories
        if is_source and not was_known:
            known.forget_source(self._key)
        return not is_source

    def advance(self) -> bool:
        """Choose the next `later`, if any is left: first those that wait for no other, and of these the most alike."""
        while not self._gates:
            root = next(self._roots, None)
            if root is None:
                return False
            with suppress(PwflowError):  # a mistake there is for the run that needs those tasks
                found = self._search.resolve((root if root.kind == "task" else root.output[0],), self.owner)
                self.note([] if isinstance(found, Missing) else found[1])
        self.asked = heapq.heappop(self._gates)[-1]
        return True

    def note(self, tasks: list[Task]) -> None:
        """Queue each `later` that these tasks lead to."""
        levels, words = self._levels, _words(self.name)
        pending = [(task, False) for task in reversed(tasks)]
        while pending:
            task, deps_are_noted = pending.pop()
            if deps_are_noted:
                levels[task] = max((levels[dep] for dep in task.deps), default=0)
                if task.role is GATE:
                    levels[task] += 1
                    likeness = len(words & _words(task.name))
                    heapq.heappush(self._gates, (levels[task], -likeness, next(self._numbers), task))
            elif task not in levels:
                levels[task] = 0
                pending += [(task, True), *[(dep, False) for dep in reversed(task.deps)]]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name))


def _roots(registry: Registry) -> Iterator[Declaration]:
    """What may lead to a `later`, the likeliest first."""
    named = [task for task in registry.named.values() if not task.properties.args]
    if registry.default and not registry.default.properties.args:
        yield registry.default
    yield from [each for each in (*registry.files.values(), *named) if _has_later(each)]
    yield from named


def _has_later(declaration: Declaration) -> bool:
    entries = (*declaration.input, *declaration.properties.needs, *declaration.properties.after)
    return any(isinstance(entry.input if isinstance(entry, Optional) else entry, Later) for entry in entries)
