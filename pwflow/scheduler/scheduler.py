"""The core's one entry point, `handle(event) -> actions`, and the questions that it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from pwflow.model.paths import show_circle
from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import assign_ranks, revise_rank
from pwflow.scheduler.membership import Membership, demand, idle_hosts
from pwflow.scheduler.run import DRAINING, KILLING, OVER, WORKING, Run
from pwflow.scheduler.state import CHECKING, DONE, FENCED, READY, RUNNING, WAITING, Host, Node, Policy, Prospect

__all__ = ["DRAINING", "KILLING", "OVER", "WORKING", "Policy", "Scheduler"]

_MOST_REMAKES = 3


class Scheduler(Run):
    def __init__(self, hosts: list[Host], policy: Policy, stories: bool = False) -> None:
        """A host's id is its place in `hosts`."""
        super().__init__(hosts, policy, stories)
        self._ran_to_its_end = False
        self._members = members = Membership(self)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Planned: self._on_planned,
            m.Fresh: lambda event: self.graph.finish(*event),
            m.Stale: self._on_stale,
            m.Unwanted: self._on_unwanted,
            m.Moved: self._on_moved,
            m.Grew: self._on_grew,
            m.Unfit: lambda event: self.fail(*event),
            m.FilesLost: self._on_files_lost,
            m.Ended: members.endings.ended,
            m.Finished: self._on_finished,
            m.Returned: members.endings.returned,
            m.Visible: self._on_visible,
            m.SoftwarePending: self._on_software_pending,
            m.Expect: members.expect,
            m.Unexpect: members.unexpect,
            m.HostAdded: members.added,
            m.HostUp: members.up,
            m.Rescheduled: members.rescheduled,
            m.Drain: members.drain,
            m.HostLost: members.lost,
            m.Stop: self._on_stop,
            m.Tick: self._on_tick,
        }

    def handle(self, event: m.Event) -> list[m.Action]:
        self.states.cause = event
        self._handlers[type(event)](event)
        if self.graph.target_lost:
            self._stop_if_doomed()
        actions = self.actions[:]
        self.actions.clear()
        return actions

    def _stop_if_doomed(self) -> None:
        if self.graph.target_lost and self.state == WORKING and self.policy.on_failure != "continue":
            self.stop(self.policy.on_failure)

    def deadline(self) -> float | None:
        """When the next Tick is due, if nothing happens before."""
        earliest = self._members.earliest
        if self.state == WORKING:
            hesitant = self.placement.affinity.hesitant
            earliest = min(earliest, self.fences.earliest, hesitant.earliest)
            if self.speculation:
                earliest = min(earliest, self.speculation.earliest)
        return earliest if earliest < inf and self.state != OVER else None

    def demand(self, prospect: Prospect, unless: Sequence[Prospect] = ()) -> int:
        """Tasks that fit one of `unless` are left to that."""
        return demand(self, prospect, unless)

    def idle_hosts(self) -> list[Host]:
        return idle_hosts(self)

    def story(self, node: Node) -> list[str]:
        return (self.states.stories or {}).get(node.id, [])

    def _on_planned(self, event: m.Planned) -> None:
        assign_ranks(event.nodes)
        if self.speculation:
            self.speculation.added(event.nodes)
        self.graph.add(event.nodes, event.targets)
        self.more_to_come = event.more

    def _on_unwanted(self, event: m.Unwanted) -> None:
        node = event.node
        node.is_unwanted, node.sure_request = True, None
        if node.state == READY:
            self.placement.take_out(node)
        elif node.state == FENCED:
            self.fences.discard(node)
            self.late = {number: attempt for number, attempt in self.late.items() if attempt.node is not node}
        if node.state in (WAITING, READY, FENCED):
            self.fail(node, None)
        elif node.tries:
            for attempt in [attempt for attempt in self.accounting.attempts.values() if attempt.node is node]:
                if event.kill:
                    self.actions.append(m.Cancel(attempt, at_once=False))
                elif attempt.follows:
                    self.actions.append(m.Recall(attempt.host, [attempt.id]))
                elif node.state != RUNNING:
                    self.accounting.recall_these(attempt.slot_group, [attempt])

    def _on_moved(self, event: m.Moved) -> None:
        node, holders = event.node, _holders(event.near)
        if node.state == READY and self.policy.affinity and node.home is None and holders != node.holders_of_inputs:
            self.placement.take_out(node)
            node.holders_of_inputs = holders
            self.offer(node)

    def _on_grew(self, event: m.Grew) -> None:
        assign_ranks(event.nodes, event.node)
        if self.speculation:
            self.speculation.added(event.nodes)
        self.graph.grow(*event)

    def _on_stale(self, event: m.Stale) -> None:
        node, request, seconds, fence, near, fresh = event
        if self.state == WORKING:
            self._members.logins.needed(request.local)
        if node.lost_input:
            node.lost_input = False
        if node.is_unwanted:
            self.fail(node, None)
        elif node.times_lost > _MOST_REMAKES:
            self.fail(node, f"its files were lost {node.times_lost} times, each time with the only host that had them")
        elif fence:
            self.states.move(node, FENCED)
            self.fences.put_up(node, *fence)
        elif node.deps and (absent := self.graph.absent_inputs(node)):
            self.graph.fetch(node, absent)
            if node.avoid:  # a host that waits for this retry may be the only one that can remake its inputs
                self.blame.given_up(node)
                self.placement.reconsider()
        else:
            if seconds is not None:
                revise_rank(node, seconds)
                if node.may_copy and seconds:
                    node.seconds, node.is_timed = seconds, True
            if request.time or node.time:
                node.time = request.time
            if (near or node.home is not None or node.holders_of_inputs) and self.policy.affinity:
                node.holders_of_inputs = _holders(near) if node.home is None else (node.home,)
                node.fresh = fresh
            node.request = self.budgets.with_enough_memory(node, request) if node.mem_floor else request
            self.make_ready(node)

    def _on_stop(self, event: m.Stop) -> None:
        self._ran_to_its_end = False
        self.stop(event.how)

    def _on_finished(self, event: m.Finished) -> None:
        for loser in self.races.finished(event):
            if self.speculation:
                self.speculation.beaten(loser, self.accounting.attempts[event.attempt])

    def _on_visible(self, event: m.Visible) -> None:
        attempt = self.accounting.attempts.get(event.attempt)
        if attempt and attempt.gang:  # its other members are still being stopped
            attempt.gang.in_sight.add(attempt)
        self.stop_watching(event.attempt)

    def _on_software_pending(self, event: m.SoftwarePending) -> None:
        event.host.awaited_software = event.software_envs
        self.placement.wake(event.host)
        self.placement.reconsider()

    def _on_files_lost(self, event: m.FilesLost) -> None:
        lost = [node for node in dict.fromkeys(event.nodes) if node.state == DONE and node.present]
        for node in lost:
            node.times_lost += 1
        if lost and self._ran_to_its_end:  # files may still be on their way to the master then
            self.state, self._ran_to_its_end = WORKING, False
        for reader in self.graph.lose(lost) if lost else ():
            reader.sure_request, reader.lost_input = None, True
            if reader.state == READY:
                self.placement.take_out(reader)
                self.check_again(reader)

    def _on_tick(self, event: m.Tick) -> None:
        members = self._members
        self.pool.now = event.now
        if self.pool.began_at == inf:
            self.pool.began_at = event.now
        if members.newcomers or members.ends.earliest <= event.now:
            members.tick(event.now)
            self._stop_if_doomed()
        if self.state == WORKING:
            if self.fences.earliest <= event.now:
                for node in self.fences.take_due(event.now):
                    self.check_again(node)
            if members.logins.earliest <= event.now:
                members.logins.try_again(event.now)
            if self.pool.is_timed:
                self._notice_time()
        if self.state == WORKING:
            self.placement.dispatch()
            if self.speculation:
                self.speculation.act()
        if self.pool.is_timed and self.state == WORKING and not self.accounting.attempts:
            self._last_call()
        if self.accounting.attempts:
            return
        count = self.states.count
        while self.state == WORKING:
            if count[CHECKING] or count[READY] or count[FENCED]:
                return
            if not count[WAITING]:
                if self.more_to_come:
                    return
                self._ran_to_its_end = True
                break
            ring = self.graph.find_cycle()
            self.fail(ring[0], "it depends on itself: " + show_circle([node.name for node in [*ring, ring[0]]]))
        self.state = OVER

    def _notice_time(self) -> None:
        self.placement.notice_time()
        bound = [line for line in self.placement.ready.lines.values() if line.largest.only and line.largest.time]
        self.offer_again(line for line in bound if not self.pool.can_run(line.largest))

    def _last_call(self) -> None:
        """Tasks that no host has time for are kept until nothing else can be done, so the time left is still used."""
        while self.state == WORKING and not (
            self.accounting.attempts or self.states.count[CHECKING] or self.states.count[FENCED]
        ):
            late = [line for line in self.placement.ready.all_lines() if not self.pool.can_run(line.request)]
            if not late:
                return
            self.offer_again(late, is_last_call=True)
            self._stop_if_doomed()
            if self.state == WORKING:
                self.placement.dispatch()


def _holders(near: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    """The hosts with at least half as many bytes as the best."""
    most = max((size for _, size in near), default=0)
    return tuple(sorted({number for number, size in near if 2 * size >= most > 0}))
