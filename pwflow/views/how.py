"""What `--how FILE` tells: the task that made a file as it was run, and those before it, back to the sources.

All comes from the journal and the files as they are now. The Workflowfile is not read, since it may have changed.
"""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from time import time_ns
from typing import TYPE_CHECKING, Any

from pwflow.config.units import show_size
from pwflow.errors import PwflowError, suggest
from pwflow.frontends.workflowfile.freshness.stat_cache import LargeFiles
from pwflow.model.paths import COPIES, key_of, parents_of, show_name
from pwflow.remote.files.stamps import stamp
from pwflow.remote.wire.protocol import to_json
from pwflow.state.records import LEFT, Input, Output, Records, Success
from pwflow.state.runs import LogReader, list_runs
from pwflow.views.failures import labelled, plain_text
from pwflow.views.status import show_seconds
from pwflow.views.task_log import show_command

if TYPE_CHECKING:
    from pwflow.state import events

Facts = dict[str, Any]  # as `--json` prints them; docs/everyday.md lists the keys

_MOST_SHOWN = 30
_MOST_CANDIDATES = 2000
_STATES = {"unchanged": "", "changed": "; it has changed since", "missing": "; it is gone"}
_STATES |= {"cached": "; it is left in the cache", "url": ""}
_VERDICTS = {
    "unchanged": "is still as it was made",
    "changed": "has changed since it was made",
    "missing": "was made, but is gone",
    "cached": "is left in the cache until it is needed",
    "source": "is a source: pwflow has no record of a task that made it",
}


