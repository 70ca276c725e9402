"""The result cache's format: entries in an object store, each holding the files that one run of a task made.

An entry is `KK/KEY/VARIANT-ID.json`, with its files' contents in `KK/KEY/VARIANT-ID/`. The key covers what is known
before the task runs, and the variant what it turned out to use. No entry is ever rewritten, its manifest is written
last and removed first, and whatever is read is checked against a digest. So users and runs need no lock.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, NamedTuple, TypeVar

from pwflow.data.object_store import Readers, open_object_store
from pwflow.remote.files.aside import fewest_paths, sync_paths
from pwflow.remote.files.stamps import content_digest, digest

_T = TypeVar("_T")
_OWN_NAME = re.compile(
    r"([0-9a-f]{2}/[0-9a-f]{64})/(?:([0-9a-f]{16}-[0-9a-f]{32}-[0-9a-f]{24})(?:\.json$|/)|\.pwflow-)"
)
_ABANDONED_AFTER = 24 * 3600
_AT_ONCE = 8
PROJECT = "project"
"""In `software`, the digest of the only project path that a result is right for, since it holds that path."""


class Uncacheable(Exception):
    """The cache cannot stand in for this task, which is no fault."""


class Damaged(OSError):
    """An entry is not as it was written."""


class ItemPart(NamedTuple):
    """A file, folder or link, by its path within an `Item`. The item itself has the empty path."""

    path: str
    mode: int  # with the bits that tell its type
    content: str  # a file's digest, or a link's target


class Item(NamedTuple):
    """An output or a side file."""

    path: str
    size: int
    content: str
    modes: str = ""  # as `odd_modes` gives them
    parts: Sequence[ItemPart] = ()

    @property
    def digest(self) -> str:
        """What stands for the item in the keys of the tasks that read it."""
        return f"{self.content}+{self.modes}"


class Uses(NamedTuple):
    """The names of what a task used without declaring it. Their content is in the variant."""

    files: list[str]
    globs: list[str]
    variables: list[str]
    ignored: list[str]  # the files that it names but writes itself
    leads: Sequence[Sequence[str]] = ()  # the paths that its lists and config files hold, as `Surroundings` gives them
    places: Sequence[str] = ()  # the folders that it gave to programs, where `files` cannot vouch for all they hold
    unseen: Sequence[str] = ()  # such folders that were missing, with a digest for each name
    absent: Sequence[str] = ()  # likewise, the missing files


class CacheEntry(NamedTuple):
    name: str
    uses: Uses
    software: dict[str, str]  # the version of each image and environment
    seconds: float
    made: float
    outputs: list[Item]
    side: list[Item]  # what an atomic task wrote beside its outputs
    written: list[Item]  # the other undeclared files that it wrote

    @property
    def items(self) -> list[Item]:
        return self.outputs + self.side + self.written

    @property
    def id(self) -> str:
        return self.name.rpartition("-")[2]


def new_id() -> str:
    """An id for an entry. Later ids sort higher."""
    return f"{time.time_ns():016x}{os.urandom(4).hex()}"


def name_of(key: str, uses: Uses, variant: str, id: str = "") -> str:
    """An entry's name. With no `id`, how the names of all entries of this variant start."""
    return f"{key[:2]}/{key}/{digest(json.dumps(uses))}-{variant[:32]}-{id}"


