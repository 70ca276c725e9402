"""One entry of a hosts file, be it a line of text or a YAML mapping: which hosts it names, and with which keys."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from pwflow.config.settings import whole_number, words
from pwflow.config.units import parse_size
from pwflow.config.yamlfile import Node
from pwflow.errors import Place, PwflowError

# Host names and their ranges. What leaves here is safe as a word of ssh's, or of a shell's. Errors are ValueError.


MAX_HOSTS = 100_000

_MAX_NAME = 253
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# ssh takes more, but that would be a pattern to it, or syntax to the shell that runs a ProxyCommand.
_ALIAS = re.compile(r"\w[\w.+%=~^!#:/-]*")
_USER = re.compile(r"\w[\w.@+%=~^!#:/\\-]{0,255}(?<!\\)")
_GROUP = re.compile(r"\[\[([^\[\]]*)\]\]|\[([^\[\]]*)\]")
_MEMBER = re.compile(r"(?:\[[^\]]*\]?|[^,\[])+")


def check_name(name: str) -> str:
    """For a machine's own name."""
    if not _NAME.fullmatch(check_alias(name)) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits, '.', '_' and '-' (not '-' or '.' first)")
    return check_alias(name)


def check_alias(name: str) -> str:
    """For what is given to ssh."""
    if len(name) > _MAX_NAME:
        raise ValueError(f"the host name '{name[:20]}...' is longer than the limit of {_MAX_NAME} characters")
    if not _ALIAS.fullmatch(name) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits and, after the first, any of ._-+%=~^!#:/")
    return "localhost" if name.lower() == "localhost" else name


def check_user(user: str) -> str:
    if not _USER.fullmatch(user):
        raise ValueError(
            f"{user[:80]!r} is not a user name: use letters, digits and, after the first, signs such as ._-+@"
        )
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


# The lines of other tools' host lists, put into the form that `entries.read_line` reads.


MAX_CORES_AFTER_COLON = 1024  # more is a port

_SSH_FLAGS = {"-p": "port", "-l": "user"}
_ADDRESS = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]+"
_NO_OTHER_MACHINE = r"127\.|0\.|255\.|::1$|f[ef]0"
_WITH_NUMBER = re.compile(
    r"(?P<user>[^\s@]+@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>[^\s:/]+)):(?P<number>[0-9]{1,9})"
    r"(?P<login> [a-z_][\w.-]*)?"
)


def gives_port(line: str) -> bool:
    """Whether this is pssh's `[user@]host:port [user]`, and not MPICH's `host:cores`."""
    found = _WITH_NUMBER.fullmatch(line)
    if not found:
        return False
    number = int(found["number"])
    return bool(number > MAX_CORES_AFTER_COLON or found["v6"] or found["login"] or (found["user"] and number == 22))


def own_lines(line: str, place: Place, has_ports: bool = False) -> list[str]:
    """One for each host that the line gives. `has_ports` says that another line of the file `gives_port`."""
    words = re.sub("^ssh:(?=[A-Za-z])", "", line).split()  # pdsh may name the way to log in
    line = " ".join(words)
    if (found := _WITH_NUMBER.fullmatch(line)) and (gives_port(line) or (has_ports and found["number"] == "22")):
        user = f" user={found['login'].strip()}" if found["login"] else ""
        return [f"{found['user'] or ''}{found['v6'] or found['name']} port={found['number']}{user}"]
    if re.match(r"@[\w+-]+/|[0-9]+/|:$|(\S*/)?ssh (?![0-9]+$|\w+=)", line):
        return [_of_gnu_parallel(line, place)]
    if len(words) in (3, 4) and words[1].isdigit() and "@" in words[2] and "=" not in words[2]:  # Grid Engine
        return [" ".join(words[:2])]
    if re.fullmatch(r"[0-9]+\*[^\s:*]+(:([0-9]+\*)?[^\s:*]+)*", line):  # as LSF's bjobs prints them
        return [f"{name} {cores or 1}" for cores, _, name in (part.rpartition("*") for part in line.split(":"))]
    if re.fullmatch(r"[A-Za-z][^\s=]* [0-9]+( [A-Za-z][^\s=]* [0-9]+)+", line):  # LSB_MCPU_HOSTS
        return [f"{name} {cores}" for name, cores in zip(words[::2], words[1::2], strict=True)]
    if re.fullmatch(rf"({_ADDRESS})( [A-Za-z][\w.-]*)+", line) and not re.match(_NO_OTHER_MACHINE, line):
        return [words[1]]  # as in /etc/hosts, though that file itself lists much that runs no task
    if any(word.startswith("np=") for word in words):  # Torque's list of nodes, whose other words are properties
        labels = [word for word in words[1:] if "=" not in word]
        return [" ".join(word for word in words if word not in labels) + f" labels={','.join(labels)}" * bool(labels)]
    if len(words) > 1 and "=" not in line and all(word[0].isalpha() for word in words):
        # Names side by side, as in LSB_HOSTS, are told from prose by differing only in their numbers.
        if len({re.sub("[0-9]+", "0", word) for word in words}) == 1:
            return words
    return [line]


def _of_gnu_parallel(line: str, place: Place) -> str:
    """`[@group+group/][cores/][ssh options] host`, where the host `:` is this machine."""
    groups, cores, login = re.fullmatch(r"(?:@([\w+-]+)/)?(?:([0-9]+)/)?(.*)", line).groups()  # type: ignore[union-attr]
    *command, name = re.sub(r" (-[pl])(?=\S)", r" \1 ", login).split() or [""]
    keys = {"cores": cores, "labels": groups and groups.replace("+", ",")}
    flags, values = command[1::2], command[2::2]
    if command and (command[0].rpartition("/")[2] != "ssh" or len(flags) != len(values) or {*flags} - {*_SSH_FLAGS}):
        raise PwflowError("only 'ssh' with -p and -l is understood here; put the rest in your ssh config", place)
    keys |= {_SSH_FLAGS[flag]: value for flag, value in zip(flags, values, strict=True)}
    if not command and re.fullmatch(r"[^:]+:[0-9]+", name):
        name, keys["port"] = name.split(":")
    return " ".join(["localhost" if name == ":" else name, *(f"{key}={value}" for key, value in keys.items() if value)])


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
