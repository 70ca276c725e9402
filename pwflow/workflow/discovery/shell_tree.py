"""Turns a bash script into commands and words, by listening to the scanner that places placeholders."""

from __future__ import annotations

import re
from typing import NamedTuple

from pwflow.workflow.commands.shell_quoting import Document, Quoting, Slot
from pwflow.workflow.commands.shell_syntax import Expect, Scanner
from pwflow.workflow.discovery.disk import UNKNOWN


class Bare(NamedTuple):
    """Text outside quotes that holds a glob, braces or a tilde."""

    text: str


class Parameter(NamedTuple):
    name: str
    quoted: bool
    operator: str = ""  # such as `:-` or `%`
    operand: Word = ""


class Substitution(NamedTuple):
    commands: list[Command]
    quoted: bool


Piece = str | Bare | Parameter | Substitution
Word = str | list[Piece]


class Assignment(NamedTuple):
    name: str  # with a + at its end if it is appended to
    words: list[Word]
    is_array: bool = False


class Command:
    __slots__ = ("assignments", "body", "is_conditional", "is_piped", "redirections", "words")

    def __init__(self, *words: Word) -> None:
        self.assignments: list[Assignment] = []
        self.words = list(words)
        self.redirections: list[tuple[str, Word]] = []  # a here-document is a `<<<`
        self.body: list[Command] | None = None  # of a subshell
        self.is_piped = False
        self.is_conditional = False  # it follows && or ||


