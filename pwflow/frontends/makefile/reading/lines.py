"""A makefile's logical lines, and the removal of their continuations and comments."""

from __future__ import annotations

from collections.abc import Iterator

from pwflow.frontends.makefile.text import BLANK, ends_in_backslash, find_unescaped

Line = tuple[str, int]


def logical_lines(text: str) -> Iterator[Line]:
    """Each with the number of its first line. Continuations stay in, since recipes keep them."""
    begun: list[str] = []
    lines = text.removesuffix("\n").split("\n")
    for number, line in enumerate(lines, 1):
        if line[-1:] == "\\" and ends_in_backslash(line) and (number < len(lines) or text[-1] == "\n"):
            begun.append(line)
        elif begun:
            yield "\n".join([*begun, line]), number - len(begun)
            begun.clear()
        else:
            yield line, number
    if begun:
        yield "\n".join([*begun, ""]), len(lines) + 1 - len(begun)


def joined(line: str, posix: bool) -> str:
    """Each continuation becomes one blank. Only POSIX keeps the blanks before it."""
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
    """And what follows it, without leading blanks."""
    word, rest, *_ = *line.split(None, 1), "", ""
    return word, rest
