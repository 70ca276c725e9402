"""A run's connections to its hosts, after cluster/connections.py."""

from math import inf

from pwflow.remote.wire.protocol import LOST_BEATS
from pwflow.scheduler import messages as m
from tests.simulation.worker import CLOSED, Worker
from tests.simulation.world import HEARTBEAT, World

SILENCE = LOST_BEATS * HEARTBEAT
_LOGIN_TIMEOUT = 5.0


class Connections:
    def __init__(self, world: World, run) -> None:
        self._world = world
        self._run = run
        self.workers: dict[int, Worker] = {}
        self.machines = dict(enumerate(world.machines[: len(run.core.hosts.by_id)]))
        self.ends: dict[int, float] = {}
        self._were_up: set[int] = set()
        self.swept: set[str] = set()
        """The machines where no earlier run has a process left."""

    def send(self, host: int, messages: list[dict]) -> None:
        if host in self.workers and self.workers[host].heard_at is not None:
            self.workers[host].down.send(messages)

    def drop_all(self) -> None:
        for worker in list(self.workers.values()):
            self.drop(worker)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.is_given_up = True
            worker.down.send(CLOSED)

    def connect(self, host: int) -> None:
        world = self._world
        worker = self.workers[host] = Worker(world, self.machines[host], self._run, host)
        if world.now >= worker.machine.down_until:
            world.within(world.random.choice((0.001, 0.001, 0.1, 1.0)), worker.set_up)
        world.at(world.now + _LOGIN_TIMEOUT, self._watch, worker)

    def _watch(self, worker: Worker) -> None:
        if worker.heard_at is None or worker.heard_at + SILENCE <= self._world.now:
            self.drop(worker)
        elif not worker.is_given_up:
            self._world.at(worker.heard_at + SILENCE, self._watch, worker)

    def drop(self, worker: Worker, swept: bool = False, evicted: bool = False) -> None:
        if not worker.is_given_up:
            worker.is_given_up = True
            worker.down.send(CLOSED)
            del self.workers[worker.host]
            now = self._world.now
            safe_at = now if swept or worker.heard_at is None else worker.heard_at + SILENCE
            self._run.post(m.HostLost(worker.host, now, safe_at, worker.machine.lifetime < inf, evicted))

    def hear(self, worker: Worker, messages: list[dict]) -> None:
        """The real master drops what comes over a connection that it has given up. Here results get through."""
        world = self._world
        for message in messages:
            op = message["op"]
            if op == "ended":
                if worker.is_given_up and not self._run.has_ended:
                    world.reached["late result"] += 1
                self._run.post(m.Ended(message["id"], message["cause"], message["seconds"], 300, "advanced" in message))
            elif op == "returned":
                for number in reversed(message["ids"]):
                    self._run.post(m.Returned(number))
            elif worker.is_given_up:
                continue
            elif op == "finished":
                self._run.finished(message)
            elif op == "visible":
                self._run.post(m.Visible(message["id"]))
            elif op == "beat":
                worker.down.send([{"op": "echo", "at": message["at"]}])
            elif op == "swept":
                self.drop(worker, swept=True)
            else:
                machine = worker.machine
                if worker.host in self._were_up:
                    world.reached["host returned"] += 1
                self.swept.add(machine.name)
                self._were_up.add(worker.host)
                if machine.lifetime < inf:
                    self._run.allocator.begins(worker)
                ends_at = self.ends.get(worker.host, inf)
                self._run.post(m.HostUp(worker.host, machine.cores, machine.mem, machine.gpus, ends_at))
            worker.heard_at = world.now
