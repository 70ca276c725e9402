"""Feeds the scheduler events and keeps its actions. Every task is stale, and time is whatever the test says."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf

from pwflow.model.frontend import RuleSpec, TaskSpec
from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.autoscaling import hosts_wanted, idle_hosts
from pwflow.scheduler.scheduler import OVER, WORKING, Scheduler
from tests.scheduler.invariants import validate

GB = 1 << 30
_MOST_VALIDATED = 150


def asks(cores: float = 1, **others: object) -> Request:
    return Request(cores=int(cores * CORE), **others)


class Driver:
    """Hosts are given as cores, or as (cores, memory, GPUs), and are called h0, h1 and so on."""

    def __init__(self, *hosts: int | tuple[int, int, int], **policy: object) -> None:
        self.sizes = [(host, 64 * GB, 0) if isinstance(host, int) else host for host in hosts]
        self.scheduler = Scheduler([m.HostShape(f"h{number}") for number in range(len(hosts))], m.Policy(**policy))
        self.now = 0.0
        self.specs: list[TaskSpec] = []
        self.actions: list[m.Action] = []
        self.running: dict[str, m.Start] = {}
        self.starts: dict[int, m.Start] = {}
        self.began_at: dict[int, float] = {}
        self.unreachable: set[int] = set()
        self.answers: dict[int, Callable[[], m.Event]] = {}
        """The result of a task's next check, in place of MustRun."""
        self.near: dict[int, dict[int, int]] = {}
        """The bytes of a task's inputs on each host."""
        self._requests: list[Request] = []
        self._pending: list[m.Event] = []
        self._ends: list[tuple[float, int, m.Start]] = []

    def task(self, name: str, *deps: int, request: Request | None = None, **fields: object) -> int:
        """`fields` are those of TaskSpec and of RuleSpec. Returns the task's id."""
        shared = {key: fields.pop(key) for key in RuleSpec._fields if key in fields}
        rule = RuleSpec(("", 0), None, stands_for_inputs=shared.get("group", False))._replace(**shared)
        self.specs.append(TaskSpec(len(self.specs), name, rule, deps, **fields))
        self._requests.append(request or asks())
        return self.specs[-1].id

    def demand(self, prospect: m.Prospect, unless: Sequence[m.Prospect] = ()) -> int:
        return hosts_wanted(self.scheduler.hosts, self.scheduler.placement, prospect, unless)

    def idle_hosts(self) -> list[m.HostId]:
        return idle_hosts(self.scheduler.hosts, self.scheduler.placement, self.scheduler.state == WORKING)

    def tasks(self, prefix: str, number: int, *deps: int, **fields: object) -> list[int]:
        return [self.task(f"{prefix}{index}", *deps, **fields) for index in range(number)]

    def expands(self, later: int, name: str, *deps: int) -> None:
        """The check of `later` will add one task."""

        def answer() -> m.Grew:
            added = self.task(name, *deps)
            return m.Grew(later, [self.specs[added]], [added])

        self.answers[later] = answer

    def start(self, *events: m.Event) -> list[m.Action]:
        """The targets are the tasks that nothing reads. `events` come before the first check is answered."""
        read = {dep for spec in self.specs for dep in spec.deps}
        return self.feed(m.Planned(list(self.specs), [spec.id for spec in self.specs if spec.id not in read]), *events)

    def feed(self, *events: m.Event) -> list[m.Action]:
        """Also answers checks and logins, and ticks. Returns the actions that all this has led to."""
        known = len(self.actions)
        self._pending += events
        while True:
            while self._pending:
                batch, self._pending = self._pending, []
                for event in batch:
                    self._handle(event)
            self._handle(m.Tick(self.now))
            if not self._pending:
                return self.actions[known:]

    def _handle(self, event: m.Event) -> None:
        for action in self.scheduler.handle(event):
            self.actions.append(action)
            if isinstance(action, m.Check):
                self._pending.append(self._check(action.task))
            elif isinstance(action, m.Connect):
                self._pending.append(self._log_in(action.host))
            elif isinstance(action, m.Start):
                self.starts[action.id] = action
            elif isinstance(action, m.Began):
                start = self.running[action.start.task.name] = action.start
                self.began_at[start.id] = self.now
                heappush(self._ends, (self.now + start.task.seconds, start.id, start))
            elif isinstance(action, m.Accept | m.Reject | m.Withdraw):
                self.running.pop(action.start.task.name, None)
        if len(self.specs) <= _MOST_VALIDATED:
            validate(self.scheduler)

    def _check(self, task: TaskSpec) -> m.Event:
        if task.id in self.answers:
            return self.answers.pop(task.id)()
        if task.rule.group:
            return m.UpToDate(task.id)
        near = tuple(self.near.get(task.id, {}).items())
        return m.MustRun(task.id, self._requests[task.id], near=near, fresh=bool(task.deps))

    def _log_in(self, host: int) -> m.Event:
        if host in self.unreachable:
            return m.HostLost(host, self.now, self.now)
        cores, mem, gpus = self.sizes[host]
        return m.HostUp(host, cores, mem, [str(number) for number in range(gpus)])

    def end(self, name: str, outcome: str = "ok") -> list[m.Action]:
        start = self.running[name]
        return self.feed(m.Ended(start.id, outcome, start.task.seconds))

    def allocate(self, pool: m.Prospect, cores: int = 1, lasts: float = inf) -> int:
        host = len(self.sizes)
        self.sizes.append((cores, 64 * GB, 0))
        added = m.HostAdded(host, m.HostShape(f"h{host}", labels=pool.labels, images=pool.images), pool)
        self.feed(added, m.HostUp(host, cores, 64 * GB, [], self.now + lasts))
        return host

    def members(self, name: str) -> list[m.Start]:
        return [self.starts[member.id] for member in self.attempts_of(name)[-1].gang]

    def end_gang(self, name: str, *outcomes: str) -> list[m.Action]:
        """The members end in the order of their ranks, as ok unless said otherwise."""
        members = self.running[name].gang
        outcomes += ("ok",) * (len(members) - len(outcomes))
        return self.feed(*(m.Ended(member.id, how, 1.0) for member, how in zip(members, outcomes, strict=True)))

    def lose(self, host: int, lease: float = 0.0) -> list[m.Action]:
        return self.feed(m.HostLost(host, self.now, self.now + lease))

    def wait(self) -> list[m.Action]:
        """Move the clock on to the scheduler's next deadline."""
        self.now = self.scheduler.deadline()
        return self.feed()

    def run(self, outcome: Callable[[m.Start], str] = lambda _: "ok") -> None:
        """Run to the end. An attempt takes its task's `seconds`, but one that fails does so at once."""
        if not self.actions:
            self.start()
        while self.scheduler.state != OVER:
            doomed = next((start for start in self.running.values() if outcome(start) != "ok"), None)
            if doomed:
                self.end(doomed.task.name, outcome(doomed))
            else:
                when, _, start = heappop(self._ends)
                if self.running.get(start.task.name) is start:
                    self.now = max(self.now, when)
                    (self.end_gang if start.gang else self.end)(start.task.name)

    def state_of(self, task: int) -> str:
        return self.scheduler.graph.tasks[task].state

    def of(self, kind: type) -> list:
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def order(self) -> list[str]:
        return begun(self.actions)

    @property
    def failed(self) -> list[str]:
        return [action.task.name for action in self.of(m.Fail)]

    @property
    def retired(self) -> list[str]:
        return sorted(f"h{action.host}" for action in self.of(m.Retire))

    def attempts_of(self, name: str) -> list[m.Start]:
        return [action.start for action in self.of(m.Began) if action.start.task.name == name]

    def hosts_of(self, name: str) -> list[str]:
        return [f"h{start.host}" for start in self.attempts_of(name)]


def begun(actions: list[m.Action]) -> list[str]:
    return [action.start.task.name for action in actions if isinstance(action, m.Began)]
