"""What becomes of a task when an attempt ends, is handed back, or goes down with its host.

A task whose host was lost is fenced until that host is swept or its lease has surely run out, so that two attempts
never write one output at once.
"""

from __future__ import annotations

from collections.abc import Callable

from pwflow.scheduler import messages as m
from pwflow.scheduler.run import KILLING, WORKING, Run
from pwflow.scheduler.state import FENCED, LEAVING, RUNNING, Attempt, Gang, Host

MOST_FALSE_STARTS = 10


class Endings:
    def __init__(self, run: Run, let_go: Callable[[Host], None]) -> None:
        """`let_go` is called for a host that is leaving, once it is empty."""
        self._run = run
        self._accounting = run.accounting
        self._actions = run.actions
        self._let_go = let_go

    def ended(self, event: m.Ended) -> None:
        attempt = self._accounting.attempts.get(event.attempt)
        if attempt is None or attempt.node.state != RUNNING:
            return
        outcome = "evicted" if attempt.host.is_evicted and event.outcome != "ok" else event.outcome
        attempt.host.written += event.written
        if gang := attempt.gang:
            if attempt in gang.unended:
                gang.seconds = max(gang.seconds, event.seconds)
                gang.advanced = gang.advanced or event.advanced
                self._member_ended(gang, attempt, outcome)
            return
        if attempt.race and self._run.races.dismiss(attempt, outcome):
            pass
        elif outcome == "ok":
            self._actions.append(m.Accept(attempt))
            self._accounting.remove(attempt)
            self._succeeded(attempt, event.seconds)
        else:
            self._actions += map(m.Withdraw, self._accounting.cut_followers(attempt))
            self._unsuccessful(attempt, attempt, outcome, event.advanced)
        self._vacated(attempt.host)

    def _vacated(self, host: Host) -> None:
        self._run.placement.wake(host)
        if host.state == LEAVING and not host.attempts:
            self._let_go(host)

    def _succeeded(self, attempt: Attempt, seconds: float) -> None:
        run, node, host = self._run, attempt.node, attempt.host
        run.placement.observe(node, seconds)
        if run.speculation and node.may_copy:
            run.speculation.succeeded(attempt, seconds)
        run.graph.finish(node)
        host.losses = 0
        if node.avoid or host.is_suspect:
            for blamed, failures in run.blame.succeeded(node, host):
                if run.budgets.retire(blamed):
                    self._actions.append(m.Retire(blamed, failures))
                    self._accounting.recall_all(blamed)
                    run.host_changed(blamed)
            run.placement.reconsider()

    def _unsuccessful(self, attempt: Attempt, cause: Attempt, outcome: str, advanced: bool | None) -> None:
        """`cause` is the attempt itself, or the member of its gang that ended so."""
        run, node = self._run, attempt.node
        if outcome in ("late", "unfed"):
            node.false_starts += 1
            outcome = "failed" if node.false_starts > MOST_FALSE_STARTS else outcome
        if outcome == "late" and not node.is_unwanted:
            is_watched = cause.id in self._accounting.attempts and not (cause.gang and cause in cause.gang.in_sight)
            self._withdraw(attempt)
            run.states.move(node, FENCED)
            run.late[cause.id] = cause
            if not is_watched:
                run.stop_watching(cause.id)
            return
        was_stopped = outcome in ("cancelled", "evicted") and run.state == KILLING
        why = run.budgets.charge_eviction(cause, advanced) if outcome == "evicted" and not was_stopped else None
        is_free = outcome in ("advanced", "unfed", "evicted")
        again = not (was_stopped or why or node.is_unwanted) and (is_free or run.budgets.charge_failure(cause, outcome))
        self._actions.append(m.Reject(attempt, outcome, again))
        self._remove(attempt)
        if was_stopped:
            run.make_ready(node)
        elif again:
            run.check_again(node)
            run.placement.reconsider()
        else:
            run.fail(node, why)

    def _remove(self, attempt: Attempt) -> None:
        for member in attempt.gang.members if attempt.gang else [attempt]:
            if member.id in self._accounting.attempts:
                self._accounting.remove(member)

    def _withdraw(self, attempt: Attempt) -> None:
        self._actions.append(m.Withdraw(attempt))
        self._remove(attempt)
        attempt.node.tries -= 1

    def returned(self, event: m.Returned) -> None:
        attempt = self._accounting.attempts.get(event.attempt)
        if attempt is None:
            return
        if attempt.gang:
            if attempt in attempt.gang.unended:
                self._member_ended(attempt.gang, attempt, "returned")
        elif attempt.race and self._run.races.dismiss(attempt, "returned"):
            self._vacated(attempt.host)
        elif attempt.follows:
            self._actions += map(m.Withdraw, self._accounting.cut_followers(attempt.follows))
        else:
            self._actions += map(m.Withdraw, self._accounting.cut_followers(attempt))
            self._withdraw(attempt)
            self._vacated(attempt.host)
            self._run.make_ready(attempt.node)

    def _member_ended(self, gang: Gang, member: Attempt, outcome: str) -> None:
        """All keep their places until the last has ended."""
        was_well = gang.outcome == "ok"
        gang.note(member, outcome)
        if not gang.unended:
            self._gang_ended(gang)
        elif was_well and outcome != "ok":
            self._actions += (m.Cancel(other, at_once=False) for other in gang.unended)

    def _gang_ended(self, gang: Gang) -> None:
        run, first = self._run, gang.members[0]
        cause = gang.cause or first
        if gang.lost:
            self._remove(first)
            unswept = [host for host in gang.lost if not host.is_connected]
            fence = unswept[0] if len(unswept) == 1 else None, max((gang.lost[host] for host in unswept), default=0)
            self._lost(first, cause, gang.outcome == "evicted", *fence)
        elif gang.outcome == "ok":
            self._actions.append(m.Accept(first))
            self._remove(first)
            self._succeeded(first, gang.seconds)
        elif gang.outcome == "returned" or (gang.outcome == "cancelled" and run.state not in (WORKING, KILLING)):
            if gang.has_begun:
                self._actions.append(m.Reject(first, "cancelled", False))
                self._remove(first)
            else:
                self._withdraw(first)
            run.make_ready(first.node)
        else:
            self._unsuccessful(first, cause, gang.outcome, gang.advanced)
        for member in gang.members:
            self._vacated(member.host)

    def host_lost(self, event: m.HostLost) -> None:
        host, evicted = event.host, event.evicted or event.host.is_evicted
        for attempt in list(host.attempts.values()):
            # They may have started, but need no fence of their own: they wait for a task that has one.
            for follower in self._accounting.cut_followers(attempt):
                follower.node.was_stranded = True
                self._actions.append(m.Reject(follower, "lost", True))
        for attempt in self._accounting.clear(host):
            gang = attempt.gang
            if attempt.race and self._run.races.dismiss(attempt, "lost"):
                continue
            if gang is None:
                self._lost(attempt, attempt, evicted, host, event.safe_at)
            elif attempt in gang.unended:
                gang.lost[host] = event.safe_at
                self._member_ended(gang, attempt, "evicted" if evicted else "lost")

    def _lost(self, attempt: Attempt, cause: Attempt, evicted: bool, host: Host | None, safe_at: float) -> None:
        run, node = self._run, attempt.node
        why = None
        if evicted:
            why = run.budgets.charge_eviction(cause, None) if node.state == RUNNING else None
        elif not run.budgets.charge_loss(cause):
            why = f"its host was lost {len(node.lost_on)} times while it ran; it may be what brings them down"
        self._actions.append(m.Reject(attempt, "lost", not (why or node.is_unwanted)))
        run.states.move(node, FENCED)
        if why or node.is_unwanted:
            run.fail(node, why)
        else:
            run.fences.put_up(node, host, safe_at)
