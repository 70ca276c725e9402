"""What one seed stands for: runs with faults and edits, then a calm run, then one that must do nothing."""

import os
import tempfile
import traceback
from collections import Counter
from math import inf
from unittest.mock import patch

from pwflow.remote.worker import watchdog
from tests.simulation.run import Run, SimulatedFolder
from tests.simulation.worker import crash
from tests.simulation.workflow import FILE, GROUP, LATER, NAMED, OPTIONAL, Task, files_behind
from tests.simulation.world import HALF_WRITTEN, SILENCE, Violation, World

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_MISHAPS = (
    ["failed"],
    ["failed"],
    ["failed"] * 2,
    ["memory"],
    ["memory"] * 2,
    ["advanced"] * 2,
    ["late"],
    ["late"] * 3,
    ["crash"],
    ["crash"] * 4,
)


class History:
    def __init__(self, seed: int, verbose: bool = False, validate_every: int = 1) -> None:
        self.world = World(seed, verbose)
        self._random = self.world.random
        self._workflow = self.world.workflow
        self._validate_every = validate_every
        self.run: Run

    def play(self) -> None:
        """The master gets an empty environment, in which it cannot take itself for part of a real batch job."""
        with (
            tempfile.NamedTemporaryFile(prefix="pwflow-journal-", dir=IN_MEMORY) as journal,
            patch.object(watchdog, "monotonic", self.world.host_clock),
            patch.object(os, "environ", {}),
        ):
            self._journal_path = journal.name
            self._troubled_run()
            while self._random.random() < 0.4:
                self._edit()
                self._troubled_run()
            self._edit()
            self._calm_runs()

    def _new_run(self, on_failure: str) -> Run:
        self.run = Run(self.world, SimulatedFolder(self.world, self._journal_path), on_failure, self._validate_every)
        return self.run

    def _play_calmly(self) -> Run:
        self._new_run("continue").play()
        return self.run

    def _troubled_run(self) -> None:
        world, random, workflow = self.world, self._random, self._workflow
        trouble = random.choice((0, 0.03, 0.2))
        for task in workflow.tasks:
            task.mishaps = list(random.choice(_MISHAPS)) if random.random() < trouble else []
        for machine in world.machines:
            machine.is_bad = random.random() < 0.08
            if workflow.has_atomic_tasks and machine.lifetime == inf:
                machine.slowness = random.choice((1, 1, 4))
        run = self._new_run(random.choice(("wait", "kill", "continue", "continue")))
        span = 4 * world.latency + sum(task.seconds for task in workflow.tasks) * random.choice((0.1, 0.3, 1))
        for _ in range(random.choice((0, 1, 2, 2, 4))):
            world.within(span, self._strike, run)
        for _ in range(random.choice((0, 0, 1, 3))):
            world.within(span, random.choice((run.batch_system, run.storage or run.batch_system)).strike)
        run.play()
        if run.has_succeeded:
            self._check_success(run)

    def _strike(self, run: Run) -> None:
        world, random = self.world, self._random
        if run.has_ended or not run.network.workers:
            return
        worker = random.choice(list(run.network.workers.values()))
        machine, until = worker.machine, world.now + random.random() * 2.5 * SILENCE
        fault = random.choice(
            (
                "link stalls",
                "link stalls one way",
                "link breaks",
                "host stalls",
                "host dies",
                "worker killed",
                "master killed",
                "interrupt",
            )
        )
        world.note(fault, machine.name, f"until {until:.3f}")
        world.reached[fault] += 1
        if fault == "link stalls":
            worker.stall(until)
        elif fault == "link stalls one way":
            link = random.choice((worker.up, worker.down))
            link.stalled_until = max(link.stalled_until, until)
        elif fault == "link breaks":  # the master learns of it at once, and the worker much later
            worker.stall(until)
            worker.down.lose_the_rest()
            run.network.break_off(worker, "the link has broken")
        elif fault == "host stalls":
            machine.stalled_until = max(machine.stalled_until, until)
            for each in [worker, *machine.workers]:
                each.stall(until)
        elif fault == "host dies":
            crash(world, machine, random.choice((1.0, 20.0, inf)))
        elif fault == "worker killed":
            worker.exit(is_swept=True)
        elif fault == "master killed":
            for each in run.network.workers.values():
                each.stall(random.choice((0, until)))
            run.kill()
        else:
            run.interrupt()
            if random.random() < 0.5:
                world.within(1.0, run.interrupt)

    def _edit(self) -> None:
        task = self._random.choice(self._workflow.files)
        chance = self._random.random()
        if chance < 0.25:
            self.world.note("the user edits", task.name)
            task.version += 1
        elif chance < 0.6:
            self.world.note("the user deletes", task.name)
            self.world.disk.pop(task, None)

    def _calm_runs(self) -> None:
        world, workflow = self.world, self._workflow
        for task in workflow.tasks:
            task.mishaps = []
        for machine in world.machines:
            machine.is_bad, machine.down_until, machine.stalled_until = False, 0.0, 0.0
        contents, lost = workflow.serial_build()
        run = self._play_calmly()
        if run.has_succeeded != lost.isdisjoint(workflow.targets):
            failed = next((task for task in run.referee.failed if task not in lost), None)
            raise Violation("a calm run and a serial build disagree on success", failed)
        if run.referee.has_given_up and all(machine.only_local_tasks for machine in world.machines):
            return  # it has failed for want of any host, perhaps before its local tasks had their turn
        for task in run.front.tasks:
            if task in contents and (task in world.disk or not task.temp) and world.disk.get(task) != contents[task]:
                raise Violation(f"{task.name} differs from a serial build", task)
            if task.temp and task in world.disk and not lost and task not in self._kept():
                raise Violation(f"the temp {task.name} is left behind", task)
        if run.has_succeeded:
            self._check_success(run)
        again = self._play_calmly()
        # A named task always runs, and one that fails is tried again; either may need its temps once more.
        runs_again = any(task.kind == NAMED or task in lost for task in again.front.tasks)
        for task in again.referee.started:
            if task.kind == FILE and task not in lost and not (task.temp and runs_again):
                raise Violation(f"a rerun is no no-op: {task.name} runs", task)

    def _kept(self) -> set[Task]:
        """Targets, what a later() reads, and whatever those stand for."""
        kept = set(self._workflow.targets)
        for task in reversed(self._workflow.tasks):
            if task.kind == LATER:
                kept.update(task.deps)
            if task in kept and task.kind in (GROUP, OPTIONAL, LATER):
                kept.update(task.deps + task.late)
        return kept

    def _check_success(self, run: Run) -> None:
        disk, workflow = self.world.disk, self._workflow
        contents, lost = workflow.serial_build()
        is_comparable = run.front.abandoned_tasks == lost.intersection(run.front.tasks)
        for target in workflow.targets:
            if target in lost or (target.kind == NAMED and target not in run.referee.started):
                raise Violation(f"the run succeeds without its target {target.name}", target)
            for file in files_behind([target], run.front.abandoned_tasks):
                if file.temp and file not in self._kept():
                    continue
                if disk.get(file) is HALF_WRITTEN or (is_comparable and disk[file] != contents[file]):
                    raise Violation(f"the run succeeds, but {file.name} differs from a serial build", file)


