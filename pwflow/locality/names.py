"""Tells which of a run's hosts a provider means, by whichever name or address it calls them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_is_address = re.compile(r"[0-9.]+|.*:.*").fullmatch


class HostNames:
    """A name in the hosts file wins over one that a host gives itself; a whole name over a short one, and that over an
    address that two names share. A short name that would fit several hosts in different domains fits none."""

    def __init__(self) -> None:
        self._listed: dict[str, set[int]] = {}
        self._own: dict[str, set[int]] = {}
        self._by_short_name: dict[str, set[str]] = {}
        self._addresses: dict[str, set[str]] = {}
        self._matches: dict[str, frozenset[int]] = {}

    def add(self, host: int, name: str, is_listed: bool) -> None:
        name = _plain(name)
        (self._listed if is_listed else self._own).setdefault(name, set()).add(host)
        if not _is_address(name):
            self._by_short_name.setdefault(name.partition(".")[0], set()).add(name)
        self._matches.clear()

    def add_addresses(self, addresses: dict[str, set[str]]) -> None:
        self._addresses |= addresses
        self._matches.clear()

    def to_look_up(self, names: Iterable[str]) -> list[str]:
        """What has to be resolved to addresses before these names can be called unknown."""
        unknown = [name for name in map(_plain, names) if name not in self._addresses and not self.match(name)]
        others = [name for name in self._listed if name not in self._addresses] if unknown else []
        return list(dict.fromkeys(unknown + others))

    def match(self, name: str) -> frozenset[int]:
        if name not in self._matches:
            plain = _plain(name)
            self._matches[name] = frozenset(self._named(plain) or self._by_short(plain) or self._by_address(plain))
        return self._matches[name]

    def _named(self, name: str) -> set[int]:
        return self._listed.get(name) or self._own.get(name) or set()

    def _by_short(self, name: str) -> set[int]:
        short, dot, _ = name.partition(".")
        if _is_address(name):
            return set()
        if dot:
            return self._named(short)
        fitting = self._by_short_name.get(name, ())
        hosts = {frozenset(self._named(full)) for full in fitting}
        return set(hosts.pop()) if len(hosts) == 1 else set()

    def _by_address(self, name: str) -> set[int]:
        addresses = self._addresses.get(name, set()) | {name}
        known = (*self._listed, *self._own)
        same = [other for other in known if other in addresses or addresses & self._addresses.get(other, set())]
        return {host for other in same for host in self._named(other)}


def _plain(name: str) -> str:
    return name.lower().rstrip(".")


def look_up(names: Iterable[str]) -> dict[str, set[str]]:
    """Each name's addresses. It may take long."""
    import socket

    found: dict[str, set[str]] = {}
    for name in names:
        try:
            found[name] = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None, proto=socket.IPPROTO_TCP)}
        except (OSError, ValueError):
            found[name] = set()
    return found
