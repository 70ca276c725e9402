"""Writes a run's log: one event a line, as JSON, with no secret in it. Deleting a log loses no work.

In text that comes from tasks, hosts or the user's code, each value of the master's environment or of a task's `env`
is replaced by the variable's name. docs/state.md says what that covers.
"""

from __future__ import annotations

import json
import math
import os
import re
from _thread import allocate_lock
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from time import gmtime, strftime, time
from typing import TYPE_CHECKING, Any

from pwflow.config.logins import URL_SECRET, hide_logins
from pwflow.errors import show_place
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire.protocol import to_json
from pwflow.state import FOLDER
from pwflow.state.lock import locked_runs

if TYPE_CHECKING:
    from pwflow.model.frontend import TaskId, TaskSpec
    from pwflow.state.events import Emit, HeaderEvent, LogEvent, TasksEvent

VERSION = 1
PRINTED = ".out"  # the ending of the file, beside its log, that holds what a detached make prints
_LONGEST_IDLE_LOG = 1 << 16

_Fields = dict[str, Any]  # an event of any kind, as the masking sees it

_FREE_TEXT = {
    "attempt_ended": ("command", "detail", "tail"),
    "task_failed": ("cause",),
    "host_lost": ("cause",),
    "warning": ("text",),
    "note": ("text",),
    "run_ended": ("error",),
}
"""The fields of rare events that may hold a secret."""
_FREQUENT_TEXT = {"attempt_started": ("run", "env", "action"), "output": ("text",), "run_started": ("arguments",)}
"""The same for events that are too frequent to be searched one at a time."""
_MAY_HOLD_LOGIN = r"://[^/ ]*@|://[^ ?]*\?"


def new_run_id() -> str:
    now = time()
    return f"{strftime('%Y%m%d-%H%M%S', gmtime(now))}-{int(now % 1 * 1e3):03}{os.urandom(3).hex()}"


class RunLog:
    """The one writer of a run's log. `emit` only queues an event, and `flush` masks and writes all that are queued."""

    def __init__(self, folder: str, run: str, keep: int) -> None:
        make_folders(runs := os.path.join(folder, "runs"))
        _prune(runs, keep - 1, [*locked_runs(folder), *locked_runs(FOLDER)])
        self._file = open(os.path.join(runs, run + ".jsonl"), "wb", buffering=0)
        header: HeaderEvent = {"event": "log", "format": VERSION, "run": run}
        self._queued: list[Any] = [header]
        self._lock = allocate_lock()  # a master that is held up by the user's code flushes from another thread
        self.secrets: Callable[[], Iterable[tuple[str, str]]] = tuple
        """Gives names and values to mask in every event. Set it before the first flush."""
        self.listener: Emit | None = None  # is shown each event at once, with its time and unmasked

    def start(self, targets: Sequence[str], arguments: Sequence[str], secrets: dict[str, str], pid: int = 0) -> None:
        """Log that the run has begun, in this process unless `pid` names another."""
        self.emit({
            "event": "run_started", "targets": targets[:100], "arguments": arguments,
            "host": os.uname().nodename, "pid": pid or os.getpid(), "secrets": secrets,
        })  # fmt: skip

    def emit(self, event: LogEvent) -> None:
        """The caller must not change the lists and dicts in `event` afterwards, since they are written later."""
        # Readers know a line by its start, so `event` has to stay the first key.
        timed: Any = {"event": event["event"], "time": int(time() * 1e4) / 1e4, **event}
        self._queued.append(timed)
        if self.listener:
            self.listener(timed)

    def flush(self) -> None:
        with self._lock:
            events = self._queued[:]
            del self._queued[: len(events)]  # another thread may have added more
            if not events or self._file.closed:
                return
            # One call encodes all. A quote within a string is escaped, so this text occurs only between two events.
            lines = to_json(self._masked(events))[1:-1].replace('},{"event":"', '}\n{"event":"')
            if "://" in lines and re.search(_MAY_HOLD_LOGIN, lines):
                lines = "\n".join(to_json(_without_logins(json.loads(line))) for line in lines.split("\n"))
            data = (lines + "\n").encode("ascii")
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

    @cached_property
    def _mask(self) -> Mask:
        """Made when a text first needs it. `secrets` may look at every task, which a run with no work is spared."""
        return Mask(os.environ, self.secrets())

    def _masked(self, events: list[_Fields]) -> list[_Fields]:
        """Copies of the events without the values that the common mask and their own `secrets` name."""
        masked, frequent, texts = events[:], [], list[object]()
        for index, event in enumerate(events):
            kind = event["event"]
            if "secrets" in event:
                event = masked[index] = _without_own_secrets(event, self._mask)
            if kind == "attempt_ended" and event["cause"] == "ok":
                continue
            if "failure" in event:
                event = masked[index] = _with_masked_failure(self._mask, event)
            if kind not in _FREQUENT_TEXT:
                free_text = filter(event.get, _FREE_TEXT.get(kind, ()))
                masked[index] = event | {key: self._mask.apply(event[key]) for key in free_text}
            elif "skipped" in event:
                masked[index] = event | {"text": self._mask.apply_to_cut(event["text"])}
            else:
                frequent.append(index)
                texts += map(event.get, _FREQUENT_TEXT[kind])
        values = self._mask.found_in(to_json(list(filter(None, texts)))) if any(texts) else []
        for index in frequent if values else ():
            event = masked[index]
            keys = event.keys() & _FREQUENT_TEXT[event["event"]]
            masked[index] = event | {key: _hide(self._mask, key, event[key], values) for key in keys}
        return masked


