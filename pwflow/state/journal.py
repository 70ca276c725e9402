"""The journal: tables of text, kept as one append-only file that survives being cut or damaged at any byte.

After a version line, each line is `CRC KIND KEY VALUE`, separated by tabs. A capital KIND sets the key in that table,
and a small one removes it. Setting a key in DONE also removes it from STARTED, which saves a line for every task.
CRC is the CRC-32 of the rest of the line with its newline, in 8 hex digits. In a key, a tab, newline and backslash are
escaped as in Python. A task's key is its first output, or `make:TARGET` on a cluster.

    Kind  Key               Value
    S     a task            an unfinished attempt: `records.Unfinished`
    D     a task            its last success: two digests, then `records.Success`
    A     another output    its task
    L     a digest          what records share: chunks of input lists and lists of those, Python actions, undeclared
                            inputs or provenance
    K     a task            a digest of its checkpoint's origin, then `ours` or `found`
    W     a file            the hosts that store it, if not just its writer
    R     a run             if it may have left processes: {heartbeat, machine}, with `silent_since` once found dead,
                            and digests of `command` and `variables` if detached
    F     a large file      evidence for finding an edit that keeps its size
    H     a file            SIZE MTIME CTIME DIGEST, for the result cache
    G     a task's log      `new`, or SIZE MTIME of the file that was set aside for it
    X     a task            a digest of each output's last `._fail_` copy
    P     a file            SIZE MTIME FOLDER'S-INODE, if tasks have left it in a folder that they were given
    P     `visit DIGEST/`   while attempts may write in such a folder: since when, and the files that it had
    P     `output DIGEST/`  nothing; the folder had no source when tasks began to write in it
    Y     `synced`          all D records above have their outputs on disk, but for the tasks listed
    Y     `damaged`         when damage was last found, in ns
"""

from __future__ import annotations

import json
import os
import re
import struct
import time
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import BinaryIO
from zlib import crc32

from pwflow.errors import PwflowError
from pwflow.model.paths import large_table
from pwflow.remote.files.aside import copy_access, free_name, share
from pwflow.remote.wire.protocol import to_json

KINDS = "DSALKWRFXYHGP"
DONE, STARTED, ALIAS, SHARED, CHECKPOINT, LOCATION, RUN, LARGE, FAILED_COPIES, MARKS, DIGESTS, LOGS, PLACES = [*KINDS]
VERSION = 2

Tables = dict[str, dict[str, str]]

_HEADER = b"pwflow journal %d\n" % VERSION
_HEADER_1 = b"pwflow journal 1\n"
_FEW_LINES = 1000
_FEW_SHARED = 50  # a search for each of these is quicker than finding all references
_MOST_APPENDED = 16 << 20
_SYNCED, _DAMAGED = "synced", "damaged"
_after_crc = itemgetter(slice(8, None))


