"""The environment of a recipe."""

from __future__ import annotations

import os

from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.variables import (
    AUTOMATIC,
    COMMAND_LINE,
    DEFAULT,
    ENVIRONMENT,
    ENVIRONMENT_OVERRIDE,
    Scope,
    Table,
    Variable,
)
from pwflow.frontends.makefile.text import encode

Environment = dict[bytes, bytes]
_FLAGS = ("MAKEFLAGS", "GNUMAKEFLAGS", "MAKE_TERMOUT", "MAKE_TERMERR")


class Exports:
    """Most of it is the same for every job, and is worked out once for each state of the global variables."""

    def __init__(self, expander: Expander, level: int) -> None:
        self._expander = expander
        self._variables = expander.variables
        self._level = level
        self._edition = -1
        self._fixed: Environment = {}
        self._varying: Table = {}
        self._given: list[str] = []

    def environment(self) -> tuple[Environment, list[str]]:
        """For the expander's present scope. With it come the names that a makefile or the command line has set."""
        if self._edition != self._variables.edition:
            self._sort_globals()
        environment, varying, given = self._fixed.copy(), self._varying, self._given
        if own := self._own_variables():
            varying, given = varying | own, [*given, *own]
        for name, variable in varying.items():
            value = variable.value if _is_fixed(variable) else self._expander.expand_variable(name, variable)
            environment[encode(name)] = encode(value)
        environment[b"MAKELEVEL"] = b"%d" % (self._level + 1)
        return environment, given

    def _sort_globals(self) -> None:
        self._edition = self._variables.edition
        exported = {name: found for name, found in self._variables.table.items() if self._is_exported(name, found)}
        self._fixed = {b"SHELL": os.environb[b"SHELL"]} if b"SHELL" in os.environb else {}
        self._fixed |= {encode(name): encode(found.value) for name, found in exported.items() if _is_fixed(found)}
        self._varying = {name: found for name, found in exported.items() if not _is_fixed(found)}
        inherited = (ENVIRONMENT, ENVIRONMENT_OVERRIDE)
        self._given = [name for name, found in exported.items() if found.origin not in inherited and name not in _FLAGS]

    def _own_variables(self) -> Table:
        own: Table = {}
        scope: Scope | None = self._expander.scope
        while scope and scope.outer:
            if isinstance(scope.table, dict):
                for name, variable in scope.table.items():
                    if name not in own and self._is_exported(name, variable):
                        own[name] = variable
            scope = scope.outer
        return own

    def _is_exported(self, name: str, variable: Variable) -> bool:
        export = variable.export
        if export is None and name in self._variables.table:
            export = self._variables.table[name].export
        if export is not None:
            return export
        if variable.origin in (DEFAULT, AUTOMATIC) or not (name.isidentifier() and name.isascii()):
            return False
        if name == "MAKEFILES":
            return True
        return self._variables.export_all or variable.origin in (COMMAND_LINE, ENVIRONMENT, ENVIRONMENT_OVERRIDE)


def _is_fixed(variable: Variable) -> bool:
    """What came from the environment goes back as it came."""
    if variable.appends:
        return False
    return not (variable.recursive and "$" in variable.value) or variable.origin in (ENVIRONMENT, ENVIRONMENT_OVERRIDE)
