"""One reading of the makefiles, from the preset variables to the closed database."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pwflow.frontends.makefile import USUAL_NAMES, presets
from pwflow.frontends.makefile.building.jobs import HeldOutput
from pwflow.frontends.makefile.context import Context
from pwflow.frontends.makefile.language.control_functions import CONTROL_FUNCTIONS
from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.system_functions import SYSTEM_FUNCTIONS
from pwflow.frontends.makefile.language.text_functions import TEXT_FUNCTIONS
from pwflow.frontends.makefile.language.variables import DEFAULT, Variables
from pwflow.frontends.makefile.options import Options
from pwflow.frontends.makefile.reading.reader import Makefile, Reader
from pwflow.frontends.makefile.rules import builtin
from pwflow.frontends.makefile.rules.closing import close
from pwflow.frontends.makefile.rules.database import Database
from pwflow.frontends.makefile.rules.scopes import Scopes
from pwflow.frontends.makefile.text import from_system, split_names, with_home, without_dot
from pwflow.frontends.makefile.voice import Stop, Voice

_FUNCTIONS = TEXT_FUNCTIONS | CONTROL_FUNCTIONS | SYSTEM_FUNCTIONS
_SYSTEM_FOLDERS = ("/usr/local/include", "/usr/include")
STANDARD_INPUT = "/dev/stdin"


class Loaded:
    def __init__(self, context: Context, options: Options, restarts: int, standard_input: bytes) -> None:
        """The makefiles may add to `options`."""
        self.options = options
        self.variables = variables = Variables(options.environment_overrides)
        self.expander = expander = Expander(variables, _FUNCTIONS, context.voice)
        self.database = database = Database()
        self.scopes = Scopes(database, expander)
        folders = [with_home(folder).rstrip("/") or "/" for folder in (*options.include_folders, *_SYSTEM_FOLDERS)]
        folders = list(filter(os.path.isdir, folders))
        self.reader = Reader(database, expander, folders)
        expander.warn_undefined = options.warn_undefined
        presets.undo_locale_coercion()
        presets.define_presets(variables, context.program, context.level, restarts, folders)
        self._given = presets.define_from_command_line(expander, options.assignments)
        presets.define_overrides(variables, self._given, options.evaluations)
        if "" in options.goals:
            raise Stop("empty string invalid as file name")
        if options.goals:
            variables.define("MAKECMDGOALS", " ".join(map(without_dot, options.goals)), DEFAULT)
        for goal in options.goals:
            database.enter(without_dot(with_home(goal))).is_goal = True
        presets.define_flags(variables, options, all_of_them=False)
        presets.define_builtins(variables, options)
        if not options.no_rules:
            builtin.add_suffix_rules(database)
        with _output_in_one_piece(context.voice, options):
            self._read(standard_input)
        self._take_flags_from_makefiles(context)
        close(database, expander, self.scopes, builtin_rules=not options.no_rules)

    def _read(self, standard_input: bytes) -> None:
        reader, options = self.reader, self.options
        for text in options.evaluations:
            reader.evaluate(text)
        for name in self.expander.value("MAKEFILES").split():
            reader.include(with_home(name), optional=True, sets_default=False)
        usual = [name for name in USUAL_NAMES if name in os.listdir(".")][:1] if not options.files else []
        for name in options.files or usual:
            if name == "-":
                reader.read_file(STANDARD_INPUT, standard_input)
            elif problem := reader.include(with_home(name), optional=False, search=False).problem:
                self.expander.voice.complain(f"{name}: {problem}")
        if not (options.files or usual):
            reader.makefiles += [Makefile(name, True, None, "missing") for name in reversed(USUAL_NAMES)]

    def _take_flags_from_makefiles(self, context: Context) -> None:
        options, variables, expander = self.options, self.variables, self.expander
        before = options.copy()
        options.assignments, options.evaluations, options.jobs = [], [], None
        for name in ("GNUMAKEFLAGS", "MAKEFLAGS"):
            options.take_variable(expander.value(name) if expander.lookup(name) else "")
        presets.define_from_command_line(expander, options.assignments)
        if options.jobs is None or context.has_own_jobs:
            options.jobs = before.jobs
        options.jobserver = before.jobserver
        context.settle_jobs(options)
        expander.warn_undefined = options.warn_undefined
        if options.no_variables and not before.no_variables:
            for name in builtin.VARIABLES:
                variables.undefine(name, DEFAULT)
        if options.no_rules and not before.no_rules:
            variables.define("SUFFIXES", "", DEFAULT)
            suffixes = self.database.enter(".SUFFIXES")
            suffixes.edges = suffixes.edges if suffixes.is_target else []
        if options.print_directory:  # a makefile's --no-print-directory holds only for the makes below
            context.voice.directory = from_system(os.getcwd())
        context.voice.announces_each_piece = options.holds_output and options.output_sync != "recurse"

    def default_goal(self) -> str:
        names = split_names(self.expander.value(".DEFAULT_GOAL"), wildcards=False)
        whole = self.expander.value(".DEFAULT_GOAL")
        if whole in self.database.targets:
            return whole
        if len(names) > 1:
            raise Stop(".DEFAULT_GOAL contains more than one target")
        if not names:
            has_makefile = self.expander.value("MAKEFILE_LIST")
            raise Stop("No targets" if has_makefile else "No targets specified and no makefile found")
        return names[0]


@contextmanager
def _output_in_one_piece(voice: Voice, options: Options) -> Iterator[None]:
    held = HeldOutput() if options.output_sync in ("line", "target") else None
    if held:
        voice.streams, voice.announces_each_piece = held.streams, True
    try:
        yield
    finally:
        if held:
            voice.streams = (1, 2)
            held.release(voice)
