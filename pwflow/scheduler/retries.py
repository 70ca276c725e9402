"""Whether and when a task gets another attempt, and whether its host is to blame for a failure."""

from __future__ import annotations

from math import inf

from pwflow.config.units import show_duration
from pwflow.model.resources import Request
from pwflow.scheduler.graph import RUNNING, TaskState
from pwflow.scheduler.hosts import RETIRED, UP, AttemptState, HostSet, HostState, Timetable
from pwflow.scheduler.messages import HostId

MOST_FALSE_STARTS = 10
MOST_REMAKES = 3
_MOST_LOSSES = 3
_MOST_EVICTIONS = 10
_WHOLE_LIFE = 0.95

OPEN, PROVED, EXCUSED, UNKNOWN = "open", "proved", "excused", "unknown"


class HostFailures:
    """Tells a bad host from bad tasks. A host is blamed only for failures of tasks that then succeed elsewhere.

    Each host has a streak: the tasks that failed on it since its last success. An entry is *open* until its task is
    tried elsewhere; then it is *proved*, or *excused* if the task fails there too. It is *unknown* if the task gets no
    other try.
    """

    def __init__(self, hosts: list[HostState], allowed: int) -> None:
        self._hosts = hosts
        self._allowed = allowed
        self._streaks: dict[HostState, dict[TaskState, str]] = {}

    def has_others(self, host: HostState, task: TaskState) -> bool:
        """Whether some other task has failed on the host that is not known to fail everywhere."""
        return any(other is not task for other in self._streaks.get(host, ()))

    def failed(self, task: TaskState, host: HostState) -> None:
        """Call before the host is added to `task.avoid`."""
        elsewhere = task.avoid - {host.id}
        self._streaks.setdefault(host, {})[task] = EXCUSED if elsewhere else OPEN
        self._review(host)
        self._judge(task, elsewhere, EXCUSED)

    def given_up(self, task: TaskState) -> None:
        """Call when a task that has failed gets no further try for now."""
        for host in self._judge(task, task.avoid, UNKNOWN):
            streak = self._streaks[host]
            # Only open and proved entries can count, and one unknown entry makes a host as suspect as many.
            if streak[task] == EXCUSED or len(self._entries(host, UNKNOWN)) > 1:
                del streak[task]
                self._review(host)

    def succeeded(self, task: TaskState, host: HostState) -> list[tuple[HostState, int]]:
        """Returns the hosts to retire, each with its number of proved failures."""
        self.end_streak(host)
        blamed = self._judge(task, task.avoid, PROVED) if task.avoid else []
        proved = [(other, len(self._entries(other, PROVED))) for other in blamed if other.state == UP]
        return [(other, failures) for other, failures in proved if failures > self._allowed]

    def end_streak(self, host: HostState) -> list[TaskState]:
        """Returns the tasks that were in the streak."""
        host.is_suspect = host.on_probation = False
        return list(self._streaks.pop(host, ()))

    def _judge(self, task: TaskState, host_ids: frozenset[HostId], verdict: str) -> list[HostState]:
        hosts = [self._hosts[number] for number in sorted(host_ids)]
        hosts = [host for host in hosts if task in self._streaks.get(host, ())]
        for host in hosts:
            if verdict == PROVED or self._streaks[host][task] == OPEN:
                self._streaks[host][task] = verdict
            self._review(host)
        return hosts

    def _review(self, host: HostState) -> None:
        host.is_suspect = bool(self._streaks[host])
        # A host that fails at once would otherwise run through the whole queue before anything is proved.
        host.on_probation = bool(self._entries(host, OPEN)) and len(self._entries(host, OPEN, PROVED)) > self._allowed

    def _entries(self, host: HostState, *verdicts: str) -> list[TaskState]:
        return [task for task, verdict in self._streaks.get(host, {}).items() if verdict in verdicts]


