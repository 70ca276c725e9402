"""Variables: their scopes, the expansion of text that refers to them, and the assignments that define them.

Each text is parsed only once, since the same recipes and variables come again and again. A syntax error counts only
when expansion reaches it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from pwflow.errors import Place
from pwflow.frontends.makefile import SUBMAKE, commands
from pwflow.frontends.makefile.output import MakeError, Printer
from pwflow.frontends.makefile.text import CLOSER, SPACE, after_reference, closing, decode, encode, substitute_endings


class Origin(IntEnum):
    """Where a variable comes from. A definition replaces one of the same or a lower origin."""

    DEFAULT, ENVIRONMENT, FILE, ENVIRONMENT_OVERRIDE, COMMAND_LINE, OVERRIDE, AUTOMATIC = range(7)

    def describe(self) -> str:
        return self.name.lower().replace("_", " ")


_INHERITED = (Origin.ENVIRONMENT, Origin.ENVIRONMENT_OVERRIDE)
_FROM_OUTSIDE = (*_INHERITED, Origin.COMMAND_LINE)
_FLAGS = ("MAKEFLAGS", "GNUMAKEFLAGS", "MAKE_TERMOUT", "MAKE_TERMERR")


class Variable:
    export: bool | None = None  # for recipes; None leaves it to the origin and to a bare `export`
    private = False
    appends = False  # True for a target's `+=`, whose value is appended to whatever the name has in outer scopes
    is_expanding = False

    def __init__(self, value: str, origin: Origin, recursive: bool = False, place: Place | None = None) -> None:
        self.value = value
        self.origin = origin
        self.recursive = recursive
        self.place = place


Table = dict[str, Variable]


class Lookup(Protocol):
    def get(self, name: str, /) -> Variable | None: ...


class Scope:
    """One link in the chain of tables in which a name is looked up.

    With `inherits`, the outer links belong to another target or are global, so their `private` variables are hidden.
    """

    __slots__ = ("table", "outer", "inherits")

    def __init__(self, table: Lookup, outer: Scope | None, inherits: bool = False) -> None:
        self.table = table
        self.outer = outer
        self.inherits = inherits


class GlobalVariables:
    """The global variables, and the rule of origins by which any variable is defined."""

    def __init__(self, environment_overrides: bool) -> None:
        self.table: Table = {}
        self.scope = Scope(self.table, None)
        self.environment_overrides = environment_overrides
        self.export_all = False
        self.exportable: dict[str, None] = {"MAKEFILES": None}  # all names that may be exported without `export_all`
        self.edition = 0  # counts the changes, so that what is derived from the variables can be cached

    def define(
        self,
        name: str,
        value: str,
        origin: Origin,
        recursive: bool = False,
        place: Place | None = None,
        table: Table | None = None,
    ) -> Variable:
        """Returns the variable, which keeps its value if that has a higher origin."""
        self.edition += 1
        table = self.table if table is None else table
        if origin is not Origin.FILE and origin in _FROM_OUTSIDE:
            self.exportable[name] = None
        variable = table.get(name)
        if variable is None:
            variable = table[name] = Variable(value, origin, recursive, place)
        elif self._gives_way(variable, origin):
            variable.value, variable.origin, variable.recursive, variable.place = value, origin, recursive, place
        return variable

    def undefine(self, name: str, origin: Origin) -> None:
        self.edition += 1
        if name in self.table and self._gives_way(self.table[name], origin):
            del self.table[name]

    def _gives_way(self, variable: Variable, origin: Origin) -> bool:
        if self.environment_overrides and variable.origin == Origin.ENVIRONMENT:
            variable.origin = Origin.ENVIRONMENT_OVERRIDE
        return origin >= variable.origin

    def set_export(self, name: str, export: bool, place: Place | None) -> None:
        self.edition += 1
        self.exportable[name] = None
        (self.table.get(name) or self.define(name, "", Origin.FILE, place=place)).export = export


_next_stop = re.compile(r"[$ \t#=:]|[+?!]=").search
_operator = re.compile(r"[ \t]*(:{0,3}=|[+?!]=)").match
_MODIFIERS = ("export", "unexport", "override", "private")


class VariableAssignment(NamedTuple):
    """A parsed assignment. For `define` and `undefine`, that word is the operator and the rest of the line the name."""

    name: str
    operator: str
    value: str = ""
    origin: Origin = Origin.FILE
    export: bool | None = None
    private: bool = False


def parse_assignment(text: str) -> VariableAssignment | None:
    if "=" not in text:
        return None
    text, at = text.lstrip(SPACE), 0
    while found := _next_stop(text, at):
        at = found.start()
        if text[at] != "$":
            operator = _operator(text, at)
            return operator and VariableAssignment(text[:at], operator[1], text[operator.end() :].lstrip(SPACE))
        at = after_reference(text, at)
    return None


def parse_with_modifiers(text: str) -> VariableAssignment | None:
    modifiers = set()
    while (assignment := parse_assignment(text)) is None:
        word, text = (*text.split(None, 1), "", "")[:2]
        if word in ("define", "undefine"):
            assignment = VariableAssignment(text, word)
            break
        if word not in _MODIFIERS:
            return None
        modifiers.add(word)
    if not modifiers:
        return assignment
    origin = Origin.OVERRIDE if "override" in modifiers else Origin.FILE
    export = False if "unexport" in modifiers else "export" in modifiers or None
    return assignment._replace(origin=origin, export=export, private="private" in modifiers)


REFERENCE, COMPUTED, CALL, SYNTAX_ERROR = range(4)
"""The kinds of `Piece`. They come with a name; text to expand first; a name and arguments; and a message."""

_NEVER_WARNED_OF = (
    "MAKECMDGOALS MAKE_RESTARTS MAKE_TERMOUT MAKE_TERMERR MAKEOVERRIDES .DEFAULT VPATH GPATH GNUMAKEFLAGS "
    "-*-command-variables-*- -*-eval-flags-*-"
).split()
_MOST_CACHED = 1 << 24
Piece = str | tuple[int, Any]

_function_name = re.compile(rf"([a-z-]+)(?:[{SPACE}]+|\Z)").match


class ArgumentError(Exception):
    """A function was given an argument that it cannot take."""


class MakeFunction(NamedTuple):
    """A built-in function, with the least and the most arguments that it takes."""

    run: Any
    least: int
    most: int  # further commas belong to the last argument; 0 stands for any number
    is_pure: bool = False  # True if `run` takes just the arguments, and not the expander and a list of them
    is_lazy: bool = False  # True if `run` expands the arguments itself


class Expander:
    """Expands text in its present `scope`."""

    evaluate: Callable[[str], None]  # reads text as part of a makefile
    on_new_flags: Callable[[], None] | None = None  # is called after each assignment to MAKEFLAGS

    def __init__(self, variables: GlobalVariables, functions: Mapping[str, MakeFunction], printer: Printer) -> None:
        self.variables = variables
        self.functions = functions
        self.printer = printer
        self.scope = variables.scope
        self.place: Place | None = None  # the line that is being read, or the recipe's line that is being expanded
        self.warn_undefined = False
        self.one_shell = False  # under .ONESHELL, `$(shell)` too gives its shell several lines
        self.arguments_bound = 0  # how many of $(1), $(2) and so on the calls in progress have set
        self.values_used: dict[str, str] | None = None  # if set, collects each variable that is referred to
        self.exports = Exports(self)
        self._has_named_make = False
        self._defined_at: Place | None = None
        self._parsed: dict[str, list[Piece]] = {}
        self._cached_size = 0

    def error(self, message: str) -> MakeError:
        """An error to raise, placed at the definition of the variable that is being expanded, if there is one."""
        return MakeError(message, self._defined_at or self.place)

    def expand_in(self, scope: Scope, text: str, place: Place | None) -> str:
        outer = self.scope, self.place
        self.scope, self.place = scope, place
        try:
            return self.expand(text)
        finally:
            self.scope, self.place = outer

    def expand(self, text: str) -> str:
        if "$" not in text:
            return text
        results = []
        for piece in self._parsed.get(text) or self._parse_and_cache(text):
            if isinstance(piece, str):
                results.append(piece)
                continue
            kind, content = piece
            if kind == REFERENCE:
                results.append(self.value(content))
            elif kind == CALL:
                name, arguments = content
                if not self.functions[name].is_lazy:
                    arguments = [self.expand(argument) for argument in arguments]
                results.append(self.call(name, arguments))
            elif kind == COMPUTED:
                results.append(self._computed(self.expand(content)))
            else:
                raise self.error(content)
        return "".join(results)

    def _parse_and_cache(self, text: str) -> list[Piece]:
        self._cached_size += len(text)
        if self._cached_size > _MOST_CACHED:
            self._parsed.clear()
            self._cached_size = 0
        pieces = self._parsed[text] = _parse(text, self.functions)
        return pieces

    def _computed(self, reference: str) -> str:
        name, _, substitution = reference.partition(":")
        old, equals, new = substitution.partition("=")
        return substitute_endings(old, new, self.value(name)) if equals else self.value(reference)

    def call(self, name: str, arguments: list[str]) -> str:
        function = self.functions[name]
        if len(arguments) < function.least:
            raise self.error(f"insufficient number of arguments ({len(arguments)}) to function '{name}'")
        try:
            result: str = function.run(*arguments) if function.is_pure else function.run(self, arguments)
        except ArgumentError as error:
            raise self.error(str(error)) from None
        return result

    def lookup(self, name: str) -> Variable | None:
        scope: Scope | None = self.scope
        hides_private = False
        while scope:
            variable = scope.table.get(name)
            if variable and not (hides_private and variable.private):
                if name == ".VARIABLES":
                    variable.value = " ".join(self.variables.table)
                return variable
            hides_private |= scope.inherits
            scope = scope.outer
        return None

    def value(self, name: str) -> str:
        variable = self.lookup(name)
        if variable is None:
            if self.warn_undefined and name not in _NEVER_WARNED_OF:
                self.printer.complain(f"warning: undefined variable '{name}'", self.place)
            return ""
        if variable.appends or (variable.recursive and "$" in variable.value):
            text = self.expand_variable(name, variable)
        else:
            text = variable.value
        if self.values_used is not None:
            self.values_used[name] = text
        return text

    def value_if_defined(self, name: str) -> str:
        """Like `value`, without a warning for an undefined variable."""
        return self.value(name) if self.lookup(name) else ""

    def expand_variable(self, name: str, variable: Variable, may_recurse: bool = False) -> str:
        if variable.is_expanding and self.exports.shells_waiting and not may_recurse:
            return decode(os.environb.get(encode(name), b""))  # an exported variable's own `$(shell)` asks for it
        self._has_named_make |= name == "MAKE"
        outer = self._defined_at, self.place, variable.is_expanding
        self._defined_at = variable.place or self._defined_at
        self.place = self.place or variable.place
        try:
            if variable.is_expanding and not may_recurse:
                raise self.error(f"Recursive variable '{name}' references itself (eventually)")
            variable.is_expanding = not may_recurse
            if variable.appends:
                return self._appended(name)
            return self.expand(variable.value) if variable.recursive else variable.value
        finally:
            self._defined_at, self.place, variable.is_expanding = outer

    def _appended(self, name: str) -> str:
        parts = []
        scope: Scope | None = self.scope
        hides_private = False
        while scope:
            variable = scope.table.get(name)
            if variable and not (hides_private and variable.private):
                parts.append(variable)
                if not variable.appends:
                    break
            hides_private |= scope.inherits
            scope = scope.outer
        text = ""
        for part in reversed(parts):
            text += " " * bool(text) + (self.expand(part.value) if part.recursive else part.value)
        return text

    def expand_name(self, text: str, trimmed: bool = False) -> str:
        """Expand a variable's name. Blanks that a reference yields belong to it, since `$(space) :=` is an idiom."""
        name = self.expand(text)
        name = name.strip(SPACE) if trimmed else name
        if not name:
            raise self.error("empty variable name")
        return name

    def assign(self, assignment: VariableAssignment, place: Place | None, table: Table | None = None) -> Variable:
        """Carry out an assignment whose name is expanded. `table` is a target's or a pattern's, and heads the scope."""
        name, operator, value, origin, export, private = assignment
        recursive, appends, variable = True, False, None
        if operator in (":=", "::="):
            value, recursive = self.expand(value), False
        elif operator == ":::=":
            value = self.expand(value).replace("$", "$$")
        elif operator == "!=":
            value = self.shell_output(self.expand(value)).removesuffix("\n").replace("\n", " ")
        elif operator == "?=":
            variable = self.lookup(name)
        elif operator == "+=":
            earlier = self.lookup(name) if table is None else table.get(name)
            appends = table is not None and (earlier is None or earlier.appends)
            if earlier:
                recursive = earlier.recursive
                value = value if recursive else self.expand(value)
                variable = None if value else earlier
                if name == "MAKEFLAGS" and " -- " in earlier.value:
                    value = earlier.value.replace(" -- ", f" {value} -- ", 1)
                elif earlier.value:
                    value = f"{earlier.value} {value}"
        if variable is None:
            variable = self.variables.define(name, value, origin, recursive, place, table)
            if variable.origin == origin:
                variable.appends = appends
        if export is not None:
            variable.export = export
            self.variables.exportable[name] = None
            self.variables.edition += 1
        if private or table is not None:
            variable.private = private
        if name == "MAKEFLAGS" and table is None and self.on_new_flags:
            self.on_new_flags()
        return variable

    def shell(self) -> commands.RecipeShell:
        warn, self.warn_undefined = self.warn_undefined, False
        try:
            return commands.RecipeShell(self.value("SHELL"), self.value(".SHELLFLAGS"), self.value("IFS"))
        finally:
            self.warn_undefined = warn

    def shell_output(self, command: str) -> str:
        """Run a command with the exported variables. Returns its output, with plain line ends."""
        shell = self.shell()
        argv = shell.running(command) if self.one_shell and "\n" in command else commands.arguments_for(command, shell)
        if not argv:
            return ""
        printer = self.printer
        printer.enter()
        environment = self.exports.for_shell()
        if self._has_named_make and self.value("MAKE") in command:
            environment[SUBMAKE.encode()] = b"1"
            argv = commands.isolated(argv, self.value("MAKE"), environment)
        read_fd, write_fd = os.pipe()
        with open(read_fd, "rb") as pipe:
            try:
                pid = commands.spawn(argv, environment, (write_fd, printer.streams[1]))
            except OSError as error:
                printer.complain(f"{argv[0]}: {error.strerror}")
                pid = None
            finally:
                os.close(write_fd)
            output = pipe.read()
        status = commands.NOT_FOUND if pid is None else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.variables.define(".SHELLSTATUS", str(128 - status if status < 0 else status), Origin.OVERRIDE)
        return decode(output.partition(b"\0")[0]).replace("\r\n", "\n")


