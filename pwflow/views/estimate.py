"""The time that a run has left: the longer of its remaining work spread over the cores, and its longest chain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import monotonic, thread_time

from pwflow.store.runs import last_event, list_runs
from pwflow.views.tally import DONE, RUNNING, Rule, Tally

_EARLIER_RUNS = 5
_PRIOR_WEIGHT = 2
"""What is known from before counts as this many tasks of the present run."""
_REST = 100
_LEAST_LEFT = 0.1
"""Of its time so far, for an attempt that has outlasted what was expected."""


def earlier_means(run: str) -> dict[str, float]:
    """Each rule's mean seconds in the latest run that had it. The journal forgets them at `--clean`."""
    means: dict[str, float] = {}
    for earlier in [name for name in list_runs() if name < run][:_EARLIER_RUNS][::-1]:
        seconds = (last_event(earlier, "rule_times") or {}).get("seconds")
        if isinstance(seconds, dict):
            means |= {label: mean for label, mean in seconds.items() if isinstance(mean, int | float)}
    return means


def inputs_first(needs: Sequence[Sequence[int]]) -> Iterator[int]:
    """Tasks are numbered so already, but for those that a `later` added to the needs of an earlier one."""
    seen = bytearray(len(needs))
    for first, its_needs in enumerate(needs):
        if not its_needs and not seen[first]:
            seen[first] = 2
            yield first
            continue
        pending = [first]
        while pending:
            number = pending[-1]
            if not seen[number]:
                seen[number] = 1
                pending += [need for need in needs[number] if not seen[need]]
            elif seen[pending.pop()] == 1:
                seen[number] = 2
                yield number


class Estimate:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._earlier = earlier_means(tally.run)
        self._ends_at: float | None = None
        self._rest_until = 0.0

    def seconds_left(self, now: float) -> float | None:
        """None while there is nothing to go by. It looks at every task, so in a large run it does that seldom."""
        if self._tally.is_open_ended:
            return None
        if monotonic() >= self._rest_until:
            began = thread_time()
            left = self._work_out(now)
            self._ends_at = None if left is None else now + left
            self._rest_until = monotonic() + _REST * (thread_time() - began)
        return None if self._ends_at is None else max(0.0, self._ends_at - now)

    def _means(self) -> dict[Rule, float]:
        means = {}
        for rule in self._tally.rules.values():
            earlier = self._earlier.get(rule.label)
            weight = 0 if earlier is None else _PRIOR_WEIGHT
            if rule.counts[DONE] + weight:
                means[rule] = (rule.seconds + (earlier or 0) * weight) / (rule.counts[DONE] + weight)
        return means

    def _work_out(self, now: float) -> float | None:
        tally, means = self._tally, self._means()
        cores = sum(host.cores for host in tally.hosts.values() if host.is_working)
        known = [(mean, rule.counts[DONE] or 1) for rule, mean in means.items()]
        known = known or [(seconds, 1) for seconds in tally.expected if seconds is not None]
        if not cores or not known:
            return None
        usual = sum(mean * tasks for mean, tasks in known) / sum(tasks for _, tasks in known)
        pace = {rule: _pace(rule) for rule in tally.rules.values()}
        ages = {tally.number_of(started): now - started["time"] for started in tally.running.values()}
        work = dict.fromkeys(pace, 0.0)
        chain = [0.0] * len(tally.states)
        for number in inputs_first(tally.needs):
            if tally.states[number] > RUNNING:
                continue
            left = 0.0
            if rule := tally.rule_of[number]:
                expected = tally.expected[number]
                left = means.get(rule, usual) if expected is None else expected * pace[rule]
                if number in ages:
                    left = max(left - ages[number], ages[number] * _LEAST_LEFT)
                work[rule] += left
            chain[number] = left + max(map(chain.__getitem__, needs)) if (needs := tally.needs[number]) else left
        # Memory or a limit may hold a rule to fewer tasks at once than there are cores.
        held = [left / r.most_running for r, left in work.items() if r.counts[DONE] > 2 * r.most_running > 0]
        return max(sum(left * rule.cores for rule, left in work.items()) / cores, *chain, *held, 0.0)


def _pace(rule: Rule) -> float:
    """How its tasks' times in this run compare with what was expected of them."""
    if not rule.counts[DONE]:
        return 1.0
    ratio = rule.seconds / max(rule.expected_of_done, 0.001 * rule.counts[DONE])
    return (ratio * rule.counts[DONE] + _PRIOR_WEIGHT) / (rule.counts[DONE] + _PRIOR_WEIGHT)
