"""The summary's line on speculation: how many copies won, what that saved, and what it cost."""

from __future__ import annotations

from pwflow.config.units import count, show_duration
from pwflow.state.runlog import Event

_SAMPLING_GAP = 1.0
"""A killed attempt's CPU time is as of its last sample."""
_CPU_NOISE = 0.2
"""The same work does not cost the same CPU time twice."""


class Copies:
    def __init__(self) -> None:
        self.started: set[int] = set()
        self.estimate: Event = {}
        """The `savings` event."""
        self._won = 0
        self._wasted = self._least_saved = 0.0
        self._unpaired: dict[tuple[str, int], Event] = {}
        """A copy that won, or the first attempt that it beat. Either may end first."""

    def ended(self, event: Event) -> None:
        """For a copy that won, and for any attempt that was dismissed."""
        has_won = "saved" in event
        self._won += has_won
        self._wasted += event.get("wasted", 0)
        if has_won or (event["dismissed"] == "cancelled" and event["id"] not in self.started):
            key = event["task"], event["attempt"]
            if (other := self._unpaired.pop(key, None)) is None:
                self._unpaired[key] = event
            elif has_won != ("saved" in other):
                self._least_saved += _least_left(event, other) if has_won else _least_left(other, event)

    def summary(self) -> str:
        return (
            f"speculation: {self._won:,} of {len(self.started):,} copies won, which saved {self._saved()}; "
            f"{show_duration(self._wasted)} of core time was wasted"
        )

    def _saved(self) -> str:
        if not self._won:
            return "no time"
        seconds, margin = self.estimate.get("seconds", 0), self.estimate.get("margin")
        unjudged = self.estimate.get("unjudged", self._won)
        if self._least_saved > seconds:
            return f"their tasks at least {show_duration(self._least_saved)}, by the CPU time that the losers lacked"
        if unjudged >= self._won:
            return "an unknown time, as the losers' hosts ran too few tasks of those rules without a copy"
        text = f"their tasks an estimated {show_duration(seconds)}" if seconds else "no more time than chance could"
        if margin and margin >= 0.01:
            text += f" (+-{show_duration(margin)})"
        return text + f", not counting {count(unjudged, 'win')} with nothing to compare" * bool(unjudged)


def _least_left(winner: Event, loser: Event) -> float:
    """The time in which the winner did the computing that the loser had not done yet."""
    if "cpu_us" not in winner or "cpu_us" not in loser or not winner["seconds"]:
        return 0.0
    cpu, done = winner["cpu_us"] / 1e6, loser["cpu_us"] / 1e6
    cores: float = max(1.0, cpu / winner["seconds"])
    return float(max(0.0, (cpu * (1 - _CPU_NOISE) - done) / cores - _SAMPLING_GAP))
