"""Repairs the records as they are opened after a crash, a power cut or the loss of `.pwflow/`.

A task whose outputs are in doubt gets the record of an unfinished attempt, so that it runs again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from pwflow.model.paths import show_name
from pwflow.remote.files.aside import keep_private_folder
from pwflow.remote.files.outputs import has_lost_source
from pwflow.remote.files.stamps import is_as_made, is_visible, stamp
from pwflow.state.journal import RUN, Journal
from pwflow.state.records import Records, Unfinished


def restore_unfinished(records: Records, backup: Journal) -> None:
    """Take from the backup the unfinished attempts that the journal has lost."""
    runs, backed_up_runs = records.journal.tables[RUN], backup.tables[RUN]
    for attempt in Records(backup).all_unfinished():
        if records.unfinished(attempt.outputs):
            continue
        if records.journal.is_damaged or not records.success(attempt.outputs):
            records.put_unfinished(attempt)
            if attempt.run in backed_up_runs and attempt.run not in runs:
                records.journal.put(RUN, attempt.run, backed_up_runs[attempt.run])


def check_unsynced(records: Records) -> list[str]:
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


def keep_moved_sources(records: Records, say: Callable[[str], object]) -> None:
    """A killed atomic attempt may have moved a source into its private folder, which the next attempt would remove."""
    for attempt in records.all_unfinished():
        if attempt.private and has_lost_source(attempt.sources):
            for folder in filter(os.path.isdir, attempt.private):
                kept = keep_private_folder(folder, attempt.outputs[0])
                say(f"a source of {show_name(attempt.outputs[0])} is gone; what its task left is kept as {kept}")
