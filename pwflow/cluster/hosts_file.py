"""Reads a hosts file into a `Cluster`: tells the file's form from its content, and reads each of its sections."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pwflow.cluster.backends.base import BACKENDS, backend_named, from_text, option_words
from pwflow.cluster.host_entries import (
    HOST_KEYS,
    Entry,
    Keys,
    NotAHost,
    check_name,
    entry_for,
    find_gateways,
    merge_hosts,
    read_keys,
    read_line,
    read_mapping,
)
from pwflow.cluster.host_lists import gives_port, inventory_entries, is_inventory, translate_line
from pwflow.cluster.launchers.ssh_options import read_ssh_section
from pwflow.cluster.spec import Cluster, HostSpec, Locality, PoolSpec
from pwflow.config.settings import Settings, convert_setting, positive_duration, whole_number
from pwflow.config.units import parse_duration
from pwflow.config.yamlfile import Node, parse_yaml, read_text, usual_key
from pwflow.errors import Place, PwflowError, suggest

if TYPE_CHECKING:
    from pwflow.cluster.backends.base import KeyReader

STORAGES = ("shared", "staged")
PROVIDERS = ("auto", "writer", "gfarm")
SECTIONS = ("hosts", "defaults", "ssh", "launcher", "launcher_options", "storage", "locality", *BACKENDS)
_WORDS_FOR_HOSTS = ("host", "nodes", "machines", "workers", "servers")
# `threads: 4` has the shape of a host with four cores, so the usual keys of other files are known by name.
_FOREIGN_KEYS = {"name", "threads", "cpus", "memory", "seed", "samples", "version", *HOST_KEYS, *Settings._fields}


def read_hosts(path: str, allocation: Callable[[], Cluster] | None = None, may_be_empty: bool = False) -> Cluster:
    """A file with sections, but with neither hosts nor pools, describes the hosts of the `allocation`."""
    text = read_text(path)
    if is_inventory([line for _, line in _numbered_lines(text)]):
        return _cluster_of(path, inventory_entries(_numbered_lines(text), path), {})
    if not _is_yaml(text, path):
        is_by_core = os.path.abspath(path) in map(os.environ.get, ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE"))
        return _cluster_of(path, _text_entries(text, path), {}, repeats_to_count=1 if is_by_core else 2)
    root = parse_yaml(text, path)
    if not isinstance(root.value, dict):
        return _cluster_of(path, _yaml_entries(root), {}, repeats_to_count=2)

    keys = {usual_key(key): node for key, node in root.value.items()}
    shared_words = keys.keys() & SECTIONS  # `storage: 8` is not a section, but a host of that name
    if all(key not in ("hosts", "defaults", "ssh") and str(keys[key].value).isdigit() for key in shared_words):
        _check_is_host_mapping(root.value)
        return _cluster_of(path, _yaml_entries(root), {})
    return _read_sections(root, path, allocation, may_be_empty)


def _read_sections(root: Node, path: str, allocation: Callable[[], Cluster] | None, may_be_empty: bool) -> Cluster:
    sections = root.fields(SECTIONS, "section of a hosts file")
    nothing = Node({}, root.place)
    options, transport = read_ssh_section(sections.get("ssh", nothing))
    defaults = read_keys(sections.get("defaults", nothing))
    pools = _read_pools(sections, defaults)
    launcher_keys = _read_fields(sections, _LAUNCHER_KEYS)
    may_be_empty |= bool(pools)
    if "hosts" in sections:
        cluster = _cluster_of(path, _yaml_entries(sections["hosts"]), defaults, may_be_empty=may_be_empty)
    elif allocation and not pools:
        cluster = allocation()
        given = {key: value for key, value in defaults.items() if value is not None and key != "branch"}
        cluster = cluster._replace(hosts=tuple(spec._replace(**given) for spec in cluster.hosts))
    elif may_be_empty:
        cluster = Cluster(())
    else:
        raise PwflowError("there is no 'hosts' section", (path, 0))
    storage, locality = _read_storage(sections)
    return cluster._replace(
        ssh_options=options, transport=transport, pools=pools, storage=storage, locality=locality, **launcher_keys
    )


def _cluster_of(
    path: str, entries: Iterable[Entry], defaults: Keys, repeats_to_count: int | None = None, may_be_empty: bool = False
) -> Cluster:
    hosts = merge_hosts(entries, defaults, repeats_to_count)
    if not hosts and not may_be_empty:
        raise PwflowError("this file lists no hosts", (path, 0))
    return Cluster(*find_gateways(hosts, defaults))


def _is_yaml(text: str, path: str) -> bool:
    first = next((line for _, line in _numbered_lines(text)), "")
    if re.fullmatch(r"(\S*/)?:", first) or gives_port(first):  # a lone colon is this machine, to GNU parallel
        return False
    if first.startswith("["):  # a list, or a name that starts with a range
        return path.lower().endswith((".yml", ".yaml", ".json")) or not re.match(r"\[+[0-9]+[-,][0-9]", first)
    return bool(re.match(r"-(\s|$)|---|%YAML|\{", first) or re.search(r"(?<!:):(\s|$)", first))


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            yield number, line


def _text_entries(text: str, path: str) -> Iterator[Entry]:
    if included := re.search(r"(?m)^#include[ \t]+\S+$", text):
        place = path, text.count("\n", 0, included.start()) + 1
        raise PwflowError("pdsh's #include is not followed; put those hosts here, or a space after the #", place)
    has_ports = any(gives_port(line) for _, line in _numbered_lines(text) if ":" in line)
    last_line = ""
    entries: list[Entry] = []
    for number, line in _numbered_lines(text):
        try:
            if line != last_line:  # PBS repeats a line for each core
                last_line, entries = line, _entries_of_line(line, (path, number), has_ports)
        except NotAHost as error:
            if not entries:
                raise PwflowError(f"this is not a hosts file: {error.message}", error.place) from None
            raise
        yield from entries


def _entries_of_line(line: str, place: Place, has_ports: bool = False) -> list[Entry]:
    return [read_line(own, place) for own in translate_line(Node(line, place).text("this line"), place, has_ports)]


def _check_is_host_mapping(pairs: dict[str, Node]) -> None:
    """Refuses a mapping without sections, unless it plainly maps hosts to their cores or branches to their hosts."""
    for key, node in pairs.items():
        word = usual_key(key)
        near = "" if re.search("[0-9]", word) else suggest(word[:80], SECTIONS)
        if (near or word in _WORDS_FOR_HOSTS) and not isinstance(node.value, str):
            raise node.error(f"unknown section {key[:80]!r}{near or suggest('hosts', SECTIONS)}")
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


def _yaml_entries(node: Node) -> Iterator[Entry]:
    if isinstance(node.value, list):
        for item in node.value:
            yield from _yaml_entries(item)
    elif isinstance(node.value, str):
        if node.value != "~":  # `null` is a name, like `no`
            for _, line in _numbered_lines(node.value):
                yield from _entries_of_line(line, node.place)
    elif _is_one_host(node.value):
        yield read_mapping(node)
    else:
        for name, value in node.value.items():
            yield from _entries_of_pair(name, value)


def _is_one_host(mapping: dict[str, Node]) -> bool:
    return any(key in ("name", "host", "hostname") or key in HOST_KEYS for key in map(usual_key, mapping))


def _entries_of_pair(name: str, node: Node) -> Iterator[Entry]:
    """Reads `host: cores`, `host: {keys}`, or Pwrake's `branch: [hosts]`."""
    if isinstance(node.value, str):
        yield entry_for(name, {} if node.is_null else read_keys(Node({"cores": node}, node.place)), node.place)
    elif isinstance(node.value, dict):
        yield entry_for(name, read_keys(node), node.place)
    else:
        branch = read_keys(Node({"branch": Node(name, node.place)}, node.place))
        for entry in _yaml_entries(node):
            if entry.keys.get("branch", branch["branch"]) != branch["branch"]:
                raise PwflowError(f"this host has another branch than '{name}', which it is listed under", entry.place)
            yield entry._replace(keys=entry.keys | branch)


