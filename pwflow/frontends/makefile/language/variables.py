"""Variables, the chain of scopes in which they are looked up, and which definition beats which."""

from __future__ import annotations

from typing import Protocol

from pwflow.errors import Place

DEFAULT, ENVIRONMENT, FILE, ENVIRONMENT_OVERRIDE, COMMAND_LINE, OVERRIDE, AUTOMATIC = range(7)
"""Origins. A definition replaces one of the same or a lower origin."""
ORIGINS = ("default", "environment", "file", "environment override", "command line", "override", "automatic")


class Variable:
    export: bool | None = None
    """None leaves it to the origin and to a bare `export`."""
    private = False
    appends = False
    """A target's `+=`: its value follows whatever the name has further out."""
    is_expanding = False

    def __init__(self, value: str, origin: int, recursive: bool = False, place: Place | None = None) -> None:
        self.value = value
        self.origin = origin
        self.recursive = recursive
        self.place = place


Table = dict[str, Variable]


class Lookup(Protocol):
    def get(self, name: str, /) -> Variable | None: ...


class Scope:
    __slots__ = ("table", "outer", "inherits")

    def __init__(self, table: Lookup, outer: Scope | None, inherits: bool = False) -> None:
        """With `inherits`, what lies further out belongs to another target or is global: its `private` is hidden."""
        self.table = table
        self.outer = outer
        self.inherits = inherits


class Variables:
    """The global ones, and the rules for defining any."""

    def __init__(self, environment_overrides: bool) -> None:
        self.table: Table = {}
        self.scope = Scope(self.table, None)
        self.environment_overrides = environment_overrides
        self.export_all = False
        self.edition = 0
        """Grows with each change, so that what was derived from the variables can be kept until then."""

    def define(
        self,
        name: str,
        value: str,
        origin: int,
        recursive: bool = False,
        place: Place | None = None,
        table: Table | None = None,
    ) -> Variable:
        """Returns the variable, which keeps its value if that has a higher origin."""
        self.edition += 1
        table = self.table if table is None else table
        variable = table.get(name)
        if variable is None:
            variable = table[name] = Variable(value, origin, recursive, place)
        elif self._gives_way(variable, origin):
            variable.value, variable.origin, variable.recursive, variable.place = value, origin, recursive, place
        return variable

    def undefine(self, name: str, origin: int) -> None:
        self.edition += 1
        if name in self.table and self._gives_way(self.table[name], origin):
            del self.table[name]

    def _gives_way(self, variable: Variable, origin: int) -> bool:
        if self.environment_overrides and variable.origin == ENVIRONMENT:
            variable.origin = ENVIRONMENT_OVERRIDE
        return origin >= variable.origin

    def set_export(self, name: str, export: bool, place: Place | None) -> None:
        self.edition += 1
        (self.table.get(name) or self.define(name, "", FILE, place=place)).export = export
