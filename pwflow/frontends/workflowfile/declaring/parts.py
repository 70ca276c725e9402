"""A workflow that another includes with a `prefix` or `params`. It has its own variables, and its files lie apart.

Its outputs get the prefix as they are declared. An input gets it only if the part itself makes that file, which is
known once all of the part is read. Any other input is a file of the including workflow.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, count
from types import ModuleType
from typing import Any

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import (
    DEFAULTS,
    Declaration,
    Entries,
    Later,
    Optional,
    Spans,
    bound_to,
    read_entries,
)
from pwflow.frontends.workflowfile.declaring.loading import REQUIRED, Parameters
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.model.paths import key_of, parents_of
from pwflow.remote.patterns import Pattern, escape

_DEEPEST_SEARCH = 20


class Part:
    """`registry` returns the workflow's, which is another one in each run. `parameters` are the command line's."""

    def __init__(
        self,
        registry: Callable[[], Registry],
        module: ModuleType,
        path: str,
        prefix: str,
        params: Mapping[str, object],
        parameters: Parameters,
    ) -> None:
        self._registry = registry
        self._outer = outer = registry().part
        self.module = module
        vars(module)["param"] = self.param  # for the functions that are called once the part is read
        self._path = path
        prefix += "/" * prefix[-1:].isalnum()
        self._prefix: str = outer._prefix + prefix if outer and prefix[:1] != "/" else prefix
        self._scope: str = registry().scope
        if self._scope == (outer._scope if outer else "") or self._scope in registry().parts:  # it has no namespace yet
            stem = prefix if prefix.strip("./") else os.path.splitext(path)[0].removesuffix("/Workflowfile")
            stem = self._scope + re.sub(r"[^\w.+-]+", ":", stem).strip(":._-")
            scopes = (f"{stem}{number}:" for number in chain([""], count(2)))
            self._scope = next(scope for scope in scopes if scope not in registry().parts)
        self._given = Parameters(params)
        registry().parameters[self._scope] = self._given.values
        self._given_names = set(params)
        self._parameters = parameters
        self._own: set[Declaration] = set()
        """What the part has declared, with the parts that it includes."""
        self._unplaced: list[Declaration] = []
        self._is_read = False
        self._first: Declaration | None = None

    def param(self, name: str, default: Any = REQUIRED) -> Any:
        """A value that `include` was not given is the including workflow's."""
        if name in self._given_names:
            return self._given.read(name, default)
        self._given.defaults[name] = None
        return self._outer.param(name, default) if self._outer else self._parameters.read(name, default)

    @contextmanager
    def declaring(self) -> Iterator[None]:
        """While the part's file, or one of its `later` functions, is run."""
        registry = self._registry()
        outer = registry.part, registry.scope, registry.first
        registry.part, registry.scope, registry.first = self, registry.scope if self._is_read else self._scope, None
        try:
            yield
        finally:
            self._first = self._first or registry.first
            registry.part, registry.scope, registry.first = outer
        if self._outer and not self._outer._is_read:  # which may yet declare what this part reads
            self._outer._unplaced += self._unplaced
        for declaration in self._unplaced:
            self._place_inputs(declaration)
        self._unplaced, self._is_read = [], True

    def finish(self) -> list[Declaration]:
        """Call once the part is read. Returns its default target, if it has one."""
        try:
            self._given.check_all_read()
        except PwflowError as error:
            raise PwflowError(error.message.replace("the workflow", self._path, 1)) from None
        registry = self._registry()
        own = registry.named.get(self._scope + "default") or self._first
        inner = [
            target for scope in registry.parts if scope.startswith(self._scope) for target in registry.parts[scope]
        ]
        registry.parts[self._scope] = [*registry.parts.get(self._scope, ()), own] if own else inner
        return [own] if own else inner

    def add(self, declaration: Declaration) -> None:
        """Take in a new declaration, before the registry files it."""
        properties = declaration.properties
        prefix = escape(self._prefix) if declaration.kind == "rule" else self._prefix
        if declaration.kind != "task":
            declaration.output = tuple(path if _is_absolute(path) else prefix + path for path in declaration.output)
        if properties is not DEFAULTS:
            for name in ("log", "checkpoint"):
                if (path := getattr(properties, name)) and not _is_absolute(path):
                    setattr(properties, name, prefix + path)
            folder = os.path.dirname(self._path)
            if properties.software and os.path.exists(beside := os.path.join(folder, properties.software)):
                properties.software = beside
        part: Part | None = self
        while part:
            part._own.add(declaration)
            part = part._outer
        self._unplaced.append(declaration)
        if self._is_read:  # so that a `later` function which is called twice declares the same twice
            self._place_inputs(declaration)

    def _place_inputs(self, declaration: Declaration) -> None:
        if declaration.kind == "task":  # it may have been merged with others of its name
            declaration = self._registry().named.get(declaration.output[0], declaration)
        self._registry().part_of.setdefault(declaration, self)  # the innermost part comes first
        declaration.input = self._placed(declaration.input)
        if (properties := declaration.properties) is not DEFAULTS:
            properties.needs, properties.after = self._placed(properties.needs), self._placed(properties.after)

    def _placed(self, entries: Entries) -> Entries:
        return tuple(map(self._place, entries))

    def _place(self, entry: Any) -> Any:
        if type(entry) is str:
            return self.locate(entry)
        if type(entry) is Pattern:
            pattern, fill = Pattern(entry.text), entry.fill
            pattern.fill = lambda wildcards: self.locate(fill(wildcards))
            return pattern
        if isinstance(entry, Later):
            return Later(entry.site, self._placed(entry.after), partial(self._call_later, entry.function))
        if isinstance(entry, Optional):
            return Optional(self._place(entry.input))
        return entry if isinstance(entry, Declaration) else lambda wildcards: self._result(entry(wildcards))

    def _result(self, value: Any) -> Any:
        """What one of the part's functions has returned, in the same shape."""
        entries, spans = read_entries(value)
        return _regrouped(self._placed(entries), spans)

    def _call_later(self, function: Callable[..., Any], wildcards: dict[str, str] | None = None) -> Any:
        """Meanwhile the part's `glob` and `match` look for its own files where they are."""
        names = vars(self.module)
        finders = {name: names[name] for name in ("glob", "match") if _is_ours(names.get(name))}
        names.update({name: partial(self._find, finder) for name, finder in finders.items()})
        try:
            with self.declaring():
                result = function() if wildcards is None else bound_to(function, wildcards)()
        finally:
            names.update(finders)
        return self._result(() if result is None else result)

    def _find(self, finder: Callable[[str], Any], pattern: str | os.PathLike[str]) -> Any:
        pattern = os.fspath(pattern)
        return finder(self.locate(pattern)) if self._makes(self._prefix + pattern) else finder(pattern)

    def locate(self, path: str) -> str:
        """Where a file lies that the part names as an input."""
        if _is_absolute(path) or (self._prefix and path.startswith(self._prefix) and self._makes(path)):
            return path
        if self._makes(self._prefix + path) and (self._can_make(self._prefix + path) or not self._exists(path)):
            return self._prefix + path
        return self._outer.locate(path) if self._outer and self._outer._is_read else path

    def _makes(self, path: str) -> bool:
        """Whether the path is an output of the part, lies in one, or fits one of its rules."""
        registry = self._registry()
        key = key_of(path, registry.root)
        if registry.files.get(key) in self._own or self._rules_for(key):
            return True
        return registry.has_directories and any(
            registry.directories.get(folder) in self._own
            or any(
                rule.declaration in self._own and pattern.match(folder) for pattern, rule in registry.rules.directories
            )
            for folder in parents_of(key)
        )

    def _rules_for(self, key: str) -> list[tuple[Declaration, dict[str, str]]]:
        matches = self._registry().rules.matches(key)
        return [(rule.declaration, wildcards) for _, rule, wildcards in matches if rule.declaration in self._own]

    def _can_make(self, path: str, depth: int = 0) -> bool:
        """False if only rules that lack an input fit the path, as `{name}.txt` from `{name}.raw` fits a notes.txt."""
        key = key_of(path, self._registry().root)
        rules = self._rules_for(key)
        if not rules or key in self._registry().files:
            return self._makes(path)
        return depth < _DEEPEST_SEARCH and any(
            all(
                self._exists(wanted) or self._can_make(self._prefix + wanted, depth + 1)
                for wanted in (Pattern(entry.text).fill(wildcards) for entry in rule.input if type(entry) is Pattern)
            )
            for rule, wildcards in rules
        )

    def _exists(self, path: str) -> bool:
        """Whether the including workflow has this file, or a task for it."""
        registry = self._registry()
        key = key_of(self._outer.locate(path) if self._outer else path, registry.root)
        if key in registry.files or os.path.lexists(key):
            return True
        return any(rule.declaration not in self._own for _, rule, _ in registry.rules.matches(key))


def _is_absolute(path: str) -> bool:
    return path[0] == "/" or "://" in path


def _is_ours(function: object) -> bool:
    return getattr(function, "__module__", None) == "pwflow.remote.finding"


def _regrouped(entries: Entries, spans: Spans | None) -> Any:
    if spans is None:
        return entries
    return {name: entries[span[0]] if len(span) == 1 else entries[span[0] : span[1]] for name, span in spans.items()}
