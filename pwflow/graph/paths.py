"""A path's key is its normal spelling. Paths inside the project get relative keys, so that it can be moved.

Links are left as they are spelled; `locations.py` follows them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cache


def with_home(path: str) -> str:
    """`~` or `~user` at the start is that home folder, as in the shell."""
    return os.path.expanduser(path) if path[:1] == "~" else path


def key_of(path: str, root: str) -> str:
    if "/." not in path and "//" not in path and path[0] not in "./~" and path[-1] != "/":
        return path
    path = with_home(path)
    if "/.." in path:
        path = _without_links_before_dots(path)
    key = os.path.normpath(path)
    if key.startswith(("/", "..")):
        absolute = os.path.normpath(os.path.join(root, key))
        for spelling in (root, _logical(root, os.environ.get("PWD", root))):
            if (absolute + "/").startswith(spelling.rstrip("/") + "/"):
                return absolute[len(spelling) :].lstrip("/") or "."
    return key


def _without_links_before_dots(path: str) -> str:
    """The parent of a link is not where its name suggests."""
    done, *parts = path.split("/")
    for part in parts:
        if part == ".." and os.path.islink(os.path.normpath(done or "/")):
            done = os.path.realpath(done)
        done += "/" + part
    return done


def are_keys(paths: Iterable[str]) -> bool:
    """A quick way to tell that `key_of` would change none of them. It says no to all that are absolute."""
    text = "/" + "/".join(paths) + "/"
    return "/." not in text and "//" not in text


@cache
def _logical(root: str, shown: str) -> str:
    """The project's folder as the shell names it, which may lead through a link."""
    return shown if shown.startswith("/") and os.path.realpath(shown) == root else root


def parents_of(key: str) -> list[str]:
    """The folders above a key, nearest first."""
    parents = []
    while key := key.rpartition("/")[0]:
        parents.append(key)
    return parents


def show_name(name: str) -> str:
    """A name on one line, whatever it holds."""
    return name if name.isprintable() else repr(name)


def show_some(names: Sequence[str]) -> str:
    return show_name(names[0]) + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")


def show_circle(names: Sequence[str]) -> str:
    """Each needs the next, and the last is the first again. Of a long one, only the ends are shown."""
    shown = [*names[:5], "...", *names[-5:]] if len(names) > 20 else names
    return " <- ".join(map(show_name, shown))
