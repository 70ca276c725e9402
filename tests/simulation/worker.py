"""A worker on a pretend machine. Its lanes and its lease are the real ones; the glue follows remote/worker/main.py."""

from pwflow.remote.worker.slots import SlotGroups
from pwflow.remote.worker.watchdog import Lease
from tests.simulation.workflow import FILE, Machine, share_of
from tests.simulation.world import HALF_WRITTEN, HEARTBEAT, Link, World

CLOSED = "closed"
_RESULT_DELAY = 0.05


class Process:
    def __init__(self, worker: "Worker", order: dict) -> None:
        self.worker = worker
        self.order = order
        self.task = task = order["task"]
        self.inputs = order["inputs"]
        self.request = share_of(task.request, order["rank"])
        self.read: tuple = ()
        self.is_writing = self.has_asked = False
        self.verdict: dict | None = None
        self.seconds = (task.seconds - task.saved) * worker.machine.slowness
        if worker.machine.is_bad:
            self.outcome, self.seconds = "failed", 0.001
        else:
            self.outcome = "failed" if task.is_broken else task.mishaps.pop() if task.mishaps else "ok"
        self.began = worker.lease.working_time()
        self.due = self.began + self.seconds


class Worker:
    """Also the master's handle on the connection to it."""

    def __init__(self, world: World, machine: Machine, run, host) -> None:
        self._world = world
        self.machine = machine
        self.run = run
        self.host = host
        self.down = Link(world, self._obey)
        self.up = Link(world, lambda message: run.connections.hear(self, message))
        self.heard_at: float | None = None
        self.is_given_up = False
        self.is_alive = True
        self._skew = world.random.randrange(-1000, 1000)
        self._slot_groups = SlotGroups()
        self._processes: dict[int, Process] = {}
        self._held_results: list[dict] = []

    @property
    def is_paused(self) -> bool:
        """Its watchdog sees to that, even when the worker is stalled."""
        return self._world.now + self._skew >= self.lease.until

    def _is_free_to(self, *retry: object) -> bool:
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
        for earlier in list(self.machine.workers):
            earlier.die()
        self.machine.workers.append(self)
        self.lease = Lease(HEARTBEAT, self._send)
        self._send({"op": "hello"})
        self._beat()

    def die(self) -> None:
        """Its files stay as they are."""
        self.is_alive = False
        if self in self.machine.workers:
            self.machine.workers.remove(self)
        for process in self._processes.values():
            self._world.processes.remove(process)
        self._processes.clear()

    def _beat(self) -> None:
        if self._is_free_to(self._beat):
            self.lease.beat()
            self._world.at(self._world.now + HEARTBEAT, self._beat)

    def _send(self, message: dict) -> None:
        self.up.send([*self._held_results, message])
        self._held_results = []

    def _release_results(self) -> None:
        if self._is_free_to(self._release_results) and self._held_results:
            self._send(self._held_results.pop())

    def _obey(self, messages: list[dict] | str) -> None:
        self._world.skew = self._skew
        if messages == CLOSED or not self.is_alive:
            self.die()
            return
        for message in messages:
            op = message["op"]
            if op == "run":
                self._slot_groups.add(message)
            elif op == "echo":
                self._echoed(message["at"])
            elif op == "recall":
                self._hand_back(set(message["ids"]))
            elif op == "verdict":
                self._judge(message)
            else:
                self._cancel(message["id"], message["grace"])
        self._start_what_fits()

    def _cancel(self, number: int, grace: float) -> None:
        self._hand_back({number})
        if (process := self._processes.get(number)) and not process.has_asked:
            process.outcome, process.due = "cancelled", 0.0
            self._world.within(grace, self._look_at, process)

    def _judge(self, verdict: dict) -> None:
        if not verdict["may_publish"]:
            self._cancel(verdict["id"], 0)
        if process := self._processes.get(verdict["id"]):
            process.verdict = verdict
            self._world.within(0.01, self._look_at, process)

    def _may_end(self, process: Process) -> bool:
        """For one that asks before it publishes, once it has run."""
        world, order, verdict = self._world, process.order, process.verdict
        if verdict is None:
            if not process.has_asked:
                process.has_asked = True
                self._send({"op": "finished", "id": order["id"], "succeeded": process.outcome == "ok"})
            return False
        if not verdict["may_publish"]:
            world.races.folders.pop(order["private"], None)
            if process.outcome == "ok":
                world.reached["finished second"] += 1
                process.outcome = "cancelled"
        elif not process.is_writing:
            world.take_over(process, tuple(verdict["folders"]))
            world.within(world.random.choice((0.01, 1.0)), self._look_at, process)  # a fault may come in between
            return False
        return True

    def _echoed(self, sent_at: float) -> None:
        was_paused = self.is_paused
        self.lease.echoed(sent_at)
        if was_paused and not self.is_paused:
            for process in self._processes.values():
                self._world.reached["resumed after a pause"] += 1
                self._world.check_sole_writer(process)
                self._world.within(0, self._look_at, process)

    def _start_what_fits(self) -> None:
        while (group := self._slot_groups.startable()) and self.lease.is_held:
            order = group.start()
            process, world = Process(self, order), self._world
            if any(file in world.lost_files and world.disk.get(file) is HALF_WRITTEN for file in process.inputs):
                self._turn_back(order, "unfed")
            elif process.outcome == "late":
                self._turn_back(order, "late")
                world.within(world.random.choice((0.01, 3.0)), self._see, order["id"])
            else:
                self._processes[order["id"]] = process
                world.start(process)
                world.at(world.now + process.seconds, self._look_at, process)

    def _turn_back(self, order: dict, cause: str) -> None:
        order["turned back"] = True
        self._hand_back(None)
        self._slot_groups.end(order, False)
        self._send({"op": "ended", "id": order["id"], "cause": cause, "seconds": 0.0})

    def _see(self, number: int) -> None:
        if self._is_free_to(self._see, number):
            self._send({"op": "visible", "id": number})

    def _look_at(self, process: Process) -> None:
        world, order, task = self._world, process.order, process.task
        if not self._is_free_to(self._look_at, process) or order["id"] not in self._processes or self.is_paused:
            return
        if (left := process.due - self.lease.working_time()) > 1e-6 and process.outcome != "cancelled":
            world.at(world.now + left, self._look_at, process)
            return
        world.note(self.machine.name, "obeys for" if process.verdict else "ends", task.name, process.outcome)
        if process.outcome == "crash":
            crash(world, self.machine, world.random.random() * 20)
            return
        if "asks" in order and not self._may_end(process):
            return
        world.processes.remove(self._processes.pop(order["id"]))
        succeeded = process.outcome == "ok"
        if succeeded:
            order["made"] = task.content(process.read)
            task.saved = 0.0
            if task.kind == FILE and not order["rank"]:
                world.disk[task] = order["made"]
        else:
            if process.is_writing and not order["rank"]:
                world.disk.pop(task, None)
                order["cleared"] = True
            self._hand_back(None)
        result = {"op": "ended", "id": order["id"], "cause": process.outcome, "seconds": process.seconds}
        worked = min(self.lease.working_time() - process.began, process.seconds)
        if process.outcome == "cancelled" and task.request.resumes and worked > 1:
            task.saved += worked
            result["advanced"] = True
        if self._slot_groups.end(order, succeeded) and succeeded:
            world.reached["result held back"] += 1
            if not self._held_results:
                world.at(world.now + _RESULT_DELAY, self._release_results)
            self._held_results.append(result)
        else:
            self._send(result)
        self._start_what_fits()

    def _hand_back(self, wanted: set[int] | None) -> None:
        if returned := self._slot_groups.take_back(wanted):
            self._send({"op": "returned", "ids": returned})


def crash(world: World, machine: Machine, seconds: float) -> None:
    """It goes without a word, so that only its silence tells."""
    world.note(machine.name, f"goes down for {seconds:.1f} s")
    machine.down_until = world.now + seconds
    for worker in list(machine.workers):
        worker.die()
