"""Parses variable assignments, and carries them out."""

from __future__ import annotations

import re
from typing import NamedTuple

from pwflow.errors import Place
from pwflow.frontends.makefile.language.expansion import FILE, OVERRIDE, Expander, Table, Variable
from pwflow.frontends.makefile.language.functions import shell_output
from pwflow.frontends.makefile.text import SPACE, after_reference

_next_stop = re.compile(r"[$ \t#=:]|[+?!]=").search
_operator = re.compile(r"[ \t]*(=|::?=|[+?!]=)").match
_MODIFIERS = ("export", "override", "private")


class VariableAssignment(NamedTuple):
    """A parsed assignment. For `define` and `undefine`, that word is the operator and the rest of the line the name."""

    name: str
    operator: str
    value: str = ""
    origin: int = FILE
    export: bool = False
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
    origin = OVERRIDE if "override" in modifiers else FILE
    return assignment._replace(origin=origin, export="export" in modifiers, private="private" in modifiers)


def name_of(expander: Expander, text: str, trimmed: bool = False) -> str:
    """Expand a variable's name. Blanks that a reference yields belong to it, since `$(space) :=` is an idiom."""
    name = expander.expand(text)
    name = name.strip(SPACE) if trimmed else name
    if not name:
        raise expander.error("empty variable name")
    return name


def assign(
    expander: Expander, assignment: VariableAssignment, place: Place | None, table: Table | None = None
) -> Variable:
    """Carry out an assignment whose name is expanded. `table` is a target's or a pattern's, and heads the scope."""
    name, operator, value, origin, export, private = assignment
    recursive, appends, variable = True, False, None
    if operator in (":=", "::="):
        value, recursive = expander.expand(value), False
    elif operator == "!=":
        value = shell_output(expander, expander.expand(value)).removesuffix("\n").replace("\n", " ")
    elif operator == "?=":
        variable = expander.lookup(name)
    elif operator == "+=":
        earlier = expander.lookup(name) if table is None else table.get(name)
        appends = table is not None and (earlier is None or earlier.appends)
        if earlier:
            recursive = earlier.recursive
            value = value if recursive else expander.expand(value)
            variable = None if value else earlier
            value = f"{earlier.value} {value}" if earlier.value else value
    if variable is None:
        variable = expander.variables.define(name, value, origin, recursive, place, table)
        if variable.origin == origin:
            variable.appends = appends
    if export:
        variable.export = True
        expander.variables.edition += 1
    if private or table is not None:
        variable.private = private
    return variable
