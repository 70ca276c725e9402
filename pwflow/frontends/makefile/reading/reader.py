"""Reads makefiles line by line into variables and rules. `rule_lines.py` takes the rules apart."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pwflow.errors import Place
from pwflow.frontends.makefile.language.assignments import (
    VariableAssignment,
    assign,
    name_of,
    parse_assignment,
    parse_with_modifiers,
)
from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.names import split_names, without_dot
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.reading.rule_lines import OpenRule, read_rule_line
from pwflow.frontends.makefile.rules.database import RuleDatabase
from pwflow.frontends.makefile.rules.files import parse_folders
from pwflow.frontends.makefile.text import (
    BLANK,
    SPACE,
    Line,
    decode,
    first_word,
    joined,
    logical_lines,
    parse_pattern,
    without_comment,
)

_TESTS = ("ifdef", "ifndef", "ifeq", "ifneq")
_KEYWORDS = (*_TESTS, "else", "endif")
_TAKING, _SEEKING, _PAST = range(3)
LARGEST_MAKEFILE = 256 << 20
_DEEPEST_INCLUDE = 1000
_DIRECTIVES = ("export", "unexport", "vpath", "include", "-include", "sinclude", "load", "-load")
_SWITCHES = r"(?:(?:exclusive|reserve|local)\b[\s,]*)*"
_PROPERTIES = rf"(?is)[\s#]*pwflow\s*:\s*({_SWITCHES}(?:\w+\s*=|(?:cores|mem|gpus|retry|timeout)[ :]+\d|#|$).*)"
"""Matches a comment that gives task properties, and not one that merely mentions pwflow."""
_NO_BREAK_SPACE = decode("\xa0".encode())
_bare_target = re.compile(r"[\w./][\w./+-]*:").fullmatch
"""Matches a line that is only `NAME:`. Compilers write one for each header of each source file."""


class Makefile(NamedTuple):
    """A makefile that was asked for, whether or not it was found."""

    name: str
    optional: bool
    named_at: Place | None
    problem: str | None
    """Why the file could not be read, if it could not."""


class MakefileReader:
    """Finds and opens makefiles, and remembers which were asked for, so that they can be remade."""

    def __init__(self, database: RuleDatabase, expander: Expander, include_folders: list[str]) -> None:
        self.database = database
        self.expander = expander
        self.recipe_prefix = "\t"
        self.makefiles: list[Makefile] = []
        self._folders = include_folders
        self._depth = 0
        expander.evaluate = self.evaluate

    def evaluate(self, text: str) -> None:
        self._read(text, self.expander.place, is_file=False, sets_default=True)

    def include(self, name: str, optional: bool, sets_default: bool = True, search: bool = True) -> Makefile:
        problem = None
        for path in [name, *(f"{folder}/{name}" for folder in self._folders if search and name[0] != "/")]:
            try:
                with open(path, "rb") as file:
                    content = file.read(-1 if os.path.isfile(path) else LARGEST_MAKEFILE + 1)
            except IsADirectoryError as error:
                raise MakeError(f"{path}: {error.strerror}") from None
            except OSError as error:
                problem = problem or error.strerror
                continue
            self.makefiles.append(makefile := Makefile(without_dot(path), optional, self.expander.place, None))
            self.read_file(makefile.name, content, sets_default)
            return makefile
        self.makefiles.append(Makefile(without_dot(name), optional, self.expander.place, problem))
        return self.makefiles[-1]

    def read_file(self, name: str, content: bytes, sets_default: bool = True) -> None:
        if len(content) > LARGEST_MAKEFILE:
            raise MakeError(f"'{name}' is larger than the limit of {LARGEST_MAKEFILE >> 20} MiB", self.expander.place)
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise MakeError("this file is UTF-16 text; save it as UTF-8", (name, 1))
        if self._depth > _DEEPEST_INCLUDE:
            raise MakeError(f"'{name}' is included more than {_DEEPEST_INCLUDE:,} deep", self.expander.place)
        assign(self.expander, VariableAssignment("MAKEFILE_LIST", "+=", name.replace("$", "$$")), None)
        text = decode(content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        if "\0" in text:
            raise MakeError("this is not a text file", (name, text.count("\n", 0, text.index("\0")) + 1))
        self._depth += 1
        self._read(text, (name, 1), True, sets_default)
        self._depth -= 1

    def _read(self, text: str, start: Place | None, is_file: bool, sets_default: bool) -> None:
        outer = self.expander.place
        try:
            _Parser(self, text, start, is_file, sets_default).read()
        finally:
            self.expander.place = outer


class _Parser:
    """Goes through the lines of one makefile, or of one `$(eval)`, all of whose lines count as standing at `start`."""

    def __init__(
        self, reader: MakefileReader, text: str, start: Place | None, is_file: bool, sets_default: bool
    ) -> None:
        self._reader = reader
        self._database = reader.database
        self._expander = reader.expander
        self._start = start
        self._is_file = is_file
        self._sets_default = sets_default
        self._lines: Iterator[Line] = logical_lines(text)
        self._line_count = text.count("\n") + (not text.endswith("\n"))
        self._conditionals = _Conditionals(reader.expander)
        self._rule: OpenRule | None = None
        self._properties: list[tuple[str, Place | None]] = []

    def _place(self, number: int) -> Place | None:
        return (self._start[0], number) if self._is_file and self._start else self._start

    def read(self) -> None:
        expander, conditionals = self._expander, self._conditionals
        for line, number in self._lines:
            if not line:
                continue
            prefix = self._reader.recipe_prefix
            if self._rule and line[0] == prefix:
                if not conditionals.is_skipping:
                    self._rule.add_line(line[1:].replace("\n" + line[0], "\n"), self._place(number))
                continue
            expander.place = self._place(number)
            if line[-1] == ":" and line[0] != prefix and _bare_target(line) and not conditionals.is_skipping:
                self._end_rule()
                self._open(
                    OpenRule(self._database, expander, split_names(line[:-1]), double_colon=False, grouped=False)
                )
            else:
                self._read_line(line)
        if conditionals.is_open:
            raise MakeError("missing 'endif'", self._place(self._line_count + 1))
        self._end_rule()
        self._refuse_stray_properties()

    def _read_line(self, line: str) -> None:
        is_skipping = self._conditionals.is_skipping
        text = without_comment(joined(line, self._database.posix)).lstrip(SPACE)
        if not text:
            if "pwflow" in line.lower() and not is_skipping:
                self._note_properties(line)
        elif assignment := parse_with_modifiers(text):
            if not is_skipping:
                self._end_rule()
                self._assign(assignment)
            elif assignment.operator == "define":
                self._body_of_define()
        elif (words := first_word(text))[0] in _KEYWORDS:
            self._conditionals.apply(*words)
        elif not is_skipping:
            self._end_rule()
            if words[0] in _DIRECTIVES:
                self._apply(*words)
            elif line[0] == self._reader.recipe_prefix:
                raise MakeError("recipe commences before first target", self._expander.place)
            elif rule := read_rule_line(self._database, self._expander, line, self._reader.recipe_prefix):
                self._open(rule)

    def _open(self, rule: OpenRule) -> None:
        self._rule = rule
        if self._properties and not rule.is_special:
            from pwflow.frontends.makefile.reading.properties import parse_properties

            rule.properties = parse_properties(self._properties)
            self._properties = []
        rule.take_effect(self._sets_default)

    def _note_properties(self, comment: str) -> None:
        found = re.match(_PROPERTIES, joined(comment, posix=False).replace(_NO_BREAK_SPACE, " "))
        if found and found[1][:1] not in ("", "#"):
            self._properties.append((found[1], self._expander.place))

    def _refuse_stray_properties(self) -> None:
        if self._properties:
            raise MakeError("no rule follows this 'pwflow:' comment", self._properties[0][1])

    def _end_rule(self) -> None:
        rule, self._rule = self._rule, None
        if rule:
            rule.record()

    def _assign(self, assignment: VariableAssignment) -> None:
        expander, place = self._expander, self._expander.place
        if assignment.operator == "undefine":
            expander.variables.undefine(name_of(expander, assignment.name, trimmed=True), assignment.origin)
            return
        if assignment.operator == "define":
            head = parse_assignment(assignment.name) or VariableAssignment(assignment.name, "=")
            if head.value:
                expander.printer.complain("extraneous text after 'define' directive", place)
            name = name_of(expander, head.name, trimmed=True)
            assignment = assignment._replace(name=name, operator=head.operator, value=self._body_of_define())
        elif "$" in assignment.name or not assignment.name:
            assignment = assignment._replace(name=name_of(expander, assignment.name))
        variable = assign(expander, assignment, place)
        if assignment.name == ".RECIPEPREFIX":
            self._reader.recipe_prefix = variable.value[:1] or "\t"

    def _body_of_define(self) -> str:
        body: list[str] = []
        depth = 0
        for line, number in self._lines:
            line = joined(line, self._database.posix)
            word, rest = ("", "") if line[:1] == self._reader.recipe_prefix else first_word(line)
            if word == "endef" and without_comment(rest).strip(SPACE) and not self._conditionals.is_skipping:
                self._expander.printer.complain("extraneous text after 'endef' directive", self._place(number))
            depth += (word == "define") - (word == "endef")
            if depth < 0:
                return "\n".join(body)
            body.append(line)
        raise MakeError("missing 'endef', unterminated 'define'", self._expander.place)

    def _apply(self, directive: str, rest: str) -> None:
        expander, reader = self._expander, self._reader
        if directive.endswith("load"):
            raise MakeError(f"pwflow does not support the '{directive}' directive", expander.place)
        text = expander.expand(rest)
        if directive.endswith("export"):
            if not rest:
                expander.variables.export_all = directive == "export"
            for name in text.split():
                expander.variables.set_export(name, directive == "export", expander.place)
        elif directive == "vpath":
            word, folders = first_word(text)
            paths, pattern = reader.database.search_paths, parse_pattern(word)
            if folders:
                paths.append((pattern, parse_folders(folders)))
            else:
                paths[:] = [path for path in paths if word and path[0] != pattern]
        else:
            for name in split_names(text):
                reader.include(name, optional=directive != "include", sets_default=self._sets_default)


class _Malformed(Exception):
    pass


class _Conditionals:
    """The open `ifeq`, `ifdef` and their like, within one makefile or one `$(eval)`."""

    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        self._states: list[int] = []
        self._has_else: list[bool] = []
        self.is_skipping = False

    @property
    def is_open(self) -> bool:
        return bool(self._states)

    def apply(self, keyword: str, rest: str) -> None:
        try:
            if keyword in _TESTS:
                self._states.append(_PAST if self.is_skipping else self._test(keyword, rest))
                self._has_else.append(False)
            elif not self._states:
                raise MakeError(f"extraneous '{keyword}'", self._expander.place)
            elif keyword == "else":
                self._else(rest)
            else:
                self._nothing_after(keyword, rest)
                del self._states[-1], self._has_else[-1]
        except _Malformed:
            raise MakeError("invalid syntax in conditional", self._expander.place) from None
        self.is_skipping = bool(self._states) and self._states[-1] != _TAKING

    def _else(self, rest: str) -> None:
        if self._has_else[-1]:
            raise MakeError("only one 'else' per conditional", self._expander.place)
        keyword, condition = first_word(rest)
        self._has_else[-1] = not rest
        state = self._states[-1] = _TAKING if self._states[-1] == _SEEKING else _PAST
        if keyword not in _TESTS:
            self._nothing_after("else", rest)
        elif state == _TAKING:
            self._states[-1] = self._test(keyword, condition)

    def _nothing_after(self, keyword: str, rest: str) -> None:
        if rest.strip(SPACE):
            self._expander.printer.complain(f"extraneous text after '{keyword}' directive", self._expander.place)

    def _test(self, keyword: str, text: str) -> int:
        expander = self._expander
        if keyword.endswith("def"):
            name = expander.expand(text).rstrip(SPACE)
            if any(blank in name for blank in SPACE):
                raise _Malformed
            variable = expander.lookup(name)
            holds = bool(variable and variable.value)
        else:
            left, right, rest = _in_brackets(text) if text.startswith("(") else _in_quotes(text)
            left = expander.expand(left)
            self._nothing_after(keyword, rest)
            holds = left == expander.expand(right)
        return _TAKING if holds != keyword.startswith("ifn") else _SEEKING


def _in_brackets(text: str) -> tuple[str, str, str]:
    comma = _outside_brackets(text, ",", 1)
    end = _outside_brackets(text, ")", comma + 1)
    return text[1:comma].rstrip(BLANK), text[comma + 1 : end].lstrip(SPACE), text[end + 1 :]


def _outside_brackets(text: str, wanted: str, start: int) -> int:
    at = text.find(wanted, start)
    while at >= 0 and text.count("(", start, at) > text.count(")", start, at):
        at = text.find(wanted, at + 1)
    if at < 0:
        raise _Malformed
    return at


def _in_quotes(text: str) -> tuple[str, str, str]:
    sides = []
    for _ in range(2):
        if not text.startswith(("'", '"')) or text[0] not in text[1:]:
            raise _Malformed
        side, _quote, text = text[1:].partition(text[0])
        sides.append(side)
        text = text.lstrip(SPACE)
    return sides[0], sides[1], text
