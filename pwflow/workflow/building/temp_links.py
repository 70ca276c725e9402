"""A temp stays while a link in another task's outputs leads to it."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock
from collections.abc import Callable

from pwflow.graph.paths import parents_of, show_name
from pwflow.remote.links import links_in
from pwflow.remote.stamps import is_visible
from pwflow.store.records import Output, Success
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study

_MOST_HOPS = 40


class TempLinks:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._unsearched: list[tuple[Output, bool]] = []
        """Outputs that may hold links, each with whether this machine may not see it yet."""
        self._has_noted_the_rest = False
        self._lock = allocate_lock()
        self._linked_from: dict[str, str] = {}
        """For the real path that a link leads to, and each folder above it, the output that holds the link."""

    def note(self, task: Task, outputs: list[Output], is_from_other_host: bool = False) -> None:
        for path, output in zip(task.output, outputs, strict=False):
            if output.link or path[-1] == "/":
                self._unsearched.append((output, is_from_other_host and not output.link))

    def unless_linked(self, task: Task, delete: Callable[[], object]) -> Callable[[], str | None]:
        """For a thread. It calls `delete`, or returns why the temp stays."""
        record, others = self._study.records.success(task.makes), self._records_outside_the_plan()

        def search_and_delete() -> str | None:
            with self._lock:
                self._unsearched += [(output, False) for other in others for output in self._outputs_to_search(other)]
                while self._unsearched:
                    self._search(*self._unsearched.pop())
            for path in record.made_files if record else ():
                if holder := self._linked_from.get(_real_path(path)):
                    return f"{show_name(holder)} links to it"
            delete()
            return None

        return search_and_delete

    def _records_outside_the_plan(self) -> list[str]:
        """A run for other targets never checks these tasks, but must not break their links either."""
        if self._has_noted_the_rest:
            return []
        self._has_noted_the_rest = True
        return list(self._study.records.done.keys() - self._study.plan.producers.keys())

    def _outputs_to_search(self, name: str) -> list[Output]:
        record: Success | None = self._study.records.success([name])
        if record is None or not record.inputs:
            return []
        return [output for output in record.outputs if output.link or os.path.isdir(output.path)]

    def _search(self, output: Output, may_lag: bool) -> None:
        deadline = time.monotonic() + self._study.settings.file_wait * may_lag
        while time.monotonic() < deadline and not is_visible(output.path, output.size, output.mtime):
            time.sleep(0.1)
        try:
            targets = [(link, os.readlink(link)) for link in links_in(output.path)]
        except OSError:
            targets = []  # it is gone, or cannot be read
        if output.link and not targets and output.path in self._study.plan.producers:  # it does not show here yet
            targets = [(output.path, output.link)]
        for link, target in targets:
            for _ in range(_MOST_HOPS):  # each link of a chain is needed
                link = _real_path(os.path.join(os.path.dirname(link), target))
                for path in (link, *parents_of(link)):
                    self._linked_from.setdefault(path, output.path)
                if not os.path.islink(link):
                    break
                target = os.readlink(link)


def _real_path(path: str) -> str:
    """Links among its folders are followed, but not the last name."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