class Lineage:
    """Follows files back through the records."""

    def __init__(self, records: Records, hash_limit: int) -> None:
        self._records = records
        self._large = LargeFiles(records, hash_limit)
        self._files: dict[tuple[object, ...], Facts] = {}
        self._makers: dict[str, tuple[str, Success] | None] = {}

    def of(self, path: str) -> Facts:
        key = key_of(path or ".", os.getcwd())
        key, record = self._maker(key) or self._maker_of_side_file(key) or (key, None)
        if record is None:
            if self._records.unfinished([key]):
                raise PwflowError(f"the task of {show_name(key)} has never succeeded; --log tells of its attempts")
            if not os.path.exists(key):
                hint = suggest(key, list(self._records.done)[:_MOST_CANDIDATES])
                raise PwflowError(f"'{show_name(path)}' does not exist, and no task has made it{hint}")
            return {"file": key, "state": "source", "changed": None, "tasks": []}
        tasks, pending = [], deque([record])
        seen = {record.outputs[0].path}
        while pending:
            tasks.append(self._task(pending.popleft()))
            for name in [file["made_by"] for file in tasks[-1]["inputs"] + tasks[-1]["discovered"]]:
                if name and name not in seen and (earlier := self._records.success([name])):
                    seen.add(name)
                    pending.append(earlier)
        state = next(file["state"] for file in tasks[0]["outputs"] if file["path"] == key)
        return {"file": key, "state": state, "changed": state == "changed", "tasks": tasks}

    def _maker(self, key: str) -> tuple[str, Success] | None:
        """The output that is this file, or holds it, with its record. The file may be reached through links."""
        real = os.path.realpath(key)
        for name in key, key_of(real, os.getcwd()), self._behind_linked_folders.get(real, key):
            for output in name, *parents_of(name):
                record = self._records.success([output])
                if record and output in [made.path for made in record.outputs]:
                    return output, record
        return None

    @cached_property
    def _behind_linked_folders(self) -> dict[str, str]:
        """The outputs whose folders are links, by where they really lie."""
        names = [*self._records.done, *self._records.aliases]
        real = {folder: os.path.realpath(folder) for folder in set(map(os.path.dirname, names))}
        linked = {folder: path for folder, path in real.items() if path != os.path.abspath(folder)}
        splits = [(name, *os.path.split(name)) for name in names] if linked else []
        return {f"{linked[folder]}/{base}": name for name, folder, base in splits if folder in linked}

    def _maker_of_side_file(self, key: str) -> tuple[str, Success] | None:
        text = to_json(key)
        records = (self._records.success([name]) for name, value in self._records.done.items() if text in value)
        return next(((key, record) for record in records if record and key in record.side_files), None)

    def _task(self, record: Success) -> Facts:
        records, name, how = self._records, record.outputs[0].path, record.how or {}
        inputs, outputs, undeclared = how.get("was") or (record.inputs, record.outputs, record.undeclared)
        found = (records.shared(undeclared) if undeclared else None) or {}
        values = [found, *(records.shared(each) or {} for each in found.get("lists", ()))]
        discovered = {entry[0]: entry for value in values for entry in value.get("files", ()) if entry[1] >= 0}
        declared = records.load_inputs(inputs)
        facts: Facts = {"task": name, "host": record.host, "seconds": record.seconds}
        facts |= records.shared(how["shared"]) or {} if "shared" in how else self._from_logs(name, record)
        facts |= {key: value for key, value in how.items() if key not in ("shared", "was")}
        facts = {key: value for key, value in facts.items() if key not in ("targets", "given")}  # for --prune
        if isinstance(facts.get("params"), str):
            facts["params"] = records.shared(facts["params"])
        for key in facts.keys() & {"ended", "accepted"}:
            facts[key] = _date(facts[key])
        made = [Output(*output)[:4] for output in outputs] + [(key, *it[:3]) for key, it in record.side_files.items()]
        return facts | {
            "outputs": [self._file(*output) for output in made],
            "inputs": [*map(self._input, declared)],
            "discovered": [
                self._input(discovered[key]) for key in sorted(discovered.keys() - {each[0] for each in declared})
            ],
            "variables": list(found.get("variables", ())),
            "notes": list(self._notes(record)),
        }

    def _notes(self, record: Success) -> Iterator[str]:
        how = record.how or {}
        if record.host is None:
            yield "pwflow did not make it, but adopted it as it was; the inputs are those of that time"
        elif "shared" not in how:
            yield "an earlier version of pwflow made it, which kept commands only in its run logs, and no params"
        if "cached" in how:
            yield "it came from the cache, where the same work on the same content had left it"
        if "accepted" in how:
            yield "-t has since accepted it for another action or other inputs"
        if self._records.unfinished([output.path for output in record.outputs]):
            yield "a later attempt to make it has not succeeded"

    def _from_logs(self, name: str, record: Success) -> Facts:
        """What can be told of a task whose record has no provenance."""
        if logged := self._logged.get((name, record.host, record.seconds)):
            return logged
        return {"ended": record.outputs[0].mtime / 1e9} if os.path.isfile(name) and record.outputs[0].mtime else {}

    @cached_property
    def _logged(self) -> dict[tuple[object, ...], Facts]:
        """The successes in the run logs that are left, by their task, host and duration."""
        logged: dict[tuple[object, ...], Facts] = {}
        started: dict[int, events.AttemptStartedEvent] = {}

        def take(event: events.LogEvent) -> None:
            if event["event"] == "attempt_started":
                started[event["id"]] = event
            elif event["event"] == "attempt_ended" and event["cause"] == "ok":
                start = started.pop(event["id"])
                command = show_command(start.get("run") or start.get("action", ""))
                facts = {"run": run, "ended": float(event["time"])} | ({"command": command} if command else {})
                logged[event["task"], event["host"], event["seconds"]] = facts

        for run in sorted(list_runs()):
            LogReader(run, without=("located", "output")).read(take)
        return logged

    def _input(self, entry: Input) -> Facts:
        path, size, mtime, version = entry[:4]
        if path not in self._makers:
            self._makers[path] = self._maker(path)
        key, record = self._makers[path] or ("", None)
        output = next(output for output in record.outputs if output.path == key) if record else None
        if output is None and path.startswith(COPIES):  # only its server could say whether it has changed
            facts, is_same = {"path": show_name(path), "size": size, "digest": None, "state": "url"}, False
        elif output and (output.version == version or (output.size, output.mtime) == (size, mtime)):
            facts, is_same = self._file(path, *output[1:4]), True
        else:  # the version of a small file is its digest
            is_digest = re.fullmatch("[0-9a-f]{16}" if os.path.isdir(path) else "[0-9a-f]{24}", version)
            facts = self._file(path, size, mtime, version if is_digest else "")
            is_same = key != path and os.path.isdir(key) and facts["state"] == "unchanged"  # a file in a directory
        made_by = record.outputs[0].path if record and is_same else None
        return facts | {"made_by": made_by, "remade": bool(record and not is_same)}

    def _file(self, path: str, size: int, mtime: int, digest: str) -> Facts:
        """A file as it was on record, and whether it still is. Many tasks may read the same one."""
        key = path, size, mtime, digest
        if key not in self._files:
            try:
                now = stamp(path, size if digest else -1)
            except OSError as error:
                raise PwflowError(f"cannot look at {show_name(path)}: {error.strerror}") from None
            if now is None or now[0] != size:
                state = "changed" if now else "cached" if mtime == LEFT else "missing"
            elif digest and now[2]:
                state = "unchanged" if now[2] == digest else "changed"
            else:
                state = "unchanged" if self._large.is_unaltered(path, size, now[1], mtime) else "changed"
            self._files[key] = {"path": path, "size": size, "digest": digest or None, "state": state}
            if not (digest or os.path.isdir(path)) and 0 < mtime < time_ns():  # a directory's "mtime" is no time
                self._files[key]["modified"] = _date(mtime / 1e9)
        return self._files[key]


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds)).astimezone().isoformat(" ")


