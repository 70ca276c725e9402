"""Splits text into literal pieces, references and function calls. Mistakes count only once expansion reaches them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pwflow.frontends.makefile.text import CLOSER, SPACE, closing

REFERENCE, COMPUTED, CALL, MISTAKE = range(4)
"""They hold a name; text that has references or a substitution; a name and arguments; and a message."""

Piece = str | tuple[int, Any]

_function_name = re.compile(rf"([a-z-]+)(?:[{SPACE}]+|\Z)").match


class Function(NamedTuple):
    run: Any
    least: int
    most: int
    """Further commas belong to the last argument. 0 stands for any number."""
    is_pure: bool = False
    """It is given only its arguments, and not the expander before them."""
    is_lazy: bool = False
    """It expands its arguments itself."""


def parse(text: str, functions: Mapping[str, Function]) -> list[Piece]:
    pieces: list[Piece] = []
    start = 0
    while (dollar := text.find("$", start)) >= 0:
        if dollar > start:
            pieces.append(text[start:dollar])
        letter = text[dollar + 1 : dollar + 2]
        if letter in CLOSER:
            piece, start = _bracketed(text, dollar + 2, letter, functions)
        else:
            piece, start = "$" if letter in "$" else (REFERENCE, letter), dollar + 2
        pieces.append(piece)
    if start < len(text):
        pieces.append(text[start:])
    return pieces


def _bracketed(text: str, start: int, opener: str, functions: Mapping[str, Function]) -> tuple[Piece, int]:
    """The piece, and where the text goes on."""
    found = _function_name(text, start)
    if found and (name := found[1]) in functions:
        end = closing(text, start, opener)
        if end < 0:
            return (MISTAKE, f"unterminated call to function '{name}': missing '{CLOSER[opener]}'"), len(text)
        return (CALL, (name, _arguments(text[found.end() : end], opener, functions[name].most))), end + 1
    end = text.find(CLOSER[opener], start)
    if end < 0:
        return (MISTAKE, "unterminated variable reference"), len(text)
    inside = text[start:end]
    if "$" not in inside:
        return (COMPUTED if ":" in inside else REFERENCE, inside), end + 1
    end = closing(text, start, opener)
    return ((COMPUTED, text[start:end]), end + 1) if end >= 0 else ((REFERENCE, inside), len(text))


def _arguments(text: str, opener: str, most: int) -> list[str]:
    arguments: list[str] = []
    closer, depth = CLOSER[opener], 0
    for part in text.split(","):
        if depth > 0 or len(arguments) == most > 0:
            arguments[-1] += "," + part
        else:
            arguments.append(part)
        depth += part.count(opener) - part.count(closer)
    return arguments
