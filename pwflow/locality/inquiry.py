"""Asks a provider where files are: in batches, a few questions at a time, and off the loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pwflow.locality.providers import Provider, Written
from pwflow.remote.loop import Loop, Timer

Answers = list[tuple[Written, list[str]]]

_GATHERING = 0.25
PATIENCE = 15.0
_BATCH = 500


class Inquiry:
    """A provider that fails, or does not answer in time, costs locality and one warning, never the run."""

    def __init__(
        self,
        loop: Loop,
        provider: Provider,
        record: Callable[[Answers], object],
        warn: Callable[[str], object],
        at_once: int = 1,
        patience: float | None = None,
    ) -> None:
        self._loop = loop
        self._provider = provider
        self._record = record
        self._warn = warn
        self._at_once = at_once
        self._patience = patience or PATIENCE
        self._waiting: list[Written] = []
        self._deadlines: set[Timer] = set()
        """One for each open question."""
        self.is_closed = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._deadlines)

    def add(self, path: str, host: str) -> None:
        if not self.is_closed:
            if not self._waiting:
                self._loop.call_later(_GATHERING, self.ask)
            self._waiting.append(Written(path, host))

    def ask(self) -> None:
        while self._waiting and len(self._deadlines) < self._at_once:
            import threading

            files = self._waiting[:_BATCH]
            del self._waiting[:_BATCH]
            deadline = self._loop.call_later(self._patience, self._time_out)
            self._deadlines.add(deadline)
            # Not on the loop's own threads: the checks need those, and a provider may hang.
            threading.Thread(target=self._question, args=(files, deadline), daemon=True).start()

    def _question(self, files: list[Written], deadline: Timer) -> None:
        try:
            places = self._provider.locate(files)
            if len(places) != len(files) or not all(type(host) is str for hosts in places for host in hosts):
                raise ValueError("its answer is not a list of hosts for each file")
            self._loop.post(partial(self._answered, deadline, list(zip(files, map(list, places), strict=True))))
        except Exception as error:
            self._loop.post(partial(self._give_up, str(error) or type(error).__name__))

    def _answered(self, deadline: Timer, answers: Answers) -> None:
        if deadline in self._deadlines:
            deadline.cancel()
            self._deadlines.remove(deadline)
            self._record(answers)
            if len(self._waiting) >= _BATCH or not self._deadlines:
                self.ask()

    def _time_out(self) -> None:
        self._give_up(f"no answer within {self._patience:g} s")

    def _give_up(self, cause: str) -> None:
        if not self.is_closed:
            self.close()
            self._warn(f"files will no longer be located, since the locality provider failed: {cause}")

    def close(self) -> None:
        for deadline in self._deadlines:
            deadline.cancel()
        self.is_closed, self._waiting, self._deadlines = True, [], set()
        self._provider.close()
