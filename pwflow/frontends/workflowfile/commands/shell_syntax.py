"""Scans a bash script far enough to know what surrounds each placeholder, and which words each command has.

The text is copied to `parts`, with a Slot for each placeholder. It is rewritten only where that keeps its meaning and
makes a placeholder safe: `$x` to `${x}` before one, and backticks to `$(...)` round one. A script that cannot be
followed to its end raises ValueError, since a value could then be quoted wrongly.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from enum import Enum, auto

from pwflow.frontends.workflowfile.commands.placeholders import HOLE, Placeholder
from pwflow.frontends.workflowfile.commands.shell_quoting import Document, Part, Quoting, Slot

_ORDINARY = re.compile(r"""[^\0\\'"$`()\[\]}]*""")
_VARIABLE_BEFORE_HOLE = re.compile(r"\$([A-Za-z_](?:\w|\\\n)*)(?=\0)", re.ASCII)
_PARAMETER = re.compile(r"\$\{[#!]?(?:\w+|[-@*#?$!])?", re.ASCII)
_UNTIL_BACKTICK = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)


class WordScanner(ABC):
    """Scans the inside of a word: quotes, `$` expansions, backticks and arithmetic.

    Each method starts at its construct, ends after it, and adds the slots that are directly in it to `slots`.
    """

    def __init__(self, text: str, left: list[Placeholder], in_document: bool) -> None:
        self.text = text
        self.in_document = in_document
        self.left = left  # the placeholders still to come, last first
        self.at = 0
        self.copied = 0
        self.parts: list[Part] = []
        self.not_arithmetic: set[int] = set()

    @abstractmethod
    def substitution(self) -> None:
        """Scan commands up to and including the `)` that closes them."""

    @abstractmethod
    def scan_apart(self, text: str) -> list[Part]:
        """Scan a separate text as commands."""

    def replace(self, length: int, *parts: Part) -> None:
        """Put `parts` in place of the next `length` characters."""
        self.parts += (self.text[self.copied : self.at], *parts)
        self.at = self.copied = self.at + length

    def slot(self, quoting: Quoting, slots: list[Slot]) -> None:
        slots.append(Slot(self.left.pop(), quoting))
        self.replace(1, slots[-1])

    def refuse(self, where: str) -> ValueError:
        return ValueError(f"{self.left[-1].text} cannot be filled in safely {where}")

    def next_special(self, opener: str) -> str:
        """Skip ordinary text and return the next character. The text must not end while `opener` is unclosed."""
        self.at = _ORDINARY.match(self.text, self.at).end()  # type: ignore[union-attr]
        if opener and self.at >= len(self.text):
            raise ValueError(f"{opener} is never closed in the command")
        return self.text[self.at : self.at + 1]

    def unquoted(self, quoting: Quoting, slots: list[Slot]) -> None:
        """Scan one construct, or one character, outside quotes."""
        text, character = self.text, self.text[self.at]
        if character == HOLE:
            self.slot(quoting, slots)
        elif text.startswith("\\" + HOLE, self.at):  # to the shell, this brace is escaped
            self.replace(2, "\\" + self.left.pop().text)
        elif character == "\\":
            self.at = min(self.at + 2, len(text))
        elif character == "'":
            self.at += 1
            self.quoted("'", Quoting.SINGLE, slots)
        elif text.startswith("$'", self.at):
            self.at += 2
            self.quoted("'", Quoting.ANSI, slots)
        elif character == '"':
            self.at += 1
            self.quoted('"', Quoting.QUOTED_OPERAND if quoting is Quoting.OPERAND else Quoting.DOUBLE, slots)
        elif character == "$":
            self.dollar(False, slots)
        elif character == "`":
            self.backticks(False)
        else:
            self.at += 1

    def quoted(self, closer: str, quoting: Quoting, slots: list[Slot]) -> None:
        """Scan the inside of quotes and their `closer`; with no closer, a here-document to its end."""
        expands = quoting in (Quoting.DOUBLE, Quoting.QUOTED_OPERAND, Quoting.DOCUMENT)
        while (character := self.next_special(closer and f"a quote ({closer})")) != closer:
            if character == HOLE:
                self.slot(quoting, slots)
            elif character == "\\" and (expands or quoting is Quoting.ANSI):
                if self.text.startswith(HOLE, self.at + 1):  # it was plain text before a brace, and must stay so
                    self.replace(1, "\\\\")
                else:
                    self.at += 2
            elif character == "$" and expands:
                self.dollar(True, slots)
            elif character == "`" and expands:
                self.backticks(bool(closer))
            else:
                self.at += 1
        self.at += len(closer)

    def dollar(self, in_quotes: bool, slots: list[Slot]) -> None:
        text, at = self.text, self.at
        after = text[at + 1 : at + 2]
        if after == "(":
            self.at += 1
            if not self.double_parentheses():
                self.at += 1
                self.substitution()
        elif after == "{":
            self.parameter(in_quotes, slots)
        elif after == "[":
            self.at += 2
            self.arithmetic("]")
        elif text.startswith("$\\\n", at):
            raise ValueError("a line of the command is continued right after a $; join the two lines")
        elif variable := _VARIABLE_BEFORE_HOLE.match(text, at):
            self.replace(len(variable[0]), f"${{{variable[1]}}}")
        else:
            self.at += 2 if after == "$" else 1

    def double_parentheses(self) -> bool:
        """Scan `((...))`. Like bash, go back and return False if it turns out to be one subshell in another."""
        at, copied, count, left = self.at, self.copied, len(self.parts), self.left[:]
        if not self.text.startswith("((", at) or at in self.not_arithmetic:
            return False
        self.at += 2
        self.arithmetic(")")
        if self.text.startswith(")", self.at):
            self.at += 1
            return True
        self.not_arithmetic.add(at)
        self.at, self.copied, self.parts[count:], self.left[:] = at, copied, [], left
        return False

    def arithmetic(self, closer: str) -> None:
        opener = {")": "(", "]": "[", "}": "${"}[closer]
        slots: list[Slot] = []
        while (character := self.next_special(opener)) != closer:
            if character == opener:
                self.at += 1
                self.arithmetic(closer)
            else:
                self.unquoted(Quoting.BARE, slots)
        self.at += 1
        for slot in slots:
            slot.arithmetic = True

    def parameter(self, in_quotes: bool, slots: list[Slot]) -> None:
        text = self.text
        self.at = _PARAMETER.match(text, self.at).end()  # type: ignore[union-attr]
        if text.startswith("[", self.at):
            self.at += 1
            self.arithmetic("]")
        if text.startswith((HOLE, "@" + HOLE), self.at):
            raise self.refuse("as part of a variable's name")
        if text.startswith(":", self.at) and not text.startswith(("-", "=", "?", "+"), self.at + 1):
            self.replace(1, ": " if text.startswith(HOLE, self.at + 1) else ":")  # so that -1 does not make it `:-`
            return self.arithmetic("}")
        while (character := self.next_special("${")) != "}":
            if text.startswith("\\" + HOLE, self.at):
                raise self.refuse("after a backslash inside ${...}")
            if self.in_document and (inner := _UNTIL_BACKTICK.match(text, self.at)) and HOLE in inner[1]:
                raise self.refuse("in backticks inside ${...} in a here-document")  # bash 5.2 misreads $( ) there
            count = len(slots)
            if character == "$" and not text.startswith("$'", self.at):
                self.dollar(in_quotes, slots)
            else:
                self.unquoted(Quoting.OPERAND, slots)
            for slot in slots[count:]:
                if in_quotes and slot.quoting in (Quoting.SINGLE, Quoting.ANSI):
                    self.left.append(slot.placeholder)
                    raise self.refuse('in single quotes inside "${...}"; leave the single quotes out')
        self.at += 1

    def backticks(self, in_double_quotes: bool) -> None:
        found = _UNTIL_BACKTICK.match(self.text, self.at)
        if not found:
            raise ValueError("a backtick is never closed in the command")
        if HOLE not in found[1]:
            self.at = found.end()
            return
        escaped = r'\\([$`\\"])|\\\n' if in_double_quotes else r"\\([$`\\])|\\\n"
        inner = re.sub(escaped, r"\1", found[1])
        if (len(inner) - len(inner.rstrip("\\"))) % 2:
            inner += "\\"  # at the very end, a backslash stood for itself
        # A comment or a here-document would take in a parenthesis on its last line.
        self.replace(len(found[0]), "$( ", *self.scan_apart(inner), "\n)" if re.search("#|<<", inner) else ")")


