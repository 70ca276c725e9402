"""Reads a hosts file into a `Cluster`: tells the file's form from its content, and reads each of its sections.

Besides YAML, it takes the host lists of pssh, GNU parallel and batch systems, and Ansible's inventories. Their lines
are translated into pwflow's own form, which `host_entries.read_line` then reads.
"""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from pwflow.cluster import host_entries
from pwflow.cluster.backends.base import BACKENDS, backend_named, from_text, option_words
from pwflow.cluster.host_entries import HOST_KEYS, MAX_HOSTS, Entry, Keys, NotAHost, entry_for, read_keys, read_line
from pwflow.cluster.launchers.ssh_options import read_ssh_section
from pwflow.cluster.spec import Cluster, HostSpec, Locality, PoolSpec
from pwflow.config.settings import Settings, convert_setting, one_of, positive_duration, whole_number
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

_SSH_FLAGS = {"-p": "port", "-l": "user"}
_ADDRESS = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]+"
_NO_OTHER_MACHINE = r"127\.|0\.|255\.|::1$|f[ef]0"
_WITH_NUMBER = re.compile(
    r"(?P<user>[^\s@]+@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>[^\s:/]+)):(?P<number>[0-9]{1,9})"
    r"(?P<login> [a-z_][\w.-]*)?"
)
_ANSIBLE_GROUP = re.compile(r"\[([A-Za-z_][\w.-]*)(?::(vars|children))?\]")
_ANSIBLE_KEYS = {"python_interpreter": "python", **{key: key for key in ("user", "port", "host", "connection")}}

_Variables = dict[str, Node]


def read_hosts(path: str, allocation: Callable[[], Cluster] | None = None, may_be_empty: bool = False) -> Cluster:
    """A file with sections, but with neither hosts nor pools, describes the hosts of the `allocation`."""
    text = read_text(path)
    if _is_inventory([line for _, line in _numbered_lines(text)]):
        return _cluster_of(path, _inventory_entries(_numbered_lines(text), path), {})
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
    declared = _read_pools(sections, defaults)
    pools = tuple(pool for pool in declared if backend_named(pool.kind).runs_workers)
    service = next((pool for pool in declared if pool not in pools), None)
    launcher_keys = _read_fields(sections, _LAUNCHER_KEYS)
    may_be_empty |= bool(declared)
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
    is_shared = all(backend_named(pool.kind).sees_the_folder(pool) for pool in pools)
    storage, locality = _read_storage(sections, "shared" if is_shared else "staged")
    cluster = cluster._replace(pools=pools, service=service, storage=storage, locality=locality)
    return cluster._replace(ssh_options=options, transport=transport, **launcher_keys)


def _cluster_of(
    path: str, entries: Iterable[Entry], defaults: Keys, repeats_to_count: int | None = None, may_be_empty: bool = False
) -> Cluster:
    hosts = host_entries.merge_hosts(entries, defaults, repeats_to_count)
    if not hosts and not may_be_empty:
        raise PwflowError("this file lists no hosts", (path, 0))
    return Cluster(*host_entries.find_gateways(hosts, defaults))


def _is_yaml(text: str, path: str) -> bool:
    first = next((line for _, line in _numbered_lines(text)), "")
    if re.fullmatch(r"(\S*/)?:", first) or _gives_port(first):  # a lone colon is this machine, to GNU parallel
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
    has_ports = any(_gives_port(line) for _, line in _numbered_lines(text) if ":" in line)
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
    return [read_line(own, place) for own in _translate_line(Node(line, place).text("this line"), place, has_ports)]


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
    elif any(key in ("name", "host", "hostname") or key in HOST_KEYS for key in map(usual_key, node.value)):
        yield host_entries.read_mapping(node)
    else:
        for name, value in node.value.items():
            yield from _entries_of_pair(name, value)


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
            if len(nodes) > 1 and not backend_named(kind).runs_workers:
                raise nodes[1].error(f"there can be only one {kind} section; a task may give other options itself")
            for number, node in enumerate(nodes, 1):
                pool = _read_pool(kind, node, f"{kind}-{number}" if len(nodes) > 1 else kind, defaults)
                if pools.setdefault(pool.shape.name, pool) is not pool:
                    raise PwflowError(f"two pools are named '{pool.shape.name}'", pool.shape.place)
    return tuple(pools.values())


def pool_keys(kind: str) -> tuple[str, ...]:
    backend = backend_named(kind)
    return (*backend.common_keys, *backend.optional_keys, *backend.own_keys)


def _read_pool(kind: str, node: Node, name: str, defaults: Keys) -> PoolSpec:
    backend, known = backend_named(kind), pool_keys(kind)
    fields = node.fields(known, f"key of a {kind} pool")
    host_keys = defaults | read_keys(Node({key: fields[key] for key in fields if key in HOST_KEYS}, node.place))
    given = {key: value for key, value in host_keys.items() if key in known and value is not None}
    limits = _read_fields(fields, _POOL_KEYS)
    shape = HostSpec(limits.pop("name", name), place=node.place, **given)
    pool = backend.check(PoolSpec(kind, shape, _read_fields(fields, backend.own_keys), **limits), fields)
    if shape.gpus is None and not backend.may_ask_for_gpus(pool):
        return pool._replace(shape=pool.shape._replace(gpus=0))
    return pool