_KEYWORDS = frozenset("! { } if then elif else fi while until do done case esac time -p coproc".split())
_SPECIAL = re.compile(r"""[\\'"$`*?\[{~(]""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=", re.ASCII)
_TOKEN = re.compile(r"""\\(?P<escaped>.)|\$(?P<name>[A-Za-z_]\w*|[-0-9@*#?$!])|[^\\'"$`<>]+|.""", re.DOTALL | re.ASCII)
_SINGLE_QUOTED = re.compile(r"'([^']*)'|\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BRACED = re.compile(r"\$\{([#!]?)(\w+|.)(?:\[[^\]]*\])?(:?[-=+?]|##?|%%?|[^}]?)", re.ASCII)
_IN_ARITHMETIC = re.compile(r"\b([A-Za-z_]\w*)(\s*=(?!=))?", re.ASCII)


def parse(text: str) -> list[Command]:
    """Of a script with a syntax error, what comes before the error: bash runs that much too."""
    parser = _Parser(text.replace("\0", ""))
    commands = parser.block
    try:
        parser.scan()
    except (ValueError, RecursionError):
        pass
    return commands


class _Parser(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text, [])
        self.block: list[Command] = []
        self._command: Command | None = None
        self._redirection = ""
        self._is_conditional = False
        self._inner: list[Command] = []  # what the latest nested sequence held
        self._nesting = 0  # of words, within the current sequence
        self._expansions: dict[int, tuple[int, Piece]] = {}  # by start: the end, and what stands there
        self._readers: dict[int, Command] = {}  # of each open here-document, by its id

    def _current(self) -> Command:
        if self._command is None:
            self._command = Command()
            self._command.is_conditional, self._is_conditional = self._is_conditional, False
            self.block.append(self._command)
        return self._command

    def _alone(self, *words: Word) -> None:
        self.block.append(Command(*words))
        self._command = None

    def sequence(self, expect: Expect, nested: bool = True) -> None:
        if not nested:
            return super().sequence(expect, nested)
        outer = self.block, self._command, self._nesting
        self.block, self._command, self._nesting = [], None, 0
        super().sequence(expect, nested)
        self._inner = self.block
        self.block, self._command, self._nesting = outer
        if self._nesting:
            return
        if self._inner:
            self._current().body = self._inner
        elif self._command and len(self._command.words) == 1:  # `name()`
            self._command.words.insert(0, "function")

    def operator(self, found: re.Match[str], expect: Expect) -> Expect:
        operator = found[0].lstrip("0123456789")
        if not found["redirect"]:
            if operator in "&|" and self.text[self.at - 1] == operator:  # the scanner takes them one at a time
                self._is_conditional = True
            elif operator == "|" and self._command and not self.text.startswith("||", self.at):
                self._command.is_piped = True
            elif operator.startswith((";;", ";&")):
                self._alone("else")
            self._command = None
        elif operator not in ("<<", "<<-"):
            self._redirection = operator
        return super().operator(found, expect)

    def word(self, expect: Expect) -> tuple[str, list[Slot]]:
        start, redirection, self._redirection = self.at, self._redirection, ""
        self._nesting += 1
        typed, slots = super().word(expect)
        self._nesting -= 1
        assignment = _ASSIGNMENT.match(self.text, start, self.at)
        if redirection:
            self._current().redirections.append((redirection, self._word(start, self.at)))
        elif assignment and expect in (Expect.COMMAND, Expect.DECLARED):
            if is_array := self.text.startswith("(", assignment.end()):
                values = [word for command in self._inner for word in command.words]
            else:
                values = [self._word(assignment.end(), self.at)]
            name = assignment[1] + ("+" if assignment[2] or assignment[3] else "")
            self._current().assignments.append(Assignment(name, values, is_array))
        elif typed in _KEYWORDS and (expect is Expect.COMMAND or (expect, typed) == (Expect.PATTERN, "esac")):
            self._alone(typed)
        elif expect in (Expect.SUBJECT, Expect.IN, Expect.PATTERN):
            self._alone(":", self._word(start, self.at))
        else:
            self._current().words.append(self._word(start, self.at))
        return typed, slots

    def open_document(self, length: int) -> None:
        super().open_document(length)
        self._readers[id(self.documents[-1])] = self._current()

    def document(self, document: Document) -> None:
        start = self.at
        super().document(document)
        text = self.text[start : self.at].removesuffix("\n").removesuffix(document.delimiter)
        text = re.sub(r"(?m)^\t+", "", text) if document.strips_tabs else text
        body: Word = text
        if not document.literal:
            inner = _Parser(text)
            inner.quoted("", Quoting.DOCUMENT, [])
            body = inner._pieces(0, len(text), in_document=True)
        self._readers[id(document)].redirections.append(("<<<", body))

    def substitution(self) -> None:
        start = self.at - 2
        self._nesting += 1
        super().substitution()
        self._nesting -= 1
        self._expansions[start] = self.at, Substitution(self._inner, False)

    def backticks(self, in_double_quotes: bool) -> None:
        start = self.at
        super().backticks(in_double_quotes)
        inner = re.sub(r"\\([$`\\])", r"\1", self.text[start + 1 : self.at - 1])
        self._expansions[start] = self.at, Substitution(parse(inner), False)

    def parameter(self, in_quotes: bool, slots: list[Slot]) -> None:
        start = self.at
        super().parameter(in_quotes, slots)
        if found := _BRACED.match(self.text, start, self.at):
            operator = {"#": "length", "!": "indirect"}.get(found[1], found[3])
            operand = self._pieces(found.end(), self.at - 1)
            self._expansions[start] = self.at, Parameter(found[2], False, operator, operand)

    def double_parentheses(self) -> bool:
        start = self.at
        if not super().double_parentheses():
            return False
        # Here a variable needs no dollar sign.
        command = Command(":")
        for piece in self._pieces(start, self.at, in_document=True):
            if not isinstance(piece, str):
                command.words.append([piece])
                continue
            for name, assigns in _IN_ARITHMETIC.findall(piece):
                if assigns:
                    self.block.append(counter := Command())
                    counter.assignments.append(Assignment(name, [UNKNOWN]))
                else:
                    command.words.append([Parameter(name, True)])
        if self.text[start - 1 : start] == "$":
            self._expansions[start - 1] = self.at, Substitution([command], False)
        else:
            self.block.append(command)
        return True

    def _word(self, start: int, end: int) -> Word:
        return self._pieces(start, end) if _SPECIAL.search(self.text, start, end) else self.text[start:end]

    def _pieces(self, at: int, end: int, in_document: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        quoted = in_document
        while at < end:
            if at in self._expansions and self._expansions[at][0] <= end:
                at, piece = self._expansions[at]
                pieces.append(piece._replace(quoted=quoted) if isinstance(piece, Parameter | Substitution) else piece)
                continue
            if not quoted and (single := _SINGLE_QUOTED.match(self.text, at, end)):
                pieces.append(single[1] or single[2] or "")
                at = single.end()
                continue
            token = _TOKEN.match(self.text, at, end)
            assert token
            at = token.end()
            if token["name"]:
                pieces.append(Parameter(token["name"], quoted))
            elif escaped := token["escaped"]:
                stays = quoted and escaped not in ("$`\\\n" if in_document else '$`\\\n"')
                pieces.append(token[0] if stays else escaped.strip("\n"))
            elif token[0] == '"' and not in_document:
                quoted = not quoted
            else:
                pieces.append(Bare(token[0]) if not quoted and _SPECIAL.search(token[0]) else token[0])
        return pieces
