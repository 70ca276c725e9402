"""Opens `.pwflow/` for one master: takes turns with others, loads the journal, and deals with what dead ones have left.

After a crash, a power cut or the loss of that folder, a task whose outputs are in doubt gets the record of an
unfinished attempt, so that it runs again.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.remote.files.aside import fewest_paths, keep_private_folder, make_folders, sync_paths
from pwflow.remote.files.stamps import digest, is_as_made, is_visible, stamp
from pwflow.remote.wire.protocol import LOST_BEATS, to_json
from pwflow.state import FOLDER, LINGER, RECEIPT
from pwflow.state.journal import RUN, Journal, JournalBackup
from pwflow.state.lock import Lock, lock_is_gone, machine_id, pause_after
from pwflow.state.records import Records, Unfinished
from pwflow.state.runlog import RunLog, new_run_id
from pwflow.state.user_folder import make_cluster_logs

if TYPE_CHECKING:
    from pwflow.model.frontend import Need
    from pwflow.state.needs import Needs

LISTS = os.path.join(FOLDER, "lists")
INCOMING = os.path.join(FOLDER, "incoming")
_JOURNAL = os.path.join(FOLDER, "journal")
_BACKUP = ".pwflow-unfinished"
"""The backup lies outside FOLDER, which people delete after a crash. It exists while an output may be half written."""
_NEEDS = os.path.join(FOLDER, "needs")
_MOST_TRIES = 10
_LAST_TURN_PATIENCE = 5.0  # for a run that is being stopped; what it cannot record is done again


def read_records() -> Records:
    """The records, for a preview. This takes no lock and writes nothing."""
    records = Records(Journal(_JOURNAL))
    _recover(records)
    return records


def _recover(records: Records, alive: Container[str] = ()) -> list[str]:
    """Turns what is in doubt into unfinished attempts. Returns the outputs that are sound, but perhaps not on disk."""
    if os.path.exists(_BACKUP):
        _restore_unfinished(records, Journal(_BACKUP), alive)
    return _check_unsynced(records)


class StateFolder:
    """The state of one run. As a context manager it holds a lock, and keeps `journal` and `records` open.

    It has the turn until `give_turn`. Unless it `may_share` the folder, it is refused while another run is going.
    """

    _needs: Needs | None = None
    _is_mark_due = False
    keeps_lock = False  # True if the run still counts as going after the exit, until the caller releases the lock
    is_for_make = False  # True if the log is to lie outside the project, and all that is empty to go at the exit
    is_detached = False  # True once the run has no terminal

    def __init__(
        self, heartbeat: float, say: Callable[[str], object], may_share: bool = False, run: str | None = None
    ) -> None:
        self.run = run or new_run_id()
        self._may_share = may_share
        self._heartbeat = heartbeat
        self._say = say
        self._unsynced: list[str] = []
        self.lock = Lock(FOLDER, self.run, heartbeat)
        self.dead_runs: list[str] = []  # the runs that died with attempts under way
        self.runs_to_sweep: list[str] = []  # those of them whose processes each new worker ends on its host
        self.lingering_runs: set[str] = set()  # those of them whose workers may have outlived them
        self._news: set[str] = set()
        self._of_others: set[str] = set()  # the tasks whose outputs this run's syncs may not cover
        self._lease_ends: dict[str, float] = {}
        self._about: dict[str, dict[str, Any]] = {}
        self._swept: set[str] = set()  # the dead runs whose processes on this machine are known to be gone

    def announce(self) -> None:
        """Show that the run is going, ahead of entering."""
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                make_folders(FOLDER)
                return self.lock.announce()
            except OSError as error:
                # A make that is ending removes the folder while that is empty.
                if not (tries_left and error.errno in (errno.ENOENT, errno.EEXIST, errno.ESTALE)):
                    raise cannot_write(error) from None

    def __enter__(self) -> StateFolder:
        self.announce()
        try:
            self.lock.acquire(self._say, self._may_share)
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
        if self.journal.is_damaged and self.lock.rivals and os.path.exists(_NEEDS):
            raise PwflowError(f"{_JOURNAL} is damaged, and cannot be mended while another pwflow is using it")
        self.journal.open()
        if kept := self.journal.damaged_copy:
            self._say(f"{_JOURNAL} was damaged, and is kept as {kept}; tasks whose records are in doubt run again")
        if sound := _recover(self.records, self.lock.rivals):
            sync_paths(fewest_paths(sound))
        if self.lock.rivals:
            self._of_others.update(self.journal.unsynced)
        self._take_over()
        self.runs_to_sweep = [run for run in self.dead_runs if run not in self.lingering_runs]
        if self.lingering_runs and not self._may_share:
            self._refuse_beside_orphans()
        if self.records.started:
            going = {*self.lock.rivals, *self.lingering_runs}
            _keep_moved_sources([each for each in self.records.all_unfinished() if each.run not in going], self._say)

    def _refuse_beside_orphans(self) -> None:
        from pwflow.state.lingering import LingeringWorker, granted

        for run in self.lingering_runs:
            if any(LingeringWorker(name).looks_alive for name in granted(run)):
                raise PwflowError(f"tasks of run {run} have outlived their master; `pwflow --cancel` ends them")

    def note_ended(self, attempt: Unfinished) -> None:
        """An attempt that had outlived its master is over, and has not been accepted."""
        self.records.put_unfinished(attempt._replace(state="ended", handover=None))
        _keep_moved_sources([attempt], self._say)

    def doubt_sync_of(self, name: str) -> None:
        self._of_others.add(name)

    def open_needs(self) -> Needs:
        from pwflow.state.needs import Needs

        try:
            self._needs = self._needs or Needs(_NEEDS, self.run, self.lock.rivals)
        except OSError as error:
            raise cannot_write(error) from None
        return self._needs

    def try_to_declare(self, outputs: Iterable[tuple[str, str, Need]]) -> bool:
        """False while they clash with the needs of a run that has yet to show that it is alive. Then it raises."""
        try:
            self.open_needs().declare(outputs)
        except PwflowError:
            if all(rival.has_shown_life for rival in self.lock.rivals.values()):
                raise
            return False
        return True

    def declare_needs(self, outputs: list[tuple[str, str, Need]]) -> None:
        """For a run whose master has not begun, and which can therefore block."""
        while not self.try_to_declare(outputs):
            time.sleep(pause_after(inf))
            self.lock.look()
            self._take_over()

    def give_turn(self) -> None:
        """Call after `open_needs`. The turn is kept if there is nobody to take it, or the journal is not written."""
        assert self._needs
        if self.lock.has_turn and (self.lock.has_company or self.lock.rivals):
            try:
                self._needs.file.flush()
            except OSError as error:
                raise cannot_write(error) from None
            if self.journal.pause() and self._needs.file.pause():
                self._backup.stop()
                self.lock.give_turn()

    def try_turn(self) -> bool:
        """With the turn come the records that other runs have written since the last."""
        if self.lock.has_turn:
            return True
        assert self._needs
        try:
            if not self.lock.try_turn():
                return False
            news = self.journal.catch_up()
            self._needs.file.catch_up()
            self._take_over()
        except FileNotFoundError:
            raise lock_is_gone() from None
        except OSError as error:
            raise cannot_write(error) from None
        self._news |= news
        self._of_others |= news
        if self._is_mark_due:
            self.mark_synced(self._unsynced)
        return True

    def await_turn(self, patience: float = inf) -> bool:
        began = time.monotonic()
        while not self.try_turn() and time.monotonic() - began < patience:
            time.sleep(pause_after(time.monotonic() - began))
        return self.lock.has_turn

    def rival_for(self, outputs: Sequence[str]) -> tuple[str, bool] | None:
        """The living run that keeps this one from writing these outputs, and whether it does so until its end."""
        attempt = self.records.unfinished(outputs) if self.lock.rivals else None
        is_lost = attempt and self._needs and not self._needs.lost.keys().isdisjoint(attempt.attempts)
        if attempt and attempt.state == "started" and attempt.run in self.lock.rivals and not is_lost:
            return attempt.run, False
        run = self._needs and self._needs.user_of(outputs)
        return (run, True) if run else None

    def may_linger(self, outputs: Sequence[str]) -> bool:
        """Whether an attempt at these outputs may have outlived its master."""
        attempt = self.records.unfinished(outputs) if self.lingering_runs else None
        return bool(attempt and attempt.state == "started" and attempt.run in self.lingering_runs)

    def take_news(self) -> set[str]:
        """The keys that other runs have written since the last call."""
        news, self._news = self._news, set()
        return news

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self.lock.is_held and self.await_turn(_LAST_TURN_PATIENCE if kind else inf):
                if not (self.lock.rivals or self._tidy_after_lingering()):
                    _remove_leftovers()
                self.mark_synced(but=self._unsynced)
                if os.path.exists(_BACKUP):
                    self._backup.finish(self._half_written())
            else:
                self._backup.stop()
                self.journal.abandon()
            self.journal.close(may_rewrite=not self.lock.rivals)
            if self.is_for_make and self.lock.is_held and self.lock.has_turn and not self.lock.rivals:
                self._remove_what_is_empty()
        except OSError as error:
            if kind is None:
                raise cannot_write(error) from None
        finally:
            if self._needs:
                self._needs.file.abandon()
            self.lock.give_turn()
            if not self.keeps_lock:
                self.lock.release()

    def _remove_what_is_empty(self) -> None:
        from pwflow.state.unfinished import listing

        if self.journal.is_empty:
            with suppress(FileNotFoundError):
                os.unlink(_JOURNAL)
        for name in listing(f"{FOLDER}/runs"):
            if (run := name.rpartition(".")[0]) not in self.journal.tables[RUN]:
                with suppress(FileNotFoundError):
                    os.unlink(RECEIPT.format(run))
        for name in ("runs", "jobs"):
            with suppress(OSError):
                os.rmdir(os.path.join(FOLDER, name))

    def _tidy_after_lingering(self) -> bool:
        """Remove the files of workers that have nothing left to tell. Returns whether any remain."""
        if not (self.is_detached or os.path.exists(LINGER)):
            return False
        from pwflow.state.lingering import remove_all_but

        untold = {attempt.run for attempt in self.records.all_unfinished() if attempt.state == "started"} - {self.run}
        remove_all_but(untold)
        return os.path.exists(LINGER)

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
        self._unsynced, self._is_mark_due = but, not self.lock.has_turn
        if self._of_others:
            but = but + sorted(self._of_others.intersection(self.journal.unsynced).difference(but))
        if self.lock.has_turn and self.journal.unsynced != but:
            self.journal.mark_synced(but)

    def _take_over(self) -> None:
        """Runs that never closed may have left processes. End those on this machine; the rest have a lease."""
        known = {self.run, *self.lock.rivals, *self.dead_runs}
        open_runs = {run: text for run, text in self.journal.tables[RUN].items() if run not in known}
        if not open_runs:
            return
        from pwflow.remote.processes import sweep

        unfinished = {attempt.run for attempt in self.records.all_unfinished() if attempt.state == "started"}
        if os.path.exists(LINGER):
            from pwflow.state.lingering import granted, run_of

            self.lingering_runs |= unfinished.intersection(open_runs, map(run_of, granted()))
        swept = sweep([run + "." for run in open_runs.keys() - self.lingering_runs])
        now = self.lock.now()
        for run, text in open_runs.items():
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
            self._about[run] = about
            if swept and self.is_from_here(run) and run not in self.lingering_runs:
                self._swept.add(run)

    def command_of(self, run: str) -> str | None:
        """What tells a dead run's workflow and targets from others, if it was detached."""
        return self._about[run].get("command")

    def is_from_here(self, run: str) -> bool:
        return bool(self._about[run]["machine"] == machine_id())

    def had_variable(self, run: str, name: str) -> bool:
        """Whether a dead, detached run had this process's value of a variable, or lacked it too."""
        return bool(self._about[run].get("variables", {}).get(name) == _variable_digests(run, [name]).get(name))

    def lease_left(self, run: str) -> float:
        """For how many more seconds a dead run's workers may act on the word of their master."""
        return self._lease_ends.get(run, 0.0) - time.monotonic()

    def orphan_of(self, attempt: Unfinished) -> tuple[str, float] | None:
        """The hosts where a dead master's attempt may still be writing, and for how many more seconds."""
        left = self.lease_left(attempt.run)
        hosts = [host for host in attempt.host.split(",") if host or attempt.run not in self._swept]
        if hosts and attempt.run not in self.runs_to_sweep:
            hosts = ["its hosts"]  # no worker's greeting shows that the attempt has been ended
        return (",".join(hosts), left) if attempt.state == "started" and left > 0 and hosts else None

    def open_log(self, keep: int) -> RunLog:
        try:
            if not self.is_for_make:
                return RunLog(FOLDER, self.run, keep)
            make_folders(os.path.dirname(receipt := RECEIPT.format(self.run)))
            open(receipt, "wb").close()
            return RunLog(make_cluster_logs(), self.run, keep)
        except OSError as error:
            raise cannot_write(error) from None

    def open_run(self, command: str | None = None) -> None:
        """A detached run gives its `command`, and records what its heir has to compare."""
        about: dict[str, object] = {"heartbeat": self._heartbeat, "machine": machine_id()}
        if command:
            about |= {"command": command, "variables": _variable_digests(self.run, list(os.environ))}
        self.journal.put(RUN, self.run, to_json(about))

    def close_run(self) -> None:
        """Call when every process of this run is known to be gone."""
        self.journal.remove(RUN, self.run)


