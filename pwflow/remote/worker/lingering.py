"""A worker of a detached run, whose tasks go on when its master is gone.

The master gives it a file in the shared folder. While the master is silent, the worker keeps its lease by touching that
file, and appends its results there for the next master. Whoever removes the file ends the worker.
"""

from __future__ import annotations

import os
from collections import deque
from time import monotonic

from pwflow.remote.files.requests import is_own_request
from pwflow.remote.wire.protocol import LEASE_BEATS, LOST_BEATS, PIECE_COST, encode
from pwflow.remote.worker.partners import Partners, Token

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.wire.messages import AttemptResult, GangPartners, Linger, TaskOutput
    from pwflow.remote.worker.attempt import RunningAttempt
    from pwflow.remote.worker.context import WorkerContext

STOP, WANTED = ".stop", ".wanted"
"""The endings of a request to stop one or all of a run's attempts, and of a file that the next master touches."""
_OVERDUE_BEATS = 1.5
_LONGEST_PAUSE = 0.5
_KEPT_RESULTS = 4096  # more than a master can have been sent and not yet have recorded
_MOST_OUTPUT = 16 << 20


class Lingering:
    is_alone = False  # True while the master is silent, when no attempt may start
    _has_left = False  # True once it cannot come back

    def __init__(
        self,
        context: WorkerContext,
        order: Linger,
        attempts: dict[int, RunningAttempt],
        renew: Callable[[float], object],
        hang_up: Callable[[], object],
        die: Callable[[], object],
    ) -> None:
        """`renew` extends the lease as the echo of a beat from that time would."""
        self._context = context
        self._order = order
        self._attempts = attempts
        self._renew, self._hang_up, self._die = renew, hang_up, die
        self._folder, self._name = os.path.split(order["path"])
        self._run = self._name.partition(".")[0]
        self._beat = context.settings["heartbeat"]
        self._heard_at = self._wanted_at = self._alone_since = monotonic()
        self._wanted_mtime = 0
        self._results: deque[AttemptResult] = deque(maxlen=_KEPT_RESULTS)
        self._unwritten = bytearray()
        self._room = _MOST_OUTPUT
        self._cancelled: dict[int, RunningAttempt] = {}
        self._partners: dict[int, Partners] = {}
        self._finished: dict[int, bool] = {}  # what the file says of each rank 0 that waits for its partners
        self._has_told = False
        self._look()

    def heard_master(self, sent_at: float) -> None:
        self._heard_at = self._wanted_at = sent_at
        self.is_alone &= monotonic() > sent_at + _OVERDUE_BEATS * self._beat

    def note_partners(self, order: GangPartners) -> None:
        self._partners[order["id"]] = Partners(order, self._folder, self._beat)

    def note_result(self, result: AttemptResult) -> None:
        self._partners.pop(result["id"], None)
        self._results.append(result)
        if self.is_alone:
            self._context.loop.post(self._work_alone)

    def note_output(self, output: TaskOutput) -> None:
        """Call in place of sending it, while the master is silent."""
        size = len(output["data"]) * 3 // 4 - output["data"].count("=")
        self._context.relay.credit(size + PIECE_COST)
        if self._room > 0:
            self._unwritten += (line := encode(output))
            self._room -= len(line)

    def leave(self) -> None:
        """The master is gone for good."""
        if self._has_left:
            return
        self._has_left = self.is_alone = True
        self._hang_up()
        self._context.relay.credit(self._context.relay.uncredited)
        self._cancelled = {
            number: attempt
            for number, attempt in self._attempts.items()
            if attempt.needs_master or ("member" in attempt.message and number not in self._partners)
        }
        for attempt in self._cancelled.values():
            attempt.stop("cancelled", 0)
        self._context.loop.post(self._work_alone)

    def _look(self) -> None:
        if not self.is_alone and monotonic() > self._heard_at + (1 + _OVERDUE_BEATS) * self._beat:
            self.is_alone = True
            self._unwritten += encode({"op": "beat", "at": monotonic()})  # a reader sees that the master was missed
        if self.is_alone:
            self._work_alone()
        else:
            self._alone_since = monotonic()
        self._context.loop.call_later(min(self._beat * LEASE_BEATS / 16, _LONGEST_PAUSE), self._look)

    def _work_alone(self) -> None:
        # A lease that has run out is never taken up again this way, so silence proves that the tasks are paused.
        began, lease = monotonic(), self._context.lease
        try:
            if lease.is_held:
                self._obey(names := set(os.listdir(self._folder)))
                self._stand_in(names)
                self._report()
        except FileNotFoundError:
            self._die()
        except OSError:
            return
        if lease.is_held:
            self._renew(began)
        elif self._has_left:
            self._die()

    def _obey(self, names: set[str]) -> None:
        if self._name not in names:
            raise FileNotFoundError
        if self._run + WANTED in names:
            with open(f"{self._folder}/{self._run}{WANTED}") as file:
                if (mtime := os.fstat(file.fileno()).st_mtime_ns) != self._wanted_mtime:
                    self._wanted_mtime, self._wanted_at = mtime, monotonic()
        is_late = monotonic() > self._wanted_at + self._order["seconds"]
        is_idle = not self._attempts and monotonic() > self._heard_at + LOST_BEATS * self._beat
        state_folder, lock = os.path.split(self._context.settings["witness"])
        stops_all = is_late or self._is_asked(self._run, names)
        if not self._has_left and (stops_all or is_idle or lock not in os.listdir(state_folder)):
            self.leave()
        for number, attempt in list(self._attempts.items()):
            if not attempt.execution.stopped_for and (stops_all or self._is_asked(f"{self._run}.{number}", names)):
                attempt.stop("cancelled", self._context.settings["grace"])

    def _stand_in(self, names: set[str]) -> None:
        """Tell multi-node and speculative attempts what they wait to hear from the master."""
        for number, attempt in list(self._attempts.items()):
            if partners := self._partners.get(number):
                is_well = attempt.has_succeeded and not attempt.execution.stopped_for
                if is_well is not None and is_well != self._finished.get(number):
                    self._finished[number] = is_well
                    self._unwritten += encode({"op": "finished", "id": number, "succeeded": is_well})
                partners.follow(attempt, self._alone_since, self._context.settings["grace"])
            elif "speculative" in attempt.message["attempt"] and not attempt.verdict:
                self._give_verdict(number, attempt, names)

    def _give_verdict(self, number: int, attempt: RunningAttempt, names: set[str]) -> None:
        token = Token(self._folder, self._run, attempt.message["attempt"]["speculative"])
        holder = token.holder(names)
        is_overdue = self._has_left or monotonic() > self._alone_since + LOST_BEATS * self._beat
        if holder == 0 and attempt.has_succeeded:
            holder = token.take(number)
        if holder == number and attempt.has_succeeded:
            # A master that gives this host up removes its file, and then looks whether the token is taken.
            if self._name not in os.listdir(self._folder):
                raise FileNotFoundError
            with open(token.path(number)) as file:
                folders = file.read().split("\n")[:-1]
            attempt.on_verdict({"op": "verdict", "id": number, "may_publish": True, "folders": folders})
        elif (holder and holder != number) or (is_overdue and attempt.has_succeeded is not None):
            attempt.on_verdict({"op": "verdict", "id": number, "may_publish": False, "folders": []})

    def _is_asked(self, whom: str, names: set[str]) -> bool:
        return whom + STOP in names and is_own_request(f"{self._folder}/{whom}{STOP}", self._order["path"])

    def _report(self) -> None:
        while self._results:
            self._unwritten += encode(self._results.popleft())
        held = list(self._attempts.keys() - self._cancelled.keys())
        if self._has_left and not self._has_told and not any(each.execution.group for each in self._cancelled.values()):
            self._has_told = True
            self._unwritten += encode({"op": "left", "ids": held})
        is_over = self._has_told and not held
        if is_over:
            self._unwritten += encode({"op": "swept"})
        fd = os.open(self._order["path"], os.O_WRONLY | os.O_APPEND)
        try:
            while self._unwritten:
                del self._unwritten[: os.write(fd, self._unwritten)]
        finally:
            os.close(fd)
        if is_over:
            self._die()
        os.utime(self._order["path"])
