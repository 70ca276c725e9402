"""After each task, asks where its outputs are: in batches, off the loop, and with no task waiting for the answer."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.locality.providers import Provider, Written
from pwflow.remote.loop import Loop, Timer

_GATHERING = 0.25
PATIENCE = 30.0
_BATCH = 5000


class Postprocess:
    """A provider that fails, or does not answer in time, costs locality and one warning, never the run."""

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
        self._deadline: Timer | None = None
        """Set while a question is open."""

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._deadline)

    def add(self, path: str, host: str) -> None:
        if self._provider:
            if not self._waiting:
                self._loop.call_later(_GATHERING, self.ask)
            self._waiting.append(Written(path, host))

    def ask(self) -> None:
        provider = self._provider
        if provider and self._waiting and not self._deadline:
            files = self._waiting[:_BATCH]
            del self._waiting[:_BATCH]
            self._deadline = self._loop.call_later(PATIENCE, lambda: self._give_up(f"no answer within {PATIENCE:g} s"))
            self._loop.in_thread(lambda: _locate(provider, files), self._answered)

    def _answered(self, answers: list[tuple[Written, list[str]]], error: Exception | None) -> None:
        if self._deadline is None:  # too late
            return
        self._deadline.cancel()
        self._deadline = None
        if error:
            self._give_up(str(error) or type(error).__name__)
        else:
            self._record(answers)
            self.ask()

    def _give_up(self, cause: str) -> None:
        self._provider, self._waiting, self._deadline = None, [], None
        self._warn(f"files will no longer be located, since the locality provider failed: {cause}")


def _locate(provider: Provider, files: list[Written]) -> list[tuple[Written, list[str]]]:
    places = provider.locate(files)
    if len(places) != len(files) or not all(type(host) is str for hosts in places for host in hosts):
        raise ValueError("its answer is not a list of hosts for each file")
    return list(zip(files, map(list, places), strict=True))
