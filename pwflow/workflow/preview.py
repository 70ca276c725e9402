"""Walks a plan without running anything: for -n, -q, --why and -t, and to price a redo before it starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from pwflow.errors import PwflowError
from pwflow.graph.resources import CORE
from pwflow.remote.stamps import stamp
from pwflow.workflow.changes import WILL_BE_REMADE, some
from pwflow.workflow.freshness import Freshness, Verdict
from pwflow.workflow.study import Study
from pwflow.workflow.task import FILE, NAMED, Task


class Preview:
    """A task whose input will be remade is listed, though it will not run if that input comes out the same."""

    def __init__(self, study: Study, expand: bool = True, on_stale: Callable[[Task], bool] | None = None) -> None:
        """`on_stale` may make a task fresh, and then returns True."""
        self._study = study
        self._expand = expand
        self._on_stale = on_stale
        self._freshness: Freshness = study.freshness if expand else study.new_freshness(dict(study.plan.tokens))
        self.order: list[Task] = []
        self.stale: dict[Task, Verdict] = {}
        self.unknown: dict[Task, Task] = {}
        """Tasks that wait on a `later` which cannot be expanded yet, each with that gate."""
        self._gone: set[Task] = set()
        self._waiting: set[Task] = set()
        """Tasks that will run, or that stand for one that will."""
        self._walk()

    def _walk(self) -> None:
        pending = self._study.unsettled[::-1]
        while pending:
            task = pending.pop()
            if task in self._study.plan.open_gates:
                self._revive(task)
                if self._expand and not any(dep in self._waiting or dep in self.unknown for dep in task.deps):
                    pending += [task, *self._study.expand(task)[0][::-1]]
                    continue
                self.unknown[task] = task
            elif gate := next((self.unknown[dep] for dep in task.deps if dep in self.unknown), None):
                self.unknown[task] = gate
            elif task.has_action:
                self._judge(task)
            elif not self._waiting.isdisjoint(task.deps):
                self._waiting.add(task)
            self.order.append(task)
        for target in self._study.plan.targets:
            if target.role is not NAMED:
                self._remake([target] if target.role is FILE else target.file_deps(), "it is missing")

    def _judge(self, task: Task) -> None:
        task.flatten(self._study.plan.root)
        try:
            verdict = self._freshness.judge(task, False) if task.role is FILE else Verdict(["it is a named task"])
        except OSError as error:
            raise PwflowError(f"cannot look at {error.filename}: {error.strerror}", task.place) from None
        except PwflowError as error:
            raise PwflowError(f"{task.name}: {error.message}", error.place or task.place) from None
        if not verdict.present:
            self._gone.add(task)
        elif verdict.reasons and not (self._on_stale and self._on_stale(task)):
            self.stale[task] = verdict
            self._waiting.add(task)
            self._revive(task)
            if not verdict.same_again:
                self._freshness.remade.add(task)
                self._freshness.stock.note_to_be_made(task)
            elif record := self._study.records.success(task.makes):
                self._freshness.stock.note_made(record.outputs, "?")

    def _revive(self, reader: Task) -> None:
        if self._gone:
            self._remake(reader.file_deps(), f"it is missing, and {some([reader.name])} needs it")

    def _remake(self, tasks: list[Task], reason: str) -> None:
        """Those of the tasks that are temps which are gone will run, and so will the same among their inputs."""
        pending = list(tasks)
        while pending:
            temp = pending.pop()
            if temp in self._gone:
                self._gone.remove(temp)
                self._waiting.add(temp)
                self.stale[temp] = Verdict([reason], same_again=True)
                pending += temp.file_deps()

    def steps(self) -> Iterator[tuple[Task, str]]:
        """What would run, in an order that would work, each with its reason."""
        for task in self.order:
            if task in self.stale:
                yield task, "; ".join(self.stale[task].reasons)
            elif task in self.unknown and (task.has_action or self.unknown[task] is task):
                gate = self.unknown[task]
                after = some([dep.name for dep in gate.deps] or ["its input"])
                yield task, f"unknown until {after} is built" + ("" if gate is task else ", since it waits on `later`")

    def command(self, task: Task) -> str | None:
        if not isinstance(task.declaration.run, str) or task not in self.stale:
            return None
        study, properties = self._study, task.declaration.properties
        template = study.recipes.template(task)
        cores, mem = properties.cores, properties.mem
        if ("cores" in template.uses and (callable(cores) or cores <= 0)) or (
            "mem_mb" in template.uses and callable(mem)
        ):
            return template.text.strip()
        cores, mem = 1 if callable(cores) else -(-cores // CORE), 0 if callable(mem) else mem
        try:
            return template.show(study.actions.values(task, task.output, cores, mem, "INPUT_LIST"))
        except ValueError as error:
            raise PwflowError(str(error), task.place) from None


def costly_redo(study: Study) -> tuple[list[Task], float, str] | None:
    """The tasks, and their recorded seconds, that would run only because an action or parameter changed; and why."""
    records = study.records
    seconds = {}
    for task in study.unsettled:
        if task.name in records.done and (record := records.success(task.makes)) and record.seconds:
            seconds[task] = record.seconds
    if sum(seconds.values()) <= study.settings.ask_over:
        return None
    preview = Preview(study, expand=False)
    redone: dict[Task, None] = {}
    for task in preview.order:
        verdict = preview.stale.get(task)
        if verdict and task.role is FILE and not verdict.same_again:
            own = [reason for reason in verdict.reasons if not reason.endswith(WILL_BE_REMADE)]
            stale_inputs = [
                dep for dep in task.file_deps() if dep in preview.stale and not preview.stale[dep].same_again
            ]
            if (verdict.recipe_only or not own) and all(dep in redone for dep in stale_inputs):
                redone[task] = None
        elif task in preview.unknown and any(dep in redone for dep in task.file_deps()):
            redone[task] = None
    total = sum(seconds.get(task, 0.0) for task in redone)
    if total <= study.settings.ask_over:
        return None
    first = next(iter(redone))
    return [task for task in redone if task in seconds], total, f"{first.name}: {preview.stale[first].reasons[0]}"


def accept_existing(study: Study) -> tuple[list[Task], list[tuple[Task, str]]]:
    """Record stale outputs as up to date. Returns the tasks accepted, and those that could not be, with the cause."""
    accepted: list[Task] = []
    refused: dict[Task, str] = {}

    def accept(task: Task) -> bool:
        if task.role is NAMED:
            return True
        unfinished = study.records.unfinished(task.makes)
        if missing := [key for key in task.makes if not (task.is_temp or os.path.exists(key))]:
            refused[task] = f"{some(missing)} does not exist"
        elif blocked := [dep.name for dep in task.file_deps() if dep in refused]:
            refused[task] = f"its input {some(blocked)} is not accepted"
        elif unfinished and unfinished.state != "cleared" and not study.plan.is_named(task):
            refused[task] = "it may be half written; name it to accept it all the same"
        else:
            study.freshness.accept(task, study.records.success(task.makes), [stamp(key, -1) for key in task.makes])
            accepted.append(task)
        return task not in refused

    Preview(study, on_stale=accept)
    return accepted, list(refused.items())
