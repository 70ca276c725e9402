"""Attempts of one task that run at once. Each writes in private, and asks before it touches the outputs' paths.

The first to succeed may publish, and the last one left may fail. Every other is put *out*: it gets a stand-in for its
node, and only keeps its place until it has ended. It can no longer publish, so the loss of its host needs no fence.
"""

from __future__ import annotations

from pwflow.scheduler import messages as m
from pwflow.scheduler.accounting import Accounting
from pwflow.scheduler.state import RUNNING, Attempt, Node, Race


class Races:
    def __init__(self, accounting: Accounting, actions: list[m.Action]) -> None:
        self._accounting = accounting
        self._actions = actions

    def finished(self, event: m.Finished) -> list[Attempt]:
        """Returns those that it has beaten."""
        attempt = self._accounting.attempts.get(event.attempt)
        if attempt is None:
            return []
        race = attempt.race = attempt.race or Race(attempt)
        if attempt not in race.runners or race.is_decided:
            return []
        others = [runner for runner in race.runners if runner is not attempt]
        race.is_decided = event.succeeded or not others
        for loser in others if race.is_decided else [attempt]:
            self._put_out(loser, race)
            self._actions.append(m.Verdict(loser, may_publish=False))
        if race.is_decided:
            self._actions.append(m.Verdict(attempt, may_publish=True))
        return others if event.succeeded else []

    def _put_out(self, attempt: Attempt, race: Race) -> None:
        race.runners.remove(attempt)
        self._actions += map(m.Withdraw, self._accounting.cut_followers(attempt))
        node = attempt.node
        attempt.node = Node(node.id, node.name, [], node.task)
        attempt.node.state = RUNNING
        if not race.is_decided:
            self._accounting.copyable.append(race.runners[-1])  # it may need another copy

    def dismiss(self, attempt: Attempt, outcome: str) -> bool:
        """For one that has ended. False if its task's fate hangs on it."""
        race = attempt.race
        if race is None or race.runners == [attempt]:
            return False
        if attempt in race.runners:
            self._put_out(attempt, race)
        self._actions.append(m.Dismiss(attempt, outcome))
        if attempt.id in self._accounting.attempts:
            self._accounting.remove(attempt)
        return True
