"""The tasks of a run: their states, who waits for whom, which should go first, and how long each temp has to stay.

    waiting -> checking -> ready -> sent -> running -> done | failed

`Graph.move` is the only way in which a task's state changes. A `sent` task is in a worker's backlog, and a `recalling`
one has been asked back from there. A task that is sure to run may go straight from `waiting` to `sent`, while its last
input is still being made on that worker. A `fenced` task waits until an earlier attempt on a lost host can no longer
write, or until an input shows on a host. A retry is checked again; so is a `done` task whose outputs are gone and turn
out to be needed.

A temp is deleted once no reader holds it and no unexpanded later() lies downstream. A group, and a temp that is not
there, hold their own inputs for as long as they are held, since a reader may yet need those. Nothing here recurses.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, nextafter
from operator import attrgetter

from pwflow.model.frontend import TaskId, TaskSpec
from pwflow.model.resources import Request
from pwflow.scheduler.messages import Abandon, Action, Check, Delete, HostId, Policy

WAITING, CHECKING, READY, SENT, RECALLING = "waiting", "checking", "ready", "sent", "recalling"
RUNNING, FENCED, DONE, FAILED, SKIPPED = "running", "fenced", "done", "failed", "skipped"

_NEXT = {
    WAITING: {CHECKING, SENT, SKIPPED, FAILED},
    CHECKING: {DONE, READY, WAITING, FENCED, FAILED, SKIPPED},
    READY: {SENT, CHECKING, FAILED, SKIPPED},
    SENT: {RUNNING, RECALLING, READY, WAITING, CHECKING, FENCED, SKIPPED},
    RECALLING: {RUNNING, READY, CHECKING, FENCED, SKIPPED},
    RUNNING: {DONE, FAILED, CHECKING, READY, FENCED, SKIPPED},
    FENCED: {CHECKING, FAILED, SKIPPED},
    DONE: {WAITING},
    FAILED: set(),
    SKIPPED: set(),
}
_NO_TASKS: list[TaskState] = []  # shared, and never changed
_NO_REQUEST = Request()


class TaskState:
    """What the scheduler knows of one task. What only some tasks need is a class attribute, so the rest stay small."""

    __slots__ = (
        *("spec", "id", "deps", "state", "waiters", "seconds", "priority", "family", "sure_request", "wanted"),
        *("pinned", "present", "holding", "holders", "unmet", "path", "rank", "depth", "request", "entry", "tries"),
        "__dict__",
    )

    # As in the TaskSpec and its RuleSpec, though `awaits_expansion` changes during the run.
    group = stands_for_inputs = tolerant = awaits_expansion = temp = False

    # The graph's part.
    target = False
    is_unwanted = False
    covers_temps = False  # True for a done group whose temps are gone or may go; no other has to be looked into
    unexpanded = 0  # how many readers await their expansion, or lead to a task that does
    may_lack: frozenset[TaskState] = frozenset()  # the temps that the task waits for only as optional inputs
    times_lost = 0  # how often the task's outputs were lost with their host
    needs_check = False  # True if, since the task's check, an input has been lost or another run has got to it

    # The ready queue's part.
    frees: TaskState | None = None  # an upstream temp that may be kept on disk only for this task
    entry: Entry  # the task's place, while it is in a ready queue
    time: float = 0  # the time that the task declares; its request has that only if some host has an end
    input_hosts: tuple[HostId, ...] = ()  # the hosts that hold most of the task's inputs, or else its home
    near: tuple[HostId, ...] = ()  # those of its `input_hosts` that could run the task when it was queued
    fresh = False  # True if most of the task's input bytes were written in this run
    queued_at = 0.0
    home: HostId | None = None  # the host that a partition gave the task
    stake = inf  # the task leaves its home for a host that holds over this many more bytes of its inputs
    left_home = False  # True if the task ran, or will run, elsewhere than the partition planned

    # Its attempts' part.
    failures = 0
    mem_floor = 0  # after a kill for memory, the memory that the next attempt should get
    time_floor: float = 0  # after an eviction, the time that the next host must have left
    avoid: frozenset[HostId] = frozenset()  # the hosts where the task has failed or was lost
    lost_on: tuple[HostId, ...] = ()  # the hosts that were lost while the task ran there, once for each time
    had_free_try = False
    evictions = 0  # how often the task was evicted since its checkpoint last moved on
    false_starts = 0  # how many of its attempts ended for want of an input
    was_stranded = False  # True if its host was lost while it waited there; a suspect is not sent ahead again
    may_copy = False
    is_timed = False  # True if `seconds` is no mere guess; speculation sets this and `may_copy`

    def __init__(self, spec: TaskSpec, deps: list[TaskState]) -> None:
        rule = spec.rule
        self.spec = spec
        self.id = spec.id
        self.deps = deps
        self.state = WAITING
        self.waiters: list[TaskState] = []
        self.seconds = spec.seconds
        self.priority = rule.priority
        self.family = rule.family
        self.sure_request = spec.sure_request
        self.wanted = False
        self.pinned = False  # True if the task was asked for itself, so its outputs must be there and stay
        self.present = True  # False while the outputs of a task that has been done are deleted or lost
        self.holding = False  # True while the task is counted among the holders of its dependencies
        self.holders = 0  # how many readers may still need this temp, or the temps behind this group
        self.unmet = 0  # how many tasks this one is waiting for
        self.path = 0.0  # the seconds of the longest path from the start of this task to the end of the run
        self.rank = 0.0  # its `path`, adjusted for temps; the default queue starts the highest first
        self.depth = 0  # how many tasks with an action come after this one, on the path that has most
        self.request = _NO_REQUEST
        self.tries = 0
        if rule.group or rule.stands_for_inputs or spec.temp:
            self.group, self.stands_for_inputs, self.tolerant = rule.group, rule.stands_for_inputs, rule.tolerant
            self.awaits_expansion, self.temp, self.wanted = spec.awaits_expansion, spec.temp, spec.wanted

    def revise_rank(self, seconds: float) -> None:
        """Take in a duration that could be computed only once the task's inputs were there."""
        if not self.temp and not (self.frees and seconds < self.seconds):
            self.rank += seconds - self.seconds
            self.seconds = seconds

    def __repr__(self) -> str:
        return f"<{self.spec.name} {self.state}>"


