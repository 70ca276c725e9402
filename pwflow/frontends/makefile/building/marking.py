"""Applies the marks of `state/claims.py` to targets and jobs, so that no half-written file is trusted."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import TYPE_CHECKING
from zlib import crc32

from pwflow.frontends.makefile.building.jobs import MakeJob, names_make
from pwflow.frontends.makefile.names import split_member
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.database import MISSING, NEWEST, OLDEST, MakeRecipe, RuleDatabase, Target
from pwflow.frontends.makefile.rules.search import FileFinder
from pwflow.frontends.makefile.text import encode, from_system, to_system
from pwflow.state.unfinished import RUNNING, signature

if TYPE_CHECKING:
    from pwflow.frontends.makefile.context import MakeContext
    from pwflow.state.claims import ClaimEnding
    from pwflow.state.unfinished import MarkFields

_RUNS_A_MAKE = r"\$[({]MAKE[)}]|(?<![\w.-])(g?make|pwflow)(?![\w./-])"
_COPIERS = "cp|scp|rsync|rclone|sync|pax"
_READERS = f"{_COPIERS}|find|grep|du|tree|7z|7za|jar|bsdtar|zipfile|tarfile|docker|podman|mksquashfs|mkisofs|xorriso"
_PACKAGE = (
    r"\.(?:tar(?:\.\w+)?|t[gbx]z2?|zip|7z|whl|deb|rpm|iso)$|^(?:[sb]?dist(?:-\w+)?|tarball|package|archive|release)$"
)


@lru_cache(256)
def _describe(text: str) -> tuple[int, bool]:
    """A recipe's checksum, and whether it may run a make."""
    return crc32(encode(text)), bool(re.search(_RUNS_A_MAKE, text))


