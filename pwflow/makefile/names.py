"""Lists of file names: escaped blanks, `./`, `~`, wildcards and the members of archives."""

from __future__ import annotations

import os
import re

from pwflow.makefile import archives
from pwflow.makefile.text import find_unescaped, from_system
from pwflow.makefile.wildcards import is_wild, matching_names, matching_paths

_needs_care = re.compile(r"[\\(*?\[~]|\./").search


def split_names(text: str, wildcards: bool = True) -> list[str]:
    """As in a rule: a pattern that fits no file stands for itself."""
    if not _needs_care(text):
        return text.split()
    names = [without_dot(name) for name in _words(text)]
    if not wildcards:
        return names
    return [path for name in map(with_home, names) for path in (is_wild(name) and _matches(name)) or [name]]


def existing_names(text: str) -> list[str]:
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
    return archives.spread_members(words) if "(" in text else words


def _hide_blank(found: re.Match[str]) -> str:
    kept, at = find_unescaped(found[0], " \t")
    return kept if at >= 0 else kept[:-1] + ("\0s" if found[1] == " " else "\0t")


def _matches(name: str) -> list[str]:
    member = archives.split_member(name)
    if member is None:
        return matching_paths(name)
    return [
        f"{archive}({found})"
        for archive in matching_paths(member[0])
        for found in (matching_names(member[1], archives.members(archive)) if is_wild(member[1]) else [member[1]])
    ]