class Exports:
    """Builds commands' environments. The part that all share is worked out once for each state of the globals."""

    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        self._variables = expander.variables
        self._edition = -1
        self._fixed: commands.Environment = {}
        self._varying: list[str] = []
        self._given: list[str] = []
        self.shells_waiting = 0  # the calls of `$(shell)` whose environment is being built

    def for_shell(self) -> commands.Environment:
        self.shells_waiting += 1
        try:
            return self.environment()[0]
        finally:
            self.shells_waiting -= 1

    def environment(self) -> tuple[commands.Environment, list[str]]:
        """The environment for the expander's scope, and the names in it that a makefile or the command line has set."""
        if self._edition != self._variables.edition:
            self._sort_globals()
        expander, environment, given = self._expander, self._fixed.copy(), self._given
        own = self._own_names()
        for name in [name for name in self._varying if name not in own] + list(own):
            variable = expander.lookup(name)
            if variable and own.get(name, True):
                value = variable.value if _is_fixed(name, variable) else expander.expand_variable(name, variable)
                environment[encode(name)] = encode(value)
            elif name != "SHELL":
                environment.pop(encode(name), None)
        environment[b"MAKELEVEL"] = b"%d" % (expander.printer.level + 1)
        commands.leave_out_state(environment, b"TAR_OPTIONS")
        return environment, [*given, *filter(own.get, own)] if own else given

    def _sort_globals(self) -> None:
        variables, table = self._variables, self._variables.table
        self._edition = variables.edition
        self._fixed = {b"SHELL": os.environb[b"SHELL"]} if b"SHELL" in os.environb else {}
        self._varying, self._given = [], []
        for name in table if variables.export_all else variables.exportable:
            if (found := table.get(name)) and (found.export or self._is_exported(name, found, found.export)):
                if _is_fixed(name, found) and not found.private:
                    self._fixed[encode(name)] = encode(found.value)
                else:
                    self._varying.append(name)
                if found.origin not in _INHERITED and name not in _FLAGS:
                    self._given.append(name)

    def _own_names(self) -> dict[str, bool]:
        """The variables of the target and of those that need it, each with whether it is exported."""
        found: dict[str, list[Variable]] = {}
        scope, hides_private = self._expander.scope, False
        while scope.outer:
            for name, variable in scope.table.items() if isinstance(scope.table, dict) else ():
                if not ((hides_private and variable.private) or variable.origin == Origin.AUTOMATIC):
                    found.setdefault(name, []).append(variable)
            scope, hides_private = scope.outer, hides_private or scope.inherits
        own = {}
        for name, chain in found.items():
            if (outermost := self._variables.table.get(name)) and not outermost.private:
                chain.append(outermost)
            export = next((variable.export for variable in chain if variable.export is not None), None)
            own[name] = self._is_exported(name, chain[0], export)
        return own

    def _is_exported(self, name: str, variable: Variable, export: bool | None) -> bool:
        if export is not None:
            return export
        if variable.origin in (Origin.DEFAULT, Origin.AUTOMATIC) or not (name.isidentifier() and name.isascii()):
            return False
        return self._variables.export_all or variable.origin in _FROM_OUTSIDE or name == "MAKEFILES"


