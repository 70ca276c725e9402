"""The quick test of freshness: one digest of all that a task depends on, against the one in its record.

A match proves the task up to date. A mismatch proves nothing, and leaves the task to `freshness.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from os import stat
from stat import S_ISDIR

from pwflow.errors import PwflowError
from pwflow.remote.stamps import digest, stamp
from pwflow.store.records import Records, Success
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.ahead import look_ahead
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import DORMANT, FILE, FRESH, GROUP, OPTIONAL, UNSETTLED, Task
from pwflow.workflow.planning.tokens import token_of, token_of_made
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.reruns.stock import Stock


class QuickCheck:
    def __init__(self, plan: Plan, records: Records, recipes: Recipes, stock: Stock, forcing: Forcing) -> None:
        self._root = plan.root
        self._flatten = plan.flatten
        self._records = records
        self._recipes = recipes
        self._stock = stock
        self._forcing = forcing
        self._has_dormant = False
        self._ahead: dict[str, str] = {}
        """The tokens of outputs, only while `settle` runs."""

    def record(self, task: Task, success: Success) -> None:
        text = self._recipes.identity(task)
        for output in success.outputs:
            # A temp's digest is that of the task once its outputs are gone, which is how it is found most often.
            text += token_of_made(output.path) if task.is_temp else token_of(output.path, output.size, output.mtime)
        versions = self._records.put_success(digest(text + "\0\0" + self._stock.joint_token(task.reads)), success)
        self._stock.note_made(success.outputs, versions)

    def passes(self, task: Task) -> bool:
        """For a flattened file task whose inputs are done."""
        record = self._records.done.get(task.name)
        if record is None or task.name in self._records.started:
            return False
        text = self._recipes.identity(task)
        temp = task.declaration.properties.temp
        for key in task.makes:
            if key in self._ahead:
                text += self._ahead[key]
                continue
            try:
                status = stat(key)
            except OSError:
                if not temp:
                    return False
                text += token_of_made(key)
            else:
                if S_ISDIR(status.st_mode):
                    text += token_of(key, *(stamp(key, -1) or (0, 0))[:2])
                else:
                    text += token_of(key, status.st_size, status.st_mtime_ns)
        return record.startswith(digest(f"{text}\0\0{self._stock.joint_token(task.reads)}"))

    def _without_plainly_fresh(self, tasks: list[Task]) -> Iterator[Task]:
        """`passes`, written out for a bare command from at most one source to one file. Most large graphs start so."""
        done, tokens, root, plain = self._records.done, self._stock.tokens, self._root, self._recipes.plain
        ahead, last, identity = self._ahead, None, ""
        for task in tasks:
            declaration, reads, name = task.declaration, task.reads, task.name
            record = None if name in ahead else done.get(name)
            is_bare = declaration.properties is plain and len(task.makes) == 1 and len(reads) < 2
            if record and is_bare and not (task.deps or task.parts or task.spans or declaration.output_spans):
                try:
                    if declaration is not last:  # the bare tasks of a rule all have one identity
                        run = declaration.run
                        if type(run) is not str or root in run or task.wildcards:
                            run = self._recipes.identity(task)
                        last, identity = declaration, run
                    status, source = stat(name), tokens[reads[0]] if reads else ""
                    text = f"{identity}\0{name}\0{status.st_size} {status.st_mtime_ns}\0\0{source}"
                    if record.startswith(digest(text)):
                        task.status = FRESH
                        continue
                except (OSError, KeyError, PwflowError):
                    pass
            yield task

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
        done = self._records.done
        for task in tasks if forcing or self._records.started or not done else self._without_plainly_fresh(tasks):
            if task.role is FILE and not (task.parts or task.name in done):
                task.status = UNSETTLED
                unsettled.append(task)
                continue
            status = FRESH
            for dep in task.deps:
                if dep.status != FRESH:
                    status = DORMANT if dep.status == DORMANT else UNSETTLED
                    if status == UNSETTLED:
                        break
            if status != UNSETTLED and task.role is FILE:
                if task.parts:
                    self._flatten(task)
                try:
                    if (forcing and forcing.reason(task)) or not self.passes(task):
                        status = UNSETTLED
                    elif task.declaration.properties.temp:
                        status, self._has_dormant = DORMANT, True
                    else:
                        status = FRESH
                except (OSError, PwflowError):
                    status = UNSETTLED  # the full check reports it
            elif task.role is not GROUP and task.role is not OPTIONAL:
                status = UNSETTLED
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
