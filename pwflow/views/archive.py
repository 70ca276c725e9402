"""Stores a run's log, report, parameters and chosen outputs in an object store.

A run is noted as pending when it begins, so that even a killed one can be stored later. Whatever goes wrong here is
only a warning to the run.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, TypedDict

from pwflow.config.checkout import Checkout
from pwflow.config.logins import hide_logins
from pwflow.config.settings import Settings
from pwflow.config.units import count
from pwflow.data.object_store import ObjectStore, open_object_store
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.loaded import secrets_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of, parents_of
from pwflow.remote.files.aside import make_folders
from pwflow.state import FOLDER
from pwflow.state.runlog import Mask, plain_data
from pwflow.state.runs import is_going, path_of
from pwflow.version import __version__

FORMAT = 1
_TOP = os.path.join(FOLDER, "archiving")
_RECORD, _LOG, _REPORT = "run.json", "log.jsonl", "report.html"
_AGAIN = "pwflow --archive-pending tries again"


class _Output(TypedDict, total=False):
    """An item of a record's `outputs`: a file, its name in the archive, and its stamp when the run ended."""

    path: str
    name: str
    size: int
    mtime_ns: int
    stored: bool


class Archiver:
    """Archives the present run. Call `begin`, `end` and `store` in that order."""

    def __init__(self, settings: Settings, say: Callable[[str], object]) -> None:
        self._settings = settings
        self._say = say
        self._object_store = open_object_store(settings.archive or "", "archive")
        self._pending: PendingArchive | None = None

    def _warn(self, text: str) -> None:
        self._say("warning: " + text)

    def begin(self, run: str, plan: Plan, parameters: Mapping[str, object]) -> None:
        if earlier := _pending_runs():
            self._warn(f"{count(len(earlier), 'earlier run')} could not be archived; {_AGAIN}")
        record = {
            "trial": self._settings.trial,
            "archive": self._object_store.name,
            "project": os.getcwd(),
            "pwflow": __version__,
            "started": round(time.time(), 3),
            "targets": [target.name for target in plan.targets[:100]],
            "parameters": _plain(parameters, Mask(os.environ, secrets_of(plan))),
            "git": Checkout().describe(),
            "outcome": "killed",
            "outputs": [],
        }
        self._pending = PendingArchive(run, record)
        self._save(self._pending)

    def end(
        self, outcome: str, plan: Plan, parameters: Mapping[str, object], done: Iterable[Task], error: object
    ) -> None:
        """Call while the folder's lock is held."""
        if self._pending:
            mask = Mask(os.environ, secrets_of(plan))
            self._pending.record.update(
                outcome=outcome,
                error=error and mask.apply(str(error)),
                ended=round(time.time(), 3),
                parameters=_plain(parameters, mask),
                outputs=_chosen_outputs(self._settings.archive_outputs, plan, done, self._warn),
            )
            self._save(self._pending)

    def _save(self, pending: PendingArchive) -> None:
        try:
            pending.save()
        except OSError as error:
            self._warn(f"cannot note this run for the archive: {error}")

    def store(self) -> None:
        if self._pending is None:
            return
        try:
            where = self._pending.store(self._object_store, self._warn)
        except (OSError, KeyboardInterrupt) as error:
            self._pending.hold_outputs()
            cause = str(error) or "interrupted"
            self._warn(f"this run is not archived in {self._object_store.name}: {cause}; {_AGAIN}")
        else:
            if not self._settings.silent:
                self._say(f"archived as {where}")


def archive_pending(settings: Settings, say: Callable[[str], object]) -> bool:
    """Stores the pending runs, and returns whether all went well. The setting `archive` overrides their destination."""
    runs, all_stored = [run for run in _pending_runs() if not is_going(run)], True
    for run in runs:
        try:
            pending = PendingArchive.load(run)
            object_store = open_object_store(settings.archive or pending.record["archive"], "archive")
            pending.record["archive"] = object_store.name
            say(f"archived as {pending.store(object_store, lambda text: say('warning: ' + text))}")
        except (OSError, PwflowError) as error:
            say(f"run {run} is not archived: {error}")
            all_stored = False
    if not runs:
        say("no run is waiting to be archived")
    return all_stored


def _pending_runs() -> list[str]:
    try:
        return sorted(run for run in os.listdir(_TOP) if os.path.exists(os.path.join(_TOP, run, _RECORD)))
    except OSError:
        return []


