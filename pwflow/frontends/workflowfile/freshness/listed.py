"""Finds the sources that a config file, a sample sheet or a Makefile names, since its reader may open them.

Outputs of tasks are left out, because such a file names the results as often as the inputs.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, Declaration
from pwflow.frontends.workflowfile.discovery.process import ProjectFiles, looks_like_path
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task

# JSON, XML and tables are mostly data, so they are read only if their name says otherwise.
_may_list = re.compile(
    r"(?i)(?:\.(?:ya?ml|toml|ini|cfg|conf|config|opts?|nml|fofn|list|mk)|makefile"
    r"|(?:conf|param|setting|option|inputs|samples|sheet|manifest|files|list)[^/]*\.(?:json|xml|[ct]sv|txt))$"
).search
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_BETWEEN_VALUES = re.compile(r"""[\r\n\t,;:="'\[\]{}<>]|- """)
_LONGEST = 2**25
_MOST_AWAITED = 50
"""A task may write a path that its config file names, so up to this many missing paths are looked for again."""


class ListedFiles:
    def __init__(self, plan: Plan, disk: ProjectFiles, is_made: Callable[[str], bool]) -> None:
        self._plan = plan
        self._disk = disk
        self._is_made = is_made
        self._paths: dict[str, tuple[frozenset[str], list[str]]] = {}
        """For each file that was read, the sources that it names, and the first of the missing paths."""

    def of(self, task: Task, keys: Iterable[str]) -> set[str]:
        """The sources that the files at `keys` name, at any depth, without those of other samples."""
        found: set[str] = set()
        pending = [*filter(_may_list, keys)]
        for key in pending:  # the list grows meanwhile
            new = self._named_in(key) - found
            if task.wildcards:
                new -= self._per_sample
            found |= new
            pending += filter(_may_list, new)
        return found

    def forget(self, key: str) -> None:
        self._paths.pop(key, None)

    def _named_in(self, key: str) -> frozenset[str]:
        present, missing = self._paths.get(key) or (frozenset(), self._paths_in(key))
        if appeared := frozenset(filter(os.path.isfile, missing)):
            present |= {path for path in appeared if not self._is_made(path)}
        self._paths[key] = present, [path for path in missing if path not in appeared][:_MOST_AWAITED]
        return present

    def _paths_in(self, key: str) -> list[str]:
        """A relative path may start at the project's folder or at the file's own."""
        disk = self._disk
        data = disk.content(key, _LONGEST) if key[0] != "/" else b""
        text = _COMMENT.sub("", data.decode(json.detect_encoding(data), "replace"))
        words = (word for value in _BETWEEN_VALUES.split(text) for word in (value.strip(), *value.split()))
        paths = [word for word in dict.fromkeys(words) if looks_like_path(word.replace(" ", "_"))]
        folders = disk.root, disk.parent(disk.path(key))
        return [*filter(None, dict.fromkeys(disk.key(path, folder) for path in paths for folder in folders))]

    @cached_property
    def _per_sample(self) -> set[str]:
        """The inputs that some tasks of a rule declare and others do not. A sheet lists them for all samples."""
        first: dict[Declaration, set[str]] = {}
        varying: set[str] = set()
        for task in self._plan.tasks:
            if task.wildcards:
                reads = {*task.reads[:LONG_LIST]}
                varying |= reads ^ first.setdefault(task.declaration, reads)
        return varying
