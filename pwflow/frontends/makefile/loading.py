"""One reading of the makefiles: it presets the variables, reads the files, and closes the database for building."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pwflow.frontends.makefile import MAKE_VERSION, USUAL_NAMES
from pwflow.frontends.makefile.commands import STANDARD_SHELL, inherited_environment
from pwflow.frontends.makefile.context import MakeContext
from pwflow.frontends.makefile.expansion import Expander, GlobalVariables, Origin, Variable, parse_assignment
from pwflow.frontends.makefile.functions import FUNCTIONS
from pwflow.frontends.makefile.names import split_names, with_home, without_dot
from pwflow.frontends.makefile.options import MakeOptions, escaped
from pwflow.frontends.makefile.output import HeldOutput, MakeError, Printer
from pwflow.frontends.makefile.reader import Makefile, MakefileReader
from pwflow.frontends.makefile.rules import builtin
from pwflow.frontends.makefile.rules.database import EXTRA, RuleDatabase, Target, parse_needs
from pwflow.frontends.makefile.rules.scopes import TargetScopes
from pwflow.frontends.makefile.text import decode, from_system
from pwflow.version import __version__

_FEATURES = (
    "target-specific order-only second-expansion else-if shortest-stem undefine oneshell nocomment grouped-target "
    "extra-prereqs notintermediate shell-export archives jobserver jobserver-fifo output-sync check-symlink"
)
_OVERRIDES, _EVALUATIONS = "-*-command-variables-*-", "-*-eval-flags-*-"
_SYSTEM_FOLDERS = ("/usr/local/include", "/usr/include")
_SPECIAL_TARGETS = {
    ".PRECIOUS": ["precious"],
    ".LOW_RESOLUTION_TIME": ["low_resolution"],
    ".PHONY": ["phony", "is_target"],
    ".INTERMEDIATE": ["intermediate"],
    ".SECONDARY": ["intermediate", "secondary"],
    ".NOTINTERMEDIATE": ["not_intermediate"],
    ".NOTPARALLEL": ["serial"],
    ".IGNORE": ["ignores_errors"],
    ".SILENT": ["silent"],
}


class LoadedMakefiles:
    """The variables and rules from one reading. The makefiles may add flags to `options`."""

    def __init__(self, context: MakeContext, options: MakeOptions, restarts: int, standard_input: bytes) -> None:
        self.options = options
        self._context = context
        self._given = options.copy()  # as the command line and the environment have set them
        self.variables = variables = GlobalVariables(options.environment_overrides)
        self.expander = expander = Expander(variables, FUNCTIONS, context.printer)
        self.database = database = RuleDatabase()
        self.scopes = TargetScopes(database, expander)
        self.reader = MakefileReader(database, expander)
        _define_presets(variables, context, restarts)
        assigned = _define_from_command_line(expander, options.assignments)
        _define_overrides(variables, assigned, options.evaluations)
        if options.goals:
            variables.define("MAKECMDGOALS", " ".join(map(without_dot, options.goals)), Origin.DEFAULT)
        for goal in options.goals:
            database.enter(without_dot(with_home(goal))).is_goal = True
        self._follow_options()
        variables.set_export("MAKEFLAGS", True, None)
        expander.on_new_flags = self._take_flags
        variables.define("SUFFIXES", "" if options.no_rules else builtin.SUFFIXES, Origin.DEFAULT)
        for name, value in () if options.no_variables else builtin.VARIABLES.items():
            variables.define(name, value, Origin.DEFAULT, recursive=True)
        if not options.no_rules:
            builtin.add_suffix_rules(database)
        with _output_in_one_piece(context.printer, options):
            self._read(standard_input)
        self._settle_flags()
        _close_database(database, expander, self.scopes, builtin_rules=not options.no_rules)

    def _read(self, standard_input: bytes) -> None:
        reader, options = self.reader, self.options
        if options.shows("b"):
            self.expander.printer.print(f"{version_text()}\nReading makefiles...")
        for text in options.evaluations:
            reader.evaluate(text)
        for name in self.expander.value("MAKEFILES").split():
            reader.include(with_home(name), optional=True, sets_default=False)
        present = [] if options.files else os.listdir(".")
        usual = [name for name in USUAL_NAMES if name in present][:1]
        for name in options.files or usual:
            if name == "-":
                reader.read_file("/dev/stdin", standard_input)
            elif problem := reader.include(with_home(name), optional=False, search=False).problem:
                self.expander.printer.complain(f"{name}: {problem}")
        if not (options.files or usual):
            reader.makefiles += [Makefile(name, True, None, "missing") for name in USUAL_NAMES]

    def _take_flags(self, name: str = "MAKEFLAGS") -> None:
        """Flags that a makefile sets hold at once. They add to the earlier ones, which then show in MAKEFLAGS again."""
        options, expander = self.options, self.expander
        options.assignments, jobserver = [], options.jobserver
        options.take_makeflags(expander.value(name), standing=self._given.switches)
        options.evaluations, options.jobserver = self._given.evaluations[:], jobserver
        for assignment in filter(None, map(parse_assignment, options.assignments)):
            known = self.variables.table.get(assignment.name)
            if not (known and known.origin >= Origin.COMMAND_LINE) and assignment.name != "MAKEFLAGS":
                expander.assign(assignment._replace(name=expander.expand_name(assignment.name)), None)
        self._follow_options()

    def _follow_options(self) -> None:
        options, folders = self.options, self.options.include_folders
        folders = folders[folders.index("-") + 1 :] if "-" in folders else [*folders, *_SYSTEM_FOLDERS]
        self.reader.folders = list(filter(os.path.isdir, [with_home(name).rstrip("/") or "/" for name in folders]))
        self.variables.define(".INCLUDE_DIRS", " ".join(self.reader.folders), Origin.DEFAULT)
        self.variables.environment_overrides = options.environment_overrides
        self.expander.warn_undefined = options.warn_undefined
        self._context.settle_directory(options)
        define_flags(self.variables, options)

    def _settle_flags(self) -> None:
        options, variables, context, before = self.options, self.variables, self._context, self._given
        if self.expander.value_if_defined("GNUMAKEFLAGS"):
            self._take_flags("GNUMAKEFLAGS")
        variables.define("GNUMAKEFLAGS", "", Origin.OVERRIDE)
        if context.has_own_jobs:
            options.jobs = before.jobs
        context.settle_jobs(options)
        options.imply_no_rules()
        if options.no_variables and not before.no_variables:
            for name in builtin.VARIABLES:
                variables.undefine(name, Origin.DEFAULT)
        if options.no_rules and not before.no_rules:
            variables.define("SUFFIXES", "", Origin.DEFAULT)
            suffixes = self.database.enter(".SUFFIXES")
            suffixes.edges = suffixes.edges if suffixes.is_target else []
            for target in self.database.targets.values():
                if target.recipe and target.recipe.place is None:
                    target.recipe = None
        context.printer.announces_each_piece = options.holds_output and options.output_sync != "recurse"

    def default_goal(self) -> str:
        whole = self.expander.value(".DEFAULT_GOAL")
        names = [whole] if whole in self.database.targets else split_names(whole, wildcards=False)
        if len(names) > 1:
            raise MakeError(".DEFAULT_GOAL contains more than one target")
        if not names:
            has_makefile = self.expander.value("MAKEFILE_LIST")
            raise MakeError("No targets" if has_makefile else "No targets specified and no makefile found")
        return names[0]


@contextmanager
def _output_in_one_piece(printer: Printer, options: MakeOptions) -> Iterator[None]:
    """Under -O, hold back what the makefiles print while they are read."""
    if options.output_sync not in ("line", "target"):
        yield
        return
    held = HeldOutput()
    printer.streams, printer.announces_each_piece = held.streams, True
    try:
        yield
    finally:
        printer.streams = (1, 2)
        held.release(printer)


def _host() -> str:
    system = os.uname()
    return f"{system.machine}-pc-{system.sysname.lower()}-gnu"


def version_text() -> str:
    """Scripts read the first line to learn which makefiles they may use, so it has nothing else."""
    what = f"This is pwflow {__version__}, a separate program that behaves as that version of GNU Make does."
    return f"GNU Make {MAKE_VERSION}\nBuilt for {_host()}\n{what}"


def _define_presets(variables: GlobalVariables, context: MakeContext, restarts: int) -> None:
    define = variables.define
    for key, value in inherited_environment().items():
        if key:
            define(decode(key), decode(value), Origin.ENVIRONMENT, recursive=True).export = key != b"SHELL"
    for name in (".VARIABLES", ".RECIPEPREFIX", ".LOADED", "MAKEFILES"):
        define(name, "", Origin.DEFAULT)
    define(".SHELLFLAGS", "-c", Origin.DEFAULT)
    define(".FEATURES", _FEATURES, Origin.DEFAULT)
    define("MAKE_COMMAND", context.program, Origin.DEFAULT)
    define("MAKE_VERSION", MAKE_VERSION, Origin.DEFAULT)
    define("MAKE_HOST", _host(), Origin.DEFAULT)
    define("GNUMAKEFLAGS", "", Origin.ENVIRONMENT).export = b"GNUMAKEFLAGS" in os.environb
    shell = define("SHELL", STANDARD_SHELL, Origin.DEFAULT)
    if shell.origin != Origin.DEFAULT:  # recipes do not use the user's login shell
        shell.value, shell.origin = STANDARD_SHELL, Origin.FILE
    define("MAKE", "$(MAKE_COMMAND)", Origin.DEFAULT, recursive=True)
    define("MAKELEVEL", str(context.printer.level), Origin.ENVIRONMENT)
    define("CURDIR", from_system(os.getcwd()), Origin.FILE)
    define(".DEFAULT_GOAL", "", Origin.FILE)
    define("MAKEFILE_LIST", "", Origin.FILE)
    for fd, name in ((1, "MAKE_TERMOUT"), (2, "MAKE_TERMERR")):
        if os.isatty(fd) and name not in variables.table:
            define(name, os.ttyname(fd), Origin.DEFAULT)
            variables.set_export(name, True, None)
    if restarts:
        define("MAKE_RESTARTS", str(restarts), Origin.ENVIRONMENT).export = False
    for sign in "@%*<?^+":
        define(sign + "D", f"$(patsubst %/,%,$(dir ${sign}))", Origin.AUTOMATIC, recursive=True)
        define(sign + "F", f"$(notdir ${sign})", Origin.AUTOMATIC, recursive=True)


def _define_from_command_line(expander: Expander, assignments: list[str]) -> list[str]:
    """Define the command line's variables, and return their names."""
    names = []
    for assignment in filter(None, map(parse_assignment, assignments)):
        names.append(expander.expand_name(assignment.name))
        expander.assign(assignment._replace(name=names[-1], origin=Origin.COMMAND_LINE), None)
    return list(dict.fromkeys(names))


