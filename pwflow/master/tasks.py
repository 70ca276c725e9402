"""The run's tasks as the master has them: takes them from the front end, and carries out the actions on them.

Checks must not hold up the loop. They run in batches, the newest first, so that a finished task's readers are ready
before its cores are given away. Slow file reads, waits for a file to show, and deletions run on threads.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from pwflow.cluster.spec import QRSH_SLOTS
from pwflow.errors import PwflowError, show_place
from pwflow.master.context import MasterContext
from pwflow.model.frontend import CheckResult, Deferred, Expanded, ExpectedFile, Fresh, Stale, TaskId, TaskSpec
from pwflow.model.resources import CORE
from pwflow.scheduler import messages as m
from pwflow.state.runlog import GraphLog

USUAL_REASON = "it is missing"
_BATCH = 64


class OtherRuns(Protocol):
    """What the master asks before it acts on a task, if other runs share the folder. `rivals.py` implements it."""

    def before_check(self, check: m.Check) -> list[ExpectedFile]: ...
    def screened(self, results: Sequence[tuple[TaskSpec, CheckResult]]) -> list[tuple[TaskSpec, CheckResult]]: ...
    def may_start(self, task: TaskSpec) -> bool: ...
    def made(self, task: TaskSpec) -> None: ...
    def may_delete(self, task: TaskSpec) -> bool: ...


class Tasks:
    rivals: OtherRuns | None = None

    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._front, self._storage = context.front, context.storage
        self.specs: list[TaskSpec] = []
        """By their ids."""
        self.log = GraphLog(context.emit)
        self.due = 0
        """The number of tasks that have run or may still have to."""
        self.reasons: dict[TaskId, str] = {}
        """Why each stale task has to run, until it has succeeded. The usual reason is left out."""
        self.failed: list[str] = []
        self.excused: list[str] = []
        """The tasks that have failed, but that no target needs."""
        self.killed: set[TaskId] = set()
        """Those that were called off even if they had begun."""
        self.asked: list[m.Check] = []
        """The master appends the scheduler's requests here."""
        self.deleting: dict[TaskId, m.Check | None] = {}
        """The temps that are being deleted, each with the check that waits for that, if any."""
        self._queued: deque[m.Check] = deque()
        self._resumable: deque[Callable[[], object]] = deque()
        """The next steps of checks whose waits are over."""
        self._answers: list[m.Event] = []
        self._found_fresh: set[TaskId] = set()
        self.pools_for: Callable[[str], list[m.Event]] = lambda _: []
        """Gives the events that announce pools for an image."""

    def plan(self) -> m.Planned:
        """Take over the front end's new tasks."""
        batch = self._front.plan()
        self._add(batch.tasks)
        return m.Planned(*batch)

    def _add(self, tasks: Sequence[TaskSpec]) -> None:
        if tasks:
            self.specs += tasks
            self.due += len([task for task in tasks if not (task.rule.group or task.kept)])
            self._found_fresh.update([task.id for task in tasks if task.kept])
            self.log.add(tasks)
            self._storage.added(tasks)

    @property
    def has_checks(self) -> bool:
        return bool(self.asked or self._queued or self._resumable)

    def check_some(self, deadline: float) -> list[m.Event]:
        """Take the checks one step or one batch further, and return the answers for the scheduler."""
        self._queued.extendleft(reversed(self.asked))
        self.asked.clear()
        if self._resumable:
            self._resumable.popleft()()
        else:
            batch = [self._queued.popleft() for _ in range(min(len(self._queued), _BATCH))]
            if self.deleting or self.rivals or self._storage.stages_files:
                batch = [check for check in batch if not self._must_wait(check)]
            if batch:
                with self._context.background:
                    results = self._front.check(batch, deadline)
                self._queued.extendleft(reversed(batch[len(results) :]))
                self._settle(*zip([check.task for check in batch], results, strict=False))
        answers, self._answers = self._answers, []
        return answers

    def _must_wait(self, check: m.Check) -> bool:
        """Whether the check has to wait for files. It is then asked for again when that wait is over."""

        def go_on(error: PwflowError | None) -> None:
            if error:
                self._resumable.append(partial(self._settle, (check.task, error)))
            else:
                self.asked.append(check)

        if check.task.id in self.deleting:
            self.deleting[check.task.id] = check
            return True
        if self.rivals and (unseen := self.rivals.before_check(check)):
            self.await_files(unseen, lambda _: go_on(None))
            return True
        return self._storage.hold_check(check.task, go_on)

    def _settle(self, *results: tuple[TaskSpec, CheckResult]) -> None:
        """Turn the results of checks into answers, or begin the waits that they ask for."""
        stale = []
        for task, result in self.rivals.screened(results) if self.rivals else results:
            if isinstance(result, Stale):
                if not (self._storage.holds_tasks and self._is_held(task, result)):
                    stale.append((task, result))
            elif isinstance(result, Fresh):
                if not (task.rule.group or task.id in self._found_fresh):
                    self._found_fresh.add(task.id)
                    self.log.up_to_date.append(task.id)
                    self.due -= 1
                self._answers.append(m.UpToDate(task.id, result.present))
            elif isinstance(result, Expanded):
                self._add(result.tasks)
                self.specs[task.id] = task._replace(deps=[*task.deps, *result.deps])
                added = len(result.tasks)
                self._context.emit({"event": "task_grew", "node": task.id, "needs": result.deps, "added": added})
                self._answers.append(m.Grew(task.id, result.tasks, result.deps))
            elif isinstance(result, Deferred):
                self._defer(task, result)
            else:
                cause = result.message if result.place == task.rule.place else str(result)
                self._answers.append(m.CheckFailed(task.id, cause))
        self._must_run(*stale)

    def _is_held(self, task: TaskSpec, stale: Stale) -> bool:
        """Whether the storage has refused a stale task, or will say later that it may be queued."""
        go_on = partial(self._resumable.append, partial(self._must_run, (task, stale)))
        try:
            return self._storage.hold_placement(task, stale.request, go_on)
        except PwflowError as refusal:
            self._settle((task, refusal))
            return True

    def _must_run(self, *results: tuple[TaskSpec, Stale]) -> None:
        for task, stale in results:
            reason, request, seconds, orphan, also_needs = stale
            if reason != USUAL_REASON or task.id in self.reasons:
                self.reasons[task.id] = reason
            if task.id in self._found_fresh:  # a temp that is needed after all
                self._found_fresh.remove(task.id)
                self.due += 1
            fence = self._context.registry.fence(task, *orphan) if orphan else None
            inputs = self._front.inputs(task) if self._storage.locates_inputs else ()
            near, is_fresh = self._storage.nearness(task, inputs) if inputs else ((), False)
            if request.image and not request.local:
                self._answers += self.pools_for(request.image)
            # Where one task has two slots of a host, the tasks there are too few to reach the limit.
            if request.nodes > 1 and request.cores <= CORE and self._context.registry.cluster.limits:
                request = request._replace(uses=(*request.uses, (QRSH_SLOTS, 1)))
            self._answers.append(m.MustRun(task.id, request, seconds, fence, near, is_fresh, also_needs))

    def _defer(self, task: TaskSpec, deferred: Deferred) -> None:
        def read(unseen: Sequence[ExpectedFile]) -> None:
            if unseen:
                wait = self._context.settings.file_wait
                error = PwflowError(f"after {wait:g} s the master still does not see {unseen[0][0]} as it was written")
                self._resumable.append(partial(self._settle, (task, error)))
            elif deferred.wait:
                deferred.wait(lambda: self._resumable.append(resume))
            elif deferred.read:
                self._context.loop.in_thread(deferred.read, lambda *_: self._resumable.append(resume))
            else:
                self._resumable.append(resume)

        def resume() -> None:
            with self._context.background:
                result = deferred.resume()
            self._settle((task, result))

        if deferred.unseen:
            self.await_files(deferred.unseen, read)
        else:
            read(())

    def await_files(self, files: Sequence[ExpectedFile], then: Callable[[list[ExpectedFile]], object]) -> None:
        """Call `then` once the master sees these files, or `file_wait` is over, with those that it does not see."""
        context = self._context
        began = context.clock()

        def look(left: Sequence[ExpectedFile]) -> None:
            context.loop.in_thread(lambda: [file for file in left if not context.disk.shows(file)], looked)

        def looked(left: list[ExpectedFile], _: Exception | None) -> None:
            waited = context.clock() - began
            if left and waited < context.settings.file_wait:
                context.loop.call_later(min(0.01 + waited / 4, 1.0), partial(look, left))
            else:
                then(left)

        look(files)

    def count_as_run(self, task: TaskId) -> None:
        """The task's next check is not to count it among those that were up to date."""
        self._found_fresh.add(task)

    def note_lost(self, lost: m.FilesLost) -> None:
        """Tasks whose outputs have gone with a host are due again, except for temps that no task needs yet."""
        for task in lost.tasks:
            if not self.specs[task].temp or task in lost.wanted or self._context.scheduler.task_status(task).is_wanted:
                self.due += 1
            else:
                self._found_fresh.add(task)

    def with_readers(self, found: set[TaskId]) -> list[TaskSpec]:
        """These tasks, and all that depend on them."""
        size = 0
        while size < len(found):  # more than once, since a later() comes before the tasks that it adds
            size = len(found)
            for task in self.specs:
                if not found.isdisjoint(task.deps):
                    found.add(task.id)
        return [self.specs[task] for task in sorted(found)]

    def fail(self, action: m.Fail) -> None:
        task = action.task
        (self.excused if action.excused else self.failed).append(task.name)
        self._context.emit(
            {
                "event": "task_failed",
                "task": task.name,
                "node": task.node,
                "place": show_place(task.rule.place),
                "cause": action.cause,
                "optional": action.excused,
            }
        )

    def abandon(self, action: m.Abandon) -> None:
        self._front.abandoned(action.task)
        self._storage.abandoned(action.task)
        self.log.abandoned.append(action.task.id)

    def delete(self, action: m.Delete) -> None:
        context, task = self._context, action.task

        def deleted(why_not: object, error: Exception | None) -> None:
            if error:
                context.emit({"event": "warning", "text": f"cannot delete the temp {task.name}: {error}"})
            elif why_not:
                context.emit({"event": "warning", "text": f"the temp {task.name} stays, since {why_not}"})
            if check := self.deleting.pop(task.id):
                self.asked.append(check)

        def begin(_: object = None) -> None:
            assert context.files, "only a front end that declares its files has temps"
            self._storage.deleted(task)
            context.loop.in_thread(context.files.deletion(task), deleted)

        if self.rivals and not self.rivals.may_delete(task):
            return
        self.deleting[task.id] = None
        if not (task.kept and self._storage.hold_check(task, begin)):  # a task's outputs travel to the master together
            begin()
