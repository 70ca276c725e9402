"""Expands a target's recipe into a job: its commands and their environment."""

from __future__ import annotations

import os
import re
from functools import cache, partial
from shlex import join
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import Place, show_place
from pwflow.frontends.makefile import REQUESTS
from pwflow.frontends.makefile.commands import STANDARD_SHELL, Environment, arguments_for, isolated, leave_out_state
from pwflow.frontends.makefile.expansion import Scope
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import HeldOutput
from pwflow.frontends.makefile.rules.database import BUILT_IN, MISSING, MakeRecipe, Target
from pwflow.frontends.makefile.rules.scopes import AutomaticVariables, TargetScopes
from pwflow.frontends.makefile.text import after_reference, encode, logical_lines, to_system

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pwflow.config.settings import Override
    from pwflow.frontends.makefile.properties import RuleProperties
    from pwflow.state.claims import Claim

_PREFIXES = " \t@-+"
_ZIP = r"(?<![\w.-])zip(?![\w.-])([^;&|]*\s(?:-\w*[rR@]|--recurse))?"


class JobCommand(NamedTuple):
    """One line of an expanded recipe. `echo` is what to print before it runs."""

    echo: str | None
    argv: list[str]  # empty for a line that is only echoed
    may_fail: bool
    recursive: bool  # True if the command runs under -n, -t and -q too, and inherits the jobserver
    place: Place | None

    def describe(self, target: str) -> str:
        return f"[{show_place(self.place or BUILT_IN)}: {target}]"


class MakeJob:
    """One run of a target's recipe."""

    held: HeldOutput | None = None
    properties: RuleProperties | None = None
    environment: Environment
    given: list[str]  # the names in `environment` that a makefile or the command line has set
    values_used: dict[str, str]  # the variables that went into the commands, exported or not
    runs_make = is_all_recursive = False
    has_more = False  # True if -n, -t or -q keeps some of the commands from running
    is_optional = False  # True if the job is for an optional makefile, so that its failure is not reported
    succeeded = False
    frame: Any = None
    claim: Claim | None = None
    must_wait = False  # another recipe is writing a file, so the job is not run and its target is checked again

    def __init__(self, target: Target, recipe: MakeRecipe, reason: str) -> None:
        self.target = target
        self.place = recipe.place or BUILT_IN
        self.reason = reason
        self.commands: list[JobCommand] = []
        self.files = [made for made in (target, *(target.siblings or ())) if not made.phony]

    @property
    def credentials(self) -> dict[str, str]:
        """Those of `values_used` whose names suggest a secret."""
        return {to_system(name): to_system(value) for name, value in self.values_used.items() if _is_credential(name)}

    def secrets_in(self, text: str) -> dict[str, str]:
        """The makefile's values that the run log may have to mask in this text.

        A makefile may export hundreds of variables, and the log's own search for each is slow.
        """
        exported = {to_system(name): os.fsdecode(self.environment.get(encode(name), b"")) for name in self.given}
        values = exported | self.credentials
        return {name: value for name, value in values.items() if value.strip("'\"\\ ")[:3] in text}

    @property
    def by_hand(self) -> str:
        """The bare commands as shell text, for someone who wants to repeat them."""
        lines = [join(command.argv) + " || true" * command.may_fail for command in self.commands if command.argv]
        return to_system("\n".join(lines))

    @property
    def owners(self) -> list[Target]:
        """The targets that other rules name as a prerequisite when they need this job."""
        return [target.entry_of or target for target in (self.target, *(self.target.siblings or ()))]

    @property
    def needs(self) -> list[Target]:
        """The target's prerequisites, and theirs where one has no recipe."""
        found: dict[Target, None] = {}
        pending = [self.target]
        while pending:
            for need in pending.pop().needs:
                if need not in found:
                    found[need] = None
                    if need.recipe is None:
                        pending.append(need)
        return list(found)


