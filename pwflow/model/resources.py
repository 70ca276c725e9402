"""What a task asks of a host, and the readers that check the values of its properties for any front end."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pwflow.config.units import parse_duration, parse_size
from pwflow.errors import suggest

CORE = 1000
"""Cores are counted in thousandths, so that fractions add up exactly."""


class Request(NamedTuple):
    """The resources and the kind of host that an attempt needs."""

    cores: int = CORE
    """Zero or less counts back from the host's total."""
    mem: int = 0
    gpus: int = 0
    uses: tuple[tuple[str, int], ...] = ()
    exclusive: bool = False
    reserve: bool = False
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    labels: frozenset[str] = frozenset()
    local: bool = False
    time: float = 0
    """The seconds that its host must have left."""
    resumes: bool = False
    """True if the task has a checkpoint, so that its time need not fit."""
    nodes: int = 1
    """The number of hosts on each of which it takes all this. Units of named limits are taken only once."""
    first: Request | None = None
    """The request for the first of those hosts, if that differs."""
    only: tuple[int, ...] = ()
    """The ids of the hosts that have its inputs, if it may not be stolen from those. The scheduler sets this."""
    software_env: str = ""
    """The name of the software environment that it needs, which a host may still be building."""

    def share(self, rank: int) -> Request:
        """What one member of a multi-node task asks of its host."""
        own = self.first if self.first and not rank else self
        return own._replace(uses=() if rank else self.uses, time=self.time, nodes=self.nodes, first=None)


def whole_cores(thousandths: int) -> int:
    """Cores as a task is told them: rounded up."""
    return -(-thousandths // CORE)


def whole_mib(size: int) -> int:
    return -(-size >> 20)


_OF_FIRST = ("cores", "mem", "gpus", "exclusive", "allow", "deny", "labels", "local", "run")


def read_property(name: str, value: object) -> Any:
    """Check a property's value and bring it to its normal form. Raises ValueError for a mistake."""
    try:
        return READERS[name](value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError(f"{value!r} is not a number")
    return number


def _count(value: object) -> int:
    number = _number(value)
    if number < 0 or number % 1:
        raise ValueError(f"{value!r} is not a whole number of 0 or more")
    return int(number)


def _nodes(value: object) -> int:
    if not (number := _count(value)):
        raise ValueError("it must be 1 or more")
    return number


def _cores(value: object) -> int:
    number = _number(value)
    return max(1, math.floor(number * CORE + 1e-6)) if number > 0 else round(number * CORE)


def _memory(value: object) -> int:
    size = parse_size(value)
    if 0 < size < 1 << 20 and str(value)[-1].isdigit():
        raise ValueError(f"{value} would be bytes; give a unit, as in '{value}M'")
    return size


def _timeout(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise ValueError("it must be more than 0; leave it out for no limit")
    return seconds


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{value!r} is not True or False")
    return bool(value)


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError(f"{value!r} is not text")
    return text


def _rule_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.+-]*", value):
        raise ValueError(f"{value!r} cannot name a rule; use letters, digits and . + - _")
    return value


def _words(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value)) if isinstance(value, list | tuple | set | frozenset) else (_text(value),)


def _names(value: object) -> tuple[str, ...]:
    names = _words(value)
    if not all(name.isidentifier() for name in names) or len(set(names)) < len(names):
        raise ValueError(f"{value!r} is not a list of distinct names")
    return names


def _dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{value!r} is not a dict with names as its keys")
    return dict(value)


def _environment(value: object) -> dict[str, str]:
    variables = _dict(value)
    for name in variables:
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a variable")
    return {name: str(text) if isinstance(text, int | float) else _text(text) for name, text in variables.items()}


def _first(given: dict[str, Any]) -> dict[str, Any]:
    """Read `first`, the properties that a multi-node task has on its first host."""
    for name, value in given.items():
        if name not in _OF_FIRST:
            raise ValueError(f"it has no key '{name}'{suggest(name, _OF_FIRST)}; the keys are {', '.join(_OF_FIRST)}")
        if name == "run" and not (isinstance(value, str) and value.strip()):
            raise ValueError(f"run must be a command, not {value!r}")
    return {
        name: value if name == "run" else read_property(name, value)
        for name, value in given.items()
        if value is not None
    }


def _software(value: object) -> str | bool:
    if value is not False and not (isinstance(value, str | os.PathLike) and _text(value)):
        raise ValueError(f"{value!r} is not the path of a file or folder, or False for none")
    return value is not False and _text(value)


def _container(value: object) -> object:
    from pwflow.config.containers import read_container

    return value is not False and read_container(value)


def _caches(value: object) -> tuple[tuple[str, str], ...]:
    caches = {name: _text(path) for name, path in _dict(value).items()}
    for name, path in caches.items():
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise ValueError(f"{name!r} cannot be a name; use letters, digits and . - _")
        if os.path.normpath(path) in (".", "..", "~", "/"):
            raise ValueError(f"{path!r} holds more than a cache; give '{name}' a folder of its own")
    return tuple(sorted(caches.items()))


READERS: dict[str, Callable[[Any], Any]] = {
    "params": lambda value: value if callable(value) else _dict(value),
    "needs": lambda value: value,
    "after": lambda value: value,
    "cores": _cores,
    "mem": _memory,
    "gpus": _count,
    "time": parse_duration,
    "timeout": _timeout,
    "uses": lambda value: tuple(sorted((name, _count(units)) for name, units in _dict(value).items())),
    "nodes": _nodes,
    "first": lambda value: _first(_dict(value)),
    "retry": _count,
    "priority": _number,
    "checkpoint": lambda value: os.path.expanduser(_text(value)),
    "env": _environment,
    "setup": lambda value: "\n".join(_words(value)),
    "software": _software,
    "container": _container,
    "caches": _caches,
    "desc": _text,
    "name": _rule_name,
    "args": _names,
    **dict.fromkeys(("allow", "deny", "labels", "untracked"), _words),
    **dict.fromkeys(("exclusive", "reserve", "local", "steal", "temp", "keep", "atomic", "replicas"), _flag),
}
