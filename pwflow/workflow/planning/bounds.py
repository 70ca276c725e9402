"""What ends a search through rules that could otherwise go on for ever, as from X to X.gz to X.gz.gz."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_name
from pwflow.workflow.declaring.rules import Rule

_LONGEST_COUNT = 100_000
_LONGEST_PATH = 4096
_MOST_DEAD_ENDS = 20_000


class Bounds:
    def __init__(self) -> None:
        self._chains: dict[Rule, list[int]] = {}
        """For each rule, the lengths of the paths that it is being tried for, outermost first."""
        self._dead_ends = 0

    def enter(self, rule: Rule, key: str) -> bool:
        """Whether the rule may be tried for this path. If so, call `leave` afterwards.

        A rule appears in its own chain only for a shorter path. But where a function gives its inputs the chain may
        be a count, as from step10 to step9, so only its length is bounded.
        """
        chain = self._chains.setdefault(rule, [])
        if len(key) > _LONGEST_PATH or (chain and len(key) >= chain[-1] and not rule.computes_inputs):
            return False
        if len(chain) > _LONGEST_COUNT:
            message = f"this rule is in its own chain more than {_LONGEST_COUNT:,} times, now for {show_name(key)}"
            raise PwflowError(message, rule.declaration.site.place)
        chain.append(len(key))
        return True

    def leave(self, rule: Rule, key: str, is_dead_end: bool) -> None:
        """Rules that each fit what the others need can be chained in more orders than could ever be tried."""
        self._chains[rule].pop()
        self._dead_ends += is_dead_end
        if self._dead_ends > _MOST_DEAD_ENDS:
            message = (
                f"the search gave up after {_MOST_DEAD_ENDS:,} chains of rules that lead nowhere, the last to "
                f"{show_name(key)}; give such rules narrower patterns"
            )
            raise PwflowError(message, rule.declaration.site.place)

    @property
    def rules_in_chain(self) -> list[Rule]:
        return [rule for rule, chain in self._chains.items() if chain]

    def note_progress(self) -> None:
        self._dead_ends = 0

    def chains(self) -> dict[Rule, list[int]]:
        return {rule: chain[:] for rule, chain in self._chains.items()}

    def reset(self, chains: dict[Rule, list[int]] | None = None) -> None:
        """After an error has cut a search short, go back to the start, or to what `chains` gave."""
        self._chains = chains or {}
        self._dead_ends = 0