class JobExpander:
    def __init__(self, scopes: TargetScopes, program: str, has_cluster: bool, overrides: Sequence[Override]) -> None:
        self._overrides = overrides
        self._database = scopes.database
        self._expander = scopes.expander
        self._scopes = scopes
        self._program = program
        self._has_cluster = has_cluster

    def properties(self, target: Target, recipe: MakeRecipe) -> RuleProperties | None:
        """What the `# pwflow:` comments ask for, with the variables that the recipe will see; then the settings."""
        comments = recipe.comments + (target.entry_of or target).comments
        if not (comments or self._overrides):
            return None
        from pwflow.frontends.makefile.properties import overriding_words, parse_properties, properties_from

        scope = Scope(AutomaticVariables(self._database, target), self._scopes.of(target))
        own = parse_properties(comments, partial(self._expander.expand_in, scope)) if comments else None
        words = overriding_words(self._overrides, target)
        return properties_from([*(own.words if own else ()), *words]) if words else own

    def expand(self, job: MakeJob, recipe: MakeRecipe, newer: list[Target], options: MakeOptions) -> None:
        """Fill in the job's commands and environment. `newer` is the value of `$?`."""
        expander, target = self._expander, job.target
        outer = expander.scope, expander.place, expander.printer.streams
        expander.scope = Scope(AutomaticVariables(self._database, target, newer), self._scopes.of(target))
        job.values_used = expander.values_used = {}
        if job.held:
            expander.printer.streams = job.held.streams
        try:
            lines = ["\n".join(recipe.lines)] if self._database.one_shell else recipe.lines
            expanded = []
            for number, line in enumerate(lines):
                expander.place = recipe.place_of(number)
                expanded.append(expander.expand(_joined_in_references(line) if "\\\n" in line else line))
            if options.shows("w") and not is_blank(recipe):
                expander.printer.print(f"{show_place(recipe.place or BUILT_IN)}: {_traced(target, newer)}")
            pairs = list(zip(lines, expanded, strict=True))
            job.is_all_recursive = all(is_recursive(line) or "+" in _prefixes(text) for line, text in pairs)
            for number, (line, text) in enumerate(pairs):
                if not (options.question and job.has_more):
                    expander.place = recipe.place_of(number)
                    self._add_commands(job, line, text, expander.place, options)
            if any(command.argv for command in job.commands):
                job.environment, job.given = expander.exports.environment()
                self._isolate_makes(job)
                if job.properties:  # such a job runs on a host, where a nested make has no cluster
                    job.environment.pop(REQUESTS.encode(), None)
                if any("zip" in text for text in expanded) and _only_fills_zips(expanded):
                    leave_out_state(job.environment, b"ZIPOPT")
        except BaseException:
            if job.held:
                job.held.release(expander.printer)
            raise
        finally:
            expander.scope, expander.place, expander.printer.streams = outer
            expander.values_used = None

    def _isolate_makes(self, job: MakeJob) -> None:
        """Shield nested makes from PYTHONPATH. A host may have its pwflow elsewhere, unless `$(MAKE)` is a path."""
        program = self._program
        is_path = program.startswith("/")
        if is_path or (job.runs_make and not (job.properties and self._has_cluster)):
            for number, command in enumerate(job.commands):
                if program in " ".join(command.argv):
                    job.commands[number] = command._replace(argv=isolated(command.argv, program, job.environment))

    def _add_commands(self, job: MakeJob, line: str, expanded: str, place: Place | None, options: MakeOptions) -> None:
        database, target, given_shell = self._database, job.target, self._expander.shell()
        runs_make = names_make(line)
        job.runs_make |= runs_make
        line_prefixes = _prefixes(line)
        has_several = "\n" in expanded and not database.one_shell
        for text in [text for text, _ in logical_lines(expanded)] if has_several else [expanded]:
            prefixes = line_prefixes + _prefixes(text)
            text = text.lstrip(_PREFIXES)
            if database.one_shell and given_shell.is_bourne:
                text = "\n".join(part.lstrip(_PREFIXES) for part, _ in logical_lines(text + "\n"))
            may_fail = "-" in prefixes or options.ignore_errors or database.all_ignore_errors or target.ignores_errors
            is_lenient = may_fail and database.posix and given_shell.flags == "-ec"
            shell = given_shell._replace(flags="-c") if is_lenient else given_shell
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
            is_shown = options.dry or options.shows("p") or not is_silent
            job.commands.append(JobCommand(text if is_shown else None, argv, may_fail, recursive, place))


@cache
def _is_credential(name: str) -> bool:
    from pwflow.state.runlog import SOUNDS_SECRET

    return bool(SOUNDS_SECRET.search(name))


def _only_fills_zips(lines: list[str]) -> bool:
    """Once it is told to leave something out, `zip` refuses any call that names no files, such as `zip -T`."""
    recursions = re.findall(_ZIP, ";".join(lines))
    return bool(recursions) and all(recursions)


def _traced(target: Target, newer: list[Target]) -> str:
    if target.phony or target.mtime == MISSING:
        reason = "target is .PHONY" if target.phony else "target does not exist"
    else:
        reason = " ".join([need.path for need in newer]) or "unknown reasons"
    return f"update target '{target.name}' due to: {reason}"


def names_make(line: str) -> bool:
    return "$(MAKE)" in line or "${MAKE}" in line


def is_blank(recipe: MakeRecipe) -> bool:
    return not "".join(recipe.lines).strip(_PREFIXES + "\n")


def is_recursive(line: str) -> bool:
    return names_make(line) or "+" in _prefixes(line)


def _prefixes(text: str) -> str:
    return text[: len(text) - len(text.lstrip(_PREFIXES))]


def _joined_in_references(line: str) -> str:
    """Remove the continuations within references, since the shell gets them but a function does not."""
    pieces, start = [], 0
    while found := re.compile(r"\$[({]").search(line, start):
        end = after_reference(line, found.start())
        inside = re.sub(r"(?:\s*(?<!\\)\\\n\s*)+", " ", line[found.start() : end])
        pieces += [line[start : found.start()], inside]
        start = end
    return "".join(pieces) + line[start:]
