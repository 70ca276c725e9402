"""A run that is still to be archived. It is noted when the run begins, so even a killed one can be stored later."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pwflow.errors import PwflowError
from pwflow.remote.sharing import make_folders
from pwflow.software.vault import Vault
from pwflow.store.folder import FOLDER
from pwflow.store.runs import path_of
from pwflow.version import __version__

FORMAT = 1
_TOP = os.path.join(FOLDER, "archiving")
_RECORD, _LOG, _REPORT = "run.json", "log.jsonl", "report.html"


def pending_runs() -> list[str]:
    try:
        return sorted(run for run in os.listdir(_TOP) if os.path.exists(os.path.join(_TOP, run, _RECORD)))
    except OSError:
        return []


class Pending:
    """Its methods raise OSError."""

    def __init__(self, run: str, record: dict[str, Any]) -> None:
        self.run = run
        self.record = record
        self._folder = os.path.join(_TOP, run)

    @classmethod
    def load(cls, run: str) -> Pending:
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
        with suppress(OSError):  # so that `keep_runs` does not take it
            os.link(path_of(self.run), self._path(_LOG))
        with open(self._path("new"), "w") as file:
            json.dump({"format": FORMAT, "run": self.run, **self.record}, file, indent=2)
            file.write("\n")
        os.replace(self._path("new"), self._path(_RECORD))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def hold_outputs(self) -> None:
        """A later run sets old outputs aside and writes new files, so a second name keeps these as they are."""
        for number, output in enumerate(self.record["outputs"]):
            with suppress(OSError):
                os.link(os.path.realpath(output["path"]), self._path(f"output-{number}"))

    def store(self, vault: Vault, warn: Callable[[str], object]) -> str:
        """Returns where it is. The record goes last, so an archive that has one is whole."""
        top = "/".join(filter(None, (self.record["trial"], self.run)))
        self._write_report(warn)
        log = self._path(_LOG) if os.path.exists(self._path(_LOG)) else path_of(self.run)
        for path, name in ((log, _LOG), (self._path(_REPORT), _REPORT)):
            if os.path.exists(path):
                vault.put(path, f"{top}/{name}")
        for number, output in enumerate(self.record["outputs"]):
            paths = (self._path(f"output-{number}"), output["path"])
            path = next((path for path in paths if _is_as_noted(path, output)), "")
            if path:
                vault.put(path, f"{top}/{output['name']}")
            output["stored"] = bool(path and _is_as_noted(path, output))
            if not output["stored"]:
                warn(f"the archive of run {self.run} lacks {output['path']}, which has changed since")
        self.save()
        vault.put(self._path(_RECORD), f"{top}/{_RECORD}")
        os.unlink(self._path(_RECORD))
        shutil.rmtree(self._folder, ignore_errors=True)
        return f"{vault.name}/{top}"

    def _write_report(self, warn: Callable[[str], object]) -> None:
        if os.path.exists(self._path(_REPORT)) or not os.path.exists(path_of(self.run)):
            return
        from pwflow.views.history import History
        from pwflow.views.report.page import render
        from pwflow.views.status import Status

        try:
            status = Status(history := History(self.run))
            history.finish(None)
            page = render(os.path.basename(os.getcwd()), __version__, (history, status), None)
        except Exception as error:  # whatever it is, the rest is worth keeping
            warn(f"the archive of run {self.run} has no report: {error}")
            return
        with open(self._path("new"), "wb") as file:
            file.write(page.encode("utf-8", "backslashreplace"))
        os.replace(self._path("new"), self._path(_REPORT))


def _is_as_noted(path: str, output: dict[str, Any]) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return [status.st_size, status.st_mtime_ns] == [output["size"], output["mtime_ns"]]
