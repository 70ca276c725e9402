"""The plan: the tasks that a run's targets need, in dependency order. It grows when a `later` is expanded.

A task enters the plan only after its outputs have passed the checks in refusals.py.
"""

from __future__ import annotations

import heapq
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError, from_user_code, suggest
from pwflow.frontends.workflowfile.declaring.declaration import (
    COMMAND_LINE,
    CallSite,
    Declaration,
    Entries,
    Later,
    Optional,
    read_entries,
)
from pwflow.frontends.workflowfile.declaring.registry import Registry, claimed_twice
from pwflow.frontends.workflowfile.planning.refusals import Missing, OutputChecker
from pwflow.frontends.workflowfile.planning.search import Search
from pwflow.frontends.workflowfile.planning.selection import Selection, selections
from pwflow.frontends.workflowfile.planning.task import (
    LATER,
    LISTING,
    UNLISTED,
    UNSETTLED,
    Flattener,
    Parts,
    Task,
    upstream,
    without_files,
)
from pwflow.model.paths import addresses, key_of
from pwflow.remote.finding import SortedNames

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.planning.directories import DirectoryWriters


Resolved = tuple[list[Any], list[Task]]
"""What `Search.resolve` finds for some entries: an item for each, and the tasks to wait for."""


class Plan:
    """`tasks` has each task after its dependencies. Attributes that come from the search are explained there."""

    def __init__(
        self, registry: Registry, targets: Sequence[object], watch: Callable[[Sized], object] | None = None
    ) -> None:
        """`watch` is called once with the live table of the paths found so far, for a display of progress."""
        self.registry = registry
        self.root = registry.root
        self._search = Search(registry)
        self.producers = self._search.known.producers
        if watch:
            watch(self.producers)
        self.known = self._search.known
        self.maker_of = self._search.task_of
        self.tokens = self._search.known.tokens
        self.aliases = self._search.known.aliases
        self.directories = self._search.known.directories
        self.locations = self._search.spellings.locations
        flattener = Flattener(self.root)
        self.flatten, self.abandon = flattener.flatten, flattener.abandon
        self.unexpanded = self._search.unexpanded
        self.read_by_later = self._search.read_by_later
        self.tasks: list[Task] = []
        self.only_named: set[Task] = set()
        """Those of them that are there only because another task reads their outputs undeclared."""
        self.selections: dict[str, Selection] = {}
        """The targets that are a rule's name or a glob."""
        self._finders: dict[Task, TargetFinder | Selection] = {}
        """The tasks that stand for a target which some `later` has yet to declare."""
        self._answers: dict[Task, Resolved | PwflowError] = {}
        """The result of each `later` function that was called. A TargetFinder may need it before or after its task."""
        self._outputs = OutputChecker(registry, self._search.known, self.locations)
        self.asked = targets
        self._outputs_in_order: SortedNames | None = None
        self._lines_above: dict[CallSite, set[CallSite]] = {}
        self._by_line: Counter[object] = Counter()
        self._counted = 0
        self._as_declared: Registry | None = None
        """The registry as it was before the first `later` was called."""
        self.targets_were_named = bool(targets)
        self.target_keys: list[str] = []
        self.source_targets: list[str] = []
        self.targets = self._find_targets(targets)
        self._list(self.targets)

    def again(self) -> Plan:
        """Plan the same targets anew. This forgets what `later` functions declared, so the old plan is unusable."""
        if self._as_declared:
            vars(self.registry).update(vars(self._as_declared))
        return Plan(self.registry, self.asked)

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
        owner, chosen = COMMAND_LINE, []
        if targets:
            self.selections = {each.name: each for each in selections(entries, registry, self._search)}
            chosen = [task for selection in self.selections.values() for task in self._select(selection)[1]]
            entries = tuple([entry for entry in entries if entry not in self.selections])
        sought = {entry: later for entry in dict.fromkeys(entries) if targets and (later := self._seek(entry, owner))}
        found = self._resolve_targets(tuple([entry for entry in entries if entry not in sought]), owner)[1]
        return list(dict.fromkeys([*found, *chosen, *sought.values()]))

    def _select(self, selection: Selection) -> Resolved:
        """The tasks that it has gained, and a stand-in for those that `later` functions may add."""
        tasks = selection.look(self._answers)
        stand_ins = [self._stand_in(selection, selection.to_ask)] if selection.to_ask else []
        return [*[task.name for task in tasks], *stand_ins], tasks + stand_ins

    def _resolve_targets(self, entries: Entries, owner: Declaration) -> Resolved:
        found = self._search.resolve(entries, owner)
        if isinstance(found, Missing):
            raise found.error(None, None, self.registry)
        keys = [key_of(item, self.root) for item in found[0] if isinstance(item, str)]
        self.target_keys += keys
        self.source_targets += [key for key in keys if self.producers[key] is None]
        return found

    def _seek(self, entry: object, owner: Declaration) -> Task | None:
        """If only a `later` could declare this target, return a task that stands for it until then."""
        registry = self.registry
        if not isinstance(entry, str) or entry in registry.files or entry in registry.named:
            return None

        finder = TargetFinder(entry, owner, registry, self._search)
        return self._next_stand_in(finder) if finder.is_worth_it() else None

    def _next_stand_in(self, finder: TargetFinder) -> Task | None:
        return self._stand_in(finder, [finder.asked]) if finder.advance() else None

    def _stand_in(self, finder: TargetFinder | Selection, asked: list[Task]) -> Task:
        deps = list(dict.fromkeys(dep for later in asked for dep in later.deps))
        later = without_files(finder.name, LATER, asked[0].declaration, deps, Parts([], None, []))
        self.unexpanded[later] = tuple
        self._finders[later] = finder
        return later

    def expand(self, later: Task) -> tuple[list[Task], list[Task]]:
        """Call the function of a `later`. Returns the tasks that are new, and those that the `later` now waits for."""
        finder = self._finders.pop(later, None)
        try:
            found = self._seek_on(finder) if finder else self._answer(later)
        finally:
            del self.unexpanded[later]
        if isinstance(found, PwflowError):
            raise found
        deps = list(dict.fromkeys(found[1]))
        added = self._list(deps, later)
        later.parts = Parts(found[0], None, [])
        later.deps = later.deps + deps
        if finder:
            self.targets = [task for target in self.targets for task in (deps if target is later else [target])]
        return added, deps

    def _answer(self, later: Task) -> Resolved | PwflowError:
        if later not in self._answers:
            try:
                self._answers[later] = self._call(later)
            except PwflowError as error:
                self._answers[later] = error
        return self._answers[later]

    def _call(self, later: Task) -> Resolved:
        registry, declaration = self.registry, later.declaration
        self._as_declared = self._as_declared or registry.copy()
        declared = len(registry.files)
        outer, registry.scope = registry.scope, declaration.scope
        try:
            result = self.unexpanded[later]()
            entries = read_entries(() if result is None else result)[0]
        except (Exception, SystemExit) as error:
            raise from_user_code(error, f"while expanding {later.name}", later.place) from None
        finally:
            registry.scope = outer
        for key, _ in zip(reversed(registry.files), range(len(registry.files) - declared), strict=False):
            self._check_unclaimed(key, registry.files[key])
        found = self._search.resolve(entries, declaration)
        if isinstance(found, Missing):
            raise found.error(later.name, declaration, registry)
        return found

    def _seek_on(self, finder: TargetFinder | Selection) -> Resolved | PwflowError:
        """Call one more `later` for a target. Returns the target if it is now declared, else its next stand-in."""
        if isinstance(finder, Selection):
            errors = [answer for answer in map(self._answer, finder.to_ask) if isinstance(answer, PwflowError)]
            return errors[0] if errors else self._select(finder)
        answer = self._answer(finder.asked)
        if isinstance(answer, PwflowError):
            return answer
        if not finder.is_declared():
            finder.note(answer[1])
            if following := self._next_stand_in(finder):
                return [following], [following]
        return self._resolve_targets((finder.name,), finder.owner)

    def fail_again(self, later: Task, error: PwflowError) -> None:
        """Undo a failed expansion. Expanding the task again raises the same error, without calling the function."""
        self.unexpanded[later] = tuple
        self._answers[later] = error

    def _check_unclaimed(self, key: str, declaration: Declaration) -> None:
        if key in self.producers:
            other = self.producers[key]
            if other is None:
                message = f"'{key}' is declared by `later`, but this run has already taken it for a source file"
                raise PwflowError(message, declaration.site.place)
            if other.status != UNLISTED:
                raise claimed_twice(key, declaration, other.declaration)
            del self.producers[key]

    def _list(self, roots: list[Task], later: Task | None = None) -> list[Task]:
        """Check the roots and what they need, and add them to `tasks`. `later` is the task that returned them."""
        added = self._in_order(roots)
        try:
            if self.directories:
                while self._writers.connect(self.tasks, added):
                    self.unlist(added)
                    added = self._in_order(roots)
                self._writers.check(added, later)
            problems = self._search.problems
            if problems and (flawed := next((task for task in added if task in problems), None)):
                raise problems[flawed]
            self._outputs.check(added)
        except PwflowError:
            self.unlist(added)
            raise
        self.tasks += added
        if self._outputs_in_order:
            self._outputs_in_order.add([key for task in added for key in task.makes])
        return added

    @cached_property
    def _writers(self) -> DirectoryWriters:
        from pwflow.frontends.workflowfile.planning.directories import DirectoryWriters

        return DirectoryWriters(self.registry, self._search)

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

    def add_after(self, tasks: list[Task], makers: dict[Task, list[Task]]) -> list[Task]:
        """Make each task wait for its `makers`, except where that would close a cycle.

        `tasks` are those that were listed last, and are not settled yet. Returns them with the tasks that this has
        added, in dependency order; or the same list, if no task has gained a dependency.
        """
        in_doubt, has_grown = _behind_cycles(makers), False
        above: dict[Task, Container[Task]] = {}
        for task in sorted(makers, key=in_doubt.__contains__):
            deps = dict.fromkeys(task.deps)
            for maker in makers[task]:
                if task in in_doubt and maker not in above:
                    above[maker] = upstream([maker])
                if task not in above.get(maker, ()):
                    deps[maker] = None
            if len(deps) > len(set(task.deps)):
                task.deps, has_grown = list(deps), True
                above = {other: found for other, found in above.items() if task not in found}
        if not has_grown:
            return tasks
        roots = list(tasks)
        self.unlist(roots)
        listed = self._list(roots)
        self.only_named.update(set(listed).difference(roots))
        return listed

    def unlist(self, tasks: list[Task]) -> None:
        """Take the last tasks out of the plan again, so that whatever needs one of them next meets the same error."""
        for task in tasks:
            task.status = UNLISTED
        while self.tasks and self.tasks[-1].status == UNLISTED:
            self.tasks.pop()

    def unsent(self, task: Task) -> list[str]:
        """The outputs of a task that are URLs, and differ from their local copies. Raises PwflowError."""
        return [key for key in task.makes if key in addresses and not self.known.urls.is_here(key)]

    def log_has_reader(self, task: Task) -> bool:
        from pwflow.frontends.workflowfile.commands.filling import filled_path

        return bool(self.known.logs) and key_of(filled_path(task, "log") or ".", self.root) in self.known.logs

    def outputs_like(self, start: str, end: str = "") -> list[str]:
        """Keys of the listed tasks' outputs, among which are all with this start and end."""
        if self._outputs_in_order is None:
            self._outputs_in_order = SortedNames([key for task in self.tasks for key in task.makes])
        return self._outputs_in_order.like(start, end)

    def count_of_line(self, task: Task) -> int:
        """How many of the listed tasks come from the same line of the workflow as this one."""
        self._by_line.update(each.declaration.site for each in self.tasks[self._counted :])
        self._counted = len(self.tasks)
        return self._by_line[task.declaration.site]

    def lines_above(self, task: Task) -> set[CallSite]:
        """The other lines of the workflow that the tasks of this one's line wait for."""
        site = task.declaration.site
        if site not in self._lines_above:
            self._lines_above[site] = {dep.declaration.site for dep in upstream([task])} - {site}
        return self._lines_above[site]

    def count_actions(self) -> int:
        return sum(map(attrgetter("has_action"), self.tasks))

    @property
    def sought(self) -> list[str]:
        """The targets that `later` has yet to declare."""
        return [finder.name for finder in self._finders.values() if isinstance(finder, TargetFinder)]

    def is_named(self, task: Task) -> bool:
        return self.targets_were_named and task in self.targets