_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_OPERATOR = re.compile(r"(?P<redirect>[0-9]*(?:<<<|<<-?|[<>]&|>[>|]|<>|[<>](?!\())|&>>?)|;;&?|;&|[;&|\n]")
_LETTERS = re.compile(r"""[^\0\\'"$` \t\n;&|<>()]*""")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[.*\])?\+?=", re.ASCII)
_SUBSCRIPT = re.compile(r"(\w*)\[(?=[^\n;]*?\]\+?=)", re.ASCII)
_ORDINARY_WORD = re.compile(r"[\w%+,./:=@\0-]+")
_DELIMITER = re.compile(r"""[ \t]*((?:[^\\'" \t\n;&|<>()]|\\.|'[^']*'|"[^"]*")+)""", re.DOTALL)
_CONTINUED_LINE = re.compile(r"(?:[^\\\n]|\\.?)*", re.DOTALL)
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


class NextWord(Enum):
    """The kind of word that bash's grammar expects next."""

    COMMAND = auto()
    ARGUMENT = auto()
    DECLARED = auto()  # an argument of `export` or its kin, which may be an assignment
    NAME = auto()  # after `function` or `for`
    SUBJECT = auto()  # after `case`
    IN = auto()
    PATTERN = auto()
    TEST = auto()  # inside [[ ]]
    ELEMENT = auto()  # inside x=( ) or @( )


