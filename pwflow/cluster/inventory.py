"""Ansible's inventories in INI form. A host's groups become its labels."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pwflow.cluster.host_entries import HOST_KEYS, MAX_HOSTS, Entry, named, read_keys
from pwflow.config.yamlfile import Node
from pwflow.errors import Place, PwflowError

_SECTION = re.compile(r"\[([A-Za-z_][\w.-]*)(?::(vars|children))?\]")
_KEYS = {"user": "user", "port": "port", "python_interpreter": "python", "host": "host", "connection": "connection"}

_Variables = dict[str, Node]


def is_inventory(lines: list[str]) -> bool:
    """`[a]` alone is a list in YAML."""
    has_sign = any(_SECTION.fullmatch(line) or " ansible_" in line.replace("\t", " ") for line in lines)
    first_host = next((line for line in lines if not _SECTION.fullmatch(line) and line[0] != ";"), ":")
    return has_sign and not re.search(r"^-|:(\s|$)", first_host)


def inventory_entries(lines: Iterable[tuple[int, str]], path: str) -> Iterator[Entry]:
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
        for member in nearest_first:  # which grows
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
    entry = named(pattern, {}, place)
    return entry.names, _variables([f"{key}={value}" for key, value in entry.keys.items()] + words, place)


def _variables(words: list[str], place: Place) -> _Variables:
    """Those that mean something to us. The user's own are for playbooks."""
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise PwflowError(f"expected name=value, but found {word[:80]!r}", place)
        key = re.sub("^ansible_(ssh_)?", "", name)
        if name in HOST_KEYS or (key != name and key in _KEYS):
            variables[_KEYS.get(key, key)] = Node(value, place)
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
    return named(name, keys | {"labels": frozenset(groups) | (keys.get("labels") or frozenset())}, place)