def _read_fields(fields: dict[str, Node], readers: Mapping[str, KeyReader]) -> dict[str, Any]:
    """The converted values of those fields that have a reader and are not empty."""
    values = {}
    for key, field in fields.items():
        try:
            if key in readers and not field.is_null:
                values[key] = readers[key](key, field)
        except ValueError as error:
            raise field.error(f"{key}: {error}") from None
    return values


def _read_pools(sections: dict[str, Node], defaults: Keys) -> tuple[PoolSpec, ...]:
    pools: dict[str, PoolSpec] = {}
    for kind, section in sections.items():
        if kind in BACKENDS and not section.is_null:
            nodes = section.value if isinstance(section.value, list) else [section]
            for number, node in enumerate(nodes, 1):
                pool = _read_pool(kind, node, f"{kind}-{number}" if len(nodes) > 1 else kind, defaults)
                if pools.setdefault(pool.shape.name, pool) is not pool:
                    raise PwflowError(f"two pools are named '{pool.shape.name}'", pool.shape.place)
    return tuple(pools.values())


def pool_keys(kind: str) -> tuple[str, ...]:
    backend = backend_named(kind)
    of_any_pool = ("name", "time", "max_jobs", "idle", "cores", "mem", "gpus", "labels", "workdir")
    return (*of_any_pool, *backend.optional_keys, *backend.own_keys)


