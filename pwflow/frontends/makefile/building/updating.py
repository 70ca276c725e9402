"""Brings targets up to date in make's order: `Walk` traverses them, `Updater` checks each, and `Remaker` acts."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from pwflow.frontends.makefile.building.jobs import JobExpander, MakeJob, is_blank, is_recursive
from pwflow.frontends.makefile.building.marking import TargetMarks
from pwflow.frontends.makefile.names import split_member, touch_member
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import HeldOutput, MakeError, Printer
from pwflow.frontends.makefile.rules.database import (
    BUSY,
    FINISHED,
    MISSING,
    NEWEST,
    OLDEST,
    ORDER_ONLY,
    UNVISITED,
    WAIT,
    Edge,
    MakeRecipe,
    RuleDatabase,
    Target,
    distinct_needs,
)
from pwflow.frontends.makefile.rules.search import SECOND, FileFinder, ImplicitSearch

DONE, OUT_OF_DATE, FAILED = range(3)  # a make's exit statuses
Steps = Iterator[Target | list[Target] | MakeJob]
_WAIT = Target(".WAIT")  # stands among a target's prerequisites where those before it have to be finished


class Goal:
    """A target to make. A makefile is not announced as up to date or as not remade, nor an optional one's errors."""

    has_run_commands = False

    def __init__(self, target: Target, is_announced: bool = True, is_optional: bool = False) -> None:
        self.target = target
        self.is_announced = is_announced
        self.is_optional = is_optional


class _Frame:
    """A target whose update is under way. `unmet` counts the targets that it waits for."""

    __slots__ = ("steps", "target", "goal", "unmet")

    def __init__(self, steps: Steps, target: Target, goal: Goal) -> None:
        self.steps = steps
        self.target = target
        self.goal = goal
        self.unmet = 0


class Walk:
    """Goes through the targets depth first, and hands out one job after another.

    Each target's update is a generator, so no chain is too long. It yields a target to have it visited, a list of
    targets to wait for them, or a job. While one update waits, the walk goes on. If each job ends before the next is
    asked for, nothing ever waits, and the order is that of a serial make.
    """

    goal: Goal  # the goal for which the present step is taken

    def __init__(self, goals: list[Goal], reach: Callable[[Goal], Steps], update: Callable[[Target], Steps]) -> None:
        self._update = update
        self._stack: list[_Frame] = []
        self._next = deque(_Frame(reach(goal), Target(""), goal) for goal in goals)
        self.is_stopped = False

    def next_job(self) -> MakeJob | None:
        """The next job, or None if every update is over or waits."""
        stack, update = self._stack, self._update
        while True:  # Python 3.11 does not optimize a loop that ends in a test, unless its function is called often
            if self.is_stopped or not (stack or self._next):
                return None
            if not stack:
                stack.append(self._next.popleft())
                stack[0].target.is_open = True
            frame = stack[-1]
            self.goal = frame.goal
            request = next(frame.steps, None)
            if request is None:
                stack.pop().target.is_open = False
                self._finish(frame.target)
            elif isinstance(request, Target):
                request.state, request.is_open = BUSY, True
                stack.append(_Frame(update(request), request, frame.goal))
            elif not isinstance(request, list) or self._must_wait(frame, request):
                stack.pop().target.is_open = False
                if isinstance(request, MakeJob):
                    request.frame = frame
                    return request

    def _must_wait(self, frame: _Frame, targets: list[Target]) -> bool:
        frame.unmet = 0
        for target in targets:
            if target.state == BUSY:
                frame.unmet += 1
                if target.waiters is None:
                    target.waiters = []
                target.waiters.append(frame)
        return frame.unmet > 0

    def resume(self, job: MakeJob) -> None:
        """Go on with the update of a job that has waited for another recipe, and was not run."""
        self._next.append(job.frame)

    def job_ended(self, job: MakeJob) -> None:
        """Finish the job's update, since a job that is run is the last thing that an update yields."""
        self.goal = job.frame.goal
        next(job.frame.steps, None)
        self._finish(job.target)

    def _finish(self, target: Target) -> None:
        target.state = FINISHED
        if target.waiters:
            for frame in target.waiters:
                frame.unmet -= 1
                if not frame.unmet:
                    self._next.append(frame)
            target.waiters = None