class TargetFinder:
    """Looks for a target that no task makes yet, by calling `later` functions until one of them declares it.

    Only what those functions wait for is built on the way, not the tasks that they return. `asked` is the `later` whose
    function is to be called next.
    """

    asked: Task

    def __init__(self, name: str, owner: Declaration, registry: Registry, search: Search) -> None:
        self.name = name
        self.owner = owner
        self._key = key_of(name, registry.root)
        self._registry = registry
        self._search = search
        self._roots = _roots(registry)
        self._levels: dict[Task, int] = {}
        """For each task, the most `later` tasks on any chain of dependencies that ends with it."""
        self._queue: list[tuple[int, int, int, Task]] = []
        self._numbers = count()

    def is_worth_it(self) -> bool:
        """False for a target that exists or looks like a typing error, since looking for it would build files."""
        if self.is_declared() or self._key in self._search.known.producers:
            return False
        records = self._search.records
        if records.success([self._key]) or records.unfinished([self._key]):
            return True
        if os.path.lexists(self._key) or self._registry.rules.matches(self._key):
            return False
        names = [*self._registry.named, *self._registry.rule_names()]
        return "." in self._key or "/" in self._key or not suggest(self.name, names)

    def is_declared(self) -> bool:
        """Whether some task makes the target by now. A file of that name is not yet taken for a source."""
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
        """Choose the next `later`, if any is left: one of the lowest level, with the name most like the target."""
        while not self._queue:
            root = next(self._roots, None)
            if root is None:
                return False
            with suppress(PwflowError):  # the run that needs those tasks will report it
                found = self._search.resolve((root if root.kind == "task" else root.output[0],), self.owner)
                self.note([] if isinstance(found, Missing) else found[1])
        self.asked = heapq.heappop(self._queue)[-1]
        return True

    def note(self, tasks: list[Task]) -> None:
        """Queue each `later` that these tasks lead to."""
        levels, words = self._levels, _words(self.name)
        pending = [(task, False) for task in reversed(tasks)]
        while pending:
            task, deps_are_noted = pending.pop()
            if deps_are_noted:
                levels[task] = max((levels[dep] for dep in task.deps), default=0)
                if task.role is LATER:
                    levels[task] += 1
                    likeness = len(words & _words(task.name))
                    heapq.heappush(self._queue, (levels[task], -likeness, next(self._numbers), task))
            elif task not in levels:
                levels[task] = 0
                pending += [(task, True), *[(dep, False) for dep in reversed(task.deps)]]


def _behind_cycles(more_deps: dict[Task, list[Task]]) -> set[Task]:
    """The tasks that would be in a cycle, or wait for one, if they were given all these dependencies."""
    from graphlib import CycleError, TopologicalSorter

    graph: dict[Task, list[Task]] = {}
    pending = [dep for deps in more_deps.values() for dep in deps]
    while pending:
        if (task := pending.pop()) not in graph:
            graph[task] = task.deps + more_deps.get(task, [])
            pending += graph[task]
    sorter, left = TopologicalSorter(graph), set(graph)
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        sorter.done(*ready)
        left.difference_update(ready)
    return left


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name))


def _roots(registry: Registry) -> Iterator[Declaration]:
    """The declarations that may lead to a `later`, the likeliest first."""
    named = [task for task in registry.named.values() if not task.properties.args]
    if registry.default and not registry.default.properties.args:
        yield registry.default
    yield from [each for each in (*registry.files.values(), *named) if _has_later(each)]
    yield from named


def _has_later(declaration: Declaration) -> bool:
    entries = (*declaration.input, *declaration.properties.needs, *declaration.properties.after)
    return any(isinstance(entry.input if isinstance(entry, Optional) else entry, Later) for entry in entries)
