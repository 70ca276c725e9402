"""A batch system: it grants a pool's machines while the core wants more, and ends them on time or before."""

from math import inf

from pwflow.scheduler import messages as m
from tests.simulation.worker import Worker
from tests.simulation.workflow import Machine
from tests.simulation.world import Violation, World

_POLL = 2.0
_MARGIN = 4.0
"""Between the end that the core is told and the real one."""
_MOST_ALLOCATIONS = 120


class Allocator:
    def __init__(self, world: World, run) -> None:
        self._world = world
        self._run = run
        self._pool = [machine for machine in world.machines if machine.lifetime < inf]
        self._queued: list[Machine] = []
        self._next_id = len(run.core.hosts.by_id)
        self._prospect: m.Prospect | None = None

    def begin(self) -> None:
        if self._pool:
            model, random = self._pool[0], self._world.random
            shape = (model.cores, model.mem, len(model.gpus)) if random.random() < 0.6 else (None,) * 3
            lifetime = random.choice((model.lifetime + _MARGIN, None))
            self._prospect = m.Prospect("pool", *shape, model.labels, lifetime, len(self._pool))
            self._run.post(m.Expect(self._prospect))
            self._world.within(0.1, self._poll)

    def _poll(self) -> None:
        world, run = self._world, self._run
        if run.has_ended:
            return
        for host in run.core.idle_hosts():
            if run.core.hosts.by_id[host].origin:
                run.post(m.Drain(host))
        taken = [*self._queued, *(worker.machine for worker in run.connections.workers.values())]
        free = [machine for machine in self._pool if machine not in taken and machine.down_until <= world.now]
        wanted = run.core.demand(self._prospect) - len(self._queued) if self._prospect else 0
        for machine in free[: max(0, wanted)]:
            self._queued.append(machine)
            world.within(world.random.choice((0.1, 3.0)), self._grant, machine)
        if self._prospect and any(machine.down_until == inf for machine in self._pool) and world.random.random() < 0.1:
            self._refuse()
        world.at(world.now + _POLL, self._poll)

    def _grant(self, machine: Machine) -> None:
        self._queued.remove(machine)
        if self._run.has_ended or not self._prospect:
            return
        if self._next_id > _MOST_ALLOCATIONS:
            raise Violation("the run burns allocations without end")
        host = self._next_id
        self._next_id += 1
        self._world.reached["allocation"] += 1
        self._run.connections.machines[host] = machine
        self._run.post(m.HostAdded(host, m.HostShape(machine.name, labels=machine.labels), self._prospect))
        self._run.connections.connect(host)

    def begins(self, worker: Worker) -> None:
        self._limit(worker, self._world.now + worker.machine.lifetime)

    def _limit(self, worker: Worker, ends_at: float) -> None:
        self._run.connections.ends[worker.host] = ends_at
        self._world.at(ends_at + _MARGIN, self._end, worker)

    def _end(self, worker: Worker) -> None:
        worker.die()
        if not self._run.has_ended:
            self._run.connections.drop(worker, evicted=True)

    def _refuse(self) -> None:
        self._world.reached["submissions refused"] += 1
        self._run.post(m.Unexpect(self._prospect))
        self._prospect = None

    def strike(self) -> None:
        world, run = self._world, self._run
        workers = [worker for worker in run.connections.workers.values() if worker.heard_at is not None]
        if run.has_ended or not workers:
            return
        worker = world.random.choice(workers)
        fault = world.random.choice(("drain", "pre-emption", "job killed", "end brought forward", "refusal"))
        world.note(fault, worker.machine.name)
        if fault == "refusal":
            if self._prospect:
                self._refuse()
            return
        world.reached[fault] += 1
        if fault == "job killed":
            self._end(worker)
        elif fault == "end brought forward":
            run.post(
                m.Rescheduled(
                    worker.host, min(world.now + world.random.random() * 6, run.connections.ends.get(worker.host, inf))
                )
            )
        else:
            run.post(m.Drain(worker.host, evict=fault == "pre-emption"))
            if fault == "pre-emption":
                world.within(_MARGIN, self._end, worker)

    def check_time(self, attempt: m.Start) -> None:
        task, host = self._run.front.tasks[attempt.task.id], self._run.core.hosts.by_id[attempt.host]
        left = self._run.connections.ends.get(attempt.host, inf) - self._world.now
        if task.request.time > left + 1e-9 and not task.request.resumes and host.origin:
            raise Violation(f"{task.name} is sent to {host.name}, which ends too soon", task)
