"""The state of the run as a whole, and the steps of a task from its check to the queue, or to failure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import Graph
from pwflow.scheduler.hosts import Pool, why_unfit
from pwflow.scheduler.placement import Placement
from pwflow.scheduler.races import Races
from pwflow.scheduler.ready_queue import Line
from pwflow.scheduler.retries import Blame, Budgets
from pwflow.scheduler.state import CHECKING, FAILED, READY, SKIPPED, Attempt, Host, Node, Policy, States
from pwflow.scheduler.timers import Fences

if TYPE_CHECKING:
    from pwflow.scheduler.speculation import Speculation

WORKING, DRAINING, KILLING, OVER = "working", "draining", "killing", "over"


class Run:
    def __init__(self, hosts: list[Host], policy: Policy, stories: bool) -> None:
        self.hosts = list(hosts)
        """All that there have been, by id."""
        self.state = WORKING
        self.more_to_come = False
        self.states = States(stories)
        self.policy = policy
        self.actions: list[m.Action] = []
        self.pool = Pool(self.hosts)
        self.graph = Graph(self.states, self.actions, by_rank=policy.queue == "critical")
        self.placement = Placement(self.pool, self.states, self.actions, policy)
        self.accounting = self.placement.accounting
        self.fences = Fences()
        self.late: dict[int, Attempt] = {}
        """Attempts that did not see their inputs. Their tasks are fenced until their hosts do, or are gone."""
        self.blame = Blame(self.hosts, policy.host_failures)
        self.budgets = Budgets(self.pool, self.blame)
        self.races = Races(self.accounting, self.actions)
        self.speculation: Speculation | None = None
        if policy.speculate:
            from pwflow.scheduler import speculation

            self.speculation = speculation.Speculation(self.pool, self.placement, policy.from_the_start)

    def make_ready(self, node: Node) -> None:
        if node.lost_input or node.is_unwanted:
            self.check_again(node)
        else:
            self.states.move(node, READY)
            self.offer(node)

    def offer(self, node: Node, is_last_call: bool = False) -> None:
        """Queue a ready task, or fail it. One that is only too long for what is left fails on the last call."""
        if node.time or node.time_floor or node.request.time or node.holders_of_inputs or node.near:
            self._shape(node)
            node.queued_at = self.pool.now
        request, line = node.request, self.placement.ready.find(node)
        is_new = line is None or request.mem > line.largest.mem or request.time > line.largest.time
        if self.state == WORKING and (is_new or is_last_call):
            if self.pool.is_exhausted and not request.local:
                self.give_up()
            elif cause := why_unfit(request, self.pool, self.placement.chooser.limits, is_last_call):
                self.fail(node, cause)
                return
        self.placement.offer(node)

    def _shape(self, node: Node) -> None:
        """Bring into a task's request what depends on the hosts of the moment."""
        request = node.request
        time = max(0 if request.resumes else node.time, node.time_floor) if self.pool.is_timed else 0
        if time != request.time or request.only:
            request = request._replace(time=time, only=())
        hosts = (
            self.hosts[number] for number in (node.holders_of_inputs if not node.avoid and request.nodes == 1 else ())
        )
        node.near = tuple(
            host.id
            for host in hosts
            if host.is_expected and not host.lacks(request) and self.pool.has_time(host, request)
        )
        node.request = (
            request._replace(only=node.near) if node.near and not (node.steal and self.policy.steal) else request
        )

    def offer_again(self, lines: Iterable[Line], is_last_call: bool = False) -> None:
        for node in [node for line in list(lines) for node in self.placement.withdraw(line)]:
            self.offer(node, is_last_call)

    def stop_watching(self, attempt_id: int) -> None:
        if attempt := self.late.pop(attempt_id, None):
            self.check_again(attempt.node)

    def check_again(self, node: Node) -> None:
        if node.is_unwanted:
            self.fail(node, None)
        else:
            self.states.move(node, CHECKING)
            self.actions.append(m.Check(node))

    def fail(self, node: Node, cause: str | None) -> None:
        self.states.move(node, SKIPPED if node.is_unwanted else FAILED)
        if node.avoid:
            self.blame.given_up(node)
            self.placement.reconsider()
        is_needed = self.graph.fail(node)
        if not node.is_unwanted:
            self.actions.append(m.Fail(node, cause, excused=not is_needed))

    def host_changed(self, host: Host | None) -> None:
        """With None, it is the prospects that have changed."""
        self.pool.recount()
        if host:
            self.placement.wake(host)
        self.placement.reconsider()
        if self.state != WORKING:
            return
        if self.pool.is_exhausted and any(not node.request.local for node in self.fences.times):
            self.give_up()
        for line in self.placement.ready.all_lines():
            if self.state == WORKING and not self.pool.can_run(line.largest, in_time=False):
                self.offer_again([line])

    def give_up(self) -> None:
        self.actions.append(m.GiveUp())
        self.stop("wait")

    def stop(self, how: str) -> None:
        if how == "wait":
            if self.state == WORKING:
                self.state = DRAINING
                for host in self.pool.hosts:
                    self.accounting.recall_all(host)
        elif self.state != OVER and (self.state != KILLING or how == "now"):
            self.state = KILLING
            # Backlogs first, or the end of a running attempt would start one of them.
            for attempt in reversed(self.accounting.attempts.values()):
                self.actions.append(m.Cancel(attempt, at_once=how == "now"))
