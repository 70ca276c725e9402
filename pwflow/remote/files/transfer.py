"""Files and directories as one stream of bytes, and the endpoint that reads and writes such streams on a machine.

Each entry of a stream is a line `[depth, kind, name, mode, mtime, size or link target]`, then a file's content, then a
digest of both. Entries come depth first. A stream never says where it is to go: an entry of depth 0 takes the
receiver's next path, and any other is one plain name in a directory that this stream has made. So no sender can reach
outside those paths. Both ends work in bounded memory.
"""

from __future__ import annotations

import binascii
import json
import os
import threading
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from queue import SimpleQueue
from stat import S_IRWXU, S_ISDIR, S_ISLNK, S_ISREG

from pwflow.remote.files.aside import remove
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.wire.protocol import to_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Generator, Iterator
    from typing import Any

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import FilesToRead, PieceDone, ReadPiece, TransferRequest, WritePiece

FILE, DIRECTORY, LINK, NOTHING = "file", "directory", "link", "nothing"
_BLOCK = 1 << 18
_DIGEST = 16
_LONGEST_LINE = 1 << 16
_PERMISSIONS = 0o777


def pack(
    paths: list[str],
    stamps: list[list[int] | None],
    may_lack: bool = False,
    follow: bool = False,
    keep_links: bool = False,
    left_out: Container[str] = (),
) -> Iterator[bytes]:
    """Yields the stream of `paths`. Raises OSError, also if a path no longer has its stamp, `[size, mtime]`.

    A link to a file outside its directory is packed as that file, unless `keep_links`. With `follow`, a link to a
    directory is packed as that directory.
    """
    for path, made in zip(paths, stamps):
        if may_lack and not os.path.exists(path):
            yield from _entry([0, NOTHING, "", 0, 0, 0])
            continue
        os.stat(path)
        if made and not is_visible(path, *made):
            raise OSError(f"{path} was changed after the task that made it had ended")
        inside = os.path.join(os.path.realpath(path), "")
        pending = [(0, path)]
        while pending:
            depth, path = pending.pop()
            if path in left_out:
                continue
            status = os.lstat(path)
            if S_ISLNK(status.st_mode) and not (depth and (keep_links or _stays_a_link(path, depth, inside, follow))):
                status = os.stat(path)
            yield from _pack_one(depth, path, status, pending)


def _pack_one(depth: int, path: str, status: os.stat_result, pending: list[tuple[int, str]]) -> Iterator[bytes]:
    about = [os.path.basename(path) if depth else "", status.st_mode & _PERMISSIONS, status.st_mtime_ns]
    if S_ISREG(status.st_mode):
        yield from _entry([depth, FILE, *about, status.st_size], _content(path, status))
    elif S_ISLNK(status.st_mode):
        yield from _entry([depth, LINK, *about, os.readlink(path)])
    elif S_ISDIR(status.st_mode):
        names = sorted((name for name in os.listdir(path) if not name.startswith(".pwflow")), reverse=True)
        pending += [(depth + 1, os.path.join(path, name)) for name in names]
        yield from _entry([depth, DIRECTORY, *about, 0])
    else:
        raise OSError(f"{path} is not a file, a directory or a link")


def _stays_a_link(link: str, depth: int, inside: str, follow: bool) -> bool:
    if _stays_within(link, depth, inside):
        return True
    if not (follow and os.path.isdir(link)):
        return not os.path.isfile(link)
    target, parent = os.path.join(os.path.realpath(link), ""), link
    for _ in range(depth):  # following a link to a directory around it would never end
        parent = os.path.dirname(parent)
        if os.path.join(os.path.realpath(parent), "").startswith(target):
            return True
    return False


def _stays_within(link: str, depth: int, inside: str) -> bool:
    reached = os.path.normpath(os.path.join("x/" * (depth - 1), os.readlink(link)))
    return not (reached + "/").startswith(("/", "../")) and os.path.realpath(link).startswith(inside)


