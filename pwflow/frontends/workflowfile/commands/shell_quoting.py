"""Writes values into a scanned script, each in the form that reaches the shell unchanged from where it stands."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from pwflow.frontends.workflowfile.commands.placeholders import INERT, Placeholder

_INTEGER = re.compile(r"-?[0-9]+")
_SPECIAL_IN_DOUBLE = re.compile(r'[$`"\\!]')  # `!` matters only to a person who pastes the command
_IN_DOCUMENT = re.compile(r"[$`\\]")
# bash uses these two as markers, and doubles or drops them in text that it parses twice. In a variable they are safe.
_MARKER = re.compile("[\x01\x7f]")


class Quoting(Enum):
    """What surrounds a placeholder."""

    ARGUMENT = auto()  # in an ordinary word, where a harmless value needs no quotes
    BARE = auto()  # unquoted, where even `if`, `2` or `a,b` could be taken for syntax
    SEQUENCE = auto()  # as in {1..N}, which quotes would switch off
    JOINED = auto()  # unquoted, where the shell takes one word: an assignment, `case`, `[[`, `<<<`
    SINGLE = auto()
    DOUBLE = auto()
    ANSI = auto()  # $'...'
    DOCUMENT = auto()
    LITERAL_DOCUMENT = auto()  # a here-document with a quoted delimiter
    OPERAND = auto()  # ${x:-...}
    QUOTED_OPERAND = auto()  # ${x:-"..."}


class Slot:
    """A placeholder with what surrounds it. In `arithmetic` only an integer is allowed: bash would evaluate text."""

    __slots__ = ("placeholder", "quoting", "arithmetic", "redirected", "command")

    def __init__(self, placeholder: Placeholder, quoting: Quoting) -> None:
        self.placeholder = placeholder
        self.quoting = quoting
        self.arithmetic = False
        self.redirected = False
        self.command: Sequence[str] = ()
        """The words, as typed, of the command to which it is an argument or a here-document."""

    def words(self, values: Mapping[str, object]) -> list[str]:
        words, text = self.placeholder.words(values), self.placeholder.text
        if self.arithmetic and not _INTEGER.fullmatch(" ".join(words)):
            raise ValueError(f"{text} is used in shell arithmetic, so it must be an integer, not {' '.join(words)!r}")
        if self.redirected and len(words) != 1:
            hint = f"; pick one, as in {text[:-1]}[0]}}" if words else ""
            raise ValueError(f"a redirection takes one file, but {text} stands for {len(words)}{hint}")
        return words


class Document:
    """A here-document. One with placeholders has a `body`, and is among the parts twice: as `<<END`, and as text."""

    __slots__ = ("opener", "delimiter", "literal", "strips_tabs", "body", "command")

    def __init__(self, opener: str, delimiter: str, literal: bool) -> None:
        self.opener = opener
        self.delimiter = delimiter
        self.literal = literal
        self.strips_tabs = opener.startswith("<<-")
        self.body: list[Part] | None = None
        self.command: Sequence[str] = ()


Part = str | Slot | Document


def slots_in(parts: list[Part]) -> list[Slot]:
    slots = []
    for part in dict.fromkeys(parts):
        if isinstance(part, Slot):
            slots.append(part)
        elif isinstance(part, Document) and part.body:
            slots += slots_in(part.body)
    return slots


def quote(text: str) -> str:
    """Quote text as one word, on one line of printable characters."""
    if text.isprintable():
        return "'" + text.replace("'", "'\\''") + "'"
    return "$'" + "".join(map(_escape, text)) + "'"


def _escape(character: str) -> str:
    if character.isprintable() and character not in "'\\":
        return character
    return {"\n": r"\n", "\t": r"\t"}.get(character) or "".join(
        f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape")
    )


def write_script(parts: list[Part], values: Mapping[str, object]) -> str:
    writer = _Writer(values)
    script = writer.write(parts)
    return "".join(f"{name}={quote(value)}; " for value, name in writer.variables.items()) + script


def as_format(parts: list[Part]) -> str:
    """The script as a string for `str.format`. Empty unless each placeholder is a bare name in an ordinary word."""
    pieces = []
    for part in parts:
        if isinstance(part, str):
            pieces.append(part.replace("{", "{{").replace("}", "}}"))
        elif isinstance(part, Document) or part.quoting is not Quoting.ARGUMENT or part.arithmetic:
            return ""
        elif not part.placeholder.bare_name:
            return ""
        else:
            pieces.append(f"{{{part.placeholder.name}}}")
    return "".join(pieces)


class _Writer:
    """Writes one script. A value that cannot be quoted in its place goes into a variable."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = values
        self.variables: dict[str, str] = {}  # by value; they are set at the start of the script

    def write(self, parts: list[Part]) -> str:
        out = []
        bodies: dict[Document, str] = {}
        for part in parts:
            if isinstance(part, str):
                out.append(part)
            elif isinstance(part, Slot):
                out.append(self.slot(part))
            elif part.body is None:
                out.append(part.opener)
            elif part in bodies:
                out.append(bodies[part])
            else:
                opener, bodies[part] = self.document(self.write(part.body), part.delimiter, part.literal)
                out.append(opener)
        return "".join(out)

    def document(self, body: str, end: str, literal: bool) -> tuple[str, str]:
        if literal and _MARKER.search(body):
            body, end, literal = self.in_document(body), "END", False
        tries = 0
        while f"\n{end}" in f"\n{body}":  # a value must not end the document
            tries += 1
            end = f"END{tries}_"
        return f"<< {quote(end) if literal else end}", body + end

    def slot(self, slot: Slot) -> str:
        words = slot.words(self.values)
        text, quoting = " ".join(words), slot.quoting
        if slot.arithmetic and quoting is not Quoting.ANSI:
            return text
        match quoting:
            case Quoting.ARGUMENT:
                return " ".join([word if INERT.fullmatch(word) else self.word(word) for word in words])
            case Quoting.SEQUENCE if _INTEGER.fullmatch(text):
                return text
            case Quoting.BARE | Quoting.SEQUENCE:
                # `$()` is no text, but keeps what is on either side of an empty list from becoming one token.
                return " ".join(map(self.word, words)) or "$()"
            case Quoting.JOINED:
                return self.word(text)
            case Quoting.SINGLE:
                return text.replace("'", "'\\''") if text.isprintable() else f"'{self.word(text)}'"
            case Quoting.DOUBLE:
                return text if text.isprintable() and not _SPECIAL_IN_DOUBLE.search(text) else f'"{self.word(text)}"'
            case Quoting.ANSI:
                return f"'{self.word(text)}$'"
            case Quoting.DOCUMENT:
                return self.in_document(text)
            case Quoting.LITERAL_DOCUMENT:
                return text
            # What quotes mean inside ${...} depends on the operator and on the version of bash.
            case Quoting.OPERAND:
                return " ".join(f'"{self.variable(word)}"' for word in words) or "$()"
            case Quoting.QUOTED_OPERAND:
                return self.variable(text)

    def word(self, text: str) -> str:
        return f'"{self.variable(text)}"' if _MARKER.search(text) else quote(text)

    def in_document(self, text: str) -> str:
        return _MARKER.sub(lambda marker: self.variable(marker[0]), _IN_DOCUMENT.sub(r"\\\g<0>", text))

    def variable(self, value: str) -> str:
        # With the `?`, a function that is exported to another shell fails there instead of losing the value.
        return "${" + self.variables.setdefault(value, f"_pwflow{len(self.variables)}") + "?}"
