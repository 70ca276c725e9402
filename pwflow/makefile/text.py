"""Text as make sees it: bytes, with blanks between words, backslashes before special characters, and `%` patterns.

Each byte above 127 is held as a lone surrogate. So no Unicode space ends a word, words sort as their bytes do, and
the functions of `os` still find the right file.
"""

from __future__ import annotations

import os
import re
from functools import cache

SPACE = " \t\n\r\f\v"
BLANK = " \t"
CLOSER = {"(": ")", "{": "}"}

Pattern = tuple[str, str | None]
"""What stands before and after the `%`. Without one, the whole text and None."""


def decode(data: bytes) -> str:
    return data.decode("ascii", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_system(text: str) -> str:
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
    opener = text[dollar + 1 : dollar + 2]
    if opener not in CLOSER:
        return dollar + 2
    return closing(text, dollar + 2, opener) + 1 or len(text)


@cache
def _any_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]")


def find_unescaped(text: str, wanted: str, start: int = 0, outside_references: bool = False) -> tuple[str, int]:
    """The first of these characters that no backslash protects, or -1; and the text less the protecting backslashes."""
    search = _any_of(wanted + "$" * outside_references).search
    while found := search(text, start):
        at = found.start()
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


def ends_in_backslash(text: str) -> bool:
    """Whether it would escape what follows."""
    return text.endswith("\\") and (len(text) - len(text.rstrip("\\"))) % 2 == 1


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