class ResultCache:
    """Its methods may take long, and raise OSError. Any thread may call them."""

    def __init__(self, where: str) -> None:
        self._store = open_object_store(where, "cache")
        self.name = self._store.name
        os.umask(umask := os.umask(0o077))
        self._hidden_bits = umask if umask & 0o044 else 0
        """A user whose files are closed to others gets them so from the cache too."""
        self.usual_readers = 0o044 & ~umask

    def names(self, key: str) -> list[str]:
        """The entries that have this key, the newest first."""
        folder = f"{key[:2]}/{key}/"
        names = [folder + name[:-5] for name in self._store.list(folder) if _OWN_NAME.match(folder + name)]
        return sorted([name for name in names if "/." not in name], key=lambda name: name[-24:], reverse=True)

    def read(self, name: str) -> CacheEntry | None:
        """None if the entry is gone, or is not for this user to read."""
        try:
            data = self._store.start_of(name + ".json")
        except PermissionError:
            return None
        if data is None:
            return None
        try:
            checksum, _, text = data.decode().partition("\n")
            if checksum != digest(name + text):
                raise ValueError
            uses, software, seconds, made, *lists = json.loads(text)
            items = [[Item._make([*item, [*map(ItemPart._make, parts)]]) for *item, parts in each] for each in lists]
            return CacheEntry(name, Uses(*uses), software, seconds, made, *items)
        except (ValueError, TypeError):
            raise self._drop(name) from None

    def add(self, entry: CacheEntry, root: str, is_intact: Callable[[], bool]) -> None:
        """Store the items, which need no `parts` yet. `is_intact` says whether they are still as the task left them."""
        lists = [[item._replace(parts=list(_parts(item))) for item in items] for items in entry[-3:]]
        entry = CacheEntry(*entry[:-3], *lists)
        paths = [(_join(item.path, part.path), part.mode) for item in entry.items for part in item.parts]
        if not self._store.has_modes and any(not mode & 0o044 for _, mode in paths):
            raise PermissionError("it is for its owner alone, and a bucket cannot keep it so")
        readers = _readers_of([path for path, mode in paths if not S_ISLNK(mode)])
        files = [(path, f"{entry.name}/{number}") for number, (path, mode) in enumerate(paths) if S_ISREG(mode)]
        spellings = _spellings_of(root)
        if any(_holds(path, spellings) for path, _ in files):
            entry = entry._replace(software=entry.software | {PROJECT: digest(root)})
        try:
            _each(lambda file: self._store.put(*file, readers), files)
            if not is_intact():
                raise Uncacheable
            text = json.dumps(entry[1:])
            self._store.write(entry.name + ".json", f"{digest(entry.name + text)}\n{text}".encode(), readers)
        except (OSError, Uncacheable):
            with suppress(OSError):
                self._store.remove([name for _, name in files] or [entry.name + ".json"])
            raise

    def fetch(self, entry: CacheEntry, targets: Sequence[str]) -> None:
        """Make each item at its target, where there is nothing or an empty folder. All are on disk afterwards."""
        pairs = zip(entry.items, targets, strict=True)
        parts = [(_join(target, part.path), part) for item, target in pairs for part in item.parts]
        for path, part in parts:
            if S_ISDIR(part.mode):
                os.makedirs(path, exist_ok=True)
        now = time.time_ns()  # one mtime for all, since a tool may mind an index that is older than its file

        def fetch_file(number: int) -> None:
            path, part = parts[number]
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            with suppress(FileNotFoundError):
                self._store.get(f"{entry.name}/{number}", path)
                if content_digest(path, os.path.getsize(path)) == part.content:
                    return os.utime(path, ns=(now, now))
            raise Damaged

        files = [number for number, (_, part) in enumerate(parts) if S_ISREG(part.mode)]
        try:
            _each(fetch_file, files)
        except Damaged:
            if self._store.stat(entry.name + ".json") is None:  # it is being trimmed
                raise Uncacheable from None
            raise self._drop(entry.name) from None
        sync_paths(fewest_paths([parts[number][0] for number in files]))
        for path, part in reversed(parts):
            if S_ISLNK(part.mode):
                os.symlink(part.content, path)
            else:
                inherited = os.stat(path).st_mode & 0o2000
                os.chmod(path, part.mode & 0o777 & ~self._hidden_bits | inherited)

    def note_use(self, entry: CacheEntry) -> None:
        """Marks an entry as used now, for `trim`. Each user has a mark, since none may touch another's files."""
        with suppress(OSError):
            self._store.write(f"{entry.name}/used-{os.getuid()}", b"", (0o600, -1))

    def _drop(self, name: str) -> Damaged:
        with suppress(OSError):  # if it is another user's, a newer entry will take its place
            self._store.remove([name + ".json", *(f"{name}/{inner}" for inner in self._store.list(name + "/"))])
        return Damaged("its entry was damaged, and is dropped")

    def trim(self, size: int, dry: bool) -> tuple[list[int], list[int], OSError | None]:
        """Returns the sizes of the entries that are dropped and of those that stay, and why any could not be dropped.

        Files that are not named as an entry's are never touched.
        """
        entries: dict[str, dict[str, Any]] = {}
        for name, stored in self._store.list("", deep=True).items():
            if found := _OWN_NAME.match(name):
                entries.setdefault(f"{found[1]}/{found[2]}" if found[2] else name, {})[name] = stored
        sizes = {name: sum(file.size for file in files.values()) for name, files in entries.items()}
        used = {name: max(file.mtime for file in files.values()) for name, files in entries.items()}
        for name, files in entries.items():
            if name + ".json" not in files and used[name] < time.time() - _ABANDONED_AFTER:
                used[name] = 0  # a killed run has left it
        dropped, total, problem = [], sum(sizes.values()), None
        for name in sorted(entries, key=lambda name: (used[name], name[-24:])):
            if used[name] and total <= size and size:
                break
            try:
                self._store.remove([] if dry else sorted(entries[name]))  # the manifest sorts first
                total -= sizes[name]
                dropped.append(sizes.pop(name))
            except PermissionError as error:
                problem = error
        return dropped, list(sizes.values()), problem


