"""The list of a run's hosts. It reports each host's coming, draining and going to the scheduler and the run log."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.spec import Cluster, HostSpec, PoolSpec
from pwflow.errors import PwflowError
from pwflow.model.frontend import TaskId, TaskSpec
from pwflow.model.resources import PROXY_IMAGE
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import Hello
    from pwflow.state.events import Emit, HostUpEvent

_MOST_CAUSES = 10
_LEAST_CHANGE = 2.0  # batch systems count in seconds, so one end time reads a little different at each poll


def resources_of(spec: HostSpec, hello: Hello) -> tuple[int, int, list[str]]:
    """Cores, memory and GPU ids: what the hosts file says, else what the host has found."""
    gpus = hello["gpus"]
    if spec.gpus is not None:
        gpus = gpus[: spec.gpus] if gpus else [str(number) for number in range(spec.gpus)]
    return spec.cores or hello["cores"], spec.mem or hello["mem"], gpus


def _shape(spec: HostSpec, only_local_tasks: bool = False) -> m.HostShape:
    size = spec.cores, spec.mem, spec.gpus
    return m.HostShape(spec.name, *size, spec.labels, spec.is_local, only_local_tasks, spec.images)


def prospect_of(pool: PoolSpec, margin: float) -> m.Prospect:
    """`margin` is the time at a job's end in which it runs no task."""
    shape, lifetime, most = pool.shape, pool.time and pool.time - margin, pool.max_jobs * pool.nodes
    return m.Prospect(shape.name, shape.cores, shape.mem, shape.gpus, shape.labels, lifetime, most, images=shape.images)