class TargetMarks:
    """The marks of one reading's targets. With `may_tidy`, the marks of repaired files are removed when found."""

    def __init__(self, context: MakeContext, database: RuleDatabase, files: FileFinder, may_tidy: bool) -> None:
        self._context = context
        self._unfinished = context.unfinished
        self._database = database
        self._files = files
        self._may_tidy = may_tidy
        self._suspended: dict[MakeJob, list[list[int] | None]] = {}
        self._announced: set[str] = set()
        self._reading_all: set[MakeJob] = set()  # the jobs that list, copy or pack the whole current folder

    def is_unfinished(self, target: Target, recipe: MakeRecipe | None = None) -> bool:
        """Call this after looking up the mtime: a recipe is marked before it writes, so none is then missed."""
        if target.is_unfinished is None:
            path, mtime = target.path, target.mtime or 0
            target.is_unfinished = (
                OLDEST < mtime < NEWEST
                and (self._unfinished.may_be_marked(path, mtime) or path in self._files.links)
                and self._has_marks(target, recipe or target.recipe)
            )
        return target.is_unfinished

    def _has_marks(self, target: Target, recipe: MakeRecipe | None) -> bool:
        found = False
        for mark in self._unfinished.marks(target.path, _describe("\n".join(recipe.lines))[0] if recipe else None):
            if not mark.is_repaired:
                found |= bool(recipe) or mark.is_touched
            elif self._may_tidy:
                self._context.claims.discard(mark)
        return found

    def has_seen_other_makes(self) -> bool:
        return self._context.claims.has_waited or self._unfinished.has_seen_other_makes

    def accept(self, target: Target) -> None:
        """Remove the marks of a target that -t has accepted."""
        for mark in self._unfinished.all_marks(target.name, self._unfinished.files_of(target.name)):
            if not mark.is_running:
                self._context.claims.discard(mark)

    def claim(self, job: MakeJob, recipe: MakeRecipe) -> bool:
        """Mark the job's files. Returns False if the job has to wait for another recipe."""
        text = "\n".join(recipe.lines)
        checksum, runs_make = _describe(text)
        fields: MarkFields = {"recipe": checksum}
        if runs_make:
            fields["runs_make"] = True
        if self._context.has_cluster and (job.properties or not names_make(text)):
            fields["record"] = f"{self._context.top} {os.path.abspath(to_system(job.target.name))}"
        job.claim = self._context.claims.new_claim([target.name for target in job.files], fields, self._is_kept)
        return self._acquire(job)

    def _is_kept(self, name: str) -> bool:
        """Whether the file stays in place for a redo. A folder that holds other targets is not one recipe's alone."""
        targets = self._database.targets
        if (name in targets and targets[name].precious) or split_member(name):
            return True
        if not os.path.isdir(name) or os.path.islink(name):
            return False
        inside = os.path.abspath(name) + "/"
        return any(
            other.is_target and os.path.abspath(other.name).startswith(inside) and os.path.lexists(other.name)
            for other in targets.values()
        )

    def _acquire(self, job: MakeJob) -> bool:
        assert job.claim
        try:
            return self._context.claims.acquire(job.claim, lambda: _is_only_a_name(job.target))
        except OSError as error:
            self._context.claims.end(job.claim, "withdrawn")
            text = f"cannot note in {RUNNING}/ that '{job.target.name}' is being made: {error.strerror}"
            if error.filename and RUNNING not in str(error.filename):
                text = f"cannot clear away the half-written '{job.target.name}': {error.strerror}"
            raise MakeError(text) from None

    def must_await_maker(self, job: MakeJob) -> bool:
        """Whether another make's recipe is writing the job's target, for which this make has no recipe."""
        job.claim = job.claim or self._context.claims.new_claim([job.target.path], {}, self._is_kept)
        return self._context.claims.must_await_maker(job.claim)

    def may_try_again(self, job: MakeJob) -> bool:
        """Whether a job's wait is over. If it is not, the reason is printed once."""
        assert job.claim
        if self._context.claims.may_try_again(job.claim):
            return True
        mark = job.claim.blocker
        if mark and mark.owner and mark.path not in self._announced:
            self._announced.add(mark.path)
            maker = f"pid {mark.owner.pid} on {mark.owner.host}"
            if mark.is_running:
                text = f"which {maker} is making"
            else:
                text = f"whose recipe may still be running on {mark.fields.get('host') or mark.owner.host}"
            self._context.printer.complain(f"waiting for '{job.target.name}', {from_system(text)}")
        return False

    def suspend(self, job: MakeJob) -> None:
        """Give up the claim of a job that has to wait for a slot."""
        if job.claim and job.claim.marks:
            self._context.claims.end(job.claim, "withdrawn")
            self._suspended[job] = list(map(signature, job.claim.names))

    def may_start(self, job: MakeJob) -> bool:
        """Take a suspended job's claim again. Returns False if another make is at work on its files, or has been.

        For a job that reads the whole current folder, the marks are first taken out of it.
        """
        here = self._unfinished.here
        if not (self._may_tidy and _may_read_all(job, here)):
            return self._resume(job)
        self._context.claims.keep_out()
        self.suspend(job)
        if may_start := self._resume(job):
            self._reading_all.add(job)
            self._context.claims.tidy(here)
        elif not self._reading_all:
            self._context.claims.come_back()
        return may_start

    def _resume(self, job: MakeJob) -> bool:
        before = self._suspended.pop(job, None)
        if before is None or job.claim is None:
            return True
        if not self._acquire(job):
            return False
        if job.claim.is_redo or before == list(map(signature, job.claim.names)) or not self.has_seen_other_makes():
            return True
        self.end(job, "withdrawn")
        return False

    def start(self, job: MakeJob, is_here: bool) -> str:
        """Note that the job starts, on this machine or on a host. Returns the tag for its PWFLOW_MARK."""
        if self._context.has_claims:
            self._context.claims.vacate()
        if job.claim is None:
            return self._unfinished.new_tag()
        self._context.claims.start(job.claim, is_here)
        return job.claim.tag

    def end(self, job: MakeJob, ending: ClaimEnding) -> None:
        if job.claim:
            self._context.claims.end(job.claim, ending)
        if job in self._reading_all:
            self._reading_all.remove(job)
            if not self._reading_all:
                self._context.claims.come_back()


def _may_read_all(job: MakeJob, folder: str) -> bool:
    """Whether a job may read the whole folder. A target such as `dist` shows that even for an unknown program."""
    is_package = re.search(_PACKAGE, job.target.name) and not job.runs_make
    return bool(is_package) or any(_reads_all(" ".join(each.argv), folder) for each in job.commands)


def _reads_all(command: str, folder: str) -> bool:
    """Whether the command gives the current folder to a program that reads whole trees."""
    for found in re.finditer(rf"\b({_READERS}) ((?:\\\n|[^;&|>\n])*)", command):
        words = [word.strip("'\")").rstrip("/.") for word in found[2].split()]
        sources = words[:-1] if found[1] in _COPIERS.split("|") else words
        is_implied = found[1] == "find" and found[2].lstrip()[:1] in ("", "-")
        if is_implied or not {"", "$PWD", "${PWD}", "$(pwd", from_system(folder)}.isdisjoint(sources):
            return True
    return False


def _is_only_a_name(target: Target) -> bool:
    """Whether the target seems to be no file. An undeclared phony goal such as `clean` has to work on a full disk."""
    text = "\n".join(target.recipe.lines if target.recipe else ())
    is_named = re.search(r"\$[({]?[@*]", text) or re.search(r"[./]", target.name) or target.name in text
    return target.mtime == MISSING and not is_named
