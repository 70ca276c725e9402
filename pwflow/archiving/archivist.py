"""Archives a run, or those that are pending. For a run, whatever goes wrong here is only a warning."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping

from pwflow.archiving.outputs import chosen_outputs
from pwflow.archiving.pending import Pending, pending_runs
from pwflow.errors import PwflowError
from pwflow.settings import Settings
from pwflow.software.checkout import Checkout, without_password
from pwflow.software.vault import open_vault
from pwflow.store.masking import Mask
from pwflow.store.runs import is_going
from pwflow.units import count
from pwflow.version import __version__
from pwflow.workflow.building.env_secrets import secrets_of
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task

_AGAIN = "pwflow --archive-pending tries again"


class Archivist:
    def __init__(self, settings: Settings, say: Callable[[str], object]) -> None:
        self._settings = settings
        self._say = say
        self._vault = open_vault(settings.archive or "", "archive")
        self._pending: Pending | None = None

    def _warn(self, text: str) -> None:
        self._say("warning: " + text)

    def begin(self, run: str, plan: Plan, parameters: Mapping[str, object]) -> None:
        if earlier := pending_runs():
            self._warn(f"{count(len(earlier), 'earlier run')} could not be archived; {_AGAIN}")
        self._pending = Pending(
            run,
            {
                "trial": self._settings.trial,
                "archive": self._vault.name,
                "project": os.getcwd(),
                "pwflow": __version__,
                "started": round(time.time(), 3),
                "targets": [target.name for target in plan.targets[:100]],
                "parameters": _plain(parameters, Mask(os.environ, secrets_of(plan))),
                "git": Checkout().describe(),
                "outcome": "killed",
                "outputs": [],
            },
        )
        self._save()

    def end(
        self, outcome: str, plan: Plan, parameters: Mapping[str, object], done: Iterable[Task], error: object
    ) -> None:
        """Call while the folder's lock is held."""
        if self._pending:
            mask = Mask(os.environ, secrets_of(plan))
            self._pending.record.update(
                outcome=outcome,
                error=error and mask.apply(str(error)),
                ended=round(time.time(), 3),
                parameters=_plain(parameters, mask),
                outputs=chosen_outputs(self._settings.archive_outputs, plan, done, self._warn),
            )
            self._save()

    def _save(self) -> None:
        try:
            assert self._pending
            self._pending.save()
        except OSError as error:
            self._warn(f"cannot note this run for the archive: {error}")

    def store(self) -> None:
        if self._pending is None:
            return
        try:
            where = self._pending.store(self._vault, self._warn)
        except (OSError, KeyboardInterrupt) as error:
            self._pending.hold_outputs()
            self._warn(f"this run is not archived in {self._vault.name}: {str(error) or 'interrupted'}; {_AGAIN}")
        else:
            if not self._settings.silent:
                self._say(f"archived as {where}")


def archive_pending(settings: Settings, say: Callable[[str], object]) -> bool:
    """Returns whether all are stored. `archive`, if it is set, takes the place of where they were to go."""
    runs, all_stored = [run for run in pending_runs() if not is_going(run)], True
    for run in runs:
        try:
            pending = Pending.load(run)
            vault = open_vault(settings.archive or pending.record["archive"], "archive")
            pending.record["archive"] = vault.name
            say(f"archived as {pending.store(vault, lambda text: say('warning: ' + text))}")
        except (OSError, PwflowError) as error:
            say(f"run {run} is not archived: {error}")
            all_stored = False
    if not runs:
        say("no run is waiting to be archived")
    return all_stored


def _plain(value: object, mask: Mask) -> object:
    """As JSON can hold it, and with no value of the environment."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item, mask) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, mask) for item in value]
    is_finite = isinstance(value, float) and value - value == 0
    return value if value is None or is_finite or isinstance(value, int) else mask.apply(without_password(str(value)))
