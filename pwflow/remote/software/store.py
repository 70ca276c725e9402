"""The folder in which a host keeps built environments. Hosts, runs and projects may share one, with no lock.

    KEY/TRY.building, KEY/TRY.ready    the mark of one try at building; the rename says that it was built whole
    KEY/TRY____/                       the environment
    KEY/used-by-DIGEST                 a project's path, in a store that is not within that project
    .pwflow-bundle-*/                  a bundle on its way to or from the master

Each try has a folder of its own, so a builder that was given up for dead can harm no other.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from contextlib import suppress

from pwflow.remote.files.aside import make_folders, remove
from pwflow.remote.files.caching import refresh_folders, refresh_name
from pwflow.remote.files.stamps import digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator
    from typing import Any

    from pwflow.remote.wire.messages import StoreLocation

    _Mark = dict[str, Any]

FORMAT = 1
KEY = re.compile("[0-9a-f]{16}-[0-9a-f]{8}")  # a key is a digest of what is asked for, and a digest of the platform
FOLDER_KEY = "folder-"  # the key of a cache folder is this and its name
_BUILDING, _READY, _USED_BY = ".building", ".ready", "used-by-"
_PADDED_TO = 180  # an environment holds its own path, which only an equally long one can replace, so all are long
_TRY = 8  # the length of a try's name
_LONGEST_NAME = 255
_BYTECODE = "__pycache__"


class Store:
    """One host's view of that folder during one run. A try's `marker` is the path of its mark, and `about` its JSON."""

    def __init__(self, place: StoreLocation, run: str) -> None:
        self.folder = os.path.realpath(os.path.expandvars(os.path.expanduser(place["folder"])))
        self._project = place["project"]
        self._run = run

    def identity(self) -> str:
        """Returns an id that is the same on all hosts that see these files under this path."""
        path = os.path.join(self.folder, "store-id")
        make_folders(self.folder)
        with suppress(FileExistsError):
            os.symlink(os.urandom(8).hex(), path)  # a link appears with its content, and only once
        refresh_folders([self.folder])
        try:
            return digest(os.readlink(path) + self.folder)
        except FileNotFoundError:  # another host was first, and this one does not see that yet
            return os.urandom(8).hex()

    def find(self, key: str) -> str | None:
        for marker, about in self._tries(key):
            # An environment that was built at another path has been moved with its project, and would not work.
            if marker.endswith(_READY) and about["prefix"] == _prefix_of(marker, about) and _is_whole(marker, about):
                return str(about["prefix"])
        return None

    def _tries(self, key: str) -> Iterator[tuple[str, _Mark]]:
        folder = os.path.join(self.folder, key)
        for name in _names(folder):
            if name[_TRY:] in (_BUILDING, _READY):
                with suppress(OSError, ValueError, LookupError, TypeError), open(os.path.join(folder, name)) as file:
                    about = json.load(file)
                    if about["format"] == FORMAT and os.path.basename(about["prefix"]).rstrip("_") == name[:_TRY]:
                        yield file.name, about

    def begin(self, key: str, name: str, length: int | None = None) -> str:
        """Returns the path for a new try, which does not exist yet. Raises ValueError if it cannot have `length`."""
        for marker, about in list(self._tries(key)):
            if self._is_abandoned(marker, about):
                self.discard(_prefix_of(marker, about))
        stem = os.path.join(self.folder, key, os.urandom(_TRY // 2).hex())
        room = (length or _PADDED_TO) - len(os.fsencode(stem))
        if length and not 0 <= room <= _LONGEST_NAME - _TRY:
            raise ValueError("it was built at a path that is " + ("shorter" if room < 0 else "far longer"))
        prefix = stem + "_" * room
        make_folders(os.path.dirname(stem))
        about = {"format": FORMAT, "name": name, "prefix": prefix, "project": self._project, "run": self._run}
        with open(stem + _BUILDING, "x") as file:
            json.dump(about, file)
        return prefix

    def _is_abandoned(self, marker: str, about: _Mark) -> bool:
        is_ours = marker.endswith(_BUILDING) and about.get("project") == self._project
        return is_ours and self._is_over(about.get("run", ""))

    def _is_over(self, run: str) -> bool:
        return run != self._run and not os.path.exists(os.path.join(self._project, ".pwflow", "lock." + run))

    def finish(self, prefix: str) -> None:
        """Marks a try as ready. Raises OSError if it was discarded meanwhile."""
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

    def new_spool(self) -> str:
        """Returns a path for a bundle that is on its way, in a folder that does not exist yet."""
        self._remove_dead_spools()
        return os.path.join(f"{self._spool_stem()}{self._run}-{os.urandom(6).hex()}", "bundle")

    def _spool_stem(self) -> str:
        parent = self.folder if os.access(self.folder, os.W_OK) else tempfile.gettempdir()
        return os.path.join(parent, f".pwflow-bundle-{digest(self.folder + self._project)}-")

    def _remove_dead_spools(self) -> None:
        parent, ours = os.path.split(self._spool_stem())
        for name in _names(parent):
            if name.startswith(ours) and self._is_over(name[len(ours) :].rpartition("-")[0]):
                with suppress(OSError):
                    remove(os.path.join(parent, name))

    def note_use(self, key: str) -> None:
        if self._project:
            with suppress(OSError):  # the store may be another user's
                os.symlink(self._project, os.path.join(self.folder, key, _USED_BY + digest(self._project)))

    def clean(self, keep: Collection[str], dry: bool) -> Iterator[tuple[str, str, str]]:
        """Removes the environments that this project has no use for, unless another project has used them.

        Yields the folder and the name of each, and that other project if there is one.
        """
        if not dry:
            self._remove_dead_spools()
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
    """Returns where a try keeps the files that it is built from."""
    return prefix.rstrip("_") + ".files"


def is_whole(prefix: str) -> bool:
    """Whether a ready try still has all its files. A purge of scratch space deletes those that have not been read."""
    try:
        return _is_whole(*_marker_of(prefix))
    except (OSError, ValueError):
        return False


def paths_in(prefix: str) -> list[str]:
    """Returns the relative paths in an environment: for a ready try, those that it was built with."""
    names = None
    with suppress(FileNotFoundError):
        names = _marker_of(prefix)[1].get("names")
    return [os.path.join(folder, name) for folder, own in (names or _names_by_folder(prefix)).items() for name in own]


def _marker_of(prefix: str) -> tuple[str, _Mark]:
    with open(prefix.rstrip("_") + _READY) as file:
        return file.name, json.load(file)


def _names_by_folder(prefix: str) -> dict[str, list[str]]:
    """Leaves out bytecode, which Python makes again, and pwflow's own files, which no bundle holds."""
    found = {}
    for folder, inner, files in os.walk(prefix):
        inner[:] = [name for name in inner if name != _BYTECODE and not name.startswith(".pwflow")]
        found[folder[len(prefix) + 1 :]] = inner + [name for name in files if not name.startswith(".pwflow")]
    return found


def _is_whole(marker: str, about: _Mark) -> bool:
    prefix = about["prefix"]
    try:
        if "names" not in about:
            return os.path.isdir(prefix) and not _has_lost_files(prefix, os.stat(marker).st_ctime)
        return all(set(names) <= set(os.listdir(f"{prefix}/{folder}")) for folder, names in about["names"].items())
    except OSError:
        return False


def _has_lost_files(prefix: str, ready_at: float) -> bool:
    """Judges a mark that lists no names: a folder that has changed since, but has no entry as new, has lost one."""
    for folder, inner, files in os.walk(prefix):
        changed = os.stat(folder).st_mtime
        inner[:] = [name for name in inner if name != _BYTECODE]
        if changed > ready_at:
            bytecode = [os.path.join(_BYTECODE, name) for name in _names(os.path.join(folder, _BYTECODE))]
            added = (os.lstat(os.path.join(folder, name)).st_ctime for name in inner + files + bytecode)
            if not any(time > ready_at and time >= changed - 1 for time in added):
                return True
    return False


def _prefix_of(marker: str, about: _Mark) -> str:
    return os.path.join(os.path.dirname(marker), os.path.basename(about["prefix"]))


def _names(folder: str) -> list[str]:
    refresh_name(folder)
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
