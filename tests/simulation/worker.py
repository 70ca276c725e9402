"""A worker on a simulated machine. Its slot groups and its lease are the real ones; the rest follows remote/worker/."""

from math import inf
from types import SimpleNamespace

from pwflow.cluster.launchers.base import Launch
from pwflow.cluster.spec import HostSpec
from pwflow.remote.wire import protocol
from pwflow.remote.worker.lingering import Lingering
from pwflow.remote.worker.main import SlotGroups
from pwflow.remote.worker.watchdog import Lease
from tests.simulation.workflow import FILE, Machine, share_of
from tests.simulation.world import GRACE, HALF_WRITTEN, HEARTBEAT, Violation, World

CLOSED = None
"""Stands for the end of a connection among its lines."""
_RESULT_DELAY = 0.05
_RESULTS = {
    "ok": {"cause": "ok"},
    "failed": {"cause": "exit", "status": 1},
    "memory": {"cause": "memory"},
    "cancelled": {"cause": "cancelled"},
    "advanced": {"cause": "exit", "status": 75, "advanced": True},
    "late": {"cause": "late"},
    "unfed": {"cause": "error", "detail": "unfed"},
}


class Process:
    """One attempt that has been given a slot. It knows of its task only what the RunTask says."""

    def __init__(self, world: World, worker: "Worker", message: dict) -> None:
        self.worker = worker
        self.message = message
        self.id = message["attempt"]["id"]
        self.facts = worker.run.referee.attempts[self.id]
        self.task = task = world.workflow.by_name[message["attempt"]["task"]]
        mem, gpus, *inputs = message["action"]["command"]
        self.mem, self.gpus = int(mem), gpus.split()
        self.inputs = [world.workflow.by_name[name] for name in inputs]
        self.rank = message["member"]["rank"] if "member" in message else 0
        self.request = share_of(task.request, self.rank)
        self.is_speculative = "speculative" in message["attempt"]
        self.content = 0  # what it writes, if it succeeds
        self.has_started = self.is_writing = self.has_asked = self.is_alone = self.is_released = False
        self.may_start = "member" not in message or message["member"]["holds"]
        self.verdict: dict | None = None
        self.began = self.due = 0.0
        # A task is drawn to fit an allocation, which a slow member of its gang would make it outlast.
        shares_allocation = task.request.nodes > 1 and world.machines[-1].lifetime < inf
        self.seconds = (task.seconds - task.saved) * (1 if shares_allocation else worker.machine.slowness)
        if worker.machine.is_bad:
            self.outcome, self.seconds = "failed", 0.001
        else:
            self.outcome = "failed" if task.is_broken else task.mishaps.pop() if task.mishaps else "ok"
        if self.outcome == "late" and "may_defer" not in message["slot"]:
            self.outcome = "ok"
        if self.outcome == "ok" and self.rank and self.may_start:
            self.seconds = inf  # it only holds cores, until it is stopped

    # What `Lingering` asks of an attempt:

    has_succeeded: bool | None = None

    @property
    def needs_master(self) -> bool:
        return not self.may_start

    @property
    def execution(self) -> SimpleNamespace:
        is_running = self.id in self.worker._processes and self.has_started and not self.has_asked
        return SimpleNamespace(stopped_for=self.outcome == "cancelled" or self.is_released, group=is_running)

    def stop(self, cause: str, grace: float) -> None:
        self.worker._cancel(self.id, grace)

    def on_proceed(self, message: dict) -> None:
        self.worker._world.reached["gang ends without a master"] += 1
        self.worker._on_proceed(message)

    def on_verdict(self, verdict: dict) -> None:
        self.worker._world.reached["verdict without a master"] += 1
        self.facts.has_lost |= not verdict["may_publish"]
        self.worker._on_verdict(verdict)


