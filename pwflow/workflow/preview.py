"""Walks a plan without running anything: for -n, -q, --why and -t, and to price a redo before it starts."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator

from pwflow.errors import PwflowError, cannot_look
from pwflow.graph.paths import show_circle, show_name, show_some
from pwflow.graph.rounding import whole_cores
from pwflow.workflow.planning.task import FILE, NAMED, UNSETTLED, Task
from pwflow.workflow.reruns.freshness import ALWAYS_RUNS, Freshness, Verdict
from pwflow.workflow.reruns.listings import Listings
from pwflow.workflow.reruns.temps import sure_readers
from pwflow.workflow.study import Study


class Preview:
    """A task whose input will be remade is listed, though it will not run if that input comes out the same."""

    def __init__(self, study: Study, before_run: bool = False, on_stale: Callable[[Task], bool] | None = None) -> None:
        """With `before_run`, the study stays fit for a build, and errors are left for that to meet.

        `on_stale` may make a task fresh, and then returns True.
        """
        self._study = study
        self._before_run = before_run
        self._on_stale = on_stale
        self._freshness: Freshness = (
            study.new_freshness(ChainMap({}, study.plan.tokens), study.forcing) if before_run else study.freshness
        )
        self._freshness.stock.to_be_made = self._freshness.remade
        self._freshness.listings = Listings()
        self.order: list[Task] = []
        self.stale: dict[Task, Verdict] = {}
        self.unknown: dict[Task, Task] = {}
        """Tasks that wait on a `later` which cannot be expanded yet, each with that gate."""
        self._gone: set[Task] = set()
        self._waiting: set[Task] = set()
        """Tasks with no action that stand for one that will run."""
        self._walk()

    def _walk(self) -> None:
        """Visits each task after its inputs. What a `later` adds may need tasks that were further down the list."""
        stale, open_gates = self.stale, self._study.plan.open_gates
        others: set[Task] = set()  # those that were visited are in one of these two
        entered: dict[Task, None] = {}
        pending = self._study.unsettled[::-1]
        while pending:
            task = pending.pop()
            if task in stale or task in others:
                continue
            ahead = task.deps and [d for d in task.deps if d.status == UNSETTLED and not (d in stale or d in others)]
            if ahead:
                if task in entered:
                    raise _circle(task, list(entered))
                entered[task] = None
                pending += [task, *ahead[::-1]]
                continue
            if entered:
                entered.pop(task, None)
            if open_gates and task in open_gates and self._expand(task):
                pending.append(task)
                continue
            self._visit(task)
            if task not in stale:
                others.add(task)
            self.order.append(task)
        for target in self._study.plan.targets:
            if self._gone and target.role is not NAMED:
                self._remake([target] if target.role is FILE else target.file_deps(), "it is missing")
        if self.unknown and self._gone:
            for task in sure_readers(self.order):
                if task in self.unknown and task.has_action:
                    self._revive(task)

    def _expand(self, gate: Task) -> bool:
        self._revive(gate)
        if self._waits(gate) or any(dep in self.unknown for dep in gate.deps):
            return False
        if self._before_run:
            return self._study.expand_ahead(gate)
        self._study.expand(gate)
        return True

    def _visit(self, task: Task) -> None:
        if task in self._study.plan.open_gates:
            self.unknown[task] = task
        elif self.unknown and (gate := next((self.unknown[dep] for dep in task.deps if dep in self.unknown), None)):
            self.unknown[task] = gate
        elif task.has_action:
            try:
                self._judge(task)
            except PwflowError:
                if not self._before_run:
                    raise
                self.unknown[task] = task
        elif self._waits(task):
            self._waiting.add(task)

    def _waits(self, task: Task) -> bool:
        return any(dep in self.stale or dep in self._waiting for dep in task.deps)

    def _judge(self, task: Task) -> None:
        if task.parts:
            self._study.plan.flatten(task)
        try:
            verdict = self._freshness.judge(task, False) if task.role is FILE else Verdict([ALWAYS_RUNS])
        except OSError as error:
            raise cannot_look(error, task.place) from None
        except PwflowError as error:
            raise PwflowError(f"{task.name}: {error.message}", error.place or task.place) from None
        if not verdict.present:
            self._gone.add(task)
        elif verdict.reasons and not (self._on_stale and self._on_stale(task)):
            self.stale[task] = verdict
            if self._gone:
                self._revive(task)
            if not verdict.same_again:
                self._freshness.remade.add(task)
            elif record := self._study.records.success(task.makes):
                self._freshness.revived.add(task)
                self._freshness.stock.note_made(record.outputs, "?")

    def _revive(self, reader: Task) -> None:
        if self._gone:
            self._remake(reader.file_deps(), f"it is missing, and {show_name(reader.name)} needs it")

    def _remake(self, tasks: list[Task], reason: str) -> None:
        """Those of the tasks that are temps which are gone will run, and so will the same among their inputs."""
        pending = list(tasks)
        while pending:
            temp = pending.pop()
            if temp in self._gone:
                self._gone.remove(temp)
                self.stale[temp] = Verdict([reason], same_again=True)
                pending += temp.file_deps()

    def steps(self) -> Iterator[tuple[Task, str]]:
        """What would run, in an order that would work, each with its reason."""
        for task in self.order:
            if verdict := self.stale.get(task):
                yield task, "; ".join(verdict.reasons)
            elif task in self.unknown and (task.has_action or self.unknown[task] is task):
                gate = self.unknown[task]
                after = show_some([dep.name for dep in gate.deps] or ["its input"])
                yield task, f"unknown until {after} is built" + ("" if gate is task else ", since it waits on `later`")

    def command(self, task: Task) -> str | None:
        if not isinstance(task.declaration.run, str) or task not in self.stale:
            return None
        study, properties = self._study, task.declaration.properties
        template = study.templates.of(task)
        if task.wildcards and (shown := template.show_plain(task.input, task.output, task.wildcards)):
            return shown
        cores, mem = properties.cores, properties.mem
        if ("cores" in template.uses and (callable(cores) or cores <= 0)) or (
            "mem_mb" in template.uses and callable(mem)
        ):
            return template.text.strip()
        cores, mem = 1 if callable(cores) else whole_cores(cores), 0 if callable(mem) else mem
        try:
            return template.show(study.actions.values(task, template, task.output, cores, mem, "INPUT_LIST"))
        except ValueError as error:
            raise PwflowError(str(error), task.place) from None


def _circle(task: Task, entered: list[Task]) -> PwflowError:
    names = [step.name for step in [*entered[entered.index(task) :], task]]
    return PwflowError(f"'{show_name(task.name)}' depends on itself: {show_circle(names)}", task.place)
