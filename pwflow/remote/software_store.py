"""The folder in which a host keeps built environments. Hosts, runs and projects may share one, with no lock.

    KEY/TRY.building, KEY/TRY.ready    what it is, and the names in it; the rename says that it was built whole
    KEY/TRY____/                       the environment
    KEY/used-by-DIGEST                 a project's path, in a store that is not within that project

Each try has a folder of its own, so a builder that was given up for dead can harm no other.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from contextlib import suppress

from pwflow.remote.aside import remove
from pwflow.remote.sharing import make_folders
from pwflow.remote.stamps import digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

    from pwflow.remote.protocol import Message

FORMAT = 1
KEY = re.compile("[0-9a-f]{16}-[0-9a-f]{8}")
"""A digest of what is asked for, and one of the platform."""
_BUILDING, _READY, _USED_BY = ".building", ".ready", "used-by-"
_PADDED_TO = 180
"""Environments hold their own path. One of the same length can be put in its place, so each is built in a long one."""
_TRY = 8
_LONGEST_NAME = 255
_BYTECODE = "__pycache__"


class Store:
    def __init__(self, place: Message, run: str) -> None:
        """`place` has the `folder`, and the `project` that uses it unless it lies within that project."""
        self.folder = os.path.realpath(os.path.expandvars(os.path.expanduser(place["folder"])))
        self._project: str = place["project"]
        self._run = run

    def identity(self) -> str:
        """The same on all hosts that see these files under this path."""
        path = os.path.join(self.folder, "store-id")
        make_folders(self.folder)
        with suppress(FileExistsError):
            os.symlink(os.urandom(8).hex(), path)  # it appears with its content, and only once
        try:
            return digest(os.readlink(path) + self.folder)
        except FileNotFoundError:  # another host was first, and this one does not see that yet
            return os.urandom(8).hex()

    def find(self, key: str) -> str | None:
        for marker, about in self._tries(key):
            # One that was built at another path has been moved with its project, and would not work.
            if marker.endswith(_READY) and about["prefix"] == _prefix_of(marker, about) and _is_whole(marker, about):
                return str(about["prefix"])
        return None

    def _tries(self, key: str) -> Iterator[tuple[str, Message]]:
        folder = os.path.join(self.folder, key)
        for name in _names(folder):
            if name[_TRY:] in (_BUILDING, _READY):
                with suppress(OSError, ValueError, LookupError, TypeError), open(os.path.join(folder, name)) as file:
                    about = json.load(file)
                    if about["format"] == FORMAT and os.path.basename(about["prefix"]).rstrip("_") == name[:_TRY]:
                        yield file.name, about

    def begin(self, key: str, name: str, length: int | None = None) -> str:
        """The path for a new try, which does not exist yet. Raises ValueError if it cannot have that length."""
        for marker, about in list(self._tries(key)):
            if self._is_abandoned(marker, about):
                self.discard(_prefix_of(marker, about))
        stem = os.path.join(self.folder, key, os.urandom(_TRY // 2).hex())
        room = (length or _PADDED_TO) - len(os.fsencode(stem))
        if length and not 0 <= room <= _LONGEST_NAME - _TRY:
            raise ValueError("it was built at a path that is " + ("shorter" if room < 0 else "far longer"))
        prefix = stem + "_" * room
        make_folders(os.path.dirname(stem))
        with open(stem + _BUILDING, "x") as file:
            json.dump(
                {"format": FORMAT, "name": name, "prefix": prefix, "project": self._project, "run": self._run}, file
            )
        return prefix

    def _is_abandoned(self, marker: str, about: Message) -> bool:
        """A project has one run at a time."""
        return marker.endswith(_BUILDING) and about.get("project") == self._project and about.get("run") != self._run

    def finish(self, prefix: str) -> None:
        """Fails if the try was discarded meanwhile."""
        with open(prefix.rstrip("_") + _BUILDING, "r+") as file:
            about = json.load(file)
            file.seek(0)
            json.dump({**about, "names": _names_by_folder(prefix)}, file)
        if subprocess.call(["/bin/sh", "-c", 'sync -f "$0" 2>/dev/null', prefix]):
            os.sync()
        os.rename(prefix.rstrip("_") + _BUILDING, prefix.rstrip("_") + _READY)

    def discard(self, prefix: str) -> None:
        stem = prefix.rstrip("_")
        for path in (stem + _READY, stem + _BUILDING, prefix, scratch_of(prefix)):
            remove(path)

    def note_use(self, key: str) -> None:
        if self._project:
            with suppress(OSError):  # the store may be another user's
                os.symlink(self._project, os.path.join(self.folder, key, _USED_BY + digest(self._project)))

    def clean(self, keep: Collection[str], dry: bool) -> Iterator[tuple[str, str, str]]:
        """Yields the folder and the name of each one that this project has no use for, with another that has."""
        for key in filter(KEY.fullmatch, _names(self.folder)):
            folder, is_kept = os.path.join(self.folder, key), key[:16] in keep
            ours = _USED_BY + digest(self._project)
            others = [name for name in _names(folder) if name.startswith(_USED_BY) and name != ours]
            for marker, about in list(self._tries(key)):
                if marker.endswith(_BUILDING):
                    is_useless = self._is_abandoned(marker, about)
                elif others and not is_kept:
                    yield marker[: -len(_READY)], about["name"], os.readlink(os.path.join(folder, others[0]))
                    continue
                else:
                    is_useless = not (is_kept and (others or _is_whole(marker, about)))
                if is_useless:
                    if not dry:
                        self.discard(_prefix_of(marker, about))
                    yield marker.rpartition(".")[0], about["name"], ""
            if not (is_kept or dry):
                remove(os.path.join(folder, ours))
                with suppress(OSError):
                    os.rmdir(folder)


def scratch_of(prefix: str) -> str:
    """Where a try keeps the files that it is built from."""
    return prefix.rstrip("_") + ".files"


def is_whole(prefix: str) -> bool:
    """Whether a ready try still has all its files. A purge of scratch space deletes those that have not been read."""
    try:
        return _is_whole(*_marker_of(prefix))
    except (OSError, ValueError):
        return False


def paths_in(prefix: str) -> list[str]:
    """Relative to it. For a ready try, they are those that it was built with."""
    names = None
    with suppress(FileNotFoundError):
        names = _marker_of(prefix)[1].get("names")
    return [os.path.join(folder, name) for folder, own in (names or _names_by_folder(prefix)).items() for name in own]


def _marker_of(prefix: str) -> tuple[str, Message]:
    with open(prefix.rstrip("_") + _READY) as file:
        return file.name, json.load(file)


def _names_by_folder(prefix: str) -> dict[str, list[str]]:
    """Without bytecode, which Python makes again, and without pwflow's own files, which no bundle holds."""
    found = {}
    for folder, inner, files in os.walk(prefix):
        inner[:] = [name for name in inner if name != _BYTECODE and not name.startswith(".pwflow")]
        found[folder[len(prefix) + 1 :]] = inner + [name for name in files if not name.startswith(".pwflow")]
    return found


def _is_whole(marker: str, about: Message) -> bool:
    prefix = about["prefix"]
    try:
        if "names" not in about:
            return os.path.isdir(prefix) and not _has_lost_files(prefix, os.stat(marker).st_ctime)
        return all(set(names) <= set(os.listdir(f"{prefix}/{folder}")) for folder, names in about["names"].items())
    except OSError:
        return False


def _has_lost_files(prefix: str, ready_at: float) -> bool:
    """For a marker that lists no names. A folder that has changed since, with no entry as new as that, has lost one."""
    for folder, inner, files in os.walk(prefix):
        changed = os.stat(folder).st_mtime
        inner[:] = [name for name in inner if name != _BYTECODE]
        if changed > ready_at:
            bytecode = [os.path.join(_BYTECODE, name) for name in _names(os.path.join(folder, _BYTECODE))]
            added = (os.lstat(os.path.join(folder, name)).st_ctime for name in inner + files + bytecode)
            if not any(time > ready_at and time >= changed - 1 for time in added):
                return True
    return False


def _prefix_of(marker: str, about: Message) -> str:
    return os.path.join(os.path.dirname(marker), os.path.basename(about["prefix"]))


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
