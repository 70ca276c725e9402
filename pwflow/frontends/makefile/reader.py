"""Reads makefiles line by line into variables and rules, and enters those in the database."""

from __future__ import annotations

import os
import re
from bisect import insort
from collections.abc import Iterator
from typing import NamedTuple

from pwflow.errors import Place
from pwflow.frontends.makefile.expansion import (
    Expander,
    Origin,
    Scope,
    VariableAssignment,
    parse_assignment,
    parse_with_modifiers,
)
from pwflow.frontends.makefile.names import split_names, without_dot
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.builtin import POSIX_VARIABLES
from pwflow.frontends.makefile.rules.database import (
    DEFERRED,
    Comments,
    Edge,
    MakeRecipe,
    PatternRule,
    PatternVariable,
    RuleDatabase,
    Target,
    parse_needs,
)
from pwflow.frontends.makefile.rules.search import parse_folders
from pwflow.frontends.makefile.text import (
    BLANK,
    SPACE,
    Line,
    Pattern,
    after_reference,
    decode,
    fill,
    find_unescaped,
    first_word,
    joined,
    logical_lines,
    parse_pattern,
    stem_of,
    without_comment,
)
from pwflow.remote.files.caching import refresh_name

_TESTS = ("ifdef", "ifndef", "ifeq", "ifneq")
_KEYWORDS = (*_TESTS, "else", "endif")
_TAKING, _SEEKING, _PAST = range(3)  # a conditional's present branch holds; none has held yet; an earlier one has
LARGEST_MAKEFILE = 256 << 20
_DEEPEST_INCLUDE = 1000
_DIRECTIVES = ("export", "unexport", "vpath", "include", "-include", "sinclude", "load", "-load")
_SWITCHES = r"(?:(?:exclusive|reserve|local)\b[\s,]*)*"
_VALUES = r"\w+\s*=|\w+:\s*\d|(?:cores?|mem|gpus|retry|timeout)\s+\d|\$[({]|--(?:core|mem|gpu)|\d+ *(?:core|gpu)"
_PROPERTIES = rf"(?is)[\s#]*pwflow(?:\s*:\s*|\s+(?=(?:cores|mem|gpus|time\w*)=))({_SWITCHES}(?:{_VALUES}|#|$).*)"
"""Matches a comment that gives task properties, and not one that merely mentions pwflow."""
_UP_TO_SHELL_COMMENT = r"""(?s)(?:[^'"\\]|\\.|'[^']*'|"(?:\\.|[^"\\])*")*?(?<![^\s@])#"""
_NO_BREAK_SPACE = decode("\xa0".encode())
_plain_rule = re.compile(r"([\w./][\w./+-]*):([\w./+ -]*)").fullmatch
"""Matches a rule that is only names, and so has nothing to expand. Generated makefiles are mostly these."""


class Makefile(NamedTuple):
    """A makefile that was asked for, whether or not it was found."""

    name: str
    optional: bool
    named_at: Place | None
    problem: str | None  # why the file could not be read, if it could not


