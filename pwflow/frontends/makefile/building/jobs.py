"""Expands a target's recipe into the commands of a job."""

from __future__ import annotations

import fcntl
import os
import re
from contextlib import suppress
from functools import cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import Place, show_place
from pwflow.frontends.makefile.building.exports import Environment, Exports
from pwflow.frontends.makefile.building.isolation import isolated
from pwflow.frontends.makefile.commands import STANDARD_SHELL, arguments_for
from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.system_functions import shell_of
from pwflow.frontends.makefile.language.variables import Scope
from pwflow.frontends.makefile.options import Options
from pwflow.frontends.makefile.reading.lines import logical_lines
from pwflow.frontends.makefile.rules.database import BUILT_IN, Database, Recipe, Target
from pwflow.frontends.makefile.rules.scopes import Automatic, Scopes
from pwflow.frontends.makefile.text import after_reference, encode, to_system
from pwflow.frontends.makefile.voice import Voice

if TYPE_CHECKING:
    from pwflow.frontends.makefile.context import Context
    from pwflow.state.claims import Claim


# For -O: a job's output waits in temporary files, and comes out in one piece.


class HeldOutput:
    """Its files are open only from the use of `streams` to `release`, since a job is remembered long after its end."""

    def __init__(self) -> None:
        self._files: list[IO[bytes]] = []

    @property
    def streams(self) -> tuple[int, int]:
        if not self._files:
            import tempfile

            # Where both streams lead to one place, their lines keep their order.
            for _ in range(1 if os.path.sameopenfile(1, 2) else 2):
                self._files.append(tempfile.TemporaryFile("a+b", buffering=0))
                fcntl.fcntl(self._files[-1], fcntl.F_SETFL, os.O_APPEND)
        return self._files[0].fileno(), self._files[-1].fileno()

    def release(self, voice: Voice) -> None:
        if any(os.fstat(file.fileno()).st_size for file in self._files):
            self._show(voice)
        while self._files:
            self._files.pop().close()

    def _show(self, voice: Voice) -> None:
        directory = voice.directory if voice.announces_each_piece else None
        _lock(fcntl.LOCK_EX)
        if directory:
            voice.announce("Entering", directory)
        for fd, file in enumerate(self._files, 1):
            file.seek(0)
            while data := file.read(1 << 16):
                voice.write(fd, data)
        if directory:
            voice.announce("Leaving", directory)
        _lock(fcntl.LOCK_UN)


def _lock(how: int) -> None:
    """Makes of every kind that share an output take turns by a lock on its first byte."""
    with suppress(OSError):
        fcntl.lockf(1, how, 1)


_PREFIXES = " \t@-+"


class Command(NamedTuple):
    echo: str | None
    argv: list[str]
    """Empty if it is only to be echoed."""
    may_fail: bool
    recursive: bool
    """It runs under -n, -t and -q too, and is let into the jobserver."""
    place: Place | None

    def describe(self, target: str) -> str:
        return f"[{show_place(self.place or BUILT_IN)}: {target}]"


class Job:
    held: HeldOutput | None = None
    environment: Environment
    given: list[str]
    """The names in `environment` that a makefile or the command line has set."""
    credentials: dict[str, str]
    """The variables that went into its commands, exported or not, and whose names speak of a secret."""
    runs_make = is_all_recursive = False
    has_more = False
    """-n, -t or -q keeps some of its commands from running."""
    is_optional = False
    """It is for a makefile that may as well be missing, so its failure goes unmentioned."""
    succeeded = False
    frame: Any = None
    claim: Claim | None = None
    must_wait = False
    """Another recipe is at work on one of its files. It is not run, and its target is judged anew after the wait."""

    def __init__(self, target: Target, recipe: Recipe, reason: str) -> None:
        self.target = target
        self.properties = (target.entry_of or target).properties or recipe.properties
        self.place = recipe.place or BUILT_IN
        self.reason = reason
        self.commands: list[Command] = []

    @property
    def secrets(self) -> dict[str, str]:
        """What the run log is not to show, beside the inherited environment."""
        exported = {to_system(name): os.fsdecode(self.environment.get(encode(name), b"")) for name in self.given}
        return exported | self.credentials

    @property
    def files(self) -> list[Target]:
        return [target for target in (self.target, *(self.target.siblings or ())) if not target.phony]

    @property
    def owners(self) -> list[Target]:
        """What others name as a prerequisite when they need this job."""
        return [target.entry_of or target for target in (self.target, *(self.target.siblings or ()))]

    @property
    def needs(self) -> list[Target]:
        """Its prerequisites, and theirs where one only groups others."""
        found: dict[Target, None] = {}
        pending = [self.target]
        while pending:
            for need, _ in pending.pop().edges:
                need = need.alias or need
                if need not in found:
                    found[need] = None
                    if need.recipe is None:
                        pending.append(need)
        return list(found)


