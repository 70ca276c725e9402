"""One make from start to end: it reads the makefiles, remakes them until they are up to date, and makes the goals."""

from __future__ import annotations

import errno
import gc
import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from pwflow.frontends.makefile import loading
from pwflow.frontends.makefile.building.jobs import JobExpander, MakeJob, is_blank, names_make
from pwflow.frontends.makefile.building.marking import TargetMarks
from pwflow.frontends.makefile.building.updating import FAILED, Goal, Remaker, Steps, Updater, Walk
from pwflow.frontends.makefile.context import MakeContext
from pwflow.frontends.makefile.loading import LoadedMakefiles
from pwflow.frontends.makefile.names import with_home, without_dot
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.reader import LARGEST_MAKEFILE, Makefile
from pwflow.frontends.makefile.rules.database import FINISHED, MISSING, NEWEST, NORMAL, OLDEST, UNVISITED, Target
from pwflow.frontends.makefile.rules.search import FileFinder, ImplicitSearch

if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the wrapper's enums would cost each forked make page faults

_MOST_READINGS = 1000


class Hooks(NamedTuple):
    """What the command line adds to a make's session."""

    check: Callable[[MakeBuild], object]  # is shown each reading of the makefiles, before anything is made
    describe: Callable[[LoadedMakefiles], str]  # returns the text that -p prints
    instead_of_goals: Callable[[MakeBuild], int] | None = None  # returns the exit status


def make(context: MakeContext, options: MakeOptions, hooks: Hooks) -> int:
    """Run one make to its end, and return its exit status."""
    # Makefiles loop by recursive calls. Before 3.11 each Python call takes room on the C stack.
    sys.setrecursionlimit(200_000 if sys.version_info >= (3, 11) else 12_000)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, children have no status
    status, outcome, build = FAILED, "failed", None
    try:
        standard_input = _read_standard_input(options)
        for restarts in range(_MOST_READINGS):
            build = MakeBuild(context, LoadedMakefiles(context, options.copy(), restarts, standard_input))
            hooks.check(build)
            if not build.remake_makefiles(is_first_reading=not restarts):
                break
            build.close(hooks, is_interrupted=False)
            build = None
            gc.collect()
        if build is None:
            raise MakeError(f"the makefiles have been remade {_MOST_READINGS:,} times, and are still out of date")
        status = hooks.instead_of_goals(build) if hooks.instead_of_goals else build.make_goals()
        outcome = "failed" if status else "done"
    except (MakeError, RecursionError) as error:
        context.printer.report(error)
    except _Aborted:
        pass
    except KeyboardInterrupt:
        outcome = "interrupted"
        raise
    finally:
        if build:
            build.close(hooks, is_interrupted=outcome == "interrupted")
        context.close(outcome)
        context.printer.leave()
    return context.printer.final_status(status)


def _read_standard_input(options: MakeOptions) -> bytes:
    """The makefile of `-f -`, which is kept for every reading."""
    if options.files.count("-") > 1:
        raise MakeError("Makefile from standard input specified twice")
    if "-" not in options.files:
        return b""
    with open(0, "rb", closefd=False) as file:
        return file.read(LARGEST_MAKEFILE + 1)


class _Aborted(Exception):
    """The make cannot go on, and the reason has been printed."""


