"""One reading of the makefiles: it presets the variables, reads the files, and closes the database for building."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pwflow.frontends.makefile import USUAL_NAMES
from pwflow.frontends.makefile.commands import STANDARD_SHELL
from pwflow.frontends.makefile.context import MakeContext
from pwflow.frontends.makefile.expansion import Expander, GlobalVariables, Origin, Scope, Variable, parse_assignment
from pwflow.frontends.makefile.functions import FUNCTIONS
from pwflow.frontends.makefile.names import split_names, with_home, without_dot
from pwflow.frontends.makefile.options import MakeOptions, escaped
from pwflow.frontends.makefile.output import HeldOutput, MakeError, Printer
from pwflow.frontends.makefile.reader import Makefile, MakefileReader
from pwflow.frontends.makefile.rules import builtin
from pwflow.frontends.makefile.rules.database import DEFERRED, EXTRA, RuleDatabase, Target, parse_needs
from pwflow.frontends.makefile.rules.scopes import AutomaticVariables, TargetScopes
from pwflow.frontends.makefile.text import decode, from_system

_FEATURES = (
    "target-specific order-only second-expansion else-if shortest-stem undefine oneshell nocomment grouped-target "
    "extra-prereqs archives jobserver output-sync check-symlink"
)
_OVERRIDES, _EVALUATIONS = "-*-command-variables-*-", "-*-eval-flags-*-"
_SYSTEM_FOLDERS = ("/usr/local/include", "/usr/include")
_SPECIAL_TARGETS = {
    ".PRECIOUS": {"precious": True},
    ".LOW_RESOLUTION_TIME": {"low_resolution": True},
    ".PHONY": {"phony": True, "is_target": True},
    ".INTERMEDIATE": {"intermediate": True},
    ".SECONDARY": {"intermediate": True, "secondary": True},
    ".IGNORE": {"ignores_errors": True},
    ".SILENT": {"silent": True},
}


class LoadedMakefiles:
    """The variables and rules from one reading. The makefiles may add flags to `options`."""

    def __init__(self, context: MakeContext, options: MakeOptions, restarts: int, standard_input: bytes) -> None:
        self.options = options
        self.variables = variables = GlobalVariables(options.environment_overrides)
        self.expander = expander = Expander(variables, FUNCTIONS, context.printer)
        self.database = database = RuleDatabase()
        self.scopes = TargetScopes(database, expander)
        folders = [with_home(folder).rstrip("/") or "/" for folder in (*options.include_folders, *_SYSTEM_FOLDERS)]
        folders = list(filter(os.path.isdir, folders))
        self.reader = MakefileReader(database, expander, folders)
        expander.warn_undefined = options.warn_undefined
        _undo_locale_coercion()
        _define_presets(variables, context, restarts, folders)
        assigned = _define_from_command_line(expander, options.assignments)
        _define_overrides(variables, assigned, options.evaluations)
        if "" in options.goals:
            raise MakeError("empty string invalid as file name")
        if options.goals:
            variables.define("MAKECMDGOALS", " ".join(map(without_dot, options.goals)), Origin.DEFAULT)
        for goal in options.goals:
            database.enter(without_dot(with_home(goal))).is_goal = True
        define_flags(variables, options, with_values=False)
        variables.define("SUFFIXES", "" if options.no_rules else builtin.SUFFIXES, Origin.DEFAULT)
        for name, value in () if options.no_variables else builtin.VARIABLES.items():
            variables.define(name, value, Origin.DEFAULT, recursive=True)
        if not options.no_rules:
            builtin.add_suffix_rules(database)
        with _output_in_one_piece(context.printer, options):
            self._read(standard_input)
        self._take_flags_from_makefiles(context)
        _close_database(database, expander, self.scopes, builtin_rules=not options.no_rules)

    def _read(self, standard_input: bytes) -> None:
        reader, options = self.reader, self.options
        for text in options.evaluations:
            reader.evaluate(text)
        for name in self.expander.value("MAKEFILES").split():
            reader.include(with_home(name), optional=True, sets_default=False)
        usual = [name for name in USUAL_NAMES if name in os.listdir(".")][:1] if not options.files else []
        for name in options.files or usual:
            if name == "-":
                reader.read_file("/dev/stdin", standard_input)
            elif problem := reader.include(with_home(name), optional=False, search=False).problem:
                self.expander.printer.complain(f"{name}: {problem}")
        if not (options.files or usual):
            reader.makefiles += [Makefile(name, True, None, "missing") for name in reversed(USUAL_NAMES)]

    def _take_flags_from_makefiles(self, context: MakeContext) -> None:
        options, variables, expander = self.options, self.variables, self.expander
        before = options.copy()
        options.assignments, options.evaluations, options.jobs = [], [], None
        for name in ("GNUMAKEFLAGS", "MAKEFLAGS"):
            options.take_makeflags(expander.value_if_defined(name))
        _define_from_command_line(expander, options.assignments)
        if options.jobs is None or context.has_own_jobs:
            options.jobs = before.jobs
        options.jobserver = before.jobserver
        context.settle_jobs(options)
        expander.warn_undefined = options.warn_undefined
        if options.no_variables and not before.no_variables:
            for name in builtin.VARIABLES:
                variables.undefine(name, Origin.DEFAULT)
        if options.no_rules and not before.no_rules:
            variables.define("SUFFIXES", "", Origin.DEFAULT)
            suffixes = self.database.enter(".SUFFIXES")
            suffixes.edges = suffixes.edges if suffixes.is_target else []
        if options.print_directory:  # a makefile's --no-print-directory holds only for the makes below
            context.printer.directory = from_system(os.getcwd())
        context.printer.announces_each_piece = options.holds_output and options.output_sync != "recurse"

    def default_goal(self) -> str:
        names = split_names(self.expander.value(".DEFAULT_GOAL"), wildcards=False)
        whole = self.expander.value(".DEFAULT_GOAL")
        if whole in self.database.targets:
            return whole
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


def _undo_locale_coercion() -> None:
    """Where no locale is set, Python exports an LC_CTYPE of its own, and `grep` or `wc` would read text otherwise."""
    if os.environ.get("LC_CTYPE") != "C.UTF-8":
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        del os.environb[b"LC_CTYPE"]
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _define_presets(variables: GlobalVariables, context: MakeContext, restarts: int, include_dirs: list[str]) -> None:
    define = variables.define
    for key, value in os.environb.items():
        if key:
            define(decode(key), decode(value), Origin.ENVIRONMENT, recursive=True).export = key != b"SHELL"
    system = os.uname()
    for name in (".VARIABLES", ".RECIPEPREFIX"):
        define(name, "", Origin.DEFAULT)
    define(".SHELLFLAGS", "-c", Origin.DEFAULT)
    define(".LOADED", "", Origin.DEFAULT)
    define(".FEATURES", _FEATURES, Origin.DEFAULT)
    define(".INCLUDE_DIRS", " ".join(include_dirs), Origin.DEFAULT)
    define("MAKE_COMMAND", context.program, Origin.DEFAULT)
    define("MAKE_VERSION", "4.3", Origin.DEFAULT)
    define("MAKE_HOST", f"{system.machine}-pc-{system.sysname.lower()}-gnu", Origin.DEFAULT)
    define("MAKEFILES", "", Origin.DEFAULT)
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
            define(name, os.ttyname(fd), Origin.DEFAULT).export = True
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
        variables.define("MAKEOVERRIDES", "${" + _OVERRIDES + "}", Origin.ENVIRONMENT, recursive=True)
    if evaluations:
        variables.define(_EVALUATIONS, " ".join("--eval=" + escaped(text) for text in evaluations), Origin.AUTOMATIC)


def define_flags(variables: GlobalVariables, options: MakeOptions, with_values: bool) -> None:
    """Define MAKEFLAGS and its like. As under make, flags that take a value come only `with_values`."""
    letters, others = options.as_flags(with_values)
    mflags = ("-" * bool(letters) + letters + others).lstrip()
    variables.define("MFLAGS", mflags, Origin.ENVIRONMENT, recursive=True).export = True
    if _EVALUATIONS in variables.table:
        others += f" $({_EVALUATIONS})"
    overrides = variables.table.get("MAKEOVERRIDES")
    if with_values and overrides and overrides.value:
        others += " -- $(MAKEOVERRIDES)"
    origin = Origin.ENVIRONMENT_OVERRIDE if options.environment_overrides else Origin.FILE
    flags = variables.define("MAKEFLAGS", letters + others, origin, recursive=True)
    if not with_values:
        flags.export = True
    variables.define("GNUMAKEFLAGS", "", Origin.OVERRIDE if with_values else Origin.ENVIRONMENT)


def _close_database(database: RuleDatabase, expander: Expander, scopes: TargetScopes, builtin_rules: bool) -> None:
    """Do what comes between reading and building: the second expansion, special targets, and suffix rules."""
    database.is_closed = True
    if database.second_expansion:
        for target in list(database.targets.values()):
            for entry in target.entries or [target]:
                _expand_again(scopes, entry)
    _apply_special_targets(database, expander)
    _add_extra_prerequisites(database, expander)
    builtin.convert_suffix_rules(database, expander.printer)
    if builtin_rules:
        builtin.add_pattern_rules(database)


def _expand_again(scopes: TargetScopes, target: Target) -> None:
    database, expander = scopes.database, scopes.expander
    for deferred in [edge for edge in target.edges if edge[1] == DEFERRED]:
        text, stem = deferred[0].name, deferred[0].stem
        automatic = AutomaticVariables(database, target)
        if stem is not None:
            text, automatic.stem = text.replace("%", "$*"), stem
        scope = Scope(automatic, scopes.within(scopes.plain, target.entry_of or target))
        text = expander.expand_in(scope, text, target.recipe and target.recipe.place)
        at = target.edges.index(deferred)
        target.edges[at : at + 1] = database.edges_to(parse_needs(text))


def _apply_special_targets(database: RuleDatabase, expander: Expander) -> None:
    for special, attributes in _SPECIAL_TARGETS.items():
        for target in database.prerequisites_of(special) or ():
            for marked in (target, *(target.entries or ())):
                vars(marked).update(attributes)
    database.all_secondary = database.prerequisites_of(".SECONDARY") == []
    database.all_silent = database.prerequisites_of(".SILENT") == []
    database.all_ignore_errors = database.prerequisites_of(".IGNORE") == []
    database.serial = database.prerequisites_of(".NOTPARALLEL") is not None
    database.delete_on_error = database.prerequisites_of(".DELETE_ON_ERROR") is not None
    if database.prerequisites_of(".EXPORT_ALL_VARIABLES") is not None:
        expander.variables.export_all = True
    if database.all_secondary:
        for target in database.targets.values():
            target.intermediate = True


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
