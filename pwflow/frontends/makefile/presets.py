"""The variables that are there before any makefile is read, and MAKEFLAGS."""

from __future__ import annotations

import os
from contextlib import suppress

from pwflow.frontends.makefile.commands import STANDARD_SHELL
from pwflow.frontends.makefile.language.assignments import assign, name_of, parse_assignment
from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.variables import (
    AUTOMATIC,
    COMMAND_LINE,
    DEFAULT,
    ENVIRONMENT,
    ENVIRONMENT_OVERRIDE,
    FILE,
    OVERRIDE,
    Variables,
)
from pwflow.frontends.makefile.options import Options, escaped
from pwflow.frontends.makefile.rules import builtin
from pwflow.frontends.makefile.text import decode, from_system

_FEATURES = (
    "target-specific order-only second-expansion else-if shortest-stem undefine oneshell nocomment grouped-target "
    "extra-prereqs archives jobserver output-sync check-symlink"
)
_OVERRIDES, _EVALUATIONS = "-*-command-variables-*-", "-*-eval-flags-*-"


def undo_locale_coercion() -> None:
    """Where no locale is set, Python exports an LC_CTYPE of its own, and `grep` or `wc` would read text otherwise."""
    if os.environ.get("LC_CTYPE") != "C.UTF-8":
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        del os.environb[b"LC_CTYPE"]
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def define_presets(variables: Variables, program: str, level: int, restarts: int, include_folders: list[str]) -> None:
    define = variables.define
    for key, value in os.environb.items():
        if key:
            define(decode(key), decode(value), ENVIRONMENT, recursive=True).export = key != b"SHELL"
    system = os.uname()
    for default in (
        (".VARIABLES", ""),
        (".RECIPEPREFIX", ""),
        (".SHELLFLAGS", "-c"),
        (".LOADED", ""),
        (".FEATURES", _FEATURES),
        (".INCLUDE_DIRS", " ".join(include_folders)),
        ("MAKE_COMMAND", program),
        ("MAKE_VERSION", "4.3"),
        ("MAKE_HOST", f"{system.machine}-pc-{system.sysname.lower()}-gnu"),
        ("MAKEFILES", ""),
        ("SHELL", STANDARD_SHELL),
    ):
        define(*default, DEFAULT)
    shell = variables.table["SHELL"]
    if shell.origin != DEFAULT:  # the user's login shell is no concern of the recipes
        shell.value, shell.origin = STANDARD_SHELL, FILE
    define("MAKE", "$(MAKE_COMMAND)", DEFAULT, recursive=True)
    define("MAKELEVEL", str(level), ENVIRONMENT)
    define("CURDIR", from_system(os.getcwd()), FILE)
    define(".DEFAULT_GOAL", "", FILE)
    define("MAKEFILE_LIST", "", FILE)
    for fd, name in ((1, "MAKE_TERMOUT"), (2, "MAKE_TERMERR")):
        if os.isatty(fd) and name not in variables.table:
            define(name, os.ttyname(fd), DEFAULT).export = True
    if restarts:
        define("MAKE_RESTARTS", str(restarts), ENVIRONMENT).export = False
    for sign in "@%*<?^+":
        define(sign + "D", f"$(patsubst %/,%,$(dir ${sign}))", AUTOMATIC, recursive=True)
        define(sign + "F", f"$(notdir ${sign})", AUTOMATIC, recursive=True)


def define_builtins(variables: Variables, options: Options) -> None:
    variables.define("SUFFIXES", "" if options.no_rules else builtin.SUFFIXES, DEFAULT)
    for name, value in () if options.no_variables else builtin.VARIABLES.items():
        variables.define(name, value, DEFAULT, recursive=True)


def define_from_command_line(expander: Expander, assignments: list[str]) -> list[str]:
    """Returns the names."""
    names = []
    for assignment in filter(None, map(parse_assignment, assignments)):
        names.append(name_of(expander, assignment.name))
        assign(expander, assignment._replace(name=names[-1], origin=COMMAND_LINE), None)
    return list(dict.fromkeys(names))


def define_overrides(variables: Variables, names: list[str], evaluations: list[str]) -> None:
    """What the makes below are to be told, beside the flags."""
    words = [
        escaped(name) + ("=" if variable.recursive else ":=") + escaped(variable.value)
        for name in reversed(names)
        if (variable := variables.table.get(name))
    ]
    if words:
        variables.define(_OVERRIDES, " ".join(words), AUTOMATIC)
        variables.define("MAKEOVERRIDES", "${" + _OVERRIDES + "}", ENVIRONMENT, recursive=True)
    if evaluations:
        variables.define(_EVALUATIONS, " ".join("--eval=" + escaped(text) for text in evaluations), AUTOMATIC)


def define_flags(variables: Variables, options: Options, all_of_them: bool) -> None:
    letters, others = options.as_flags(all_of_them)
    variables.define("MFLAGS", ("-" * bool(letters) + letters + others).lstrip(), ENVIRONMENT, True).export = True
    if _EVALUATIONS in variables.table:
        others += f" $({_EVALUATIONS})"
    overrides = variables.table.get("MAKEOVERRIDES")
    if all_of_them and overrides and overrides.value:
        others += " -- $(MAKEOVERRIDES)"
    origin = ENVIRONMENT_OVERRIDE if options.environment_overrides else FILE
    flags = variables.define("MAKEFLAGS", letters + others, origin, recursive=True)
    if not all_of_them:
        flags.export = True
    variables.define("GNUMAKEFLAGS", "", OVERRIDE if all_of_them else ENVIRONMENT)
