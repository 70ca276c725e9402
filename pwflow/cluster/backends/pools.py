"""The `slurm` and `batch` sections of a hosts file."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pwflow.cluster.host_entries import Keys, check_name, read_keys
from pwflow.cluster.spec import HostSpec, PoolSpec
from pwflow.config.settings import Settings, whole_number
from pwflow.config.units import parse_duration, show_duration
from pwflow.config.yamlfile import Node
from pwflow.errors import PwflowError, suggest

PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")

_TIME_TO_LEAVE = 5.0
_OF_A_HOST = ("cores", "mem", "gpus", "labels", "workdir")
_OF_ANY_POOL = ("name", "time", "max_jobs", "idle", *_OF_A_HOST)
_KEYS = {
    "slurm": (*_OF_ANY_POOL, "python", "nodes", "partition", "account", "options"),
    "batch": (*_OF_ANY_POOL, "submit", "cancel", "status", "id_pattern", "setup", "pwflow"),
}
_KEY_BEHIND = {"cores": "cores", "mem_mb": "mem", "gpus": "gpus", "time": "time", "minutes": "time"}
_OURS = re.compile(r"(--(job-name|output|error|chdir|array|wrap|wait|clusters?|test-only)(=|$)|-[JoeDaWM])")


def margin(settings: Settings) -> float:
    """How long before a job's end its tasks are stopped."""
    return settings.grace + _TIME_TO_LEAVE


def check_times(pools: Iterable[PoolSpec], settings: Settings) -> None:
    for pool in pools:
        if pool.time is not None and pool.time <= margin(settings):
            raise PwflowError(
                f"a time of {show_duration(pool.time)} leaves none for tasks, which are stopped "
                f"{show_duration(margin(settings))} before the end; ask for more, or lower --grace",
                pool.shape.place,
            )


def read_pools(sections: dict[str, Node], defaults: Keys) -> tuple[PoolSpec, ...]:
    pools: dict[str, PoolSpec] = {}
    for pool in _each_pool(sections, defaults):
        if pools.setdefault(pool.shape.name, pool) is not pool:
            raise PwflowError(f"two pools are named '{pool.shape.name}'", pool.shape.place)
    return tuple(pools.values())


def _each_pool(sections: dict[str, Node], defaults: Keys) -> Iterator[PoolSpec]:
    for kind, section in sections.items():
        if kind in _KEYS and not section.is_null:
            nodes = section.value if isinstance(section.value, list) else [section]
            for number, node in enumerate(nodes, 1):
                yield _read_pool(kind, node, f"{kind}-{number}" if len(nodes) > 1 else kind, defaults)


def _read_pool(kind: str, node: Node, name: str, defaults: Keys) -> PoolSpec:
    fields = node.fields(_KEYS[kind], f"key of a {kind} pool")
    own = {key: fields.pop(key) for key in (*_OF_A_HOST, "python") if key in fields}
    keys = {key: value for key, value in defaults.items() if key in _KEYS[kind]} | read_keys(Node(own, node.place))
    values: dict[str, Any] = {}
    for key, field in fields.items():
        try:
            if not field.is_null:
                value = field.plain() if key in ("options", "setup") else field.text(key).strip()
                values[key] = _CONVERTERS.get(key, _text)(value)
        except ValueError as error:
            raise field.error(f"{key}: {error}") from None
    given = {key: value for key, value in keys.items() if value is not None}
    pool = PoolSpec(kind, HostSpec(values.pop("name", name), place=node.place, **given), **values)
    if kind == "batch":
        _check_commands(pool, fields, given.keys() | values.keys())
    elif pool.time is not None:
        pool = pool._replace(time=-(-pool.time // 60) * 60)  # as Slurm rounds it
    if pool.shape.gpus is None and "gpu" not in " ".join([*pool.options, pool.submit]).lower():
        pool = pool._replace(shape=pool.shape._replace(gpus=0))  # a job that asks for none gets none
    return pool


def _check_commands(pool: PoolSpec, fields: dict[str, Node], given: set[str]) -> None:
    for key in ("submit", "cancel"):
        if key not in given:
            raise PwflowError(f"a batch pool needs a '{key}' command", pool.shape.place)
    for key in sorted(given & {"submit", "cancel", "status"}):
        known = ("script", "name", *_KEY_BEHIND) if key == "submit" else ("id",)
        used = PLACEHOLDER.findall(getattr(pool, key))
        for word in used:
            if word not in known:
                hint = suggest(word, known) or f" (known: {', '.join(known)})"
                raise fields[key].error(f"{key}: unknown placeholder {{{word}}}{hint}")
            if word in _KEY_BEHIND and _KEY_BEHIND[word] not in given:
                raise fields[key].error(f"{key}: {{{word}}} needs the pool's '{_KEY_BEHIND[word]}'")
        if key != "submit" and not used:
            raise fields[key].error(f"{key}: the command must name the job, as {{id}}")


def _time(text: str) -> float:
    if re.fullmatch(r"[0-9.]+|[0-9]+:[0-9]+", text):  # schedulers disagree on what these mean
        raise ValueError(f"{text!r} has no unit; write it like '30m', '4h' or '1:30:00'")
    days = re.fullmatch(r"([0-9]{1,4})-([0-9]+:[0-9]+:[0-9]+)", text)
    return int(days[1]) * 86400 + parse_duration(days[2]) if days else parse_duration(text)


def _text(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("it is empty")
    return text


def _lines(value: object) -> str:
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError("give shell lines, as one text or a list")
    return "\n".join(lines)


def option_words(value: object) -> tuple[str, ...]:
    """A list of words, or one text that is split as a shell would."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError("give a list of words, like [--qos=long, --exclusive]")
    if words and not words[0].startswith("-"):
        raise ValueError(f"{words[0][:80]!r} is not an option")
    return tuple(part for word in words for part in (shlex.split(word) if re.match(r"-[\w-]+ ", word) else [word]))


def _sbatch_options(value: object) -> tuple[str, ...]:
    words = option_words(value)
    for word in words:
        if _OURS.match(word):
            raise ValueError(f"{word[:80]} cannot be used, since pwflow has to name, find and cancel its jobs")
    return words


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "name": check_name,
    "time": _time,
    "max_jobs": lambda value: whole_number(value, 1, 2000),
    "nodes": lambda value: whole_number(value, 1, 10_000),
    "idle": parse_duration,
    "options": _sbatch_options,
    "id_pattern": _pattern,
    "setup": _lines,
}