def _prune(folder: str, keep: int, going: list[str]) -> None:
    """Keeps `keep` logs, and those of living runs. Runs with nothing to do never push out the last that did work."""
    names = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl") and name[:8].isdigit())
    paths = [os.path.join(folder, name) for name in names if name.removesuffix(".jsonl") not in going]
    if 0 < keep < len(paths) and not any(map(_has_attempts, paths[: -keep - 1 : -1])):
        if last_busy := next(filter(_has_attempts, paths[-keep - 1 :: -1]), None):
            paths.remove(last_busy)
            keep -= 1
    for path in paths[: max(0, len(paths) - keep)]:
        with suppress(OSError):
            os.unlink(path)
            os.unlink(path.removesuffix(".jsonl") + PRINTED)


def _has_attempts(path: str) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        start = file.read(_LONGEST_IDLE_LOG)
        return len(start) == _LONGEST_IDLE_LOG or b'{"event":"attempt_started"' in start
    return False


def _without_own_secrets(event: _Fields, common: Mask) -> _Fields:
    event, kind = dict(event), event["event"]
    secrets = {name: value for name, value in event.pop("secrets").items() if value not in common}
    if not secrets:
        return event
    mask = Mask({}, secrets.items())
    if "failure" in event:
        event = _with_masked_failure(mask, event)
    for key in event.keys() & _FREE_TEXT.get(kind, ()):
        event[key] = event[key] and mask.apply(event[key])
    for key in event.keys() & _FREQUENT_TEXT.get(kind, ()):
        if key == "env":  # here even a short value is known for what it is
            hidden = {name: f"\0{stand_in_name(name, value)}\0" for name, value in secrets.items()}
            event[key] = {name: hidden.get(name, value) for name, value in event[key].items()}
        elif "skipped" in event:
            event[key] = mask.apply_to_cut(event[key])
        else:
            event[key] = _hide(mask, key, event[key], mask.found_in(to_json(event[key])))
    return event


def _without_logins(item: Any, is_command: bool = False) -> Any:
    if isinstance(item, dict):
        return {key: _without_logins(value, is_command or key in ("run", "env")) for key, value in item.items()}
    if isinstance(item, list):
        return [_without_logins(value, is_command) for value in item]
    return hide_logins(item, "\0URL_SECRET*\0" if is_command else URL_SECRET) if isinstance(item, str) else item


def _with_masked_failure(mask: Mask, event: _Fields) -> _Fields:
    failure = event["failure"]
    return event | {"failure": failure | {"detail": mask.apply(failure["detail"])}} if failure.get("detail") else event


def _hide(mask: Mask, key: str, item: Any, values: list[str]) -> Any:
    if isinstance(item, str):
        return (mask.hide if key in ("text", "action") else mask.hide_exactly)(item, values)
    if isinstance(item, dict):
        return {name: _hide(mask, key, value, values) for name, value in item.items()}
    return [_hide(mask, key, word, values) for word in item]