class Journal:
    """The tables and their file. Until `open` is called, changes stay in memory, so a preview writes nothing."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.tables: Tables = {kind: large_table() if kind == DONE else {} for kind in KINDS}
        self.unsynced: list[str] = []
        """The keys in DONE whose outputs are not known to be on disk: those set since `mark_synced`, or named there."""
        self.is_damaged = False
        self.damaged_copy: str | None = None  # the path under which `open` has kept the damaged file
        self.backup: JournalBackup | None = None  # the backup is given each byte that is written here
        self._fd: int | None = None
        self._unwritten = bytearray()
        self._lines = self._valid_size = 0
        self._is_format_1 = self._is_paused = False
        try:
            self._load()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise PwflowError(f"cannot read this file: {error.strerror}", (path, 0)) from None

    def _load(self) -> None:
        with open(self.path, "rb", buffering=1 << 16) as file:
            header = file.readline(100)
            if header not in (_HEADER, _HEADER_1):
                is_start = any(known.startswith(header.rstrip(b"\0")) for known in (_HEADER, _HEADER_1))
                if is_start and not any(line.strip(b"\0") for line in file):
                    return  # cut short before its first record
                self._refuse_newer(header)
                self.is_damaged = True
                file.seek(0)
            self._valid_size = len(header)
            self._take_all(file)
            if header == _HEADER_1:
                self._is_format_1 = True
                self.unsynced = []
            if self.is_damaged:
                self.tables[MARKS][_DAMAGED] = str(max(os.fstat(file.fileno()).st_mtime_ns, time.time_ns()))

    def _take_all(self, file: BinaryIO) -> None:
        """Load every sound line. A last line with no end is no damage, nor are a power cut's zeros after the last."""
        zeros_at = None
        while lines := file.readlines(1 << 16):
            if not self._take_successes(lines):
                for line in lines:
                    if line.endswith(b"\n") and not self._take(line) and zeros_at is None:
                        if b"\0" in line:
                            zeros_at = self._valid_size
                        else:
                            self.is_damaged = True
            if not lines[-1].endswith(b"\n"):
                break  # a running master may be adding to that line
        self.is_damaged |= zeros_at is not None and zeros_at < self._valid_size

    def _take(self, line: bytes) -> bool:
        """Apply one line to the tables. Returns False if it is damaged."""
        fields = line[:-1].decode("utf-8", "surrogateescape").split("\t", 3)
        if b"%08x" % crc32(line[8:]) != line[:8] or len(fields) != 4 or fields[1].upper() not in self.tables:
            return False
        _, kind, key, value = fields
        if "\\" in key:
            key = _unescape(key)
        if kind in self.tables:
            self.put(kind, key, value)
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
        if struct.pack(f">{len(lines)}I", *map(crc32, map(_after_crc, lines))).hex() != "".join(fields[::4]):
            return False
        self.tables[DONE].update(zip(keys, fields[3::4], strict=True))
        self.unsynced += keys
        self._lines += len(lines)
        self._valid_size += len(block)
        return True

    def _refuse_newer(self, header: bytes) -> None:
        found = re.fullmatch(rb"pwflow journal (\d+)\n", header)
        if found and int(found[1]) > VERSION:
            cause = f"it has format {int(found[1])}, and this pwflow reads format {VERSION}; use a newer pwflow"
            raise PwflowError(cause, (self.path, 1))

    @property
    def is_empty(self) -> bool:
        """Whether it says no more than a missing journal would."""
        return all(table.keys() <= ({_SYNCED} if kind == MARKS else set()) for kind, table in self.tables.items())

    def may_have_lost(self, path: str) -> bool:
        """Whether a file with no record is old enough to have had one in a part of the journal that was damaged."""
        if _DAMAGED not in self.tables[MARKS] or not os.path.lexists(path):
            return False
        status = os.lstat(path)
        return min(status.st_mtime_ns, status.st_ctime_ns) <= int(self.tables[MARKS][_DAMAGED])

    def open(self) -> None:
        """Start writing. The caller holds the lock."""
        if self.is_damaged:
            self._replace_damaged()
        is_new = not (self._valid_size or os.path.exists(self.path))
        self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        if is_new:
            share(self.path)
        if self._is_format_1:
            # Records of format 1 are valid in format 2, but an older pwflow must not read those that follow.
            os.write(self._fd, _HEADER)
            _sync(self._fd)
            self.mark_synced(but=[])
        if os.fstat(self._fd).st_size != self._valid_size:
            os.ftruncate(self._fd, self._valid_size)
        os.lseek(self._fd, self._valid_size, os.SEEK_SET)
        if not self._valid_size:
            self._unwritten += _HEADER
            _sync_folder(self.path)

    def pause(self) -> bool:
        """Let another run write. Until `catch_up`, changes wait in memory. Returns False if some are waiting now."""
        if self._fd is None or self._unwritten:
            return False
        self._valid_size, self._is_paused = os.lseek(self._fd, 0, os.SEEK_CUR), True
        os.close(os.dup(self._fd))  # a network file system sends what was written when a file is closed
        return True

    def catch_up(self) -> set[str]:
        """Take in what other runs have written since `pause`, and go on writing. Returns the keys of their lines."""
        self.abandon()
        with open(self.path, "rb") as file:
            file.seek(self._valid_size - 1)
            before, *lines = file.readlines() or [b""]
        lines = [line for line in lines if line.endswith(b"\n")]  # a run may have been killed within its last
        if before != b"\n" or not all(map(self._take, lines)):
            raise PwflowError("this file was damaged or replaced during the run; repeat the command", (self.path, 0))
        self.is_damaged = self._is_format_1 = self._is_paused = False
        self.open()
        return {_unescape(line.split(b"\t", 3)[2].decode("utf-8", "surrogateescape")) for line in lines}

    def _replace_damaged(self) -> None:
        self.damaged_copy = free_name(self.path + ".damaged")
        with open(self.path, "rb") as damaged, open(self.damaged_copy, "xb") as copy:
            copy_access(os.fstat(damaged.fileno()), copy.fileno())
            copy.writelines(damaged)
        self._rewrite()
        self._lines, self._valid_size = sum(map(len, self.tables.values())), os.path.getsize(self.path)

    def mark_synced(self, but: list[str]) -> None:
        """Record that the outputs of all successes so far are on disk, except those of these tasks."""
        self.put(MARKS, _SYNCED, to_json(but))

    def put(self, kind: str, key: str, value: str) -> None:
        """Set a key. `value` must hold no newline."""
        self.tables[kind][key] = value
        if kind == DONE:
            self.tables[STARTED].pop(key, None)
            self.unsynced.append(key)
        elif kind == MARKS and key == _SYNCED:
            self.unsynced = json.loads(value)
        if self._fd is not None:
            self._unwritten += _line(kind, key, value)
            self._lines += 1

    def remove(self, kind: str, key: str) -> None:
        if self.tables[kind].pop(key, None) is not None and self._fd is not None:
            self._unwritten += _line(kind.lower(), key, "")
            self._lines += 1

    def flush(self, sync: bool = False) -> None:
        """After an OSError, such as a full disk, nothing is lost: the next flush goes on from the same byte."""
        if self._fd is not None and not self._is_paused:
            while self._unwritten:
                size = os.write(self._fd, self._unwritten)
                if self.backup:
                    self.backup.append(self._unwritten[:size])
                del self._unwritten[:size]
            if sync:
                _sync(self._fd)

    def abandon(self) -> None:
        """Write no more, since another master has taken over."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def close(self, may_rewrite: bool = True) -> None:
        if self._fd is None:
            return
        try:
            self.flush()
            live = sum(map(len, self.tables.values()))
            # Every later run reads the dead lines, and a run with nothing to do has time for little else.
            if may_rewrite and self._lines - live > max(_FEW_LINES, live // 3):
                self._compact()
        finally:
            self.abandon()

    def _compact(self) -> None:
        shared = self.tables[SHARED]
        if shared:
            # A list of references keeps its chunks. If it goes itself, they go at the next rewrite.
            lists = [value for value in shared.values() if value.startswith('["#') or '"lists":["#' in value[:30]]
            unused, records = set(shared), chain(lists, self.tables[DONE].values())
            while unused and (text := "".join(islice(records, _FEW_LINES))):
                is_few = len(unused) <= _FEW_SHARED
                unused -= set(filter(text.__contains__, unused) if is_few else re.findall(r'"#?([0-9a-f]+)"', text))
            self.tables[SHARED] = {key: value for key, value in shared.items() if key not in unused}
        with suppress(OSError):  # the long journal is as good as the short one
            self._rewrite()

    def _rewrite(self) -> None:
        if self.tables[DONE]:  # MARKS is written last, so this speaks of all successes
            self.tables[MARKS][_SYNCED] = to_json(self.unsynced)
        _write_whole(self.path, self.tables, os.stat(self.path), sync=True)


class JournalBackup:
    """A second file with the unfinished attempts, in the journal's format, for when the journal is deleted.

    No method raises OSError: a folder in which the backup cannot be written is no reason to stop a run.
    """

    def __init__(self, journal: Journal, path: str) -> None:
        self._journal = journal
        self._path = path
        self._fd: int | None = None
        self._appended = 0

    def start(self) -> None:
        """Write the unfinished attempts, and from now on all that the journal writes."""
        self._write(self._journal.tables[STARTED])
        self._journal.backup = self
        with suppress(OSError):
            self._fd = os.open(self._path, os.O_WRONLY)
            os.lseek(self._fd, 0, os.SEEK_END)

    def append(self, data: bytearray) -> None:
        self._appended += len(data)
        if self._appended > _MOST_APPENDED:
            self.start()
        elif self._fd is not None:
            try:
                os.write(self._fd, data)
            except OSError:  # `suppress` would cost each flush three calls
                pass

    def stop(self) -> None:
        self._journal.backup = None
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with suppress(OSError):
                os.close(fd)

    def finish(self, started: dict[str, str]) -> None:
        """Keep just these records, or remove the file if there are none."""
        if started:
            self._write(started)
        else:
            self.stop()
            with suppress(OSError):
                os.unlink(self._path)

    def _write(self, started: dict[str, str]) -> None:
        self.stop()
        self._appended = 0
        with suppress(OSError):
            # Those who may not enter the journal's folder may not read this file either.
            status, folder = os.stat(self._journal.path), os.stat(os.path.dirname(self._journal.path))
            kept_out = (0 if folder.st_mode & 0o010 else 0o070) | (0 if folder.st_mode & 0o001 else 0o007)
            access = os.stat_result((status.st_mode & ~kept_out, *status[1:]))
            _write_whole(self._path, {RUN: self._journal.tables[RUN], STARTED: started}, access, sync=False)


def _write_whole(path: str, tables: Tables, access: os.stat_result, sync: bool) -> None:
    """Put a whole journal in place, with the mode and owners of `access`."""
    temporary = path + ".new"
    with suppress(FileNotFoundError):
        os.unlink(temporary)
    try:
        with open(temporary, "xb") as file:
            copy_access(access, file.fileno())
            file.write(_HEADER)
            for kind, table in tables.items():
                file.writelines(_line(kind, key, value) for key, value in table.items())
            file.flush()
            if sync:
                _sync(file.fileno())
        os.rename(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        _sync_folder(path)


_sync = getattr(os, "fdatasync", os.fsync)


def _line(kind: str, key: str, value: str) -> bytes:
    if "\\" in key or "\t" in key or "\n" in key:
        key = key.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n")
    body = f"\t{kind}\t{key}\t{value}\n".encode("utf-8", "surrogateescape")
    return b"%08x%s" % (crc32(body), body)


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