Entry = tuple[float, float, TaskId, TaskState]
"""A task's place in a ready queue: minus its priority, the queue's order, its id and itself. Lower goes first."""


class Graph:
    def __init__(self, actions: list[Action], policy: Policy, stories: bool) -> None:
        self._actions = actions
        self._by_rank = policy.queue == "critical"
        self.tasks: list[TaskState] = []  # all tasks, by id
        self.count = dict.fromkeys(_NEXT, 0)  # how many tasks are in each state
        self.stories: dict[TaskId, list[str]] | None = {} if stories else None  # each task's changes of state
        self.cause: object = None  # the event that is being handled, for `stories`
        self.target_lost = False  # True once some target has failed or been skipped
        self._required: set[TaskState] = set()  # what the targets cannot do without; worked out once one is lost
        self._unexpanded = 0
        # Temps of an earlier run that nothing needs so far. That run may have kept them for what a later() adds.
        self._left_over: list[TaskState] = []

    def move(self, task: TaskState, state: str) -> None:
        if state not in _NEXT[task.state]:
            raise AssertionError(f"{task.spec.name} cannot go from {task.state} to {state}")
        self.count[task.state] -= 1
        self.count[state] += 1
        if self.stories is not None:
            self.stories.setdefault(task.id, []).append(f"{task.state} -> {state} on {self.cause}")
        task.state = state

    def create(self, specs: Sequence[TaskSpec], asked_by: TaskState | None = None) -> list[TaskState]:
        """Make and rank new tasks, which then go to `add` or `grow`. `asked_by` is the later() that named them."""
        tasks, first = self.tasks, len(self.tasks)
        for spec in specs:
            assert spec.id == len(tasks)
            tasks.append(TaskState(spec, list(map(tasks.__getitem__, spec.deps)) if spec.deps else _NO_TASKS))
        self.count[WAITING] += len(specs)
        new = tasks[first:]
        _assign_ranks(new, asked_by)
        return new

    def add(self, tasks: list[TaskState], targets: list[TaskState]) -> None:
        for task in tasks:
            if task.deps:
                self._hold(task)
            if task.awaits_expansion:
                self._unexpanded += 1
                self._count_unexpanded(task.deps, 1)
                self._pin(task.deps)  # the function of a later() reads them in every run
        for target in targets:
            target.target = True
        self._pin(targets)
        urgency = attrgetter("priority", "rank") if self._by_rank else attrgetter("priority")
        self._wait([(task, task.deps) for task in sorted(tasks, key=urgency, reverse=True)])

    def grow(self, later: TaskState, tasks: list[TaskState], deps: list[TaskState]) -> None:
        """Expand a later(), which now waits for `deps` as well."""
        earlier, later.deps = later.deps, later.deps + deps
        self.move(later, WAITING)
        if later.pinned:
            self._pin(deps)
        if later.unexpanded:
            self._count_unexpanded(deps, 1)
        if later in self._required and not later.tolerant:
            _require(deps, self._required)
        self.add(tasks, [])
        later.holding = True
        for dep in deps:
            dep.holders += 1
            if _passes_holds_on(dep):
                self._hold(dep)
        later.awaits_expansion = False
        if not later.unexpanded:
            self._count_unexpanded(earlier, -1)
        self._unexpanded -= 1
        if not self._unexpanded:
            self._release(self._left_over)
        self._wait([(later, deps)])

    def check(self, task: TaskState) -> None:
        self.move(task, CHECKING)
        self._actions.append(Check(task.spec, task.tries + 1, task.wanted))

    def _wait(self, waits: list[tuple[TaskState, list[TaskState]]]) -> None:
        """Have each waiting task checked once the tasks beside it are done. Temps that its check needs are remade."""
        pending = waits[::-1]
        while pending:
            task, deps = pending.pop()
            if deps and not task.tolerant and not {FAILED, SKIPPED}.isdisjoint([dep.state for dep in deps]):
                self.move(task, SKIPPED)
                self._spread_failure(task)
                continue
            for dep in deps:
                if dep.state not in (DONE, FAILED, SKIPPED):
                    dep.waiters.append(task)
                    task.unmet += 1
            if task.unmet:
                continue
            if (task.awaits_expansion or (task.pinned and task.group)) and (absent := self.absent_inputs(task)):
                pending += [(temp, []) for temp in self._revive(absent)] + [(task, absent)]
            else:
                self.check(task)

    def absent_inputs(self, task: TaskState) -> list[TaskState]:
        """The temps and lost outputs that a task reads and that are gone, are being remade, or could not be remade."""
        is_optional: dict[TaskState, bool] = {}
        pending, seen = [(task, task.tolerant)], set()
        while pending:
            reader, optional = pending.pop()
            for dep in reader.deps:
                if optional and dep.state in (FAILED, SKIPPED):
                    continue
                if not dep.present:
                    is_optional[dep] = optional and is_optional.get(dep, True)
                elif dep.covers_temps and (dep, optional) not in seen:
                    seen.add((dep, optional))
                    pending.append((dep, optional or dep.tolerant))
        if is_optional:
            task.may_lack = frozenset(temp for temp, optional in is_optional.items() if optional)
        return list(is_optional)

    def remake_inputs(self, task: TaskState, absent: list[TaskState]) -> None:
        """Put a task that has to run back to waiting, until these inputs are there again."""
        self.move(task, WAITING)
        self._wait([*((temp, []) for temp in self._revive(absent)), (task, absent)])

    def _revive(self, absent: list[TaskState]) -> list[TaskState]:
        revived = [temp for temp in absent if temp.state == DONE]
        for temp in revived:
            temp.wanted, temp.waiters = True, []
            self.move(temp, WAITING)
        return revived

    def lose(self, lost: list[TaskState]) -> list[TaskState]:
        """Note that the outputs of these done tasks are gone, and return their readers. Temps are remade if wanted."""
        readers: dict[TaskState, list[TaskState]] = {}
        for task in self.tasks:
            for dep in task.deps:
                readers.setdefault(dep, []).append(task)
        for task in lost:
            task.present = False
        affected: dict[TaskState, None] = {}
        pending = list(lost)
        while pending:
            task = pending.pop()
            if task.holders:
                self._hold(task)
            for reader in readers.get(task, ()):
                if reader not in affected and reader.state == DONE and reader.stands_for_inputs:
                    reader.covers_temps = True
                    pending.append(reader)
                affected[reader] = None
        required: set[TaskState] = set()
        _require([task for task in self.tasks if task.target], required)
        revived = self._revive([task for task in lost if task.wanted or not task.temp])
        for task in revived:
            # Its readers may be done, and would then not pass a failure on to the targets.
            task.target |= task in required and (task.pinned or not task.temp)
            self._hold(task)
            for reader in readers.get(task, ()):
                if reader.state == WAITING:
                    task.waiters.append(reader)
                    reader.unmet += 1
        self._wait([(task, []) for task in revived if not task.unmet])
        return list(affected)

    def finish(self, task: TaskState, present: bool = True) -> None:
        self.move(task, DONE)
        task.present = present
        if task.stands_for_inputs:
            temps = [dep for dep in task.deps if dep.covers_temps or not dep.present or (dep.temp and not dep.pinned)]
            task.covers_temps = bool(temps)
        if task.holding or task.temp:
            self._release([task])
        self._wake_waiters(task)

    def _wake_waiters(self, task: TaskState) -> None:
        waiters, task.waiters = task.waiters, _NO_TASKS
        temp = task if task.temp else task.frees
        for waiter in waiters:
            if waiter.state == WAITING:
                if temp and temp.present and not temp.pinned:
                    waiter.frees = temp
                    waiter.rank = max(waiter.rank, nextafter(temp.rank, inf))  # just ahead of other such temps
                waiter.unmet -= 1
                if not waiter.unmet:
                    self._wait([(waiter, [])])

    def fail(self, task: TaskState) -> bool:
        """Skip all that needs a failed task. True if a target does, even one that is lost already."""
        if self._spread_failure(task):
            return True
        if self.target_lost and not self._required:
            _require([task for task in self.tasks if task.target], self._required)
        return task in self._required

    def _spread_failure(self, task: TaskState) -> bool:
        """Skip all that needs a failed or skipped task. True if a target is among them."""
        reached = False
        pending = [task]
        while pending:
            task = pending.pop()
            reached |= task.target
            self._actions.append(Abandon(task.spec))
            for waiter in task.waiters:
                if waiter.state == WAITING and not (waiter.tolerant or task in waiter.may_lack):
                    self.move(waiter, SKIPPED)
                    pending.append(waiter)
            self._wake_waiters(task)
        self.target_lost |= reached
        return reached

    def find_cycle(self) -> list[TaskState]:
        """The tasks that wait for each other, when some task waits although nothing else is going on."""
        task = next(task for task in self.tasks if task.state == WAITING)
        trail: dict[TaskState, int] = {}
        while task not in trail:
            trail[task] = len(trail)
            task = next(dep for dep in task.deps + self.absent_inputs(task) if dep.state == WAITING)
        return list(trail)[trail[task] :]

    def _hold(self, task: TaskState) -> None:
        pending = [task]
        while pending:
            task = pending.pop()
            if not task.holding:
                task.holding = True
                for dep in task.deps:
                    dep.holders += 1
                    if dep.deps and not dep.holding and _passes_holds_on(dep):
                        pending.append(dep)

    def _release(self, pending: list[TaskState]) -> None:
        """End the holds of these tasks if they are done, and delete the temps that nothing needs. Empties the list."""
        while pending:
            task = pending.pop()
            if task.state != DONE:
                continue
            if task.holding and not (task.holders and _passes_holds_on(task)):
                task.holding = False
                for dep in task.deps:
                    dep.holders -= 1
                    if not dep.holders and (dep.temp or dep.covers_temps or not dep.present):
                        pending.append(dep)
            if task.temp and task.present and not (task.holders or task.unexpanded or task.pinned):
                if self._unexpanded and not task.tries:
                    self._left_over.append(task)
                else:
                    task.present = task.wanted = False
                    self._actions.append(Delete(task.spec))

    def _pin(self, tasks: list[TaskState]) -> None:
        pending = list(tasks)
        while pending:
            task = pending.pop()
            if not task.pinned:
                task.pinned = task.wanted = True
                if task.group:
                    pending += task.deps

    def _count_unexpanded(self, deps: list[TaskState], change: int) -> None:
        pending, freed = list(deps), []
        while pending:
            task = pending.pop()
            task.unexpanded += change
            if task.unexpanded == max(change, 0) and not task.awaits_expansion:
                pending += task.deps
                if task.temp and not task.unexpanded:
                    freed.append(task)
        self._release(freed)


