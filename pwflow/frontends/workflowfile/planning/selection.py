"""Targets that stand for several tasks: a rule's name, or a glob over outputs.

Both choose among the tasks that the default target needs, since a rule alone does not say for which paths it is meant.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import COMMAND_LINE, Entries, read_entries
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.planning.refusals import Missing, advice_for
from pwflow.frontends.workflowfile.planning.search import Search
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import key_of, show_name

_SIGNS = frozenset("*?[")


def selections(entries: Entries, registry: Registry, search: Search) -> Iterator[Selection]:
    """For those of the targets that are neither paths nor named tasks."""
    words = [word for word in entries if type(word) is str and word not in registry.files]
    names = registry.rule_names() if words else {}
    for word in dict.fromkeys(words):
        if (word in names or not _SIGNS.isdisjoint(word)) and not registry.full_name(word, ""):
            if word in names or not _is_path(key_of(word, registry.root), registry):
                yield Selection(word, word in names, registry, search)


def _is_path(key: str, registry: Registry) -> bool:
    """Whether a file has this very name, or a rule would give it the name of a file that has such signs too."""
    rules = [(rule, values) for _, rule, values in registry.rules.matches(key) if not rule.computes_inputs]
    paths = [key, *[path for rule, values in rules for path in rule.fill_inputs(values)]]
    return key in registry.files or any(os.path.lexists(path) for path in paths if not _SIGNS.isdisjoint(path))


class Selection:
    """The tasks that one word of the command line stands for."""

    def __init__(self, word: str, is_rule: bool, registry: Registry, search: Search) -> None:
        self.name = word
        self._registry = registry
        self._search = search
        self._key = key_of(word, registry.root)
        self._is_rule = is_rule
        self.tasks: dict[Task, None] = {}
        """The tasks that it stands for, as far as they are known."""
        self.to_ask: list[Task] = []
        """The `later` tasks whose functions may add more."""

    def look(self, answers: Mapping[Task, tuple[object, list[Task]] | PwflowError]) -> list[Task]:
        """Returns the tasks that are new. `answers` has what each `later` has returned so far."""
        known, unexpanded = len(self.tasks), self._search.unexpanded
        laters: list[Task] = []
        is_past: dict[Task, bool] = {}  # whether a task is, or waits for, one that is chosen or not asked yet
        pending: list[tuple[Task, list[Task] | None]] = [(task, None) for task in reversed(self._roots())]
        while pending:
            task, deps = pending.pop()
            if deps is not None:
                is_past[task] = any(is_past[dep] for dep in deps)
                if task.role is FILE and self._fits(task):
                    self.tasks[task], is_past[task] = None, True
                elif task in unexpanded and task not in answers:
                    laters += [task] * (not is_past[task])
                    is_past[task] = True
            elif task not in is_past:
                is_past[task], answer = False, answers.get(task)
                deps = task.deps + answer[1] if isinstance(answer, tuple) else task.deps
                pending += [(task, deps), *[(dep, None) for dep in reversed(deps)]]
        # Where the word fits tasks without any `later`, it is no reason to build another branch of the workflow.
        is_plain = self.tasks and not self.to_ask
        self.to_ask = [later for later in laters if not is_plain or _has_inputs(later)]
        if not (self.tasks or self.to_ask):
            self._take_others()
        return list(self.tasks)[known:]

    def _roots(self) -> list[Task]:
        default = self._registry.default
        return self._resolve(read_entries(default)[0]) if default and not default.properties.args else []

    def _resolve(self, entries: Entries) -> list[Task]:
        found = self._search.resolve(entries, COMMAND_LINE)
        if isinstance(found, Missing):
            raise found.error(None, None, self._registry)
        return found[1]

    def _fits(self, task: Task) -> bool:
        if self._is_rule:
            return task.declaration.is_called(self.name)
        return any(_fits_glob(key.split("/"), self._key.split("/")) for key in task.makes)

    def _take_others(self) -> None:
        """The default target needs none. A `file` says for which paths it is meant all the same."""
        registry, word = self._registry, show_name(self.name)
        if self._is_rule:
            paths = [key for key, declaration in registry.files.items() if declaration.name == self.name]
            if not paths and "{" not in self.name and registry.rules.matches(self._key):
                paths = [self.name]  # a file that is called as a rule is
        else:
            looks_like_glob = "?" in self._key or advice_for(self._key)  # as HLA-A*02:01 and x[1] do not
            paths = [self.name] if registry.rules.matches(self._key) and not looks_like_glob else []
        self.tasks = dict.fromkeys(self._resolve(tuple(paths)))
        if not self.tasks:
            none = f"no task of the rule '{word}'" if self._is_rule else f"no output that fits the glob '{word}'"
            if registry.default is None:
                raise PwflowError(f"there is {none}, since no task called 'default' says which files are wanted")
            raise PwflowError(f"the default target '{registry.default}' needs {none}; name the files that you want")


def _has_inputs(later: Task) -> bool:
    return all(os.path.lexists(dep.name) for dep in later.file_deps())


def _fits_glob(path: list[str], pattern: list[str]) -> bool:
    """Both are split at slashes, since only `**` spans folders."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_fits_glob(path[start:], pattern[1:]) for start in range(len(path) + 1))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _fits_glob(path[1:], pattern[1:])
