"""The two normal forms of a path, and how paths are shown.

A path's key is its normal spelling, with links left as they are. Its location is its key with the links among its
folders followed, so two paths name one file if their locations are equal. Both are relative inside the project, so that
it can be moved. A folder's name ends in "/" here, and the project's own is "".

An input or output that is a URL has a local copy, and the path of that copy is its key.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

COPIES = ".pwflow/urls/"
"""The folder of the local copies of URLs."""
addresses: dict[str, str] = {}
"""The URL behind each copy's key; empty in a run with no URL. No record or log holds a password or a query."""
PIN = "#sha256="
"""Comes between a URL and the digest that its content must have."""

_URL = r"(?s)([A-Za-z][A-Za-z0-9+.-]*)://(?:[^/]*@)?([^/?#]*)(.*)"
_ASKED_BEFORE_LISTING = 64
_BATCH = 500


def with_home(path: str) -> str:
    """Expand `~` or `~user` at the start, as the shell does."""
    return os.path.expanduser(path) if path[:1] == "~" else path


def key_of(path: str, root: str) -> str:
    if "/." not in path and "//" not in path and path[0] not in "./~" and path[-1] != "/":
        return path
    if "://" in path and (key := key_of_url(path)):
        return key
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
    """Follow each link that comes before a `..`, since its parent is not where its name suggests."""
    done, *parts = path.split("/")
    for part in parts:
        if part == ".." and os.path.islink(os.path.normpath(done or "/")):
            done = os.path.realpath(done)
        done += "/" + part
    return done


def are_keys(paths: Iterable[str]) -> bool:
    """True if `key_of` would change none of the paths. This is quick, and is False for any absolute path."""
    text = "/" + "/".join(paths) + "/"
    return "/." not in text and "//" not in text


@cache
def _logical(root: str, shown: str) -> str:
    """The project's folder as the shell names it in $PWD, which is `shown` and may lead through a link."""
    return shown if shown.startswith("/") and os.path.realpath(shown) == root else root


def parents_of(key: str) -> list[str]:
    """The folders above a key, nearest first."""
    parents = []
    while key := key.rpartition("/")[0]:
        parents.append(key)
    return parents


def show_name(name: str) -> str:
    """A name on one line, whatever it holds."""
    if name.startswith(COPIES):
        name = show_url(name)
    return name if name.isprintable() else repr(name)


def show_some(names: Sequence[str]) -> str:
    return show_name(names[0]) + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")


def show_first(names: Sequence[str], most: int) -> str:
    return ", ".join(map(show_name, names[:most])) + ", ..." * (len(names) > most)


def show_circle(names: Sequence[str]) -> str:
    """Show a cycle, in which each name needs the next. Of a long one, only the ends are shown."""
    shown = [*names[:5], "...", *names[-5:]] if len(names) > 20 else names
    return " <- ".join(map(show_name, shown))


def folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def folders_of(keys: Sequence[str]) -> Iterable[str]:
    """The distinct folders of the keys. Two counts show when a whole batch shares a folder, as most do."""
    folders: dict[str, None] = {}
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        first, text = folder_of(batch[0]), "\0" + "\0".join(batch)
        if text.count("/") == first.count("/") * len(batch) and text.count("\0" + first) == len(batch):
            folders[first] = None
        else:
            folders.update({key[: key.rfind("/") + 1]: None for key in batch})
    return folders


def folders_above(folder: str) -> Iterator[str]:
    """Yield a folder, and each that holds it, as far as the project's folder or the root."""
    yield folder
    while folder not in ("", "/"):
        yield (folder := folder_of(folder[:-1]))


def large_table() -> dict[str, Any]:
    """An empty dict for very many keys.

    A dict that has only ever had text as keys stores no hashes, so each collision, and each move to a larger table,
    reads a key from far away in memory. One key of another type ends that for good.
    """
    table: dict[Any, Any] = {None: None}
    del table[None]
    return table


def added_since(table: dict[str, Any], size: int) -> list[str]:
    """The keys that a table has gained since it had this size."""
    return list(islice(reversed(table), len(table) - size))[::-1] if size else list(table)