class _Probe(Target):
    """Stands for an intermediate file, which is made only if something that it is made from calls for that."""

    def __init__(self, subject: Target) -> None:
        super().__init__(subject.name)
        self.subject = subject


class Updater:
    """make's test of freshness: the steps that visit a target's prerequisites and compare their mtimes with its own."""

    def __init__(self, remaker: Remaker, search: ImplicitSearch) -> None:
        self._remaker = remaker
        self._search = search
        self._now = time.time_ns()
        default = remaker.database.targets.get(".DEFAULT")
        self._default_recipe = default.recipe if default else None
        self.saw_future = False

    def examine(self, target: Target) -> Target:
        """Find the target's file and its rule. Returns the target that stands for it, which may be its alias."""
        remaker = self._remaker
        if target.mtime is None:
            mtime = MISSING if target.phony else remaker.files.mtime_at(target.path)
            if mtime == MISSING:
                mtime = remaker.files.mtime_elsewhere(target)
            target.mtime = mtime
            target.examined_after = remaker.recipes_begun
            if mtime > self._now:
                self._note_future(target, mtime)
            if target.intermediate and mtime != MISSING and not target.searched:
                target.intermediate = False
        if target.alias:
            target.alias.parent = target.alias.parent or target.parent
            return self.examine(target.alias)
        if target.recipe or target.entries:
            return target
        if not (target.phony or target.searched):
            if target.edges and remaker.database.second_expansion:
                self._search.scopes.expand_needs(target)
            self._search.find_recipe(target)
        if not (target.is_target or target.recipe):
            target.recipe = self._default_recipe
        if not (target.edges or target.recipe or target.maker or target.mtime == MISSING):
            if not remaker.marks.is_unfinished(target):
                target.state = FINISHED
        return target

    def _note_future(self, target: Target, mtime: int) -> None:
        self._now = time.time_ns()
        if self._now < mtime < NEWEST and not self.saw_future:
            self.saw_future = True
            ahead = (mtime - self._now) / SECOND
            shown = f"{ahead:.0f}" if ahead >= 99 else f"{ahead:.2g}"
            text = f"Warning: File '{target.path}' has modification time {shown} s in the future"
            self._remaker.printer.complain(text)

    def update(self, target: Target) -> Steps:
        if type(target) is _Probe:
            return self._look_through(target)
        return self._update_entries(target, target.entries) if target.entries else self._update(target)

    def _update_entries(self, head: Target, entries: list[Target]) -> Steps:
        """Update a double-colon target. Each of its rules judges by the file as it was before any of them ran."""
        is_unfinished = self._remaker.marks.is_unfinished(head, entries[0].recipe)
        for entry in entries:
            if not entry.maker:
                entry.mtime, entry.path, entry.parent = head.mtime, head.path, head.parent
                entry.is_unfinished = is_unfinished or None
            if self.examine(entry).state == UNVISITED:
                head.is_open = True
                yield entry
                yield [entry]
            head.failed |= entry.failed
            if head.failed and not self._remaker.options.keep_going:
                break
        head.recipe = entries[0].recipe
        for entry in entries:
            if entry.was_made:
                head.was_made = True
                head.changed |= entry.changed
                head.mtime, head.path = entry.mtime, entry.path

    def _update(self, target: Target) -> Steps:
        remaker, own = self._remaker, MISSING if target.mtime is None else target.mtime
        if target.low_resolution or target.name[-1] == ")":
            own = self._to_end_of_second(target, own)
        if target.is_grouped and not target.maker:
            own = min([own, *map(_mtime, map(self.examine, target.siblings or ()))])
        is_stale = own == MISSING or remaker.is_forced(target)
        needs: list[Edge] = []
        if not target.maker:
            for owner in (target, *target.siblings) if target.siblings else (target,):
                needs += yield from self._visit(target, owner, own)
        is_stale = is_stale or _calls_for_update(needs, own)
        if not is_stale and (busy := [need for need, _ in needs if need.state == BUSY]):
            yield busy
            is_stale = _calls_for_update(needs, own)
        for need, _ in needs[:] if is_stale else ():
            subject = need.subject if type(need) is _Probe else need
            if need is _WAIT:
                yield [need for need, _ in needs if need.state == BUSY]
            elif subject.intermediate and (remaker.options.keep_going or not needs[-1][0].failed) and not need.failed:
                needs.append((subject, ORDER_ONLY))
                if subject.failed_quietly:
                    remaker.recall_failure(subject, target)
                if subject.state == UNVISITED:
                    subject.parent = target
                    yield subject
        if busy := [need for need, _ in needs if need.state == BUSY]:
            yield busy
        if target.maker:
            yield [target.maker]
            target.failed, target.was_made = target.maker.failed, True
        elif any(need.failed for need, _ in needs):
            remaker.give_up(target)
        elif not target.recipe and remaker.marks.is_unfinished(target):
            yield from remaker.await_maker(target)
        elif is_stale or (target.entry_of and not target.edges):
            if target.recipe or own == MISSING or any(need.changed or need.mtime == MISSING for need, _ in needs):
                yield from remaker.remake(target, own, needs)

    def _visit(self, target: Target, owner: Target, own: int) -> Generator[Target | list[Target], Any, list[Edge]]:
        """Visit the prerequisites that `owner` has. Returns those that have to be waited for and compared."""
        options, expands_again = self._remaker.options, self._remaker.database.second_expansion
        if expands_again:
            self._search.scopes.expand_needs(owner)
        may_be_plain = not (expands_again or options.always_make or options.shuffle)
        edges = owner.edges
        needs: list[Edge] = []
        waited = 0
        for edge in self.in_order(target, edges) if target.serial or options.shuffle else edges[:]:
            need, kind = edge
            if kind == WAIT:
                latest = [need for need, _ in needs[waited:]]
                yield latest
                if any(need.failed for need in latest) and not options.keep_going:
                    break
                needs.append((_WAIT, ORDER_ONLY))
                waited = len(needs)
                continue
            # Behind a missing intermediate file, even one that exists is only looked through, as make does it.
            is_behind = need.intermediate and own == NEWEST
            if need.state == UNVISITED and not need.is_open:
                need.parent = target
                need = self.examine(need)
            need = need.alias or need
            if (need.intermediate or is_behind) and not (need.phony or need.is_open or _mtime(need) > own):
                need.probe = need.probe or _Probe(need)
                need = need.probe
            if need.is_open:
                self._remaker.printer.complain(f"Circular {target.name} <- {need.name} dependency dropped.")
                edges.remove(edge)
                continue
            if need.failed_quietly:
                self._remaker.recall_failure(need, target)
            if need.state == UNVISITED and not (need.intermediate and not need.phony):
                if may_be_plain and self._is_plainly_fresh(need):
                    need.state = FINISHED
                else:
                    yield need
            needs.append(edge if need is edge[0] else (need, kind))
            if need.failed and not options.keep_going:
                break
        return needs

    def _is_plainly_fresh(self, target: Target) -> bool:
        """Whether the target is up to date by prerequisites that need no steps of their own, such as sources.

        It examines them in the order in which `_update` would, so nothing is lost or changed if the answer is no.
        """
        own = target.mtime
        if not target.recipe or own is None or own == MISSING or target.name[-1] == ")":
            return False
        if target.entries or target.siblings or target.maker or target.low_resolution or target.serial:
            return False
        if self._remaker.marks.is_unfinished(target):
            return False
        for need, kind in target.edges:
            if kind == WAIT or need is target:
                return False
            if need.state == UNVISITED and not need.is_open:
                need.parent = target
                self.examine(need)
            if need.state != FINISHED or need.failed or need.intermediate or need.alias:
                return False
            if (mtime := need.mtime) is None or mtime > own or mtime == MISSING:
                return False
        return True

    def in_order(self, target: Target, edges: list[Edge]) -> list[Edge]:
        """The order in which to visit the edges, under .NOTPARALLEL for this target or under --shuffle."""
        if target.serial:
            return [step for edge in edges for step in (edge, (_WAIT, WAIT))]
        shuffle = self._remaker.options.shuffle
        if shuffle in (None, "identity") or self._remaker.database.serial or any(kind == WAIT for _, kind in edges):
            return edges[:]
        if shuffle == "reverse":
            return edges[::-1]
        from random import Random

        return Random(f"{shuffle} {target.name}").sample(edges, len(edges))

    def _look_through(self, probe: _Probe) -> Steps:
        """Give a probe the newest mtime of all that its intermediate file would be made from."""
        subject = probe.subject
        needs: list[Edge] = []
        for entry in subject.entries or [subject]:
            needs += yield from self._visit(subject, entry, NEWEST)
        yield [need for need, _ in needs]
        times = [NEWEST if need.mtime == MISSING else _mtime(need) for need, kind in needs if kind != ORDER_ONLY]
        probe.mtime = max(OLDEST, _mtime(subject), *times)
        probe.failed = any(need.failed for need, _ in needs)
        if any(need.failed_quietly for need, _ in needs):
            probe.failed_quietly, probe.edges = True, needs

    def _to_end_of_second(self, target: Target, mtime: int) -> int:
        if not OLDEST < mtime < NEWEST:
            return mtime
        if mtime % SECOND:
            text = f"*** Warning: .LOW_RESOLUTION_TIME file '{target.path}' has a high resolution time stamp"
            self._remaker.printer.complain(text)
        return mtime - mtime % SECOND + SECOND - 1