class MakefileReader:
    """Finds and opens makefiles, and remembers which were asked for, so that they can be remade."""

    def __init__(self, database: RuleDatabase, expander: Expander) -> None:
        self.database = database
        self.expander = expander
        self.recipe_prefix = "\t"
        self.makefiles: list[Makefile] = []
        self.folders: list[str] = []  # where included makefiles are looked for
        self.comments_above: Comments = ()  # those above the line that is being expanded, for the rules that it makes
        self.comments_taken = 0
        self._depth = 0
        expander.evaluate = self.evaluate

    def evaluate(self, text: str) -> None:
        self._read(text, self.expander.place, is_file=False, sets_default=True)

    def include(self, name: str, optional: bool, sets_default: bool = True, search: bool = True) -> Makefile:
        problem = None
        for path in [name, *(f"{folder}/{name}" for folder in self.folders if search and name[0] != "/")]:
            refresh_name(path)
            try:
                with open(path, "rb") as file:
                    content = file.read(-1 if os.path.isfile(path) else LARGEST_MAKEFILE + 1)
            except IsADirectoryError as error:
                raise MakeError(f"{path}: {error.strerror}") from None
            except OSError as error:
                problem = problem or error.strerror
                if isinstance(error, PermissionError) and os.path.exists(path):
                    name, problem = path, error.strerror
                    break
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
        self.expander.assign(VariableAssignment("MAKEFILE_LIST", "+=", name.replace("$", "$$")), None)
        text = decode(content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        if "\0" in text:
            if (at := ("\n" + text).find("\n\0")) >= 0:
                place = name, text.count("\n", 0, at) + 1
                self.expander.printer.complain("warning: NUL character seen; rest of line ignored", place)
            text = re.sub("\0.*", "", text)
        self._depth += 1
        self._read(text, (name, 1), is_file=True, sets_default=sets_default)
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
        self._comments: Comments = ()  # the `# pwflow:` comments that wait for their rule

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
                    self._rule.add_line(text := line[1:].replace("\n" + prefix, "\n"), self._place(number))
                    if "#" in text and "pwflow" in text.lower() and (found := re.match(_UP_TO_SHELL_COMMENT, text)):
                        self._comments += _properties_in(self._database, text[found.end() :], self._place(number))
                    if self._comments and not self._rule.is_special:
                        self._rule.comments, self._comments = self._rule.comments + self._comments, ()
                continue
            expander.place = self._place(number)
            if (plain := _plain_rule(line)) and line[0] != prefix and not conditionals.is_skipping:
                self._end_rule()
                rule = OpenRule(self._database, expander, split_names(plain[1]))
                rule.set_needs(plain[2])
                self._open(rule)
            else:
                self._read_line(line)
        if conditionals.states:
            raise MakeError("missing 'endif'", self._place(self._line_count + 1))
        self._end_rule()
        if self._comments:
            raise MakeError("no rule follows this 'pwflow:' comment", self._comments[0][1])

    def _read_line(self, line: str) -> None:
        is_skipping = self._conditionals.is_skipping
        text = without_comment(joined(line, self._database.posix)).lstrip(SPACE)
        if "#" in line and "pwflow" in line.lower() and not is_skipping:
            self._note_comment(line, text)
        if not text:
            return
        if assignment := parse_with_modifiers(text):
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
            else:
                self._read_rule(line)

    def _read_rule(self, line: str) -> None:
        reader = self._reader
        outer, taken = reader.comments_above, reader.comments_taken
        reader.comments_above += self._comments
        rule = read_rule_line(self._database, self._expander, line, reader.recipe_prefix)
        reader.comments_above = outer
        if rule:
            self._open(rule)
        elif taken != reader.comments_taken:
            self._comments = ()

    def _open(self, rule: OpenRule) -> None:
        self._rule = rule
        if (self._comments or self._reader.comments_above) and not rule.is_special:
            rule.comments, self._comments = self._reader.comments_above + self._comments, ()
            self._reader.comments_taken += 1
        rule.take_effect(self._sets_default)

    def _note_comment(self, line: str, before: str) -> None:
        line, at = find_unescaped(line, "#", outside_references=True)
        comments = _properties_in(self._database, line[at:], self._expander.place) if at >= 0 else ()
        if comments and before and (":" not in before or parse_with_modifiers(before)):
            text = "warning: this 'pwflow:' comment has no effect; put it above a rule"
            self._expander.printer.complain(text, self._expander.place)
        else:
            self._comments += comments

    def _end_rule(self) -> None:
        rule, self._rule = self._rule, None
        if rule:
            rule.record()

    def _assign(self, assignment: VariableAssignment) -> None:
        expander, place = self._expander, self._expander.place
        if assignment.operator == "undefine":
            expander.variables.undefine(expander.expand_name(assignment.name, trimmed=True), assignment.origin)
            return
        if assignment.operator == "define":
            head = parse_assignment(assignment.name) or VariableAssignment(assignment.name, "=")
            if head.value:
                expander.printer.complain("extraneous text after 'define' directive", place)
            name = expander.expand_name(head.name, trimmed=True)
            assignment = assignment._replace(name=name, operator=head.operator, value=self._body_of_define())
        elif "$" in assignment.name or not assignment.name:
            assignment = assignment._replace(name=expander.expand_name(assignment.name))
        variable = expander.assign(assignment, place)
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


def _properties_in(database: RuleDatabase, comment: str, place: Place | None) -> Comments:
    """What a comment gives as task properties. Unless that has variables, a mistake in it is reported at once."""
    if "pwflow" not in comment.lower():
        return ()
    found = re.match(_PROPERTIES, re.sub(r"\\\n[\s#]*", " ", comment).replace(_NO_BREAK_SPACE, " "))
    if not found or found[1][:1] in ("", "#"):
        return ()
    comments = ((found[1], place),)
    database.names_software |= "software" in found[1] or "container" in found[1]
    database.leases_gpus |= "gpu" in found[1].lower()
    if "$" not in found[1]:
        from pwflow.frontends.makefile.properties import parse_properties

        parse_properties(comments, lambda text, _: text)
    return comments


class _Malformed(Exception):
    """A conditional's syntax is invalid."""


class _Conditionals:
    """The open `ifeq`, `ifdef` and their like, within one makefile or one `$(eval)`."""

    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        self.states: list[int] = []  # the outermost first
        self._has_else: list[bool] = []
        self.is_skipping = False

    def apply(self, keyword: str, rest: str) -> None:
        try:
            if keyword in _TESTS:
                self.states.append(_PAST if self.is_skipping else self._test(keyword, rest))
                self._has_else.append(False)
            elif not self.states:
                raise MakeError(f"extraneous '{keyword}'", self._expander.place)
            elif keyword == "else":
                self._else(rest)
            else:
                self._nothing_after(keyword, rest)
                del self.states[-1], self._has_else[-1]
        except _Malformed:
            raise MakeError("invalid syntax in conditional", self._expander.place) from None
        self.is_skipping = bool(self.states) and self.states[-1] != _TAKING

    def _else(self, rest: str) -> None:
        if self._has_else[-1]:
            raise MakeError("only one 'else' per conditional", self._expander.place)
        keyword, condition = first_word(rest)
        self._has_else[-1] = not rest
        state = self.states[-1] = _TAKING if self.states[-1] == _SEEKING else _PAST
        if keyword not in _TESTS:
            self._nothing_after("else", rest)
        elif state == _TAKING:
            self.states[-1] = self._test(keyword, condition)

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


_word_end = re.compile(r"\\[:\\]|[$ \t]|:+").search


def read_rule_line(database: RuleDatabase, expander: Expander, line: str, recipe_prefix: str) -> OpenRule | None:
    """Returns the rule that the line opens, or None if it only sets a target's variable or expands to nothing.

    Only as much is expanded as it takes to find the colon, since a variable's value must stay as it is written.
    """
    posix = database.posix
    text, end = find_unescaped(line, ";#", outside_references=True) if ";" in line or "#" in line else (line, -1)
    command = text[end + 1 :] if end >= 0 and text[end] == ";" else None
    text = joined(text if end < 0 else text[:end], posix)
    if command is not None and not text.strip(SPACE):
        raise MakeError("missing rule before recipe", expander.place)
    head, colon, rest = _up_to_colon(expander, text)
    if colon < 0:
        if not head.strip(SPACE):
            return None
        hint = " (did you mean TAB instead of 8 spaces?)" * (recipe_prefix == "\t" and line[:8] == " " * 8)
        if re.match(r"\s*ifn?eq\S", line):
            hint = " (ifeq/ifneq must be followed by whitespace)"
        raise MakeError("missing separator" + hint, expander.place)
    grouped, double = head[colon - 1 : colon] == "&", head[colon + 1 : colon + 2] == ":"
    targets, expanded = split_names(head[: colon - grouped]), head[colon + 1 + double :]
    rule = OpenRule(database, expander, targets, double, grouped)
    if not targets:
        return rule
    if (assignment := parse_with_modifiers(expanded + rest)) and assignment.operator not in ("define", "undefine"):
        if command is not None:
            assignment = assignment._replace(value=f"{assignment.value};{joined(command, posix)}")
        _assign_for(database, expander, targets, assignment)
        return None
    needs = expanded + expander.expand(find_unescaped(rest, "=")[0] if "\\=" in rest else rest)
    if command is None and ";" in needs:
        needs, end = find_unescaped(needs, ";")
        needs, command = (needs, None) if end < 0 else (needs[:end], needs[end + 1 :])
    rule.set_needs(needs)
    if command is not None:
        rule.add_line(command.replace("\n" + recipe_prefix, "\n"), expander.place)
    return rule


def _up_to_colon(expander: Expander, text: str) -> tuple[str, int, str]:
    """Returns the expanded start of the line, the index of its colon or -1, and the rest as it was written."""
    colon = text.find(":")
    if colon >= 0 and "$" not in text[:colon] and "\\" not in text[:colon]:
        end = colon + 1 + (text[colon + 1 : colon + 2] == ":")
        return text[:end], colon, text[end:]
    head, start = "", 0
    while start < len(text):
        end, searched = _end_of_word(text, start), len(head)
        head, colon = find_unescaped(head + expander.expand(text[start:end]), ":", searched)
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


def _assign_for(database: RuleDatabase, expander: Expander, targets: list[str], assignment: VariableAssignment) -> None:
    for name in targets:
        before, after = parse_pattern(name)
        outer = expander.scope
        if after is None:
            target = database.enter(before)
            target.variables = table = target.variables or {}
            expander.scope = Scope(table, outer, inherits=True)
        try:
            named = assignment._replace(name=expander.expand_name(assignment.name))
            own = _unless_overridden(expander, named)
            if after is None:
                expander.assign(own, expander.place, table)
                continue
        finally:
            expander.scope = outer
        if named.operator == "+=":  # make then has the command line's value twice
            own = own._replace(operator="+=")
        if own.operator in (":=", "::=", ":::="):
            own = own._replace(value=expander.expand(own.value).replace("$", "$$"))
        entry = PatternVariable((before, after), own, expander.place)
        insort(database.pattern_variables, entry, key=lambda entry: sum(map(len, entry.pattern)))


def _unless_overridden(expander: Expander, assignment: VariableAssignment) -> VariableAssignment:
    """The command line wins over a target's variable too."""
    given = expander.variables.table.get(assignment.name)
    winning = (Origin.COMMAND_LINE, Origin.ENVIRONMENT_OVERRIDE)
    if assignment.origin == Origin.OVERRIDE or not given or given.origin not in winning:
        return assignment
    if given.recursive:
        return assignment._replace(operator="=", value=given.value, origin=given.origin)
    return assignment._replace(operator=":=", value=given.value.replace("$", "$$"), origin=given.origin)


class OpenRule:
    """A rule whose recipe is still being read. `record` enters it in the database."""

    comments: Comments = ()
    _static: Pattern | None = None
    _needs = ""
    _recipe: MakeRecipe | None = None

    def __init__(
        self, database: RuleDatabase, expander: Expander, targets: list[str], double: bool = False, group: bool = False
    ) -> None:
        self._database = database
        self._expander = expander
        self._place = expander.place
        self._targets = targets
        self._double_colon = double  # written `a:: b`
        self._grouped = group  # written `a b &: c`

    @property
    def is_special(self) -> bool:
        """Whether the rule only says something of other targets, as `.PHONY` does."""
        return any(re.fullmatch(r"\.[A-Z_]{2,}", name) and name != ".DEFAULT" for name in self._targets)

    def set_needs(self, text: str) -> None:
        text, colon = find_unescaped(text, ":") if ":" in text else (text, -1)
        if colon >= 0:
            patterns = split_names(text[:colon], wildcards=False)
            if len(patterns) != 1:
                raise MakeError("multiple target patterns" if patterns else "missing target pattern", self._place)
            self._static, text = parse_pattern(patterns[0]), text[colon + 1 :].replace("\\:", ":")
            if self._static[1] is None:
                raise MakeError("target pattern contains no '%'", self._place)
        self._needs = text.strip(SPACE)

    def add_line(self, line: str, place: Place | None) -> None:
        if self._recipe is None:
            self._recipe = MakeRecipe([], place or ("<eval>", 0))
        self._recipe.lines.append(line)

    def take_effect(self, sets_default: bool) -> None:
        """Apply what holds from the rule's first line on: some special targets, and the default goal."""
        variables = self._expander.variables
        goal = variables.table.get(".DEFAULT_GOAL")
        sets_default &= not (goal and goal.value)
        for name in self._targets:
            if name[0] != "." and not sets_default:
                continue
            if name == ".POSIX":
                self._database.posix = True
                for variable, value in POSIX_VARIABLES.items():
                    variables.define(variable, value, Origin.DEFAULT)
            self._database.second_expansion |= name == ".SECONDEXPANSION"
            if name == ".ONESHELL":
                self._database.one_shell = self._expander.one_shell = True
            sets_default &= "%" not in name
            if sets_default and (name[0] != "." or "/" in name) and not self._is_suffix_rule(name):
                variables.define(".DEFAULT_GOAL", name, Origin.FILE)
                sets_default = False

    def _is_suffix_rule(self, name: str) -> bool:
        suffixes = self._database.suffixes()
        return any(name.startswith(suffix) and name.removeprefix(suffix) in ("", *suffixes) for suffix in suffixes)

    @property
    def _is_deferred(self) -> bool:
        return self._database.second_expansion and "$" in self._needs

    def record(self) -> None:
        if not self._targets:
            return
        if self._database.is_closed:
            raise MakeError("prerequisites cannot be defined in recipes", self._place)
        if self._grouped and not self._recipe:
            raise MakeError("grouped targets must provide a recipe", self._place)
        if self.comments and self._recipe:
            self._recipe = self._recipe._replace(comments=self.comments)
        patterns = [*map(parse_pattern, self._targets)]
        needs = parse_needs(self._needs) if self._needs and not self._is_deferred else []
        if patterns[0][1] is not None:
            self._record_pattern_rule(patterns, needs)
            return
        edges = [] if self._static else self._database.edges_to(needs)
        made = []
        for at, (literal, after) in enumerate(patterns):
            if after is not None:
                self._complain("*** mixed implicit and normal rules: deprecated syntax")
            made.append(target := self._target(literal if after is None else self._targets[at]))
            self._add_edges(target, self._static_edges(target, self._static, needs) if self._static else edges)
        for target in made if self._grouped else ():
            if target.siblings:
                self._complain(f"warning: overriding group membership for target '{target.name}'", self._recipe)
            target.siblings = [other for other in made if other is not target]
            target.is_grouped = True

    def _record_pattern_rule(self, patterns: list[Pattern], needs: list[tuple[str, int]]) -> None:
        targets = [(before, after) for before, after in patterns if after is not None]
        if self.comments and not self._recipe:
            raise MakeError("a 'pwflow:' comment above a pattern rule with no recipe would have no effect", self._place)
        if self._static:
            raise MakeError("mixed implicit and static pattern rules", self._place)
        if len(targets) < len(patterns):
            raise MakeError("mixed implicit and normal rules", self._place)
        rule = PatternRule(targets, needs, self._recipe, self._double_colon, self._needs if self._is_deferred else None)
        self._database.add_pattern_rule(rule, replace=True)

    def _target(self, name: str) -> Target:
        target, recipe = self._database.enter(name), self._recipe
        if target.is_target and self._double_colon != (target.entries is not None):
            raise MakeError(f"target file '{name}' has both : and :: entries", self._place)
        target.is_target = True
        if self._double_colon:
            head, target = target, Target(name)
            head.entries = [*(head.entries or ()), target]
            target.entry_of, target.is_target = head, True
        elif recipe and target.recipe is recipe:
            self._complain(f"target '{name}' given more than once in the same rule")
        elif recipe and target.recipe and target.recipe.place:
            self._complain(f"warning: overriding recipe for target '{name}'", recipe)
            self._complain(f"warning: ignoring old recipe for target '{name}'", target.recipe)
        elif name == ".WAIT" and (recipe or self._needs):
            self._complain(f".WAIT should not have {'commands' if recipe else 'prerequisites'}")
        elif name == ".DEFAULT" and not (recipe or self._needs):
            target.recipe = None
        elif name == ".SUFFIXES" and not self._needs:
            target.edges = []
        if recipe:
            target.recipe = recipe
        elif self.comments:
            (target.entry_of or target).comments += self.comments
        return target

    def _static_edges(self, target: Target, pattern: Pattern, needs: list[tuple[str, int]]) -> list[Edge] | None:
        stem = stem_of(target.name, pattern)
        if stem is None:
            self._complain(f"target '{target.name}' doesn't match the target pattern")
            target.stem = target.name
            return None
        target.stem, target.label = stem, fill(pattern, "%")
        named = [(fill(parse_pattern(name), stem), kind) for name, kind in needs]
        return self._database.edges_to([need for need in named if need[0]])

    def _add_edges(self, target: Target, edges: list[Edge] | None) -> None:
        if edges is None:
            return
        if self._is_deferred:
            edges = [(Target(self._needs), DEFERRED)]
            edges[0][0].stem = target.stem if self._static else None
        # The prerequisites of the rule with the recipe come first, so that `$<` is its own.
        if self._recipe:
            target.edges[:0] = edges
        else:
            target.edges += edges

    def _complain(self, text: str, recipe: MakeRecipe | None = None) -> None:
        self._expander.printer.complain(text, recipe.place if recipe else self._place)
