"""`glob` and `match`: the existing paths that fit a pattern, sorted, less those that pwflow has set aside.

As in the shell, a name that starts with a dot is found only by a pattern that spells out the dot.
"""

from __future__ import annotations

import errno
import os
import re
from time import monotonic

from pwflow.remote.files.caching import current_stat, refresh_name
from pwflow.remote.patterns import Pattern, escape

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_SET_ASIDE = re.compile(r"(?<![^/])\.pwflow|\._(?:old|fail)_[0-9]*(?![^/])")
_MAGIC = re.compile(r"[*?\[]")
_NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
"""Any other error, such as a folder that may not be read or a stale mount, must not pass for an empty folder."""
_TICK, _COARSE_TICK = 0.02, 2.1
_LISTING_LASTS = 1.0  # seconds, since a folder in a mounted bucket may keep its stamp for ever
_DOUBT = "in doubt"  # the key of an error message among the wildcards of a Found, which no wildcard can be named
list_urls: Callable[[str, bool], list[str]] | None = None
"""On the master, gives the files in the folder at a URL, or with True all under it."""


class Found:
    """A path that `match` found: `.path`, and each wildcard as an attribute. It can be used as that path."""

    path: str

    def __init__(self, path: str, wildcards: dict[str, str]) -> None:
        self.__dict__.update(wildcards, path=path)

    def __getattr__(self, name: str) -> str:
        if _DOUBT in self.__dict__ and not name.startswith("_"):
            raise AttributeError(self.__dict__[_DOUBT])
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


def is_set_aside(name: str) -> bool:
    return bool(_SET_ASIDE.search(name))


def glob(pattern: str | os.PathLike[str]) -> list[str]:
    """The existing paths that fit a shell pattern, sorted. `**` stands for any number of folders."""
    return _glob(os.path.expanduser(os.fsdecode(pattern)), _names)


def _glob(text: str, candidates: Callable[[str, str], list[str]]) -> list[str]:
    """`candidates` gives at least those names in a folder that fit one segment of the pattern."""
    from fnmatch import filter as fitting

    if "://" in text:
        folder = _MAGIC.split(text)[0].rpartition("/")[0] + "/"
        rest = text[len(folder) :]
        urls = _urls(folder, deep="/" in rest or rest == "**")
        return [url for url in urls if _fits(url[len(folder) :].split("/"), rest.split("/"))]
    start = _own_part(_MAGIC.split(text)[0])
    *above, last = text.split("/")
    folders = ["/" if text.startswith("/") else ""]
    for segment in filter(None, above):
        if segment == "**":
            folders = [inner for folder in folders for inner in _folders_under(folder)]
        elif _MAGIC.search(segment):
            folders = [f"{path}{name}/" for path in folders for name in fitting(candidates(path, segment), segment)]
        else:
            folders = [f"{folder}{segment}/" for folder in folders]
    if last == "**":
        paths = [folder for folder in folders if os.path.isdir(folder)]
        paths += [inner + name for folder in folders for inner in _folders_under(folder) for name in _names(inner)]
    elif _MAGIC.search(last):
        paths = [folder + name for folder in folders for name in fitting(candidates(folder, last), last)]
    else:
        paths = [folder + last for folder in folders if _exists(folder + last)]
    return sorted({path for path in paths if not _SET_ASIDE.search(path, start)})


