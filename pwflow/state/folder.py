"""Opens `.pwflow/` for one master: takes the lock, loads the journal, and deals with what dead masters have left.

After a crash, a power cut or the loss of that folder, a task whose outputs are in doubt gets the record of an
unfinished attempt, so that it runs again.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pwflow.errors import PwflowError
from pwflow.remote.files.aside import fewest_paths, keep_private_folder, make_folders, sync_paths
from pwflow.remote.files.stamps import is_as_made, is_visible, stamp
from pwflow.remote.wire.protocol import LOST_BEATS, to_json
from pwflow.state.journal import RUN, Journal, JournalBackup
from pwflow.state.lock import Lock, machine_id
from pwflow.state.records import Records, Unfinished
from pwflow.state.runlog import RunLog

FOLDER = ".pwflow"
LISTS = os.path.join(FOLDER, "lists")
INCOMING = os.path.join(FOLDER, "incoming")
_JOURNAL = os.path.join(FOLDER, "journal")
_BACKUP = ".pwflow-unfinished"
"""The backup lies outside FOLDER, which people delete after a crash. It exists while an output may be half written."""


def read_records() -> Records:
    """The records, for a preview. This takes no lock and writes nothing."""
    records = Records(Journal(_JOURNAL))
    _recover(records)
    return records


def _recover(records: Records) -> list[str]:
    """Turns what is in doubt into unfinished attempts. Returns the outputs that are sound, but perhaps not on disk."""
    if os.path.exists(_BACKUP):
        _restore_unfinished(records, Journal(_BACKUP))
    return _check_unsynced(records)


def hide_from_git() -> None:
    """A project with a Makefile does not expect this folder, and its recipes may ask git whether the tree is clean."""
    with suppress(OSError), open(os.path.join(FOLDER, ".gitignore"), "x") as file:
        file.write("*\n")


def new_run_id() -> str:
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1e3):03}{os.urandom(3).hex()}"


class StateFolder:
    """The state of one run. As a context manager it holds the lock, and keeps `journal` and `records` open."""

    def __init__(self, heartbeat: float, say: Callable[[str], object]) -> None:
        self.run = new_run_id()
        self._heartbeat = heartbeat
        self._say = say
        self._unsynced: list[str] = []
        self.lock = Lock(FOLDER, self.run, heartbeat, say)
        self.dead_runs: list[str] = []  # the runs that died with attempts under way
        self._lease_ends: dict[str, float] = {}
        self._swept: set[str] = set()  # the dead runs whose processes on this machine are known to be gone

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
        self._backup = JournalBackup(self.journal, _BACKUP)
        self.journal.open()
        if kept := self.journal.damaged_copy:
            self._say(f"{_JOURNAL} was damaged, and is kept as {kept}; tasks whose records are in doubt run again")
        if sound := _recover(self.records):
            sync_paths(fewest_paths(sound))
        self._take_over()
        if self.records.started:
            _keep_moved_sources(self.records, self._say)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self.lock.is_held:
                _remove_leftovers()
                self.mark_synced(but=self._unsynced)
                if os.path.exists(_BACKUP):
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
        if not self.journal.backup:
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
        """Record that the outputs of all successes are on disk, except those of these tasks."""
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
            self.dead_runs.append(run)
            self._lease_ends[run] = time.monotonic() + min(lease, about["silent_since"] + lease - now)
            if swept and about["machine"] == machine_id():
                self._swept.add(run)

    def orphan_of(self, attempt: Unfinished) -> tuple[str, float] | None:
        """The hosts where a dead master's attempt may still be writing, and for how many more seconds."""
        left = self._lease_ends.get(attempt.run, 0.0) - time.monotonic()
        hosts = [host for host in attempt.host.split(",") if host or attempt.run not in self._swept]
        return (",".join(hosts), left) if attempt.state == "started" and left > 0 and hosts else None

    def open_log(self, keep: int) -> RunLog:
        try:
            return RunLog(FOLDER, self.run, keep)
        except OSError as error:
            raise cannot_write(error) from None

    def open_run(self) -> None:
        self.journal.put(RUN, self.run, to_json({"heartbeat": self._heartbeat, "machine": machine_id()}))

    def close_run(self) -> None:
        """Call when every process of this run is known to be gone."""
        self.journal.remove(RUN, self.run)


def _remove_leftovers() -> None:
    """Remove the files behind `{input_list}`, and half-fetched outputs. Only a kill leaves any."""
    for folder in filter(os.path.isdir, (LISTS, INCOMING)):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


def cannot_write(error: OSError) -> PwflowError:
    is_anothers = error.errno == errno.EACCES and os.path.isdir(FOLDER) and os.stat(FOLDER).st_uid != os.getuid()
    hint = f"; its owner can share it with `chmod -R g+rwX {FOLDER}`" if is_anothers else ""
    return PwflowError(f"cannot keep records in {FOLDER}/: {error.strerror or error}{hint}")


def _restore_unfinished(records: Records, backup: Journal) -> None:
    """Take from the backup the unfinished attempts that the journal has lost."""
    runs, backed_up_runs = records.journal.tables[RUN], backup.tables[RUN]
    for attempt in Records(backup).all_unfinished():
        if records.unfinished(attempt.outputs):
            continue
        if records.journal.is_damaged or not records.success(attempt.outputs):
            records.put_unfinished(attempt)
            if attempt.run in backed_up_runs and attempt.run not in runs:
                records.journal.put(RUN, attempt.run, backed_up_runs[attempt.run])


def _check_unsynced(records: Records) -> list[str]:
    """Distrust the outputs that were not known to be on disk and have lost their content. Returns the others.

    Such a file may still have its size and mtime, so only its digest tells. One with no digest was synced by its task.
    """
    sound: list[str] = []
    for name in dict.fromkeys(records.journal.unsynced):
        record = records.success([name]) if name in records.done and name not in records.started else None
        if record:
            files = {path: made for path, made in record.made_files.items() if is_visible(path, *made[:2])}
            try:
                is_whole = all(is_as_made(path, made) for path, made in files.items() if os.access(path, os.R_OK))
            except OSError:
                is_whole = False
            if is_whole:
                sound += files
            else:
                distrust(records, [output.path for output in record.outputs])
    return sound


def distrust(records: Records, outputs: Sequence[str]) -> None:
    """Have a task that succeeded run again. What lies at its outputs will be set aside as an old copy."""
    before = {}
    for path in outputs:
        with suppress(OSError):
            if seen := stamp(path, -1):
                before[path] = list(seen[:2])
    records.put_unfinished(Unfinished("", "", outputs, before, [], "ended"))


def _keep_moved_sources(records: Records, say: Callable[[str], object]) -> None:
    """A killed atomic attempt may have moved a source into its private folder, which the next attempt would remove."""
    from pwflow.model.paths import show_name
    from pwflow.remote.files.outputs import has_lost_source

    for attempt in records.all_unfinished():
        if attempt.private and has_lost_source(attempt.sources):
            for folder in filter(os.path.isdir, attempt.private):
                kept = keep_private_folder(folder, attempt.outputs[0])
                say(f"a source of {show_name(attempt.outputs[0])} is gone; what its task left is kept as {kept}")
