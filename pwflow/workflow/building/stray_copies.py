"""Keeps the `._old_` and `._fail_` copies of outputs from a task that reads the whole folder in which they lie."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from pwflow.graph.paths import key_of, show_name
from pwflow.remote.aside import FAILED, OLD, copy_name, free_name
from pwflow.remote.sharing import make_folders
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study

_COPY = re.compile(f"(?P<output>.+?)(?P<digest>~[0-9a-f]{{8}})?({re.escape(OLD)}|{re.escape(FAILED)})[0-9]*", re.DOTALL)


class StrayCopies:
    def __init__(self, study: Study, say: Callable[[str], object]) -> None:
        self._study = study
        self._say = say
        self._cleared: set[str] = set()

    def clear_inputs(self, task: Task) -> None:
        """Call before an attempt starts. Raises OSError."""
        if directories := self._study.freshness.stock.directories:
            for folder in directories.intersection(task.reads) - self._cleared:
                # The working folder and those above it have no place beside them in the project.
                if os.path.basename(folder) not in ("", ".", ".."):
                    self._clear(folder)
                self._cleared.add(folder)

    def _clear(self, folder: str) -> None:
        """The copies may hold what the user put there, so they are kept, in a new folder beside this one."""
        copies = []
        for top, inner, files in os.walk(folder):
            found = {name for name in inner + files if "._" in name and self._is_copy(f"{top}/{name}")}
            copies += [f"{top}/{name}" for name in found]
            inner[:] = [name for name in inner if name not in found]
        if copies:
            beside = free_name(copy_name(os.path.realpath(folder) if os.path.islink(folder) else folder, OLD))
            for copy in copies:
                make_folders(os.path.dirname(moved := beside + copy[len(folder) :]))
                os.rename(copy, moved)
            self._say(
                f"a task reads {show_name(folder)}/, so the copies set aside in it are now in {show_name(beside)}/"
            )

    def _is_copy(self, path: str) -> bool:
        """Files that are no copies of this project's outputs stay where they are, whatever their names."""
        found, plan = _COPY.fullmatch(path), self._study.plan
        if not found:
            return False
        key = key_of(found["output"], plan.root)
        if found["digest"]:
            return any(name.startswith(key) for name in (*self._study.records.done, *self._study.records.started))
        return self._study.records.knows(key) or plan.producers.get(key) is not None
