"""The folder in which a host keeps built environments. Hosts, runs and projects may share one, with no lock.

    KEY/TRY.building, KEY/TRY.ready    what it is, and the names in it; the rename says that it was built whole
    KEY/TRY____/                       the environment
    KEY/used-by-DIGEST                 a project's path, in a store that is not within that project

Each try has a folder of its own, so a builder that was given up for dead can harm no other.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
import subprocess
import zlib
from contextlib import suppress
from stat import S_IMODE, S_ISLNK, S_ISREG, S_IWUSR

from pwflow.remote.files.aside import make_folders, remove
from pwflow.remote.files.stamps import digest
from pwflow.remote.files.transfer import Unpacker, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Container, Iterator

    from pwflow.remote.wire.protocol import Message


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


# A folder as one checked file, and its move to another path.
#
# A bundle is the line `pwflow bundle 1`, a line of JSON, the folder as a zlib-compressed stream of `archive.py`, and
# the
# SHA-256 of all that. The stream's format is what keeps unpacking inside its folder.


PIECE = 1 << 18
_FIRST_LINE = b"pwflow bundle 1"
_CHECKSUM = 32
_LOGINS = ("token", "stored_tokens", "credentials", "credentials.toml", "kaggle.json", ".netrc", ".git-credentials")
"""Tools keep these beside what they have downloaded, as Hugging Face does in ~/.cache/huggingface."""


def logins_in(folder: str) -> set[str]:
    """The files of a cache folder that must not leave its host."""
    parents = [folder, *(entry.path for entry in list(os.scandir(folder)) if entry.is_dir(follow_symlinks=False))]
    return set(filter(os.path.isfile, (os.path.join(parent, name) for parent in parents for name in _LOGINS)))


def pieces_of(folder: str, about: Message, left_out: Container[str] = ()) -> Iterator[bytes]:
    """Raises OSError, also if a file changes meanwhile."""
    pending = bytearray(b"%s\n%s\n" % (_FIRST_LINE, json.dumps(about).encode()))
    hasher, compressor = hashlib.sha256(), zlib.compressobj(1)
    for block in pack([folder], [None], keep_links=True, left_out=left_out):
        pending += compressor.compress(block)
        if len(pending) >= PIECE:
            hasher.update(pending)
            yield bytes(pending)
            pending.clear()
    pending += compressor.flush()
    hasher.update(pending)
    yield bytes(pending) + hasher.digest()


def split_header(start: bytes) -> tuple[Message, bytes]:
    """What the bundle says of itself, and what follows that. Raises ValueError."""
    first, _, rest = start.partition(b"\n")
    if first != _FIRST_LINE:
        raise ValueError("it is of a newer format" if first.startswith(b"pwflow bundle") else "it is not a bundle")
    line, _, rest = rest.partition(b"\n")
    try:
        about = json.loads(line)
    except (ValueError, RecursionError):
        about = None
    if type(about) is not dict or not all(type(about.get(key)) is str for key in ("key", "prefix", "listing")):
        raise ValueError("its header is damaged")
    return about, rest


class Bundle:
    """One that is arriving. Its methods raise ValueError for a bad one."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        start = next(pieces, b"")
        self.about, self._rest = split_header(start)
        self._hasher = hashlib.sha256(start[: len(start) - len(self._rest)])

    def unpack(self, folder: str) -> None:
        """Into a folder that does not exist yet, and that is to be trusted only once this has returned."""
        unpacker, inflater, data = Unpacker([folder], "bundle"), zlib.decompressobj(), self._rest
        try:
            while not inflater.eof:
                data = data or next(self._pieces, b"")
                block = inflater.decompress(data, PIECE)
                if not (data or block):
                    raise ValueError("it is cut short")
                unpacker.feed(block)
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                self._hasher.update(data[: len(data) - len(left)])
                data = left
            while len(data) <= _CHECKSUM and (more := next(self._pieces, b"")):
                data += more
            if data != self._hasher.digest():
                raise ValueError("its checksum is wrong")
            unpacker.finish()
        except (zlib.error, FileExistsError, IsADirectoryError) as error:
            raise ValueError(f"its content is damaged ({error})") from None
        finally:
            unpacker.close()
        if not os.path.isdir(folder):
            raise ValueError("it holds no folder")


def relocate(folder: str, before: str) -> None:
    """Make what names the path `before` name `folder`. The two are equally long, so this is safe in binaries too."""
    old, new = os.fsencode(before), os.fsencode(folder)
    assert len(old) == len(new)
    if os.path.dirname(old) == os.path.dirname(new):  # scripts may have the store's own path in a quoted form
        store = len(os.path.dirname(os.path.dirname(old)))
        old, new = old[store:], new[store:]
    for path, status in _files(folder):
        if S_ISLNK(status.st_mode):
            if (target := os.readlink(path)).startswith(before):
                os.unlink(path)
                os.symlink(folder + target[len(before) :], path)
        elif S_ISREG(status.st_mode) and status.st_size >= len(old) and (places := _find(path, old)):
            os.chmod(path, status.st_mode | S_IWUSR)
            with open(path, "r+b", buffering=0) as file:
                for place in places:
                    os.pwrite(file.fileno(), new, place)
            os.chmod(path, S_IMODE(status.st_mode))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # or Python would distrust its bytecode


def _find(path: str, text: bytes) -> list[int]:
    places: list[int] = []
    with open(path, "rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as view:
        while (place := view.find(text, places[-1] + len(text) if places else 0)) >= 0:
            places.append(place)
    return places


def listing(folder: str, left_out: Container[str] = ()) -> str:
    """A digest of the names, sizes and times of its files, which a bundle's round trip leaves as it is."""
    files = sorted(
        (os.path.relpath(path, folder), status.st_size, status.st_mtime_ns // 10**9)
        for path, status in _files(folder)
        if path not in left_out
    )
    return hashlib.sha256(ascii(files).encode()).hexdigest()[:32] if files else ""


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Links are listed, and never followed."""
    pending = [folder]
    while pending:
        with os.scandir(pending.pop()) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            else:
                yield entry.path, entry.stat(follow_symlinks=False)