_AFTER_COMMAND_WORD = {
    **dict.fromkeys("! { } if then elif else fi while until do done esac time -p coproc".split(), NextWord.COMMAND),
    **dict.fromkeys("declare export local readonly typeset".split(), NextWord.DECLARED),
    **dict.fromkeys("function for select".split(), NextWord.NAME),
    "case": NextWord.SUBJECT,
    "[[": NextWord.TEST,
}


class ScriptScanner(WordScanner):
    """Scans commands, comments, `case`, `[[`, redirections and here-documents.

    After `scan`, `commands` holds the words of each command as typed, less assignments and redirections.
    """

    def __init__(self, text: str, left: list[Placeholder], in_document: bool = False) -> None:
        super().__init__(text, left, in_document)
        self.commands: list[list[str]] = []
        self.documents: list[Document] = []  # those whose text starts on the next line
        self.depth = 0  # of $( )

    def scan(self) -> list[Part]:
        self.sequence(NextWord.COMMAND, nested=False)
        self.replace(0)
        return self.parts

    def scan_apart(self, text: str) -> list[Part]:
        return ScriptScanner(text, self.left, self.in_document).scan()

    def substitution(self) -> None:
        outer, self.documents = self.documents, []
        self.depth += 1
        self.sequence(NextWord.COMMAND)
        self.depth -= 1
        self.documents = outer + self.documents

    def sequence(self, expect: NextWord, nested: bool = True) -> None:
        """Scan a list of commands: up to its closing parenthesis if it is `nested`, else to the end of the text."""
        text = self.text
        words: list[str] = []
        previous: tuple[str, list[Slot]] = ("", [])
        while character := self.skip_blanks():
            in_pattern = expect in (NextWord.TEST, NextWord.ELEMENT) and text[self.at - 1] in "(|"
            if character == "#" and not (in_pattern and text[self.at - 2 : self.at] != "=("):
                self.comment()
            elif expect is NextWord.TEST and character in "()<>&|" and not text.startswith(("<(", ">("), self.at):
                self.at += 1
            elif character == ")":
                self.at += 1
                if expect is not NextWord.PATTERN and nested:
                    return
                expect = NextWord.COMMAND
            elif character == "(":
                if expect is NextWord.PATTERN:
                    self.at += 1
                elif not self.double_parentheses():
                    self.at += 1
                    self.sequence(NextWord.COMMAND)
                expect = expect if expect in (NextWord.PATTERN, NextWord.ELEMENT) else NextWord.COMMAND
            elif operator := _OPERATOR.match(text, self.at):
                expect = self.operator(operator, expect)
                if operator[0].endswith(("<<", "<<-")) and not operator[0].endswith("<<<"):
                    self.documents[-1].command = words
            else:
                opens = text[: self.at].rstrip(" \t").endswith(("(", "|")) if expect is NextWord.PATTERN else False
                word, slots = self.word(expect)
                if expect is NextWord.TEST:
                    if word in _COMPARISONS or previous[0] in _COMPARISONS:
                        for slot in previous[1] + slots:
                            slot.arithmetic = True
                    previous = word, slots
                before, expect = expect, expect if opens else _after(word, expect)
                if before is NextWord.COMMAND and expect is NextWord.ARGUMENT:
                    self.commands.append(words := [])
                if expect is NextWord.ARGUMENT:
                    words.append(word)
                    for slot in slots:
                        slot.command = words
        if nested:
            raise ValueError("a parenthesis is never closed in the command")

    def skip_blanks(self) -> str:
        self.at = _BLANKS.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.text[self.at : self.at + 1]

    def line_end(self) -> int:
        end = self.text.find("\n", self.at)
        return len(self.text) if end < 0 else end

    def comment(self) -> None:
        end = self.line_end()
        self.replace(end - self.at, re.sub(HOLE, lambda _: self.left.pop().text, self.text[self.at : end]))

    def operator(self, found: re.Match[str], expect: NextWord) -> NextWord:
        operator = found[0].lstrip("0123456789")
        self.at = found.end()
        if operator in ("<<", "<<-"):
            self.at -= len(operator)
            self.open_document(len(operator))
        elif found["redirect"]:
            if self.skip_blanks() != "#":
                for slot in self.word(NextWord.SUBJECT if operator == "<<<" else NextWord.ARGUMENT)[1]:
                    slot.redirected = slot.quoting in (Quoting.ARGUMENT, Quoting.BARE, Quoting.SEQUENCE)
        elif operator in (";;", ";&", ";;&"):
            return NextWord.PATTERN
        else:
            while operator == "\n" and self.documents:
                self.document(self.documents.pop(0))
            if expect not in (NextWord.IN, NextWord.PATTERN, NextWord.TEST, NextWord.ELEMENT):
                return NextWord.COMMAND
        return expect

    def word(self, expect: NextWord) -> tuple[str, list[Slot]]:
        text, start = self.text, self.at
        slots: list[Slot] = []
        assigns = expect in (NextWord.COMMAND, NextWord.DECLARED)
        subscript = _SUBSCRIPT.match(text, start)
        if subscript and (assigns if subscript[1] else expect is NextWord.ELEMENT):
            self.at = subscript.end()
            self.arithmetic("]")
        while True:
            self.at = _LETTERS.match(text, self.at).end()  # type: ignore[union-attr]
            character = text[self.at : self.at + 1]
            if text.startswith(("<(", ">("), self.at):
                self.at += 2
                self.substitution()
            elif character == "(" and self.at > start and text[self.at - 1] in "=@!?*+":
                if expect is NextWord.COMMAND and text[start : self.at] == "!":
                    break
                self.at += 1
                self.sequence(NextWord.ELEMENT)
            elif character in " \t\n;&|<>()":
                break
            else:
                self.unquoted(Quoting.BARE, slots)
        word = text[start : self.at].replace("\\\n", "")
        for slot in slots:
            if slot.quoting is Quoting.BARE:
                slot.quoting = _unquoted(word, expect, character)
        return word, slots

    def open_document(self, length: int) -> None:
        """Scan the `<<END` of a here-document, whose operator has this length."""
        found = _DELIMITER.match(self.text, self.at + length)
        if not found:
            raise ValueError("<< is not followed by the word that ends the here-document")
        word = found[1].replace("\\\n", "")
        if HOLE in word:
            raise self.refuse("in the word that ends a here-document")
        delimiter = re.sub(r"""\\(.)|\$?'([^']*)'|\$?"([^"]*)\"""", r"\1\2\3", word)
        self.documents.append(Document(self.text[self.at : found.end()], delimiter, literal=delimiter != word))
        self.replace(found.end() - self.at, self.documents[-1])

    def document(self, document: Document) -> None:
        """Scan the text of a here-document."""
        text, start, body, delimiter = self.text, self.at, "", document.delimiter
        while self.at < len(text):
            continued = None if document.literal else _CONTINUED_LINE.match(text, self.at)
            end = continued.end() if continued else self.line_end()
            raw = text[self.at : end]
            line = raw if document.literal else re.sub(r"(\\.)|\\\n", r"\1", raw)
            line = line.lstrip("\t") if document.strips_tabs else line
            # In $( ), bash lets the closing parenthesis follow the delimiter.
            if line == delimiter or (self.depth and line.startswith(delimiter) and ")" in line[len(delimiter) :]):
                self.at = end - len(line) + len(delimiter)
                break
            body += line + "\n"
            self.at = min(end + 1, len(text))
        if HOLE in body:
            if self.in_document:
                raise self.refuse("in a here-document inside another")
            # The body is kept as bash would read it, with tabs gone, so that those of a value can stay.
            inner = ScriptScanner(body, self.left, in_document=True)
            slots: list[Slot] = []
            inner.quoted("", Quoting.LITERAL_DOCUMENT if document.literal else Quoting.DOCUMENT, slots)
            for slot in slots:
                slot.command = document.command
            inner.replace(0)
            document.body = inner.parts
            length, self.at = self.at - start, start
            self.replace(length, document)
        if self.documents and text.startswith("\n", self.at):
            self.at += 1


