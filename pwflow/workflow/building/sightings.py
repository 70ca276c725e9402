"""Which host wrote what in this run, and who has seen it since. A shared file system may show a new file late."""

from __future__ import annotations

from pwflow.store.records import Output
from pwflow.workflow.planning.task import Task

Expected = tuple[str, int, int]
MASTER = ""
"""As `Seat.remote_host` has it."""
_MOST_RESULTS = 1000


class Sightings:
    def __init__(self) -> None:
        self._written: dict[Task, tuple[list[Output], str]] = {}
        self._seen_on: dict[Task, set[str]] = {}
        """Besides the writer."""
        self._unread: dict[Task, None] = {}
        self._writers: set[str] = set()

    def written(self, task: Task, outputs: list[Output], host: str) -> None:
        self._written[task] = outputs, host
        self._seen_on.pop(task, None)
        self._writers.add(host)
        if host != MASTER and not task.is_temp:
            self._unread[task] = None

    def any_from_others(self, host: str) -> bool:
        return len(self._writers) > (host in self._writers)

    def unseen(self, tasks: list[Task], host: str) -> list[Expected]:
        return [
            (output.path + ("/" if path[-1] == "/" else ""), output.size, output.mtime)
            for task in tasks
            if (written := self._written.get(task)) and host != written[1] and host not in self._seen_on.get(task, ())
            for path, output in zip(task.output, written[0], strict=True)
        ]

    def seen(self, tasks: list[Task], host: str) -> None:
        for task in tasks:
            if task in self._written:
                if host != self._written[task][1]:
                    self._seen_on.setdefault(task, set()).add(host)
                self._unread.pop(task, None)

    def deleted(self, task: Task) -> None:
        self._written.pop(task, None)
        self._seen_on.pop(task, None)

    def results(self) -> list[Expected]:
        """The last files that other hosts wrote and no task has read. What a task has read, it may have moved."""
        return self.unseen(list(self._unread)[-_MOST_RESULTS:], MASTER)
