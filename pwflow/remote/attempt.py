"""One attempt on a worker, from waiting for its inputs to the stamps of its outputs.

It starts nothing and moves no file without a lease, and it reports only when all its processes are gone.
"""

from __future__ import annotations

import errno
import os
import signal
from time import monotonic

from pwflow.remote import processes
from pwflow.remote.aside import remove
from pwflow.remote.machine import memory_kills
from pwflow.remote.outputs import OutputError, Outputs
from pwflow.remote.stamps import is_visible, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

    from pwflow.remote.loop import Timer
    from pwflow.remote.member import Member
    from pwflow.remote.protocol import Message
    from pwflow.remote.worker import Worker

    Steps = Generator[None, None, Any]

_STRAGGLER_PATIENCE = 2.0
_NOTICE_DELAY = 0.2
_MOMENT = 0.1
"""For so long an attempt keeps its cores while an input does not show."""


class _NotStarted(Exception):
    """With the cause to report. No file has been touched."""


class Attempt:
    """Its steps are a generator that yields whenever it has to wait; `wake` makes it look again."""

    def __init__(self, worker: Worker, order: Message, send: Callable[[Message], object]) -> None:
        self._worker = worker
        self._order = order
        self._outputs = Outputs(order, worker.settings["hash_limit"], worker.settings["failed_target"])
        self.group: int | None = None
        self._exit: Message | None = None
        self._stopped_for: str | None = None
        self._killing = False
        self._timers: list[Timer] = []
        self._result: Message = {"op": "ended", "id": order["id"], "cause": "ok", "seconds": 0}
        self._member: Member | None = None
        if "member" in order:
            from pwflow.remote import member

            self._member = member.Member(order, send, lambda: self._stopped_for)
        self._steps = self._run()

    def wake(self) -> None:
        next(self._steps, None)

    def go_on(self, word: Message) -> None:
        if self._member:
            self._member.signal = word
            self.wake()

    def stop(self, cause: str, grace: float) -> None:
        """TERM now, and KILL after the grace period."""
        if grace and not self._stopped_for:
            self._signal(signal.SIGTERM)
        self._stopped_for = self._stopped_for or cause
        self._after(grace, self._kill)
        if "staged" in self._order:  # it may be waiting for its inputs
            self._worker.loop.post(self.wake)

    def _kill(self) -> None:
        self._killing = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.group:
            outside = set(self._processes()) - set(processes.find(group=self.group))
            processes.send([-self.group, *outside], number)

    def _processes(self) -> list[int]:
        return processes.find(f"{self._worker.mark}{self._order['id']}.", group=self.group)

    def _after(self, delay: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._worker.loop.call_later(delay, callback))

    def _run(self) -> Steps:
        result, outputs, lease = self._result, self._outputs, self._worker.lease
        prepared, member = False, self._member
        try:
            if "staged" in self._order:
                yield from self._worker.storage.await_inputs(self._order["id"], self.wake, lambda: self._stopped_for)
            if "awaited" in self._order:
                yield from self._await_inputs()
            if member:
                variables = self._worker.spawner.own_variables(self._order)
                yield from member.assemble((yield from self._do(lambda: member.whereabouts(variables), True)))
                if self._stopped_for and member.is_first:
                    raise _NotStarted(self._stopped_for)
            yield from lease.renewed() if outputs.is_atomic else lease.held()
            yield from self._do(outputs.prepare, outputs.is_slow)
            prepared = True
            if member:
                member.prepared()
            yield from lease.held()
            if not self._stopped_for:
                yield from self._execute()
            if self._stopped_for:  # even if it made a clean exit of it
                result["cause"] = self._stopped_for
            if member and member.is_first:
                yield from self._outlast_other_members(member)
            if result["cause"] == "ok":
                yield from lease.renewed() if outputs.is_atomic else lease.held()
                result.update((yield from self._do(outputs.accept, outputs.is_slow)))
        except _NotStarted as cause:
            result["cause"] = str(cause)
        except OutputError as error:
            result.update(cause="output", detail=str(error))
        except (OSError, ValueError) as error:
            result.update(cause="too_long" if getattr(error, "errno", 0) == errno.E2BIG else "error", detail=str(error))
        if result["cause"] != "ok" and prepared:
            yield from lease.held()
            try:
                yield from self._do(outputs.reject, outputs.is_slow or outputs.is_atomic)
                result["cleared"] = True
            except OSError:
                pass  # the master still knows the outputs as unfinished
        if "watched" in self._order:  # files that the task may have written, and that nobody looks after
            result["watched"] = {path: stamp(path, -1) for path in self._order["watched"] if os.path.isfile(path)}
        if member:
            member.clean_up()
        if outputs.kept:
            result["kept"] = outputs.kept
        for timer in self._timers:
            timer.cancel()
        self._worker.attempt_ended(self._order, result)

    def _do(self, work: Callable[[], Any], slow: bool) -> Steps:
        if not slow:
            return work()
        outcome: list[Any] = []

        def done(value: Any, error: Exception | None) -> None:
            outcome.extend((value, error))
            self.wake()

        self._worker.loop.in_thread(work, done)
        while not outcome:
            yield
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def _sleep(self, seconds: float) -> Steps:
        timer = self._worker.loop.call_later(seconds, self.wake)
        yield
        timer.cancel()

    def _await_inputs(self) -> Steps:
        """Inputs that another host has just written may take a while to show on this one."""
        unseen = self._order["awaited"]
        patience, late_files = self._worker.settings["file_wait"], self._worker.late_files

        def look() -> list[Any]:
            return [entry for entry in unseen if not is_visible(*entry)]

        while not self._stopped_for:
            unseen = yield from self._do(look, len(unseen) > 64 or any(path[-1] == "/" for path, _, _ in unseen))
            if not unseen:
                return
            waited = late_files.waited(unseen)
            if waited > patience:
                for path, _, mtime in unseen:
                    seen = stamp(path, -1)
                    if seen is None or path[-1] == "/" or seen[1] < mtime:  # a newer file was changed, not delayed
                        raise OSError(f"after {patience:g} s this host still does not see {path} as it was written")
                return
            if waited > _MOMENT and "may_leave" in self._order:
                late_files.watch(self._order["id"], unseen)
                raise _NotStarted("late")
            yield from self._sleep(min(0.01 + waited / 4, 1.0))

    def _outlast_other_members(self, member: Member) -> Steps:
        yield from member.outlast_the_others(self._result["cause"] == "ok")
        # One of them may have written the outputs, which this host had just found missing.
        deadline = monotonic() + self._worker.settings["file_wait"] * member.has_company
        while self._result["cause"] == "ok":
            if self._stopped_for:
                self._result["cause"] = self._stopped_for
            elif monotonic() >= deadline or all(map(os.path.lexists, self._outputs.written)):
                return
            else:
                yield from self._sleep(0.1)

    def _execute(self) -> Steps:
        worker, order, result = self._worker, self._order, self._result
        checkpoint = order.get("checkpoint")
        before = checkpoint and (yield from self._do(lambda: stamp(checkpoint, -1), True))
        meter = worker.spawner.meters.begin()  # first, or its start plus `seconds` could lie after the next start
        began = worker.lease.working_time()
        if "timeout" in order:
            self._watch_clock(began + order["timeout"])
        scratch: list[str] = []
        runner = worker.runners.take(order) if "action" in order else None
        pipes = runner.pipes if runner else worker.relay.take()
        pipes.attempt = order["id"]
        try:
            if runner:
                self.group = runner.pid
                runner.call(order, self._exited)
            else:
                if "input_list" in order:
                    scratch.append(_write_list(*order["input_list"]))
                self.group = worker.spawner.start_command(
                    order, pipes, scratch, lambda status: self._exited({"status": status})
                )
            meter.follow(self.group)
            while self._exit is None:
                yield
            if self._exit["status"] and worker.job and not self._stopped_for:
                yield from self._sleep(_NOTICE_DELAY)  # a scheduler that ends the job may have signalled the task first
            self._note_exit(self._exit)
            if self._exit["status"] or self._stopped_for:
                if runner:
                    runner.kill()  # with whatever the action left running
                # Also outside its group, where `timeout` puts a command: the next attempt must have the files alone.
                yield from self._outlast_stragglers(self._processes)
            elif runner:
                if runner.has_run_programs():
                    yield from self._outlast_stragglers(self._writers)
            elif processes.group_exists(self.group):
                yield from self._outlast_stragglers(lambda: processes.find(group=self.group))
        finally:
            self.group = None
            result["seconds"] = round(worker.lease.working_time() - began, 4)
            result["usage"] = meter.end(self._exit.get("totals") if self._exit else None)
            tail = pipes.finish()
            if runner:
                # What a process holds on a GPU stays held, and that GPU is about to be leased again.
                had_gpus = order.get("env", {}).get("CUDA_VISIBLE_DEVICES")
                worker.runners.give_back(runner, reusable=not (had_gpus or self._stopped_for))
            else:
                worker.relay.give_back(pipes)
            for path in scratch:
                remove(path)
        if tail:
            result["tail"] = tail
        if checkpoint and (result["cause"] != "ok" or self._stopped_for):
            result["advanced"] = (yield from self._do(lambda: stamp(checkpoint, -1), True)) not in (None, before)

    def _watch_clock(self, deadline: float) -> None:
        left = deadline - self._worker.lease.working_time()
        if left > 0:
            self._after(max(left, 0.05), lambda: self._watch_clock(deadline))
        elif self.group:
            self.stop("timeout", self._worker.settings["grace"])

    def _exited(self, outcome: Message) -> None:
        self._exit = outcome
        self.wake()

    def _note_exit(self, outcome: Message) -> None:
        status = outcome["status"]
        if status:
            self._result.update(cause="exit", status=status, detail=outcome.get("error", ""))
            if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or outcome.get("memory"):
                kills = memory_kills()
                self._result.update(cause="memory", confirmed=kills != self._worker.memory_kills)
                self._worker.memory_kills = kills

    def _writers(self) -> list[int]:
        """The processes of its group that have an output open. A runner's other children may serve later actions."""
        written = [os.path.realpath(path) for path in self._outputs.written]
        others = set(processes.find(group=self.group)) - {self.group or 0}
        return [pid for pid in others if processes.is_writing(pid, written)]

    def _outlast_stragglers(self, find: Callable[[], list[int]]) -> Steps:
        """A process that the command left behind, as `> >(gzip > out)` does, may still be writing."""
        clock = self._worker.lease.working_time
        began = busy_at = clock()
        while left := (self._processes if self._stopped_for else find)():
            if self._killing:
                processes.send(left, signal.SIGKILL)
            elif self._stopped_for or (self._result["cause"] == "ok" and self._writers()):
                busy_at = clock()
            elif clock() - busy_at > _STRAGGLER_PATIENCE:
                self._result["stragglers"] = len(left)
                self._killing = True
                continue
            yield from self._sleep(min(0.002 + (clock() - began) / 4, 0.5) if self._worker.lease.is_held else 0.5)


def _write_list(path: str, inputs: list[str]) -> str:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(os.fsencode(name) + b"\n" for name in inputs)
    return path
