"""Whether a task gets another attempt. Failures, lost hosts and evictions have separate budgets."""

from __future__ import annotations

from math import inf

from pwflow.config.units import show_duration
from pwflow.model.resources import Request
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.state import RETIRED, RUNNING, UP, Attempt, Host, Node

# Tells a bad host from bad tasks. A host is blamed only for failures of tasks that then succeed elsewhere.
#
# Each host has a streak: the tasks that failed on it since its last success. An entry is *open* until its task is tried
# elsewhere; then it is *proved*, or *excused* if it fails there too. It is *unknown* if the task gets no other try.


OPEN, PROVED, EXCUSED, UNKNOWN = "open", "proved", "excused", "unknown"


class Blame:
    def __init__(self, hosts: list[Host], allowed: int) -> None:
        self._hosts = hosts
        self._allowed = allowed
        self._streaks: dict[Host, dict[Node, str]] = {}

    def has_others(self, host: Host, node: Node) -> bool:
        """Whether some other task has failed there that is not known to fail everywhere."""
        return any(other is not node for other in self._streaks.get(host, ()))

    def failed(self, node: Node, host: Host) -> None:
        """Call before the host is added to `node.avoid`."""
        elsewhere = node.avoid - {host.id}
        self._streaks.setdefault(host, {})[node] = EXCUSED if elsewhere else OPEN
        self._review(host)
        self._judge(node, elsewhere, EXCUSED)

    def given_up(self, node: Node) -> None:
        for host in self._judge(node, node.avoid, UNKNOWN):
            streak = self._streaks[host]
            # Only open and proved entries can count, and one unknown entry makes a host as suspect as many.
            if streak[node] == EXCUSED or len(self._entries(host, UNKNOWN)) > 1:
                del streak[node]
                self._review(host)

    def succeeded(self, node: Node, host: Host) -> list[tuple[Host, int]]:
        """Returns the hosts to retire, each with its number of proved failures."""
        self.forget(host)
        blamed = self._judge(node, node.avoid, PROVED) if node.avoid else []
        proved = [(other, len(self._entries(other, PROVED))) for other in blamed if other.state == UP]
        return [(other, failures) for other, failures in proved if failures > self._allowed]

    def forget(self, host: Host) -> list[Node]:
        """End a host's streak, and return the tasks that were in it."""
        host.is_suspect = host.on_probation = False
        return list(self._streaks.pop(host, ()))

    def _judge(self, node: Node, host_ids: frozenset[int], verdict: str) -> list[Host]:
        hosts = [self._hosts[number] for number in sorted(host_ids)]
        hosts = [host for host in hosts if node in self._streaks.get(host, ())]
        for host in hosts:
            if verdict == PROVED or self._streaks[host][node] == OPEN:
                self._streaks[host][node] = verdict
            self._review(host)
        return hosts

    def _review(self, host: Host) -> None:
        host.is_suspect = bool(self._streaks[host])
        # A host that fails at once would otherwise run through the whole queue before anything is proved.
        host.on_probation = bool(self._entries(host, OPEN)) and len(self._entries(host, OPEN, PROVED)) > self._allowed

    def _entries(self, host: Host, *verdicts: str) -> list[Node]:
        return [node for node, verdict in self._streaks.get(host, {}).items() if verdict in verdicts]


_MOST_LOSSES = 3
_MOST_EVICTIONS = 10
_WHOLE_LIFE = 0.95


class Budgets:
    def __init__(self, pool: Pool, blame: Blame) -> None:
        self._pool = pool
        self._blame = blame

    def charge_failure(self, attempt: Attempt, outcome: str) -> bool:
        """True if the task may try again. One with no retries is never repeated, whatever its host is to blame for."""
        node, host = attempt.node, attempt.host
        avoid = node.avoid | {host.id}
        can_move = self._pool.has_alternative(node.request._replace(only=()), avoid)
        free = host.state == RETIRED
        if outcome == "memory":
            node.mem_floor = 2 * attempt.request.mem
        elif not free and not attempt.gang and (can_move or node.avoid - {host.id}):  # any member may be the cause
            if can_move and not node.had_free_try and self._blame.has_others(host, node):
                free = node.had_free_try = True
            self._blame.failed(node, host)
        node.avoid = avoid
        node.failures += not free
        return node.retries > 0 and node.failures <= node.retries

    def charge_loss(self, attempt: Attempt) -> bool:
        """True if the task may try again."""
        node = attempt.node
        if node.state != RUNNING:
            node.was_stranded = True
            return True
        node.lost_on += (attempt.host.id,)
        node.avoid |= {attempt.host.id}
        # It may be the task that brings hosts down, so if it has lost two it does not get the last one.
        is_last = len(self.hosts_up()) <= 1 and not self._pool.prospects
        return len(node.lost_on) < _MOST_LOSSES and not (is_last and len(set(node.lost_on)) > 1)

    def charge_eviction(self, attempt: Attempt, advanced: bool | None) -> str | None:
        """Why the task gets no other attempt, if so. `advanced` is None if no result came."""
        node, host = attempt.node, attempt.host
        if advanced:
            node.evictions, node.time_floor = 0, 0
            return None
        node.evictions += 1
        stuck = "moving its checkpoint on" if node.request.resumes else "finishing"
        if node.evictions >= _MOST_EVICTIONS:
            return f"it was cut short {node.evictions} times without {stuck}, each time by the end of an allocation"
        if host.ends_at > self._pool.now or (advanced is None and node.request.resumes):
            return None
        had, request = host.ends_at - attempt.began_at, attempt.request._replace(time=0, only=())
        hopes = self._pool.hopes(request)
        lives = [prospect.longest_life for prospect in hopes] + [other.lifetime for other in self._pool.able(request)]
        enough = _WHOLE_LIFE * max(lives, default=inf)
        if hopes and had >= enough:
            advice = "" if node.request.resumes else ", or give it a checkpoint"
            return (
                f"it can never finish: it had a whole allocation, {show_duration(had)}, without {stuck};"
                f" ask for longer allocations{advice}"
            )
        # The hosts of a gang may come one by one, and then are never all new.
        node.time_floor = max(node.time_floor, min(2 * had, enough / 2 if attempt.gang else enough))
        return None

    def hosts_up(self) -> list[Host]:
        return [host for host in self._pool.hosts if host.state == UP and not host.only_local_tasks]

    def retire(self, host: Host) -> bool:
        """Take a host out of the run and refund its failures, unless it is the last."""
        if all(other is host for other in self.hosts_up()):
            return False
        host.state = RETIRED
        for node in self._blame.forget(host):
            node.failures = max(0, node.failures - 1)
        return True

    def with_enough_memory(self, node: Node, request: Request) -> Request:
        """After a kill for memory: twice what it had, or all that a host has."""
        hosts = [*self._pool.able(request._replace(time=0)), *self._pool.hopes(request._replace(time=0))]
        sizes = sorted((host.mem or 0 for host in hosts), reverse=True)[: request.nodes]
        most = sizes[-1] if sizes else 0
        return request._replace(mem=max(request.mem, min(node.mem_floor, most)))