class Locations:
    """Finds the locations of keys, looking at each folder once."""

    def __init__(self, root: str) -> None:
        self._root = root.rstrip("/") + "/"
        self._folders = {"": "", "/": "/"}
        self._asked: dict[str, int] = {}
        self._links: dict[str, set[str]] = {}
        """The names of the links in each folder that has been asked about so often that one listing is quicker."""

    def of(self, key: str) -> str:
        """The location of a key. A link at the path itself is not followed, since it may be an output."""
        folder = folder_of(key)
        return self.of_folder(folder) + key[len(folder) :]

    def of_folder(self, folder: str) -> str:
        """The location of a folder. Neither the folder nor the targets of its links need exist."""
        unknown = []
        while (location := self._folders.get(folder)) is None:
            unknown.append(folder)
            folder = folder_of(folder[:-1])
        for inner in reversed(unknown):
            name = inner[len(folder) : -1]
            if name in ("", ".", "..") or self._is_link(location, name):
                location = os.path.realpath(location + name).rstrip("/") + "/"
            else:
                location += name + "/"
            self._folders[inner] = location = location.removeprefix(self._root)
            folder = inner
        return location

    def behind(self, key: str) -> str | None:
        """The location that the link at this path names, or None if there is no link."""
        try:
            target = os.readlink(key)
        except OSError:
            return None
        path = os.path.join(self.of_folder(folder_of(key)), target).rstrip("/") or "/"
        if path.rpartition("/")[2] in ("", ".", ".."):
            return self.of_folder(path + "/")[:-1] or "."
        return self.of(path)

    def chain(self, key: str) -> list[str]:
        """The location of the path and, if it is a link, each location on the way to its file."""
        chain = [self.of(key)]
        while (target := self.behind(chain[-1])) and target not in chain:
            chain.append(target)
        return chain

    def is_link(self, key: str) -> bool:
        folder = folder_of(key)
        return self._is_link(self.of_folder(folder), key[len(folder) :])

    def links_among(self, folder: str, keys: Sequence[str]) -> set[str]:
        """Those of these keys, all in one folder, at which there is a link."""
        location = self.of_folder(folder)
        if len(keys) >= _ASKED_BEFORE_LISTING and location not in self._links:
            self._list(location)
        if location in self._links:
            return {folder + name for name in self._links[location]}.intersection(keys)
        return set(filter(self.is_link, keys))

    def linked_folders_in(self, folder: str) -> list[str]:
        location = self.of_folder(folder)
        if location not in self._links:
            self._list(location)
        return [f"{folder}{name}/" for name in sorted(self._links.get(location, ())) if os.path.isdir(folder + name)]

    def forget_listings(self) -> None:
        """Call this when tasks may have made links."""
        self._asked.clear()
        self._links.clear()

    def _is_link(self, parent: str, name: str) -> bool:
        if parent in self._links:
            return name in self._links[parent]
        self._asked[parent] = asked = self._asked.get(parent, 0) + 1
        if asked == _ASKED_BEFORE_LISTING:
            self._list(parent)
        return os.path.islink(parent + name)

    def _list(self, location: str) -> None:
        try:
            with os.scandir(location + ".") as entries:
                self._links[location] = {entry.name for entry in entries if entry.is_symlink()}
        except FileNotFoundError:
            self._links[location] = set()
        except OSError:
            pass  # a folder that cannot be listed may still be entered


def is_web(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def key_of_url(address: str) -> str | None:
    """None if it is no URL. The copy has the URL's own name, since programs go by a file's ending."""
    import re

    from pwflow.remote.files.stamps import digest

    found = re.fullmatch(_URL, address)
    if not found:
        return None
    scheme, server, path = found.groups()
    path, _, pin = path.partition(PIN)
    path, query = path.partition("#")[0].partition("?")[::2] if is_web(address) else (path, "")
    *folders, name = ["%" + step if step in ("", ".", "..") else step for step in path.strip("/").split("/")]
    if query or pin or path[-1:] == "/":
        folders.append("~" + digest(f"{query} {pin}"))
    key = COPIES + "/".join([scheme.lower(), server.replace(":", "+") or "%", *folders, name])
    addresses[key] = address
    return key


def show_url(key: str) -> str:
    """The URL of a local copy, without what may be secret in it."""
    import re

    scheme, server, path = [*key.removeprefix(COPIES).split("/", 2), "", ""][:3]
    path = re.sub(r"(?<![^/])(~[0-9a-f]{16}/|%(?=\.{0,2}(/|$)))", "", path)
    return f"{scheme}://{server.replace('+', ':').strip('%')}/{path}"


def pinned(address: str, sha256: str | None) -> str:
    """The address with its digest as the fragment. Raises ValueError."""
    import re

    if not (isinstance(address, str) and re.fullmatch(_URL, address)):
        raise ValueError("url: the address must start with a scheme, such as https://")
    if sha256 is None:
        return address
    if not (isinstance(sha256, str) and re.fullmatch(r"[0-9a-fA-F]{64}", sha256.strip())):
        raise ValueError(f"url: sha256 must be 64 hexadecimal digits, not {sha256!r}")
    if address.endswith("/") and not is_web(address):
        raise ValueError("url: sha256 is for one file, and this is a folder")
    return address + PIN + sha256.strip().lower()


def check_output(address: str, is_temp: bool) -> None:
    """Raises ValueError for a URL that no task can make."""
    if key := key_of_url(address):
        if is_web(address) or PIN in address:
            raise ValueError(f"{show_url(key)} can only be read; an output needs a URL such as s3://")
        if address.endswith("/"):
            raise ValueError(
                f"{show_url(key)}/ is a folder, which cannot appear all at once; list its files, or pack it"
            )
        if is_temp:
            raise ValueError(f"{show_url(key)} is a URL, so it cannot be 'temp'")