def _each(work: Callable[[_T], object], things: list[_T]) -> None:
    if len(things) == 1:
        work(things[0])
        return
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(work, things))


def _join(top: str, inner: str) -> str:
    return f"{top}/{inner}" if inner else top


def _parts(item: Item) -> Iterator[ItemPart]:
    """Raises Uncacheable for a link that leads out of the item, since that may lead nowhere in another project."""
    pending = [""]
    while pending:
        inner = pending.pop()
        status = os.lstat(path := _join(item.path, inner))
        if S_ISDIR(status.st_mode):
            content = ""
            pending += [os.path.join(inner, name) for name in sorted(os.listdir(path)) if name != "__pycache__"]
        elif S_ISLNK(status.st_mode):
            content = os.readlink(path)
            if not inner or os.path.normpath(os.path.join(os.path.dirname(inner), content)).startswith(("/", "..")):
                raise Uncacheable
        elif not (
            S_ISREG(status.st_mode) and (content := content_digest(path, status.st_size) if inner else item.content)
        ):
            raise Uncacheable
        yield ItemPart(inner, status.st_mode, content)


def _spellings_of(folder: str) -> set[bytes]:
    """A shell that has entered the folder through a link calls it by that path."""
    paths = folder, os.path.realpath(folder), os.environ.get("PWD", folder)
    return {os.fsencode(path) for path in paths if os.path.isabs(path) and os.path.realpath(path) == paths[1]}


def _holds(path: str, texts: set[bytes]) -> bool:
    overlap, block = max(map(len, texts)), b""
    with open(path, "rb") as file:
        while more := file.read(1 << 20):
            block = block[-overlap:] + more
            if any(text in block for text in texts):
                return True
    return False


def _readers_of(paths: list[str]) -> Readers:
    """Those who can read all these files: everybody, one group, or else just the owner. The folders above count too."""
    needed = {os.path.realpath(path): 0o5 if os.path.isdir(path) else 0o4 for path in paths}
    for path in list(needed):
        while (path := os.path.dirname(path)) not in needed:
            needed[path] = 0o1
    groups = set()
    for path, bits in needed.items():
        status = os.stat(path)
        if status.st_mode >> 3 & bits != bits:
            return 0o600, -1
        if status.st_mode & bits != bits:
            # Under an ACL the group's bits are only a limit, and say nothing of what the group may do.
            groups |= {status.st_gid, -1} if _has_acl(path) else {status.st_gid}
    return (0o644, -1) if not groups else (0o640, groups.pop()) if len(groups) == 1 else (0o600, -1)


def _has_acl(path: str) -> bool:
    with suppress(OSError, AttributeError):  # only Linux has the function
        return "system.posix_acl_access" in os.listxattr(path)
    return False
