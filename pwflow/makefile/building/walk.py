"""Goes through the targets depth first, and hands out one job after another.

Each target's update is a generator, so no chain is too long. It yields a target to have it visited, a list of targets
to wait for them, or a job. While it waits the walk goes on. If each job ends before the next is asked for, nothing
ever waits, and the order is that of a serial make.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from pwflow.makefile.building.jobs import Job
from pwflow.makefile.rules.targets import BUSY, FINISHED, Target

Steps = Iterator[Target | list[Target] | Job]


class Goal:
    has_run_commands = False

    def __init__(self, target: Target, is_announced: bool = True, is_optional: bool = False) -> None:
        """A makefile is not announced as up to date, or as not remade. If it is optional, nor are its errors."""
        self.target = target
        self.is_announced = is_announced
        self.is_optional = is_optional


class _Frame:
    __slots__ = ("steps", "target", "goal", "unmet")

    def __init__(self, steps: Steps, target: Target, goal: Goal) -> None:
        self.steps = steps
        self.target = target
        self.goal = goal
        self.unmet = 0


class Walk:
    goal: Goal
    """The one for whose sake the present step is taken."""

    def __init__(self, goals: list[Goal], reach: Callable[[Goal], Steps], update: Callable[[Target], Steps]) -> None:
        self._update = update
        self._stack: list[_Frame] = []
        self._next = deque(_Frame(reach(goal), Target(""), goal) for goal in goals)
        self.is_stopped = False

    def next_job(self) -> Job | None:
        """None if every update is over or waits."""
        stack = self._stack
        while (stack or self._next) and not self.is_stopped:
            if not stack:
                stack.append(self._next.popleft())
                stack[0].target.is_open = True
            frame = stack[-1]
            self.goal = frame.goal
            request = next(frame.steps, None)
            if isinstance(request, Target):
                request.state, request.is_open = BUSY, True
                stack.append(_Frame(self._update(request), request, frame.goal))
            elif not isinstance(request, list) or self._must_wait(frame, request):
                stack.pop().target.is_open = False
                if request is None:
                    self._finish(frame.target)
                elif isinstance(request, Job):
                    request.frame = frame
                    return request
        return None

    def _must_wait(self, frame: _Frame, targets: list[Target]) -> bool:
        frame.unmet = 0
        for target in targets:
            if target.state == BUSY:
                frame.unmet += 1
                if target.waiters is None:
                    target.waiters = []
                target.waiters.append(frame)
        return frame.unmet > 0

    def resume(self, job: Job) -> None:
        """The job was not run, and its update goes on."""
        self._next.append(job.frame)

    def job_ended(self, job: Job) -> None:
        """A job that is run is its update's last request."""
        self.goal = job.frame.goal
        next(job.frame.steps, None)
        self._finish(job.target)

    def _finish(self, target: Target) -> None:
        target.state = FINISHED
        for frame in target.waiters or ():
            frame.unmet -= 1
            if not frame.unmet:
                self._next.append(frame)
        target.waiters = None
