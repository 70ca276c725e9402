"""One make from start to end: its flags, its readings of the makefiles, and its exit status."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pwflow.frontends.makefile import loading
from pwflow.frontends.makefile.building.jobs import JobExpander, MakeJob
from pwflow.frontends.makefile.building.marking import TargetMarks
from pwflow.frontends.makefile.building.updating import FAILED, Goal, Remaker, Steps, Updater, Walk
from pwflow.frontends.makefile.context import MakeContext
from pwflow.frontends.makefile.loading import LoadedMakefiles
from pwflow.frontends.makefile.names import with_home, without_dot
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import MakeError, Printer
from pwflow.frontends.makefile.reading.reader import LARGEST_MAKEFILE, Makefile
from pwflow.frontends.makefile.rules.database import FINISHED, MISSING, NEWEST, OLDEST, UNVISITED, RuleDatabase, Target
from pwflow.frontends.makefile.rules.files import FileFinder
from pwflow.frontends.makefile.rules.implicit import ImplicitSearch

# Brings the makefiles up to date, and then the goals.


class Aborted(Exception):
    """The run cannot go on, and has said why."""


class MakeBuild:
    def __init__(self, context: MakeContext, loaded: LoadedMakefiles) -> None:
        self._context = context
        self._printer = printer = context.printer
        self._loaded = loaded
        self._options = loaded.options
        self._database = database = loaded.database
        self._files = files = FileFinder(database, loaded.expander, loaded.options.symlink_times)
        jobs = JobExpander(
            database, loaded.expander, loaded.scopes, context.program, context.level, context.has_cluster
        )
        marks = TargetMarks(context, database, files, may_tidy=not loaded.options.is_pretending)
        self.remaker = Remaker(database, files, jobs, printer, marks)
        self.remaker.before_complaint = self._name_missing_makefile
        self._search = ImplicitSearch(database, files, loaded.scopes, loaded.expander)
        self.updater = Updater(database, files, self._search, self.remaker, printer)
        self._unread: dict[Goal, Makefile] = {}
        for name in loaded.options.old_files:
            old = self._named(name)
            old.mtime, old.state = OLDEST, FINISHED

    def _named(self, name: str) -> Target:
        return self._database.enter(without_dot(with_home(name)))

    def has_rule(self, name: str) -> bool:
        """A rule that takes any name at all does not count."""
        target = self._named(name)
        if not (target.is_target or target.searched):
            self._search.find_recipe(target)
        return target.is_target and target.label != "%"

    def _assume_new(self) -> None:
        for name in self._options.new_files:
            self._named(name).mtime = NEWEST

    def remake_makefiles(self, is_first_reading: bool) -> bool:
        """Returns whether they have to be read again. -n, -t and -q hold only for those that are named as goals."""
        if is_first_reading:  # or there would be no end to it
            self._assume_new()
        for_goals = self._options.copy()
        for_goals.always_make &= is_first_reading
        real = for_goals.copy()
        real.dry = real.touch = real.question = False
        makefiles = {}
        for makefile in reversed(self._loaded.reader.makefiles):
            target = self._database.enter(makefile.name)
            if not any(entry.recipe and not entry.edges for entry in target.entries or ()):  # it would always run
                makefiles[Goal(target, False, makefile.optional)] = makefile
        self._unread = {
            goal: makefile for goal, makefile in makefiles.items() if makefile.problem and makefile.named_at
        }
        before = {goal: self._files.mtime_at(goal.target.name) for goal in makefiles}
        is_pretending = for_goals.is_pretending
        self._walk([goal for goal in makefiles if is_pretending and goal.target.is_goal], for_goals)
        self._walk(list(makefiles), real)
        has_changed = False
        for goal in makefiles:
            target = goal.target.alias or goal.target
            if target.failed and not goal.is_optional and not (is_pretending and target.is_goal):
                self._printer.complain(f"Failed to remake makefile '{target.name}'.")
            if (target.was_made and target.recipe) or target.maker or target.path != makefiles[goal].name:
                now = self._files.mtime_at(goal.target.name)
                has_changed |= now not in (before[goal], MISSING) and not (target.phony or target.failed_quietly)
        if not is_first_reading:
            self._assume_new()
        return has_changed

    def goals(self) -> list[Target]:
        return [self._named(name) for name in self._options.goals] or [
            self._database.enter(self._loaded.default_goal())
        ]

    def make_goals(self) -> int:
        self._walk([Goal(target) for target in self.goals()], self._options)
        if self.updater.saw_future:
            self._printer.complain("warning:  Clock skew detected.  Your build may be incomplete.")
        return self.remaker.status

    def rehearse(self) -> dict[Target, str]:
        """The targets whose recipes would run, each with the reason. No recipe is expanded."""
        reasons: dict[Target, str] = {}
        self.remaker.rehearsed = reasons
        self._walk([Goal(target, is_announced=False) for target in self.goals()], self._options)
        return reasons

    def _walk(self, goals: list[Goal], options: MakeOptions) -> None:
        loading.define_flags(self._loaded.variables, options, all_of_them=True)
        walk = Walk(goals, self._reach, self.updater.update)
        self.remaker.walk, self.remaker.options = walk, options
        if job := walk.next_job():
            from pwflow.frontends.makefile.running.runner import JobRunner

            runner = JobRunner(
                self._context, walk, options, self._database, self.remaker.marks, self._name_missing_makefile
            )
            runner.run(job)
            if runner.is_aborted:
                raise Aborted
        if walk.is_stopped and not goals[0].is_announced and not options.question:
            raise Aborted

    def _reach(self, goal: Goal) -> Steps:
        target = goal.target = self.updater.examine(goal.target) if goal.target.state == UNVISITED else goal.target
        target = target.alias or target
        if target.failed_quietly:
            self.remaker.recall_failure(target, None)
        if target.state == UNVISITED:
            yield target
        yield [target]
        is_silent = self._options.silent or self._database.all_silent or self._options.question
        if goal.is_announced and not (goal.has_run_commands or target.failed or is_silent):
            is_file = target.recipe and not target.phony
            self._printer.remark(
                f"'{target.path}' is up to date." if is_file else f"Nothing to be done for '{target.path}'."
            )

    def _name_missing_makefile(self, job: MakeJob | None = None) -> None:
        """That an included file is missing is worth saying only once it cannot be made."""
        makefile = self._unread.pop(job.frame.goal if job else self.remaker.walk.goal, None)
        if makefile:
            self._printer.complain(f"{makefile.name}: {makefile.problem}", makefile.named_at)


_MOST_READINGS = 1000


class Hooks(NamedTuple):
    """What the command line adds to a make's session."""

    check: Callable[[MakeBuild], object]
    """Is shown each reading of the makefiles, before anything is made."""
    describe: Callable[[LoadedMakefiles], str]
    """Returns the text that -p prints."""
    instead_of_goals: Callable[[LoadedMakefiles, MakeBuild], int] | None = None
    """Is called in place of making the goals, and returns the exit status."""


