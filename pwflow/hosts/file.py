"""Reads a hosts file: tells its form from its content, and walks it entry by entry."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pwflow.errors import Place, PwflowError, suggest
from pwflow.hosts.entries import HOST_KEYS, Entry, Keys, NotAHost, named, read_keys, read_line, read_mapping
from pwflow.hosts.inventory import inventory_entries, is_inventory
from pwflow.hosts.merge import find_gateways, merge_hosts
from pwflow.hosts.other_tools import gives_port, own_lines
from pwflow.hosts.spec import Cluster
from pwflow.hosts.ssh_options import read_ssh_section
from pwflow.hosts.storage import STORAGE_SECTIONS, read_storage
from pwflow.settings import Settings, convert_setting
from pwflow.yamlfile import Node, parse_yaml, read_text, usual_key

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
    from pwflow.hosts.batch.pools import option_words, read_pools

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