def _variable_digests(run: str, names: list[str]) -> dict[str, str]:
    return {name: digest(f"{run} {name} {os.environ[name]}") for name in names if name in os.environ}


def _remove_leftovers() -> None:
    """Remove the files behind `{input_list}`, and half-fetched outputs, which a kill leaves; and the runs' needs."""
    with suppress(FileNotFoundError):
        os.unlink(_NEEDS)
    for folder in filter(os.path.isdir, (LISTS, INCOMING)):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


def cannot_write(error: OSError) -> PwflowError:
    is_anothers = error.errno == errno.EACCES and os.path.isdir(FOLDER) and os.stat(FOLDER).st_uid != os.getuid()
    hint = f"; its owner can share it with `chmod -R g+rwX {FOLDER}`" if is_anothers else ""
    return PwflowError(f"cannot keep records in {FOLDER}/: {error.strerror or error}{hint}")


def _restore_unfinished(records: Records, backup: Journal, alive: Container[str]) -> None:
    """Take from the backup the unfinished attempts that the journal has lost."""
    runs, backed_up_runs = records.journal.tables[RUN], backup.tables[RUN]
    for attempt in Records(backup).all_unfinished():
        if records.unfinished(attempt.outputs) or attempt.run in alive:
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


def _keep_moved_sources(attempts: list[Unfinished], say: Callable[[str], object]) -> None:
    """A killed atomic attempt may have moved a source into its private folder, which the next attempt would remove."""
    from pwflow.model.paths import show_name
    from pwflow.remote.files.outputs import has_lost_source

    for attempt in attempts:
        if attempt.private and has_lost_source(attempt.sources):
            for folder in filter(os.path.isdir, attempt.private):
                kept = keep_private_folder(folder, attempt.outputs[0])
                say(f"a source of {show_name(attempt.outputs[0])} is gone; what its task left is kept as {kept}")
