"""What a task asks of a host, and the readers that check the values of its properties for any front end."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pwflow.config.settings import Override, switch
from pwflow.config.units import parse_duration, parse_size
from pwflow.errors import suggest

CORE = 1000
"""Cores are counted in thousandths, so that fractions add up exactly."""
PROXY_IMAGE = "a proxy"
"""The `image` of a task that a service runs, and for which a process on the master's machine stands."""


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
    image: str = ""
    """The image of its container. A host that is a container itself has `images`, and takes only tasks with those."""
    most_cores: int = 0
    """For `cores=(low, high)`, the high end. `cores` is the low one."""

    def share(self, rank: int) -> Request:
        """What one member of a multi-node task asks of its host."""
        own = self.first if self.first and not rank else self
        return own._replace(uses=() if rank else self.uses, time=self.time, nodes=self.nodes, first=None)


def core_range(cores: int | tuple[int, int]) -> tuple[int, int]:
    """`Request.cores` and `Request.most_cores` for a value of the property `cores`."""
    return cores if isinstance(cores, tuple) else (cores, 0)


def whole_cores(thousandths: int) -> int:
    """Cores as a task is told them: rounded up."""
    return -(-thousandths // CORE)


def whole_mib(size: int) -> int:
    return -(-size >> 20)


# What other workflow tools call a property, for the hint in a message.
OTHER_TOOLS_NAMES = {"threads": "cores", "ncore": "cores", "cpus": "cores", "mem_mb": "mem", "memory": "mem"}
OTHER_TOOLS_NAMES |= {"runtime": "time", "shell": "run", "protected": "keep", "envmodules": "setup"}
OTHER_TOOLS_NAMES |= {"conda": "software", "singularity": "container", "image": "container"}
_OF_FIRST = ("cores", "mem", "gpus", "exclusive", "allow", "deny", "labels", "local", "run")


def read_property(name: str, value: object) -> Any:
    """Check a property's value and bring it to its normal form. Raises ValueError for a mistake."""
    try:
        return READERS[name](value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


_SWITCHES = ("exclusive", "reserve", "local", "steal")
_LISTS = ("allow", "deny", "labels")
RESOURCES = ("cores", "mem", "gpus", "uses", "retry", "timeout", "time", "priority", *_SWITCHES, *_LISTS)
"""The properties that say where and when a task runs, and never what it makes."""


def read_resource(name: str, text: str | None, others: tuple[str, ...] = ()) -> Any:
    """`read_property` for a resource that is given as text. None is for a switch that is only named.

    `others` are the further names that the caller reads itself.
    """
    if name not in (known := RESOURCES + others):
        hint = suggest(OTHER_TOOLS_NAMES.get(name, name), known) or f"; those are {', '.join(known)}"
        raise ValueError(f"'{name}' is not a property that can be set here{hint}")
    if name in _SWITCHES and text != "":
        return switch(text or "true")
    if text is None or not (text or name in _LISTS):
        raise ValueError(f"'{name}' needs a value: write {name}=VALUE")
    items = [item.strip(" '\"") for item in text.strip("[]" if text[:1] == "[" else "").split(",") if item]
    if name == "uses":
        return read_property(name, {limit: units or 1 for limit, _, units in (item.partition(":") for item in items)})
    return read_property(name, items if name in _LISTS else text)


def read_override(override: Override) -> Any:
    try:
        return read_resource(override.key, override.text)
    except ValueError as error:
        raise override.error(f"for '{override.rule}', {error}") from None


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


def _cores(value: object) -> int | tuple[int, int]:
    if isinstance(value, str) and (ends := re.fullmatch(r"[(\[]?([\d.]*\d) *(?:-|,|\.\.) *([\d.]+)[)\]]?", value)):
        value = ends.groups()
    if not isinstance(value, list | tuple):
        return _thousandths(value)
    if len(value) != 2 or not 0 < (low := _thousandths(value[0])) <= (high := _thousandths(value[1])):
        raise ValueError(f"{value!r} is not a range from a low number above 0 to a high one, like (2, 16)")
    return (low, high) if low < high else low


def _thousandths(value: object) -> int:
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
        if name == "cores" and value is not None and isinstance(_cores(value), tuple):
            raise ValueError("cores must be one number, and no range")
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


def _vertex(value: object) -> object:
    from pwflow.config.vertex import read_options

    return None if value is False else read_options(value)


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
    "log": lambda value: os.path.expanduser(_text(value)),
    "temp": lambda value: _flag(value) if value in (True, False) else _words(value),
    "env": _environment,
    "setup": lambda value: "\n".join(_words(value)),
    "software": _software,
    "container": _container,
    "vertex": _vertex,
    "caches": _caches,
    "desc": _text,
    "name": _rule_name,
    "args": _names,
    **dict.fromkeys(("allow", "deny", "labels", "untracked"), _words),
    **dict.fromkeys(("exclusive", "reserve", "local", "steal", "keep", "atomic", "replicas"), _flag),
    "cache": _flag,
}
