"""Joins the entries of a hosts file into one spec for each host, and one for each gateway.

A host is its name, in any letter case. Its entries' cores add up, their labels join, and other keys must agree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pwflow.errors import Place, PwflowError
from pwflow.hosts.entries import Entry, Keys
from pwflow.hosts.ranges import MAX_HOSTS
from pwflow.hosts.spec import HostSpec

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