class GraphLog:
    """Logs a run's rules and tasks in whole lists, which costs a task far less than an event of its own.

    Append to `up_to_date`, `abandoned` and `durations` as tasks are settled. `flush` takes them from there.
    """

    def __init__(self, emit: Emit) -> None:
        from pwflow.model.grouping import Grouping

        self._emit = emit
        self._grouping = Grouping()
        self._is_timed: list[bool] = []  # by the number of a rule
        self._rule_of: list[int | None] = []  # By the id of a task. None for a task with no action.
        self._totals: dict[int | None, tuple[float, int]] = {}
        """For each rule, the seconds and the number of its successes."""
        self.up_to_date: list[TaskId] = []
        self.abandoned: list[TaskId] = []
        self.durations: list[tuple[TaskId, float]] = []  # the seconds of each success

    def add(self, tasks: Sequence[TaskSpec]) -> None:
        if not tasks:
            return
        rules = self._number_rules(tasks)
        self._rule_of += rules
        needs = [task.deps for task in tasks]
        event: TasksEvent = {"event": "tasks", "first": tasks[0].id, "rules": rules, "needs": needs}
        if any(self._is_timed):
            event["expected_ms"] = [
                int(task.seconds * 1000) if rule is not None and self._is_timed[rule] else None
                for task, rule in zip(tasks, rules, strict=True)
            ]
        self._emit(event)

    def _number_rules(self, tasks: Sequence[TaskSpec]) -> list[int | None]:
        """Return each task's rule, and log the rules that are new."""
        grouping = self._grouping
        with_actions = [task for task in tasks if not (task.rule.group or task.kept)]
        families = [task.rule.family for task in with_actions]
        labels = [task.rule.name or task.rule.pattern or task.name for task in with_actions]
        numbers = grouping.add(families, labels, {task.rule.name for task in with_actions})
        examples = dict(zip(numbers, with_actions, strict=True))
        for number in range(len(self._is_timed), len(grouping.labels)):
            rule = examples[number].rule
            self._is_timed.append(rule.is_timed)
            place = "" if number in grouping.by_name else show_place(rule.place)
            label = grouping.labels[number]
            self._emit({"event": "rule", "rule": number, "label": label, "place": place, "named": label == rule.name})
        in_turn = iter(numbers)
        return [None if task.rule.group or task.kept else next(in_turn) for task in tasks]

    def flush(self) -> None:
        for task, seconds in self.durations:
            total, count = self._totals.get(self._rule_of[task], (0.0, 0))
            self._totals[self._rule_of[task]] = total + seconds, count + 1
        self.durations.clear()
        if self.up_to_date or self.abandoned:
            self._emit({"event": "tasks_settled", "up_to_date": self.up_to_date, "abandoned": self.abandoned})
            self.up_to_date, self.abandoned = [], []

    def close(self) -> None:
        """Log each rule's mean duration last, where a later run finds it without reading the rest."""
        self.flush()
        labels = self._grouping.labels
        means = {labels[rule]: round(total / n, 4) for rule, (total, n) in self._totals.items() if rule is not None}
        self._emit({"event": "rule_times", "seconds": means})


Span = tuple[int, int, str]

_SHORTEST = 6  # shorter values, such as `1` and `true`, turn up in any text by chance
_SHORTEST_SECRET = 3
_MOST_VALUES = 16
SOUNDS_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|CRED|AUTH|(^|_)(PIN|PW|PWD)$", re.IGNORECASE)
# Quoting, `repr` and decoding each change a value at these characters, and leave the parts between them alone.
_UNSTABLE = re.compile("[\0-\x1f'\"\\\\\udc80-\udcff]")
_CUT = "..."
_SET_BY_SHELL = ("PWD", "OLDPWD", "_")
"""Paths that another shell has other values for, so that they could not be put back into a command."""


