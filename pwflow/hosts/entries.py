"""One entry of a hosts file, be it a line of text or a YAML mapping: which hosts it names, and with which keys."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from pwflow.errors import Place, PwflowError
from pwflow.hosts.other_tools import MAX_CORES_AFTER_COLON
from pwflow.hosts.ranges import check_alias, check_user, expand_names, is_ipv6
from pwflow.settings import whole_number, words
from pwflow.units import parse_size
from pwflow.yamlfile import Node

MAX_CORES = 100_000
MAX_GPUS = 1024

_OTHER_WORDS = {
    **dict.fromkeys(("slots", "slot", "cpu", "cpus", "ncpus", "count", "np"), "cores"),
    **dict.fromkeys(("username", "user_name"), "user"),
}
_FOR_MPI_ONLY = ("ifhn", "iface", "binding", "sockets", "boards", "sockets_per_board", "cores_per_socket", "schedule")

Keys = dict[str, Any]


class Entry(NamedTuple):
    """`is_bare` marks a line with one name and nothing else, which is how PBS writes a core."""

    names: list[str]
    keys: Keys
    place: Place
    is_bare: bool = False


class NotAHost(PwflowError):
    """The text has not even the shape of an entry."""


def read_line(line: str, place: Place) -> Entry:
    """`host`, `host 4`, `host:4`, `host slots=4`, or Pwrake's `host cores weight group`."""
    line = re.sub(" ?= ?", "=", line.replace(", ", ","))
    name, *rest = line.split() or [""]
    pairs = []
    if "=" in name:
        raise NotAHost(f"{name[:80]!r} is not a host name; if it is an alias, write {{name: ...}}", place)
    if re.search(r":[^\]]*$", name) and not is_ipv6(name.rpartition("@")[2]):
        name, _, cores = name.rpartition(":")
        if re.fullmatch("[0-9]{1,9}", cores) and int(cores) > MAX_CORES_AFTER_COLON:
            raise PwflowError(f"a number after ':' counts cores; write port={cores} or cores={cores}", place)
        pairs.append(("cores", cores))
    entry = named(name, {}, place)
    numbers = [word for word in rest if "=" not in word]
    for word in numbers:
        if not re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?", word) or len(numbers) > 3:
            raise NotAHost(f"expected one host and its cores, like 'node01 8', but found {line[:80]!r}", place)
    pairs += [("cores", word) for word in numbers[:1]]
    pairs += [(key.lower(), value) for key, equals, value in (word.partition("=") for word in rest) if equals]

    given: dict[str, Node] = {}
    for key, value in pairs:
        key = key.replace("-", "_")
        key = _OTHER_WORDS.get(key, key)
        if key in _FOR_MPI_ONLY:
            continue
        if key in given:
            raise PwflowError(f"this line gives '{key}' twice", place)
        given[key] = Node(value, place)
    if most := given.pop("max_slots", None):  # as in Open MPI, it stands in for a missing `slots`
        given.setdefault("cores", most)
    if not given:
        return entry._replace(is_bare=not entry.keys and "[" not in name and len(entry.names) == 1)
    return named(name, read_keys(Node(given, place)), place)


def read_mapping(node: Node) -> Entry:
    """`{name: gpu1, cores: 8}`."""
    fields = node.fields(("name", *HOST_KEYS), "host key")
    name = fields.pop("name", None)
    if name is None or name.value == "":
        raise node.error("this host has no 'name'")
    return named(name.text("name"), read_keys(Node(fields, node.place)), name.place)


def named(pattern: str, keys: Keys, place: Place) -> Entry:
    """The entry for `pattern`, which may have ranges and a `user@`."""
    user, at, pattern = pattern.strip().rpartition("@")
    try:
        if at and keys.get("user", user) != user:
            raise PwflowError(f"two users are given: '{user}' and '{keys['user']}'", place)
        return Entry(expand_names(pattern), {**keys, "user": check_user(user)} if at else keys, place)
    except ValueError as error:
        raise (PwflowError if "limit" in str(error) or "[" in pattern else NotAHost)(str(error), place) from None


def read_keys(node: Node) -> Keys:
    """The checked values of a mapping of host keys. An empty one is None, which undoes a default."""
    keys: Keys = {}
    for key, field in node.fields(HOST_KEYS, "host key").items():
        if key not in ("labels", "python"):
            field.text(key)
        try:
            keys[key] = None if field.is_null else HOST_KEYS[key](field.plain())
        except ValueError as error:
            raise field.error(f"{key}: {error}") from None
    return keys


def _cores(value: str) -> int:
    if re.fullmatch("0+|-[0-9]+", value):
        raise ValueError(f"a host cannot have {value} cores; leave the number out to use all that it has")
    return whole_number(value, 1, MAX_CORES)


def _memory(value: str) -> int:
    if (size := parse_size(value)) < 1 << 20:
        raise ValueError(f"{value!r} is less than a megabyte; give a unit, as in '256G'")
    return size


def _python(value: object) -> str:
    """The command as shell words, so that a path with spaces is quoted."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        value = shlex.join(value)
    if not isinstance(value, str) or not value.strip().isprintable() or not shlex.split(value):
        raise ValueError("give a program, or several words on one line, like 'env X=1 python3'")
    return value.strip()


def _folder(value: str) -> str:
    if not value or "\0" in value:
        raise ValueError(f"{value!r} is not the path of a folder")
    return value


def gateway_name(value: str) -> str | None:
    """None for `localhost`, whose branch is the master's own."""
    name = check_alias(value.strip())
    return None if name == "localhost" else name


HOST_KEYS: dict[str, Callable[[Any], object]] = {
    "cores": _cores,
    "mem": _memory,
    "gpus": lambda value: whole_number(value, 0, MAX_GPUS),
    "labels": lambda value: frozenset(words(value)),
    "user": lambda value: check_user(value.strip()),
    "port": lambda value: whole_number(value, 1, 65535),
    "python": _python,
    "workdir": _folder,
    "branch": gateway_name,
}
