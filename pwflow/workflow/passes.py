"""Decides whether a run needs another pass, and holds what its earlier passes hand on to the next."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_some
from pwflow.store.records import Records
from pwflow.units import count, show_duration
from pwflow.workflow.planning.task import Task


class Passes:
    def __init__(self) -> None:
        self.changed: set[str] = set()
        """The files for whose sake a pass has been added."""
        self.have_run: set[str] = set()
        """The named tasks that have run."""
        self.held_temps: dict[str, tuple[str, ...]] = {}
        """Temps that were made again with other content. They stay until their other readers have caught up."""
        self.unneeded: set[str] = set()
        """Those of them that would have been deleted by now."""

    def add(self, outdated: list[Task], changed: list[str], records: Records, ask_over: float) -> str:
        """Returns the reason for one more pass. Raises PwflowError where that would not end, or would cost too much."""
        results = f"{count(len(outdated), 'result')} ({outdated[0].name})" if outdated else "the results made from it"
        place = outdated[0].place if outdated else None
        if self.changed.issuperset(changed):
            raise PwflowError(
                f"{show_some(changed)} changed again during the run, and outdated {results}. Repeat the command; "
                "if a task writes that file, declare it as an output or name it in `untracked`",
                place,
            )
        self.changed.update(changed)
        temps = {key for keys in self.held_temps.values() for key in keys}
        if not (edited := [key for key in changed if key not in temps]):
            return f"the temp {show_some(changed)} came out otherwise than before, so its other readers run again"
        # The user may be half way through an edit, and would not want days of work begun on it unasked.
        if (seconds := sum(records.seconds(task.name) or 0.0 for task in outdated)) > ask_over:
            raise PwflowError(
                f"{show_some(edited)} changed during the run, and outdated {results}. "
                f"Repeat the command to redo that work of {show_duration(seconds)}, or accept it with -t",
                place,
            )
        return f"{show_some(edited)} changed during the run, so what was made from it is checked again"

    def delete_held_temps(self, records: Records) -> None:
        """Call when no pass follows."""
        for name in self.unneeded:
            from pwflow.workflow.cleaning import remove_made

            remove_made(records.success(self.held_temps[name]))