def simulate(seed: int, validate_every: int = 1, kind: type[History] = History) -> Counter[str]:
    """Counts the paths that the seed has reached. A failure is raised with the seed and the task's story.

    The scheduler's invariants are checked once in so many events, and with 0 never.
    """
    history = kind(seed, validate_every=validate_every)
    try:
        history.play()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error}\n{replay(seed, validate_every, kind)[1]}") from None
    return +history.world.reached


def replay(seed: int, validate_every: int = 1, kind: type[History] = History) -> tuple[list[str], str | None]:
    """All that happened, and the account of the failure if there was one."""
    history = kind(seed, verbose=True, validate_every=validate_every)
    log = history.world.log
    log += [str(machine) for machine in history.world.machines]
    log += map(_describe, history.world.workflow.tasks)
    try:
        history.play()
    except Exception as error:
        scheduler, tasks, culprit = history.run.scheduler, history.run.front.tasks, getattr(error, "task", None)
        states = scheduler.graph.tasks
        named = [state for state in states if tasks[state.id] is culprit or f"{state.spec.name} " in f"{error} "]
        flag = " --sharing" * (kind is not History)
        lines = [] if isinstance(error, Violation) else [traceback.format_exc()]
        for state in named or [state for state in states if state.state != "done"][:3]:
            lines += [
                f"the story of {_describe(tasks[state.id])}",
                *(f"  {line[:200]}" for line in scheduler.story(state.id)),
            ]
        return log, "\n".join([*lines, f"{error}; replay with: python -m tests.simulation{flag} --replay {seed}"])
    return log, None


def _describe(task: Task) -> str:
    asks = {key: value for key, value in task.request._asdict().items() if value != task.request._field_defaults[key]}
    marks = " temp" * task.temp + " broken" * task.is_broken + " atomic" * task.may_copy + f" {asks}" * bool(asks)
    late = f" then {[dep.name for dep in task.late]}" if task.late else ""
    return f"{task.name}: {task.kind}{marks} after {[dep.name for dep in task.deps]}{late}"
