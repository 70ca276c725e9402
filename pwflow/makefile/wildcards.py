"""Shell wildcards by the C library's rules. Python's `glob` knows no backslash, no `[^...]` and no `[[:digit:]]`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cache

from pwflow.makefile.text import from_system, to_system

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
    if not is_wild(pattern):
        path = _unescaped(pattern)
        return [path] if os.path.lexists(path) else []
    paths = [""]
    *folders, last = pattern.split("/")
    for part in folders:
        paths = [path + name + "/" for path in paths for name in _names_in(path, part)]
    paths = [path + name for path in paths for name in _names_in(path, last)]
    return _in_order(paths if is_wild(last) else filter(os.path.lexists, paths))


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    return _in_order(filter(_compiled(pattern).fullmatch, names))


def _names_in(folder: str, part: str) -> list[str]:
    if not is_wild(part):
        return [_unescaped(part)]
    try:
        names = [".", "..", *os.listdir(folder or ".")]
    except OSError:
        return []
    return list(map(from_system, filter(_compiled(part).fullmatch, names)))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text) if "\\" in text else text


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    pieces = [] if pattern.startswith((".", "\\.")) else [r"(?!\.)"]
    for found in re.finditer(_TOKEN, re.sub(r"\*+", "*", to_system(pattern)), re.DOTALL):
        escaped, negated, members, plain = found.groups()
        if members:
            pieces.append(f"[{'^' * bool(negated)}{re.sub(r'.:([a-z]+):.|[^-]', _member, members)}]")
        else:
            pieces.append({"*": ".*", "?": "."}.get(plain) or re.escape(escaped or found[0]))
    try:
        return re.compile("".join(pieces), re.DOTALL)
    except re.error:  # a range that runs backwards
        return re.compile("(?!)")


def _member(found: re.Match[str]) -> str:
    return _CLASSES.get(found[1] or "") or re.escape(found[0])


def _in_order(paths: Iterable[str]) -> list[str]:
    """The user's locale decides, as it does for the shell."""
    language = os.environ.get("LC_ALL") or os.environ.get("LC_COLLATE") or os.environ.get("LANG") or "C"
    if language.partition(".")[0] in ("C", "POSIX"):
        return sorted(paths)
    import locale

    try:
        locale.setlocale(locale.LC_COLLATE, "")
    except locale.Error:
        return sorted(paths)
    return sorted(paths, key=lambda path: locale.strxfrm(to_system(path)))