def lines(lineage: Facts) -> Iterator[str]:
    yield f"{show_name(lineage['file'])} {_VERDICTS[lineage['state']]}"
    for task in lineage["tasks"]:
        origin = ", ".join(filter(None, (task.get("rule"), task.get("place"))))
        yield f"\n{show_name(task['task'])}" + f" ({show_name(origin)})" * bool(origin)
        yield from (labelled(label, plain_text(text)) for label, text in _rows(task) if text)


def _rows(task: Facts) -> Iterator[tuple[str, str]]:
    made = [task.get("ended", "")]
    if "cached" in task:
        made.append(f"from the cache, saving {show_seconds(task['seconds'] or 0)}")
    elif task["host"]:
        made += [f"on {task['host']}", f"in {show_seconds(task['seconds'] or 0)}"]
    made += [f"with {task['cores']} cores"] if "cores" in task else []
    yield "made", " ".join(made).strip()
    yield "run", task.get("run", "") + f", by pwflow {task.get('pwflow')}" * ("pwflow" in task)
    yield "setup", task.get("setup", "")
    yield "command", task.get("command", "")
    yield "function", task.get("source") or task.get("function", "")
    yield "for", _pairs(task.get("wildcards"))
    yield "params", _pairs(task.get("params"))
    yield "given", _pairs(task.get("parameters"))
    software = task.get("software", {})
    yield "software", "\n".join(f"{name}: {' '.join(value.split())}" for name, value in software.items() if value)
    yield "env", " ".join("$" + name for name in [*task.get("env", ()), *task["variables"]])
    yield "outputs", _listed(task["outputs"])
    yield "inputs", _listed(task["inputs"])
    yield "found", _listed(task["discovered"])
    yield from (("note", note) for note in task["notes"])


def _pairs(values: dict[str, object] | None) -> str:
    texts = {n: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for n, v in (values or {}).items()}
    return "\n".join(f"{name}={text}" for name, text in texts.items())


def _listed(files: Sequence[Facts]) -> str:
    """Of a long list, the files that have changed come first."""
    shown = sorted(files, key=lambda file: file["state"] == "unchanged") if len(files) > _MOST_SHOWN else files
    rows = []
    for file in shown[:_MOST_SHOWN]:
        version = file["digest"] or file.get("modified", "")
        row = f"{show_name(file['path'])}  {show_size(file['size'])}  {version}".rstrip()
        if file.get("remade"):
            row += "; it has been made again since, and how this version was made is not kept"
        else:
            row += "; a source" * (file.get("made_by", "") is None) + _STATES[file["state"]]
        rows.append(row)
    more = len(files) - len(rows)
    return "\n".join(rows + [f"and {more:,} more, which --json lists"] * bool(more))
