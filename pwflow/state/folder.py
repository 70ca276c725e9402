"""`.pwflow/` as a whole, for one master: its lock, its journal, and what dead masters may have left running."""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress

from pwflow.errors import PwflowError
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire.protocol import LOST_BEATS, to_json
from pwflow.state.journal import RUN, STARTED, Journal, write_journal
from pwflow.state.lock import Lock, machine_id
from pwflow.state.records import Records, Unfinished
from pwflow.state.runlog import RunLog

# A second record of the unfinished attempts, outside `.pwflow/`, since people delete that folder after a crash.
#
# It has the journal's format. It exists only while tasks run, or while an output may be half written.


BACKUP = ".pwflow-unfinished"
_MOST_ADDED = 16 << 20


class Backup:
    """It raises no OSError: a folder in which it cannot be written is no reason to stop a run."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._fd: int | None = None
        self._added = 0

    def start(self) -> None:
        """From now on, what is written to the journal is written here too."""
        self._journal.on_write = self._append
        self._write(self._journal.tables[STARTED])
        with suppress(OSError):
            self._fd = os.open(BACKUP, os.O_WRONLY)
            os.lseek(self._fd, 0, os.SEEK_END)

    def _append(self, data: bytes | bytearray) -> None:
        self._added += len(data)
        if self._added > _MOST_ADDED:
            self.start()
        elif self._fd is not None:
            with suppress(OSError):
                os.write(self._fd, data)

    def _write(self, started: dict[str, str]) -> None:
        self.stop()
        self._added = 0
        with suppress(OSError):
            write_journal(BACKUP, {RUN: self._journal.tables[RUN], STARTED: started}, self._access(), sync=False)

    def _access(self) -> os.stat_result:
        """Those who may not enter the journal's folder may not read this file either."""
        status, folder = os.stat(self._journal.path), os.stat(os.path.dirname(self._journal.path))
        kept_out = (0 if folder.st_mode & 0o010 else 0o070) | (0 if folder.st_mode & 0o001 else 0o007)
        return os.stat_result((status.st_mode & ~kept_out, *status[1:]))

    def stop(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with suppress(OSError):
                os.close(fd)

    def finish(self, started: dict[str, str]) -> None:
        """Keep just these records, or remove the file if there are none."""
        self._journal.on_write = None
        self.stop()
        if started:
            self._write(started)
        else:
            with suppress(OSError):
                os.unlink(BACKUP)


FOLDER = ".pwflow"
LISTS = os.path.join(FOLDER, "lists")
INCOMING = os.path.join(FOLDER, "incoming")
_JOURNAL = os.path.join(FOLDER, "journal")


def read_records() -> Records:
    """For looking: it takes no lock, and writes nothing."""
    records = Records(Journal(_JOURNAL))
    _recover(records)
    return records


def _recover(records: Records) -> list[str]:
    """Turns what is in doubt into unfinished attempts. Returns the outputs that are sound, but perhaps not on disk."""
    has_backup = os.path.exists(BACKUP)
    if not (has_backup or records.journal.unsynced):
        return []
    from pwflow.state import recovery

    if has_backup:
        recovery.restore_unfinished(records)
    return recovery.check_unsynced(records)


def hide_from_git() -> None:
    """A project with a Makefile does not expect this folder, and its recipes may ask git whether the tree is clean."""
    with suppress(OSError), open(os.path.join(FOLDER, ".gitignore"), "x") as file:
        file.write("*\n")


def new_run_id() -> str:
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1e3):03}{os.urandom(3).hex()}"