class RetryBudgets:
    """Failures, lost hosts and evictions each have a budget of their own."""

    def __init__(self, hosts: HostSet, failures: HostFailures, default_retries: int) -> None:
        self._hosts = hosts
        self._failures = failures
        self._default_retries = default_retries

    def charge_failure(self, attempt: AttemptState, outcome: str) -> bool:
        """True if the task may try again. A task with no retries is never repeated, even if its host is to blame."""
        task, host = attempt.task, attempt.host
        avoid = task.avoid | {host.id}
        can_move = self._hosts.has_alternative(task.request._replace(only=()), avoid)
        free = host.state == RETIRED
        if outcome == "memory":
            task.mem_floor = 2 * attempt.request.mem
        elif not free and not attempt.gang and (can_move or task.avoid - {host.id}):  # in a gang, any may be the cause
            if can_move and not task.had_free_try and self._failures.has_others(host, task):
                free = task.had_free_try = True
            self._failures.failed(task, host)
        task.avoid = avoid
        task.failures += not free
        retries = self._default_retries if task.spec.rule.retries is None else task.spec.rule.retries
        return retries > 0 and task.failures <= retries

    def charge_loss(self, attempt: AttemptState) -> bool:
        """True if the task may try again."""
        task = attempt.task
        if task.state != RUNNING:
            task.was_stranded = True
            return True
        task.lost_on += (attempt.host.id,)
        task.avoid |= {attempt.host.id}
        # It may be the task that brings hosts down, so if it has lost two it does not get the last one.
        is_last = len(self.hosts_up()) <= 1 and not self._hosts.prospects
        return len(task.lost_on) < _MOST_LOSSES and not (is_last and len(set(task.lost_on)) > 1)

    def charge_eviction(self, attempt: AttemptState, advanced: bool | None) -> str | None:
        """Why the task gets no other attempt, if so. `advanced` is None if no result came."""
        task, host = attempt.task, attempt.host
        if advanced:
            task.evictions, task.time_floor = 0, 0
            return None
        task.evictions += 1
        stuck = "moving its checkpoint on" if task.request.resumes else "finishing"
        if task.evictions >= _MOST_EVICTIONS:
            return f"it was cut short {task.evictions} times without {stuck}, each time by the end of an allocation"
        if host.ends_at > self._hosts.now or (advanced is None and task.request.resumes):
            return None
        # The next host must have twice the time that this one gave, or about as much as any host can give.
        had, request = host.ends_at - attempt.began_at, attempt.request._replace(time=0, only=())
        prospects = self._hosts.prospects_for(request)
        lives = [prospect.longest_life for prospect in prospects]
        lives += [other.lifetime for other in self._hosts.able(request)]
        enough = _WHOLE_LIFE * max(lives, default=inf)
        if prospects and had >= enough:
            advice = "" if task.request.resumes else ", or give it a checkpoint"
            evidence = f"it had a whole allocation, {show_duration(had)}, without {stuck}"
            return f"it can never finish: {evidence}; ask for longer allocations{advice}"
        # The hosts of a gang may come one by one, and then are never all new.
        task.time_floor = max(task.time_floor, min(2 * had, enough / 2 if attempt.gang else enough))
        return None

    def hosts_up(self) -> list[HostState]:
        return [host for host in self._hosts.present if host.state == UP and not host.only_local_tasks]

    def retire(self, host: HostState) -> bool:
        """Take a host out of the run and refund its failures, unless it is the last host. True if it was retired."""
        if all(other is host for other in self.hosts_up()):
            return False
        host.state = RETIRED
        for task in self._failures.end_streak(host):
            task.failures = max(0, task.failures - 1)
        return True

    def with_enough_memory(self, task: TaskState, request: Request) -> Request:
        """After a kill for memory, a task gets twice what it had, or all that a host has."""
        hosts = [*self._hosts.able(request._replace(time=0)), *self._hosts.prospects_for(request._replace(time=0))]
        sizes = sorted((host.mem or 0 for host in hosts), reverse=True)[: request.nodes]
        most = sizes[-1] if sizes else 0
        return request._replace(mem=max(request.mem, min(task.mem_floor, most)))


class Fences(Timetable[TaskState]):
    """A task stays fenced until its last host is swept, or the lease there has surely run out."""

    def __init__(self) -> None:
        super().__init__()
        self._hosts: dict[TaskState, HostId | None] = {}

    def put_up(self, task: TaskState, host: HostId | None, until: float) -> None:
        self._hosts[task] = host
        self.add(task, until)

    def take_swept(self, host: HostId) -> list[TaskState]:
        return self.take([task for task in self.times if self._hosts[task] == host])
