"""File names as a makefile writes them: escaped blanks, `./`, `~`, shell wildcards and the members of archives."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from pwflow.frontends.makefile.text import decode, find_unescaped, from_system, to_system
from pwflow.remote.files.caching import refresh_name

_needs_care = re.compile(r"[\\(*?\[~]").search


def split_names(text: str, wildcards: bool = True) -> list[str]:
    """Split a list of names as a rule does: a wildcard that matches no file stands for itself."""
    if not ("./" in text or _needs_care(text)):
        return text.split()
    names = [without_dot(name) for name in _words(text)]
    if not wildcards:
        return names
    return [path for name in map(with_home, names) for path in (is_wild(name) and _matches(name)) or [name]]


def existing_names(text: str) -> list[str]:
    """The result of `$(wildcard)`."""
    return [path for name in _words(text) for path in _matches(with_home(name))]


def without_dot(name: str) -> str:
    while name.startswith("./") and len(name) > 2:
        name = name[2:].lstrip("/") or "./"
    return name


def with_home(name: str) -> str:
    return from_system(os.path.expanduser(name)) if name.startswith("~") else name


def _words(text: str) -> list[str]:
    if "\\" in text:
        hidden = re.sub(r"\\+([ \t])", _hide_blank, text)
        words = [word.replace("\0s", " ").replace("\0t", "\t") for word in hidden.split()]
    else:
        words = text.split()
    return _spread_members(words) if "(" in text else words


def _hide_blank(found: re.Match[str]) -> str:
    kept, at = find_unescaped(found[0], " \t")
    return kept if at >= 0 else kept[:-1] + ("\0s" if found[1] == " " else "\0t")


def _matches(name: str) -> list[str]:
    member = split_member(name)
    if member is None:
        return matching_paths(name)
    archives, wanted = member
    return [f"{archive}({found})" for archive in matching_paths(archives) for found in _members_like(archive, wanted)]


def _members_like(archive: str, pattern: str) -> list[str]:
    return _in_order(_fitting(pattern, members(archive))) if is_wild(pattern) else [pattern]


is_wild = re.compile(r"[*?\[]").search

_TOKEN = r"\\(.)|\[([!^]?)(\]?(?:\[:\w+:\]|[^\]])*)\]|(.)"
_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "xdigit": "0-9a-fA-F",
    "space": r"\s",
    "blank": r" \t",
    "punct": r"!-/:-@\[-`{-~",
    "print": " -~",
    "graph": "!-~",
    "cntrl": r"\x00-\x1f\x7f",
}


def matching_paths(pattern: str) -> list[str]:
    """Expand wildcards by the C library's rules. Python's `glob` knows no backslash, `[^...]` or `[[:digit:]]`."""
    refresh_name(pattern)
    if not is_wild(pattern):
        path = _unescaped(pattern)
        return [path] if os.path.lexists(path) else []
    paths = [""]
    *folders, last = pattern.split("/")
    for part in folders:
        paths = [path + name + "/" for path in paths for name in _names_in(path, part)]
    paths = [path + name for path in paths for name in _names_in(path, last)]
    return _in_order(paths if is_wild(last) else filter(os.path.lexists, paths))


def _names_in(folder: str, part: str) -> list[str]:
    if not is_wild(part):
        return [_unescaped(part)]
    try:
        names = [".", "..", *os.listdir(folder or ".")]
    except OSError:
        return []
    return list(map(from_system, _fitting(part, names)))


def _fitting(pattern: str, names: Iterable[str]) -> Iterable[str]:
    """Most patterns are like `*.c`, and compiling one would cost more than listing a folder."""
    if pattern[0] == "*" and not _needs_care(ending := to_system(pattern[1:])):
        return [name for name in names if name.endswith(ending) and not name.startswith(".")]
    return filter(_wildcard_regex(pattern).fullmatch, names)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text) if "\\" in text else text


@cache
def _wildcard_regex(pattern: str) -> re.Pattern[str]:
    pieces = [] if pattern.startswith((".", "\\.")) else [r"(?!\.)"]
    for found in re.finditer(_TOKEN, re.sub(r"\*+", "*", to_system(pattern)), re.DOTALL):
        escaped, negated, members, plain = found.groups()
        if members:
            inside = re.sub(r".:([a-z]+):.|[^-]", lambda m: _CLASSES.get(m[1] or "") or re.escape(m[0]), members)
            pieces.append(f"[{'^' if negated else ''}{inside}]")
        else:
            pieces.append({"*": ".*", "?": "."}.get(plain) or re.escape(escaped or found[0]))
    try:
        return re.compile("".join(pieces), re.DOTALL)
    except re.error:  # a range that runs backwards
        return re.compile("(?!)")


def _in_order(paths: Iterable[str]) -> list[str]:
    """Sort by the user's locale, as the shell does."""
    language = os.environ.get("LC_ALL") or os.environ.get("LC_COLLATE") or os.environ.get("LANG") or "C"
    if language.partition(".")[0] not in ("C", "POSIX"):
        import _locale as locale  # importing the wrapper would take each forked make a millisecond

        with suppress(locale.Error):  # type: ignore[attr-defined]
            locale.setlocale(locale.LC_COLLATE, "")
            return sorted(paths, key=lambda path: locale.strxfrm(to_system(path)))
    return sorted(paths)


_MAGIC, _THIN = b"!<arch>\n", b"!<thin>\n"
_HEADER_SIZE = 60
_NAME, _DATE, _SIZE = slice(0, 16), slice(16, 28), slice(48, 58)


def split_member(name: str) -> tuple[str, str] | None:
    """The two parts of `archive(member)`, or None for any other name."""
    if not name.endswith(")"):
        return None
    archive, _, member = name[:-1].partition("(")
    return (archive, member) if archive and member else None


def _spread_members(words: list[str]) -> list[str]:
    """Turn `lib(a b)` into `lib(a) lib(b)`."""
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
    """The members of an `ar` archive, each with its date in seconds, which is 0 if the archive keeps none."""
    return {name: date for name, date, _ in reversed(list(_headers(archive)))}


def touch_member(archive: str, member: str) -> bool:
    """Set a member's date to now. Returns False if there is no such member, and raises OSError."""
    for name, _, offset in _headers(archive):
        if name == os.path.basename(member):
            with open(archive, "r+b") as file:
                file.seek(offset + _DATE.start)
                file.write(b"%-12d" % time.time())
            return True
    return False


def _headers(archive: str) -> Iterator[tuple[str, int, int]]:
    """Each member's name, date and offset. A damaged or missing archive ends early, so its members are made again."""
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
