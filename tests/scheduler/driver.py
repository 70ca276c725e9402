"""Feeds the core events and keeps its actions. Every task is stale, and time is whatever the test says."""

from collections.abc import Callable
from heapq import heappop, heappush
from math import inf

from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.invariants import validate
from pwflow.scheduler.scheduler import OVER, Policy, Scheduler
from pwflow.scheduler.state import Attempt, Host, Node, Prospect

GB = 1 << 30
_MOST_VALIDATED = 150


def asks(cores: float = 1, **others: object) -> Request:
    return Request(cores=int(cores * CORE), **others)


class Driver:
    """Hosts are given as cores, or as (cores, memory, GPUs), and are called h0, h1 and so on."""

    def __init__(self, *hosts: int | tuple[int, int, int], retries: int = 0, **policy: object) -> None:
        self._sizes = [(host, 64 * GB, 0) if isinstance(host, int) else host for host in hosts]
        self.hosts = [Host(number, f"h{number}") for number in range(len(hosts))]
        self.core = Scheduler(self.hosts, Policy(**policy))
        self.now = 0.0
        self.nodes: list[Node] = []
        self.actions: list[m.Action] = []
        self.running: dict[str, Attempt] = {}
        self.unreachable: set[Host] = set()
        self.answers: dict[Node, Callable[[], m.Event]] = {}
        """For a task's next check, in place of Stale."""
        self.near: dict[Node, dict[int, int]] = {}
        """The bytes of a task's inputs on each host."""
        self._retries = retries
        self._pending: list[m.Event] = []
        self._ends: list[tuple[float, int, Attempt]] = []

    def task(self, name: str, *deps: Node, request: Request | None = None, **traits: object) -> Node:
        node = Node(len(self.nodes), name, list(deps), request or asks())
        node.retries = self._retries
        for trait, value in traits.items():
            assert hasattr(node, trait)
            setattr(node, trait, value)
        node.stands_for_inputs = node.group
        self.nodes.append(node)
        return node

    def tasks(self, prefix: str, number: int, *deps: Node, **traits: object) -> list[Node]:
        return [self.task(f"{prefix}{index}", *deps, **traits) for index in range(number)]

    def start(self) -> list[m.Action]:
        """The targets are the tasks that nothing reads."""
        read = {dep for node in self.nodes for dep in node.deps}
        return self.feed(m.Planned(list(self.nodes), [node for node in self.nodes if node not in read]))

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
        for action in self.core.handle(event):
            self.actions.append(action)
            if isinstance(action, m.Check):
                self._pending.append(self._check(action.node))
            elif isinstance(action, m.Connect):
                self._pending.append(self._log_in(action.host))
            elif isinstance(action, m.Began):
                attempt = self.running[action.attempt.node.name] = action.attempt
                heappush(self._ends, (self.now + attempt.node.seconds, attempt.id, attempt))
            elif isinstance(action, m.Accept | m.Reject | m.Withdraw):
                self.running.pop(action.attempt.node.name, None)
        if len(self.nodes) <= _MOST_VALIDATED:
            validate(self.core)

    def _check(self, node: Node) -> m.Event:
        if node in self.answers:
            return self.answers.pop(node)()
        near = tuple(self.near.get(node, {}).items())
        return m.Fresh(node) if node.group else m.Stale(node, node.task, near=near, fresh=bool(node.deps))

    def _log_in(self, host: Host) -> m.Event:
        if host in self.unreachable:
            return m.HostLost(host, self.now, self.now)
        cores, mem, gpus = self._sizes[host.id]
        return m.HostUp(host, cores, mem, [str(number) for number in range(gpus)])

    def end(self, name: str, outcome: str = "ok") -> list[m.Action]:
        attempt = self.running[name]
        return self.feed(m.Ended(attempt.id, outcome, attempt.node.seconds))

    def allocate(self, pool: Prospect, cores: int = 1, lasts: float = inf) -> Host:
        host = Host(len(self.core.hosts), f"h{len(self.core.hosts)}", labels=pool.labels)
        host.origin = pool
        self.feed(m.HostAdded(host), m.HostUp(host, cores, 64 * GB, [], self.now + lasts))
        return host

    def end_gang(self, name: str, *outcomes: str) -> list[m.Action]:
        """Its members end in the order of their ranks, as ok unless said otherwise."""
        members = self.running[name].gang.members
        outcomes += ("ok",) * (len(members) - len(outcomes))
        return self.feed(*(m.Ended(member.id, how, 1.0) for member, how in zip(members, outcomes, strict=True)))

    def lose(self, host: Host, lease: float = 0.0) -> list[m.Action]:
        return self.feed(m.HostLost(host, self.now, self.now + lease))

    def wait(self) -> list[m.Action]:
        """Until the core's next deadline."""
        self.now = self.core.deadline()
        return self.feed()

    def run(self, outcome: Callable[[Attempt], str] = lambda _: "ok") -> None:
        """To the end. An attempt takes its task's `seconds`, but one that fails does so at once."""
        if not self.actions:
            self.start()
        while self.core.state != OVER:
            doomed = next((attempt for attempt in self.running.values() if outcome(attempt) != "ok"), None)
            if doomed:
                self.end(doomed.node.name, outcome(doomed))
            else:
                when, _, attempt = heappop(self._ends)
                if self.running.get(attempt.node.name) is attempt:
                    self.now = max(self.now, when)
                    (self.end_gang if attempt.gang else self.end)(attempt.node.name)

    def of(self, kind: type) -> list:
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def order(self) -> list[str]:
        return begun(self.actions)

    @property
    def failed(self) -> list[str]:
        return [action.node.name for action in self.of(m.Fail)]

    @property
    def retired(self) -> list[str]:
        return sorted(action.host.name for action in self.of(m.Retire))

    def attempts_of(self, name: str) -> list[Attempt]:
        return [action.attempt for action in self.of(m.Began) if action.attempt.node.name == name]

    def hosts_of(self, name: str) -> list[str]:
        return [attempt.host.name for attempt in self.attempts_of(name)]


def begun(actions: list[m.Action]) -> list[str]:
    return [action.attempt.node.name for action in actions if isinstance(action, m.Began)]
