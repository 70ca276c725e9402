"""A batch system for the real autoscaler. It queues jobs, gives each a machine, and ends them on time or before."""

from collections.abc import Callable, Sequence
from math import inf

from pwflow.cluster.backends.base import BatchJob, JobStatus
from pwflow.cluster.backends.submitter import CancelRequest, SubmitRequest, SubmitterRequest
from pwflow.cluster.spec import HostSpec, PoolSpec, stop_margin
from tests.simulation.workflow import Machine
from tests.simulation.world import GRACE, Violation, World

_MARGIN = stop_margin(GRACE)
_TIME_TO_LOG_IN = 3.0
_MOST_ALLOCATIONS = 120


class Job:
    def __init__(self, number: int, ready_at: float) -> None:
        self.id = str(number)
        self.ready_at = ready_at
        self.machine: Machine | None = None
        self.promised_end = self.ends_at = inf
        self.is_over = False


class BatchSystem:
    """It stands in for `SubmitterProcess`. A job starts, if it can, when the autoscaler asks about it."""

    has_ended = False

    def __init__(self, world: World, run) -> None:
        self._world = world
        self._run = run
        self._machines = [machine for machine in world.machines if machine.lifetime < inf]
        self._jobs: dict[str, Job] = {}
        self._allocations = 0
        self._refuses = False
        self._answer: Callable

    def pools(self) -> tuple[PoolSpec, ...]:
        if not self._machines:
            return ()
        model, random = self._machines[0], self._world.random
        sizes = (model.cores, model.mem, len(model.gpus)) if random.random() < 0.6 else (None,) * 3
        time, idle = random.choice((_time_limit(model), None)), random.choice((0.5, 2.0))
        return (PoolSpec("slurm", HostSpec("pool", *sizes, model.labels), {}, time, len(self._machines), idle),)

    def attach(self, _loop: object, _folder: str, on_answer: Callable, _on_death: Callable) -> "BatchSystem":
        self._answer = on_answer
        return self

    def send(self, request: SubmitterRequest) -> None:
        world = self._world
        if isinstance(request, SubmitRequest):
            number = request.job.number
            answer = {"op": "refused", "job": number, "cause": "no more jobs", "is_busy": False}
            if not self._refuses:
                self._jobs[str(number)] = Job(
                    number, world.now + world.random.choice((0.1, 3.0)) * world.random.random()
                )
                answer = {"op": "submitted", "job": number, "id": str(number)}
            world.within(0.05, self._run.loop.wake, self._answer, answer)
        elif isinstance(request, CancelRequest) and str(request.job) in self._jobs:
            self._end(self._jobs[str(request.job)])

    def poll(self, jobs: Sequence[BatchJob]) -> dict[int, JobStatus]:
        if any(machine.down_until == inf for machine in self._machines) and self._world.random.random() < 0.1:
            self._refuse()  # else a job might wait for ever
        return {job.number: self._status(self._jobs[job.id]) for job in jobs}

    def close(self, jobs: Sequence[BatchJob]) -> None:
        """Jobs are cancelled in their own time, so those of a killed master go on for a while."""
        for job in self._jobs.values():
            self._world.within(1.0, self._end, job)

    def _status(self, job: Job) -> JobStatus:
        if job.is_over:
            return JobStatus("ended", "FAILED")
        if job.machine is None and self._refuses:
            return JobStatus("stuck", "PENDING", "no more jobs")
        if job.machine is None and self._world.now >= job.ready_at:
            self._start(job)
        if job.machine is None:
            return JobStatus("queued")
        return JobStatus("running", ends_at=job.ends_at, hosts=(HostSpec(job.machine.name),))

    def _start(self, job: Job) -> None:
        world = self._world
        free = [machine for machine in self._machines if not machine.is_allocated and machine.down_until <= world.now]
        if not free:
            return
        self._allocations += 1
        if self._allocations > _MOST_ALLOCATIONS:
            raise Violation("the run burns allocations without end")
        world.reached["allocation"] += 1
        job.machine = free[0]
        job.machine.is_allocated = True
        job.promised_end = job.ends_at = world.now + _time_limit(job.machine)
        world.at(job.ends_at, self._end, job)

    def _end(self, job: Job) -> None:
        if job.machine and not job.is_over:
            job.machine.is_allocated = False
            for worker in {*job.machine.workers, *self._workers_of(job)}:
                worker.die()
            for worker in self._workers_of(job):
                self._run.network.break_off(worker, "its job is over")
        job.is_over = True

    def _workers_of(self, job: Job) -> list:
        return [worker for worker in self._run.network.workers.values() if worker.host.job == job.id]

    def _refuse(self) -> None:
        self._world.reached["submissions refused"] += 1
        self._refuses = True

    def time_left(self, host: HostSpec) -> float:
        """For a task on this host, by what its job was promised."""
        return self._jobs[host.job].promised_end - _MARGIN - self._world.now if host.job else inf

    def strike(self) -> None:
        world, run = self._world, self._run
        workers = [worker for worker in run.network.workers.values() if worker.has_greeted]
        if run.has_ended or not workers:
            return
        worker = world.random.choice(workers)
        job = self._jobs.get(worker.host.job)
        of_jobs = ("job killed", "end brought forward", "refusal") if job else ()
        fault = world.random.choice(("drain", "pre-emption", *of_jobs))
        world.note(fault, worker.machine.name)
        if fault == "refusal":
            self._refuse()
            return
        world.reached[fault] += 1
        if fault == "drain":
            run.drain(worker.host)
        elif fault == "pre-emption":
            worker.give_notice()
            world.within(_MARGIN, self._end, job) if job else world.within(_MARGIN, worker.exit)
        elif fault == "job killed":
            self._end(job)
        else:
            job.ends_at = min(job.ends_at, world.now + _MARGIN + world.random.random() * 6)
            world.at(job.ends_at, self._end, job)


def _time_limit(machine: Machine) -> float:
    return _TIME_TO_LOG_IN + machine.lifetime + _MARGIN
