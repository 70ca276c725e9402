"""Scans what can be inside one word of bash: quotes, `$` expansions, backticks and arithmetic.

The text is copied to `parts`, with a Slot for each placeholder. It is rewritten only where that keeps its meaning and
makes a placeholder safe: `$x` to `${x}` before one, and backticks to `$(...)` round one.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod

from pwflow.workflow.commands.placeholders import HOLE, Placeholder
from pwflow.workflow.commands.shell_quoting import Part, Quoting, Slot

_ORDINARY = re.compile(r"""[^\0\\'"$`()\[\]}]*""")
_VARIABLE_BEFORE_HOLE = re.compile(r"\$([A-Za-z_](?:\w|\\\n)*)(?=\0)", re.ASCII)
_PARAMETER = re.compile(r"\$\{[#!]?(?:\w+|[-@*#?$!])?", re.ASCII)
_UNTIL_BACKTICK = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)


class WordScanner(ABC):
    """Each method starts at its construct, ends after it, and adds the slots that are directly in it to `slots`."""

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
        """Scan other text as commands."""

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
        """Pass ordinary text and return the character after it, which must exist if there is an `opener` to close."""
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
