"""Reads a hosts file: tells its form from its content, and walks it entry by entry."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pwflow.cluster.host_entries import (
    HOST_KEYS,
    MAX_HOSTS,
    Entry,
    Keys,
    NotAHost,
    gives_port,
    named,
    own_lines,
    read_keys,
    read_line,
    read_mapping,
)
from pwflow.cluster.inventory import inventory_entries, is_inventory
from pwflow.cluster.launchers.ssh_options import read_ssh_section
from pwflow.cluster.spec import Cluster, HostSpec, Locality
from pwflow.config.settings import Settings, convert_setting, whole_number
from pwflow.config.units import parse_duration
from pwflow.config.yamlfile import Node, parse_yaml, read_text, usual_key
from pwflow.errors import Place, PwflowError, suggest

# Joins the entries of a hosts file into one spec for each host, and one for each gateway.
#
# A host is its name, in any letter case. Its entries' cores add up, their labels join, and other keys must agree.


MAX_MENTIONS = 1_000_000

_LOGIN_KEYS = ("user", "port", "python", "workdir")


class _Host:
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
                raise PwflowError(
                    f"host '{self.name}' has {key} {_show(value)} here, "
                    f"but {_show(earlier)} on line {self.places[key][1]}",
                    entry.place,
                )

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
    """Once some bare name stands on `repeats_to_count` lines, each bare line is a core."""
    hosts: dict[str, _Host] = {}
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
                hosts[key] = _Host(name, entry.place)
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
        own = listed.get(key) or _Host(host.branch, host.place or ("", 0)).spec(defaults | {"branch": None})
        if own.branch is not None:
            raise PwflowError(
                f"'{own.name}' is the branch of '{host.name}' (line {host.place and host.place[1]}), but is itself "
                f"behind the branch '{own.branch}'. Branches do not nest; reach it with ProxyJump instead",
                own.place,
            )
        gateways[key] = HostSpec(own.name, place=own.place, **{name: getattr(own, name) for name in _LOGIN_KEYS})
    spelled = (host._replace(branch=gateways[host.branch.lower()].name) if host.branch else host for host in hosts)
    return tuple(spelled), tuple(gateways.values())


# The `storage` and `locality` sections of a hosts file.


LOCALITY_KEYS = ("provider", "command", "processes", "timeout")
STORAGE_SECTIONS = ("storage", "locality")
_STORAGES = ("shared", "staged")
_PROVIDERS = ("auto", "writer", "gfarm")
_MOST_PROCESSES = 32


def read_storage(sections: dict[str, Node]) -> dict[str, Any]:
    """The fields of a `Cluster` that these sections set."""
    given = {key: sections[key] for key in STORAGE_SECTIONS if key in sections and not sections[key].is_null}
    storage = _one_of(given["storage"], "storage", _STORAGES) if "storage" in given else "shared"
    locality = _read_locality(given["locality"]) if "locality" in given else Locality()
    if storage == "staged" and (locality.command or locality.provider == "gfarm"):
        raise given["locality"].error("with staged storage pwflow knows where each file is; leave out 'locality'")
    return {"storage": storage, "locality": locality}


def _one_of(node: Node, what: str, choices: tuple[str, ...], more: str = "") -> str:
    word = node.text(what).strip().lower()
    if word not in choices:
        raise node.error(
            f"{what}: {word[:80]!r} is not one of {', '.join(choices)}{suggest(word[:80], choices) or more}"
        )
    return word


def _read_locality(node: Node) -> Locality:
    if isinstance(node.value, str):
        return Locality(_one_of(node, "locality", _PROVIDERS, "; a program goes in 'locality: {command: ...}'"))
    fields = node.fields(LOCALITY_KEYS, "key of 'locality'")
    fields = {key: value for key, value in fields.items() if not value.is_null}
    if "provider" in fields and "command" in fields:
        raise fields["command"].error("give 'provider' or 'command', not both")
    values: dict[str, Any] = {}
    for key, field in fields.items():
        try:
            values[key] = _read_field(key, field)
        except ValueError as error:
            raise field.error(f"{key}: {error}") from None
    return Locality(**values)


def _read_field(key: str, node: Node) -> object:
    if key == "provider":
        return _one_of(node, key, _PROVIDERS)
    if key == "processes":
        return whole_number(node.text(key), 1, _MOST_PROCESSES)
    if key == "timeout":
        if not (seconds := parse_duration(node.text(key))):
            raise ValueError("it must be longer than 0 seconds")
        return seconds
    import shlex

    if isinstance(node.value, list):
        words = [item.text("a word of the command") for item in node.value]
    else:
        words = shlex.split(node.text(key))
    if not (words and words[0]) or any("\0" in word for word in words):
        raise ValueError("it must name a program")
    return os.path.expanduser(words[0]), *words[1:]


_POOLS = ("slurm", "batch")
_SECTIONS = ("hosts", "defaults", "ssh", "launcher", "launcher_options", *STORAGE_SECTIONS, *_POOLS)
_WORDS_FOR_HOSTS = ("host", "nodes", "machines", "workers", "servers")
# `threads: 4` has the shape of a host with four cores, so the usual keys of other files are known by name.
_FOREIGN_KEYS = {"name", "threads", "cpus", "memory", "seed", "samples", "version", *HOST_KEYS, *Settings._fields}


def read_hosts(path: str, allocation: Callable[[], Cluster] | None = None, may_be_empty: bool = False) -> Cluster:
    """A file with sections, but with neither hosts nor pools, describes the hosts of the `allocation`."""
    text = read_text(path)
    if is_inventory([line for _, line in _lines(text)]):
        return _cluster(path, inventory_entries(_lines(text), path), {})
    if not _is_yaml(text, path):
        is_by_core = os.path.abspath(path) in map(os.environ.get, ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE"))
        return _cluster(path, _text_entries(text, path), {}, repeats_to_count=1 if is_by_core else 2)
    root = parse_yaml(text, path)
    if not isinstance(root.value, dict):
        return _cluster(path, _entries(root), {}, repeats_to_count=2)

    keys = {usual_key(key): node for key, node in root.value.items()}
    # `storage: 8` is a host of that name
    if all(
        key not in ("hosts", "defaults", "ssh") and str(keys[key].value).isdigit() for key in keys.keys() & _SECTIONS
    ):
        _check_pairs(root.value)
        return _cluster(path, _entries(root), {})
    sections = root.fields(_SECTIONS, "section of a hosts file")
    nothing = Node({}, root.place)
    options, transport = read_ssh_section(sections.get("ssh", nothing))
    defaults = read_keys(sections.get("defaults", nothing))
    batch_fields = _read_batch_sections(sections, defaults)
    may_be_empty |= bool(batch_fields.get("pools"))
    if "hosts" in sections:
        cluster = _cluster(path, _entries(sections["hosts"]), defaults, may_be_empty=may_be_empty)
    elif allocation and not batch_fields.get("pools"):
        cluster = allocation()
        given = {key: value for key, value in defaults.items() if value is not None and key != "branch"}
        cluster = cluster._replace(hosts=tuple(spec._replace(**given) for spec in cluster.hosts))
    elif may_be_empty:
        cluster = Cluster(())
    else:
        raise PwflowError("there is no 'hosts' section", (path, 0))
    return cluster._replace(ssh_options=options, transport=transport, **batch_fields, **read_storage(sections))


def _read_batch_sections(sections: dict[str, Node], defaults: Keys) -> dict[str, Any]:
    """The fields of a `Cluster` that they set."""
    if not sections.keys() & {"launcher", "launcher_options", *_POOLS}:
        return {}
    from pwflow.cluster.backends.pools import option_words, read_pools

    fields: dict[str, Any] = {"pools": read_pools(sections, defaults)}
    for key, node in sections.items():
        try:
            if key == "launcher" and not node.is_null:
                fields[key] = convert_setting(key, node.text(key))[1]
            elif key == "launcher_options" and not node.is_null:
                fields[key] = option_words(node.plain())
        except ValueError as error:
            raise node.error(f"{key}: {error}") from None
    return fields


def _cluster(
    path: str, entries: Iterable[Entry], defaults: Keys, repeats_to_count: int | None = None, may_be_empty: bool = False
) -> Cluster:
    hosts = merge_hosts(entries, defaults, repeats_to_count)
    if not hosts and not may_be_empty:
        raise PwflowError("this file lists no hosts", (path, 0))
    return Cluster(*find_gateways(hosts, defaults))


def _is_yaml(text: str, path: str) -> bool:
    first = next((line for _, line in _lines(text)), "")
    if re.fullmatch(r"(\S*/)?:", first) or gives_port(first):  # a lone colon is this machine, to GNU parallel
        return False
    if first.startswith("["):  # a list, or a name that starts with a range
        return path.lower().endswith((".yml", ".yaml", ".json")) or not re.match(r"\[+[0-9]+[-,][0-9]", first)
    return bool(re.match(r"-(\s|$)|---|%YAML|\{", first) or re.search(r"(?<!:):(\s|$)", first))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            yield number, line


def _text_entries(text: str, path: str) -> Iterator[Entry]:
    if included := re.search(r"(?m)^#include[ \t]+\S+$", text):
        place = path, text.count("\n", 0, included.start()) + 1
        raise PwflowError("pdsh's #include is not followed; put those hosts here, or a space after the #", place)
    has_ports = any(gives_port(line) for _, line in _lines(text) if ":" in line)
    last_line = ""
    entries: list[Entry] = []
    for number, line in _lines(text):
        try:
            if line != last_line:  # PBS repeats a line for each core
                last_line, entries = line, _entries_of_line(line, (path, number), has_ports)
        except NotAHost as error:
            if not entries:
                raise PwflowError(f"this is not a hosts file: {error.message}", error.place) from None
            raise
        yield from entries


def _entries_of_line(line: str, place: Place, has_ports: bool = False) -> list[Entry]:
    return [read_line(own, place) for own in own_lines(Node(line, place).text("this line"), place, has_ports)]


def _check_pairs(pairs: dict[str, Node]) -> None:
    """Refuse a mapping with no `hosts` key unless it is plainly one of hosts or of branches."""
    for key, node in pairs.items():
        word = usual_key(key)
        near = "" if re.search("[0-9]", word) else suggest(word[:80], _SECTIONS)
        if (near or word in _WORDS_FOR_HOSTS) and not isinstance(node.value, str):
            raise node.error(f"unknown section {key[:80]!r}{near or suggest('hosts', _SECTIONS)}")
        if isinstance(node.value, list):
            fits = word == "localhost" or any(_has_cores_or_range(item) for item in node.value)
        elif isinstance(node.value, dict):
            fits = not node.value or any(usual_key(inner) in HOST_KEYS for inner in node.value)
        else:
            fits = node.is_null or bool(re.fullmatch(r"-?[0-9]+(\.0*)?", node.value.strip()))
        if word in _FOREIGN_KEYS or not fits:
            raise node.error(
                f"this is not a hosts file: it has no 'hosts' section, and {key[:80]!r} is not a host with its cores"
            )


def _has_cores_or_range(item: Node) -> bool:
    if isinstance(item.value, str):
        return bool(re.search(r"[ :=][0-9]|\[", item.value))
    return isinstance(item.value, dict) and any(usual_key(key) in HOST_KEYS for key in item.value)


def _entries(node: Node) -> Iterator[Entry]:
    if isinstance(node.value, list):
        for item in node.value:
            yield from _entries(item)
    elif isinstance(node.value, str):
        if node.value != "~":  # `null` is a name, like `no`
            for _, line in _lines(node.value):
                yield from _entries_of_line(line, node.place)
    elif _is_one_host(node.value):
        yield read_mapping(node)
    else:
        for name, value in node.value.items():
            yield from _pair(name, value)


def _is_one_host(mapping: dict[str, Node]) -> bool:
    return any(key in ("name", "host", "hostname") or key in HOST_KEYS for key in map(usual_key, mapping))


def _pair(name: str, node: Node) -> Iterator[Entry]:
    """`host: cores`, `host: {keys}`, or Pwrake's `branch: [hosts]`."""
    if isinstance(node.value, str):
        yield named(name, {} if node.is_null else read_keys(Node({"cores": node}, node.place)), node.place)
    elif isinstance(node.value, dict):
        yield named(name, read_keys(node), node.place)
    else:
        branch = read_keys(Node({"branch": Node(name, node.place)}, node.place))
        for entry in _entries(node):
            if entry.keys.get("branch", branch["branch"]) != branch["branch"]:
                raise PwflowError(f"this host has another branch than '{name}', which it is listed under", entry.place)
            yield entry._replace(keys=entry.keys | branch)