def _content(path: str, status: os.stat_result) -> Iterator[bytes]:
    left = status.st_size
    with open(path, "rb", buffering=0) as file:
        while left and (block := file.read(min(left, _BLOCK))):
            left -= len(block)
            yield block
        after = os.fstat(file.fileno())
    if left or (after.st_size, after.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
        raise OSError(f"{path} changed while it was being sent")


def _entry(header: list[Any], content: Iterator[bytes] | None = None) -> Iterator[bytes]:
    line = to_json(header).encode("ascii") + b"\n"
    hasher = blake2b(line, digest_size=_DIGEST)
    yield line
    for block in content or ():
        hasher.update(block)
        yield block
    yield hasher.digest()


class Unpacker:
    """Writes a stream to `paths`. A file gets its name only once it is whole and checked.

    `limit` bounds the bytes plus the entries within directories, which is how a stamp counts a size. A path within a
    directory is left as it is if `spares` is true of it. The methods raise OSError, or ValueError for a bad stream.
    """

    def __init__(
        self, paths: list[str], token: str, limit: int | None = None, spares: Callable[[str], bool] | None = None
    ) -> None:
        self._spares = spares or (lambda _: False)
        self._paths = paths[::-1]
        self._partial_name = f".pwflow-part-{token}"
        self._left = float("inf") if limit is None else limit
        self._buffer = bytearray()
        self._open: list[tuple[str, int, int]] = []  # unfinished directories, outermost first, with mode and mtime
        self._is_within_entry = False
        self._steps = self._entries()

    def feed(self, data: bytes) -> None:
        self._buffer += data
        next(self._steps)

    def finish(self) -> None:
        if self._paths or self._buffer or self._is_within_entry:
            raise ValueError("the stream ended early")
        self._close_directories(0)

    def close(self) -> None:
        """Removes a half-written file."""
        self._steps.close()

    def _entries(self) -> Generator[None, None, None]:
        while True:
            while (end := self._buffer.find(b"\n", 0, _LONGEST_LINE)) < 0:
                if len(self._buffer) >= _LONGEST_LINE:
                    raise ValueError("the stream is damaged")
                yield
            self._is_within_entry = True
            yield from self._unpack_one(self._take(end + 1))
            self._is_within_entry = False

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _unpack_one(self, line: bytes) -> Iterator[None]:
        depth, kind, name, mode, mtime, detail = _read_header(line)
        path = self._path_for(depth, name)
        self._left -= bool(depth) + (detail if kind == FILE else 0)
        if self._left < 0:
            raise ValueError("it is larger than expected")
        hasher = blake2b(line, digest_size=_DIGEST)
        if kind != NOTHING and not depth:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if depth and self._spares(path):
            yield from self._blocks(detail if kind == FILE else 0, hasher)
            yield from self._verify(hasher)
            if kind == DIRECTORY:
                self._open.append((path, mode, mtime))
            return
        if kind in (NOTHING, DIRECTORY):
            yield from self._verify(hasher)
            if kind == DIRECTORY:
                self._open_directory(path, mode, mtime)
            return
        partial = os.path.join(os.path.dirname(path), self._partial_name)
        try:
            if kind == LINK:
                os.symlink(detail, partial)
            else:
                yield from self._write(partial, detail, mode, hasher)
            yield from self._verify(hasher)
            os.utime(partial, ns=(mtime, mtime), follow_symlinks=False)
            if depth and self._spares(path):  # a task has claimed the path since the file began to arrive
                os.unlink(partial)
            else:
                os.rename(partial, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise

    def _path_for(self, depth: int, name: str) -> str:
        if depth > len(self._open) or not (depth or self._paths):
            raise ValueError("the stream holds a file that was not asked for")
        self._close_directories(depth)
        return os.path.join(self._open[-1][0], name) if depth else self._paths.pop()

    def _write(self, path: str, size: int, mode: int, hasher: Any) -> Iterator[None]:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield from self._blocks(size, hasher, file.write)
            os.fchmod(file.fileno(), mode)

    def _blocks(self, size: int, hasher: Any, write: Callable[[bytes], object] = len) -> Iterator[None]:
        while size:
            while not self._buffer:
                yield
            block = self._take(size)
            size -= len(block)
            hasher.update(block)
            write(block)

    def _verify(self, hasher: Any) -> Iterator[None]:
        while len(self._buffer) < _DIGEST:
            yield
        if self._take(_DIGEST) != hasher.digest():
            raise ValueError("it was damaged on its way")

    def _open_directory(self, path: str, mode: int, mtime: int) -> None:
        if os.path.islink(path) or not os.path.isdir(path):  # a host may have some of its files already
            os.mkdir(path)
        os.chmod(path, mode | S_IRWXU)
        self._open.append((path, mode, mtime))

    def _close_directories(self, depth: int) -> None:
        while len(self._open) > depth:
            path, mode, mtime = self._open.pop()
            if not self._spares(path):
                os.utime(path, ns=(mtime, mtime))
                os.chmod(path, mode)


def _read_header(line: bytes) -> list[Any]:
    try:
        depth, kind, name, mode, mtime, detail = header = list(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("the stream is damaged") from None
    if (
        tuple(map(type, header)) != (int, str, str, int, int, str if kind == LINK else int)
        or kind not in ((FILE, DIRECTORY, LINK) if depth else (FILE, DIRECTORY, NOTHING))
        or min(depth, 0 if kind == LINK else detail) < 0
        or mode & ~_PERMISSIONS
        or abs(mtime) >= 1 << 63
    ):
        raise ValueError("the stream is damaged")
    if depth and (name in ("", ".", "..") or "/" in name or name.startswith(".pwflow")):
        raise ValueError(f"the stream holds the name {name[:80]!r}, which no file in a directory can have")
    return header


class _PieceReader:
    """Cuts the stream of some files into pieces of the sizes that the master asks for."""

    def __init__(self, files: FilesToRead) -> None:
        self._blocks = pack(files["paths"], files["stamps"], files["may_lack"], files["follow"])
        self._buffer = bytearray()

    def read(self, size: int) -> tuple[bytearray, bool]:
        """Returns a piece, and whether it is the last."""
        while len(self._buffer) <= size and (block := next(self._blocks, None)):
            self._buffer += block
        piece = self._buffer[:size]
        del self._buffer[:size]
        return piece, not self._buffer


class TransferEndpoint:
    """One machine's end of all transfers. It works on a thread of its own, in the order asked.

    Each read and write is answered with one piece. On a host, `take_over` is called for a path of the work folder
    before that is written or removed, and may raise OSError; `spares` is handed to the Unpacker.
    """

    def __init__(
        self,
        loop: Loop,
        answer: Callable[[PieceDone], object],
        take_over: Callable[[str], object] = lambda _: None,
        spares: Callable[[str], bool] | None = None,
    ) -> None:
        self._loop = loop
        self._answer = answer
        self._take_over = take_over
        self._spares = spares
        self._readers: dict[int, _PieceReader] = {}
        self._writers: dict[int, Unpacker] = {}
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def ask(self, request: TransferRequest) -> None:
        self._jobs.put(partial(self._perform, request))

    def in_turn(self, job: Callable[[], object]) -> None:
        """Runs `job` on the endpoint's thread, after all that was asked so far."""
        self._jobs.put(job)

    def close(self, patience: float) -> None:
        self._jobs.put(None)
        self._thread.join(patience)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
        for number in list(self._writers):
            self._forget(number)

    def _perform(self, request: TransferRequest) -> None:
        if request["do"] == "remove":
            for path in request["paths"]:
                with suppress(OSError, RecursionError):  # what stays is removed with the work folder
                    if not request["in_store"]:
                        self._take_over(path)
                    remove(path)
        elif request["do"] == "close":
            self._forget(request["id"])
        else:
            answer: PieceDone = {"op": "piece", "id": request["id"], "data": "", "last": False, "problem": ""}
            try:
                if request["do"] == "read":
                    answer["data"], answer["last"] = self._read(request)
                else:
                    self._write(request)
            except Exception as error:  # whatever the error is, the master must not be left waiting
                answer["problem"] = self._explain(request["id"], error)
                self._forget(request["id"])
            self._loop.post(partial(self._answer, answer))

    def _read(self, request: ReadPiece) -> tuple[str, bool]:
        if request["files"]:
            self._readers[request["id"]] = _PieceReader(request["files"])
        piece, is_last = self._readers[request["id"]].read(request["size"])
        return binascii.b2a_base64(piece, newline=False).decode("ascii"), is_last

    def _write(self, request: WritePiece) -> None:
        if files := request["files"]:
            for path in () if files["in_store"] else files["paths"]:
                self._take_over(path)
            spares = None if files["in_store"] else self._spares
            self._writers[request["id"]] = Unpacker(files["paths"], str(request["id"]), files["limit"], spares)
        writer = self._writers[request["id"]]
        writer.feed(binascii.a2b_base64(request["data"]))
        if request["last"]:
            writer.finish()

    def _explain(self, number: int, error: Exception) -> str:
        if not (isinstance(error, OSError) and error.strerror):
            return str(error) or type(error).__name__
        return f"{error.filename}: {error.strerror}" if number in self._readers and error.filename else error.strerror

    def _forget(self, number: int) -> None:
        self._readers.pop(number, None)
        if number in self._writers:
            with suppress(OSError):
                self._writers.pop(number).close()