class Mask:
    """Replaces the values of environment variables in a text by their names."""

    def __init__(self, environment: Mapping[str, str], of_tasks: Iterable[tuple[str, str]] = ()) -> None:
        """`of_tasks` are names and values from tasks' `env`."""
        pairs = sorted(environment.items(), key=lambda item: (item[0] in _SET_BY_SHELL, item[0]))
        pairs += [(stand_in_name(name, value), value) for name, value in of_tasks]
        self._pairs = set(pairs)
        self._names: dict[str, str] = {}
        for name, value in pairs:
            if len(value) >= (_SHORTEST_SECRET if SOUNDS_SECRET.search(name) else _SHORTEST):
                self._names.setdefault(value, name)
            for part in _UNSTABLE.split(value):
                if len(part.strip()) >= _SHORTEST:
                    self._names.setdefault(part, name)

    def __contains__(self, value: str) -> bool:
        return value in self._names and self._names[value] not in _SET_BY_SHELL

    def apply(self, text: str) -> str:
        """Masks a text that may have been cut within a value: the end of a longer one, or a start before " ..."."""
        return _replace(text, [span for value in self._names for span in _find(value, text)], self._named)

    def apply_to_cut(self, text: str) -> str:
        """Masks a piece from the middle of a longer text."""
        return self.apply(f"{_CUT}{text} {_CUT}").removeprefix(_CUT).removesuffix(" " + _CUT)

    def found_in(self, json_text: str) -> list[str]:
        """The values that occur. One search of many texts, written as JSON, spares a search of each."""
        return [value for value, escaped in self._escaped if escaped in json_text]

    def values_in(self, text: str) -> list[str]:
        values, lengths = self._by_length
        return list(filter(text.__contains__, values[: bisect(lengths, len(text))]))

    @cached_property
    def _by_length(self) -> tuple[list[str], list[int]]:
        values = sorted(self._names, key=len)
        return values, list(map(len, values))

    @cached_property
    def _escaped(self) -> list[tuple[str, str]]:
        return [(value, to_json(value)[1:-1]) for value in self._names]

    def hide(self, text: str, values: list[str]) -> str:
        """Masks a whole text that holds no other values than these."""
        return _replace(text, [span for value in values for span in _find_whole(value, text)], self._named)

    def hide_exactly(self, text: str, values: list[str]) -> str:
        """Masks a command, which may say `${NAME}` itself. So the name goes between two NULs, with `*` for a part."""
        values = [value for value in values if self._names[value] not in _SET_BY_SHELL]
        pieces = text.split("\0")  # every other one is a name that another mask has put there
        pieces[::2] = [
            _replace(piece, [span for value in values for span in _find_whole(value, piece)], self._between_nuls)
            for piece in pieces[::2]
        ]
        return "\0".join(pieces)

    def _named(self, value: str) -> str:
        return "${" + self._names[value] + "}"

    def _between_nuls(self, value: str) -> str:
        name = self._names[value]
        return f"\0{name}{'*' * ((name, value) not in self._pairs)}\0"


def plain_data(value: object, hide: Callable[[str], str], is_secret: Callable[[str], bool] = lambda name: False) -> Any:
    """A user's value as JSON can hold it. `hide` masks each text, and `is_secret` tells the keys to leave blank."""
    if isinstance(value, Mapping):
        pairs = ((str(name), item) for name, item in value.items())
        return {name: "(secret)" if is_secret(name) else plain_data(item, hide, is_secret) for name, item in pairs}
    if isinstance(value, list | tuple):
        return [plain_data(item, hide, is_secret) for item in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if value is None or is_finite or isinstance(value, int) else hide(str(value))


def stand_in_name(name: str, value: str) -> str:
    """The name under which a task's value is masked. A repeated command must not take the shell's other value."""
    return name if os.environ.get(name, value) == value else "TASK_" + name


def lasting_secrets(environments: Iterable[Mapping[str, str]]) -> list[tuple[str, str]]:
    """Of a workflow's `env` values, those to mask in all texts. The rest are masked in their own task's only."""
    values: dict[str, dict[str, None]] = {}
    for environment in environments:
        for name, value in environment.items():
            values.setdefault(name, {})[value] = None
    most = {name: _MOST_VALUES if SOUNDS_SECRET.search(name) else 1 for name in values}
    return [(name, value) for name in values if len(values[name]) <= most[name] for value in values[name]]


def _replace(text: str, spans: list[Span], stand_in: Callable[[str], str]) -> str:
    pieces, done = [], 0
    for start, end, value in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            pieces += [text[done:start], stand_in(value)]
            done = end
    return "".join(pieces) + text[done:]


def _find_whole(value: str, text: str) -> list[Span]:
    spans = []
    start = text.find(value)
    while start >= 0:
        spans.append((start, start + len(value), value))
        start = text.find(value, start + len(value))
    return spans


def _find(value: str, text: str) -> list[Span]:
    spans = _find_whole(value, text)
    first = len(_CUT) * text.startswith(_CUT)
    if size := _overlap(value, text[first:]):
        spans.append((first, first + size, value))
    if text.endswith(" " + _CUT):
        last = len(text) - len(_CUT) - 1
        if size := _overlap(text[:last], value):
            spans.append((last - size, last, value))
    return spans


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` that `right` starts with, if that is too long to be chance."""
    start = left.find(right[:_SHORTEST]) if len(right) >= _SHORTEST else -1
    while start >= 0 and not right.startswith(left[start:]):
        start = left.find(right[:_SHORTEST], start + 1)
    return len(left) - start if start >= 0 else 0
