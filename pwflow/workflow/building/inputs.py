"""A task's inputs as placement needs them: their sizes, and the hosts that wrote them in earlier runs."""

from __future__ import annotations

from pwflow.graph.frontend import Read
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study


class Inputs:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._writers: dict[Task, str | None] = {}
        self._long_lists: dict[int, tuple[object, list[Read]]] = {}
        """By the id of a list, which is kept beside the value so that the id stays its own."""

    def of(self, task: Task) -> list[Read]:
        if len(task.reads) <= LONG_LIST:
            return self._describe(task.reads) if task.reads else []
        if id(task.reads) not in self._long_lists:
            self._long_lists[id(task.reads)] = task.reads, self._describe(task.reads)
        return self._long_lists[id(task.reads)][1]

    def _describe(self, keys: tuple[str, ...]) -> list[Read]:
        state, producers = self._study.freshness.stock.state, self._study.plan.producers
        return [(key, state(key)[0], self._writer(key, producers.get(key))) for key in keys]

    def _writer(self, key: str, producer: Task | None) -> str | None:
        if producer is None or (producer in self._study.freshness.remade and key in producer.makes):
            return None  # the master knows who wrote it
        if producer not in self._writers:
            record = self._study.records.success(producer.makes)
            self._writers[producer] = record.host if record else None
        return self._writers[producer]
