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
from pwflow.frontends.workflowfile.steps import Arrivals, Steps
from pwflow.model.paths import addresses, folder_of, key_of_url, show_url

if TYPE_CHECKING:
    from pwflow.state.events import Emit

_PROGRESS_EVERY = 3.0
_SHORT_WAIT = 0.5  # the loop has only a few threads, and other work needs them too


class UrlTransfers:
    """The transfers of one pass. Call `finish` when the master is done."""

    def __init__(self, loaded: LoadedWorkflow, emit: Emit, is_staged: bool) -> None:
        self._loaded = loaded
        self._emit = emit
        self._files = loaded.plan.known.urls
        self._arrivals = Arrivals(loaded.settings.file_wait, is_staged)
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._fetches: dict[str, Future[None]] = {}
        self._sendings: dict[Task, Future[list[str]]] = {}
        self._told_at: dict[str, float] = {}

    def fetch(self, keys: Iterable[str]) -> Steps[None]:
        """Raises PwflowError."""
        keys = [key for key in keys if key in self._fetches or not self._files.is_here(key)]
        for key in keys:
            if key not in self._fetches or (self._fetches[key].done() and not self._needs_no_refetch(key)):
                self._fetches[key] = self._threads.submit(self._files.fetch, key)
                self._tell("fetching", key)
        fetches = {self._fetches[key]: key for key in keys}
        while not all(fetch.done() and not fetch.result() for fetch in fetches):
            yield lambda: wait(fetches, _SHORT_WAIT, FIRST_EXCEPTION)
            for fetch, key in fetches.items():
                if fetch.done():
                    fetch.result()
                elif self._files.fetched_bytes[key] and time.monotonic() > self._told_at[key] + _PROGRESS_EVERY:
                    self._tell("fetching", key, self._files.fetched_bytes[key])

    def _needs_no_refetch(self, key: str) -> bool:
        """A task may have consumed the copy. A fetch that has failed is not tried again for each reader."""
        return bool(self._fetches[key].exception()) or self._files.is_here(key)

    def _tell(self, did: str, key: str, done: int = 0) -> None:
        self._told_at[key], stored = time.monotonic(), self._files.stat(key)
        size = max(0, stored.size if stored else 0)
        self._emit({"event": "url", "did": did, "url": show_url(key), "bytes": size, "done": done})

    def send(self, task: Task, is_from_other_host: bool = False) -> None:
        """Begin to send what is not at its URL yet. Side files go first, so an output promises that they are there."""
        outputs = [key for key in task.makes if key in addresses]
        if not (outputs and (record := self._loaded.records.success(task.makes))):
            return
        folders = {folder_of(key): folder_of(addresses[key]) for key in outputs}
        side_files = [
            key_of_url(folders[folder_of(path)] + os.path.basename(path)) or ""
            for path in (*record.side_files, *record.written)
            if folder_of(path) in folders
        ]
        stamps = {made.path: (made.size, made.mtime) for made in record.outputs if made.path in outputs}

        def send_all() -> list[str]:
            if is_from_other_host and not self._arrivals.await_files(stamps):
                raise PwflowError(f"cannot write {show_url(outputs[0])}: the master does not see it as it was made")
            for key in (*filter(os.path.isfile, side_files), *outputs):
                self._files.send(key)
            return outputs

        self._sendings[task] = self._threads.submit(send_all)

    def await_sent(self, task: Task) -> Steps[None]:
        """For a named task, which may well go to the URLs themselves. Raises PwflowError."""
        sendings = [self._sendings[dep] for dep in upstream([task]) if dep in self._sendings] if self._sendings else []
        while not all(sending.done() for sending in sendings):
            yield lambda: wait(sendings, _SHORT_WAIT)
        for sending in sendings:
            sending.result()

    def finish(self, is_interrupted: bool) -> PwflowError | None:
        """Returns the error if an output has not reached its URL. The next run only has to send it."""
        self._arrivals.master_is_done()
        try:
            if not is_interrupted:
                for sending in sorted(wait(self._sendings.values()).done, key=lambda each: bool(each.exception())):
                    for key in sending.result():
                        self._tell("sent", key)
        except PwflowError as error:
            return PwflowError(f"{error.message}; repeat the command to send it")
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
        return None
