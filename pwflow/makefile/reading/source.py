"""Goes through the lines of one makefile, or of one `$(eval)`, and tells each kind from the others."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pwflow.errors import Place
from pwflow.makefile.language.assignments import (
    Assignment,
    assign,
    name_of,
    parse_assignment,
    parse_with_modifiers,
)
from pwflow.makefile.names import split_names
from pwflow.makefile.reading.conditionals import KEYWORDS, Conditionals
from pwflow.makefile.reading.lines import Line, first_word, joined, logical_lines, without_comment
from pwflow.makefile.reading.open_rule import OpenRule
from pwflow.makefile.reading.rule_lines import read_rule_line
from pwflow.makefile.rules.files import parse_folders
from pwflow.makefile.text import SPACE, decode, parse_pattern
from pwflow.makefile.voice import Stop

if TYPE_CHECKING:
    from pwflow.makefile.reading.reader import Reader

_DIRECTIVES = ("export", "unexport", "vpath", "include", "-include", "sinclude", "load", "-load")
_SWITCHES = r"(?:(?:exclusive|reserve|local)\b[\s,]*)*"
_PROPERTIES = rf"(?is)[\s#]*pwflow\s*:\s*({_SWITCHES}(?:\w+\s*=|(?:cores|mem|gpus|retry|timeout)[ :]+\d|#|$).*)"
"""A comment may also just speak of pwflow."""
_NO_BREAK_SPACE = decode("\xa0".encode())
_bare_target = re.compile(r"[\w./][\w./+-]*:").fullmatch
"""Compilers write one such line for each header of each source file."""


class Source:
    def __init__(self, reader: Reader, text: str, start: Place | None, is_file: bool, sets_default: bool) -> None:
        """All lines of an `$(eval)` count as standing at `start`."""
        self._reader = reader
        self._expander = reader.expander
        self._start = start
        self._is_file = is_file
        self._sets_default = sets_default
        self._lines: Iterator[Line] = logical_lines(text)
        self._line_count = text.count("\n") + (not text.endswith("\n"))
        self._conditionals = Conditionals(reader.expander)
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
                self._open(OpenRule(self._reader, split_names(line[:-1]), double_colon=False, grouped=False))
            else:
                self._read_line(line)
        if conditionals.is_open:
            raise Stop("missing 'endif'", self._place(self._line_count + 1))
        self._end_rule()
        self._refuse_stray_properties()

    def _read_line(self, line: str) -> None:
        is_skipping = self._conditionals.is_skipping
        text = without_comment(joined(line, self._reader.database.posix)).lstrip(SPACE)
        if not text:
            if "pwflow" in line.lower() and not is_skipping:
                self._note_properties(line)
        elif assignment := parse_with_modifiers(text):
            if not is_skipping:
                self._end_rule()
                self._assign(assignment)
            elif assignment.operator == "define":
                self._body_of_define()
        elif (words := first_word(text))[0] in KEYWORDS:
            self._conditionals.obey(*words)
        elif not is_skipping:
            self._end_rule()
            if words[0] in _DIRECTIVES:
                self._obey(*words)
            elif line[0] == self._reader.recipe_prefix:
                raise Stop("recipe commences before first target", self._expander.place)
            elif rule := read_rule_line(self._reader, line):
                self._open(rule)

    def _open(self, rule: OpenRule) -> None:
        self._rule = rule
        if self._properties and not rule.is_special:
            from pwflow.makefile.reading.properties import parse_properties

            rule.properties = parse_properties(self._properties)
            self._properties = []
        rule.take_effect(self._sets_default)

    def _note_properties(self, comment: str) -> None:
        found = re.match(_PROPERTIES, joined(comment, posix=False).replace(_NO_BREAK_SPACE, " "))
        if found and found[1][:1] not in ("", "#"):
            self._properties.append((found[1], self._expander.place))

    def _refuse_stray_properties(self) -> None:
        if self._properties:
            raise Stop("no rule follows this 'pwflow:' comment", self._properties[0][1])

    def _end_rule(self) -> None:
        rule, self._rule = self._rule, None
        if rule:
            rule.record()

    def _assign(self, assignment: Assignment) -> None:
        expander, place = self._expander, self._expander.place
        if assignment.operator == "undefine":
            expander.variables.undefine(name_of(expander, assignment.name, trimmed=True), assignment.origin)
            return
        if assignment.operator == "define":
            head = parse_assignment(assignment.name) or Assignment(assignment.name, "=")
            if head.value:
                expander.voice.complain("extraneous text after 'define' directive", place)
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
            line = joined(line, self._reader.database.posix)
            word, rest = ("", "") if line[:1] == self._reader.recipe_prefix else first_word(line)
            if word == "endef" and without_comment(rest).strip(SPACE) and not self._conditionals.is_skipping:
                self._expander.voice.complain("extraneous text after 'endef' directive", self._place(number))
            depth += (word == "define") - (word == "endef")
            if depth < 0:
                return "\n".join(body)
            body.append(line)
        raise Stop("missing 'endef', unterminated 'define'", self._expander.place)

    def _obey(self, directive: str, rest: str) -> None:
        expander, reader = self._expander, self._reader
        if directive.endswith("load"):
            raise Stop(f"pwflow does not support the '{directive}' directive", expander.place)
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