class Jobs:
    def __init__(self, database: Database, expander: Expander, scopes: Scopes, context: Context) -> None:
        self._database = database
        self._expander = expander
        self._scopes = scopes
        self._exports = Exports(expander, context.level)
        self._context = context

    def expand(self, job: Job, recipe: Recipe, newer: list[Target], options: Options) -> None:
        expander, target = self._expander, job.target
        outer = expander.scope, expander.place, expander.voice.streams
        expander.scope = Scope(Automatic(self._database, target, newer), self._scopes.of(target))
        used = expander.values_used = {}
        if job.held:
            expander.voice.streams = job.held.streams
        try:
            lines = ["\n".join(recipe.lines)] if self._database.one_shell else recipe.lines
            expanded = []
            for number, line in enumerate(lines):
                expander.place = recipe.place_of(number)
                expanded.append(expander.expand(_joined_in_references(line) if "\\\n" in line else line))
            if (options.trace or options.debug) and not is_blank(recipe):
                expander.voice.print(f"{show_place(recipe.place or BUILT_IN)}: {_traced(target, newer)}")
            job.is_all_recursive = all(
                is_recursive(a) or "+" in _prefixes(b) for a, b in zip(lines, expanded, strict=True)
            )
            for number, (line, text) in enumerate(zip(lines, expanded, strict=True)):
                if not (options.question and job.has_more):
                    expander.place = recipe.place_of(number)
                    self._add_commands(job, line, text, expander.place, options)
            if any(command.argv for command in job.commands):
                job.environment, job.given = self._exports.environment()
                job.credentials = {to_system(name): to_system(used[name]) for name in used if _is_credential(name)}
                self._isolate_makes(job)
        except BaseException:
            if job.held:
                job.held.release(expander.voice)
            raise
        finally:
            expander.scope, expander.place, expander.voice.streams = outer
            expander.values_used = None

    def _isolate_makes(self, job: Job) -> None:
        """A host may have its pwflow elsewhere, unless `$(MAKE)` is a path."""
        program = self._context.program
        is_path = program.startswith("/")
        if is_path or (job.runs_make and not (job.properties and self._context.has_cluster)):
            for number, command in enumerate(job.commands):
                if program in " ".join(command.argv):
                    job.commands[number] = command._replace(argv=isolated(command.argv, program, job.environment))

    def _add_commands(self, job: Job, line: str, expanded: str, place: Place | None, options: Options) -> None:
        database, target, shell = self._database, job.target, shell_of(self._expander)
        runs_make = names_make(line)
        job.runs_make |= runs_make
        line_prefixes = _prefixes(line)
        if "\n" in expanded and not database.one_shell:
            texts = [text for text, _ in logical_lines(expanded)]
        else:
            texts = [expanded]
        for text in texts:
            prefixes = line_prefixes + _prefixes(text)
            text = text.lstrip(_PREFIXES)
            if database.one_shell and shell.is_bourne:
                text = "\n".join(part.lstrip(_PREFIXES) for part, _ in logical_lines(text + "\n"))
            argv = shell.running(text) if database.one_shell and text else arguments_for(text, shell)
            recursive = runs_make or "+" in prefixes
            if not argv:
                continue
            if not recursive and options.is_pretending:
                job.has_more, argv = True, []
                if options.question:
                    return
                if options.touch:
                    continue
            elif argv[1:] == [shell.flags, ":"] and shell.program == STANDARD_SHELL:
                argv = []
            is_silent = "@" in prefixes or options.silent or database.all_silent or target.silent
            is_shown = options.dry or options.trace or not is_silent
            may_fail = "-" in prefixes or options.ignore_errors or database.all_ignore_errors or target.ignores_errors
            job.commands.append(Command(text if is_shown else None, argv, may_fail, recursive, place))


@cache
def _is_credential(name: str) -> bool:
    from pwflow.state.runlog import SOUNDS_SECRET

    return bool(SOUNDS_SECRET.search(name))


def _traced(target: Target, newer: list[Target]) -> str:
    if not newer:
        return f"target '{target.name}' does not exist"
    return f"update target '{target.name}' due to: " + " ".join([need.path for need in newer])


def names_make(line: str) -> bool:
    return "$(MAKE)" in line or "${MAKE}" in line


def is_blank(recipe: Recipe) -> bool:
    return not "".join(recipe.lines).strip(_PREFIXES + "\n")


def is_recursive(line: str) -> bool:
    return names_make(line) or "+" in _prefixes(line)


def _prefixes(text: str) -> str:
    return text[: len(text) - len(text.lstrip(_PREFIXES))]


def _joined_in_references(line: str) -> str:
    """The shell gets a recipe's continuations, but a function does not."""
    pieces, start = [], 0
    while found := re.compile(r"\$[({]").search(line, start):
        end = after_reference(line, found.start())
        inside = re.sub(r"(?:\s*(?<!\\)\\\n\s*)+", " ", line[found.start() : end])
        pieces += [line[start : found.start()], inside]
        start = end
    return "".join(pieces) + line[start:]