def _define_overrides(variables: GlobalVariables, names: list[str], evaluations: list[str]) -> None:
    """Define the variables that pass the command line's assignments and --eval texts on to nested makes."""
    words = [
        escaped(name) + ("=" if variable.recursive else ":=") + escaped(variable.value)
        for name in reversed(names)
        if (variable := variables.table.get(name))
    ]
    if words:
        variables.define(_OVERRIDES, " ".join(words), Origin.AUTOMATIC)
        variables.define("MAKEOVERRIDES", "${" + _OVERRIDES + "}", Origin.DEFAULT, recursive=True)
    if evaluations:
        variables.define(_EVALUATIONS, " ".join("--eval=" + escaped(text) for text in evaluations), Origin.AUTOMATIC)


def define_flags(variables: GlobalVariables, options: MakeOptions) -> None:
    """Define MAKEFLAGS and MFLAGS."""
    letters, others = options.as_flags()
    mflags = ("-" * bool(letters) + letters + others).lstrip()
    variables.define("MFLAGS", mflags, Origin.ENVIRONMENT, recursive=True).export = True
    if _EVALUATIONS in variables.table:
        others += f" $({_EVALUATIONS})"
    overrides = variables.table.get("MAKEOVERRIDES")
    if overrides and overrides.value:
        others += " -- $(MAKEOVERRIDES)"
    origin = Origin.ENVIRONMENT_OVERRIDE if options.environment_overrides else Origin.FILE
    variables.define("MAKEFLAGS", letters + others, origin, recursive=True)


