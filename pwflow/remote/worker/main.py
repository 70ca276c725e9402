"""The main loop of a worker, which runs tasks on a host, and dies with its connection unless it may linger.

It handles the master's messages, starts each queued attempt when a slot is free, and sends the results.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections import defaultdict, deque

from pwflow.remote import machine, processes
from pwflow.remote.files.aside import answer_sync
from pwflow.remote.files.caching import refresh_name
from pwflow.remote.files.stamps import answer_digest
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import Channel, take_standard_streams
from pwflow.remote.worker.attempt import RunningAttempt
from pwflow.remote.worker.context import SetupError, WorkerContext
from pwflow.remote.worker.watchdog import JOB_NOTICES, Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from pwflow.remote.wire.messages import AttemptResult, FromWorker, Hello, RunTask, ToWorker, WorkerSetup
    from pwflow.remote.worker.lingering import Lingering

_RESULT_DELAY = 0.05
_PLENTY = 4  # a group has plenty to do while more than this many attempts wait for each slot
# An attempt's last output is sent whatever the window, so no more attempts start while the master's reader is stuck.
_MOST_UNCREDITED = 16 * protocol.OUTPUT_WINDOW


class Worker:
    _context: WorkerContext  # made from the first message
    _lingering: Lingering | None = None

    def __init__(self, mark: str) -> None:
        read_fd, write_fd = take_standard_streams()
        self._watchdog = Watchdog(mark, read_fd, write_fd)
        self._mark = mark
        self._loop = Loop()
        self._master = Channel(self._loop, read_fd, write_fd, protocol.DOWNWARD_LIMIT, self._on_line, self._on_cut)
        self._slots = SlotGroups()
        self._attempts: dict[int, RunningAttempt] = {}
        self._held_results: list[AttemptResult] = []
        self._has_paused = self._has_functions = False
        self._loop.on_readable(self._watchdog.fd, self._die)

    def serve(self) -> None:
        while True:
            self._loop.turn()
            self._start_what_fits()

    def _on_line(self, line: bytes) -> None:
        message: ToWorker = protocol.decode(line)
        if message["op"] == "setup":
            self._set_up(message)
            return
        context = self._context
        if message["op"] == "run":
            self._slots.add(message)
            context.spawner.programs.clear()
        elif message["op"] == "echo":
            self._on_echo(message["at"])
            if self._lingering:
                self._lingering.heard_master(message["at"])
        elif message["op"] == "credit":
            context.relay.credit(message["bytes"])
        elif message["op"] == "recall":
            self._return_unstarted(set(message["ids"]))
        elif message["op"] == "cancel":
            self._return_unstarted([message["id"]])
            if attempt := self._attempts.get(message["id"]):
                attempt.stop("cancelled", message["grace"])
        elif message["op"] == "go":
            if attempt := self._attempts.get(message["id"]):
                attempt.on_proceed(message)
        elif message["op"] == "verdict":
            self._return_unstarted([] if message["may_publish"] else [message["id"]])
            if attempt := self._attempts.get(message["id"]):
                attempt.on_verdict(message)
        elif message["op"] == "sync":
            answer_sync(self._loop, message, self._send)
        elif message["op"] == "digest":
            answer_digest(self._loop, message, self._send)
        elif message["op"] == "stage":
            context.storage.obey(message)
        elif message["op"] == "software":
            context.activator.obey(message)
        elif message["op"] == "library":
            context.runners.library = line + b"\n"
        elif message["op"] == "action":
            self._has_functions = True
            context.runners.actions[message["id"]] = line + b"\n"
        elif message["op"] == "linger":
            from pwflow.remote.worker.lingering import Lingering

            self._lingering = Lingering(context, message, self._attempts, self._on_echo, self._master.close, self._die)
        elif message["op"] == "partners" and self._lingering:
            self._lingering.note_partners(message)
        elif message["op"] == "bye":
            self._signal_tasks(signal.SIGKILL)
            if "staged" in context.settings.get("storage", {}):
                context.storage.report_stranded()
                self._master.flush()
            os._exit(1 if message["sweep"] else 0)

    def _set_up(self, settings: WorkerSetup) -> None:
        gpus = machine.usable_gpus()  # while the environment is still the login's
        try:
            self._context = context = WorkerContext(self._loop, self._send, self._watchdog, self._mark, settings)
        except SetupError as error:
            self._send({"op": "refuse", "cause": str(error)})
            self._master.flush()
            os._exit(0)
        self._watchdog.extend_lease(context.lease.until + settings["heartbeat"])  # in case no echo ever comes
        refresh_name(settings["witness"])
        hello: Hello = {
            "op": "hello",
            "protocol": protocol.VERSION,
            "python": sys.version.split()[0],
            "cores": machine.usable_cores(),
            "mem": machine.usable_memory(),
            "gpus": gpus,
            "workdir": os.getcwd(),
            "shared": os.path.exists(settings["witness"]),
            "clock": time.time(),
            "scratch": context.scratch,
        }
        self._send(hello)
        self._beat()
        if "storage" in settings:
            context.storage.greet()
        if context.job:
            for number in JOB_NOTICES:
                self._loop.on_signal(number, self._on_job_ending)
            self._loop.on_signal(signal.SIGCONT, context.note_continued)

    def _start_what_fits(self) -> None:
        while group := self._slots.startable():
            context = self._context
            if self._lingering and self._lingering.is_alone:
                return
            # The pool of runners may keep two idle ones for each that is busy.
            running = len(self._attempts) * (3 if self._has_functions else 1)
            may_start = context.lease.is_held and context.relay.uncredited < _MOST_UNCREDITED
            if not (may_start and context.spawner.has_room_beside(running)):
                return
            task = group.start()
            attempt = self._attempts[task["attempt"]["id"]] = RunningAttempt(context, task, self._on_ended)
            attempt.wake()

    def _on_ended(self, task: RunTask, result: AttemptResult) -> None:
        del self._attempts[result["id"]]
        if self._lingering:
            self._lingering.note_result(result)
        succeeded = result["cause"] == "ok"
        if not succeeded:
            self._return_unstarted(None)  # the run may be about to stop, or this host to be retired
        if self._slots.end(task, succeeded) > len(self._held_results) and succeeded:
            # With plenty to do, results wait to share a write: waking the master costs as much as a short task.
            # No more are held than attempts wait, so that the master has time to send more before those run out.
            if not self._held_results:
                self._loop.call_later(_RESULT_DELAY, self._release_results)
            self._held_results.append(result)
        else:
            self._send(result)

    def _return_unstarted(self, wanted: Container[int] | None) -> None:
        if returned := self._slots.take_back(wanted):
            self._send({"op": "returned", "ids": returned})

    def _send(self, message: FromWorker) -> None:
        if self._lingering and self._lingering.is_alone and message["op"] == "output":
            return self._lingering.note_output(message)
        if self._held_results:
            self._release_results()
        self._master.send(protocol.encode(message))

    def _release_results(self) -> None:
        self._master.send(b"".join(map(protocol.encode, self._held_results)))
        self._held_results.clear()

    def _beat(self) -> None:
        lease = self._context.lease
        if self._attempts and not lease.is_held:  # the watchdog was quicker, unless it is stopped or has no /proc
            self._has_paused = True
            self._signal_tasks(signal.SIGSTOP)
        lease.beat()
        self._loop.call_later(self._context.settings["heartbeat"], self._beat)

    def _on_echo(self, sent_at: float) -> None:
        lease = self._context.lease
        lease.echoed(sent_at)
        self._watchdog.extend_lease(lease.until)
        if self._has_paused and lease.is_held:
            self._has_paused = False
            self._signal_tasks(signal.SIGCONT)
        for attempt in list(self._attempts.values()):
            attempt.wake()

    def _on_job_ending(self) -> None:
        """The master hears of the notice before any result, so that it blames no task."""
        self._send({"op": "leaving"})
        self._return_unstarted(None)
        for attempt in list(self._attempts.values()):
            attempt.stop("cancelled", self._context.settings["grace"])

    def _signal_tasks(self, number: int) -> None:
        groups = {
            *self._context.spawner.supervisor.children,
            *(attempt.execution.group for attempt in self._attempts.values()),
        }
        processes.send([-group for group in groups if group], number)

    def _on_cut(self, problem: str | None) -> None:
        if self._lingering:
            self._lingering.leave()
        else:
            self._die(problem)

    def _die(self, problem: str | None = None) -> None:
        """Kill the tasks, and leave their files as they are: by now another attempt may own them."""
        if hasattr(self, "_context"):
            self._signal_tasks(signal.SIGKILL)
        processes.send(processes.find(self._mark, session=os.getpid()), signal.SIGKILL)
        protocol.exit_with(problem, 1)


class _Group:
    def __init__(self) -> None:
        self.width = self.running = self.followers = 0
        self.backlog: deque[RunTask] = deque()

    def start(self) -> RunTask:
        self.running += 1
        return self.backlog.popleft()


class SlotGroups:
    """The attempts that a worker has been sent, and which may start. This mirrors the scheduler, and does no I/O.

    Attempts that ask for the same resources share a group of slots, whose width the master sets. What does not fit
    waits in the group's backlog, so that a short task needs no round trip before the next one starts. A *follower*
    waits for one particular attempt instead: it takes that attempt's slot if it succeeds, and is dropped otherwise.
    """

    def __init__(self) -> None:
        self._groups: dict[int, _Group] = defaultdict(_Group)
        self._followers: dict[int, RunTask] = {}  # by the id of the attempt that each waits for
        self._unended: set[int] = set()
        self._unsuccessful: set[int] = set()
        """Kept for a follower that was sent before the master had the result of the attempt that it follows."""

    def add(self, task: RunTask) -> None:
        slot = task["slot"]
        after = slot.get("after")
        if after in self._unsuccessful:
            self._unsuccessful.add(task["attempt"]["id"])
            return
        group = self._groups[slot["group"]]
        group.width = slot["width"]
        self._unended.add(task["attempt"]["id"])
        if after in self._unended:
            self._followers[slot["after"]] = task
            group.followers += 1
        else:
            group.backlog.append(task)

    def startable(self) -> _Group | None:
        """A group with a backlog and a free slot, whose `start` gives the attempt to run."""
        for group in self._groups.values():
            if group.backlog and group.running < group.width:
                return group
        return None

    def end(self, task: RunTask, succeeded: bool) -> int:
        """Free the attempt's slot. Returns how many attempts wait in its group if that is plenty, and else 0."""
        attempt, group = task["attempt"]["id"], self._groups[task["slot"]["group"]]
        group.running -= 1
        if not succeeded:
            self._drop(task, group)
        else:
            self._unended.remove(attempt)
            if attempt in self._followers:
                group.backlog.appendleft(self._followers.pop(attempt))
                group.followers -= 1
        self._close_if_empty(task["slot"]["group"])
        waiting = len(group.backlog) + group.followers
        return waiting if group.backlog and waiting > _PLENTY * group.width else 0

    def take_back(self, wanted: Container[int] | None) -> list[int]:
        """Remove these attempts if they have not started; with None, all that were sent ahead. Returns their ids."""
        taken = []
        for task in [*(task for group in self._groups.values() for task in group.backlog), *self._followers.values()]:
            attempt, slot = task["attempt"]["id"], task["slot"]
            if attempt in self._unended and ("ahead" in slot if wanted is None else attempt in wanted):
                group = self._groups[slot["group"]]
                if self._followers.pop(slot.get("after", 0), None):
                    group.followers -= 1
                else:
                    group.backlog.remove(task)
                self._drop(task, group)
                self._close_if_empty(slot["group"])
                taken.append(attempt)
        return taken

    def _close_if_empty(self, number: int) -> None:
        if not self._groups[number].running and not self._groups[number].backlog:
            del self._groups[number]

    def _drop(self, task: RunTask | None, group: _Group) -> None:
        """Forget an attempt that has not succeeded, and the chain of its followers."""
        while task:
            attempt = task["attempt"]["id"]
            self._unended.remove(attempt)
            self._unsuccessful.add(attempt)
            task = self._followers.pop(attempt, None)
            group.followers -= task is not None


def main() -> None:
    try:
        worker = Worker(sys.argv[2])
    except BlockingIOError:
        sys.exit(f"a worker cannot start: {machine.TOO_FEW_PROCESSES}")
    worker.serve()
