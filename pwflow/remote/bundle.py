"""A folder as one checked file, and its move to another path.

A bundle is the line `pwflow bundle 1`, a line of JSON, the folder as a zlib-compressed stream of `archive.py`, and the
SHA-256 of all that. The stream's format is what keeps unpacking inside its folder.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import zlib
from stat import S_IMODE, S_ISLNK, S_ISREG, S_IWUSR

from pwflow.remote.file_stream import Unpacker, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterator

    from pwflow.remote.protocol import Message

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