def make(context: MakeContext, options: MakeOptions, hooks: Hooks) -> int:
    """Run one make to its end, and return its exit status."""
    # Makefiles loop by recursive calls. Before 3.11 each Python call takes room on the C stack.
    sys.setrecursionlimit(200_000 if sys.version_info >= (3, 11) else 12_000)
    gc.disable()  # millions of objects, and next to no garbage
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, children have no status
    session = _Session(context, options, hooks)
    status, outcome = FAILED, "failed"
    try:
        status = session.run()
        outcome = "failed" if status else "done"
    except (MakeError, RecursionError) as error:
        context.printer.report(error)
    except Aborted:
        pass
    except KeyboardInterrupt:
        outcome = "interrupted"
        raise
    finally:
        session.end_reading(is_interrupted=outcome == "interrupted")
        context.close(outcome)
        context.printer.leave()
    if context.printer.lost_output:
        context.printer.complain("write error: stdout")
        return status or 1
    return status


class _Session:
    def __init__(self, context: MakeContext, options: MakeOptions, hooks: Hooks) -> None:
        self._context = context
        self._options = options
        self._hooks = hooks
        self._loaded: LoadedMakefiles | None = None
        self._build: MakeBuild | None = None

    def run(self) -> int:
        if self._options.files.count("-") > 1:
            raise MakeError("Makefile from standard input specified twice.")
        standard_input = b""
        if "-" in self._options.files:
            with open(0, "rb", closefd=False) as file:
                standard_input = file.read(LARGEST_MAKEFILE + 1)
        for restarts in range(_MOST_READINGS):
            self._loaded = loaded = LoadedMakefiles(self._context, self._options.copy(), restarts, standard_input)
            self._build = build = MakeBuild(self._context, loaded)
            self._hooks.check(build)
            if not build.remake_makefiles(is_first_reading=not restarts):
                instead = self._hooks.instead_of_goals
                return instead(loaded, build) if instead else build.make_goals()
            self.end_reading(is_interrupted=False)
            gc.collect()
        raise MakeError(f"the makefiles have been remade {_MOST_READINGS:,} times, and are still out of date")

    def end_reading(self, is_interrupted: bool) -> None:
        loaded, build, self._loaded, self._build = self._loaded, self._build, None, None
        if loaded and build and build.remaker.intermediates:
            printer = self._context.printer
            _remove_intermediates(build.remaker.intermediates, loaded.database, loaded.options, printer, is_interrupted)
        if loaded and loaded.options.print_database:
            self._context.printer.print(self._hooks.describe(loaded))


def _remove_intermediates(
    made: Iterable[Target], database: RuleDatabase, options: MakeOptions, printer: Printer, is_interrupted: bool
) -> None:
    if options.question or options.touch or database.all_secondary or (is_interrupted and options.dry):
        return
    removed = []
    for target in made:
        if target.precious or target.secondary or target.is_goal:
            continue
        try:
            if not options.dry:
                os.unlink(target.name)
        except FileNotFoundError:
            continue
        except OSError as error:
            printer.complain(f"unlink: {target.name}: {error.strerror}")
        removed.append(target.name)
    if is_interrupted:
        for name in removed:
            printer.complain(f"*** Deleting intermediate file '{name}'")
    elif removed and not (options.silent or database.all_silent):
        printer.print("rm " + " ".join(removed))
