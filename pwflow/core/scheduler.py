"""The core's one entry point, `handle(event) -> actions`: retries, lost hosts, retirement and stopping.

Failures and lost hosts have separate budgets. A task whose host was lost is fenced until that host is swept or its
lease has surely run out, so that two attempts never write one output at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pwflow.core import messages as m
from pwflow.core.blame import Blame
from pwflow.core.graph import Graph
from pwflow.core.host import LOST, RETIRED, STARTING, UNUSED, UP, Host
from pwflow.core.placement import Placement
from pwflow.core.ranks import assign_ranks
from pwflow.core.state import CHECKING, FAILED, FENCED, READY, RUNNING, WAITING, Attempt, Node, States
from pwflow.core.unfit import why_unfit

WORKING, DRAINING, KILLING, OVER = "working", "draining", "killing", "over"

_MOST_LOSSES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 300.0


class Policy(NamedTuple):
    queue: str = "critical"
    on_failure: str = "wait"
    host_failures: int = 2
    limits: tuple[tuple[str, int], ...] = ()


class Scheduler:
    def __init__(self, hosts: list[Host], policy: Policy, stories: bool = False) -> None:
        """A host's id is its place in `hosts`."""
        self.hosts = hosts
        self.state = WORKING
        self.states = States(stories)
        self._policy = policy
        self._actions: list[m.Action] = []
        self.graph = Graph(self.states, self._actions)
        self.placement = Placement(hosts, self.states, self._actions, policy.queue, dict(policy.limits))
        self._blame = Blame(hosts, policy.host_failures)
        self._unused = list(hosts)
        self.fenced: dict[Node, tuple[Host | None, float]] = {}
        self._reconnect_at: dict[Host, float] = {}
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Planned: self._on_planned,
            m.Fresh: self._on_fresh,
            m.Stale: self._on_stale,
            m.Grew: self._on_grew,
            m.Unfit: self._on_unfit,
            m.Ended: self._on_ended,
            m.Returned: self._on_returned,
            m.HostUp: self._on_host_up,
            m.HostLost: self._on_host_lost,
            m.Stop: self._on_stop,
            m.Tick: self._on_tick,
        }

    def handle(self, event: m.Event) -> list[m.Action]:
        self.states.cause = event
        self._handlers[type(event)](event)
        if self.state == WORKING and self.graph.target_lost and self._policy.on_failure != "continue":
            self._on_stop(m.Stop(self._policy.on_failure))
        actions = self._actions[:]
        self._actions.clear()
        return actions

    def deadline(self) -> float | None:
        """When the next Tick is due, if nothing happens before."""
        if self.state != WORKING or not (self.fenced or self._reconnect_at):
            return None
        return min([until for _, until in self.fenced.values()] + list(self._reconnect_at.values()))

    def story(self, node: Node) -> list[str]:
        return (self.states.stories or {}).get(node.id, [])

    def _on_planned(self, event: m.Planned) -> None:
        assign_ranks(event.nodes)
        self.graph.add(event.nodes, event.targets)

    def _on_grew(self, event: m.Grew) -> None:
        assign_ranks(event.nodes, event.node)
        self.graph.grow(*event)

    def _on_fresh(self, event: m.Fresh) -> None:
        self.graph.finish(*event)

    def _on_unfit(self, event: m.Unfit) -> None:
        self._fail(*event)

    def _on_stale(self, event: m.Stale) -> None:
        node, request, seconds, fence = event
        if self._unused and self.state == WORKING:
            self._connect_first(request.local)
        if fence:
            self.states.move(node, FENCED)
            self.fenced[node] = fence
            return
        absent = self.graph.absent_inputs(node) if node.deps else None
        if absent:
            self.graph.fetch(node, absent)
            return
        if seconds is not None and not node.temp:
            node.rank += seconds - node.seconds
            node.seconds = seconds
        if node.mem_floor > request.mem:
            most = max(
                (host.mem or 0 for host in self.hosts if host.is_expected and not host.lacks(request)), default=0
            )
            request = request._replace(mem=max(request.mem, min(node.mem_floor, most)))
        node.request = request
        self._make_ready(node)

    def _connect_first(self, local: bool) -> None:
        """No host is reached before there is work, so a run with nothing to do costs no login."""
        for host in self._unused:
            if host.is_local if local else not host.only_local_tasks:
                host.state = STARTING
                self._actions.append(m.Connect(host))
        self._unused = [host for host in self._unused if host.state == UNUSED]

    def _make_ready(self, node: Node) -> None:
        self.states.move(node, READY)
        self._offer(node)

    def _offer(self, node: Node) -> None:
        line = self.placement.ready.find(node)
        if self.state == WORKING and (line is None or node.request.mem > line.largest.mem):
            cause = why_unfit(node.request, self.hosts, self.placement.chooser.limits)
            if cause:
                self._fail(node, cause)
                return
        self.placement.offer(node)

    def _check_again(self, node: Node) -> None:
        self.states.move(node, CHECKING)
        self._actions.append(m.Check(node))

    def _fail(self, node: Node, cause: str | None) -> None:
        self.states.move(node, FAILED)
        if node.avoid:
            self._blame.given_up(node)
            self.placement.wake_all()
        self._actions.append(m.Fail(node, cause, excused=not self.graph.spread_failure(node)))

    def _on_ended(self, event: m.Ended) -> None:
        attempt = self.placement.attempts.get(event.attempt)
        if attempt is None or attempt.node.state != RUNNING:
            return
        if event.outcome != "ok":
            self._actions += map(m.Withdraw, self.placement.cut_followers(attempt))
        self.placement.remove(attempt)
        node, host = attempt.node, attempt.host
        if event.outcome == "ok":
            self._actions.append(m.Accept(attempt))
            self.placement.observe(node, event.seconds)
            host.losses = 0
            for blamed, failures in self._blame.succeeded(node, host):
                self._retire(blamed, failures)
            if node.avoid:
                self.placement.wake_all()
            self.graph.finish(node)
        elif event.outcome == "cancelled" and self.state == KILLING:
            self._actions.append(m.Reject(attempt, event.outcome, again=False))
            self._make_ready(node)
        else:
            again = event.outcome == "advanced" or self._charge(attempt, event.outcome)
            self._actions.append(m.Reject(attempt, event.outcome, again))
            if again:
                self._check_again(node)
            else:
                self._fail(node, None)

    def _charge(self, attempt: Attempt, outcome: str) -> bool:
        """Book a failure. True if the task may try again."""
        node, host = attempt.node, attempt.host
        avoid = node.avoid | {host.id}
        can_move = self.placement.chooser.has_alternative(node.request, avoid)
        free = host.state == RETIRED
        if outcome == "memory":
            node.mem_floor = 2 * attempt.request.mem
        elif not free and (can_move or node.avoid - {host.id}):
            if can_move and not node.had_free_try and self._blame.is_suspect(host, node):
                free = node.had_free_try = True
            self._blame.failed(node, host)
            self.placement.wake_all()
        node.avoid = avoid
        node.failures += not free
        return node.failures <= node.retries

    def _retire(self, host: Host, failures: int) -> None:
        if not any(other.state == UP and other is not host and not other.only_local_tasks for other in self.hosts):
            return
        host.state = RETIRED
        for node in self._blame.forget(host):
            node.failures = max(0, node.failures - 1)
        self._actions.append(m.Retire(host, failures))
        self.placement.recall_all(host)
        self._hosts_changed()

    def _on_returned(self, event: m.Returned) -> None:
        attempt = self.placement.attempts.get(event.attempt)
        if attempt and attempt.follows:
            self._actions += map(m.Withdraw, self.placement.cut_followers(attempt.follows))
        elif attempt:
            self._actions += map(m.Withdraw, self.placement.cut_followers(attempt))
            self.placement.remove(attempt)
            attempt.node.tries -= 1
            self._actions.append(m.Withdraw(attempt))
            self._make_ready(attempt.node)

    def _on_host_up(self, event: m.HostUp) -> None:
        event.host.come_up(event.cores, event.mem, event.gpus)
        self._unfence([node for node, (host, _) in self.fenced.items() if host is event.host])
        self._hosts_changed()

    def _on_host_lost(self, event: m.HostLost) -> None:
        host = event.host
        host.failed_logins += host.state == STARTING
        if host.state != RETIRED:
            host.state = LOST
            if not event.for_good:
                self._reconnect_at[host] = event.now + min(_FIRST_PAUSE * 2 ** min(host.losses, 20), _LONGEST_PAUSE)
            elif host.was_up:
                host.failed_logins = 1 << 30
        host.losses += 1
        others = sum(other.state == UP for other in self.hosts)
        for attempt in list(host.attempts.values()):
            # They may have started, but need no fence of their own: they wait for a task that has one.
            self._actions += (m.Reject(follower, "lost", True) for follower in self.placement.cut_followers(attempt))
        for attempt in self.placement.clear(host):
            node = attempt.node
            if node.state == RUNNING:
                node.losses += 1
                node.avoid |= {host.id}
            # It may be the task that brings hosts down, so it does not get the last one.
            again = node.state != RUNNING or node.losses < (_MOST_LOSSES if others > 1 else _MOST_LOSSES - 1)
            self._actions.append(m.Reject(attempt, "lost", again))
            self.states.move(node, FENCED)
            if again:
                self.fenced[node] = host, event.safe_at
            else:
                self._fail(node, f"its host was lost {node.losses} times while it ran; it may be what brings them down")
        self._hosts_changed()

    def _hosts_changed(self) -> None:
        self.placement.hosts_changed()
        if self.state != WORKING:
            return
        if not any(host.is_expected and not host.only_local_tasks for host in self.hosts):
            self._actions.append(m.GiveUp())
            self._on_stop(m.Stop("wait"))
            return
        ready = self.placement.ready
        for line in list(ready.lines.values()):
            if why_unfit(line.largest, self.hosts, {}):
                for node in [ready.pop(line) for _ in range(line.size)]:
                    self._offer(node)

    def _unfence(self, nodes: list[Node]) -> None:
        for node in nodes:
            del self.fenced[node]
            self._check_again(node)

    def _on_stop(self, event: m.Stop) -> None:
        if event.how == "wait":
            if self.state == WORKING:
                self.state = DRAINING
                for host in self.hosts:
                    self.placement.recall_all(host)
        elif self.state != OVER and (self.state != KILLING or event.how == "now"):
            self.state = KILLING
            # Backlogs first, or the end of a running attempt would start one of them.
            for attempt in reversed(self.placement.attempts.values()):
                self._actions.append(m.Cancel(attempt, at_once=event.how == "now"))

    def _on_tick(self, event: m.Tick) -> None:
        if self.state == WORKING:
            if self.fenced:
                self._unfence([node for node, (_, until) in self.fenced.items() if until <= event.now])
            for host in [host for host, when in self._reconnect_at.items() if when <= event.now]:
                del self._reconnect_at[host]
                host.state = STARTING
                self._actions.append(m.Connect(host))
            self.placement.dispatch()
        if self.placement.attempts:
            return
        count = self.states.count
        if self.state == WORKING and (count[CHECKING] or count[READY] or count[FENCED]):
            return
        if self.state == WORKING and count[WAITING]:
            ring = self.graph.find_cycle()
            self._fail(ring[0], "it depends on itself: " + " <- ".join(node.name for node in [*ring, ring[0]]))
            self._on_tick(event)
        else:
            self.state = OVER