def _close_database(database: RuleDatabase, expander: Expander, scopes: TargetScopes, builtin_rules: bool) -> None:
    """Do what comes between reading and building: special targets and suffix rules."""
    database.is_closed = True
    if database.second_expansion:
        for target in filter(None, map(database.targets.get, (*_SPECIAL_TARGETS, ".SUFFIXES"))):
            for entry in target.entries or [target]:
                scopes.expand_needs(entry)
    _apply_special_targets(database, expander)
    _add_extra_prerequisites(database, expander)
    builtin.convert_suffix_rules(database, expander.printer)
    if builtin_rules:
        builtin.add_pattern_rules(database)


def _apply_special_targets(database: RuleDatabase, expander: Expander) -> None:
    for special, attributes in _SPECIAL_TARGETS.items():
        for target in database.prerequisites_of(special) or ():
            for marked in (target, *(target.entries or ())):
                for attribute in attributes:
                    setattr(marked, attribute, True)
    database.all_secondary = database.prerequisites_of(".SECONDARY") == []
    database.all_silent = database.prerequisites_of(".SILENT") == []
    database.all_ignore_errors = database.prerequisites_of(".IGNORE") == []
    database.serial = database.prerequisites_of(".NOTPARALLEL") == []
    database.no_intermediates = database.prerequisites_of(".NOTINTERMEDIATE") == []
    for target in database.prerequisites_of(".NOTINTERMEDIATE") or ():
        if target.intermediate:
            other = ".SECONDARY" if target.secondary else ".INTERMEDIATE"
            raise MakeError(f"{target.name} cannot be both .NOTINTERMEDIATE and {other}")
    if database.no_intermediates and database.all_secondary:
        raise MakeError(".NOTINTERMEDIATE and .SECONDARY are mutually exclusive")
    database.delete_on_error = database.prerequisites_of(".DELETE_ON_ERROR") is not None
    if database.prerequisites_of(".EXPORT_ALL_VARIABLES") is not None:
        expander.variables.export_all = True
    if database.all_secondary:
        for target in database.targets.values():
            target.intermediate = not target.not_intermediate


def _add_extra_prerequisites(database: RuleDatabase, expander: Expander) -> None:
    def edges_in(variable: Variable) -> list[tuple[Target, int]]:
        return database.edges_to([(name, EXTRA) for name, _ in parse_needs(expander.expand(variable.value))])

    variable = expander.variables.table.get(".EXTRA_PREREQS")
    database.extra_edges = edges_in(variable) if variable else []
    for target in list(database.targets.values()):
        if target.variables and ".EXTRA_PREREQS" in target.variables:
            target.edges += [edge for edge in edges_in(target.variables[".EXTRA_PREREQS"]) if edge[0] is not target]
        elif variable and target.is_target:
            database.add_extra_edges(target)