class Worker:
    """The network gives it the links `down` and `up`, and notes in it what the master knows of the connection."""

    def __init__(self, world: World, machine: Machine, run, host: HostSpec, launch: Launch) -> None:
        self._world = world
        self.machine = machine
        self.run = run
        self.host = host
        self.number, self._setup, self.mark = launch
        self.has_greeted = self.is_given_up = False
        self.is_alive = True
        self._skew = world.random.randrange(-1000, 1000)
        self._slots = SlotGroups()
        self._processes: dict[int, Process] = {}
        self._held_results: list[dict] = []
        self._lingering: Lingering | None = None
        self._has_hung_up = False

    @property
    def is_paused(self) -> bool:
        """The watchdog pauses its tasks when the lease ends, even if the worker is stalled."""
        return self._world.now + self._skew >= self._lease.until

    def _is_free_to(self, *retry: object) -> bool:
        """False for a dead worker, and for a stalled one, which then calls `retry` when the stall is over."""
        if self.is_alive and self._world.now < self.machine.stalled_until:
            self._world.at(self.machine.stalled_until, *retry)
            return False
        self._world.skew = self._skew
        return self.is_alive

    def stall(self, until: float) -> None:
        self.down.stalled_until = max(self.down.stalled_until, until)
        self.up.stalled_until = max(self.up.stalled_until, until)

    def set_up(self) -> None:
        if self.is_given_up or not self._is_free_to(self.set_up):
            return
        machine = self.machine
        if machine.workers:
            sweep(machine, protocol.decode(self._setup[:-1])["sweep"])
        machine.workers.append(self)
        self._lease = Lease(HEARTBEAT, self._send)
        hello = {"op": "hello", "protocol": protocol.VERSION, "python": "3", "workdir": "/", "shared": True, "clock": 0}
        self._send(hello | {"cores": machine.cores, "mem": machine.mem, "gpus": machine.gpus})
        self._beat()

    def die(self) -> None:
        """Its files stay as they are, and the master is not told."""
        self.is_alive = False
        if self in self.machine.workers:
            self.machine.workers.remove(self)
        for process in self._processes.values():
            if process.has_started:
                self._world.processes.remove(process)
        self._processes.clear()

    def exit(self, is_swept: bool = False) -> None:
        """Like `die`, but the connection closes. With `is_swept`, the watchdog first reports that no task is left."""
        if self.is_alive:
            is_set_up = self in self.machine.workers
            self.die()
            if is_swept and is_set_up:
                self.up.send(protocol.encode({"op": "swept"}))
            self.up.send(CLOSED)

    def give_notice(self) -> None:
        """The batch system says that the worker's job is about to end."""
        if self._is_free_to(self.give_notice):
            self._send({"op": "leaving"})
            self._hand_back(None)
            for number in list(self._processes):
                self._cancel(number, GRACE)

    def _beat(self) -> None:
        if self._is_free_to(self._beat):
            self._lease.beat()
            self._world.at(self._world.now + HEARTBEAT, self._beat)

    def _send(self, message: dict) -> None:
        for each in (*self._held_results, message):
            self.up.send(protocol.encode(each))
        self._held_results.clear()

    def _release_results(self) -> None:
        if self._is_free_to(self._release_results) and self._held_results:
            self._send(self._held_results.pop())

    def obey(self, lines: list[bytes | None]) -> None:
        self._world.skew = self._skew
        for line in lines:
            if self._has_hung_up:
                return
            if line is CLOSED and self._lingering and self.is_alive:
                self._lingering.leave()
                return
            if line is CLOSED or not self.is_alive:
                self.die()
                return
            message = protocol.decode(line[:-1])
            op = message["op"]
            if op == "run":
                self._slots.add(message)
            elif op == "echo":
                self._on_echo(message["at"])
                if self._lingering:
                    self._lingering.heard_master(message["at"])
            elif op == "linger":
                self._linger(message)
            elif op == "partners":
                self._lingering.note_partners(message)
            elif op == "recall":
                self._hand_back(set(message["ids"]))
            elif op == "cancel":
                self._cancel(message["id"], message["grace"])
            elif op == "verdict":
                self._on_verdict(message)
            elif op == "go":
                self._on_proceed(message)
            elif op == "sync":
                self._send({"op": "synced", "id": message["id"], "ok": True})
            else:
                assert op == "bye", op
                self.exit(is_swept=message["sweep"])
                return
        self._start_what_fits()

    def _linger(self, order: dict) -> None:
        def call(callback) -> None:
            if self._is_free_to(call, callback):
                callback()

        def call_later(delay: float, callback) -> None:
            self._world.at(self._world.now + delay, call, callback)

        def hang_up() -> None:
            self._has_hung_up = True
            self.up.send(CLOSED)

        context = SimpleNamespace(
            settings=protocol.decode(self._setup[:-1]),
            loop=SimpleNamespace(call_later=call_later, post=lambda callback: call_later(0, callback)),
            lease=self._lease,
            relay=SimpleNamespace(credit=int, uncredited=0),
        )
        self._lingering = Lingering(context, order, self._processes, self._on_echo, hang_up, self.exit)

    def _on_echo(self, sent_at: float) -> None:
        was_paused = self.is_paused
        self._lease.echoed(sent_at)
        if was_paused and not self.is_paused:
            for process in self._processes.values():
                self._world.reached["resumed after a pause"] += 1
                self._world.check_sole_writer(process)
                self._world.within(0, self._look_at, process)

    def _hand_back(self, wanted: set[int] | None) -> None:
        if returned := self._slots.take_back(wanted):
            self._send({"op": "returned", "ids": returned})

    def _cancel(self, number: int, grace: float) -> None:
        self._hand_back({number})
        process = self._processes.get(number)
        if process and not (process.has_asked and (process.is_speculative or process.outcome != "ok")):
            process.outcome = "cancelled"
            self._world.within(grace, self._look_at, process)

    def _on_verdict(self, verdict: dict) -> None:
        if not verdict["may_publish"]:
            self._cancel(verdict["id"], 0)
        if process := self._processes.get(verdict["id"]):
            process.verdict = verdict
            self._world.within(0.01, self._look_at, process)

    def _on_proceed(self, message: dict) -> None:
        if process := self._processes.get(message["id"]):
            process.may_start, process.is_alone = True, message.get("over", False)
            if process.is_alone and process.rank and process.outcome != "cancelled":
                process.is_released, process.outcome, process.due = True, "ok", -inf
            self._world.within(0.01, self._look_at, process)

    def _start_what_fits(self) -> None:
        world = self._world
        while (group := self._slots.startable()) and self._lease.is_held:
            if self._lingering and self._lingering.is_alone:
                return
            process = Process(world, self, group.start())
            if self._lacks_input(process):
                self._turn_back(process, "unfed")
            elif process.outcome == "late":
                self._turn_back(process, "late")
                world.within(world.random.choice((0.01, 3.0)), self._see_inputs, process.id)
            else:
                self._processes[process.id] = process
                if "member" in process.message:
                    site = {"machine": self.machine.name, "mark": self.mark, "job": "", "address": "first", "port": 1}
                    self._send({"op": "member", "id": process.id, "stage": "here", **site})
                if process.may_start:
                    self._start(process)

    def _lacks_input(self, process: Process) -> bool:
        world = self._world
        return any(file in world.lost_files and world.disk.get(file) is HALF_WRITTEN for file in process.inputs)

    def _start(self, process: Process) -> None:
        process.has_started = process.facts.has_started = True
        process.began = self._lease.working_time()
        process.due = process.began + process.seconds
        self._world.start(process)
        if "member" in process.message and not process.rank:
            self._send({"op": "member", "id": process.id, "stage": "prepared"})
        if process.seconds < inf:
            self._world.at(self._world.now + process.seconds, self._look_at, process)

    def _turn_back(self, process: Process, outcome: str) -> None:
        """End an attempt that has not started."""
        self._processes.pop(process.id, None)
        process.facts.was_late = outcome == "late"
        self._hand_back(None)
        self._slots.end(process.message, False)
        self._send(result := {"op": "ended", "id": process.id, "seconds": 0.0, **_RESULTS[outcome]})
        if self._lingering:
            self._lingering.note_result(result)

    def _see_inputs(self, number: int) -> None:
        if self._is_free_to(self._see_inputs, number):
            self._send({"op": "visible", "id": number})

    def _look_at(self, process: Process) -> None:
        """Take a process as far as it can go now."""
        world = self._world
        if not self._is_free_to(self._look_at, process) or process.id not in self._processes or self.is_paused:
            return
        if not process.has_started:
            if process.outcome == "cancelled" or self._lacks_input(process):
                self._turn_back(process, "cancelled" if process.outcome == "cancelled" else "unfed")
                self._start_what_fits()
            elif process.may_start:
                self._start(process)
        elif (left := process.due - self._lease.working_time()) > 1e-6 and process.outcome != "cancelled":
            if left < inf:
                world.at(world.now + left, self._look_at, process)
        elif process.outcome == "crash":
            crash(world, self.machine, world.random.random() * 20)
        elif self._may_publish_or_drop(process) if process.is_speculative else self._is_last_of_its_gang(process):
            self._end(process)
            self._start_what_fits()

    def _is_last_of_its_gang(self, process: Process) -> bool:
        if process.rank or "member" not in process.message:
            return True
        if not process.has_asked:
            process.has_asked, process.has_succeeded = True, process.outcome == "ok"
            stage = "succeeded" if process.outcome == "ok" else "failed"
            self._send({"op": "member", "id": process.id, "stage": stage})
        return process.is_alone

    def _may_publish_or_drop(self, process: Process) -> bool:
        """Whether a speculative attempt has had its verdict, and has carried it out."""
        world, verdict = self._world, process.verdict
        if verdict is None:
            if not process.has_asked:
                process.has_asked, process.has_succeeded = True, process.outcome == "ok"
                self._send({"op": "finished", "id": process.id, "succeeded": process.outcome == "ok"})
            return False
        if not verdict["may_publish"]:
            world.private_folders.pop(process.message["outputs"]["private"], None)
            if process.outcome == "ok":
                world.reached["finished second"] += 1
                process.outcome = "cancelled"
        elif not process.is_writing:
            world.take_over(process, verdict["folders"])
            world.within(world.random.choice((0.01, 1.0)), self._look_at, process)  # a fault may come in between
            return False
        return True

    def _end(self, process: Process) -> None:
        world, task, succeeded = self._world, process.task, process.outcome == "ok"
        world.note(self.machine.name, "ends", task.name, process.outcome)
        world.processes.remove(self._processes.pop(process.id))
        worked = min(self._lease.working_time() - process.began, process.seconds)
        result = {"op": "ended", "id": process.id, "seconds": max(worked, 0.0), **_RESULTS[process.outcome]}
        if succeeded:
            process.facts.has_succeeded = True
            if task.has_replicas and not (process.rank or all(each.has_succeeded for each in process.facts.gang)):
                raise Violation(f"rank 0 of {task.name} succeeds although another replica has not", task)
            task.saved = 0.0
            world.successes[task] += not process.rank
            if task.kind == FILE and not process.rank:
                world.disk[task] = process.content
                result["stamps"] = [(300, 1, f"{world.disk[task]:012x}", "")]
        else:
            if process.is_writing and not process.rank:
                world.disk.pop(task, None)
                result["cleared"] = True
            self._hand_back(None)
        if process.outcome == "cancelled" and task.request.resumes and worked > 1:
            task.saved += worked
            result["advanced"] = True
        if self._lingering:
            self._lingering.note_result(result)
        if self._slots.end(process.message, succeeded) and succeeded:
            world.reached["result held back"] += 1
            if not self._held_results:
                world.at(world.now + _RESULT_DELAY, self._release_results)
            self._held_results.append(result)
        else:
            self._send(result)


def sweep(machine: Machine, marks: list[str]) -> None:
    for worker in [worker for worker in machine.workers if worker.mark.startswith(tuple(marks))]:
        worker.die()


def crash(world: World, machine: Machine, seconds: float) -> None:
    """The machine goes down without a word, so that only its silence tells."""
    world.note(machine.name, f"goes down for {seconds:.1f} s")
    machine.down_until = world.now + seconds
    for worker in list(machine.workers):
        worker.die()
