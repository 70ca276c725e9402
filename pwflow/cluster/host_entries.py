"""Host entries: checks names and keys, expands ranges, and merges the entries of a file into one spec for each host.

A name that has passed these checks is safe as an argument of ssh or of a shell. The checks of single values raise
ValueError, and functions that know the place raise PwflowError.
"""

from __future__ import annotations

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pwflow.cluster.spec import HostSpec
from pwflow.config.settings import whole_number, words
from pwflow.config.units import parse_size
from pwflow.config.yamlfile import Node
from pwflow.errors import Place, PwflowError

MAX_HOSTS = 100_000
MAX_MENTIONS = 1_000_000
MAX_CORES_AFTER_COLON = 1024  # a larger number is a port
MAX_CORES = 100_000
MAX_GPUS = 1024

_OTHER_WORDS = {
    **dict.fromkeys(("slots", "slot", "cpu", "cpus", "ncpus", "count", "np"), "cores"),
    **dict.fromkeys(("username", "user_name"), "user"),
}
_FOR_MPI_ONLY = ("ifhn", "iface", "binding", "sockets", "boards", "sockets_per_board", "cores_per_socket", "schedule")
_LOGIN_KEYS = ("user", "port", "python", "workdir")
_MAX_NAME = 253
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# ssh takes more, but that would be a pattern to it, or syntax to the shell that runs a ProxyCommand.
_ALIAS = re.compile(r"\w[\w.+%=~^!#:/-]*")
_USER = re.compile(r"\w[\w.@+%=~^!#:/\\-]{0,255}(?<!\\)")
_GROUP = re.compile(r"\[\[([^\[\]]*)\]\]|\[([^\[\]]*)\]")
_MEMBER = re.compile(r"(?:\[[^\]]*\]?|[^,\[])+")


def check_name(name: str) -> str:
    """Checks a machine's own name, which allows fewer signs than an alias."""
    if not _NAME.fullmatch(checked := check_alias(name)) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits, '.', '_' and '-' (not '-' or '.' first)")
    return checked


def check_alias(name: str) -> str:
    """Checks a name that is given to ssh."""
    if len(name) > _MAX_NAME:
        raise ValueError(f"the host name '{name[:20]}...' is longer than the limit of {_MAX_NAME} characters")
    if not _ALIAS.fullmatch(name) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits and, after the first, any of ._-+%=~^!#:/")
    return "localhost" if name.lower() == "localhost" else name


def check_user(user: str) -> str:
    if not _USER.fullmatch(user):
        advice = "use letters, digits and, after the first, signs such as ._-+@"
        raise ValueError(f"{user[:80]!r} is not a user name: {advice}")
    return user


def is_ipv6(name: str) -> bool:
    if name.count(":") < 2 or not re.fullmatch(r"[0-9A-Fa-f:.]+(%\w+)?", name):
        return False
    import ipaddress

    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return True


def expand_names(pattern: str) -> list[str]:
    """The names in `node[01-16]`, `n[1-3,7]`, `r[a-c]n[1-2]`, Pwrake's `n[[01-16]]`, or several with commas between."""
    members = [member.strip() for member in _MEMBER.findall(pattern)] or [pattern]
    names: list[str] = []
    for member in members:
        if len(members) > 1 and member.isdigit():
            raise ValueError(f"is '{member}' a host or a number of cores? Put a space, not a comma, before cores")
        names += map(check_alias, _expand(member, MAX_HOSTS - len(names)))
    return names


def _expand(pattern: str, room: int) -> list[str]:
    pieces = _GROUP.split(pattern)  # text, then a double or a single group, then text again
    if any("[" in text or "]" in text for text in pieces[::3]):
        raise ValueError(f"the brackets in {pattern[:80]!r} do not pair up; write a range like node[01-16]")
    choices = [[pieces[0]]]
    total = 1
    for double, single, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        values: list[str] = []
        for part in (double or single or "").split(","):
            numbers, form = _span(part.strip())
            if total * (len(values) + numbers.stop - numbers.start) > room:
                raise ValueError(f"{pattern[:80]!r} expands to more than the limit of {MAX_HOSTS:,} hosts")
            values += (format(number, form) for number in numbers)
        total *= len(values)
        choices += values, [text]
    check_alias("".join(values[-1] for values in choices))  # before a long name is built many times over
    return ["".join(parts) for parts in itertools.product(*choices)]


def _span(part: str) -> tuple[range, str]:
    """The numbers in `01-16`, Ansible's `01:16`, `7` or `a-d`, and the format that writes one."""
    if found := re.fullmatch(r"([0-9]{1,20})(?: *[-:] *([0-9]{1,20}))?", part):
        first, last, form = int(found[1]), int(found[2] or found[1]), f"0{len(found[1])}d"
    elif re.fullmatch(r"[a-z]([-:][a-z])?|[A-Z]([-:][A-Z])?", part):
        first, last, form = ord(part[0]), ord(part[-1]), "c"
    else:
        raise ValueError(f"[{part[:80]}] is not a range; write it like [01-16], [1-3,7] or [a-d]")
    if first > last:
        raise ValueError(f"the range [{part}] runs backwards")
    return range(first, last + 1), form


Keys = dict[str, Any]


class Entry(NamedTuple):
    """Hosts that one line or mapping names. `is_bare` marks a line with one name alone, as PBS writes a core."""

    names: list[str]
    keys: Keys
    place: Place
    is_bare: bool = False


