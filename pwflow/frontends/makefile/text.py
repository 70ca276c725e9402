"""Text as make sees it: bytes in logical lines, with blanks between words, backslash escapes and `%` patterns.

Each byte above 127 is held as a lone surrogate. So no Unicode space ends a word, words sort as their bytes do, and the
functions of `os` still find the right file.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

SPACE = " \t\n\r\f\v"
BLANK = " \t"
CLOSER = {"(": ")", "{": "}"}

Pattern = tuple[str, str | None]  # the text before and after a `%`; without one, the whole text and None


def decode(data: bytes) -> str:
    return data.decode("ascii", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_system(text: str) -> str:
    """Convert one of Python's strings, such as a path, to make's text. `to_system` does the reverse."""
    return text if text.isascii() else decode(os.fsencode(text))


def to_system(text: str) -> str:
    return text if text.isascii() else os.fsdecode(encode(text))


def closing(text: str, start: int, opener: str) -> int:
    """Where the bracket that was opened just before `start` is closed, or -1. Only brackets of its kind count."""
    closer, depth = CLOSER[opener], 0
    while (end := text.find(closer, start)) >= 0:
        depth += text.count(opener, start, end) - 1
        if depth < 0:
            break
        start = end + 1
    return end


def after_reference(text: str, dollar: int) -> int:
    """The index just after the variable reference that starts at `dollar`."""
    opener = text[dollar + 1 : dollar + 2]
    if opener not in CLOSER:
        return dollar + 2
    return closing(text, dollar + 2, opener) + 1 or len(text)


def _find_any(text: str, characters: str, start: int) -> int:
    """The index of the first of these characters, or the text's length."""
    first = len(text)
    for character in characters:
        if (at := text.find(character, start, first)) >= 0:
            first = at
    return first


def find_unescaped(text: str, wanted: str, start: int = 0, outside_references: bool = False) -> tuple[str, int]:
    """Find the first unescaped `wanted` character. Returns the text less the escapes passed, and the index or -1."""
    stops = "$" * outside_references + wanted
    while (at := _find_any(text, stops, start)) < len(text):
        if outside_references and text[at] == "$":
            start = after_reference(text, at)
            continue
        if at == 0 or text[at - 1] != "\\":
            return text, at
        backslashes = at - len(text[:at].rstrip("\\"))
        text = text[: at - backslashes] + "\\" * (backslashes // 2) + text[at:]
        at -= backslashes - backslashes // 2
        if backslashes % 2 == 0:
            return text, at
        start = at + 1
    return text, -1


def parse_pattern(text: str) -> Pattern:
    if "%" not in text:
        return text, None
    text, at = find_unescaped(text, "%")
    return (text, None) if at < 0 else (text[:at], text[at + 1 :])


def stem_of(word: str, pattern: Pattern) -> str | None:
    """What the `%` stands for, which may be nothing; None if the word does not fit."""
    before, after = pattern
    if after is None:
        return "" if word == before else None
    if word.startswith(before) and word.endswith(after) and len(word) >= len(before) + len(after):
        return word[len(before) : len(word) - len(after)]
    return None


def fill(pattern: Pattern, stem: str) -> str:
    before, after = pattern
    return before if after is None else before + stem + after


def substitute_endings(old: str, new: str, text: str) -> str:
    """What `$(name:old=new)` does to the variable's value."""
    before, after = parse_pattern(old)
    if after is None:
        return replace_matching("", before, ("", new), text)
    return replace_matching(before, after, parse_pattern(new), text)


def replace_matching(before: str, after: str, replacement: Pattern, text: str) -> str:
    head, tail = replacement
    start, cut = len(before), len(after)
    results = []
    for word in text.split():
        if not (word.endswith(after) and word.startswith(before) and len(word) >= start + cut):
            results.append(word)
        elif tail is not None:
            results.append(head + word[start : len(word) - cut] + tail)
        elif head:
            results.append(head)
    return " ".join(results)


Line = tuple[str, int]


def logical_lines(text: str) -> Iterator[Line]:
    """Yield each logical line with the number of its first line. Continuations stay in, since recipes keep them."""
    begun: list[str] = []
    lines = text.removesuffix("\n").split("\n")
    for number, line in enumerate(lines, 1):
        if line[-1:] == "\\" and (len(line) - len(line.rstrip("\\"))) % 2 and (number < len(lines) or text[-1] == "\n"):
            begun.append(line)
        elif begun:
            yield "\n".join([*begun, line]), number - len(begun)
            begun.clear()
        else:
            yield line, number
    if begun:
        yield "\n".join([*begun, ""]), len(lines) + 1 - len(begun)


def joined(line: str, posix: bool) -> str:
    """Turn each continuation into one blank. Only POSIX keeps the blanks before it."""
    if "\n" not in line:
        return line
    pieces: list[str] = []
    for index, piece in enumerate(parts := line.split("\n")):
        piece = piece.lstrip(BLANK) if index else piece
        if index < len(parts) - 1:
            text = piece.rstrip("\\")
            piece = text + "\\" * ((len(piece) - len(text)) // 2)
            piece = piece if posix else piece.rstrip(BLANK)
            if index and not piece and not posix:
                continue
        pieces.append(piece)
    return " ".join(pieces)


def without_comment(line: str) -> str:
    if "#" not in line:
        return line
    line, at = find_unescaped(line, "#", outside_references=True)
    return line if at < 0 else line[:at]


def first_word(line: str) -> tuple[str, str]:
    """The first word, and the rest of the line without its leading blanks."""
    word, rest, *_ = *line.split(None, 1), "", ""
    return word, rest