class Listings:
    """For many globs in one large folder, such as one for each sample: the folder is listed and sorted only once."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, int, int, int], float] = {}
        """When each folder was first seen with an inode, an mtime and a ctime."""
        self._sorted: dict[str, tuple[object, float, SortedNames]] = {}
        """For a folder, that stamp, the time of the listing, and its names."""

    def glob(self, pattern: str) -> list[str]:
        """As `glob`, but a folder that cannot be read counts as empty."""
        try:
            return _glob(os.path.expanduser(pattern), self._candidates)
        except (OSError, ValueError):
            return []

    def _candidates(self, folder: str, segment: str) -> list[str]:
        if segment[0] == "." or not os.path.isdir(folder or "."):
            return _names(folder, segment)
        now, status = monotonic(), current_stat(folder or ".")
        stamp = folder, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        # A folder may change again within one tick of its clock, and then keeps its stamp.
        if now - self._first_seen.setdefault(stamp, now) < (_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK):
            return _names(folder)
        known = self._sorted.get(folder)
        if not (known and known[0] == stamp and now - known[1] < _LISTING_LASTS):
            known = self._sorted[folder] = stamp, monotonic(), SortedNames(_names(folder))
        return known[2].like(_MAGIC.split(segment)[0], re.split(r"[*?\]]", segment)[-1])


class SortedNames:
    """Finds the few among many names that have a given start, or a given end."""

    def __init__(self, names: list[str]) -> None:
        self._forwards, self._backwards = sorted(names), sorted(name[::-1] for name in names)

    def add(self, names: list[str]) -> None:
        from bisect import bisect_left, bisect_right

        for name in names:
            for known, word in (self._forwards, name), (self._backwards, name[::-1]):
                known[bisect_left(known, word) : bisect_right(known, word)] = [word]

    def like(self, start: str, end: str) -> list[str]:
        """Those with the start or else those with the end, whichever are fewer."""
        by_start, by_end = _span(self._forwards, start), _span(self._backwards, end[::-1])
        if by_start.stop - by_start.start <= by_end.stop - by_end.start:
            return self._forwards[by_start]
        return [name[::-1] for name in self._backwards[by_end]]


def starting_with(names: list[str], start: str) -> list[str]:
    """Those of the sorted `names` that have this start."""
    return names[_span(names, start)]


def _span(names: list[str], start: str) -> slice:
    from bisect import bisect_left

    return slice(bisect_left(names, start), bisect_left(names, start + "\U0010ffff" * 2))


def _urls(folder: str, deep: bool) -> list[str]:
    if list_urls is None:
        raise ValueError("only the Workflowfile can list a URL; an action gets local copies of its inputs")
    if folder.endswith("://"):
        raise ValueError("a pattern must spell out its bucket")
    return sorted(url for url in list_urls(folder, deep) if not _SET_ASIDE.search(url, len(folder)))


def fits(path: str, pattern: str) -> bool:
    """Whether `glob` would give this path, if it were there."""
    return _fits(path.split("/"), pattern.rstrip("/").split("/"))


def _fits(names: list[str], segments: list[str]) -> bool:
    from fnmatch import fnmatchcase

    if not (names and segments):
        return not (names or segments)
    is_shown = names[0][:1] != "." or segments[0][:1] == "."
    if segments[0] == "**":
        return _fits(names, segments[1:]) or (
            is_shown and (_fits(names[1:], segments) or _fits(names[1:], segments[1:]))
        )
    return is_shown and fnmatchcase(names[0], segments[0]) and _fits(names[1:], segments[1:])


def _folders_under(folder: str) -> list[str]:
    """The folder, and all folders under it."""
    if not os.path.isdir(folder or "."):
        return []
    above = (_identity(folder or "."),)
    return [folder, *[inner for name in _names(folder) for inner in _tree(folder + name, True, above)]]


def match(pattern: str | os.PathLike[str]) -> list[Found]:
    """The existing paths that fit a pattern such as `reads/{sample}.fq`, sorted, each with its wildcards."""
    whole = Pattern(os.path.expanduser(os.fsdecode(pattern)))
    if "path" in whole.names:
        raise ValueError(f"match() gives the whole path as .path, so rename the wildcard 'path' in {whole.text!r}")
    start = _own_part(whole.prefix)
    return [
        Found(path, _certain(whole, path) if whole.is_in_doubt([path]) else wildcards)
        for path in sorted(_candidates(whole))
        if (wildcards := whole.match(path)) is not None and not _SET_ASIDE.search(path, start)
    ]


def _certain(pattern: Pattern, path: str) -> dict[str, str]:
    """The wildcards that are the same however the path is split, and the error for whoever asks for another."""
    splits = pattern.splits(path)
    first, second = (", ".join(f"{name}={value}" for name, value in split.items()) for split in splits[:2])
    doubt = (
        f"{path!r} fits {pattern.text!r} in more than one way: {first}; or {second}. "
        f"Narrow a wildcard with a regex, such as {{{pattern.names[-1]}:[A-Za-z0-9]+}}"
    )
    same = {name: value for name, value in splits[0].items() if all(split[name] == value for split in splits)}
    return {**same, _DOUBT: doubt}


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
    if "://" in whole.prefix:
        folder = whole.prefix.rpartition("/")[0] + "/"
        urls = _urls(folder, deep=open_ended or len(segments) > folder.count("/") + 1)
        return [url for url in urls if "/." not in url[len(folder) - 1 :] or "/." in whole.text[len(folder) - 1 :]]
    paths = [""]
    for index, segment in enumerate(segments):
        folders = [path + "/" for path in paths] if index else paths
        if segment.names:
            paths = [
                folder + name for folder in folders for name in _names(folder, _start(segment)) if segment.match(name)
            ]
        else:
            paths = [folder + segment.prefix for folder in folders]
    if open_ended:
        # Starting with the folder that was listed keeps a link back to it from finding everything twice.
        slash = whole.suffix.endswith("/")
        start = "." if any("/." in literal for literal in whole.literals[1:]) else ""
        return [path for top in paths for path in _tree(top, slash, (_identity(os.path.dirname(top) or "."),), start)]
    return paths if segments[-1].names else [path for path in paths if _exists(path)]


def _start(segment: Pattern) -> str:
    """How a segment's names must start. A regex that starts with an escaped dot spells that dot out too."""
    return segment.prefix or "." * segment.regexes.get(segment.slots[0], "").startswith("\\.")


def _names(folder: str, start: str = "") -> list[str]:
    """The names in a folder, with hidden ones only if the pattern's `start` is a dot."""
    refresh_name(folder)
    try:
        names = os.listdir(folder or ".")
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            return []
        raise
    return [name for name in names if (name[0] != "." or start[:1] == ".") and not _SET_ASIDE.search(name)]


def _exists(path: str) -> bool:
    refresh_name(path)
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            return False
        raise
    return True


def _tree(path: str, folders_only: bool, above: tuple[tuple[int, int], ...], start: str = "") -> Iterator[str]:
    """`path` and all that is under it. Links are followed, except back to a folder above."""
    if not folders_only:
        yield path
    if os.path.isdir(path):
        if folders_only:
            yield path + "/"
        identity = _identity(path)
        if identity not in above:
            for name in _names(path, start):
                yield from _tree(f"{path}/{name}", folders_only, (*above, identity), start)


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