class NotAHost(PwflowError):
    """The text does not look like a host entry at all, so the file may not be a hosts file."""


def read_line(line: str, place: Place) -> Entry:
    """Reads `host`, `host 4`, `host:4`, `host slots=4`, or Pwrake's `host cores weight group`."""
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
    entry = entry_for(name, {}, place)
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
    return entry_for(name, read_keys(Node(given, place)), place)


def read_mapping(node: Node) -> Entry:
    """Reads `{name: gpu1, cores: 8}`."""
    fields = node.fields(("name", *HOST_KEYS), "host key")
    name = fields.pop("name", None)
    if name is None or name.value == "":
        raise node.error("this host has no 'name'")
    return entry_for(name.text("name"), read_keys(Node(fields, node.place)), name.place)


def entry_for(pattern: str, keys: Keys, place: Place) -> Entry:
    """The entry for `pattern`, which may have ranges and a `user@`."""
    user, at, pattern = pattern.strip().rpartition("@")
    try:
        if at and keys.get("user", user) != user:
            raise PwflowError(f"two users are given: '{user}' and '{keys['user']}'", place)
        return Entry(expand_names(pattern), {**keys, "user": check_user(user)} if at else keys, place)
    except ValueError as error:
        raise (PwflowError if "limit" in str(error) or "[" in pattern else NotAHost)(str(error), place) from None


def read_keys(node: Node) -> Keys:
    """The checked values of a mapping of host keys. An empty value is None, which undoes a default."""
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


def _gateway_name(value: str) -> str | None:
    """Returns None for `localhost`, whose branch is the master's own."""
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
    "scratch": _folder,
    "branch": _gateway_name,
}


class _MergedHost:
    """The entries of one host so far. Their cores add up, their labels join, and their other keys must agree."""

    __slots__ = ("name", "place", "keys", "places")

    def __init__(self, name: str, place: Place) -> None:
        self.name = name
        self.place = place
        self.keys: Keys = {}
        self.places: dict[str, Place] = {}

    def add(self, entry: Entry) -> None:
        for key, value in entry.keys.items():
            earlier = self.keys.get(key)
            if key not in self.keys:
                self.keys[key], self.places[key] = value, entry.place
            elif key == "cores":
                self.keys[key] = (earlier or 0) + (value or 0) or None
            elif key == "labels":
                self.keys[key] = (earlier or frozenset()) | (value or frozenset())
            elif earlier != value:
                values = f"{_show(value)} here, but {_show(earlier)} on line {self.places[key][1]}"
                raise PwflowError(f"host '{self.name}' has {key} {values}", entry.place)

    def spec(self, defaults: Keys) -> HostSpec:
        if self.name == "localhost":  # a default for logging in elsewhere must not send it through SSH
            defaults = {key: value for key, value in defaults.items() if key not in ("user", "port", "branch")}
        keys = {key: value for key, value in (defaults | self.keys).items() if value is not None}
        if keys.get("branch", "").lower() == self.name.lower():  # a gateway that also works is reached directly
            del keys["branch"]
        return HostSpec(self.name, place=self.place, **keys)


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)


def merge_hosts(entries: Iterable[Entry], defaults: Keys, repeats_to_count: int | None) -> list[HostSpec]:
    """Names match in any letter case. Once a bare name stands on `repeats_to_count` lines, each bare line is a core."""
    hosts: dict[str, _MergedHost] = {}
    bare: Counter[str] = Counter()
    mentions = 0
    for entry in entries:
        mentions += len(entry.names)
        if mentions > MAX_MENTIONS:
            raise PwflowError(f"hosts are named more often than the limit of {MAX_MENTIONS:,} times", entry.place)
        for name in entry.names:
            if (key := name.lower()) not in hosts:
                if len(hosts) == MAX_HOSTS:
                    raise PwflowError(f"there are more hosts than the limit of {MAX_HOSTS:,}", entry.place)
                hosts[key] = _MergedHost(name, entry.place)
            hosts[key].add(entry)
            if entry.is_bare:
                bare[key] += 1
    if repeats_to_count and max(bare.values(), default=0) >= repeats_to_count:
        for key, lines in bare.items():
            hosts[key].add(Entry([], {"cores": lines}, hosts[key].place))
    return [host.spec(defaults) for host in hosts.values()]


def find_gateways(hosts: list[HostSpec], defaults: Keys) -> tuple[tuple[HostSpec, ...], tuple[HostSpec, ...]]:
    """The hosts, with each `branch` spelled as its gateway's name is, and those gateways."""
    listed = {host.name.lower(): host for host in hosts}
    gateways: dict[str, HostSpec] = {}
    for host in hosts:
        if host.branch is None or (key := host.branch.lower()) in gateways:
            continue
        own = listed.get(key) or _MergedHost(host.branch, host.place or ("", 0)).spec(defaults | {"branch": None})
        if own.branch is not None:
            raise PwflowError(
                f"'{own.name}' is the branch of '{host.name}' (line {host.place and host.place[1]}), but is itself "
                f"behind the branch '{own.branch}'. Branches do not nest; reach it with ProxyJump instead",
                own.place,
            )
        gateways[key] = HostSpec(own.name, place=own.place, **{name: getattr(own, name) for name in _LOGIN_KEYS})
    spelled = (host._replace(branch=gateways[host.branch.lower()].name) if host.branch else host for host in hosts)
    return tuple(spelled), tuple(gateways.values())
