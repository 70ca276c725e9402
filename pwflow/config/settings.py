"""The settings of a run, their defaults, and the checks that flags, `pwflow.yml` and programs all go through."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.config.units import parse_duration, parse_size
from pwflow.errors import Place, PwflowError, suggest
from pwflow.remote.machine import ENGINES

if TYPE_CHECKING:
    from pwflow.config.containers import ContainerRule
    from pwflow.config.yamlfile import Node

WORKFLOW_FILES = ("Workflowfile", "Workflowfile.py")
SETTINGS_FILES = ("pwflow.yml", "pwflow.yaml")


class Override(NamedTuple):
    """One property of one rule, from `rules:` or `--set`. Its value is text, as `--set` has it."""

    rule: str
    key: str
    text: str
    place: Place | None = None
    origin: str = ""  # for --show-config; empty for the command line

    @staticmethod
    def of(rule: object, key: object, value: object) -> Override:
        if isinstance(value, Mapping):
            value = [f"{name}:{units}" for name, units in value.items()]
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return Override(str(rule), str(key).strip().lower(), ",".join(map(str, items)).strip())

    def error(self, message: str) -> PwflowError:
        return PwflowError(f"{'rules' if self.place else '--set'}: {message}", self.place)


def _overrides(value: object) -> tuple[Override, ...]:
    """From `rule.key=value`, or a dict of dicts. Of two for one property the last holds. Raises ValueError."""
    found: list[Override] = []
    for item in value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Override):
            found.append(item)
        elif isinstance(item, tuple) and isinstance(item[-1], Mapping):
            found += [Override.of(item[0], *pair) for pair in item[-1].items()]
        elif isinstance(item, str) and (parts := re.fullmatch(r"(?s)(.+)\.([A-Za-z_]+)=(.*)", item)):
            found.append(Override.of(*parts.groups()))
        else:
            raise ValueError(f"{item!r} is not a rule with a resource, like align.mem=64G")
    return tuple({override[:2]: override for override in found}.values())


class Settings(NamedTuple):
    file: str | None = None
    jobs: int | None = None
    hosts: str | None = None
    retry: int | None = None
    host_failures: int = 2
    failed_target: str = "rename"
    on_failure: str = "wait"
    heartbeat: float = 15.0
    grace: float = 10.0
    linger: float = 86400.0
    connect_timeout: float = 60.0
    launches: int = 32
    launcher: str | None = None
    listen: bool = False
    listen_on: str | None = None
    file_wait: float = 60.0
    queue: str = "critical"
    affinity: bool = True
    steal: bool = True
    partition: bool = False
    speculate: str | None = None
    limit: tuple[tuple[str, int], ...] = ()
    rules: tuple[Override, ...] = ()
    hash_limit: int = 1 << 20
    pass_env: tuple[str, ...] | None = None
    software: str | None = None
    software_dir: str | None = None
    software_cache: str | None = None
    container_engine: str | None = None
    container_rules: tuple[ContainerRule, ...] = ()
    cache: str | None = None
    archive: str | None = None
    archive_outputs: tuple[str, ...] = ()
    trial: str | None = None
    ask_over: float = 3600.0
    keep_runs: int = 20
    silent: bool = False
    yes: bool = False
    # Only the command has these two. A program reads no pwflow.yml, and gives its params to `Workflow`.
    profile: str | None = None
    params: tuple[tuple[str, Node | str], ...] = ()


def make_settings(**values: object) -> Settings:
    """Check and convert the given settings. None stands for the default; `jobs` may name a hosts file."""
    checked: dict[str, Any] = {}
    for given, value in values.items():
        if given not in _CONVERTERS:
            raise PwflowError(f"unknown setting '{given}'{suggest(given, _CONVERTERS)}")
        if value is None:
            continue
        try:
            name, value = convert_setting(given, value)
        except ValueError as error:
            raise PwflowError(f"{given}: {error}") from None
        if name in ("jobs", "hosts") and checked.keys() & {"jobs", "hosts"}:
            raise PwflowError("give 'jobs' or 'hosts', not both: a hosts file says how many cores each host has")
        checked[name] = value
    return Settings(**checked)


def convert_setting(name: str, value: object) -> tuple[str, object]:
    """The field of `Settings` that a value belongs in, and the converted value. Raises ValueError."""
    if name == "jobs" and (isinstance(value, os.PathLike) or (isinstance(value, str) and names_hosts_file(value))):
        name = "hosts"
    return name, _CONVERTERS[name](value)


def names_hosts_file(word: str, directory: str = "") -> bool:
    """Whether `-j` takes this word as a hosts file."""
    if word.lower().endswith((".yml", ".yaml")):
        return True
    path = os.path.join(directory, os.path.expanduser(word))
    return os.path.basename(word).startswith("hosts") and os.path.isfile(path)


def whole_number(value: object, least: int, most: int = 10**9) -> int:
    """An integer from a number or its text (`4`, `"04"`, `4.0`), never from a boolean."""
    found = re.fullmatch(r"([-+]?[0-9]{1,30})(?:\.0*)?", str(value).strip())
    if not found or int(found[1]) < least:
        raise ValueError(f"{value!r} is not a whole number of {least} or more")
    if int(found[1]) > most:
        raise ValueError(f"{value!r} is over the limit of {most:,}")
    return int(found[1])


def words(value: object) -> tuple[str, ...]:
    """The words in a list, or in one text with commas or spaces between them."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{value!r} is not a list of words")
    return tuple(dict.fromkeys(word for item in items for word in item.replace(",", " ").split()))


