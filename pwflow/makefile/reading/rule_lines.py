"""Takes apart a line that has to be a rule or a target's variable.

Only as much is expanded as it takes to find the colon, since a variable's value must stay as it is written.
"""

from __future__ import annotations

import re
from bisect import insort
from typing import TYPE_CHECKING

from pwflow.makefile.language.assignments import Assignment, assign, name_of, parse_with_modifiers
from pwflow.makefile.language.variables import COMMAND_LINE, ENVIRONMENT_OVERRIDE, OVERRIDE, Scope
from pwflow.makefile.names import split_names
from pwflow.makefile.reading.lines import joined
from pwflow.makefile.reading.open_rule import OpenRule
from pwflow.makefile.rules.database import PatternVariable
from pwflow.makefile.text import SPACE, after_reference, find_unescaped, parse_pattern
from pwflow.makefile.voice import Stop

if TYPE_CHECKING:
    from pwflow.makefile.reading.reader import Reader

_word_end = re.compile(r"\\[:\\]|[$ \t]|:+").search


def read_rule_line(reader: Reader, line: str) -> OpenRule | None:
    expander, posix = reader.expander, reader.database.posix
    text, end = find_unescaped(line, ";#", outside_references=True) if ";" in line or "#" in line else (line, -1)
    command = text[end + 1 :] if end >= 0 and text[end] == ";" else None
    text = joined(text if end < 0 else text[:end], posix)
    if command is not None and not text.strip(SPACE):
        raise Stop("missing rule before recipe", expander.place)
    head, colon, rest = _up_to_colon(reader, text)
    if colon < 0:
        if not head.strip(SPACE):
            return None
        hint = " (did you mean TAB instead of 8 spaces?)" * (reader.recipe_prefix == "\t" and line[:8] == " " * 8)
        raise Stop("missing separator" + hint, expander.place)
    grouped, double = head[colon - 1 : colon] == "&", head[colon + 1 : colon + 2] == ":"
    targets, expanded = split_names(head[: colon - grouped]), head[colon + 1 + double :]
    rule = OpenRule(reader, targets, double, grouped)
    if not targets:
        return rule
    if assignment := parse_with_modifiers(expanded + rest):
        if assignment.operator in ("define", "undefine"):
            raise Stop("Malformed target-specific variable definition", expander.place)
        if command is not None:
            assignment = assignment._replace(value=f"{assignment.value};{joined(command, posix)}")
        _assign_for(reader, targets, assignment)
        return None
    needs = expanded + expander.expand(find_unescaped(rest, "=")[0] if "\\=" in rest else rest)
    if command is None and ";" in needs:
        needs, end = find_unescaped(needs, ";")
        needs, command = (needs, None) if end < 0 else (needs[:end], needs[end + 1 :])
    rule.set_needs(needs)
    if command is not None:
        rule.add_line(command.replace("\n" + reader.recipe_prefix, "\n"), expander.place)
    return rule


def _up_to_colon(reader: Reader, text: str) -> tuple[str, int, str]:
    """The expanded start of the line, where its colon is or -1, and the rest as it was written."""
    colon = text.find(":")
    if colon >= 0 and "$" not in text[:colon] and "\\" not in text[:colon]:
        end = colon + 1 + (text[colon + 1 : colon + 2] == ":")
        return text[:end], colon, text[end:]
    head, start = "", 0
    while start < len(text):
        end, searched = _end_of_word(text, start), len(head)
        head, colon = find_unescaped(head + reader.expander.expand(text[start:end]), ":", searched)
        if colon >= 0:
            return head, colon, text[end:]
        start = end
    return head, -1, ""


def _end_of_word(text: str, at: int) -> int:
    while found := _word_end(text, at):
        at = after_reference(text, found.start()) if found[0] == "$" else found.end()
        if found[0][0] not in "$\\":
            return at
    return len(text)


def _assign_for(reader: Reader, targets: list[str], assignment: Assignment) -> None:
    expander, database = reader.expander, reader.database
    for name in targets:
        before, after = parse_pattern(name)
        outer = expander.scope
        if after is None:
            target = database.enter(before)
            target.variables = table = target.variables or {}
            expander.scope = Scope(table, outer, inherits=True)
        try:
            named = assignment._replace(name=name_of(expander, assignment.name))
            own = _unless_overridden(reader, named)
            if after is None:
                assign(expander, own, expander.place, table)
                continue
        finally:
            expander.scope = outer
        if named.operator == "+=":  # with the command line's value, which make then has twice
            own = own._replace(operator="+=")
        if own.operator in (":=", "::="):
            own = own._replace(value=expander.expand(own.value).replace("$", "$$"))
        entry = PatternVariable((before, after), own, expander.place)
        insort(database.pattern_variables, entry, key=lambda entry: sum(map(len, entry.pattern)))


def _unless_overridden(reader: Reader, assignment: Assignment) -> Assignment:
    """The command line wins over a target's variable too."""
    given = reader.expander.variables.table.get(assignment.name)
    if assignment.origin == OVERRIDE or not given or given.origin not in (COMMAND_LINE, ENVIRONMENT_OVERRIDE):
        return assignment
    if given.recursive:
        return assignment._replace(operator="=", value=given.value, origin=given.origin)
    return assignment._replace(operator=":=", value=given.value.replace("$", "$$"), origin=given.origin)
