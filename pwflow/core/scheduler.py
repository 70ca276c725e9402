"""The core's one entry point, `handle(event) -> actions`, and the state of the run as a whole.

A task whose host was lost is fenced until that host is swept or its lease has surely run out, so that two attempts
never write one output at once.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from pwflow.core import messages as m
from pwflow.core.blame import Blame
from pwflow.core.budgets import Budgets
from pwflow.core.graph import Graph
from pwflow.core.host import Host
from pwflow.core.placement import Placement
from pwflow.core.pool import Pool
from pwflow.core.ranks import assign_ranks, revise_rank
from pwflow.core.state import CHECKING, FAILED, FENCED, READY, RUNNING, WAITING, Attempt, Node, States
from pwflow.core.unfit import why_unfit
from pwflow.core.waits import Fences, Logins

WORKING, DRAINING, KILLING, OVER = "working", "draining", "killing", "over"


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
        self.pool = Pool(hosts)
        self.graph = Graph(self.states, self._actions, by_rank=policy.queue == "critical")
        self.placement = Placement(self.pool, self.states, self._actions, policy.queue, dict(policy.limits))
        self.books = self.placement.books
        self.fences = Fences()
        self._logins = Logins(hosts, self._actions)
        self._blame = Blame(hosts, policy.host_failures)
        self._budgets = Budgets(self.pool, self._blame)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Planned: self._on_planned,
            m.Fresh: lambda event: self.graph.finish(*event),
            m.Stale: self._on_stale,
            m.Grew: self._on_grew,
            m.Unfit: lambda event: self._fail(*event),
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
        if self.graph.target_lost and self.state == WORKING and self._policy.on_failure != "continue":
            self._on_stop(m.Stop(self._policy.on_failure))
        actions = self._actions[:]
        self._actions.clear()
        return actions

    def deadline(self) -> float | None:
        """When the next Tick is due, if nothing happens before."""
        earliest = min(self.fences.earliest, self._logins.earliest)
        return earliest if self.state == WORKING and earliest < inf else None

    def story(self, node: Node) -> list[str]:
        return (self.states.stories or {}).get(node.id, [])

    def _on_planned(self, event: m.Planned) -> None:
        assign_ranks(event.nodes)
        self.graph.add(event.nodes, event.targets)

    def _on_grew(self, event: m.Grew) -> None:
        assign_ranks(event.nodes, event.node)
        self.graph.grow(*event)

    def _on_stale(self, event: m.Stale) -> None:
        node, request, seconds, fence = event
        if self.state == WORKING:
            self._logins.needed(request.local)
        if fence:
            self.states.move(node, FENCED)
            self.fences.put_up(node, *fence)
        elif node.deps and (absent := self.graph.absent_inputs(node)):
            self.graph.fetch(node, absent)
        else:
            if seconds is not None:
                revise_rank(node, seconds)
            node.request = self._budgets.with_enough_memory(node, request) if node.mem_floor > request.mem else request
            self._make_ready(node)

    def _make_ready(self, node: Node) -> None:
        self.states.move(node, READY)
        self._offer(node)

    def _offer(self, node: Node) -> None:
        line = self.placement.ready.find(node)
        if self.state == WORKING and (line is None or node.request.mem > line.largest.mem):
            if self.pool.is_exhausted and not node.request.local:
                self._give_up()
            elif cause := why_unfit(node.request, self.pool, self.placement.chooser.limits):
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
            self.placement.reconsider()
        self._actions.append(m.Fail(node, cause, excused=not self.graph.fail(node)))

    def _on_ended(self, event: m.Ended) -> None:
        attempt = self.books.attempts.get(event.attempt)
        if attempt is None or attempt.node.state != RUNNING:
            return
        if event.outcome == "ok":
            self._accept(attempt, event.seconds)
        else:
            self._reject(attempt, event.outcome)
        self.placement.wake(attempt.host)

    def _accept(self, attempt: Attempt, seconds: float) -> None:
        node, host = attempt.node, attempt.host
        self._actions.append(m.Accept(attempt))
        self.books.remove(attempt)
        self.placement.observe(node, seconds)
        self.graph.finish(node)
        host.losses = 0
        if node.avoid or host.is_suspect:
            for blamed, failures in self._blame.succeeded(node, host):
                if self._budgets.retire(blamed):
                    self._actions.append(m.Retire(blamed, failures))
                    self.books.recall_all(blamed)
                    self._host_changed(blamed)
            self.placement.reconsider()

    def _reject(self, attempt: Attempt, outcome: str) -> None:
        node = attempt.node
        was_stopped = outcome == "cancelled" and self.state == KILLING
        again = not was_stopped and (outcome == "advanced" or self._budgets.charge_failure(attempt, outcome))
        self._actions += map(m.Withdraw, self.books.cut_followers(attempt))
        self._actions.append(m.Reject(attempt, outcome, again))
        self.books.remove(attempt)
        if was_stopped:
            self._make_ready(node)
        elif again:
            self._check_again(node)
            self.placement.reconsider()
        else:
            self._fail(node, None)

    def _on_returned(self, event: m.Returned) -> None:
        attempt = self.books.attempts.get(event.attempt)
        if attempt and attempt.follows:
            self._actions += map(m.Withdraw, self.books.cut_followers(attempt.follows))
        elif attempt:
            self._actions += map(m.Withdraw, [*self.books.cut_followers(attempt), attempt])
            self.books.remove(attempt)
            self.placement.wake(attempt.host)
            attempt.node.tries -= 1
            self._make_ready(attempt.node)

    def _on_host_up(self, event: m.HostUp) -> None:
        event.host.come_up(event.cores, event.mem, event.gpus)
        for node in self.fences.take_swept(event.host):
            self._check_again(node)
        self._host_changed(event.host)

    def _on_host_lost(self, event: m.HostLost) -> None:
        host = event.host
        self._logins.lost(event)
        for attempt in list(host.attempts.values()):
            # They may have started, but need no fence of their own: they wait for a task that has one.
            for follower in self.books.cut_followers(attempt):
                follower.node.was_stranded = True
                self._actions.append(m.Reject(follower, "lost", True))
        hosts_left = len(self._budgets.hosts_up())
        for attempt in self.books.clear(host):
            node = attempt.node
            again = self._budgets.charge_loss(attempt, hosts_left)
            self._actions.append(m.Reject(attempt, "lost", again))
            self.states.move(node, FENCED)
            if again:
                self.fences.put_up(node, host, event.safe_at)
            else:
                losses = len(node.lost_on)
                self._fail(node, f"its host was lost {losses} times while it ran; it may be what brings them down")
        self._host_changed(host)

    def _host_changed(self, host: Host) -> None:
        self.pool.recount()
        self.placement.wake(host)
        self.placement.reconsider()
        if self.state != WORKING:
            return
        if self.pool.is_exhausted and any(not node.request.local for node in self.fences.times):
            self._give_up()
        for line in list(self.placement.ready.lines.values()):
            if self.state == WORKING and not any(self.pool.able(line.largest)):
                for node in self.placement.withdraw(line):
                    self._offer(node)

    def _give_up(self) -> None:
        self._actions.append(m.GiveUp())
        self._on_stop(m.Stop("wait"))

    def _on_stop(self, event: m.Stop) -> None:
        if event.how == "wait":
            if self.state == WORKING:
                self.state = DRAINING
                for host in self.hosts:
                    self.books.recall_all(host)
        elif self.state != OVER and (self.state != KILLING or event.how == "now"):
            self.state = KILLING
            # Backlogs first, or the end of a running attempt would start one of them.
            for attempt in reversed(self.books.attempts.values()):
                self._actions.append(m.Cancel(attempt, at_once=event.how == "now"))

    def _on_tick(self, event: m.Tick) -> None:
        if self.state == WORKING:
            if self.fences.earliest <= event.now:
                for node in self.fences.take_due(event.now):
                    self._check_again(node)
            if self._logins.earliest <= event.now:
                self._logins.try_again(event.now)
            self.placement.dispatch()
        if self.books.attempts:
            return
        count = self.states.count
        while self.state == WORKING:
            if count[CHECKING] or count[READY] or count[FENCED]:
                return
            if not count[WAITING]:
                break
            ring = self.graph.find_cycle()
            self._fail(ring[0], "it depends on itself: " + " <- ".join(node.name for node in [*ring, ring[0]]))
        self.state = OVER