def _require(tasks: list[TaskState], required: set[TaskState]) -> None:
    pending = list(tasks)
    while pending:
        task = pending.pop()
        if task not in required:
            required.add(task)
            if not task.tolerant:
                pending += task.deps


def _passes_holds_on(task: TaskState) -> bool:
    return task.covers_temps or not task.present


def _assign_ranks(tasks: list[TaskState], asked_by: TaskState | None) -> None:
    """Rank new tasks by the longest path of work that follows each.

    On its own that rule would make every temp before it reads any. So a temp is ranked as its reader is, with the time
    of the temps before it counted in, and ties go by position in the graph, which finishes one chain before the next.
    Once a temp is made, what follows it outranks the temps of its kind for as long as the file is there.
    """
    lead: dict[TaskState, float] = {}
    for task in tasks:
        if asked_by:
            task.path, task.depth = asked_by.path, asked_by.depth + 1
            if asked_by.priority > 0:
                task.priority = max(task.priority, asked_by.priority)
        for dep in task.deps:
            if dep.temp or dep.group:
                lead[task] = max(lead.get(task, 0.0), lead.get(dep, 0.0) + dep.seconds)
    first = tasks[0].id if tasks else 0
    urgent: dict[TaskState, float] = {}
    for task in reversed(tasks):
        task.path = task.path + task.seconds if task.path else task.seconds  # equal tasks then share one object
        if not (task.rank and (task.temp or task.group)):
            task.rank = task.path + lead[task] if task in lead else task.path
        if task in urgent:
            task.priority = max(task.priority, urgent[task])
        depth = task.depth + (not task.group)
        for dep in task.deps:
            if dep.id >= first:
                if dep.path < task.path:
                    dep.path = task.path
                if dep.depth < depth:
                    dep.depth = depth
                if dep.temp or dep.group:
                    dep.rank = max(dep.rank, task.rank)
                if task.priority > 0:  # what an urgent task waits for is urgent too
                    urgent[dep] = max(urgent.get(dep, 0), task.priority)
