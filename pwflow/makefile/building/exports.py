"""The environment of a recipe."""

from __future__ import annotations

import os

from pwflow.makefile.language.expansion import Expander
from pwflow.makefile.language.variables import (
    AUTOMATIC,
    COMMAND_LINE,
    DEFAULT,
    ENVIRONMENT,
    ENVIRONMENT_OVERRIDE,
    Scope,
    Table,
    Variable,
)
from pwflow.makefile.text import encode

Environment = dict[bytes, bytes]


class Exports:
    """Most of it is the same for every job, and is worked out once for each state of the global variables."""

    def __init__(self, expander: Expander, level: int) -> None:
        self._expander = expander
        self._variables = expander.variables
        self._level = level
        self._edition = -1
        self._fixed: Environment = {}
        self._varying: Table = {}

    def environment(self) -> Environment:
        """For the expander's present scope."""
        if self._edition != self._variables.edition:
            self._sort_globals()
        environment, varying = self._fixed.copy(), self._varying
        if own := self._own_variables():
            varying = varying | own
        for name, variable in varying.items():
            value = variable.value if _is_fixed(variable) else self._expander.expand_variable(name, variable)
            environment[encode(name)] = encode(value)
        environment[b"MAKELEVEL"] = b"%d" % (self._level + 1)
        return environment

    def _sort_globals(self) -> None:
        self._edition = self._variables.edition
        exported = {name: found for name, found in self._variables.table.items() if self._is_exported(name, found)}
        self._fixed = {b"SHELL": os.environb[b"SHELL"]} if b"SHELL" in os.environb else {}
        self._fixed |= {encode(name): encode(found.value) for name, found in exported.items() if _is_fixed(found)}
        self._varying = {name: found for name, found in exported.items() if not _is_fixed(found)}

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
