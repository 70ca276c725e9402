"""The quick test of freshness: one digest of all that a task depends on, against the one in its record.

A match proves the task up to date. A mismatch proves nothing, and leaves the task to `freshness.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from os import stat
from stat import S_ISDIR

from pwflow.errors import PwflowError
from pwflow.remote.stamps import digest, times_of
from pwflow.store.records import DISTURBED, NEVER_FRESH, NOTHING_UNDECLARED, Records, Success
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.ahead import look_ahead
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import DORMANT, FILE, FRESH, GROUP, OPTIONAL, UNSETTLED, Task
from pwflow.workflow.planning.tokens import token_of, token_of_made, token_of_status
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.reruns.stock import Stock


class QuickCheck:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        stock: Stock,
        forcing: Forcing,
        undeclared_token: Callable[[str], str],
    ) -> None:
        self._flatten = plan.flatten
        self._records = records
        self._recipes = recipes
        self._stock = stock
        self._forcing = forcing
        self._undeclared_token = undeclared_token
        self._has_dormant = False
        self._ahead: dict[str, str] = {}
        """The tokens of outputs, only while `settle` runs."""
        self.have_run: Container[str] = ()
        """Named tasks that an earlier pass of this run has done. They run again only after one of their inputs."""

    def record(self, task: Task, success: Success, disturbed: Sequence[str] = ()) -> None:
        """`disturbed` are inputs that changed while the task ran. Its record then says that it has to run again."""
        self._stock.large.save()
        if disturbed:
            success = success._replace(settings=success.settings | {DISTURBED + key: "?" for key in disturbed})
            quick = NEVER_FRESH
        else:
            text = self._recipes.identity(task)
            temp = task.declaration.properties.temp
            for made in success.outputs:
                # A temp's digest is that of the task once its outputs are gone, which is how it is found most often.
                text += token_of_made(made.path) if temp else token_of(made.path, made.size, made.mtime, made.ctime)
            text += "\0\0\0" + self._stock.joint_token(task.reads)
            quick = digest(text + self._undeclared_token(success.undeclared) if success.undeclared else text)
        self._stock.note_made(success.outputs, self._records.put_success(quick, success))

    def passes(self, task: Task) -> bool:
        """For a flattened file task whose inputs are done."""
        records = self._records
        record = records.done.get(task.name)
        if record is None or task.name in records.started:
            return False
        text = self._recipes.identity(task)
        for key in task.makes:
            if key in self._ahead:
                text += self._ahead[key]
                continue
            try:
                status = stat(key)
                if S_ISDIR(status.st_mode):
                    text += token_of(key, *(times_of(key) or (0, 0, 0)))
                else:
                    text += token_of_status(key, status)
            except OSError:
                if not task.declaration.properties.temp:
                    return False
                text += token_of_made(key)
        reads, stock = task.reads, self._stock
        text += "\0\0\0" + ((len(reads) == 1 and stock.tokens.get(reads[0])) or stock.joint_token(reads))
        if not record.endswith(NOTHING_UNDECLARED) and (reference := records.undeclared(task.name)):
            text += self._undeclared_token(reference)
        return record.startswith(digest(text))

    def settle(self, tasks: list[Task], wanted: list[Task]) -> list[Task]:
        """Mark what is plainly up to date, and return the rest, each after its inputs.

        A temp that is gone is among the rest if it may have to be remade: for one of them, or for `wanted`.
        """
        done = self._records.done
        if done and len(tasks) > LONG_LIST:
            look_ahead((key for task in tasks if task.name in done for key in task.makes), self._ahead)
        try:
            unsettled = self._mark(tasks)
        finally:
            self._ahead.clear()
        return _with_dormant(unsettled, wanted) if self._has_dormant else unsettled

    def _mark(self, tasks: list[Task]) -> list[Task]:
        unsettled = []
        forcing = self._forcing if self._forcing.is_active else None
        done, passes = self._records.done, self.passes
        for task in tasks:
            status = FRESH
            for dep in task.deps:
                if dep.status != FRESH:
                    status = DORMANT if dep.status == DORMANT else UNSETTLED
                    if status == UNSETTLED:
                        break
            if task.role is not FILE:
                if task.role is not GROUP and task.role is not OPTIONAL and task.name not in self.have_run:
                    status = UNSETTLED
            elif status != UNSETTLED:
                if task.parts:
                    self._flatten(task)
                try:
                    if not (done and passes(task)) or (forcing and forcing.reason(task)):
                        status = UNSETTLED
                    elif task.declaration.properties.temp:
                        status, self._has_dormant = DORMANT, True
                    else:
                        status = FRESH
                except (OSError, PwflowError):
                    status = UNSETTLED  # the full check reports it
            task.status = status
            if status == UNSETTLED:
                unsettled.append(task)
        return unsettled


def _with_dormant(unsettled: list[Task], wanted: list[Task]) -> list[Task]:
    ordered = []
    pending = [(task, False) for task in wanted if task.status == DORMANT]
    pending += [(task, False) for task in reversed(unsettled)]
    seen = set()
    while pending:
        task, inputs_are_in = pending.pop()
        if inputs_are_in:
            task.status = UNSETTLED
            ordered.append(task)
        elif task not in seen:
            seen.add(task)
            pending.append((task, True))
            pending += [(dep, False) for dep in task.deps if dep.status == DORMANT]
    return ordered