class StateFolder:
    """A context manager that holds the lock."""

    def __init__(self, heartbeat: float, say: Callable[[str], object]) -> None:
        self.run = new_run_id()
        self._heartbeat = heartbeat
        self._say = say
        self._unsynced: list[str] = []
        self.lock = Lock(FOLDER, self.run, heartbeat, say)
        self._safe_at: dict[str, float] = {}
        self._ran_here: set[str] = set()

    def __enter__(self) -> StateFolder:
        try:
            make_folders(FOLDER)
            self.lock.acquire()
        except OSError as error:
            raise cannot_write(error) from None
        try:
            self._open_records()
        except BaseException as error:
            self.lock.release()
            if isinstance(error, OSError):
                raise cannot_write(error) from None
            raise
        return self

    def _open_records(self) -> None:
        self.journal = Journal(_JOURNAL)
        self.records = Records(self.journal)
        self._backup = Backup(self.journal)
        self.journal.open()
        if kept := self.journal.damaged_copy:
            self._say(f"{_JOURNAL} was damaged, and is kept as {kept}; tasks whose records are in doubt run again")
        if sound := _recover(self.records):
            from pwflow.remote.files.aside import fewest_paths, sync_paths

            sync_paths(fewest_paths(sound))
        self._take_over()
        if self.records.started:
            from pwflow.state.recovery import keep_moved_sources

            keep_moved_sources(self.records, self._say)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self.lock.is_held:
                _remove_leftovers()
                self.mark_synced(but=self._unsynced)
                if os.path.exists(BACKUP):
                    self._backup.finish(self._half_written())
            else:
                self._backup.stop()
                self.journal.abandon()
            self.journal.close()
        except OSError as error:
            if kind is None:
                raise cannot_write(error) from None
        finally:
            self.lock.release()

    def back_up_starts(self) -> None:
        """Call before the start of an attempt that has outputs is flushed."""
        if not self.journal.on_write:
            self._backup.start()

    def _half_written(self) -> dict[str, str]:
        """The records of the attempts that have left a file at an output, or may be about to."""
        open_runs = self.journal.tables[RUN]
        return {
            attempt.outputs[0]: self.records.started[attempt.outputs[0]]
            for attempt in self.records.all_unfinished()
            if (attempt.state == "started" and attempt.run in open_runs)
            or (attempt.has_partial_outputs and any(map(os.path.lexists, attempt.outputs)))
        }

    def mark_synced(self, but: list[str]) -> None:
        """The outputs of all recorded successes are on disk, but for those of these tasks."""
        self._unsynced = but
        if self.journal.unsynced != but:
            self.journal.mark_synced(but)

    def _take_over(self) -> None:
        """Runs that never closed may have left processes. End those on this machine; the rest have a lease."""
        open_runs = self.journal.tables[RUN]
        if not open_runs:
            return
        from pwflow.remote.processes import sweep

        swept = sweep([run + "." for run in open_runs])
        unfinished = {attempt.run for attempt in self.records.all_unfinished() if attempt.state == "started"}
        now = os.stat(self.lock.path).st_mtime  # by the file server's clock, which the next master shares
        for run, text in list(open_runs.items()):
            if run not in unfinished:
                self.journal.remove(RUN, run)
                continue
            about = json.loads(text)
            if "silent_since" not in about:
                about["silent_since"] = now - self.lock.dead_for.get(run, 0.0)
                self.journal.put(RUN, run, to_json(about))
            lease = LOST_BEATS * about["heartbeat"]
            self._safe_at[run] = time.monotonic() + min(lease, about["silent_since"] + lease - now)
            if swept and about["machine"] == machine_id():
                self._ran_here.add(run)

    @property
    def dead_runs(self) -> list[str]:
        return list(self._safe_at)

    def orphan_of(self, attempt: Unfinished) -> tuple[str, float] | None:
        """The hosts where a dead master's attempt may still be writing, and for how many more seconds."""
        left = self._safe_at.get(attempt.run, 0.0) - time.monotonic()
        hosts = [host for host in attempt.host.split(",") if host or attempt.run not in self._ran_here]
        return (",".join(hosts), left) if attempt.state == "started" and left > 0 and hosts else None

    def open_log(self, keep: int) -> RunLog:
        try:
            return RunLog(FOLDER, self.run, keep)
        except OSError as error:
            raise cannot_write(error) from None

    def open_run(self) -> None:
        self.journal.put(RUN, self.run, to_json({"heartbeat": self._heartbeat, "machine": machine_id()}))

    def close_run(self) -> None:
        """Every process of this run is known to be gone."""
        self.journal.remove(RUN, self.run)


def _remove_leftovers() -> None:
    """The files behind `{input_list}`, and outputs that were on their way here. Only a kill leaves any."""
    for folder in filter(os.path.isdir, (LISTS, INCOMING)):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


def cannot_write(error: OSError) -> PwflowError:
    is_anothers = error.errno == errno.EACCES and os.path.isdir(FOLDER) and os.stat(FOLDER).st_uid != os.getuid()
    hint = f"; its owner can share it with `chmod -R g+rwX {FOLDER}`" if is_anothers else ""
    return PwflowError(f"cannot keep records in {FOLDER}/: {error.strerror or error}{hint}")