class HostRegistry:
    """A host is known by its index in `specs`. The master's machine is always one, if only for `local=True` tasks."""

    def __init__(
        self, cluster: Cluster, emit: Emit, post: Callable[[m.Event], object], clock: Callable[[], float] = monotonic
    ) -> None:
        for_any_task = len(cluster.hosts)
        if not any(spec.is_local for spec in cluster.hosts):
            cluster = cluster._replace(hosts=(*cluster.hosts, HostSpec("localhost")))
        if service := cluster.service:  # the proxies of its jobs have a worker of their own, and take none of the cores
            proxies = HostSpec(service.kind, service.max_jobs, launcher="local", images=frozenset({PROXY_IMAGE}))
            cluster = cluster._replace(hosts=(*cluster.hosts, proxies))
        self.cluster = cluster
        self.specs = list(cluster.hosts)
        self.listed = len(cluster.hosts)  # later hosts came during the run, and do not come back once lost
        self.shapes = [_shape(spec, number >= for_any_task) for number, spec in enumerate(self.specs)]
        self.emit = emit
        self.post = post
        self._clock = clock
        self.on_up: list[Callable[[int], object]] = []
        self.on_gone: list[Callable[[int, str], object]] = []
        # The hosts that have not left for good.
        self.present = {spec.name: index for index, spec in enumerate(self.specs[:for_any_task])}
        self._ends: dict[int, float] = {}
        self._leaving: dict[int, str] = {}  # why each draining host has to leave
        self._evicted: set[int] = set()
        self._released: set[int] = set()
        self._causes: dict[str, str] = {}  # why each host or pool, by its name, is of no use at present
        self.scratch: dict[int, str] = {}  # for each host that is up, the folder that holds its scratch folders
        self._greeted: set[int] = set()  # these hosts have been up, so no process of a dead run is left there
        self._fenced: set[tuple[TaskId, str]] = set()
        self.all_share_the_folder = True

    def add(self, spec: HostSpec, origin: m.Prospect | None, ends_at: float) -> int:
        """Adds a host under a name that no present host has, and returns its index."""
        names = (f"{spec.name}+{number}" if number > 1 else spec.name for number in count(1))
        spec = spec._replace(name=next(name for name in names if name not in self.present))
        index = self.present[spec.name] = len(self.specs)
        self.specs.append(spec)
        self._ends[index] = ends_at
        self.post(m.HostAdded(index, _shape(spec), origin))
        return index

    def set_end(self, index: int, ends_at: float) -> None:
        """Sets the time at which the host's tasks have to be stopped."""
        before = self._ends.get(index, inf)
        if before != ends_at and abs(before - ends_at) > _LEAST_CHANGE:
            self._ends[index] = ends_at
            if index in self._greeted:
                self.post(m.Rescheduled(index, ends_at))

    def drain(self, index: int, cause: str, evict: bool = False) -> None:
        if index not in (self._evicted if evict else self._leaving) and index not in self._released:
            self._leaving[index] = cause
            if evict:
                self._evicted.add(index)
            self.emit({"event": "host_draining", "host": self.specs[index].name, "cause": cause, "evict": evict})
            self.post(m.Drain(index, evict))

    def release(self, index: int) -> None:
        """Records that a drained host has left, so that the end of its connection is not reported as a loss."""
        self._released.add(index)
        name, cause = self.specs[index].name, self._leaving.setdefault(index, "its time is up")
        self.note_cause(name, f"it has left, since {cause}")
        self._forget(index)
        self.emit({"event": "host_left", "host": name, "cause": cause})

    def _forget(self, index: int) -> None:
        if self.present.get(self.specs[index].name) == index:
            del self.present[self.specs[index].name]

    def note_cause(self, name: str, cause: str) -> None:
        """Keeps a cause for the error that is raised if no host is left."""
        self._causes[name] = cause

    def host_up(self, index: int, hello: Hello) -> None:
        host = self.specs[index]
        cores, mem, gpus = resources_of(host, hello)
        self._greeted.add(index)
        self.scratch[index] = hello.get("scratch", "")
        self.all_share_the_folder &= hello["shared"]
        again = self._causes.pop(host.name, None) is not None and index < self.listed
        event: HostUpEvent = {
            "event": "host_up",
            "host": host.name,
            "cores": cores,
            "mem": mem,
            "gpus": len(gpus),
            "again": again,
            "python": hello["python"],
            "workdir": hello["workdir"],
            "shared": hello["shared"],
        }
        if self.cluster.storage == "staged":
            event["staged"] = True
        self.emit(event)
        self.post(m.HostUp(index, cores, mem, gpus, self._ends.get(index, inf)))
        for callback in self.on_up:
            callback(index)

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        name, now = self.specs[index].name, self._clock()
        if index not in self._released:
            was_up, again = index in self._greeted, index < self.listed and name in self._causes
            self.emit({"event": "host_lost", "host": name, "cause": cause, "was_up": was_up, "again": again})
            self._causes[name] = cause
            if for_good := for_good or index >= self.listed or index in self._leaving:
                self._forget(index)
            self.post(m.HostLost(index, now, safe_at or now, for_good, index in self._evicted, cause))
        for callback in self.on_gone:
            callback(index, self._leaving.get(index, cause))

    def fence(self, task: TaskSpec, host_names: str, seconds: float) -> tuple[int | None, float] | None:
        """The next host, and the deadline, that a task must wait for because a dead master's attempt may live there."""
        for name in host_names.split(","):
            host = next((n for n, spec in enumerate(self.specs) if spec.name == name and not spec.is_local), None)
            if host not in self._greeted and (task.id, name) not in self._fenced:
                self._fenced.add((task.id, name))
                where = name or "the last master's machine"
                self.emit({"event": "task_fenced", "task": task.name, "host": where, "seconds": seconds})
                return host, self._clock() + seconds
        return None

    def no_host_left(self) -> PwflowError:
        pools_first = sorted(self._causes.items(), key=lambda item: not item[0].startswith("pool "))
        lines = [f"\n  {name}: {cause}" for name, cause in pools_first[:_MOST_CAUSES]]
        if more := len(self._causes) - len(lines):
            lines.append(f"\n  and {more} more")
        return PwflowError("no host is left to run tasks on" + "".join(lines))