def _path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError(f"{value!r} is not the path of a file")
    return os.path.expanduser(path)


def positive_duration(value: object) -> float:
    if (seconds := parse_duration(value)) == 0:
        raise ValueError("it must be longer than 0 seconds")
    return seconds


def one_of(choices: tuple[str, ...], value: object, advice: str = "") -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in choices:
        raise ValueError(f"{value!r:.80} is not one of {', '.join(choices)}{suggest(word[:80], choices) or advice}")
    return word


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "y", "1", "false", "no", "off", "n", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "on", "y", "1")


def _limits(value: object) -> tuple[tuple[str, int], ...]:
    items = list(value.items()) if isinstance(value, Mapping) else value
    limits = {}
    for item in items if isinstance(items, list | tuple) else words(items):
        pair = item.split("=") if isinstance(item, str) else item
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str) or not pair[0].strip():
            raise ValueError(f"{item!r} is not a name with its units, like licence=4")
        try:
            limits[pair[0].strip()] = whole_number(pair[1], 1)
        except ValueError as error:
            raise ValueError(f"for '{pair[0]}', {error}") from None
    return tuple(sorted(limits.items()))


def _address(value: object) -> str:
    """Returns ADDRESS:PORT, where port 0 stands for any free port."""
    text = str(value).strip()
    found = re.fullmatch(r"([\w.-]*|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?", ":" * text.isdigit() + text, re.ASCII)
    if not text or not found or type(value) not in (str, int) or int(found[2] or 0) > 65535:
        raise ValueError(f"{value!r} is not an address, a port, or both, as in 10.0.0.1:7000")
    return f"{found[1] or '0.0.0.0'}:{found[2] or 0}"


def _variable_names(value: object) -> tuple[str, ...]:
    names = words(value)
    for name in names:
        if "=" in name:  # the value may be a secret, so it is not repeated
            raise ValueError(f"give the name '{name.partition('=')[0]}' alone; its value comes from the environment")
    return names


SPECULATION = r"(?i)late|learned(:.+)?|small:.*|none"


def _speculation(value: object) -> str | None:
    """Returns `late`, `small:` and seconds, or `learned` with or without `:` and a path."""
    text = str(value).strip()
    if not re.fullmatch(SPECULATION, text):
        try:
            return "late" if switch(text) else None
        except ValueError:
            raise ValueError(f"{value!r} is not one of late, small:SECONDS, learned, learned:FILE and none") from None
    kind, colon, rest = text.partition(":")
    kind = kind.lower()
    return None if kind == "none" else kind + colon + (f"{positive_duration(rest):.12g}" if kind == "small" else rest)


def _path_on_hosts(value: object) -> str:
    """Checks a path but leaves it unexpanded, since each host fills in its own home and variables."""
    _path(value)
    return str(value)


def _container_rules(value: object) -> tuple[ContainerRule, ...]:
    from pwflow.config.containers import read_rules

    return read_rules(value)


def _patterns(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_path, value if isinstance(value, list | tuple) else [value])))


def _heartbeat(value: object) -> float:
    if (seconds := positive_duration(value)) < 0.05:
        raise ValueError(f"{value} is too short for any host to answer; the least is 0.05 seconds")
    return seconds


def _trial(value: object) -> str:
    if isinstance(value, bool) or not re.fullmatch(r"\w[\w.,+=-]{0,99}", str(value)):
        raise ValueError(f"{value!r} cannot name a folder; use up to 100 letters, digits and . , + = - _")
    return str(value)


CHOICES = {
    "container_engine": ENGINES,
    "failed_target": ("rename", "delete", "leave"),
    "on_failure": ("wait", "kill", "continue"),
    "launcher": ("ssh", "srun", "qrsh", "mpirun"),
    "queue": ("critical", "lifo", "fifo", "lifo-hrf"),
}
_CONVERTERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("file", "hosts", "software", "software_cache", "cache", "archive"), _path),
    **dict.fromkeys(("jobs", "launches", "keep_runs"), lambda value: whole_number(value, 1)),
    **dict.fromkeys(("retry", "host_failures"), lambda value: whole_number(value, 0)),
    "heartbeat": _heartbeat,
    "connect_timeout": positive_duration,
    **dict.fromkeys(("grace", "linger", "file_wait", "ask_over"), parse_duration),
    **dict.fromkeys(("listen", "affinity", "steal", "partition", "silent", "yes"), switch),
    **{name: partial(one_of, choices) for name, choices in CHOICES.items()},
    "listen_on": _address,
    "speculate": _speculation,
    "limit": _limits,
    "rules": _overrides,
    "hash_limit": parse_size,
    "pass_env": _variable_names,
    "software_dir": _path_on_hosts,
    "container_rules": _container_rules,
    "archive_outputs": _patterns,
    "trial": _trial,
}
