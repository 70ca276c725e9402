"""Finds the task behind each name: a named task, a declared file, the directory that holds it, or a rule.

Of the rules that fit, the most specific one whose inputs can be had wins. A rule appears in its own chain only for a
shorter path, which ends the search for X.gz.gz. The search is a stack of generators, so no chain is too deep for it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from stat import S_ISDIR
from typing import Any

from pwflow.errors import PwflowError, show_place
from pwflow.graph.paths import key_of, parents_of
from pwflow.workflow.declaration import Declaration, Later, Optional, Spans
from pwflow.workflow.entries import Entries, fill
from pwflow.workflow.missing import Missing
from pwflow.workflow.properties import DEFAULTS
from pwflow.workflow.registry import LONG_LIST, Registry
from pwflow.workflow.rules import Rule
from pwflow.workflow.task import FILE, GATE, GROUP, NAMED, OPTIONAL, Parts, Task
from pwflow.workflow.user_code import explain

Found = Task | Missing | None
"""None is a source: a file that exists and that no task makes."""
Steps = Generator[Any, Any, Any]

_DEEPEST = 2_000_000
_LONGEST_COUNT = 100_000
_LONGEST_PATH = 4096
_UNKNOWN: Any = object()
_NO_DEPS: list[Task] = []  # shared, and never changed


class Search:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._root = registry.root
        self.known: dict[str, Task | None] = {}
        self.tokens: dict[str, str] = {}
        """For each source file, its key, size and mtime as text. This is its one `stat` in a run."""
        self.problems: dict[Task, PwflowError] = {}
        """Raised only if the task is really needed: it may have been found for a rule that then lost."""
        self.gates: dict[Task, Callable[[], Any]] = {}
        self._named: dict[str, Task] = {}
        self._open: set[str] = set()
        self._rule_lengths: dict[Rule, list[int]] = {}
        self._long_lists: dict[Entries, tuple[tuple[str, ...], Task]] = {}

    def resolve(self, entries: Entries, owner: Declaration) -> tuple[list[Any], list[Task]] | Missing:
        """The items that the entries become, and the tasks to wait for."""
        deps: list[Task] = []
        stack, answer = [self._items(entries, owner, deps)], None
        while stack:
            try:
                stack.append(stack[-1].send(answer))
                answer = None
            except StopIteration as end:
                stack.pop()
                answer = end.value
            if len(stack) > _DEEPEST:
                raise PwflowError(f"a chain of tasks is deeper than the limit of {_DEEPEST:,}", owner.site.place)
        return answer if isinstance(answer, Missing) else (answer or [], deps)

    def _items(self, entries: Entries, owner: Declaration, deps: list[Task]) -> Steps:
        items: list[Any] = []
        registry, known, root, scope = self._registry, self.known, self._root, owner.scope
        named = registry.named
        shortcut = None if registry.directories or registry.rules.directories else self._shortcut
        for entry in entries:
            if type(entry) is not str:
                found = yield self._special(entry, owner)
            elif (scope or entry in named or entry[-1] == "]") and (name := self._task_name(entry, scope)):
                found = self._named.get(name) or (yield self._named_task(name))
            else:
                key = key_of(entry, root)
                if key in known:
                    found = known[key]
                elif not shortcut or key in self._open or (found := shortcut(key)) is _UNKNOWN:
                    found = yield self._path(key)
            if found is None:
                items.append(entry)
            elif type(found) is Missing:
                return found
            else:
                deps.append(found)
                items.append(entry if found.role is FILE else found)
        return items

    def _shortcut(self, key: str) -> Any:
        """Without the stack: a source, or a task with one output whose few inputs are sources or already known."""
        registry, known = self._registry, self.known
        files, rules = registry.files, registry.rules
        declaration = files.get(key)
        if declaration is not None:
            input, output, properties, wildcards = declaration.input, declaration.output, declaration.properties, None
            if len(output) > 1 or (properties is not DEFAULTS and (properties.needs or properties.after)):
                return _UNKNOWN
        else:
            matches = rules.matches(key)
            if not matches:
                return None if self._is_source(key) else _UNKNOWN
            _, rule, wildcards = matches[0]
            if len(matches) > 1 or not rule.is_plain:
                return _UNKNOWN
            declaration, output = rule.declaration, (key,)
            input = rule.fill_inputs(wildcards)
        if declaration.run is None or declaration.scope or len(input) > LONG_LIST:
            return _UNKNOWN
        deps = _NO_DEPS
        for path in input:
            if type(path) is not str or not path or path in registry.named or key_of(path, self._root) is not path:
                return _UNKNOWN
            if path not in known:
                if path in files or (rules.all and rules.matches(path)) or not self._is_source(path):
                    return _UNKNOWN
            elif found := known[path]:
                if found.role is not FILE:
                    return _UNKNOWN
                deps = [*deps, found]
        makes = output if output[0] is key else (key,)
        task = Task(key, FILE, declaration, wildcards, output, makes, input, declaration.input_spans, input, deps)
        known[key] = task
        return task

    def _is_source(self, key: str) -> bool:
        try:
            status = os.stat(key)
        except PermissionError as error:
            raise PwflowError(f"cannot look at {key}: {error.strerror}") from None
        except OSError:
            return False
        if not S_ISDIR(status.st_mode):
            self.tokens[key] = f"\0{key}\0{status.st_size} {status.st_mtime_ns}"
        self.known[key] = None
        return True

    def _path(self, key: str) -> Steps:
        if key in self._open:
            return Missing(key, circular=key)
        registry = self._registry
        self._open.add(key)
        found: Found
        if declaration := registry.files.get(key):
            found = yield from self._declared(key, declaration, None, declaration.output)
        elif holder := next((p for p in parents_of(key) if p in registry.directories), None):
            found = self.known.get(holder) or (yield self._path(holder))
        else:
            found = yield from self._by_rule(key)
            if isinstance(found, Missing) and registry.rules.directories:
                found = yield from self._in_directory(key, found)
            if isinstance(found, Missing) and self._is_source(key):
                found = None
        self._open.remove(key)
        if isinstance(found, Task):
            self.known[key] = found
            for other in found.makes:
                self.known.setdefault(other, found)
        return found

    def _in_directory(self, key: str, missing: Missing) -> Steps:
        for parent in parents_of(key):
            if any(pattern.match(parent) is not None for pattern, _ in self._registry.rules.directories):
                found = self.known[parent] if parent in self.known else (yield self._path(parent))
                if isinstance(found, Task):
                    return found
                if isinstance(found, Missing):
                    missing.tried += found.tried
        return missing

    def _by_rule(self, key: str) -> Steps:
        missing = Missing(key)
        best: tuple[int, Task] | None = None
        for pattern, rule, wildcards in self._registry.rules.matches(key):
            if best and (pattern.literal_count < best[0] or rule.declaration is best[1].declaration):
                continue
            lengths = self._rule_lengths.setdefault(rule, [])
            # With a function the chain may be a count, as from step9 to step10, so only its length is bounded.
            counts = not all(hasattr(entry, "fill") or type(entry) is str for entry in rule.declaration.input)
            if (lengths and len(key) >= lengths[-1] and not counts) or len(key) > _LONGEST_PATH:
                continue
            if len(lengths) > _LONGEST_COUNT:
                message = f"this rule is in its own chain more than {_LONGEST_COUNT:,} times, now for {key}"
                raise PwflowError(message, rule.declaration.site.place)
            output = tuple([pattern.fill(wildcards) for pattern in rule.outputs])
            lengths.append(len(key))
            found = yield from self._task(key, rule.declaration, wildcards, output)
            lengths.pop()
            if isinstance(found, Missing):
                missing.note(rule.declaration, found)
            elif best:
                first = show_place(best[1].place)
                message = f"two rules can make '{key}', and neither is more specific: this one, and the one at {first}"
                self.problems[best[1]] = PwflowError(message, found.place)
            else:
                best = pattern.literal_count, found
        return best[1] if best else missing

    def _declared(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        """A task that the user has named. If an input cannot be had, that is an error, and no other way is tried."""
        found = yield from self._task(name, declaration, wildcards, output)
        if isinstance(found, Task):
            return found
        if found.circular not in (None, name):
            return Missing(name).note(declaration, found)
        task = Task(name, GROUP, declaration, wildcards, (), (), (), None, (), [])
        self.problems[task] = found.error(name, declaration, self._registry)
        return task

    def _task(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        input, spans, needs, after = self._entries(name, declaration, wildcards)
        makes = tuple([key_of(path, self._root) for path in output])
        deps: list[Task] = []
        shared = self._long_lists.get(input) if len(input) > LONG_LIST else None
        lists: list[Any] = []
        for entries in (() if shared else input, needs, after):
            lists.append((yield from self._items(entries, declaration, deps)) if entries else [])
            if isinstance(lists[-1], Missing):
                return lists[-1]
            if len(lists) == 1 and not shared and len(input) > LONG_LIST and declaration.run is not None:
                shared = self._share(name, declaration, input, lists[0], deps)
        if shared:
            deps.append(shared[1])
        items, needed = list(input) if shared and (needs or declaration.run is None) else lists[0], lists[1]
        if len(deps) > 1:
            deps = list(dict.fromkeys(deps))
        if declaration.run is None or not output:
            if output and len(output) == 1 and os.path.isfile(name) and self._is_source(name):
                items, spans, needed = list(output), None, items + needed
            role, parts = (
                GROUP if declaration.run is None else NAMED,
                Parts(list(input) if shared and not items else items, spans, needed),
            )
            return Task(name, role, declaration, wildcards, (), (), (), None, (), deps, parts)
        if any(type(item) is not str for item in items + needed):
            return Task(
                makes[0], FILE, declaration, wildcards, output, makes, (), None, (), deps, Parts(items, spans, needed)
            )
        reads = shared[0] if shared else tuple([key_of(path, self._root) for path in input])
        reads += tuple([key_of(path, self._root) for path in needs])
        return Task(makes[0], FILE, declaration, wildcards, output, makes, input, spans, reads, deps)

    def _share(self, name: str, owner: Declaration, input: Entries, items: list[Any], deps: list[Task]) -> Any:
        """Tasks that read one long list wait for one group, or there would be an edge for every pair."""
        if any(type(item) is not str for item in items):
            return None
        group = Task(f"the inputs of {name}", GROUP, owner, None, (), (), (), None, (), list(dict.fromkeys(deps)))
        deps.clear()
        return self._long_lists.setdefault(input, (tuple([key_of(path, self._root) for path in input]), group))

    def _entries(
        self, name: str, declaration: Declaration, wildcards: Any
    ) -> tuple[Entries, Spans | None, Entries, Entries]:
        properties = declaration.properties
        if wildcards is None:
            return declaration.input, declaration.input_spans, properties.needs, properties.after
        try:
            input, spans = fill(declaration.input, declaration.input_spans, wildcards)
            needs, after = (
                fill(entries, None, wildcards)[0] if entries else () for entries in (properties.needs, properties.after)
            )
        except Exception as error:
            raise explain(error, f"while finding the inputs of {name}", declaration.site.place) from None
        return input, spans, needs, after

    def _task_name(self, entry: str, scope: str) -> str | None:
        """The full name, from the innermost namespace that has it."""
        bare = entry.partition("[")[0] if entry[-1] == "]" else entry
        while scope + bare not in self._registry.named:
            if not scope:
                return None
            scope = "".join(scope[:-1].rpartition(":")[:2])
        return scope + entry

    def _named_task(self, name: str) -> Steps:
        if "\0" + name in self._open:
            return Missing(name, circular=name)
        bare, _, listed = name[:-1].partition("[") if name[-1] == "]" else (name, "", "")
        declaration = self._registry.named[bare]
        names, values = declaration.properties.args, [value.strip() for value in listed.split(",")] if listed else []
        if len(values) != len(names):
            usage = f"{bare}[{','.join(names)}]" if names else f"{bare}, with no arguments"
            raise PwflowError(f"'{name}' does not fit this task, which is called as {usage}", declaration.site.place)
        self._open.add("\0" + name)
        found = yield from self._declared(name, declaration, dict(zip(names, values, strict=True)) or None, ())
        self._open.remove("\0" + name)
        if isinstance(found, Task):
            self._named[name] = found
        return found

    def _special(self, entry: Any, owner: Declaration) -> Steps:
        if isinstance(entry, Declaration):
            name = entry.output[0]
            if name not in self._registry.named:
                raise PwflowError(f"the task '{name}' belongs to another workflow", owner.site.place)
            return self._named.get(name) or (yield self._named_task(name))
        if isinstance(entry, Optional) and isinstance(entry.input, Later):
            later = entry.input
            entry = Optional(Later(later.site, later.after, lambda: Optional(later.function() or ())))
        deps: list[Task] = []
        items = yield from self._items(entry.after if isinstance(entry, Later) else (entry.input,), owner, deps)
        if isinstance(items, Missing):
            return items
        names = ", ".join(item if isinstance(item, str) else item.name for item in items[:3])
        if isinstance(entry, Optional):
            return Task(f"optional({names})", OPTIONAL, owner, None, (), (), (), None, (), deps, Parts(items, None, []))
        site = Declaration("later", entry.site, owner.scope, (), None, (), None, None, DEFAULTS)
        gate = Task(f"later({names})", GATE, site, None, (), (), (), None, (), deps, Parts([], None, []))
        self.gates[gate] = entry.function
        return gate
