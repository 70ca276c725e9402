"""Warns of a project script that a task runs but does not declare, since a change to it would rerun nothing."""

from __future__ import annotations

import os
from collections import Counter

from pwflow.errors import Warn
from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.declaration import Site
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.templates import Templates

_MOST_WARNINGS = 5
_MOST_LOOKS = 200


class ScriptCheck:
    def __init__(self, root: str, recipes: Recipes, templates: Templates, warn: Warn) -> None:
        self._root = root
        self._recipes = recipes
        self._templates = templates
        self._warn = warn
        self._warned: dict[Site, set[str]] = {}
        self._looks: Counter[Site] = Counter()

    def look_at(self, task: Task) -> bool:
        """For a file task. Returns whether the next task of its line is worth a look: values may name its script."""
        site = task.declaration.site
        warned = self._warned.setdefault(site, set())
        what = "command" if isinstance(task.declaration.run, str) else "action"
        found = [(what, word) for word in self._scripts(task)]
        if setup := task.declaration.properties.setup:
            from pwflow.workflow.commands.script_words import scripts_in

            found += [("setup", word) for word in scripts_in(setup.replace("\0", ""), [])]
        for what, word in found:
            if word not in warned and self._is_undeclared(key_of(word, self._root), task):
                warned.add(word)
                message = f"the {what} runs {word}, but a change to that reruns nothing; add needs={word!r}"
                self._warn(message, task.place)
        self._looks[site] += 1
        has_values = bool(task.wildcards or task.declaration.properties.params)
        return has_values and len(warned) < _MOST_WARNINGS and self._looks[site] < _MOST_LOOKS

    def _scripts(self, task: Task) -> list[str]:
        run = task.declaration.run
        if isinstance(run, str):
            template = self._templates.of(task)
            params = self._recipes.params(task) if "params" in template.uses else {}
            return template.script_words({**(task.wildcards or {}), "params": params})
        from pwflow.workflow.commands.script_words import find_scripts, scripts_in
        from pwflow.workflow.python.commands import UNKNOWN

        scripts = []
        for command in self._recipes.fingerprinter.commands(run, self._recipes.params(task)):
            if isinstance(command, str):
                scripts += scripts_in(command.replace("\0", ""), [])
            elif command:
                scripts += find_scripts([["" if UNKNOWN in word else word for word in command]])
        return scripts

    def _is_undeclared(self, key: str, task: Task) -> bool:
        if key.startswith(("/", "..")) or not os.path.isfile(key):
            return False
        parts = task.parts
        items = [item for item in parts.input + parts.needs if isinstance(item, str)] if parts else task.reads
        declared = {key_of(item, self._root) for item in items}.union(task.makes)
        return key not in declared and not any(key.startswith(folder + "/") for folder in declared)
