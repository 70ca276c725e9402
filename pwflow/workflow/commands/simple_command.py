"""Commands that need no shell: plain words and quotes only, with a first word that names a program.

Starting one directly halves the cost of a short task. Its arguments are exactly those that bash would pass.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from pwflow.workflow.commands.placeholders import HOLE, Placeholder

# What bash runs by itself. The programs of the same name, where they exist, differ in small ways.
_NOT_PROGRAMS = frozenset(
    """. : [ alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs disown echo
    enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf
    pushd pwd read readarray readonly return set shift shopt source suspend test times trap true type typeset ulimit
    umask unalias unset wait case coproc do done elif else esac fi for function if in select then time until while
    """.split()
)
_PLAIN = re.compile(r"[\0 \t%+-:=@-Z^_a-z]*")
_PIECE = r"""[ \t]+|[^\x01-$&-*;<>?\[\\\]`{-\x7f]+|'[^']*'|"[^"$`\\]*\""""

Piece = str | tuple[Placeholder, bool]
"""Literal text, or a placeholder and whether it is in quotes."""
Word = str | Placeholder | list[Piece]


def split_words(masked: str, placeholders: list[Placeholder]) -> list[Word]:
    """The words of a command whose placeholders were cut out, or none if it holds any other syntax."""
    masked = masked.strip(" \t\n")
    if not _PLAIN.fullmatch(masked):
        return _split_quoted(masked, placeholders[::-1])
    words: list[Word] = masked.split()  # type: ignore[assignment]
    if placeholders:
        left = placeholders[::-1]
        for index, word in enumerate(masked.split()):
            if HOLE in word:
                words[index] = left.pop() if word == HOLE else _pieces(word, left, False)
    return words


def split_redirected(masked: str, placeholders: list[Placeholder]) -> tuple[list[Word], list[Word]]:
    """The words before and after the `>` of `program arguments > file`, or none for any other command."""
    before, _, after = masked.rpartition(">")
    if before.endswith((" ", "\t")) and "\n" not in masked.strip():
        count = before.count(HOLE)
        words, target = split_words(before, placeholders[:count]), split_words(after, placeholders[count:])
        if words and len(target) == 1:
            return words, target
    return [], []


def _split_quoted(masked: str, left: list[Placeholder]) -> list[Word]:
    tokens = re.findall(_PIECE, masked)
    if sum(map(len, tokens)) != len(masked):
        return []
    words: list[list[Piece]] = [[]]
    for token in tokens:
        if token[0] in " \t":
            words.append([])
        elif token[0] in "'\"":
            words[-1] += ["", *_pieces(token[1:-1], left, True)]
        else:
            words[-1] += _pieces(token, left, False)
    return ["".join(map(str, word)) if all(type(piece) is str for piece in word) else word for word in words]


def _pieces(text: str, left: list[Placeholder], quoted: bool) -> list[Piece]:
    pieces: list[Piece] = []
    for index, literal in enumerate(text.split(HOLE)):
        if index:
            pieces.append((left.pop(), quoted))
        if literal:
            pieces.append(literal)
    return pieces


def fill(words: list[Word], values: Mapping[str, object]) -> list[str]:
    argv: list[str] = []
    for word in words:
        if isinstance(word, str):
            argv.append(word)
        elif isinstance(word, Placeholder):
            argv += word.words(values)
        else:
            argv += _glue(word, values)
    return argv


def starts_program(argv: list[str]) -> bool:
    """False if the first word is for bash to deal with."""
    program = argv[0] if argv else ""
    return bool(program) and program not in _NOT_PROGRAMS and "=" not in program and program[0] != "%"


def _glue(pieces: list[Piece], values: Mapping[str, object]) -> list[str]:
    """As with `a"$@"b`: the text before a bare list joins its first item, and the text after it joins its last."""
    glued: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            more = [piece]
        else:
            more = piece[0].words(values)
            if piece[1]:
                more = [" ".join(more)]
        if glued and more:
            glued[-1] += more.pop(0)
        glued += more
    return glued
