"""Expands text in a scope. Each text is parsed once, since the same recipes and variables come again and again."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pwflow.errors import Place
from pwflow.frontends.makefile.language.syntax import CALL, COMPUTED, REFERENCE, Function, Piece, parse
from pwflow.frontends.makefile.language.text_functions import Misuse, substitute_endings
from pwflow.frontends.makefile.language.variables import Scope, Variable, Variables
from pwflow.frontends.makefile.voice import Stop, Voice

_MOST_CACHED = 1 << 24


class Expander:
    evaluate: Callable[[str], None]
    """Reads text as part of a makefile."""

    def __init__(self, variables: Variables, functions: Mapping[str, Function], voice: Voice) -> None:
        self.variables = variables
        self.functions = functions
        self.voice = voice
        self.scope = variables.scope
        self.place: Place | None = None
        """The line that is being read, or the recipe's line that is being expanded."""
        self.warn_undefined = False
        self.one_shell = False
        """Under .ONESHELL, `$(shell)` too gives its shell several lines."""
        self.arguments_bound = 0
        """How many of $(1), $(2) and so on the calls in progress have set."""
        self.values_used: dict[str, str] | None = None
        """If set, it gets the value of each variable that is referred to."""
        self._defined_at: Place | None = None
        self._parsed: dict[str, list[Piece]] = {}
        self._cached_size = 0

    def mistake(self, message: str) -> Stop:
        """It is laid at the door of the variable whose value holds it."""
        return Stop(message, self._defined_at or self.place)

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
        for piece in self._parsed.get(text) or self._parse(text):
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
                raise self.mistake(content)
        return "".join(results)

    def _parse(self, text: str) -> list[Piece]:
        self._cached_size += len(text)
        if self._cached_size > _MOST_CACHED:
            self._parsed.clear()
            self._cached_size = 0
        pieces = self._parsed[text] = parse(text, self.functions)
        return pieces

    def _computed(self, reference: str) -> str:
        name, _, substitution = reference.partition(":")
        old, equals, new = substitution.partition("=")
        return substitute_endings(old, new, self.value(name)) if equals else self.value(reference)

    def call(self, name: str, arguments: list[str]) -> str:
        function = self.functions[name]
        if len(arguments) < function.least:
            raise self.mistake(f"insufficient number of arguments ({len(arguments)}) to function '{name}'")
        try:
            result: str = function.run(*arguments) if function.is_pure else function.run(self, arguments)
        except Misuse as error:
            raise self.mistake(str(error)) from None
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
            if self.warn_undefined:
                self.voice.complain(f"warning: undefined variable '{name}'", self.place)
            return ""
        if variable.appends or (variable.recursive and "$" in variable.value):
            text = self.expand_variable(name, variable)
        else:
            text = variable.value
        if self.values_used is not None:
            self.values_used[name] = text
        return text

    def expand_variable(self, name: str, variable: Variable, may_recurse: bool = False) -> str:
        outer = self._defined_at, self.place, variable.is_expanding
        self._defined_at = variable.place or self._defined_at
        self.place = self.place or variable.place
        try:
            if variable.is_expanding and not may_recurse:
                raise self.mistake(f"Recursive variable '{name}' references itself (eventually)")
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
