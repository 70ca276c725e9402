"""What is done about a target that is out of date: its job, or what -n, -t and -q put in its place."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator

from pwflow.makefile import archives
from pwflow.makefile.building.held_output import HeldOutput
from pwflow.makefile.building.jobs import Job, Jobs, is_blank, is_recursive
from pwflow.makefile.building.marking import Marking
from pwflow.makefile.building.walk import Steps, Walk
from pwflow.makefile.options import Options
from pwflow.makefile.rules.database import Database
from pwflow.makefile.rules.files import Files
from pwflow.makefile.rules.targets import MISSING, NEWEST, Recipe, Target
from pwflow.makefile.voice import Stop, Voice

DONE, OUT_OF_DATE, FAILED = range(3)
"""Exit statuses."""


class Remaker:
    walk: Walk
    options: Options
    """Those that hold for the present goal."""
    before_complaint: Callable[[], object]
    rehearsed: dict[Target, str] | None = None
    """If set, it gets the reasons, and nothing is done."""

    def __init__(self, database: Database, files: Files, jobs: Jobs, voice: Voice, marking: Marking) -> None:
        self._database = database
        self._files = files
        self._jobs = jobs
        self._voice = voice
        self.marking = marking
        self.status = DONE
        self.intermediates: dict[Target, None] = {}
        """Those that have been made."""
        self.recipes_begun = 0
        self._begun: set[Target] = set()
        """The double-colon targets of which a recipe has been run."""

    def is_forced(self, target: Target) -> bool:
        return bool(target.recipe) and (self.options.always_make or self.marking.is_unfinished(target))

    def remake(
        self, target: Target, own: int, newer: Callable[[int], list[Target]], is_stale: Callable[[int], bool]
    ) -> Steps:
        """`newer` and `is_stale` compare the prerequisites with an mtime. `own` is the target's."""
        before, found_at, target.path = target.mtime, target.path, target.name
        target.was_made = True
        if target.recipe and self.rehearsed is not None:
            self.rehearsed[target.entry_of or target] = self._explain(target, newer(own))
            target.mtime = NEWEST
        elif target.recipe:
            while not (yield from self._make(target, target.recipe, newer(own), is_stale)):
                pass
        elif not target.is_target:
            self._no_rule(target, target.parent)
        elif before != MISSING and found_at != target.path:
            target.mtime = self._files.mtime_at(target.path)
        target.changed = target.mtime != before

    def _make(
        self, target: Target, recipe: Recipe, newer: list[Target], is_stale: Callable[[int], bool]
    ) -> Generator[Job, None, bool]:
        """Returns False if it has only waited for another recipe."""
        job = Job(target, recipe, self._explain(target, newer))
        if job.files and not (self.options.is_pretending or is_blank(recipe)):
            job.claim = self.marking.claim(job, recipe)  # already now, since the expansion may write to the target
            if not self.marking.acquire(job):
                job.must_wait = True
                yield job
                return False
            if not job.claim.is_redo and self._was_made_by_another(target, is_stale):
                self.marking.end(job, None)
                return True
        yield from self._follow(job, recipe, newer)
        return not job.must_wait

    def _was_made_by_another(self, target: Target, is_stale: Callable[[int], bool]) -> bool:
        """make judges by the mtime that it saw first, also where one of its own recipes has since made the file."""
        head = target.entry_of
        if target.phony or self.options.always_make or (head and (head in self._begun or not target.edges)):
            return False
        mtime = self._files.mtime_at(target.name)
        if mtime == MISSING or (mtime == target.mtime and not target.is_unfinished):
            return False
        if not (target.is_unfinished or target.examined_after == self.recipes_begun or self.marking.has_company()):
            return False
        target.mtime, target.is_unfinished = mtime, False
        return not is_stale(mtime)

    def await_maker(self, target: Target) -> Steps:
        """For an unfinished file that has no recipe here."""
        if self.rehearsed is not None or self.options.is_pretending:
            if self.options.touch and target.is_goal and not self.options.dry:
                self.marking.accept(target)
            return
        job = Job(target, Recipe([], None), "")
        job.claim = self.marking.claim(job, None)
        while self.marking.must_await_maker(job):
            job.must_wait = True
            yield job
        target.mtime, target.is_unfinished = self._files.mtime_at(target.path), None
        if self.marking.is_unfinished(target) and not self.walk.goal.is_optional:
            text = f"'{target.path}' is half written, since its recipe did not finish, and no rule here makes it"
            if not self.options.keep_going:
                raise Stop(f"{text}; make it again, or accept it with '-t {target.path}'")
            self._voice.complain(f"*** {text}.")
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

    def _follow(self, job: Job, recipe: Recipe, newer: list[Target]) -> Generator[Job, None, None]:
        options, goal, target = self.options, self.walk.goal, job.target
        job.is_optional = goal.is_optional
        self.recipes_begun += 1
        if target.entry_of:
            self._begun.add(target.entry_of)
        if options.touch and not any(map(is_recursive, recipe.lines)):
            target.siblings = None  # each is touched for itself
        for made in (target, *(target.siblings or ())):
            made.maker = made.maker if made is target else made.maker or target
            if (made.entry_of or made).intermediate:
                self.intermediates[made.entry_of or made] = None
        if options.holds_output:
            job.held = HeldOutput()
        if not options.touch or any(map(is_recursive, recipe.lines)):
            self._jobs.expand(job, recipe, newer, options)
        goal.has_run_commands |= bool(job.commands)
        if any(command.argv for command in job.commands):
            yield job
            self._files.recipes_run += 1
            if job.must_wait:
                return
        else:
            self._echo(job)
            self.marking.end(job, True)
        is_pretended = not job.is_all_recursive and options.is_pretending
        if not job.succeeded or (options.question and job.has_more):
            self._fail(target, OUT_OF_DATE if job.succeeded else FAILED)
        elif options.touch and is_pretended and not options.question and not target.phony:
            goal.has_run_commands = True
            self._touch(target, options)
        for made in job.files:
            made.path = made.name
            made.mtime = NEWEST if is_pretended else self._files.mtime_at(made.path)

    def _echo(self, job: Job) -> None:
        if job.held:
            job.held.release(self._voice)
        for command in job.commands:
            if command.echo is not None:
                self._voice.print(command.echo)
        job.succeeded = True

    def _touch(self, target: Target, options: Options) -> None:
        if not (options.silent or self._database.all_silent):
            self._voice.print(f"touch {target.name}")
        if options.dry:
            return
        try:
            if member := archives.split_member(target.name):
                if not archives.touch_member(*member):
                    raise OSError(0, f"there is no such member in '{member[0]}'")
            else:
                if not os.path.exists(target.name):
                    os.close(os.open(target.name, os.O_WRONLY | os.O_CREAT, 0o666))
                os.utime(target.name)
        except OSError as error:
            self._voice.complain(f"touch: open: {target.name}: {error.strerror}")
            self._fail(target, FAILED)
        else:
            self.marking.accept(target)

    def _fail(self, target: Target, status: int) -> None:
        target.failed = True
        if self.walk.goal.is_optional:
            target.failed_quietly = True
        else:
            self.status = max(self.status, status)
            self.walk.is_stopped |= status == FAILED and not self.options.keep_going

    def give_up(self, target: Target) -> None:
        """One of its prerequisites has failed."""
        options = self.options
        target.failed, target.failed_quietly = True, self.walk.goal.is_optional
        is_goal = (target.entry_of or target) is self.walk.goal.target
        if is_goal and options.keep_going and not (options.dry or options.question) and self.walk.goal.is_announced:
            self._voice.complain(f"Target '{target.name}' not remade because of errors.")

    def recall_failure(self, target: Target, parent: Target | None) -> None:
        """It failed for an optional makefile, and nothing was said. Now it may matter."""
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
            self.before_complaint()
            text = f"No rule to make target '{target.name}'" + (f", needed by '{parent.name}'" if parent else "")
            if not self.options.keep_going:
                raise Stop(text)
            self._voice.complain(f"*** {text}.")
        self._fail(target, FAILED)
