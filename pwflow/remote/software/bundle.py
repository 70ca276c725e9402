"""A bundle, which is a folder as one checked file; and the relocation of an unpacked environment to its new path.

A bundle is the line `pwflow bundle 1`, a line of JSON, the folder as a zlib-compressed stream of `files/transfer.py`,
and the SHA-256 of all that. The stream's format is what keeps unpacking inside its folder.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import zlib
from stat import S_IMODE, S_ISLNK, S_ISREG, S_IWUSR

from pwflow.remote.files.transfer import Unpacker, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterator
    from typing import BinaryIO

_BLOCK = 1 << 18
_FIRST_LINE = b"pwflow bundle 1"
_CHECKSUM = 32
_LOGINS = ("token", "stored_tokens", "credentials", "credentials.toml", "kaggle.json", ".netrc", ".git-credentials")
"""Tools keep logins in these files beside what they have downloaded, as Hugging Face does in ~/.cache/huggingface."""


def logins_in(folder: str) -> set[str]:
    """Returns the files of a cache folder that must not leave its host."""
    return {path for path, _ in _files(folder) if os.path.basename(path) in _LOGINS and os.path.isfile(path)}


def write_bundle(file: BinaryIO, folder: str, about: dict[str, str], left_out: Container[str] = ()) -> None:
    """`about` has the `key`, `prefix` and `listing`. Raises OSError, also if a file changes meanwhile."""
    hasher, compressor = hashlib.sha256(), zlib.compressobj(1)

    def write(data: bytes) -> None:
        hasher.update(data)
        file.write(data)

    write(b"%s\n%s\n" % (_FIRST_LINE, json.dumps(about).encode()))
    for block in pack([folder], [None], keep_links=True, left_out=left_out):
        write(compressor.compress(block))
    write(compressor.flush())
    file.write(hasher.digest())


def split_header(start: bytes) -> tuple[dict[str, str], bytes]:
    """Returns what a bundle says of itself, and what follows that. Raises ValueError."""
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
    """An open bundle. Its methods raise ValueError if it is damaged."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        start = file.read(_BLOCK)
        self.about, self._rest = split_header(start)
        self._hasher = hashlib.sha256(start[: len(start) - len(self._rest)])

    def unpack(self, folder: str) -> None:
        """`folder` must not exist yet, and is to be trusted only once this has returned."""
        unpacker, inflater, data = Unpacker([folder], "bundle"), zlib.decompressobj(), self._rest
        try:
            while not inflater.eof:
                data = data or self._file.read(_BLOCK)
                block = inflater.decompress(data, _BLOCK)
                if not (data or block):
                    raise ValueError("it is cut short")
                unpacker.feed(block)
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                self._hasher.update(data[: len(data) - len(left)])
                data = left
            if data + self._file.read(_CHECKSUM + 1) != self._hasher.digest():
                raise ValueError("its checksum is wrong")
            unpacker.finish()
        except (zlib.error, FileExistsError, IsADirectoryError) as error:
            raise ValueError(f"its content is damaged ({error})") from None
        finally:
            unpacker.close()
        if not os.path.isdir(folder):
            raise ValueError("it holds no folder")


def relocate(folder: str, before: str) -> None:
    """Replaces the path `before` by `folder` in its files. The two are equally long, so binaries stay valid."""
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
    """Returns a digest of the names, sizes and times of a folder's files, which a bundle's round trip preserves."""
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
