"""Members of `ar` archives, written `archive(member)`: their names and their dates."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from pwflow.makefile.text import decode

_MAGIC, _THIN = b"!<arch>\n", b"!<thin>\n"
_HEADER_SIZE = 60
_NAME, _DATE, _SIZE = slice(0, 16), slice(16, 28), slice(48, 58)


def split_member(name: str) -> tuple[str, str] | None:
    if not name.endswith(")"):
        return None
    archive, _, member = name[:-1].partition("(")
    return (archive, member) if archive and member else None


def spread_members(words: list[str]) -> list[str]:
    """Makes `lib(a) lib(b)` of `lib(a b)`."""
    names, archive = [], None
    last_closing = max((index for index, word in enumerate(words) if word.endswith(")")), default=-1)
    for index, word in enumerate(words):
        if archive is None and index < last_closing and "(" in word[1:] and not word.endswith(")"):
            archive, _, word = word.partition("(")
        if archive is None:
            names.append(word)
        elif member := word.removesuffix(")"):
            names.append(f"{archive}({member})")
        if word.endswith(")"):
            archive = None
    return names


def members(archive: str) -> dict[str, int]:
    """Each with its date in seconds, which is 0 in an archive that keeps none."""
    return {name: date for name, date, _ in reversed(list(_headers(archive)))}


def touch_member(archive: str, member: str) -> bool:
    """False if there is no such member. Raises OSError."""
    for name, _, offset in _headers(archive):
        if name == os.path.basename(member):
            with open(archive, "r+b") as file:
                file.seek(offset + _DATE.start)
                file.write(b"%-12d" % time.time())
            return True
    return False


def _headers(archive: str) -> Iterator[tuple[str, int, int]]:
    """A damaged or missing archive ends early, so that its members are made again."""
    try:
        with open(archive, "rb") as file:
            magic, long_names = file.read(len(_MAGIC)), b""
            while magic in (_MAGIC, _THIN) and len(header := file.read(_HEADER_SIZE)) == _HEADER_SIZE:
                start, name, size = file.tell(), header[_NAME].rstrip(), abs(int(header[_SIZE]))
                if name == b"//":
                    long_names = file.read(size)
                elif name not in (b"/", b"/SYM64/"):
                    if name.startswith(b"/"):
                        name = long_names[int(name[1:]) :].partition(b"\n")[0]
                    elif name.startswith(b"#1/"):
                        name = file.read(int(name[3:])).rstrip(b"\0")
                    yield decode(os.path.basename(name.rstrip(b"/"))), int(header[_DATE]), start - _HEADER_SIZE
                    size *= magic != _THIN
                file.seek(start + size + size % 2)
    except (OSError, ValueError):
        return