def _time_limit(text: str) -> float:
    if re.fullmatch(r"[0-9.]+|[0-9]+:[0-9]+", text):  # batch systems disagree on what these mean
        raise ValueError(f"{text!r} has no unit; write it like '30m', '4h' or '1:30:00'")
    days = re.fullmatch(r"([0-9]{1,4})-([0-9]+:[0-9]+:[0-9]+)", text)
    return int(days[1]) * 86400 + parse_duration(days[2]) if days else parse_duration(text)


def _read_storage(sections: dict[str, Node], default: str) -> tuple[str, Locality]:
    given = {key: node for key, node in sections.items() if not node.is_null}
    storage = _read_fields(given, {"storage": from_text(partial(one_of, STORAGES))}).get("storage", default)
    locality = _read_locality(given["locality"]) if "locality" in given else Locality()
    if storage == "staged" and (locality.command or locality.provider == "gfarm"):
        raise given["locality"].error("with staged storage pwflow knows where each file is; leave out 'locality'")
    return storage, locality


def _read_locality(node: Node) -> Locality:
    if isinstance(node.value, str):
        reader = from_text(partial(one_of, PROVIDERS, advice="; a program goes in 'locality: {command: ...}'"))
        return Locality(_read_fields({"locality": node}, {"locality": reader})["locality"])
    fields = {key: field for key, field in node.fields(LOCALITY_KEYS, "key of 'locality'").items() if not field.is_null}
    if "provider" in fields and "command" in fields:
        raise fields["command"].error("give 'provider' or 'command', not both")
    return Locality(**_read_fields(fields, LOCALITY_KEYS))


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
    "name": from_text(host_entries.check_name),
    "time": from_text(_time_limit),
    "max_jobs": from_text(lambda text: whole_number(text, 1, 2000)),
    "nodes": from_text(lambda text: whole_number(text, 1, 10_000)),
    "idle": from_text(parse_duration),
}
LOCALITY_KEYS: dict[str, KeyReader] = {
    "provider": from_text(partial(one_of, PROVIDERS)),
    "command": _command,
    "processes": from_text(lambda text: whole_number(text, 1, 32)),
    "timeout": from_text(positive_duration),
}


def _gives_port(line: str) -> bool:
    """Whether this is pssh's `[user@]host:port [user]`, and not MPICH's `host:cores`."""
    found = _WITH_NUMBER.fullmatch(line)
    if not found:
        return False
    number = int(found["number"])
    return bool(
        number > host_entries.MAX_CORES_AFTER_COLON or found["v6"] or found["login"] or (found["user"] and number == 22)
    )


def _translate_line(line: str, place: Place, has_ports: bool = False) -> list[str]:
    """Turns another tool's line into one of ours for each host. `has_ports` says that the file gives some port."""
    words = re.sub("^ssh:(?=[A-Za-z])", "", line).split()  # pdsh may name the way to log in
    line = " ".join(words)
    if (found := _WITH_NUMBER.fullmatch(line)) and (_gives_port(line) or (has_ports and found["number"] == "22")):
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
        kept = [word for word in words if word not in labels]
        return [" ".join([*kept, "labels=" + ",".join(labels)] if labels else kept)]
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


def _is_inventory(lines: list[str]) -> bool:
    """A section header is not enough, because `[a]` alone is also a list in YAML."""
    has_sign = any(_ANSIBLE_GROUP.fullmatch(line) or " ansible_" in line.replace("\t", " ") for line in lines)
    first_host = next((line for line in lines if not _ANSIBLE_GROUP.fullmatch(line) and line[0] != ";"), ":")
    return has_sign and not re.search(r"^-|:(\s|$)", first_host)


def _inventory_entries(lines: Iterable[tuple[int, str]], path: str) -> Iterator[Entry]:
    """Reads an inventory in INI form. A host's groups become its labels."""
    hosts: dict[str, tuple[Place, set[str], _Variables]] = {}
    of_groups: dict[str, _Variables] = defaultdict(dict)
    parents: dict[str, set[str]] = defaultdict(set)
    group, kind = "all", None
    for number, line in lines:
        place = path, number
        if line[0] == ";":
            continue
        if section := _ANSIBLE_GROUP.fullmatch(line):
            group, kind = section.groups()
        elif kind == "children":
            parents[line].add(group)
        elif kind == "vars":
            name, equals, value = line.partition("=")
            of_groups[group] |= _variables([name.strip() + equals + value.strip().strip("'\"")], place)
        else:
            names, variables = _inventory_line(line, place)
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
        yield _inventory_entry(name, variables | own, nearest_first, place)


def _inventory_line(line: str, place: Place) -> tuple[list[str], _Variables]:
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


def _inventory_entry(name: str, variables: _Variables, groups: list[str], place: Place) -> Entry:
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
