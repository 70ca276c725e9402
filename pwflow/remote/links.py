"""Symbolic links in a task's outputs."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def links_in(path: str) -> Iterator[str]:
    """`path` if it is a link, and otherwise the links at any depth under it."""
    if os.path.islink(path):
        yield path
    elif os.path.isdir(path):
        with os.scandir(path) as listing:
            entries = [entry.path for entry in listing if entry.is_symlink() or entry.is_dir()]
        for entry in entries:
            yield from links_in(entry)


def published_target(link: str, private: str) -> str:
    """What a link in an atomic attempt's folder has to say once the folders named `private` are out of all paths."""
    target = os.readlink(link)
    if os.path.isabs(target):
        return _without(private, target)
    folder = os.path.realpath(os.path.dirname(link))
    # A target that leads nowhere from here was written for the link's final place.
    if private not in target.split("/") and not os.path.lexists(os.path.join(folder, target)):
        return target
    steps = target.split("/")
    start = folder
    while steps and steps[0] in (".", ".."):  # a later `..` may follow a link, so it stays as it is
        start = os.path.normpath(os.path.join(start, steps.pop(0)))
    if private in start.split("/") and private not in steps:  # both ends move together
        return target
    way = os.path.relpath(_without(private, start), _without(private, folder))
    rest = [step for step in steps if step != private]
    return "/".join(rest if way == "." and rest else [way, *rest])


def adjust_links(folder: str) -> None:
    """Prepare the links in a private folder for the move of its content into the folder above."""
    for link in links_in(folder):
        target = published_target(link, os.path.basename(folder))
        if target != os.readlink(link):
            holder = os.path.dirname(link)
            is_read_only, mode = not os.access(holder, os.W_OK), os.stat(holder).st_mode
            if is_read_only:
                os.chmod(holder, 0o700)
            os.unlink(link)
            os.symlink(target, link)
            if is_read_only:
                os.chmod(holder, mode)


def _without(private: str, path: str) -> str:
    return "/".join(step for step in path.split("/") if step != private)
