"""Scans a task's own text: its command or Python function, and its `setup`, `params` and `env`.

One scan serves all tasks of a rule, except those whose wildcards spell the name of a file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.commands.filling import filled_env, filled_setup
from pwflow.frontends.workflowfile.declaring.declaration import Declaration, ScriptCommand
from pwflow.frontends.workflowfile.discovery.process import INPUT, OUTPUT
from pwflow.frontends.workflowfile.discovery.scanner import NOTHING, References, Scanner, text_of
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of
from pwflow.remote.view import Paths

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.python.source import Sources

_WILDCARD = re.compile(r"pwflow_(\d+)_wild(?:\.x(?![a-z]))?")
_MOST_VALUES = 10_000
_MOST_CACHED = 10_000


def names_nothing(named: References) -> bool:
    others = named.written or named.variables or named.globs or named.appended
    return not (named.files or others or named.computed or named.given or named.lists or named.pieces)


class _RulePattern(NamedTuple):
    """What a rule's text names. The three lists hold what varies with its wildcards."""

    fixed: References
    words: list[str]  # it may read these
    paths: list[str]  # those of the words that are paths, whatever the wildcards are
    written: list[str]


class TaskText:
    def __init__(
        self,
        root: str,
        recipes: Recipes,
        scanner: Scanner,
        is_there: Callable[[str], bool],
        join: Callable[[list[References]], References],
    ) -> None:
        self._root = root
        self._recipes = recipes
        self._templates = recipes.templates
        self._scanner = scanner
        self._is_there = is_there
        self._join = join
        self.plain_rules: set[Declaration] = set()
        """The declarations whose command is known to name nothing, whatever a task's wildcards are."""
        self._by_text: dict[object, References] = {}
        self._by_rule: dict[Declaration, References] = {}
        self._patterns: dict[Declaration, _RulePattern | None] = {}
        self._action_texts: dict[int, str] = {}

    def names(self, task: Task) -> References:
        return self._by_rule.get(task.declaration) or self._scan_once(task)

    def forget(self) -> None:
        for table in (self._by_text, self._by_rule, self.plain_rules, self._patterns):
            table.clear()

    def code_of(self, task: Task) -> str:
        run = task.declaration.run
        if callable(run) and id(run) not in self._action_texts:
            self._action_texts[id(run)] = text_of(run, self._sources)
        return self._action_texts[id(run)] if callable(run) else run or ""

    def _scan_once(self, task: Task) -> References:
        declaration, wildcards = task.declaration, task.wildcards
        if isinstance(declaration.run, str) and "dirname" in declaration.run:  # its paths' folders matter
            return self._scan(task) or NOTHING
        if not wildcards:  # many `file` declarations have one command, and no properties
            key = declaration.run if isinstance(declaration.run, str) else id(declaration.run), declaration.properties
            if key not in self._by_text:
                self._by_text[key] = self._scan(task) or NOTHING
            return self._note_shared(declaration, self._by_text[key])
        if callable(declaration.properties.params):
            return self._scan(task) or NOTHING
        if declaration not in self._patterns:
            self._patterns[declaration] = self._scan_pattern(task)
        pattern = self._patterns[declaration]
        if pattern is None:
            return self._scan(task) or NOTHING
        fixed, words, paths, written = pattern
        if not (words or written):
            self._by_rule[declaration] = fixed
            return self._note_shared(declaration, fixed)
        if any(map(self._is_there, self.filled(words, wildcards))):
            return self._scan(task) or NOTHING
        written, appended = self.filled(written, wildcards), self.filled(fixed.appended, wildcards)
        files = fixed.files.union(self.filled(paths, wildcards))  # missing now, but one that appears is a change
        return self._join(
            [fixed._replace(files=files, written=fixed.written.union(written), appended=frozenset(appended))]
        )

    def _note_shared(self, declaration: Declaration, named: References) -> References:
        if type(declaration.run) is str and names_nothing(named):
            self.plain_rules.add(declaration)
        return named

    def filled(self, patterns: Iterable[str], wildcards: dict[str, str]) -> list[str]:
        """The keys that a task with these wildcards means by paths from the scan of its rule."""
        values = list(wildcards.values())
        return [key_of(_WILDCARD.sub(lambda found: values[int(found[1])], text), self._root) for text in patterns]

    def _scan_pattern(self, task: Task) -> _RulePattern | None:
        """Try each wildcard as a plain word and as a file's name. None if such text cannot stand in its place."""
        scans = []
        for ending in ("", ".x"):
            probe = copy(task)
            probe.wildcards = {name: f"pwflow_{index}_wild{ending}" for index, name in enumerate(task.wildcards or ())}
            try:
                scans.append(self._scan(probe))
            except PwflowError:
                return None
        if None in scans:
            return None
        named, varies = self._join([scan for scan in scans if scan]), _WILDCARD.search
        if any(map(varies, named.globs | named.variables | named.circumstances | named.computed)):
            return None
        files, written = set(filter(varies, named.files)), set(filter(varies, named.written))
        fixed = named._replace(files=named.files - files, written=named.written - written)
        paths = files & (scans[0] or NOTHING).files
        return _RulePattern(self._join([fixed]), list(files), list(paths), list(written))

    def _scan(self, task: Task) -> References | None:
        """Returns None if the command cannot be filled in, which validation reports."""
        run, properties = task.declaration.run, task.declaration.properties
        env, setup = filled_env(task), filled_setup(task)
        params = self._recipes.params(task) if properties.params else {}
        commands = [setup] if setup else []
        try:
            if isinstance(run, str):
                commands.append(self._command(task, first=False))
                params = params if "params" in self._templates.of(task).uses else {}
            if properties.first and "run" in properties.first:
                commands.append(self._command(task, first=True))
        except ValueError:
            return None
        texts = (*env.values(), *strings_in(params))
        code = self.code_of(task) if callable(run) else ""
        if isinstance(run, ScriptCommand):
            from pwflow.frontends.workflowfile.commands.scripts import told

            env |= told({"input": INPUT, "wildcards": task.wildcards, "params": params})
        key = "\n".join(commands), texts, tuple(env.items()), code
        named = self._by_text.get(key)
        if named is None:
            if len(self._by_text) > _MOST_CACHED:
                self._by_text.clear()
            found = [self._scanner.command(key[0], env)] if commands else []
            if code:
                found.append(self._scanner.command(["python", "-c", code], env))
            named = self._by_text[key] = self._join(found + [*map(self._scanner.value, texts)])
        return named

    @cached_property
    def _sources(self) -> Sources:
        from pwflow.frontends.workflowfile.python.source import Sources

        return Sources()

    def _command(self, task: Task, first: bool) -> str:
        """The command as a script, with stand-ins for its paths and resources."""
        template = self._templates.of(task, first)
        if not template.uses or isinstance(task.declaration.run, ScriptCommand):
            return template.text
        values: dict[str, object] = dict.fromkeys(template.uses, "1")
        values.update(log=os.devnull, scratch="/scratch")
        values.update(task.wildcards or (), input=_AnyPart(INPUT), output=_AnyPart(OUTPUT), mpirun="mpirun")
        if "dirname" in template.text:
            values["output"] = _AnyPart(os.path.join(os.path.dirname(task.name), OUTPUT))
        if "params" in template.uses:
            values["params"] = self._recipes.params(task)
        return template.script(values)


class _AnyPart(Paths):
    """One path that also answers for each part of a list of paths, by name or by position."""

    class _AllNames:
        def __contains__(self, name: str) -> bool:
            return True

    def __init__(self, path: str) -> None:
        super().__init__([path])
        self._spans = self._AllNames()  # type: ignore[assignment]

    def __getitem__(self, index: object) -> _AnyPart:  # type: ignore[override]
        return self


def strings_in(params: Mapping[str, object]) -> Iterator[str]:
    pending = list(params.values())
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, str | os.PathLike):
            yield str(os.fspath(value))
        elif isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
