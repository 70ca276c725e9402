"""One attempt on a worker, from waiting for its inputs to the stamps of its outputs.

It starts nothing and moves no file without a lease, and it reports only when all its processes are gone.
"""

from __future__ import annotations

import errno
import os
import signal
from time import monotonic

from pwflow.remote.files.outputs import OutputError, Outputs
from pwflow.remote.files.stamps import is_visible, same_time, stamp
from pwflow.remote.processes import read_proc
from pwflow.remote.wire.loop import Pace
from pwflow.remote.worker.execution import Execution

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pwflow.remote.wire.loop import Pace, Steps
    from pwflow.remote.wire.protocol import Message
    from pwflow.remote.worker.execution import Execution
    from pwflow.remote.worker.member import Member
    from pwflow.remote.worker.worker import Worker


# How long to wait, in a batch job, before an attempt's end is believed.
#
# A scheduler signals a job's processes one by one. So a task may die of that, or save half its work and exit with 0,
# before its worker is told. A failure always waits for the notice. A success waits as long as there is reason to, since
# most tasks cannot exit with 0 on a signal, and a short one must not be slowed.


LONGEST_WAIT = 0.5
_FIRST_LOOK = 0.02
_NOTICES = sum(1 << (number - 1) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
_CRASH = 1 << (signal.SIGSEGV - 1)
# The wait as a share of the task's time, by the handlers that its processes have.
_NO_HANDLER, _HANDLES_ALL, _HANDLES_NOTICE = 0.05, 0.5, 4.0
_CAUGHT = 31
"""In /proc/PID/stat, counted from the field after the program's name."""
_MOST_PROCESSES = 64


class SignalHandlers:
    """Looks, less and less often, at which signals an attempt's processes catch."""

    def __init__(self, pace: Pace, execution: Execution) -> None:
        self._pace = pace
        self._execution = execution
        self._share = 0.0
        pace.after(_FIRST_LOOK, lambda: self._look(_FIRST_LOOK))

    def wait_after(self, seconds: float) -> float:
        """For a success that took this long."""
        return min(LONGEST_WAIT, seconds * self._share)

    def _look(self, age: float) -> None:
        pids = [self._execution.group] if self._execution.group else []
        for pid in pids:
            self._share = max(self._share, _share_for(pid))
            if len(pids) < _MOST_PROCESSES:
                pids += map(int, read_proc(pid, f"task/{pid}/children").split())
        if not pids or self.wait_after(age) < LONGEST_WAIT:
            self._pace.after(age / 2, lambda: self._look(age * 1.5))


def _share_for(pid: int) -> float:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    caught = int(fields[_CAUGHT]) if fields else 0
    if not caught & _NOTICES:
        return _NO_HANDLER
    # Go, Java and a shell with a trap for EXIT catch even a crash, and most often only to tidy up before they die.
    return _HANDLES_ALL if caught & _CRASH else _HANDLES_NOTICE


_MOMENT = 0.1
"""For so long an attempt keeps its cores while an input does not show."""


class _NotStarted(Exception):
    """With the cause to report. No file has been touched."""


class Attempt:
    def __init__(self, worker: Worker, order: Message, send: Callable[[Message], object]) -> None:
        self._worker = worker
        self._order = order
        self._outputs = Outputs(order, worker.settings["hash_limit"], worker.settings["failed_target"])
        self._result: Message = {"op": "ended", "id": order["id"], "cause": "ok", "seconds": 0}
        self._pace = Pace(worker.loop)
        self._execution = Execution(worker, order, self._result, self._pace, self._outputs.written)
        self._send = send
        self._verdict: Message | None = None
        self._member: Member | None = None
        if "member" in order:
            from pwflow.remote.worker import member

            self._member = member.Member(order, send, lambda: self._execution.stopped_for)
        self._pace.steps = self._run()

    def wake(self) -> None:
        self._pace.wake()

    @property
    def group(self) -> int | None:
        return self._execution.group

    def stop(self, cause: str, grace: float) -> None:
        self._execution.stop(cause, grace)
        self._worker.loop.post(self.wake)  # it may be waiting for its inputs, or for other members

    def go_on(self, word: Message) -> None:
        if self._member:
            self._member.signal = word
            self._pace.wake()

    def judge(self, verdict: Message) -> None:
        self._verdict = verdict
        if verdict["may_publish"]:
            self._pace.wake()
        else:
            self.stop("cancelled", 0)

    def _await_verdict(self) -> Steps:
        """Returns whether this attempt, of all its task's, is the one to look after the outputs."""
        result, outputs = self._result, self._outputs
        if self._verdict is None:
            self._send({"op": "finished", "id": result["id"], "succeeded": result["cause"] == "ok"})
        while self._verdict is None:
            yield
        if not self._verdict["may_publish"]:
            result["cause"] = "cancelled" if result["cause"] == "ok" else result["cause"]
            yield from self._pace.do(lambda: outputs.discard(self._order["private"]), True)
            return False
        yield from self._worker.lease.renewed()
        folders = self._verdict["folders"]
        yield from self._pace.do(lambda: outputs.take_over(folders), True)
        return True

    def _run(self) -> Steps:
        result, outputs, lease = self._result, self._outputs, self._worker.lease
        prepared, member, has_to_ask = False, self._member, "asks" in self._order
        try:
            if "staged" in self._order:
                yield from self._worker.storage.await_inputs(
                    self._order["id"], self._pace.wake, lambda: self._execution.stopped_for
                )
            if "awaited" in self._order:
                yield from self._await_inputs()
            if "software_env" in self._order and not self._execution.stopped_for:
                yield from self._activate()
            if member:
                variables = self._worker.spawner.own_variables(self._order)
                whereabouts = yield from self._pace.do(lambda: member.whereabouts(variables), True)
                if activated := self._execution.activated:
                    whereabouts["prefix"] = activated.prefix
                yield from member.assemble(whereabouts)
                if self._execution.stopped_for and member.is_first:
                    raise _NotStarted(self._execution.stopped_for)
            yield from lease.renewed() if outputs.is_atomic else lease.held()
            yield from self._pace.do(outputs.prepare, outputs.is_slow)
            prepared = True
            if member:
                member.prepared()
            yield from lease.held()
            if not self._execution.stopped_for:
                yield from self._run_in_job() if self._worker.job else self._execution.run()
            if self._execution.stopped_for:  # even if it made a clean exit of it
                result["cause"] = self._execution.stopped_for
            if member and member.is_first:
                yield from self._outlast_other_members(member)
            if has_to_ask and result["cause"] == "ok":
                yield from self._pace.do(outputs.verify, outputs.is_slow)
                has_to_ask = False
                prepared = yield from self._await_verdict()
            if result["cause"] == "ok":
                yield from lease.renewed() if outputs.is_atomic else lease.held()
                result.update((yield from self._pace.do(outputs.accept, outputs.is_slow)))
                if syncing := outputs.syncing(result):
                    yield from self._pace.do(syncing, True)
        except _NotStarted as cause:
            result["cause"] = str(cause)
        except OutputError as error:
            result.update(cause="output", detail=str(error))
        except (OSError, ValueError) as error:
            result.update(cause="too_long" if getattr(error, "errno", 0) == errno.E2BIG else "error", detail=str(error))
        if result["cause"] != "ok" and prepared:
            if self._worker.job:
                yield from self._await_notice(LONGEST_WAIT)
            yield from lease.held()
            try:
                if not has_to_ask or (yield from self._await_verdict()):
                    result.update((yield from self._pace.do(outputs.reject, outputs.is_slow or outputs.is_atomic)))
            except (OSError, OutputError):
                pass  # the master still knows the outputs as unfinished
        if "watched" in self._order:  # files that the task may have written, and that nobody looks after
            result["watched"] = {path: stamp(path, -1) for path in self._order["watched"] if os.path.isfile(path)}
        if member:
            member.clean_up()
        if outputs.kept:
            result["kept"] = outputs.kept
        self._pace.cancel_timers()
        self._worker.attempt_ended(self._order, result)

    def _run_in_job(self) -> Steps:
        handlers = SignalHandlers(self._pace, self._execution)
        yield from self._execution.run()
        if self._result["cause"] == "ok":
            is_forewarned = monotonic() - self._worker.continued_at < 2 * LONGEST_WAIT
            if wait := LONGEST_WAIT if is_forewarned else handlers.wait_after(self._result["seconds"]):
                yield from self._await_notice(wait)

    def _await_notice(self, seconds: float) -> Steps:
        """The notice may also come from the master, if that was signalled before this worker."""
        until = monotonic() + seconds
        while not self._execution.stopped_for and monotonic() < until:
            yield from self._pace.sleep(until - monotonic())
        self._result["cause"] = self._execution.stopped_for or self._result["cause"]

    def _await_inputs(self) -> Steps:
        """Inputs that another host has just written may take a while to show on this one."""
        unseen = self._order["awaited"]
        patience, late_files = self._worker.settings["file_wait"], self._worker.late_files

        def look() -> list[Any]:
            return [entry for entry in unseen if not is_visible(*entry)]

        while not self._execution.stopped_for:
            unseen = yield from self._pace.do(look, len(unseen) > 64 or any(path[-1] == "/" for path, _, _ in unseen))
            if not unseen:
                return
            waited = late_files.waited(unseen)
            if waited > patience:
                for path, _, mtime in unseen:
                    seen = stamp(path, -1)
                    # A newer file was changed, not delayed, unless it is the one that a clock ahead had stamped.
                    is_earlier = seen and same_time(seen[1], self._order.get("replaced", {}).get(path, 0))
                    if seen is None or path[-1] == "/" or seen[1] < mtime or is_earlier:
                        raise OSError(f"after {patience:g} s this host still does not see {path} as it was written")
                return
            if waited > _MOMENT and "may_leave" in self._order:
                late_files.watch(self._order["id"], unseen)
                raise _NotStarted("late")
            yield from self._pace.sleep(min(0.01 + waited / 4, 1.0))

    def _activate(self) -> Steps:
        execution = self._execution
        execution.activated = yield from self._worker.activator.activate(
            self._order, self._pace, lambda: execution.stopped_for
        )
        if execution.activated is None:
            raise _NotStarted(execution.stopped_for or "late")

    def _outlast_other_members(self, member: Member) -> Steps:
        yield from member.outlast_the_others(self._result["cause"] == "ok")
        # One of them may have written the outputs, which this host had just found missing.
        deadline = monotonic() + self._worker.settings["file_wait"] * member.has_company
        while self._result["cause"] == "ok":
            if self._execution.stopped_for:
                self._result["cause"] = self._execution.stopped_for
            elif monotonic() >= deadline or all(map(os.path.lexists, self._outputs.written)):
                return
            else:
                yield from self._pace.sleep(0.1)
