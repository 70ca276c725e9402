"""The files that go: what a failed recipe has half written, and intermediate files once the run is over."""

from __future__ import annotations

import os
from collections.abc import Iterable
from stat import S_ISREG

from pwflow.frontends.makefile.building.jobs import Job
from pwflow.frontends.makefile.options import Options
from pwflow.frontends.makefile.rules.database import Database, Target
from pwflow.frontends.makefile.text import split_member
from pwflow.frontends.makefile.voice import Voice


def mtimes_of(job: Job) -> dict[Target, int | None]:
    """Before it starts. A sibling's may not have been looked up yet."""
    return {target: target.mtime if target is job.target else _file_mtime(target.name) for target in job.files}


def _file_mtime(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns if S_ISREG(status.st_mode) else None


def put_away(job: Job, before: dict[Target, int | None], how: str) -> list[str]:
    """Deletes or renames the targets that the job has changed. Returns what there is to say."""
    remarks = []
    for target, mtime in before.items():
        name, behalf = target.name, f"[{job.target.name}] " * (target is not job.target)
        if target.precious or split_member(name) or _file_mtime(name) in (None, mtime):
            continue
        try:
            if how == "rename":
                from pwflow.remote.files.aside import put_away_failed

                remarks.append(f"*** {behalf}Renaming file '{name}' to '{put_away_failed(name, name, replace=False)}'")
            else:
                remarks.append(f"*** {behalf}Deleting file '{name}'")
                os.unlink(name)
        except OSError as error:
            remarks.append(f"unlink: {name}: {error.strerror}")
    return remarks


def remove_intermediates(
    made: Iterable[Target], database: Database, options: Options, voice: Voice, is_interrupted: bool
) -> None:
    if options.question or options.touch or database.all_secondary or (is_interrupted and options.dry):
        return
    removed = []
    for target in made:
        if target.precious or target.secondary or target.is_goal:
            continue
        try:
            if not options.dry:
                os.unlink(target.name)
        except FileNotFoundError:
            continue
        except OSError as error:
            voice.complain(f"unlink: {target.name}: {error.strerror}")
        removed.append(target.name)
    if is_interrupted:
        for name in removed:
            voice.complain(f"*** Deleting intermediate file '{name}'")
    elif removed and not (options.silent or database.all_silent):
        voice.print("rm " + " ".join(removed))
