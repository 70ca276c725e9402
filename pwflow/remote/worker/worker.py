"""The process that runs tasks on a host, and dies with its connection."""

from __future__ import annotations

import os
import signal
import sys
import time
from functools import cached_property

from pwflow.remote import machine, processes
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import Channel, take_standard_streams
from pwflow.remote.worker.attempt import Attempt
from pwflow.remote.worker.late_files import LateFiles
from pwflow.remote.worker.slots import SlotGroups
from pwflow.remote.worker.spawning import CORE_COUNTS, Relay, Spawner, keep_only, shut_out_bashrc
from pwflow.remote.worker.watchdog import Guardian, Lease

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.files.work_folder import Storage
    from pwflow.remote.python.pool import RunnerPool
    from pwflow.remote.software.activation import Activator
    from pwflow.remote.wire.protocol import Message

_RESULT_DELAY = 0.05


class Worker:
    settings: Message
    lease: Lease
    spawner: Spawner
    storage: Storage
    late_files: LateFiles
    continued_at = float("-inf")
    """When it last had SIGCONT, which Slurm sends to all of a job's processes before it sends TERM to any."""

    def __init__(self, mark: str) -> None:
        read_fd, write_fd = take_standard_streams()
        self._guardian = Guardian(mark, read_fd, write_fd)
        self.mark = mark
        self.job = machine.job_id()
        self.loop = Loop()
        self.relay = Relay(self.loop, self._send)
        self.memory_kills = machine.memory_kills()
        self._master = Channel(self.loop, read_fd, write_fd, protocol.DOWNWARD_LIMIT, self._obey, self._die)
        self._slot_groups = SlotGroups()
        self._attempts: dict[int, Attempt] = {}
        self._held_results: list[Message] = []
        self._has_paused = self._has_actions = False
        self.loop.on_readable(self._guardian.fd, self._die)

    @cached_property
    def activator(self) -> Activator:
        from pwflow.remote.software.activation import Activator

        return Activator(self, self._send, self._guardian.container_janitor_fds)

    @cached_property
    def runners(self) -> RunnerPool:
        from pwflow.remote.python.pool import RunnerPool

        return RunnerPool(self.loop, self.spawner, self.relay)

    def serve(self) -> None:
        while True:
            self.loop.turn()
            self._start_what_fits()

    def _send(self, message: Message) -> None:
        if self._held_results:
            self._release_results()
        self._master.send(protocol.encode(message))

    def _release_results(self) -> None:
        self._master.send(b"".join(map(protocol.encode, self._held_results)))
        self._held_results.clear()

    def _obey(self, line: bytes) -> None:
        message = protocol.decode(line)
        op = message["op"]
        if op == "run":
            self._slot_groups.add(message)
            self.spawner.programs.clear()
        elif op == "echo":
            self.lease.echoed(message["at"])
            self._guardian.extend_lease(self.lease.until)
            if self._has_paused and self.lease.is_held:
                self._has_paused = False
                self._signal_tasks(signal.SIGCONT)
            for attempt in list(self._attempts.values()):
                attempt.wake()
        elif op == "credit":
            self.relay.credit(message["bytes"])
        elif op == "recall":
            self._hand_back(set(message["ids"]))
        elif op == "cancel":
            self._hand_back({message["id"]})
            if message["id"] in self._attempts:
                self._attempts[message["id"]].stop("cancelled", message["grace"])
        elif op == "go":
            if message["id"] in self._attempts:
                self._attempts[message["id"]].go_on(message)
        elif op == "verdict":
            self._hand_back(set() if message["may_publish"] else {message["id"]})
            if message["id"] in self._attempts:
                self._attempts[message["id"]].judge(message)
        elif op == "sync":
            from pwflow.remote.files.aside import answer_sync

            answer_sync(self.loop, message, self._send)
        elif op == "stage":
            self.storage.obey(message)
        elif op == "software":
            self.activator.obey(message)
        elif op == "library":
            self.runners.library = line + b"\n"
        elif op == "action":
            self._has_actions = True
            self.runners.actions[message["id"]] = line + b"\n"
        elif op == "setup":
            self._set_up(message)
        elif op == "bye":
            self._signal_tasks(signal.SIGKILL)
            os._exit(1 if message["sweep"] else 0)

    def _set_up(self, settings: Message) -> None:
        self.settings = settings
        bash, gpus = machine.find_program("bash"), machine.usable_gpus()
        if "storage" in settings:
            self._set_up_storage(settings)
        try:
            os.chdir(os.path.expanduser(settings["workdir"]))
        except OSError as error:
            self._refuse(f"cannot enter the working folder {settings['workdir']}: {error.strerror}")
        if bash is None:
            self._refuse("bash is not installed there")
        if settings["sweep"] and not processes.sweep(settings["sweep"]):
            self._refuse("processes of an earlier attempt are stuck there and cannot be killed")
        if not settings["inherit"]:
            os.environ.clear()
        elif settings.get("kept"):
            keep_only(settings["kept"])
        os.environ.update(settings["env"], PWD=os.getcwd())
        shut_out_bashrc()
        if self.job:
            os.environ["PWFLOW_JOB"] = self.job  # a pwflow that a task starts can tell that the job is not its own
        core_counts = CORE_COUNTS
        if settings["inherit"] and "SLURMD_NODENAME" in os.environ:
            # mpirun takes these for its places, and a task has only its own cores, on this node.
            os.environ["SLURM_NODELIST"] = os.environ["SLURMD_NODENAME"]
            core_counts += ("SLURM_TASKS_PER_NODE",)
        os.umask(settings["umask"])
        self.spawner = Spawner(self.loop, str(bash), self.mark, core_counts)
        self.late_files = LateFiles(self.loop, settings["file_wait"], self._send)
        self.lease = Lease(settings["heartbeat"], self._send)
        self._guardian.extend_lease(self.lease.until + settings["heartbeat"])  # in case no echo ever comes
        self._send(
            {
                "op": "hello",
                "protocol": protocol.VERSION,
                "python": sys.version.split()[0],
                "cores": machine.usable_cores(),
                "mem": machine.usable_memory(),
                "gpus": gpus,
                "workdir": os.getcwd(),
                "shared": os.path.exists(settings["witness"]),
                "clock": time.time(),
            }
        )
        self._beat()
        if "storage" in settings:
            self.storage.greet()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2) if self.job else ():
            self.loop.on_signal(number, self._leave)
        if self.job:
            self.loop.on_signal(signal.SIGCONT, self._note_continued)

    def _note_continued(self) -> None:
        self.continued_at = time.monotonic()

    def _leave(self) -> None:
        """Its job is ending. The master hears that before any result, so no task is blamed."""
        self._send({"op": "leaving"})
        self._hand_back(None)
        for attempt in list(self._attempts.values()):
            attempt.stop("cancelled", self.settings["grace"])

    def _set_up_storage(self, settings: Message) -> None:
        from pwflow.remote.files.work_folder import Storage

        try:
            self.storage = Storage(self.loop, settings, self._send, self._guardian.folder_janitor_fd)
        except OSError as error:
            self._refuse(str(error))
        settings["workdir"] = self.storage.workdir

    def _refuse(self, cause: str) -> None:
        self._send({"op": "refuse", "cause": cause})
        self._master.flush()
        os._exit(0)

    def _beat(self) -> None:
        if self._attempts and not self.lease.is_held:  # the guardian was quicker, unless it is stopped or has no /proc
            self._has_paused = True
            self._signal_tasks(signal.SIGSTOP)
        self.lease.beat()
        self.loop.call_later(self.settings["heartbeat"], self._beat)

    def _signal_tasks(self, number: int) -> None:
        groups = {*self.spawner.groups, *(attempt.group for attempt in self._attempts.values())}
        processes.send([-group for group in groups if group], number)

    def _die(self, problem: str | None = None) -> None:
        """Leave the files as they are: by now another attempt may own them."""
        if hasattr(self, "spawner"):
            self._signal_tasks(signal.SIGKILL)
        processes.send(processes.find(self.mark, session=os.getpid()), signal.SIGKILL)
        try:
            os.write(2, (problem or "").encode())  # the master shows it as the cause
        finally:
            os._exit(1)

    def _start_what_fits(self) -> None:
        # An attempt's last output is sent whatever the window, so more attempts must wait for a stuck reader.
        while (
            self._slot_groups.has_startable
            and self.lease.is_held
            and self.relay.on_the_way < 16 * protocol.OUTPUT_WINDOW
        ):
            # The pool of runners may keep two idle ones for each that is busy.
            if not self.spawner.has_room_beside(len(self._attempts) * (3 if self._has_actions else 1)):
                return
            order = self._slot_groups.start()
            attempt = self._attempts[order["id"]] = Attempt(self, order, self._send)
            attempt.wake()

    def attempt_ended(self, order: Message, result: Message) -> None:
        del self._attempts[order["id"]]
        succeeded = result["cause"] == "ok"
        if not succeeded:
            self._hand_back(None)  # the run may be about to stop, or this host to be retired
        if self._slot_groups.end(order, succeeded) and succeeded:
            # With plenty to do, results wait to share a message: waking the master costs as much as a short task.
            if not self._held_results:
                self.loop.call_later(_RESULT_DELAY, self._release_results)
            self._held_results.append(result)
        else:
            self._send(result)

    def _hand_back(self, wanted: set[int] | None) -> None:
        returned = self._slot_groups.take_back(wanted)
        if returned:
            self._send({"op": "returned", "ids": returned})


def main() -> None:
    Worker(sys.argv[2]).serve()
