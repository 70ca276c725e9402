"""What a task's own text names: its command, `setup`, `params` and `env`, and the scripts among its inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from copy import copy
from fnmatch import fnmatchcase

from pwflow.errors import PwflowError
from pwflow.graph.paths import key_of, parents_of
from pwflow.remote.view import Paths
from pwflow.store.records import Records
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.entries import LONG_LIST, fill
from pwflow.workflow.discovery.scanner import INPUT, OUTPUT, Named, Scanner
from pwflow.workflow.filling import fill_text, filled_env, filled_setup
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.templates import Templates

NOTHING = Named(frozenset(), frozenset(), frozenset())
_WILDCARD = re.compile(r"pwflow_(\d+)_wild(?:\.x(?![a-z]))?")
_MOST_VALUES = 10_000
_MOST_CACHED = 10_000


class Mentions:
    def __init__(self, plan: Plan, records: Records, recipes: Recipes, templates: Templates) -> None:
        self._records = records
        self._plan = plan
        self._recipes = recipes
        self._templates = templates
        self.scanner = Scanner(plan.root, self.output_at)
        self._by_text: dict[object, Named] = {}
        self._by_rule: dict[Declaration, Named] = {}
        self._patterns: dict[Declaration, tuple[Named, list[str], list[str]] | None] = {}
        self._long_lists: dict[int, tuple[object, Named]] = {}
        self._left_out: tuple[Task | None, set[str]] = None, set()
        """For the task that was asked about last, the paths that it does not track."""
        self.written: set[str] = set()
        """The undeclared files that the tasks of this run write."""
        self.links: dict[str, set[str]] = {}
        """For an output, the other paths by which tasks name it."""
        self.changes_status = False
        """Whether a task of this run sets modes or makes hard links, either of which moves a file's ctime."""
        self.comes_before: dict[str, set[str]] = {}
        """For a task, the tasks that name its output although it depends on them. They cannot be reading it."""

    def of(self, task: Task) -> Named:
        named = self._by_rule.get(task.declaration) or self._in_text(task)
        if len(task.reads) > LONG_LIST:
            if id(task.reads) not in self._long_lists:
                self._long_lists[id(task.reads)] = task.reads, self._join([*map(self.scanner.script, task.reads)])
            return self._join([named, self._long_lists[id(task.reads)][1]])
        runs = named.runs
        for key in task.reads:
            if any(script := self.scanner.script(key, runs)):
                named = self._join([named, script])
        return named

    def of_commands(self, task: Task, commands: list[str | list[str]]) -> Named:
        """For the commands that a Python action has run."""
        env = filled_env(task)
        return self._join([self.of(task), *(self.scanner.command(command, env) for command in commands)])

    def forget(self, key: str) -> None:
        """Call when a file has been made or edited. If it is a script, it may name other files now."""
        if self.scanner.forget(key):
            self._by_text.clear()
            self._by_rule.clear()
            self._patterns.clear()
            self._long_lists.clear()

    def _in_text(self, task: Task) -> Named:
        """One scan serves all tasks of a rule, but for those whose wildcards spell the name of a file."""
        declaration, wildcards = task.declaration, task.wildcards
        if not wildcards:  # many `file` declarations have one command, and no properties
            key = declaration.run if isinstance(declaration.run, str) else None, declaration.properties
            if key not in self._by_text:
                self._by_text[key] = self._scan(task) or NOTHING
            return self._by_text[key]
        if callable(declaration.properties.params):
            return self._scan(task) or NOTHING
        if declaration not in self._patterns:
            self._patterns[declaration] = self._scan_pattern(task)
        pattern = self._patterns[declaration]
        if pattern is None:
            return self._scan(task) or NOTHING
        fixed, files, written = pattern
        if not (files or written):
            self._by_rule[declaration] = fixed
            return fixed
        if any(os.path.lexists(key) or self.is_made(key) for key in self._filled(files, wildcards)):
            return self._scan(task) or NOTHING
        return self._join([fixed, NOTHING._replace(written=frozenset(self._filled(written, wildcards)))])

    def _filled(self, patterns: list[str], wildcards: dict[str, str]) -> list[str]:
        values = list(wildcards.values())
        return [key_of(_WILDCARD.sub(lambda found: values[int(found[1])], text), self._plan.root) for text in patterns]

    def _scan_pattern(self, task: Task) -> tuple[Named, list[str], list[str]] | None:
        """What the rule names whatever its wildcards are, then the read and the written paths that hold one.

        Each wildcard is tried as a plain word and as a file's name. None if such text cannot stand in its place.
        """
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
        if any(map(varies, named.globs | named.variables)):
            return None
        files, written = set(filter(varies, named.files)), set(filter(varies, named.written))
        fixed = named._replace(files=named.files - files, written=named.written - written)
        return self._join([fixed]), list(files), list(written)

    def _scan(self, task: Task) -> Named | None:
        """None if the command cannot be filled in, which validation reports."""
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
        texts = (*env.values(), *_strings(params))
        key = "\n".join(commands), texts, tuple(env)
        named = self._by_text.get(key)
        if named is None:
            if len(self._by_text) > _MOST_CACHED:
                self._by_text.clear()
            found = [self.scanner.command(key[0], env)] if commands else []
            named = self._by_text[key] = self._join(found + [*map(self.scanner.value, texts)])
        return named

    def _command(self, task: Task, first: bool) -> str:
        template = self._templates.of(task, first)
        if not template.uses:
            return template.text
        values: dict[str, object] = dict.fromkeys(template.uses, "1")
        values.update(task.wildcards or (), input=_AnyPart(INPUT), output=_AnyPart(OUTPUT), mpirun="mpirun")
        if "params" in template.uses:
            values["params"] = self._recipes.params(task)
        return template.script(values)

    def _join(self, parts: list[Named]) -> Named:
        parts = [part for part in parts if any(part)]
        if not parts:
            return NOTHING
        files, written, variables, globs, changes_status, runs = zip(*parts, strict=True)
        joint = Named(
            frozenset(key for keys in files for key in keys if INPUT not in key and OUTPUT not in key),
            frozenset(key for keys in written for key in keys if key == INPUT or not (INPUT in key or OUTPUT in key)),
            frozenset().union(*variables),
            frozenset(key for keys in globs for key in keys if INPUT not in key and OUTPUT not in key),
            any(changes_status),
            frozenset().union(*runs),
        )
        self.written |= joint.written
        self.changes_status |= joint.changes_status
        return joint

    def is_untracked(self, task: Task, name: str) -> bool:
        """`name` is a key, or a variable with its `$`. A file in `after`, and the task's checkpoint, never count."""
        properties = task.declaration.properties
        if name.startswith("$"):
            return any(
                fnmatchcase(name, "$" + entry[1:].strip("{}")) for entry in properties.untracked if entry[:1] == "$"
            )
        if not (properties.untracked or properties.after or properties.checkpoint):
            return False
        if self._left_out[0] is not task:
            after = fill(properties.after, None, task.wildcards)[0] if task.wildcards else properties.after
            own = [fill_text(text, task.wildcards) for text in (*properties.untracked, properties.checkpoint) if text]
            paths = [os.path.expanduser(path) for path in (*own, *after) if isinstance(path, str)]
            self._left_out = task, {key_of(path, self._plan.root) for path in paths}
        if not self._left_out[1].isdisjoint([name, ".", *parents_of(name)]):
            return True
        return any(fnmatchcase(name, key_of(entry, self._plan.root)) for entry in properties.untracked if entry)

    def output_at(self, key: str) -> str | None:
        """The output that a path is, or leads to through links."""
        if self.is_made(key):
            return key
        if output := next(filter(self.is_made, self._plan.locations.chain(key)), None):
            self.links.setdefault(output, set()).add(key)
        return output

    def is_made(self, key: str) -> bool:
        """Whether a task that is declared, planned or on record makes this file, or the directory that it lies in."""
        registry, producers = self._plan.registry, self._plan.producers
        paths = [key, *parents_of(key)] if registry.has_directories else [key]
        return any(
            path in registry.files
            or producers.get(path)
            or (self._records.knows(path) and registry.rules.matches(path))
            for path in paths
        )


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


def _strings(params: Mapping[str, object]) -> Iterator[str]:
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
