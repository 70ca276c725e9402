"""Fetches the URLs that a task reads just before it runs, and sends those that it has made. Hosts see only files."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from pwflow.data.urls import AT_ONCE
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task, upstream
from pwflow.frontends.workflowfile.steps import Steps
from pwflow.model.paths import addresses, folder_of
from pwflow.model.urls import key_of_url, show_url

if TYPE_CHECKING:
    from pwflow.state.events import Emit

_PROGRESS_EVERY = 3.0


class UrlTransfers:
    """The transfers of one pass. Call `finish` when the master is done."""

    def __init__(self, loaded: LoadedWorkflow, emit: Emit) -> None:
        self._loaded = loaded
        self._emit = emit
        self._files = loaded.plan.known.urls
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._fetches: dict[str, Future[None]] = {}
        self._sendings: dict[Task, Future[list[str]]] = {}
        self._told_at: dict[str, float] = {}

    def fetch(self, keys: Iterable[str]) -> Steps[None]:
        """Raises PwflowError."""
        keys = [key for key in keys if key in self._fetches or not self._files.is_here(key)]
        for key in keys:
            if key not in self._fetches or (self._fetches[key].done() and not self._has_stayed(key)):
                self._fetches[key] = self._threads.submit(self._files.fetch, key)
                self._tell("fetching", key)
        fetches = {self._fetches[key]: key for key in keys}
        while not all(fetch.done() and not fetch.result() for fetch in fetches):
            yield lambda: wait(fetches, _PROGRESS_EVERY, FIRST_EXCEPTION)
            for fetch, key in fetches.items():
                if fetch.done():
                    fetch.result()
                elif self._files.fetched_bytes[key] and time.monotonic() > self._told_at[key] + _PROGRESS_EVERY:
                    self._tell("fetching", key, self._files.fetched_bytes[key])

    def _has_stayed(self, key: str) -> bool:
        """A task may have consumed the copy. A fetch that has failed is not tried again for each reader."""
        return bool(self._fetches[key].exception()) or self._files.is_here(key)

    def _tell(self, did: str, key: str, done: int = 0) -> None:
        self._told_at[key], stored = time.monotonic(), self._files.stat(key)
        size = max(0, stored.size if stored else 0)
        self._emit({"event": "url", "did": did, "url": show_url(key), "bytes": size, "done": done})

    def send(self, task: Task) -> None:
        """Begin to send what is not yet at its URLs. Side files go first, so an output promises that they are there."""
        record = self._loaded.records.success(task.makes)
        outputs, side = [key for key in task.makes if key in addresses], []
        for path in (*record.side_files, *record.written) if record else ():
            if beside := next((key for key in outputs if folder_of(key) == folder_of(path)), None):
                side.append(key_of_url(folder_of(addresses[beside]) + os.path.basename(path)) or "")

        def send_all() -> list[str]:
            for key in (*filter(os.path.isfile, side), *outputs):
                self._files.send(key)
            return outputs

        if outputs:
            self._sendings[task] = self._threads.submit(send_all)

    def await_sent(self, task: Task) -> Steps[None]:
        """For a named task, which may well go to the URLs themselves. Raises PwflowError."""
        sendings = [self._sendings[dep] for dep in upstream([task]) if dep in self._sendings] if self._sendings else []
        yield lambda: [sending.result() for sending in sendings]

    def finish(self, is_interrupted: bool) -> PwflowError | None:
        """Returns the error if an output has not reached its URL. The next run only has to send it."""
        try:
            if not is_interrupted:
                for sending in sorted(wait(self._sendings.values()).done, key=lambda each: bool(each.exception())):
                    for key in sending.result():
                        self._tell("sent", key)
        except PwflowError as error:
            return PwflowError(f"{error.message}; it is kept here, so repeat the command to send it")
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
        return None
