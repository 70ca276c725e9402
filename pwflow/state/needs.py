"""What the runs that share a folder need of its outputs, so that none changes or deletes a file under another.

They keep this in one file in the journal's format, which each writes in its turn. Only what living runs say counts.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from pwflow.errors import PwflowError
from pwflow.model.frontend import USES, WANTS, Need
from pwflow.model.paths import show_name
from pwflow.remote.wire.protocol import to_json
from pwflow.state.journal import RUN, SHARED, STARTED, Journal


class Needs:
    """One run's view. Call its methods only in that run's turn."""

    def __init__(self, path: str, run: str, rivals: Mapping[str, object]) -> None:
        """`rivals` is kept up to date by the caller, and describes each living run."""
        self.file = Journal(path)
        self.file.open()
        self._run = run
        self._rivals = rivals
        self._outputs = self.file.tables[SHARED]  # for each output and run, [a digest of the recipe, the need]
        self._waits = self.file.tables[RUN]  # for each run, those whose end it waits for
        self.lost = self.file.tables[STARTED]  # the lasting ids of lost attempts that can no longer write

    def _of(self, path: str) -> dict[str, list[str]]:
        return dict(json.loads(self._outputs.get(path, "{}")))

    def declare(self, outputs: Iterable[tuple[str, str, Need]]) -> None:
        """Takes paths, each with its recipe's digest. Raises PwflowError if a rival makes one in another way."""
        entries = []
        for path, recipe, need in outputs:
            entry = {run: said for run, said in self._of(path).items() if run in self._rivals}
            for run, (theirs, _) in entry.items():
                if theirs != recipe:
                    raise PwflowError(
                        f"another pwflow makes {show_name(path)} with another action or other parameters: "
                        f"{self._rivals[run]}; `pwflow --wait` waits for its end"
                    )
            entries.append((path, entry | {self._run: [recipe, need]}))
        for path, entry in entries:
            self.file.put(SHARED, path, to_json(entry))

    def change(self, paths: Iterable[str], need: Need) -> None:
        for path in paths:
            entry = self._of(path)
            if self._run in entry and entry[self._run][1] != need:
                entry[self._run][1] = need
                self.file.put(SHARED, path, to_json(entry))

    def note_lost(self, attempt: str) -> None:
        self.file.put(STARTED, attempt, "")

    def user_of(self, paths: Iterable[str]) -> str | None:
        """A rival that counts on one of these files as it is."""
        return self._rival_with(paths, USES)

    def are_needed(self, paths: Iterable[str]) -> bool:
        return self._rival_with(paths, USES, WANTS) is not None

    def _rival_with(self, paths: Iterable[str], *needs: Need) -> str | None:
        found = (run for path in paths for run, (_, need) in self._of(path).items() if need in needs)
        return next((run for run in found if run in self._rivals), None)

    def was_seen(self, path: str) -> bool:
        """Whether another run has made this output or found it there, even if that run is over."""
        return any(need == USES and run != self._run for run, (_, need) in self._of(path).items())

    def wait_for(self, runs: set[str]) -> None:
        if self._waits.get(self._run, "") != (text := " ".join(sorted(runs))):
            self.file.put(RUN, self._run, text)

    def waits_for_us(self, run: str) -> bool:
        """Whether that run waits for this one's end, perhaps through others."""
        reached = [run]
        for each in reached:
            reached += set(self._waits.get(each, "").split() if each in self._rivals else ()).difference(reached)
        return self._run in reached
