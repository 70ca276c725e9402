"""Reads the host lists of other tools: the lines of pssh, GNU parallel and batch systems, and Ansible's inventories.

A line is translated into pwflow's own form, which `host_entries.read_line` then reads.
"""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pwflow.cluster.host_entries import HOST_KEYS, MAX_CORES_AFTER_COLON, MAX_HOSTS, Entry, entry_for, read_keys
from pwflow.config.yamlfile import Node
from pwflow.errors import Place, PwflowError

_SSH_FLAGS = {"-p": "port", "-l": "user"}
_ADDRESS = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]+"
_NO_OTHER_MACHINE = r"127\.|0\.|255\.|::1$|f[ef]0"
_WITH_NUMBER = re.compile(
    r"(?P<user>[^\s@]+@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>[^\s:/]+)):(?P<number>[0-9]{1,9})"
    r"(?P<login> [a-z_][\w.-]*)?"
)
_SECTION = re.compile(r"\[([A-Za-z_][\w.-]*)(?::(vars|children))?\]")
_ANSIBLE_KEYS = {
    "user": "user",
    "port": "port",
    "python_interpreter": "python",
    "host": "host",
    "connection": "connection",
}

_Variables = dict[str, Node]


def gives_port(line: str) -> bool:
    """Whether this is pssh's `[user@]host:port [user]`, and not MPICH's `host:cores`."""
    found = _WITH_NUMBER.fullmatch(line)
    if not found:
        return False
    number = int(found["number"])
    return bool(number > MAX_CORES_AFTER_COLON or found["v6"] or found["login"] or (found["user"] and number == 22))


def translate_line(line: str, place: Place, has_ports: bool = False) -> list[str]:
    """Returns a line for each host that this one gives. `has_ports` is true if any line of the file gives a port."""
    words = re.sub("^ssh:(?=[A-Za-z])", "", line).split()  # pdsh may name the way to log in
    line = " ".join(words)
    if (found := _WITH_NUMBER.fullmatch(line)) and (gives_port(line) or (has_ports and found["number"] == "22")):
        user = f" user={found['login'].strip()}" if found["login"] else ""
        return [f"{found['user'] or ''}{found['v6'] or found['name']} port={found['number']}{user}"]
    if re.match(r"@[\w+-]+/|[0-9]+/|:$|(\S*/)?ssh (?![0-9]+$|\w+=)", line):
        return [_translate_gnu_parallel(line, place)]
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


def _translate_gnu_parallel(line: str, place: Place) -> str:
    """Translates `[@group+group/][cores/][ssh options] host`, where the host `:` is this machine."""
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


def is_inventory(lines: list[str]) -> bool:
    """A section header is not enough, because `[a]` alone is also a list in YAML."""
    has_sign = any(_SECTION.fullmatch(line) or " ansible_" in line.replace("\t", " ") for line in lines)
    first_host = next((line for line in lines if not _SECTION.fullmatch(line) and line[0] != ";"), ":")
    return has_sign and not re.search(r"^-|:(\s|$)", first_host)


def inventory_entries(lines: Iterable[tuple[int, str]], path: str) -> Iterator[Entry]:
    """Reads an inventory in INI form. A host's groups become its labels."""
    hosts: dict[str, tuple[Place, set[str], _Variables]] = {}
    of_groups: dict[str, _Variables] = defaultdict(dict)
    parents: dict[str, set[str]] = defaultdict(set)
    group, kind = "all", None
    for number, line in lines:
        place = path, number
        if line[0] == ";":
            continue
        if section := _SECTION.fullmatch(line):
            group, kind = section.groups()
        elif kind == "children":
            parents[line].add(group)
        elif kind == "vars":
            name, equals, value = line.partition("=")
            of_groups[group] |= _variables([name.strip() + equals + value.strip().strip("'\"")], place)
        else:
            names, variables = _host_line(line, place)
            for name in names:
                _, groups, own = hosts.setdefault(name, (place, set(), {}))
                groups.add(group)
                own |= variables
            if len(hosts) > MAX_HOSTS:
                raise PwflowError(f"there are more hosts than the limit of {MAX_HOSTS:,}", place)
    for name, (place, groups, own) in hosts.items():
        nearest_first = sorted(groups - {"all"}, reverse=True)
        for member in nearest_first:  # the list grows as parents are found
            nearest_first += sorted(parents[member] - {*nearest_first, "all"}, reverse=True)
        variables = {key: value for each in ["all", *reversed(nearest_first)] for key, value in of_groups[each].items()}
        yield _entry(name, variables | own, nearest_first, place)


def _host_line(line: str, place: Place) -> tuple[list[str], _Variables]:
    try:
        pattern, *words = shlex.split(line)
    except ValueError as error:
        raise PwflowError(f"cannot read this line: {error}", place) from None
    if "=" in pattern or words[:1] == ["="]:
        raise PwflowError(f"this is not a hosts file: {line[:80]!r} is not a host", place)
    if with_port := re.fullmatch(r"((?:[^:\[]|\[[^]]*\])+):([0-9]+)", pattern):
        pattern, words = with_port[1], [f"port={with_port[2]}", *words]
    entry = entry_for(pattern, {}, place)
    return entry.names, _variables([f"{key}={value}" for key, value in entry.keys.items()] + words, place)


def _variables(words: list[str], place: Place) -> _Variables:
    """The variables that mean something to pwflow. The user's own are for playbooks, and are skipped."""
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise PwflowError(f"expected name=value, but found {word[:80]!r}", place)
        key = re.sub("^ansible_(ssh_)?", "", name)
        if name in HOST_KEYS or (key != name and key in _ANSIBLE_KEYS):
            variables[_ANSIBLE_KEYS.get(key, key)] = Node(value, place)
        elif key != name and not key.startswith("become"):
            raise PwflowError(f"{name} cannot be honoured here; put it in your ssh config, or leave it out", place)
    return variables


def _entry(name: str, variables: _Variables, groups: list[str], place: Place) -> Entry:
    if address := variables.pop("host", None):
        name = str(address.value)
    connection = variables.pop("connection", Node("ssh", place))
    if connection.value == "local":
        name, variables = "localhost", {key: value for key, value in variables.items() if key not in ("user", "port")}
    elif connection.value not in ("ssh", "paramiko", "smart"):
        raise connection.error(f"hosts are reached by ssh, not by {connection.value!r}")
    if "python" in variables and str(variables["python"].value).startswith("auto"):
        del variables["python"]
    keys = read_keys(Node(variables, place))
    return entry_for(name, keys | {"labels": frozenset(groups) | (keys.get("labels") or frozenset())}, place)