def _mtime(target: Target) -> int:
    return MISSING if target.mtime is None else target.mtime


def _calls_for_update(needs: list[Edge], own: int) -> bool:
    for need, kind in needs:
        if kind != ORDER_ONLY and need.state != BUSY and (need.mtime == MISSING or _mtime(need) > own):
            return True
    return False


class Remaker:
    """Acts on a target that is out of date: it yields the job, or does what -n, -t and -q put in its place."""

    walk: Walk
    options: MakeOptions  # the options that hold for the present goal
    before_complaint: Callable[[MakeJob | None], object]  # is called before a failure is reported
    stale_reasons: dict[Target, str] | None = None  # if set, nothing runs, and this collects why each recipe would
    asking: list[MakeJob] | None = None  # if set, this collects the jobs that have task properties

    def __init__(
        self, database: RuleDatabase, files: FileFinder, jobs: JobExpander, printer: Printer, marks: TargetMarks
    ) -> None:
        self.database = database
        self.files = files
        self._jobs = jobs
        self.printer = printer
        self.marks = marks
        self.status = DONE
        self.intermediates: dict[Target, None] = {}  # the files made so far that are intermediate, or may become so
        self.recipes_begun = 0
        self._begun: set[Target] = set()  # the double-colon targets of which a recipe has been run

    def is_forced(self, target: Target) -> bool:
        return bool(target.recipe) and (self.options.always_make or self.marks.is_unfinished(target))

    def remake(self, target: Target, own: int, needs: list[Edge]) -> Steps:
        """Remake a target whose mtime is `own`. `needs` are the prerequisites that it was compared with."""
        before, found_at, target.path = target.mtime, target.path, target.name
        target.was_made = True
        if self.options.shows("b"):
            self.printer.print(f"Must remake target '{target.name}'.")
        if target.comments and not target.recipe:
            text = f"warning: this 'pwflow:' comment has no effect, since '{target.name}' has no recipe"
            self.printer.complain(text, target.comments[0][1])
        if target.recipe and self.stale_reasons is not None:
            self.stale_reasons[target.entry_of or target] = self._explain(target, self._newer(target, own))
            target.mtime = NEWEST
        elif target.recipe:
            while not (yield from self._make(target, target.recipe, self._newer(target, own), needs)):
                pass
        elif not target.is_target:
            self._no_rule(target, target.parent)
        elif before != MISSING and found_at != target.path:
            target.mtime = self.files.mtime_at(target.path)
        target.changed = target.mtime != before

    def _make(
        self, target: Target, recipe: MakeRecipe, newer: list[Target], needs: list[Edge]
    ) -> Generator[MakeJob, None, bool]:
        """Claim the target and run its recipe. Returns False if it has only waited for another recipe."""
        if self.options.touch and not any(map(is_recursive, recipe.lines)):
            target.siblings = None  # each is touched for itself
        job = MakeJob(target, recipe, self._explain(target, newer))
        job.properties = self._jobs.properties(target, recipe)
        if job.properties and self.asking is not None:
            self.asking.append(job)
        if job.files and not (self.options.is_pretending or is_blank(recipe)):
            if not self.marks.claim(job, recipe):  # before the expansion, which may itself write to the target
                job.must_wait = True
                yield job
                return False
            if job.claim and not job.claim.is_redo and self._was_made_by_another(target, needs):
                self.marks.end(job, "withdrawn")
                return True
        yield from self._run_recipe(job, recipe, newer)
        return not job.must_wait

    def _newer(self, target: Target, own: int) -> list[Target]:
        needs = distinct_needs(target.edges)
        if own == MISSING or self.is_forced(target):
            return needs
        return [
            need
            for need in needs
            if _mtime(need) > own
            or (need.mtime == MISSING and not need.intermediate)
            or (need.changed and need.parent is target)
        ]

    def _was_made_by_another(self, target: Target, needs: list[Edge]) -> bool:
        """Whether another make has just made the target. If one of our own recipes did, make goes by the old mtime."""
        head = target.entry_of
        if target.phony or self.options.always_make or (head and (head in self._begun or not target.edges)):
            return False
        mtime = self.files.mtime_at(target.name)
        if mtime == MISSING or (mtime == target.mtime and not target.is_unfinished):
            return False
        if not os.access(target.name, os.R_OK):
            return False
        has_run_no_recipe_since = target.examined_after == self.recipes_begun
        if not (target.is_unfinished or has_run_no_recipe_since or self.marks.has_seen_other_makes()):
            return False
        target.mtime, target.is_unfinished = mtime, False
        return not _calls_for_update(needs, mtime)

    def await_maker(self, target: Target) -> Steps:
        """Wait for another make to finish a marked file that has no recipe here, and fail if none does."""
        if self.stale_reasons is not None or self.options.is_pretending:
            if self.options.touch and target.is_goal and not self.options.dry:
                self.marks.accept(target)
            return
        job = MakeJob(target, MakeRecipe([], None), "")
        while self.marks.must_await_maker(job):
            job.must_wait = True
            yield job
        target.mtime, target.is_unfinished = self.files.mtime_at(target.path), None
        if self.marks.is_unfinished(target) and not self.walk.goal.is_optional:
            text = f"'{target.path}' is half written, since its recipe did not finish, and no rule here makes it"
            if not self.options.keep_going:
                raise MakeError(f"{text}; make it again, or accept it with '-t {target.path}'")
            self.printer.complain(f"*** {text}.")
            self._fail(target, FAILED)
        elif target.mtime == MISSING:
            self._no_rule(target, target.parent)

    def _explain(self, target: Target, newer: list[Target]) -> str:
        if target.phony or target.mtime == MISSING:
            return "it is phony" if target.phony else "it is missing"
        if self.is_forced(target):
            return "-B was given" if self.options.always_make else "its last recipe did not finish"
        if not newer:
            return "its rule always applies"
        return f"{newer[0].path}{f' and {len(newer) - 1} more' * (len(newer) > 1)} changed"

    def _run_recipe(self, job: MakeJob, recipe: MakeRecipe, newer: list[Target]) -> Generator[MakeJob, None, None]:
        options, goal, target = self.options, self.walk.goal, job.target
        job.is_optional = goal.is_optional
        self.recipes_begun += 1
        if target.entry_of:
            self._begun.add(target.entry_of)
        for made in (target, *(target.siblings or ())):
            made.maker = made.maker if made is target else made.maker or target
            if (made.entry_of or made).intermediate or made.is_implied:
                self.intermediates[made.entry_of or made] = None
        if options.holds_output:
            job.held = HeldOutput()
        if not options.touch or any(map(is_recursive, recipe.lines)):
            self._jobs.expand(job, recipe, newer, options)
        goal.has_run_commands |= bool(job.commands)
        if any(command.argv for command in job.commands):
            yield job
            self.files.recipes_run += 1
            if job.must_wait:
                return
        else:
            if job.held:
                job.held.release(self.printer)
            for command in job.commands:
                if command.echo is not None:
                    self.printer.print(command.echo)
            job.succeeded = True
            self.marks.end(job, "succeeded")
        is_pretended = not job.is_all_recursive and options.is_pretending
        if not job.succeeded or (options.question and job.has_more):
            self._fail(target, OUT_OF_DATE if job.succeeded else FAILED)
        elif options.touch and is_pretended and not options.question and not target.phony:
            goal.has_run_commands = True
            self._touch(target, options)
        before = target.mtime
        for made in job.files:
            made.path = made.name
            made.mtime = NEWEST if is_pretended or made.name[-1] == ")" else self.files.mtime_at(made.path)
        if target.siblings and job.succeeded and not target.is_grouped and target.mtime not in (before, MISSING):
            for peer in target.siblings:
                if peer.mtime == MISSING:
                    text = f"warning: pattern recipe did not update peer target '{peer.name}'."
                    self.printer.complain(text, recipe.place)

    def _touch(self, target: Target, options: MakeOptions) -> None:
        if not (options.silent or self.database.all_silent):
            self.printer.print(f"touch {target.name}")
        if options.dry:
            return
        try:
            if member := split_member(target.name):
                if not touch_member(*member):
                    raise OSError(0, f"there is no such member in '{member[0]}'")
            else:
                if not os.path.exists(target.name):
                    os.close(os.open(target.name, os.O_WRONLY | os.O_CREAT, 0o666))
                os.utime(target.name)
        except OSError as error:
            self.printer.complain(f"touch: open: {target.name}: {error.strerror}")
            self._fail(target, FAILED)
        else:
            self.marks.accept(target)

    def _fail(self, target: Target, status: int) -> None:
        target.failed = True
        if self.walk.goal.is_optional:
            target.failed_quietly = True
        else:
            self.status = max(self.status, status)
            self.walk.is_stopped |= status == FAILED and not self.options.keep_going

    def give_up(self, target: Target) -> None:
        """Fail a target because one of its prerequisites has failed."""
        options = self.options
        target.failed, target.failed_quietly = True, self.walk.goal.is_optional
        is_goal = (target.entry_of or target) is self.walk.goal.target
        if is_goal and options.keep_going and not (options.dry or options.question) and self.walk.goal.is_announced:
            self.printer.complain(f"Target '{target.name}' not remade because of errors.")

    def recall_failure(self, target: Target, parent: Target | None) -> None:
        """Report a failure that went unreported for an optional makefile, now that another goal needs the target."""
        if self.walk.goal.is_optional:
            return
        while True:
            target.failed_quietly = False
            cause = next((need for need, _ in target.edges if need.failed_quietly), None)
            if cause is None:
                break
            target, parent = cause, target
        self._no_rule(target, parent)

    def _no_rule(self, target: Target, parent: Target | None) -> None:
        if not self.walk.goal.is_optional:
            self.before_complaint(None)
            text = f"No rule to make target '{target.name}'" + (f", needed by '{parent.name}'" if parent else "")
            if not self.options.keep_going:
                raise MakeError(text)
            self.printer.complain(f"*** {text}.")
        self._fail(target, FAILED)
