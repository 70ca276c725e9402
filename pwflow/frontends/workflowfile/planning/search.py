"""Finds the task behind each name: a named task, a declared file, the directory that holds it, or a rule.

Of the rules that fit, the most specific one whose inputs can be had wins. A link, or a path through a linked folder,
leads to the task of the file behind it.

The search is recursive, but no chain of tasks is too deep for it, because its steps are generators on an explicit
stack: `found = yield step` is a call. A step for a path returns a Task, None for a source (a file that exists and that
no task makes), or Missing.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError, from_user_code, show_place
from pwflow.frontends.workflowfile.declaring.declaration import (
    COMMAND_LINE,
    LONG_LIST,
    Declaration,
    Entries,
    Later,
    Optional,
    Spans,
    fill,
    respan,
)
from pwflow.frontends.workflowfile.declaring.registry import Registry, Rule, claimed_twice
from pwflow.frontends.workflowfile.planning.bulk import BATCH, BulkPlanner
from pwflow.frontends.workflowfile.planning.lists import PerList, join
from pwflow.frontends.workflowfile.planning.refusals import Missing, refuse_as_source, refuse_fallback
from pwflow.frontends.workflowfile.planning.sources import KnownPaths, likely_sources, look_ahead
from pwflow.frontends.workflowfile.planning.spellings import Spellings
from pwflow.frontends.workflowfile.planning.task import (
    FILE,
    GROUP,
    LATER,
    NAMED,
    OPTIONAL,
    Parts,
    Task,
    without_files,
)
from pwflow.model.paths import COPIES, addresses, key_of, parents_of, show_name
from pwflow.remote.patterns import Pattern
from pwflow.state.folder import read_records
from pwflow.state.journal import LOGS
from pwflow.state.records import Records

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.planning.splits import SplitChooser


Steps = Generator[Any, Any, Any]
"""A step of the search. It yields the steps whose results it needs, and is sent those results."""
FindItems = Callable[[Entries, Declaration, list[Task]], Steps]


_LONGEST_COUNT = 100_000
_LONGEST_PATH = 4096
_MOST_DEAD_ENDS = 20_000
_DEEPEST = 2_000_000


class Search:
    """Resolves names to tasks, and remembers in `known` what it has found at each path."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.known = KnownPaths()
        self.problems: dict[Task, PwflowError] = {}
        """Errors to raise only if their task enters the plan, since it may belong to a rule that then loses."""
        self.read_by_later: set[str] = set()
        """The paths in the first argument of each `later`."""
        self.unexpanded: dict[Task, Callable[[], Any]] = {}
        """The function of each `later` that has not been expanded."""
        self._builder = TaskBuilder(registry.root, self.known, self._items)
        self._limits = ChainLimits()
        self._named: dict[str, Task] = {}
        self._open: set[str] = set()
        """The names that are being searched for. Meeting one of them again means a cycle."""
        self.spellings = Spellings(registry)
        self._bulk = BulkPlanner(registry, self.known, self.spellings, self._open)
        self._reader_wildcards: dict[str, str] = {}
        """The wildcards of the task whose inputs are being searched for."""
        self._looks_ahead = True

    def resolve(self, entries: Entries, owner: Declaration) -> tuple[list[Any], list[Task]] | Missing:
        """Find what the entries are. Returns an item for each (see `_items`), and the tasks to wait for."""
        self._start()
        deps: list[Task] = []
        answer = self._drive(self._items(entries, owner, deps), owner)
        return answer if isinstance(answer, Missing) else (answer or [], deps)

    def task_of(self, key: str) -> Task | None:
        """The task that makes a path, if there is one."""
        if key not in self.known.producers:
            self._start()
            self._drive(self._path(key), COMMAND_LINE)
        return self.known.producers.get(key)

    def _start(self) -> None:
        self._open.clear()  # an error may have cut the last search short
        self._limits.reset()
        self.known.ahead.clear()
        self._reader_wildcards = {}
        self.spellings.update()

    def _drive(self, steps: Steps, owner: Declaration) -> Any:
        """Run a step, and every step that it yields, and return its result."""
        stack, answer = [steps], None
        while stack:
            try:
                stack.append(stack[-1].send(answer))
                answer = None
            except StopIteration as end:
                stack.pop()
                answer = end.value
            if len(stack) > _DEEPEST:
                raise PwflowError(f"a chain of tasks is deeper than the limit of {_DEEPEST:,}", owner.site.place)
        return answer

    def _items(self, entries: Entries, owner: Declaration, deps: list[Task]) -> Steps:
        """Returns for each entry its path, or the task that stands in its place. Adds their tasks to `deps`."""
        items: list[Any] = []
        registry, known, scope = self._registry, self.known, owner.scope
        named, producers, root = registry.named, known.producers, registry.root
        left: Iterable[Any] = entries
        if len(entries) > LONG_LIST:
            if self._looks_ahead:
                self._looks_ahead = look_ahead(likely_sources(entries, registry, producers), known.ahead)
            if addresses:
                known.urls.look_ahead(likely_sources(entries, registry, producers))
            if not (scope or registry.has_directories):
                left = self._without_plain(entries, items, deps)
        for entry in left:
            if type(entry) is not str:
                found = yield self._not_a_path(entry, owner)
            elif (scope or entry in named or entry[-1] == "]") and (name := registry.full_name(entry, scope)):
                found = yield self._named_task(name)
            else:
                key = key_of(entry, root)
                if key is not entry and key in addresses:  # an action gets the local copy
                    entry = key
                found = producers[key] if key in producers else (yield self._path(key))
                if key in known.directories:
                    deps.append(known.directories[key])
            if found is None:
                items.append(entry)
            elif type(found) is Missing:
                return found
            else:
                deps.append(found)
                items.append(entry if found.role is FILE else found)
        return items

    def _without_plain(self, entries: Entries, items: list[Any], deps: list[Task]) -> Iterator[Any]:
        """Do the work of `_items` in bulk for each plain batch, and yield the entries of the other batches."""
        for start in range(0, len(entries), BATCH):
            batch = entries[start : start + BATCH]
            tasks = self._bulk.tasks_of(batch, self._limits.rules_in_chain)
            if tasks is None:
                yield from batch
            else:
                items += batch
                deps += tasks

    def _path(self, key: str) -> Steps:
        """The step for a path that is not known yet."""
        spellings = self.spellings.of(key)
        if not self._open.isdisjoint(spellings):
            return Missing(key, circular=next(filter(self._open.__contains__, spellings)))
        self._open.update(spellings)
        found = yield from (self._maker(key) if len(spellings) == 1 else self._maker_of_any(spellings))
        if isinstance(found, Missing) and not self._is_declared(key) and not self._is_derived(key, found):
            found = yield from self._without_maker(key, found)
        self._open.difference_update(spellings)
        if isinstance(found, Task):
            found = self._note_task(key, found)
        if not isinstance(found, Missing):
            self._limits.note_progress()
        return found

    def _holder(self, key: str) -> str | None:
        """The declared directory output that the path lies in, if any."""
        directories = self._registry.directories
        return next((parent for parent in parents_of(key) if parent in directories), None) if directories else None

    def _is_declared(self, key: str) -> bool:
        return key in self._registry.files or self._holder(key) is not None

    def _maker(self, key: str) -> Steps:
        """Find the task that makes the path under this very spelling."""
        if declaration := self._registry.files.get(key):
            return (yield from self._declared(key, declaration, None, declaration.output))
        if holder := self._holder(key):
            return self.known.producers.get(holder) or (yield self._path(holder))
        found = yield from self._by_rule(key)
        if isinstance(found, Missing) and self._registry.rules.directories:
            found = yield from self._in_directory_of_rule(key, found)
        return found

    def _maker_of_any(self, spellings: list[str]) -> Steps:
        """Find the task that makes one file under any of its spellings. A `file` comes before any rule."""
        key, producers = spellings[0], self.known.producers
        missing = Missing(key)
        declared = [spelling for spelling in spellings if self._is_declared(spelling)]
        for spelling in declared[:1] or self._by_fit(spellings):
            found = producers.get(spelling) or (yield from self._maker(spelling))
            if isinstance(found, Task):
                if not declared and (rival := self._rival(spelling, found, spellings)):
                    self.problems[found] = claimed_twice(key, found.declaration, rival)
                if spelling != key:
                    found = self._note_task(spelling, found)
                    self.known.add_alias(key, spelling)
                return found
            for declaration, lacked in found.tried:
                missing.note(declaration, lacked)
        return missing

    def _by_fit(self, spellings: list[str]) -> list[str]:
        """Sort spellings by their best rule. A tie goes to the spelling that is in the plan or in the records."""
        producers, rules = self.known.producers, self._registry.rules
        by_pattern: dict[object, list[str]] = {}
        for spelling in sorted(spellings, key=self._wild_length):
            by_pattern.setdefault(next((match[0] for match in rules.matches(spelling)), None), []).append(spelling)
        ranked = []
        location = self.spellings.locations.of(spellings[0])
        for pattern, tied in by_pattern.items():
            tied.sort(key=spellings.index)
            if pattern and len(tied) > 1 and (recorded := list(filter(self.records.knows, tied))):
                tied.sort(key=(location if location in recorded else recorded[0]).__ne__)
            ranked += tied
        return sorted(ranked, key=lambda spelling: not producers.get(spelling))

    def _wild_length(self, key: str) -> float:
        """How many characters of the path its most specific rule leaves to wildcards."""
        matches = self._registry.rules.matches(key)
        return len(key) - matches[0][0].literal_count if matches else float("inf")

    def _rival(self, spelling: str, task: Task, spellings: list[str]) -> Declaration | None:
        """Find another rule that is as specific for another spelling of the file, and whose inputs can be had."""
        rules = self._registry.rules
        for other in spellings:
            for pattern, rule, wildcards in rules.matches(other) if other != spelling else ():
                is_as_specific = len(other) - pattern.literal_count == self._wild_length(spelling)
                if is_as_specific and rule.declaration is not task.declaration:
                    if isinstance(self._try(other, rule, wildcards), Task):
                        return rule.declaration
        return None

    def _without_maker(self, key: str, missing: Missing) -> Steps:
        """Decide what a path that is no output is: a log, a source, a link to an output, or a folder of outputs."""
        known = self.known
        for output in self._registry.outputs_with_log(key) if self._registry.logs or self._registry.rule_logs else ():
            from pwflow.frontends.workflowfile.commands.filling import filled_path

            if os.path.exists(key) and not (os.path.exists(output) or key in self.records.journal.tables[LOGS]):
                break  # the user's file only has such a name
            maker = known.producers[output] if output in known.producers else (yield self._path(output))
            if isinstance(maker, Task) and key_of(filled_path(maker, "log") or ".", self._registry.root) == key:
                known.logs[key] = maker
                return maker
        if key.startswith(COPIES):
            return None if key in addresses and known.add_url(key) else missing
        if (
            missing.tried
            and os.path.exists(key)
            and (problem := refuse_as_source(self.spellings.of(key), missing, self.records))
        ):
            return self._stand_in(key, missing.tried[0][0], problem)
        if known.add_source(key):
            return None
        if target := self.spellings.locations.behind(key):
            found = known.producers[target] if target in known.producers else (yield self._path(target))
            if isinstance(found, Task):
                known.add_alias(key, target)
                return found
            if isinstance(found, Missing) and found.circular and os.path.exists(key):
                return Missing(key, circular=found.circular)
            if known.add_source(key, follow=True):
                return None
        if not missing.tried and self.spellings.holds_outputs(key):
            known.add_directory(key)
            return None
        return missing

    def _is_derived(self, key: str, missing: Missing) -> bool:
        """True if the path was made from the user's file that now needs it, as with rules to pack and to unpack.

        The user's file must not be remade from its own product.
        """
        origin = missing.circular
        if origin is None or not (os.path.exists(key) and os.path.exists(origin)):
            return False
        return self.records.success([key]) is not None and self.records.success([origin]) is None

    @cached_property
    def records(self) -> Records:
        return read_records()

    def _note_task(self, key: str, task: Task) -> Task:
        """Record the task as the maker of its outputs. Returns the same task found earlier, if there is one."""
        producers = self.known.producers
        for output in task.makes:
            twin = producers.get(output)
            if twin and twin.declaration is task.declaration and twin.makes == task.makes:
                task = twin
            elif task.wildcards is None or not self._registry.rules.has_closer_fit(output, task.declaration):
                producers.setdefault(output, task)
        producers[key] = task
        return task

    def _declared(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        """Make the task of a `file` or a `task`. A missing input is an error, and no rule is tried instead."""
        found = yield from self._task(name, declaration, wildcards, output)
        if isinstance(found, Task):
            return found
        if found.circular not in (None, name):
            return Missing(name).note(declaration, found)
        return self._stand_in(name, declaration, found.error(name, declaration, self._registry))

    def _stand_in(self, name: str, declaration: Declaration, problem: PwflowError) -> Task:
        """An empty task that raises `problem` if it enters the plan."""
        stand_in = without_files(name, GROUP, declaration, [])
        self.problems[stand_in] = problem
        return stand_in

    def _task(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        outer, self._reader_wildcards = self._reader_wildcards, wildcards or {}
        found = yield from self._builder.task(name, declaration, wildcards, output)
        self._reader_wildcards = outer
        return found

    def _by_rule(self, key: str) -> Steps:
        missing = Missing(key)
        best: Task | None = None
        literals_of_best = 0
        lacking: list[tuple[Pattern, Rule, dict[str, str], Missing]] = []
        matches = self._registry.rules.matches(key)
        for pattern, rule, wildcards in matches:
            if best and (pattern.literal_count < literals_of_best or rule.declaration is best.declaration):
                continue
            if not (self._limits.allows(rule, key) or (len(matches) == 1 and self._ends_chain(rule, wildcards))):
                continue
            self._limits.enter(rule, key)
            if len(wildcards) > 1 and pattern.is_in_doubt([key]):
                found = self._by_split(key, pattern, rule)
            else:
                found = yield from self._task(key, rule.declaration, wildcards, rule.fill_outputs(wildcards))
            self._limits.leave(rule, key, is_dead_end=isinstance(found, Missing) and not found.tried)
            if isinstance(found, Missing):
                missing.note(rule.declaration, found)
                lacking.append((pattern, rule, wildcards, found))
            elif best:
                first = show_place(best.place)
                message = f"two rules can make '{key}', and neither is more specific: this one, and the one at {first}"
                self.problems[best] = PwflowError(message, found.place)
            else:
                best, literals_of_best = found, pattern.literal_count
        if best:
            for pattern, rule, wildcards, lacked in lacking:
                is_general = literals_of_best < pattern.literal_count
                if problem := refuse_fallback(key, best, rule, wildcards, lacked, is_general, self.records):
                    self.problems[best] = problem
        return best or missing

    def _ends_chain(self, rule: Rule, wildcards: dict[str, str]) -> bool:
        """True if the rule's inputs are all sources or known already, so that no limit is needed to end the search."""
        if not rule.is_plain:
            return False
        files, rules, root = self._registry.files, self._registry.rules, self._registry.root
        keys = [path and key_of(path, root) for path in rule.fill_inputs(wildcards)]
        unknown = [key for key in keys if key not in self.known.producers]
        return all(key not in files and not rules.matches(key) and os.path.lexists(key) for key in unknown)

    def _by_split(self, key: str, pattern: Pattern, rule: Rule) -> Task | Missing:
        """Choose among the ways in which a path fits one pattern."""
        from pwflow.frontends.workflowfile.planning.splits import in_doubt

        results = [self._try(key, rule, wildcards) for wildcards in self._splits.candidates(pattern, key)]
        tasks = [result for result in results if isinstance(result, Task)]
        if tasks:
            chosen = self._splits.choose(tasks, self._reader_wildcards)
            return chosen or self._stand_in(key, rule.declaration, in_doubt(key, tasks))
        failure = next((result for result in results if isinstance(result, Missing)), results[0])
        if isinstance(failure, PwflowError):
            raise failure
        return failure

    def _try(self, key: str, rule: Rule, wildcards: dict[str, str]) -> Task | Missing | PwflowError:
        """Make a rule's task, but return an error instead of raising it: the wildcards may be a wrong guess."""
        was_open, chains, reader_wildcards = set(self._open), self._limits.chains(), self._reader_wildcards
        try:
            steps = self._task(key, rule.declaration, wildcards, rule.fill_outputs(wildcards))
            found: Task | Missing = self._drive(steps, rule.declaration)
        except PwflowError as error:
            self._open.intersection_update(was_open)
            self._limits.reset(chains)
            self._reader_wildcards = reader_wildcards
            return error
        return found

    @cached_property
    def _splits(self) -> SplitChooser:
        from pwflow.frontends.workflowfile.planning.splits import SplitChooser

        return SplitChooser(self._registry.root)

    def _in_directory_of_rule(self, key: str, missing: Missing) -> Steps:
        """Find a rule whose directory output holds the path."""
        producers = self.known.producers
        for parent in parents_of(key):
            if any(pattern.match(parent) is not None for pattern, _ in self._registry.rules.directories):
                found = producers[parent] if parent in producers else (yield self._path(parent))
                if isinstance(found, Task):
                    return found
                if isinstance(found, Missing):
                    missing.tried += found.tried
        return missing

    def _named_task(self, name: str) -> Steps:
        if name in self._named:
            return self._named[name]
        mark = "\0" + name  # unlike any path
        if mark in self._open:
            return Missing(name, circular=name)
        declaration, arguments = self._registry.read_call(name)
        self._open.add(mark)
        found = yield from self._declared(name, declaration, arguments, ())
        self._open.remove(mark)
        if isinstance(found, Task):
            self._named[name] = found
        return found

    def _not_a_path(self, entry: Declaration | Later | Optional, owner: Declaration) -> Steps:
        if isinstance(entry, Later):
            return self._later(entry, owner)
        if isinstance(entry, Optional):
            return self._optional(entry.input, owner)
        if entry.output[0] not in self._registry.named:
            raise PwflowError(f"the task '{entry}' belongs to another workflow", owner.site.place)
        return self._named_task(entry.output[0])

    def _optional(self, entry: Any, owner: Declaration) -> Steps:
        if isinstance(entry, Later):  # each path that it returns is optional by itself
            function = entry.function
            entry = Later(entry.site, entry.after, lambda: Optional(function() or ()))
        deps: list[Task] = []
        items = yield from self._items((entry,), owner, deps)
        if isinstance(items, Missing):
            return items
        return without_files(f"optional({_names(items)})", OPTIONAL, owner, deps, Parts(items, None, []))

    def _later(self, entry: Later, owner: Declaration) -> Steps:
        deps: list[Task] = []
        items = yield from self._items(entry.after, owner, deps)
        if isinstance(items, Missing):
            return items
        declaration = Declaration.empty("later", entry.site, owner.scope)
        later = without_files(f"later({_names(items)})", LATER, declaration, deps, Parts([], None, []))
        self.unexpanded[later] = entry.function
        self.read_by_later.update(key_of(item, self._registry.root) for item in items if isinstance(item, str))
        return later


def _names(items: list[str | Task]) -> str:
    return ", ".join(item if isinstance(item, str) else item.name for item in items[:3])


class SharedList:
    """A long list of paths that many tasks read. They all wait for one group, to avoid an edge for every pair."""

    def __init__(self, paths: Entries, keys: tuple[str, ...], group: Task) -> None:
        self.paths = paths
        self.keys = keys
        self.group = group


class TaskBuilder:
    """Makes a task from a declaration. `find_items` is the search's step that finds what each input is."""

    def __init__(self, root: str, known: KnownPaths, find_items: FindItems) -> None:
        self._root = root
        self._known = known
        self._find_items = find_items
        self._shared: dict[tuple[str, Entries], SharedList] = {}
        self._shared_by_id: dict[tuple[str, int], SharedList] = {}
        """The same lists by the ids of their entries, which spares hashing a list for each of its readers."""
        self._runs: PerList[list[tuple[Entries, bool]]] = PerList()

    def task(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        """Returns the task, or the first input that is Missing. A named task has no `output`."""
        try:
            input, spans = self._filled(declaration.input, declaration.input_spans, wildcards)
            needs = self._filled(declaration.properties.needs, None, wildcards)[0]
            after = self._filled(declaration.properties.after, None, wildcards)[0]
        except Exception as error:
            raise from_user_code(error, f"while finding the inputs of {name}", declaration.site.place) from None
        deps: list[Task] = []
        given: list[list[Any] | SharedList] = []
        needed: list[list[Any] | SharedList] = []
        for pieces, found in ((input, given), (needs, needed), (after, [])):
            for entries in pieces:
                if len(entries) > LONG_LIST and declaration.run is not None:
                    items = yield from self._long_list(name, entries, declaration, deps)
                else:
                    items = yield from self._find_items(entries, declaration, deps)
                if type(items) is Missing:
                    return items
                found.append(items)
        if len(deps) > 1:
            deps = list(dict.fromkeys(deps))

        if declaration.run is None or not output:
            parts = Parts(_items(given), spans, _items(needed))
            if len(output) == 1 and os.path.isfile(name) and self._known.add_source(name, follow=True):
                parts = Parts(list(output), None, parts.input + parts.needs)  # as a header stands for its includes
            return without_files(name, GROUP if declaration.run is None else NAMED, declaration, deps, parts, wildcards)
        makes = self._keys(output)
        if addresses:
            output = tuple(map(_local, output, makes))
        if not all(map(_are_paths, given + needed)):
            parts = Parts(_items(given), spans, _items(needed))
            return Task(makes[0], FILE, declaration, wildcards, output, makes, (), None, (), deps, parts)
        paths = join([found.paths if isinstance(found, SharedList) else tuple(found) for found in given])
        reads = join(map(self._keys, given + needed))
        return Task(makes[0], FILE, declaration, wildcards, output, makes, paths, spans, reads, deps)

    def _filled(self, entries: Entries, spans: Spans | None, wildcards: Any) -> tuple[list[Entries], Spans | None]:
        """The entries with the wildcards filled in. A long run of them that has no wildcard is a piece by itself."""
        if wildcards is None or not entries:
            return [entries] if entries else [], spans
        runs = self._runs.get(entries, _runs_of) if len(entries) > LONG_LIST else ()
        if not any(is_fixed for _, is_fixed in runs):
            entries, spans = fill(entries, spans, wildcards)
            return [entries], spans
        pieces, start = [], 0
        lengths: list[tuple[int, int]] = []
        for run, is_fixed in runs:
            parts = [] if is_fixed else [fill((entry,), {}, wildcards)[0] for entry in run]
            pieces.append(run if is_fixed else tuple(chain.from_iterable(parts)))
            lengths += enumerate(map(len, parts), start)
            start += len(run)
        return pieces, respan(spans, lengths)

    def _long_list(self, name: str, entries: Entries, owner: Declaration, deps: list[Task]) -> Steps:
        """Returns a SharedList if the entries are all paths, else what `find_items` returns."""
        shared = self._shared_by_id.get((owner.scope, id(entries))) or self._shared.get((owner.scope, entries))
        if shared is None:
            makers: list[Task] = []
            items = yield from self._find_items(entries, owner, makers)
            if type(items) is Missing or not _are_paths(items):
                deps += makers
                return items
            paths = tuple(items) if addresses else entries
            group = without_files(f"the inputs of {name}", GROUP, owner, list(dict.fromkeys(makers)))
            shared = self._shared[owner.scope, entries] = SharedList(paths, self._keys(paths), group)
            self._shared_by_id[owner.scope, id(entries)] = shared  # the other table keeps that id in use
        deps.append(shared.group)
        return shared

    def _keys(self, paths: Any) -> tuple[str, ...]:
        return paths.keys if type(paths) is SharedList else tuple([key_of(path, self._root) for path in paths])


def _local(path: str, key: str) -> str:
    return key if key in addresses else path


def _items(pieces: list[list[Any] | SharedList]) -> list[Any]:
    return [item for found in pieces for item in (found.paths if isinstance(found, SharedList) else found)]


def _are_paths(found: list[Any] | SharedList) -> bool:
    return isinstance(found, SharedList) or all(type(item) is str for item in found)


def _runs_of(entries: Entries) -> list[tuple[Entries, bool]]:
    """Split a rule's entries into long runs of plain paths, marked True, and the runs between those."""
    runs = [(tuple(run), is_text) for is_text, run in groupby(entries, lambda entry: type(entry) is str)]
    return [(run, is_text and len(run) > LONG_LIST) for run, is_text in runs]


class ChainLimits:
    """Ends a search through rules that could otherwise go on for ever, as from X to X.gz to X.gz.gz."""

    def __init__(self) -> None:
        self._chains: dict[Rule, list[int]] = {}
        """For each rule, the lengths of the paths that it is being tried for, outermost first."""
        self._dead_ends = 0

    def allows(self, rule: Rule, key: str) -> bool:
        """Whether the rule may be tried for this path.

        A rule may appear in its own chain only for a shorter path. But where a function gives its inputs the chain may
        be a count, as from step10 to step9, so `enter` limits only its length.
        """
        chain = self._chains.get(rule)
        return len(key) <= _LONGEST_PATH and (not chain or len(key) < chain[-1] or rule.computes_inputs)

    def enter(self, rule: Rule, key: str) -> None:
        chain = self._chains.setdefault(rule, [])
        if len(chain) > _LONGEST_COUNT:
            message = f"this rule is in its own chain more than {_LONGEST_COUNT:,} times, now for {show_name(key)}"
            raise PwflowError(message, rule.declaration.site.place)
        chain.append(len(key))

    def leave(self, rule: Rule, key: str, is_dead_end: bool) -> None:
        """Undo `enter`. Dead ends are counted, since rules that feed each other have too many orders to try."""
        self._chains[rule].pop()
        self._dead_ends += is_dead_end
        if self._dead_ends > _MOST_DEAD_ENDS:
            message = (
                f"the search gave up after {_MOST_DEAD_ENDS:,} chains of rules that lead nowhere, the last to "
                f"{show_name(key)}; give such rules narrower patterns"
            )
            raise PwflowError(message, rule.declaration.site.place)

    @property
    def rules_in_chain(self) -> list[Rule]:
        return [rule for rule, chain in self._chains.items() if chain]

    def note_progress(self) -> None:
        self._dead_ends = 0

    def chains(self) -> dict[Rule, list[int]]:
        return {rule: chain[:] for rule, chain in self._chains.items()}

    def reset(self, chains: dict[Rule, list[int]] | None = None) -> None:
        """Go back to the start, or to a result of `chains`, after an error has cut a search short."""
        self._chains = chains or {}
        self._dead_ends = 0
