"""`glob` and `match`: the existing paths that fit a pattern, sorted, less those that pwflow has set aside."""

from __future__ import annotations

import errno
import os
import re

from pwflow.remote.patterns import Pattern, escape

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SET_ASIDE = re.compile(r"(?<![^/])\.pwflow|\._(?:old|fail)_[0-9]*(?![^/])")


class Found:
    """A path that `match` found: `.path`, and each wildcard as an attribute. It can be used as that path."""

    path: str

    def __init__(self, path: str, wildcards: dict[str, str]) -> None:
        self.__dict__.update(wildcards, path=path)

    def __getattr__(self, name: str) -> str:
        raise AttributeError(f"no wildcard is named {name!r}; the names are {', '.join(self.__dict__)}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Found) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(self.path)

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Found({', '.join(f'{name}={value!r}' for name, value in self.__dict__.items())})"


def glob(pattern: str | os.PathLike[str]) -> list[str]:
    """The existing paths that fit a shell pattern, sorted. `**` stands for any number of folders."""
    from glob import iglob

    text = os.fsdecode(pattern)
    start = _own_part(re.split(r"[*?\[]", text)[0])
    return sorted({path for path in iglob(text, recursive=True) if not _SET_ASIDE.search(path, start)})


def match(pattern: str | os.PathLike[str]) -> list[Found]:
    """The existing paths that fit a pattern such as `reads/{sample}.fq`, sorted, each with its wildcards."""
    whole = Pattern(os.fsdecode(pattern))
    if "path" in whole.names:
        raise ValueError(f"match() gives the whole path as .path, so rename the wildcard 'path' in {whole.text!r}")
    start = _own_part(whole.prefix)
    return [
        Found(path, wildcards)
        for path in sorted(_candidates(whole))
        if (wildcards := whole.match(path)) is not None and not _SET_ASIDE.search(path, start)
    ]


def _own_part(literal: str) -> int:
    """Where a private folder that the pattern spells out ends: an atomic task may look into its own."""
    private = re.match(r"(?s)(?:.*/)?\.pwflow-[^/]*/", literal)
    return private.end() if private else 0


def _segments(whole: Pattern) -> tuple[list[Pattern], bool]:
    """A pattern for each segment, up to a wildcard that may span several; and whether there is such a one."""
    texts = escape(whole.prefix).split("/")
    for index, name in enumerate(whole.slots, 1):
        if whole.may_hold_slash(name):
            texts[-1] += f"{{{name}:.*}}"
            return [Pattern(text) for text in texts], True
        first, *others = escape(whole.literals[index]).split("/")
        texts[-1] += whole.spell(name) + first
        texts += others
    return [Pattern(text) for text in texts], False


def _candidates(whole: Pattern) -> list[str]:
    segments, open_ended = _segments(whole)
    paths = [""]
    for index, segment in enumerate(segments):
        folders = [path + "/" for path in paths] if index else paths
        if segment.names:
            paths = [folder + name for folder in folders for name in _names(folder) if segment.match(name)]
        else:
            paths = [folder + segment.prefix for folder in folders]
    if open_ended:
        # Starting with the folder that was listed keeps a link back to it from finding everything twice.
        slash = whole.suffix.endswith("/")
        return [path for top in paths for path in _tree(top, slash, (_identity(os.path.dirname(top) or "."),))]
    return paths if segments[-1].names else [path for path in paths if os.path.lexists(path)]


def _names(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder or ".") if not _SET_ASIDE.search(name)]
    except OSError as error:
        # Any other error, such as a stale mount, must not pass for an empty folder.
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG):
            return []
        raise


def _tree(path: str, folders_only: bool, above: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """`path` and all that is under it. Links are followed, except back to a folder above."""
    if not folders_only:
        yield path
    if os.path.isdir(path):
        if folders_only:
            yield path + "/"
        identity = _identity(path)
        if identity not in above:
            for name in _names(path):
                yield from _tree(f"{path}/{name}", folders_only, (*above, identity))


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
