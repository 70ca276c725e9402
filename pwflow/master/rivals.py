"""The master's part in sharing its folder with other runs, its rivals. It is loaded when one shows, or its orphans.

Each step of the master is a turn in which no rival writes, and which begins with what they have recorded since the
last. A task that has to run waits while a rival runs it, or counts on its outputs as they are.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.master.context import MasterContext
from pwflow.model.frontend import (
    NO_NEED,
    USES,
    WANTS,
    CheckResult,
    Expanded,
    ExpectedFile,
    Fresh,
    Need,
    Stale,
    TaskId,
    TaskSpec,
)
from pwflow.model.paths import show_name
from pwflow.remote.processes import MARK
from pwflow.remote.wire.protocol import LOST_BEATS
from pwflow.scheduler import messages as m
from pwflow.state.lock import pause_after
from pwflow.state.records import lasting_id

if TYPE_CHECKING:
    from pwflow.master.attempts import Attempts
    from pwflow.master.takeover import Takeover
    from pwflow.master.tasks import Tasks

_IDLE_PAUSE, _PAUSE_FOR_EACH_RIVAL = 0.2, 0.05  # between the turns of a master that has nothing to do


class Rivals:
    def __init__(self, context: MasterContext, tasks: Tasks, attempts: Attempts) -> None:
        self._context = context
        self._folder, self._files = context.folder, context.files
        self._tasks, self._attempts = tasks, attempts
        self._ask = tasks.asked.append
        self.takeover: Takeover | None = None
        self._needs = context.folder.open_needs()
        self._waiting: dict[TaskId, tuple[str, bool]] = {}  # for which run, and whether for its end
        self._changed: set[str] = set()
        """The outputs whose records a rival has changed since their task's last check."""
        self._disputed: dict[str, tuple[str, str, Need]] = {}
        """The needs of new tasks, by path, while they clash with those of a run that may be dead."""
        self._held: list[TaskId] = []  # the tasks whose checks wait for that
        self._spared: list[TaskSpec] = []  # the temps that stay for the sake of these others
        self._others: set[object] = set()
        self._known_losses = 0
        self._awaits_life = False
        self._last_turn = context.clock()
        self._trying_since: float | None = None
        if self._files:
            self._folder.declare_needs(list(self._files.needs()))
            for task in context.scheduler.done_tasks():
                self._note_done(tasks.specs[task], context.scheduler.has_outputs(task))
        self._look_after_orphans()

    def _look_after_orphans(self) -> None:
        if self._folder.lingering_runs and not self.takeover:
            from pwflow.master.takeover import Takeover

            self.takeover = Takeover(self._context, self._tasks, self._attempts)
        if self.takeover and self._folder.lock.has_turn:
            self.takeover.look()

    def begin_turn(self, has_work: bool) -> bool:
        """Returns whether the master may take a step now."""
        now, lock = self._context.clock(), self._folder.lock
        is_due = has_work or now > self._last_turn + _IDLE_PAUSE + _PAUSE_FOR_EACH_RIVAL * len(lock.rivals)
        if not (lock.has_turn or is_due):
            return False
        if not self._folder.try_turn():
            self._trying_since = self._trying_since or now
            return False
        self._last_turn, self._trying_since = now, None
        changed = self._folder.take_news()
        if changed and self._files:
            self._changed |= changed
            self._files.recorded_elsewhere(changed)
        self._declare()
        has_new_losses = len(self._needs.lost) > self._known_losses
        self._publish_losses(now)
        for task, (run, for_its_end) in list(self._waiting.items()):
            check = self._context.scheduler.check_of(task)
            is_freed = has_new_losses and self._folder.rival_for(check.task.outputs) != (run, for_its_end)
            if is_freed or run not in lock.rivals or not changed.isdisjoint(check.task.outputs):
                del self._waiting[task]
                self._ask(check)
        self._publish_waits()
        self._look_after_orphans()
        self._delete_spared()
        return True

    def pause(self) -> float | None:
        """The seconds until the next try, if the last one for a turn has failed."""
        return None if self._trying_since is None else pause_after(self._context.clock() - self._trying_since)

    def _publish_losses(self, now: float) -> None:
        """A lost attempt's record still says that it has started, and this run may never make another."""
        lost, lease = self._attempts.lost, LOST_BEATS * self._context.settings.heartbeat
        while lost and lost[0][0] + lease < now:
            self._needs.note_lost(lasting_id(self._folder.run, lost.pop(0)[1]))
        self._known_losses = len(self._needs.lost)

    def has_work_left(self, is_interrupted: bool) -> bool:
        """For a run whose own attempts are over. It leaves no temp to a rival that may be dead."""
        is_doomed = self._context.scheduler.target_lost and self._context.settings.on_failure == "kill"
        if self.takeover and self.takeover.has_work_left(is_killing=is_doomed or is_interrupted):
            return True
        if self._disputed and not is_interrupted:
            return True
        unheard = [rival for rival in self._folder.lock.rivals.values() if not rival.has_shown_life]
        if is_interrupted or not (self._spared and unheard):
            return False
        if not self._awaits_life:
            self._awaits_life = True
            text = f"waiting to see whether another pwflow is alive, since temps are kept for it: {unheard[0]}"
            self._context.emit({"event": "note", "text": text})
        return True

    def _publish_waits(self) -> None:
        self._needs.wait_for({run for run, for_its_end in self._waiting.values() if for_its_end})

    def before_check(self, check: m.Check) -> list[ExpectedFile]:
        """Returns the files that a rival has just made, and that the master has to see first."""
        outputs = check.task.outputs
        if self._changed.isdisjoint(outputs):
            return []
        self._changed.difference_update(outputs)
        records = self._folder.records
        record = None if records.unfinished(outputs) else records.success(outputs)
        return [output[:3] for output in record.outputs if self._needs.was_seen(output.path)] if record else []

    def screened(self, results: Sequence[tuple[TaskSpec, CheckResult]]) -> list[tuple[TaskSpec, CheckResult]]:
        """The results of checks, without those that are to be repeated later."""
        return [(task, kept) for task, result in results if (kept := self._screen(task, result)) is not None]

    def _screen(self, task: TaskSpec, result: CheckResult) -> CheckResult | None:
        if isinstance(result, Expanded) and self._files:
            self._disputed |= {need[0]: need for need in self._files.needs()}
            self._declare()
        elif isinstance(result, Fresh | Stale) and task.outputs and self._files:
            if task.outputs[0] in self._disputed:
                self._held.append(task.id)
                return None
            if not self._changed.isdisjoint(task.outputs):  # while the check was deferred
                self._ask(self._context.scheduler.check_of(task.id))
                return None
            if isinstance(result, Fresh):
                self._note_done(task, result.present)
                return result
            self._needs.change(task.outputs, WANTS)
            if obstacle := self._folder.rival_for(task.outputs):
                return self._wait(task, *obstacle)
        return self.takeover.screen(task, result) if self.takeover and isinstance(result, Stale) else result

    def _declare(self) -> None:
        try:
            if not self._folder.try_to_declare(self._disputed.values()):
                return
        except PwflowError as refusal:
            self._context.stop(refusal)
        self._disputed.clear()
        while self._held:
            self._ask(self._context.scheduler.check_of(self._held.pop(0)))

    def _wait(self, task: TaskSpec, run: str, for_its_end: bool) -> PwflowError | None:
        rival, attempt = self._folder.lock.rivals[run], self._folder.records.unfinished(task.outputs)
        # A pwflow that a task has started carries that task's mark, which is RUN.CONNECTION.ATTEMPT.
        outer = {".".join(mark.split(".")[::2]) for mark in os.environ.get(MARK, "").split()}
        if for_its_end:
            is_circle = self._needs.waits_for_us(run) or any(each.startswith(run) for each in outer)
        else:
            is_circle = bool(attempt and outer.intersection(attempt.attempts))
        what = "uses it as it is" if for_its_end else "is making it"
        if is_circle:
            return PwflowError(f"another pwflow {what}, and waits for this run: {rival}")
        self._waiting[task.id] = run, for_its_end
        self._publish_waits()
        text = f"{show_name(task.name)} waits, since another pwflow {what}: {rival}"
        self._context.emit({"event": "task_waits", "task": task.name, "run": run, "text": text})
        return None

    def may_start(self, task: TaskSpec) -> bool:
        """False if a rival has come between the task's check and now."""
        if self.takeover and self.takeover.has_orphan(task):
            return False
        return not (self._files and task.outputs) or (
            self._changed.isdisjoint(task.outputs)
            and task.outputs[0] not in self._disputed
            and not self._folder.rival_for(task.outputs)
        )

    def _note_done(self, task: TaskSpec, is_present: bool) -> None:
        self._needs.change(task.outputs if is_present else _temps_of(task), USES if is_present else NO_NEED)

    def made(self, task: TaskSpec) -> None:
        self._needs.change(task.outputs, USES)

    def may_delete(self, task: TaskSpec) -> bool:
        """This run is done with a temp. Of the runs that need it, the last deletes it."""
        self._note_done(task, is_present=False)
        is_needed = self._needs.are_needed(_temps_of(task)) or (self.takeover and self.takeover.has_strangers)
        if is_needed or not self._folder.lock.has_turn:
            self._spared.append(task)
            return False
        return True

    def _delete_spared(self) -> None:
        """A run that fails or is killed does not delete the temps that were kept for it."""
        others = {*self._folder.lock.rivals, bool(self.takeover and self.takeover.has_strangers)}
        if others != self._others:
            spared, self._spared, self._others = self._spared, [], others
            for task in spared:
                scheduler = self._context.scheduler
                is_unneeded = scheduler.task_status(task.id).is_done and not scheduler.has_outputs(task.id)
                if is_unneeded and task.id not in self._tasks.deleting:
                    self._tasks.delete(m.Delete(task))


def _temps_of(task: TaskSpec) -> list[str]:
    return [path for path in task.outputs if path not in task.kept]
