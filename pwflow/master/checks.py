"""Carries out the core's Check and Delete actions without holding up the loop.

Quick checks run in slices of a few milliseconds, and the newest first, so that a finished task's readers are ready
before its cores are given away. Slow file reads, waits for a file to show, and deletions run on threads.
"""

from __future__ import annotations

import _thread
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from pwflow.data.tracking import Data
from pwflow.errors import PwflowError
from pwflow.model.frontend import CheckResult, DeclaredFiles, Deferred, ExpectedFile, FrontEnd, Stale, TaskId, TaskSpec
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler import messages as m

# Turns the master's loop on a second thread while the first is held up in the front end, as by a slow `later`.
#
# So heartbeats are answered and tasks' output is shown. Events only queue up: the core stays with the first thread.


_TURN = 0.05


class BackgroundLoop:
    """A context manager, to be entered for each call of the front end that may run the user's code."""

    def __init__(self, loop: Loop, heartbeat: float) -> None:
        self._loop = loop
        self._patience = min(heartbeat / 4, 1.0)
        self._calls = 0
        self._is_in_call = False
        self._error: BaseException | None = None
        self._owner = _thread.allocate_lock()
        """Held by the thread that may touch the loop."""
        self._stopped = _thread.allocate_lock()

    def start(self) -> None:
        self._owner.acquire()
        self._stopped.acquire()
        _thread.start_new_thread(self._serve, ())

    def stop(self) -> None:
        self._stopped.release()

    def __enter__(self) -> None:
        self._calls += 1
        self._is_in_call = True
        self._owner.release()

    def __exit__(self, *_: object) -> None:
        self._is_in_call = False
        self._owner.acquire()
        if self._error:
            raise self._error

    def _serve(self) -> None:
        seen = self._calls
        while not self._stopped.acquire(timeout=self._patience):
            while self._is_in_call and self._calls == seen and self._owner.acquire(blocking=False):
                try:
                    self._loop.turn(_TURN)
                except BaseException as error:
                    self._error = error
                    return
                finally:
                    self._owner.release()
            seen = self._calls


Files = Sequence[ExpectedFile]

_SLICE = 0.01


class Checks:
    def __init__(
        self,
        loop: Loop,
        front: FrontEnd,
        files: DeclaredFiles | None,
        file_wait: float,
        report: Callable[[TaskSpec, CheckResult], object],
        warn: Callable[[str], object],
        data: Data,
        background: BackgroundLoop,
    ) -> None:
        self._loop = loop
        self._front = front
        self._files = files
        self._file_wait = file_wait
        self._report = report
        self._warn = warn
        self._data = data
        self._background = background
        self._asked: list[m.Check] = []
        self._queue: deque[Callable[[], object] | m.Check] = deque()
        self.deleting: dict[TaskId, m.Check | None] = {}
        """Each with the check that waits for the deletion to end, if any."""

    @property
    def has_work(self) -> bool:
        return bool(self._asked or self._queue)

    def ask(self, check: m.Check) -> None:
        self._asked.append(check)

    def work(self, may_go_on: Callable[[], bool]) -> None:
        deadline = monotonic() + _SLICE
        while (self._asked or self._queue) and monotonic() < deadline and may_go_on():
            if self._asked:
                self._queue.extendleft(reversed(self._asked))
                self._asked.clear()
            item = self._queue.popleft()
            if not isinstance(item, m.Check):
                item()
            elif item.task.id in self.deleting:
                self.deleting[item.task.id] = item
            elif (staging := self._data.staging) and staging.hold_check(item.task, partial(self._go_on, item)):
                pass
            else:
                with self._background:
                    (result,) = self._front.check([item], deadline)
                self._settle(item.task, result)

    def _go_on(self, check: m.Check, error: PwflowError | None) -> None:
        self._queue.appendleft(partial(self._report, check.task, error) if error else check)

    def _defer(self, node: TaskSpec, deferred: Deferred) -> None:
        def resume() -> None:
            with self._background:
                result = deferred.resume()
            self._settle(node, result)

        def then(left: Files) -> None:
            if left:
                cause = f"after {self._file_wait:g} s the master still does not see {left[0][0]} as it was written"
                self._queue.appendleft(lambda: self._report(node, PwflowError(cause)))
            elif deferred.read:
                self._loop.in_thread(deferred.read, lambda *_: self._queue.appendleft(resume))
            else:
                self._queue.appendleft(resume)

        if deferred.unseen:
            self.await_files(deferred.unseen, then)
        else:
            then(())

    def await_files(self, files: Files, then: Callable[[Files], object], began: float | None = None) -> None:
        """Call `then` with what is still not visible: nothing, unless the time is up."""
        since = began or monotonic()

        def looked(left: Files, _: Exception | None) -> None:
            waited = monotonic() - since
            if left and waited < self._file_wait:
                self._loop.call_later(min(0.01 + waited / 4, 1.0), lambda: self.await_files(left, then, since))
            else:
                then(left)

        self._loop.in_thread(lambda: [file for file in files if not is_visible(*file)], looked)

    def _settle(self, node: TaskSpec, outcome: CheckResult) -> None:
        if isinstance(outcome, Deferred):
            self._defer(node, outcome)
        elif not isinstance(outcome, Stale):
            self._report(node, outcome)
        elif refusal := self._data.refusal(outcome):
            self._report(node, refusal)
        elif self._data.holds_tasks:
            self._data.when_placeable(node, outcome, lambda: self._queue.append(partial(self._report, node, outcome)))
        else:
            self._report(node, outcome)

    def delete(self, node: TaskSpec) -> None:
        def deleted(why_not: object, error: Exception | None) -> None:
            if error:
                self._warn(f"cannot delete the temp {node.name}: {error}")
            elif why_not:
                self._warn(f"the temp {node.name} stays, since {why_not}")
            if check := self.deleting.pop(node.id):
                self.ask(check)

        self.deleting[node.id] = None
        if self._data.staging:
            self._data.staging.deleted(node)
        assert self._files
        self._loop.in_thread(self._files.deletion(node), deleted)
