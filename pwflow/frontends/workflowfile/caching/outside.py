"""Finds the files outside the project that a task names, such as `~/genome.fa`.

They rerun nothing. But a new project would read them as they are now, so it must not get what was made from others.
"""

from __future__ import annotations

import os
import re

from pwflow.frontends.workflowfile.discovery.process import INPUT, ProjectFiles
from pwflow.frontends.workflowfile.discovery.scanner import Scanner, text_of
from pwflow.frontends.workflowfile.freshness.mentions import Mentions
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.frontends.workflowfile.python.source import Sources
from pwflow.model.paths import key_of

_OF_THE_KERNEL = re.compile(r"/(proc|sys|dev)/(?!shm/)")
_FINDS_HOME = re.compile(r"\.home\(\)|expanduser\(")


class _AllFiles(ProjectFiles):
    """Gives outside paths a key too. They are not searched, and scripts there are not followed."""

    notes_circumstances = True

    def key(self, path: str, folder: str) -> str | None:
        key = key_of(os.path.join(folder, path), self.root)
        return super().key(path, folder) or (key if key.startswith("/") else None)

    def glob(self, pattern: str, folder: str) -> list[str]:
        return super().glob(pattern, folder) if super().key(pattern, folder) else []

    def folders_in(self, search_path: str, folder: str) -> list[str]:
        return [key for key in super().folders_in(search_path, folder) if not key.startswith("/")]


class OutsideFiles:
    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._mentions = mentions = Mentions(loaded.plan, loaded.records, loaded.recipes)
        mentions.scanner = Scanner(loaded.plan.root, mentions.output_at, _AllFiles)
        self._sources = Sources()
        self._finds_home: dict[int, bool] = {}

    def of(self, task: Task) -> list[str]:
        """The absolute paths that the task may read undeclared, whether or not they exist."""
        mentions = self._mentions
        named = mentions.of(task)
        paths = {key for key in named.files - named.written if key.startswith("/") and not _OF_THE_KERNEL.match(key)}
        paths.difference_update(task.reads if paths else ())
        return [path for path in sorted(paths) if not (mentions.is_made(path) or mentions.is_untracked(task, path))]

    def circumstances_of(self, task: Task) -> str:
        """Who the user is, if the task asks, and which of the project's files that it tests for are there."""
        names = set(self._mentions.of(task).circumstances)
        for name in [name for name in names if INPUT in name]:  # such as {input}.bai
            names.remove(name)
            names.update(name.replace(INPUT, path) for path in task.reads[: len(task.input)])
        facts: list[object] = []
        for name in sorted(names.difference(task.reads, task.makes)):
            if name[0] == "/" or self._mentions.is_untracked(task, name):
                continue
            if name[0] == "$":
                facts.append((name, os.environ.get(name[1:]) or os.getuid()))
            else:
                facts.append((name, os.path.exists(name), os.path.isfile(name) and os.path.getsize(name) > 0))
        return ascii(facts) if facts else ""

    def home_of(self, task: Task) -> str:
        """The home folder if the task names a path there, which may be no file but a folder or the start of names."""
        home, run = os.path.expanduser("~/"), task.declaration.run
        if callable(run) and id(run) not in self._finds_home:
            self._finds_home[id(run)] = bool(_FINDS_HOME.search(text_of(run, self._sources)))
        is_named = self._finds_home.get(id(run)) or any(f"{path}/".startswith(home) for path in self.of(task))
        return home if is_named else ""