def _after(word: str, expect: NextWord) -> NextWord:
    """What is expected after this word."""
    match expect:
        case NextWord.COMMAND:
            return expect if _ASSIGNMENT.match(word) else _AFTER_COMMAND_WORD.get(word, NextWord.ARGUMENT)
        case NextWord.NAME:
            return NextWord.COMMAND
        case NextWord.SUBJECT:
            return NextWord.IN
        case NextWord.IN:
            return NextWord.PATTERN
    return NextWord.COMMAND if (expect, word) in ((NextWord.PATTERN, "esac"), (NextWord.TEST, "]]")) else expect


def _unquoted(word: str, expect: NextWord, following: str) -> Quoting:
    """How to write a value that stands in this word, outside quotes."""
    if expect in (NextWord.SUBJECT, NextWord.PATTERN, NextWord.TEST):
        return Quoting.JOINED
    if expect in (NextWord.COMMAND, NextWord.DECLARED) and _ASSIGNMENT.match(word):
        return Quoting.JOINED
    if expect is NextWord.ARGUMENT and following not in ("<", ">") and _ORDINARY_WORD.fullmatch(word):
        return Quoting.ARGUMENT
    return Quoting.SEQUENCE if re.search(r"\{[-\w\0]+\.\.[-\w\0.]+\}", word) else Quoting.BARE
