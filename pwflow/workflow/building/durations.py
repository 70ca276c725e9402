"""How long a task is expected to take: as declared, else as last time, else as others of its line of the workflow."""

from __future__ import annotations

from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.study import Study

_SAMPLES = 8


class Durations:
    def __init__(self, study: Study) -> None:
        self._records = study.records
        self._samples: dict[object, list[float]] = {}
        for task in study.plan.tasks if self._records.done else ():
            if task.role is FILE and len(self._samples.get(task.declaration.site, ())) < _SAMPLES:
                if (seconds := self._records.seconds(task.name)) is not None:
                    self._samples.setdefault(task.declaration.site, []).append(seconds)
        known = [seconds for samples in self._samples.values() for seconds in samples]
        self.usual = sum(known) / len(known) if known else 1.0

    def is_timed(self, task: Task) -> bool:
        return task.declaration.site in self._samples or isinstance(task.declaration.properties.time, int | float)

    def expected(self, task: Task) -> float:
        seconds = task.declaration.properties.time
        if seconds is None or callable(seconds):
            seconds = self._records.seconds(task.name)
        if seconds is None:
            samples = self._samples.get(task.declaration.site)
            seconds = sum(samples) / len(samples) if samples else self.usual
        return max(float(seconds), 1e-4)