class PendingArchive:
    """A run that waits to be archived: a folder with its record, and links to its files. Methods raise OSError."""

    def __init__(self, run: str, record: dict[str, Any]) -> None:
        self.run = run
        self.record = record
        self._folder = os.path.join(_TOP, run)

    @classmethod
    def load(cls, run: str) -> PendingArchive:
        path = os.path.join(_TOP, run, _RECORD)
        with open(path, "rb") as file:
            try:
                record = json.load(file)
                if record["format"] != FORMAT:
                    raise PwflowError(f"this has format {record['format']!r}; use a newer pwflow", (path, 0))
                if not {"archive", "trial", "outputs"} <= record.keys():
                    raise ValueError
            except (ValueError, LookupError, TypeError):
                raise PwflowError("this record is damaged; remove its folder", (path, 0)) from None
        return cls(run, record)

    def save(self) -> None:
        make_folders(self._folder)
        with suppress(OSError):  # so that `keep_runs` cannot delete the log
            os.link(path_of(self.run), self._path(_LOG))
        self._write(_RECORD, json.dumps({"format": FORMAT, "run": self.run, **self.record}, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        with open(self._path("new"), "wb") as file:
            file.write(text.encode("utf-8", "backslashreplace"))
        os.replace(self._path("new"), self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def hold_outputs(self) -> None:
        """Keeps the outputs as they are by hard links. That suffices, since a later run writes new files."""
        for number, output in enumerate(self.record["outputs"]):
            with suppress(OSError):
                os.link(os.path.realpath(output["path"]), self._path(f"output-{number}"))

    def store(self, object_store: ObjectStore, warn: Callable[[str], object]) -> str:
        """Uploads the run, and returns where it is. The record goes last, so an archive that has one is whole."""
        top = "/".join(filter(None, (self.record["trial"], self.run)))
        self._write_report(warn)
        log = self._path(_LOG) if os.path.exists(self._path(_LOG)) else path_of(self.run)
        for path, name in ((log, _LOG), (self._path(_REPORT), _REPORT)):
            if os.path.exists(path):
                object_store.put(path, f"{top}/{name}")
        for number, output in enumerate(self.record["outputs"]):
            paths = (self._path(f"output-{number}"), output["path"])
            path = next((path for path in paths if _is_as_noted(path, output)), "")
            if path:
                object_store.put(path, f"{top}/{output['name']}")
            output["stored"] = bool(path and _is_as_noted(path, output))
            if not output["stored"]:
                warn(f"the archive of run {self.run} lacks {output['path']}, which has changed since")
        self.save()
        object_store.put(self._path(_RECORD), f"{top}/{_RECORD}")
        os.unlink(self._path(_RECORD))
        shutil.rmtree(self._folder, ignore_errors=True)
        return f"{object_store.name}/{top}"

    def _write_report(self, warn: Callable[[str], object]) -> None:
        if os.path.exists(self._path(_REPORT)) or not os.path.exists(path_of(self.run)):
            return
        from pwflow.views.report import render
        from pwflow.views.status import read_history

        try:
            page = render(read_history(self.run), None)
        except Exception as error:  # whatever it is, the rest is worth keeping
            warn(f"the archive of run {self.run} has no report: {error}")
        else:
            self._write(_REPORT, page)


def _is_as_noted(path: str, output: _Output) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return [status.st_size, status.st_mtime_ns] == [output["size"], output["mtime_ns"]]


def _chosen_outputs(
    patterns: Sequence[str], plan: Plan, done: Iterable[Task], warn: Callable[[str], object]
) -> list[_Output]:
    """The outputs that match, of tasks that are `done`. Any other file is half written, or of other parameters."""
    if not patterns:
        return []
    patterns = [key_of(pattern, plan.root) for pattern in patterns]

    def matches(pattern: str, key: str) -> bool:
        return pattern == "." or any(path == pattern or fnmatchcase(path, pattern) for path in (key, *parents_of(key)))

    files = [
        path
        for task in done
        for key, spelled in zip(task.makes, task.output, strict=True)
        for path in _files_of(key, spelled[-1] == "/")
        if any(matches(pattern, path) for pattern in patterns)
    ]
    for pattern in patterns:
        known = (key for task in plan.tasks for key in task.makes)
        if not any(matches(pattern, key) for keys in (files, known) for key in keys):
            warn(f"archive_outputs: '{pattern}' matches no output of this run")
    return [_entry(path) for path in sorted(set(files)) if os.path.isfile(path)]  # a temp may be gone


def _files_of(output: str, is_declared_folder: bool) -> list[str]:
    """The files in an output. A link to a folder is followed only if the output is declared as a folder."""
    if is_declared_folder or (os.path.isdir(output) and not os.path.islink(output)):
        return [os.path.join(parent, name) for parent, _, names in os.walk(output) for name in names]
    return [output]


def _entry(path: str) -> _Output:
    status = os.stat(path)
    name = "outside" + os.path.abspath(path) if path.startswith(("/", "../")) else "outputs/" + path
    return {"path": path, "name": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _plain(value: object, mask: Mask) -> object:
    """A parameter's value as JSON can hold it, and masked."""
    return plain_data(value, lambda text: mask.apply(hide_logins(text)))