def _read_pool(kind: str, node: Node, name: str, defaults: Keys) -> PoolSpec:
    backend, known = backend_named(kind), pool_keys(kind)
    fields = node.fields(known, f"key of a {kind} pool")
    host_keys = defaults | read_keys(Node({key: fields[key] for key in fields if key in HOST_KEYS}, node.place))
    given = {key: value for key, value in host_keys.items() if key in known and value is not None}
    limits = _read_fields(fields, _POOL_KEYS)
    shape = HostSpec(limits.pop("name", name), place=node.place, **given)
    pool = backend.check(PoolSpec(kind, shape, _read_fields(fields, backend.own_keys), **limits), fields)
    if shape.gpus is None and not backend.may_ask_for_gpus(pool):
        return pool._replace(shape=shape._replace(gpus=0))
    return pool


def _time_limit(text: str) -> float:
    if re.fullmatch(r"[0-9.]+|[0-9]+:[0-9]+", text):  # batch systems disagree on what these mean
        raise ValueError(f"{text!r} has no unit; write it like '30m', '4h' or '1:30:00'")
    days = re.fullmatch(r"([0-9]{1,4})-([0-9]+:[0-9]+:[0-9]+)", text)
    return int(days[1]) * 86400 + parse_duration(days[2]) if days else parse_duration(text)


def _read_storage(sections: dict[str, Node]) -> tuple[str, Locality]:
    given = {key: node for key, node in sections.items() if not node.is_null}
    storage = _one_of(given["storage"], "storage", STORAGES) if "storage" in given else "shared"
    locality = _read_locality(given["locality"]) if "locality" in given else Locality()
    if storage == "staged" and (locality.command or locality.provider == "gfarm"):
        raise given["locality"].error("with staged storage pwflow knows where each file is; leave out 'locality'")
    return storage, locality


def _read_locality(node: Node) -> Locality:
    if isinstance(node.value, str):
        return Locality(_one_of(node, "locality", PROVIDERS, "; a program goes in 'locality: {command: ...}'"))
    fields = {key: field for key, field in node.fields(LOCALITY_KEYS, "key of 'locality'").items() if not field.is_null}
    if "provider" in fields and "command" in fields:
        raise fields["command"].error("give 'provider' or 'command', not both")
    return Locality(**_read_fields(fields, LOCALITY_KEYS))


def _one_of(node: Node, what: str, choices: tuple[str, ...], more: str = "") -> str:
    word = node.text(what).strip().lower()
    if word not in choices:
        raise node.error(
            f"{what}: {word[:80]!r} is not one of {', '.join(choices)}{suggest(word[:80], choices) or more}"
        )
    return word


def _command(key: str, node: Node) -> tuple[str, ...]:
    if isinstance(node.value, list):
        words = [item.text("a word of the command") for item in node.value]
    else:
        words = shlex.split(node.text(key))
    if not (words and words[0]) or any("\0" in word for word in words):
        raise ValueError("it must name a program")
    return os.path.expanduser(words[0]), *words[1:]


_LAUNCHER_KEYS: dict[str, KeyReader] = {
    "launcher": lambda key, node: convert_setting(key, node.text(key))[1],
    "launcher_options": lambda _, node: option_words(node.plain()),
}
_POOL_KEYS = {
    "name": from_text(check_name),
    "time": from_text(_time_limit),
    "max_jobs": from_text(lambda text: whole_number(text, 1, 2000)),
    "nodes": from_text(lambda text: whole_number(text, 1, 10_000)),
    "idle": from_text(parse_duration),
}
LOCALITY_KEYS: dict[str, KeyReader] = {
    "provider": lambda key, node: _one_of(node, key, PROVIDERS),
    "command": _command,
    "processes": from_text(lambda text: whole_number(text, 1, 32)),
    "timeout": from_text(positive_duration),
}