class MakeBuild:
    """The building of targets from one reading of the makefiles."""

    def __init__(self, context: MakeContext, loaded: LoadedMakefiles) -> None:
        self._context = context
        self._printer = printer = context.printer
        self.loaded = loaded
        self._options = loaded.options
        self._database = database = loaded.database
        self._files = files = FileFinder(database, loaded.expander, loaded.options.symlink_times)
        jobs = JobExpander(loaded.scopes, context.program, context.has_cluster, context.settings.rules)
        marks = TargetMarks(context, database, files, may_tidy=not loaded.options.is_pretending)
        self.remaker = Remaker(database, files, jobs, printer, marks)
        self.remaker.before_complaint = self._name_missing_makefile
        self._search = ImplicitSearch(files, loaded.scopes)
        self.updater = Updater(self.remaker, self._search)
        self._unread: dict[Goal, Makefile] = {}
        for name in loaded.options.old_files:
            old = self._named(name)
            old.mtime, old.state = OLDEST, FINISHED

    def _named(self, name: str) -> Target:
        return self._database.enter(without_dot(with_home(name)))

    def has_rule(self, name: str) -> bool:
        """Whether a rule makes this name. A rule that matches any name at all does not count."""
        target = self._named(name)
        if not (target.is_target or target.searched):
            self._search.find_recipe(target)
        return target.is_target and target.label != "%"

    def _assume_new(self) -> None:
        for name in self._options.new_files:
            self._named(name).mtime = NEWEST

    def remake_makefiles(self, is_first_reading: bool) -> bool:
        """Returns whether the makefiles must be read again. -n, -t and -q hold only for those that are goals too."""
        if is_first_reading:  # in later readings, a makefile that depends on a -W file would be remade for ever
            self._assume_new()
        if self._options.shows("b"):
            self._printer.print("Updating makefiles....")
        for_goals = self._options.copy()
        for_goals.always_make &= is_first_reading
        real = for_goals.copy()
        real.dry = real.touch = real.question = False
        makefiles, is_lost = {}, False
        for makefile in self.loaded.reader.makefiles:
            target = self._database.enter(makefile.name)
            is_always_remade = any(entry.recipe and not entry.edges for entry in target.entries or ())
            if not (is_always_remade or target.phony):
                makefiles[Goal(target, is_announced=False, is_optional=makefile.optional)] = makefile
                if makefile.problem == os.strerror(errno.EACCES):  # one that cannot be read is as good as missing
                    target.mtime = MISSING
            elif makefile.problem and not makefile.optional:
                self._printer.complain(f"{makefile.name}: {makefile.problem}", makefile.named_at)
                is_lost = True
        self._unread = {goal: file for goal, file in makefiles.items() if file.problem and file.named_at}
        before = {goal: MISSING if it.problem else self._files.mtime_at(it.name) for goal, it in makefiles.items()}
        is_pretending = for_goals.is_pretending
        self._walk([goal for goal in makefiles if is_pretending and goal.target.is_goal], for_goals)
        self._walk(list(makefiles), real)
        has_changed = False
        for goal in makefiles:
            target = goal.target.alias or goal.target
            if target.failed and not goal.is_optional and not (is_pretending and target.is_goal):
                self._printer.complain(f"Failed to remake makefile '{target.name}'.", makefiles[goal].named_at)
                is_lost = True
            if (target.was_made and target.recipe) or target.maker or target.path != makefiles[goal].name:
                now = self._files.mtime_at(goal.target.name)
                has_changed |= now not in (before[goal], MISSING) and not target.failed_quietly
        if is_lost and not has_changed:
            raise _Aborted
        if not is_first_reading:
            self._assume_new()
        return has_changed

    def goals(self) -> list[Target]:
        return [self._named(name) for name in self._options.goals] or [self._database.enter(self.loaded.default_goal())]

    def make_goals(self) -> int:
        if self._context.settings.rules and not self._printer.level:  # a nested make may have other targets
            from pwflow.frontends.makefile.properties import check_overrides

            check_overrides(self._context.settings.rules, self._database)
        if self._options.shows("b"):
            self._printer.print("Updating goal targets....")
        self.remaker.options = self._options
        goals = self.updater.in_order(Target(""), [(target, NORMAL) for target in self.goals()])
        self._walk([Goal(target) for target, _ in goals], self._options)
        if self.updater.saw_future:
            self._printer.complain("warning:  Clock skew detected.  Your build may be incomplete.")
        return self.remaker.status

    def list_stale(self) -> dict[Target, str]:
        """The targets whose recipes would run, each with the reason. No recipe is expanded."""
        reasons: dict[Target, str] = {}
        self.remaker.stale_reasons = reasons
        self._walk([Goal(target, is_announced=False) for target in self.goals()], self._options)
        return reasons

    def _count_ahead(self) -> int:
        """The recipes that run or may still have to. This starts the walk anew, so only a fork may call it."""
        for named in self._database.targets.values():
            for target in (named, *(named.entries or ())):
                if target.state != FINISHED:
                    target.state, target.is_open, target.waiters, target.probe = UNVISITED, False, None, None
        runs = set()
        for target in self.list_stale():
            if target.recipe and not is_blank(target.recipe):
                if self._context.has_cluster and any(map(names_make, target.recipe.lines)):
                    raise LookupError("what a nested make will run is not known")
                runs.add(frozenset((target, *(target.siblings or ()))))
        return len(runs)

    def _walk(self, goals: list[Goal], options: MakeOptions) -> None:
        loading.define_flags(self.loaded.variables, options)
        walk = Walk(goals, self._reach, self.updater.update)
        self.remaker.walk, self.remaker.options = walk, options
        if job := walk.next_job():
            from pwflow.frontends.makefile.running.runner import JobRunner

            runner = JobRunner(self._context, self.remaker)
            # A second expansion may run commands, which must not run twice.
            if goals[0].is_announced and not self._database.second_expansion:
                runner.count_later(self._count_ahead)
            runner.run(job)
            if runner.is_aborted:
                raise _Aborted
        if walk.is_stopped and not goals[0].is_announced and not options.question:
            raise _Aborted

    def _reach(self, goal: Goal) -> Steps:
        """The steps for one goal: update its target, and say so if there was nothing to do."""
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
            text = f"'{target.path}' is up to date." if is_file else f"Nothing to be done for '{target.path}'."
            self._printer.remark(text)

    def _name_missing_makefile(self, job: MakeJob | None = None) -> None:
        """Report that an included file is missing, now that it has turned out that it cannot be made."""
        makefile = self._unread.pop(job.frame.goal if job else self.remaker.walk.goal, None)
        if makefile:
            self._printer.complain(f"{makefile.name}: {makefile.problem}", makefile.named_at)

    def close(self, hooks: Hooks, is_interrupted: bool) -> None:
        self._remove_intermediates(is_interrupted)
        if self._options.print_database:
            self._printer.print(hooks.describe(self.loaded))

    @cached_property
    def _has_rival(self) -> bool:
        """Whether another make is going in this folder, besides the one that this is, or is nested in."""
        from pwflow.state.runs import going_runs

        return not self._options.dry and len(going_runs()) > 1

    def _remove_intermediates(self, is_interrupted: bool) -> None:
        options, database, printer = self._options, self._database, self._printer
        if options.question or options.touch or database.all_secondary or (is_interrupted and options.dry):
            return
        removed = []
        for target in self.remaker.intermediates:
            if target.precious or target.secondary or target.is_goal or not target.intermediate:
                continue
            if self._has_rival:
                printer.complain(f"keeping intermediate file '{target.name}', which another make here may need")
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
