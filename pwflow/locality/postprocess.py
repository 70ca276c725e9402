"""After each task, asks where its outputs are: in batches, off the loop, and with no task waiting for the answer."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.locality.providers import Provider, Written
from pwflow.remote.loop import Loop

_GATHERING = 0.25


class Postprocess:
    """A provider that fails costs locality and one warning, never the run."""

    def __init__(
        self,
        loop: Loop,
        provider: Provider,
        record: Callable[[list[tuple[Written, list[str]]]], object],
        warn: Callable[[str], object],
    ) -> None:
        self._loop = loop
        self._provider: Provider | None = provider
        self._record = record
        self._warn = warn
        self._waiting: list[Written] = []
        self._asking = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._asking)

    def add(self, path: str, host: str) -> None:
        if self._provider:
            if not self._waiting:
                self._loop.call_later(_GATHERING, self.ask)
            self._waiting.append(Written(path, host))

    def ask(self) -> None:
        provider = self._provider
        if provider and self._waiting and not self._asking:
            self._asking = True
            files, self._waiting = self._waiting, []
            self._loop.in_thread(lambda: list(zip(files, provider.locate(files), strict=True)), self._answered)

    def _answered(self, answers: list[tuple[Written, list[str]]], error: Exception | None) -> None:
        self._asking = False
        if error:
            self._provider, self._waiting = None, []
            self._warn(f"files will no longer be located, since the locality provider failed: {error}")
        else:
            self._record(answers)
            self.ask()