def _is_fixed(name: str, variable: Variable) -> bool:
    """Whether a value is exported without expansion, as is what came from the environment."""
    if variable.recursive and "$" in variable.value:
        return variable.origin in _INHERITED and name != "MAKEFLAGS" and not variable.appends
    return not variable.appends


def _parse(text: str, functions: Mapping[str, MakeFunction]) -> list[Piece]:
    """Split text into literal pieces, references and function calls."""
    pieces: list[Piece] = []
    start = 0
    while (dollar := text.find("$", start)) >= 0:
        if dollar > start:
            pieces.append(text[start:dollar])
        letter = text[dollar + 1 : dollar + 2]
        if letter in CLOSER:
            piece, start = _bracketed(text, dollar + 2, letter, functions)
        else:
            piece, start = "$" if letter in "$" else (REFERENCE, letter), dollar + 2
        pieces.append(piece)
    if start < len(text):
        pieces.append(text[start:])
    return pieces


def _bracketed(text: str, start: int, opener: str, functions: Mapping[str, MakeFunction]) -> tuple[Piece, int]:
    """Parse what follows `$(` or `${`. Returns the piece, and the index at which the text goes on."""
    found = _function_name(text, start)
    if found and (name := found[1]) in functions:
        end = closing(text, start, opener)
        if end < 0:
            return (SYNTAX_ERROR, f"unterminated call to function '{name}': missing '{CLOSER[opener]}'"), len(text)
        return (CALL, (name, _arguments(text[found.end() : end], opener, functions[name].most))), end + 1
    end = text.find(CLOSER[opener], start)
    if end < 0:
        return (SYNTAX_ERROR, "unterminated variable reference"), len(text)
    inside = text[start:end]
    if "$" not in inside:
        return (COMPUTED if ":" in inside else REFERENCE, inside), end + 1
    end = closing(text, start, opener)
    return ((COMPUTED, text[start:end]), end + 1) if end >= 0 else ((REFERENCE, inside), len(text))


def _arguments(text: str, opener: str, most: int) -> list[str]:
    arguments: list[str] = []
    closer, depth = CLOSER[opener], 0
    for part in text.split(","):
        if depth > 0 or len(arguments) == most > 0:
            arguments[-1] += "," + part
        else:
            arguments.append(part)
        depth += part.count(opener) - part.count(closer)
    return arguments
