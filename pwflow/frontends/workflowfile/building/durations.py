"""Guesses how long tasks will take, for their order and for the time left."""

from __future__ import annotations

from collections.abc import Iterable

from pwflow.frontends.workflowfile.declaring.declaration import CallSite
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task

_SAMPLES = 8
_LEAST = 1e-4
_MOST_READ = 200  # of a line's records, since those of adopted files hold no duration


class Durations:
    """How long a task is expected to take: as declared, else as last time, else as others of its line have taken."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._records = loaded.records
        samples: dict[CallSite, list[float]] = {}
        done, left = self._records.done, dict[CallSite, int]()
        for task in loaded.plan.tasks if done else ():
            site = task.declaration.site
            if left.get(site, _MOST_READ) and task.role is FILE and task.name in done:
                left[site] = left.get(site, _MOST_READ) - 1
                if (seconds := self._records.seconds(task.name)) is not None:
                    samples.setdefault(site, []).append(seconds)
                    if len(samples[site]) == _SAMPLES:
                        left[site] = 0
        self._by_site = {site: sum(taken) / len(taken) for site, taken in samples.items()}
        known = [seconds for taken in samples.values() for seconds in taken]
        self.usual = sum(known) / len(known) if known else 1.0
        """The guess for a task of a line that has never run."""

    def is_timed(self, task: Task) -> bool:
        return task.declaration.site in self._by_site or isinstance(task.declaration.properties.time, int | float)

    def expected(self, tasks: Iterable[Task]) -> list[float]:
        """Zero for a task with no action."""
        found, done = [], self._records.done
        for task in tasks:
            seconds = task.declaration.properties.time
            if seconds is None or callable(seconds):
                seconds = self._records.seconds(task.name) if task.name in done else None
            if seconds is None:
                seconds = self._by_site.get(task.declaration.site, self.usual)
            found.append((float(seconds) if seconds > _LEAST else _LEAST) if task.has_action else 0.0)
        return found
