"""The journal: tables of text, kept as one append-only file that survives being cut at any byte.

After a version line, each line is `CRC KIND KEY VALUE`, separated by tabs. A capital KIND sets the key in that table,
and a small one removes it. Setting a key in DONE also removes it from STARTED, which saves a line for every task.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable
from itertools import chain
from zlib import crc32

from pwflow.errors import PwflowError

DONE, STARTED, ALIAS, SHARED, CHECKPOINT, LOCATION, RUN, LARGE, FAILED_COPIES = KINDS = "DSALKWRFX"
VERSION = 2

_HEADER = b"pwflow journal %d\n" % VERSION
_READABLE_HEADERS = (_HEADER, b"pwflow journal 1\n")
_FEW_LINES = 1000


class Journal:
    """Until `open` is called, changes stay in memory: looking at a workflow writes nothing."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.tables: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
        self._fd: int | None = None
        self._unwritten = bytearray()
        self._lines = self._valid_size = 0
        try:
            self._load()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise PwflowError(f"cannot read this file: {error.strerror}", (path, 0)) from None

    def _load(self) -> None:
        with open(self._path, "rb", buffering=1 << 16) as file:
            header = file.readline(100)
            if header not in _READABLE_HEADERS:
                self._judge_header(header, is_all=not file.read(1 << 16).strip(b"\0"))
                return
            self._valid_size = len(header)
            while lines := file.readlines(1 << 16):
                if self._take_successes(lines):
                    continue
                for index, line in enumerate(lines):
                    if not self._take(line):
                        if not _is_torn(line, chain(lines[index + 1 :], file)):
                            raise PwflowError(_DAMAGED, (self._path, self._lines + 2))
                        return

    def _take(self, line: bytes) -> bool:
        fields = line[:-1].decode("utf-8", "surrogateescape").split("\t", 3)
        if b"%08x" % crc32(line[8:]) != line[:8] or len(fields) != 4 or fields[1].upper() not in self.tables:
            return False
        _, kind, key, value = fields
        if "\\" in key:
            key = _unescape(key)
        if kind in self.tables:
            self._set(kind, key, value)
        else:
            self.tables[kind.upper()].pop(key, None)
        self._lines += 1
        self._valid_size += len(line)
        return True

    def _take_successes(self, lines: list[bytes]) -> bool:
        """Take the lines in bulk if all are sound DONE records, as nearly all of a rewritten journal are."""
        block = b"".join(lines)
        fields = block.decode("utf-8", "surrogateescape").replace("\n", "\t").split("\t")
        keys = fields[2::4]
        if self.tables[STARTED] or fields[1::4] != [DONE] * len(lines) or "\\" in "".join(keys):
            return False
        if struct.pack(f">{len(lines)}I", *[crc32(line[8:]) for line in lines]).hex() != "".join(fields[::4]):
            return False
        self.tables[DONE].update(zip(keys, fields[3::4], strict=True))
        self._lines += len(lines)
        self._valid_size += len(block)
        return True

    def _set(self, kind: str, key: str, value: str) -> None:
        self.tables[kind][key] = value
        if kind == DONE:
            self.tables[STARTED].pop(key, None)

    def _judge_header(self, header: bytes, is_all: bool) -> None:
        if is_all and any(known.startswith(header.rstrip(b"\0")) for known in _READABLE_HEADERS):
            return  # cut short before its first record
        found = re.fullmatch(rb"pwflow journal (\d+)\n", header)
        if found:
            cause = f"it has format {int(found[1])}, and this pwflow reads format {VERSION}; use a newer pwflow"
        else:
            cause = "its first line is not that of a journal; move the file away to judge the outputs by their mtimes"
        raise PwflowError(cause, (self._path, 1))

    def open(self) -> None:
        """Start writing. The caller holds the lock."""
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        if self._valid_size and os.pread(self._fd, len(_HEADER), 0) != _HEADER:
            # Records of format 1 are valid in format 2, but an older pwflow must not read those that follow.
            os.pwrite(self._fd, _HEADER, 0)
            _sync(self._fd)
        if os.fstat(self._fd).st_size != self._valid_size:
            os.ftruncate(self._fd, self._valid_size)
        os.lseek(self._fd, self._valid_size, os.SEEK_SET)
        if not self._valid_size:
            self._unwritten += _HEADER
            _sync_folder(self._path)

    def put(self, kind: str, key: str, value: str) -> None:
        """`value` holds no newline."""
        self._set(kind, key, value)
        self._append(kind, key, value)

    def remove(self, kind: str, key: str) -> None:
        if self.tables[kind].pop(key, None) is not None:
            self._append(kind.lower(), key, "")

    def _append(self, kind: str, key: str, value: str) -> None:
        if self._fd is not None:
            self._unwritten += _line(kind, key, value)
            self._lines += 1

    def flush(self, sync: bool = False) -> None:
        """After an OSError, such as a full disk, nothing is lost: the next flush goes on from the same byte."""
        if self._fd is not None:
            while self._unwritten:
                del self._unwritten[: os.write(self._fd, self._unwritten)]
            if sync:
                _sync(self._fd)

    def abandon(self) -> None:
        """Write no more, since another master has taken over."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def close(self) -> None:
        if self._fd is None:
            return
        try:
            self.flush()
            live = sum(map(len, self.tables.values()))
            # Every later run reads the dead lines, and a run with nothing to do has time for little else.
            if self._lines - live > max(_FEW_LINES, live // 3):
                self._compact()
        finally:
            self.abandon()

    def _compact(self) -> None:
        shared = self.tables[SHARED]
        if shared:
            used = {key for value in self.tables[DONE].values() for key in re.findall(r'"#?([0-9a-f]+)"', value)}
            self.tables[SHARED] = {key: value for key, value in shared.items() if key in used}
        temporary = self._path + ".new"
        try:
            with open(temporary, "wb") as file:
                file.write(_HEADER)
                for kind, table in self.tables.items():
                    file.writelines(_line(kind, key, value) for key, value in table.items())
                file.flush()
                _sync(file.fileno())
            os.rename(temporary, self._path)
            _sync_folder(self._path)
        except OSError:  # the long journal is as good as the short one
            if os.path.exists(temporary):
                os.unlink(temporary)


_DAMAGED = (
    "this record is damaged, and the file is left as it is. Delete the line to go on; "
    "if its task's outputs may be half written, delete those too"
)
_sync = getattr(os, "fdatasync", os.fsync)


def _line(kind: str, key: str, value: str) -> bytes:
    if "\\" in key or "\t" in key or "\n" in key:
        key = key.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n")
    body = f"\t{kind}\t{key}\t{value}\n".encode("utf-8", "surrogateescape")
    return b"%08x%s" % (crc32(body), body)


def _is_torn(line: bytes, later: Iterable[bytes]) -> bool:
    """Whether a bad line is a write that was cut short: it has no end, or a power cut left zeros and no more records.

    Nothing is read after a line with no end, since a running master may be adding to it.
    """
    if not line.endswith(b"\n"):
        return True
    return b"\0" in line and not any(b"%08x" % crc32(rest[8:]) == rest[:8] for rest in later)


def _unescape(key: str) -> str:
    return re.sub(r"\\(.)", lambda found: {"t": "\t", "n": "\n"}.get(found[1], found[1]), key)


def _sync_folder(path: str) -> None:
    fd = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError:
        pass  # some network file systems cannot
    finally:
        os.close(fd)
