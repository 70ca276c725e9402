"""Each run's events, one JSON object a line. These logs are for people and reports: deleting them loses no work.

Text that comes from tasks, hosts or the user's code is stored without the values of the master's environment, or
of tasks' `env`. An event brings its own task's in `secrets`, which is not stored.
"""

from __future__ import annotations

import os
from _thread import allocate_lock
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.remote.protocol import to_json
from pwflow.remote.sharing import make_folders

if TYPE_CHECKING:
    from pwflow.store.masking import Mask

VERSION = 1
_LONGEST_IDLE_LOG = 1 << 16

Event = dict[str, Any]

_FREE_TEXT = {
    "attempt_ended": ("command", "detail", "tail"),
    "task_failed": ("cause",),
    "host_lost": ("cause",),
    "warning": ("text",),
    "note": ("text",),
}
_PLENTIFUL = {"attempt_started": ("run", "env", "action"), "output": ("text",), "run_started": ("arguments",)}
"""Free text that is too frequent to be searched one event at a time."""


class RunLog:
    def __init__(self, folder: str, run: str, keep: int) -> None:
        folder = os.path.join(folder, "runs")
        make_folders(folder)
        _prune(folder, keep - 1)
        self._file = open(os.path.join(folder, run + ".jsonl"), "wb", buffering=0)
        self._unwritten = [to_json({"event": "log", "format": VERSION, "run": run})]
        self._unmasked: list[tuple[int, Event]] = []
        self._lock = allocate_lock()  # a master that is held up by the user's code flushes from another thread
        self.secrets: Callable[[], Iterable[tuple[str, str]]] = tuple
        """Gives names and values to mask in every event. To be set before the first."""

    @cached_property
    def _mask(self) -> Mask:
        from pwflow.store.masking import Mask

        return Mask(os.environ, self.secrets())

    def write(self, event: Event) -> None:
        with self._lock:
            self._add(self._without_secrets(event) if "secrets" in event else event)

    def _without_secrets(self, event: Event) -> Event:
        from pwflow.store.masking import Mask, stand_in_name

        event, kind = dict(event), event["event"]
        secrets = {name: value for name, value in event.pop("secrets").items() if value not in self._mask}
        if not secrets:
            return event
        mask = Mask({}, secrets.items())
        if "failure" in event:
            event = _with_masked_failure(mask, event)
        for key in event.keys() & _FREE_TEXT.get(kind, ()):
            event[key] = event[key] and mask.apply(event[key])
        for key in event.keys() & _PLENTIFUL.get(kind, ()):
            if key == "env":  # here even a short value is known for what it is
                hidden = {name: f"\0{stand_in_name(name, value)}\0" for name, value in secrets.items()}
                event[key] = {name: hidden.get(name, value) for name, value in event[key].items()}
            elif "skipped" in event:
                event[key] = mask.apply_to_cut(event[key])
            else:
                event[key] = _hide(mask, key, event[key], mask.found_in(to_json(event[key])))
        return event

    def _add(self, event: Event) -> None:
        kind = event["event"]
        if "failure" in event:
            event = _with_masked_failure(self._mask, event)
        if kind == "output" and "skipped" in event:
            event = event | {"text": self._mask.apply_to_cut(event["text"])}
        elif kind in _PLENTIFUL:
            self._unmasked.append((len(self._unwritten), event))
        elif kind != "attempt_ended" or event["cause"] != "ok":
            for key in _FREE_TEXT.get(kind, ()):
                if event.get(key):
                    event = event | {key: self._mask.apply(event[key])}
        self._unwritten.append(to_json(event))

    def _mask_the_plentiful(self) -> None:
        events, self._unmasked = self._unmasked, []
        texts = [event[key] for _, event in events for key in _PLENTIFUL[event["event"]] if key in event]
        values = self._mask.found_in(to_json(texts)) if any(texts) else []
        for index, event in events if values else ():
            keys = event.keys() & _PLENTIFUL[event["event"]]
            hidden = {key: _hide(self._mask, key, event[key], values) for key in keys}
            self._unwritten[index] = to_json(event | hidden)

    def flush(self) -> None:
        if not self._unwritten:
            return
        with self._lock:
            self._mask_the_plentiful()
            data = ("\n".join(self._unwritten) + "\n").encode("ascii")
            self._unwritten = []
        if self._file.closed:
            return
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:  # a full disk is for the journal to report; the log ends here, so that it has no gap
            with suppress(OSError):
                self._file.close()

    def close(self) -> None:
        self.flush()
        with suppress(OSError):
            self._file.close()


def _prune(folder: str, keep: int) -> None:
    """Runs that had nothing to do never push out the last one that did something."""
    names = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl") and name[:8].isdigit())
    paths = [os.path.join(folder, name) for name in names]
    if 0 < keep < len(paths) and not any(map(_has_attempts, paths[: -keep - 1 : -1])):
        if last_at_work := next(filter(_has_attempts, paths[-keep - 1 :: -1]), None):
            paths.remove(last_at_work)
            keep -= 1
    for path in paths[: max(0, len(paths) - keep)]:
        with suppress(OSError):
            os.unlink(path)


def _has_attempts(path: str) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        start = file.read(_LONGEST_IDLE_LOG)
        return len(start) == _LONGEST_IDLE_LOG or b'{"event":"attempt_started"' in start
    return False


def _with_masked_failure(mask: Mask, event: Event) -> Event:
    failure = event["failure"]
    return event | {"failure": failure | {"detail": mask.apply(failure["detail"])}} if failure.get("detail") else event


def _hide(mask: Mask, key: str, item: Any, values: list[str]) -> Any:
    if isinstance(item, str):
        return (mask.hide if key in ("text", "action") else mask.hide_exactly)(item, values)
    if isinstance(item, dict):
        return {name: _hide(mask, key, value, values) for name, value in item.items()}
    return [_hide(mask, key, word, values) for word in item]
