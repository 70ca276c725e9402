"""A folder that all hosts share. No file has to move, and each is taken to be on the host that wrote it.

That is true of a node's own disk, and at least of its page cache otherwise.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence

from pwflow.data.storage import Holdings, Storage, StorageContext
from pwflow.model.frontend import Read
from pwflow.state.journal import LOCATION


class SharedStorage(Storage):
    """On one machine it does nothing but log which files were written."""

    def __init__(self, context: StorageContext, has_provider: bool = False) -> None:
        super().__init__(context, files_may_move=has_provider)
        self.locates_inputs = has_provider or not context.cluster.is_one_host
        self._unrecorded: dict[str, str] = {}  # the paths taken from `written` since the last flush, with their hosts
        self._names = HostNames()
        self._hosts_named = 0

    def flush(self) -> bool:
        self._take_written()
        new, self._unrecorded = self._unrecorded, {}
        if new:
            self._locate(new)
        return True

    def _take_written(self) -> dict[str, str]:
        new = {path: host for paths, host in self.written for path in paths}
        self.written.clear()
        self._unrecorded |= new
        if self.locates_inputs:
            self._new_files.update(new)
        return new

    def _locate(self, writers: dict[str, str]) -> None:
        """Records where new files are, given the host that wrote each."""
        # A task's record names that host, so the journal needs no entry, and a provider's earlier one is out of date.
        journal = self._context.journal
        for path in writers.keys() & journal.tables[LOCATION].keys():
            journal.remove(LOCATION, path)
        self._emit({"event": "located", "files": {path: [host] for path, host in writers.items()}})

    def _holdings(self, inputs: Sequence[Read]) -> Holdings:
        if self.written:
            self._take_written()
        if self._hosts_named < len(self._context.registry.specs):
            self._name_new_hosts()
        return super()._holdings(inputs)

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        name = self._new_files.get(path, writer)
        return self._names.match(name) if name else None

    def _name_new_hosts(self) -> None:
        specs = self._context.registry.specs
        for index, spec in enumerate(specs[self._hosts_named :], self._hosts_named):
            for name in {spec.name, spec.machine}:
                self._names.add(index, name, is_listed=True)
            if spec.is_local:
                self._names.add(index, os.uname().nodename, is_listed=False)
        self._hosts_named = len(specs)


_is_address = re.compile(r"[0-9.]+|.*:.*").fullmatch


class HostNames:
    """Tells which of a run's hosts a record or a provider means, by whichever name or address it calls them.

    A name in the hosts file wins over one that a host gives itself; a whole name over a short one, and that over an
    address that two names share. A short name that would fit several hosts in different domains fits none.
    """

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
        """Returns what has to be resolved to addresses before these names can be called unknown."""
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
        hosts = {frozenset(self._named(full)) for full in self._by_short_name.get(name, ())}
        return set(hosts.pop()) if len(hosts) == 1 else set()

    def _by_address(self, name: str) -> set[int]:
        addresses = self._addresses.get(name, set()) | {name}
        known = (*self._listed, *self._own)
        same = [other for other in known if other in addresses or addresses & self._addresses.get(other, set())]
        return {host for other in same for host in self._named(other)}


def _plain(name: str) -> str:
    return name.lower().rstrip(".")
