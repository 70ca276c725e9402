"""Decides which host builds each software environment, and which hosts wait for it or restore it from a bundle.

It is a state machine with no I/O and no clock; `software/builds.py` sends its events and performs its actions. One
host at a time builds an environment. A host that shares a store with one that has it looks again, and any other
restores a bundle, which comes from the cache or is packed by a host that has it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pwflow.scheduler import provisioning_messages as b

_MOST_BUILDS = 2  # after so many builds have failed, the fault is taken to be the environment's and not a host's


class _ArtifactState:
    in_cache: bool | None = None  # None until the cache has been searched
    listing = ""
    bundle: str | None = None  # where the master has a bundle of it
    packer: int | None = None  # the host that is packing it now
    awaits_cache = is_cache_down = was_packed = cannot_pack = False
    is_due = False  # True for a cache folder that is to be packed and stored

    def __init__(self, artifact: b.Artifact) -> None:
        self.artifact = artifact
        self.wants: list[_Want] = []
        self.holders: dict[int, tuple[str, b.Builder]] = {}  # by host: its store, and the builder that found it
        self.found_by: set[b.Builder] = set()  # if one of these builders wants it again, its files have been removed
        self.stores: dict[int, str] = {}  # the store of each host that has had it, also of those that have left
        self.failures: dict[int, list[str]] = {}  # the problems of failed builds, by the number of the attempt

    @property
    def may_be_cached(self) -> bool:
        return self.artifact.has_cache and not self.is_cache_down

    def is_in(self, store: str) -> bool:
        return any(store == theirs for theirs, _ in self.holders.values())


class _Want:
    """A builder's request for an artifact, until it has that or has failed."""

    told: b.Instruction | None = None
    bundle: str | None = None

    def __init__(self, builder: b.Builder, entry: _ArtifactState, store: str, number: int) -> None:
        self.builder = builder
        self.entry = entry
        self.store = store
        self.number = number


class BuildPlanner:
    def __init__(self, actions: list[Any]) -> None:
        self._act: Callable[[b.BuildAction], None] = actions.append
        self._entries: dict[str, _ArtifactState] = {}
        self._wants: dict[b.Builder, _Want] = {}

    def handle(self, event: b.BuildEvent) -> None:
        match event:
            case b.ArtifactWanted():
                self._on_wanted(event)
            case b.ArtifactFound(builder, artifact, store):
                entry, host = self._entry_of(artifact), builder[0]
                self._end_want(builder)
                entry.holders[host], entry.stores[host] = (store, builder), store
                entry.found_by.add(builder)
                self._review(entry)
            case b.BuilderFailed(builder, problem) if want := self._end_want(builder):
                if want.told == "build":
                    want.entry.failures.setdefault(want.number, []).append(problem)
                self._review(want.entry)
            case b.BundleDamaged(builder, problem) if want := self._end_want(builder):
                self._on_damaged(want, problem)
            case b.BuilderHostLost(host):
                self._on_host_lost(host)
            case b.CacheSearched(key, listing):
                entry = self._entries[key]
                entry.awaits_cache, entry.in_cache, entry.listing = False, listing is not None, listing or ""
                self._review(entry)
            case b.BundleFetched(key, bundle):
                entry = self._entries[key]
                entry.awaits_cache, entry.in_cache, entry.bundle = False, bundle is not None, bundle
                self._review(entry)
            case b.CacheFailed(key):
                self._entries[key].is_cache_down = True
            case b.BundlePacked():
                self._on_packed(event)
            case b.FolderReleased(key, host) if key in self._entries and self._entries[key].may_be_cached:
                self._store_folder(self._entries[key], host)

    def _on_wanted(self, event: b.ArtifactWanted) -> None:
        entry = self._entry_of(event.artifact)
        if event.builder in entry.found_by and not event.artifact.is_folder:
            entry.found_by.clear()
            entry.holders = {host: held for host, held in entry.holders.items() if held[0] != event.store}
        want = self._wants[event.builder] = _Want(event.builder, entry, event.store, event.number)
        entry.wants.append(want)
        self._review(entry)

    def _on_damaged(self, want: _Want, problem: str) -> None:
        entry = want.entry
        if entry.bundle and entry.bundle == want.bundle:
            self._act(b.DiscardBundle(entry.artifact, bool(entry.in_cache), problem))
            entry.cannot_pack |= entry.was_packed
            entry.bundle, entry.in_cache, entry.listing = None, False, ""
        self._review(entry)

    def _on_host_lost(self, host: int) -> None:
        lost = [builder for builder in self._wants if builder[0] == host]
        affected = [want.entry for want in map(self._end_want, lost) if want]
        for entry in self._entries.values():
            entry.found_by = {builder for builder in entry.found_by if builder[0] != host}
            entry.holders.pop(host, None)
            if entry.packer == host:
                entry.packer = None
                self._act(b.CancelPacking(entry.artifact))
                affected.append(entry)
        for entry in affected:
            self._review(entry)

    def _on_packed(self, event: b.BundlePacked) -> None:
        entry = self._entries[event.key]
        host, entry.packer = entry.packer, None
        assert host is not None
        entry.cannot_pack |= event.has_failed
        if event.bundle:
            entry.bundle, entry.was_packed = event.bundle, True
            if entry.may_be_cached:
                self._act(b.StoreBundle(entry.artifact, event.bundle, host))
        self._review(entry)

    def _store_folder(self, entry: _ArtifactState, host: int) -> None:
        alike = {other: held for other, held in entry.holders.items() if held[0] == entry.stores.get(host)}
        if alike:
            entry.is_due, entry.holders = True, {host: alike[host]} if host in alike else alike
            self._review(entry)
        else:
            self._act(b.SkipFolder(entry.artifact, host))

    def _entry_of(self, artifact: b.Artifact) -> _ArtifactState:
        return self._entries.get(artifact.key) or self._entries.setdefault(artifact.key, _ArtifactState(artifact))

    def _end_want(self, builder: b.Builder) -> _Want | None:
        if want := self._wants.pop(builder, None):
            want.entry.wants.remove(want)
        return want

    def _review(self, entry: _ArtifactState) -> None:
        """Instructs each builder that need not wait any longer, and starts what the others wait for."""
        artifact, waiting = entry.artifact, [want for want in entry.wants if not want.told]
        if entry.awaits_cache or entry.packer is not None:
            for want in waiting:
                if entry.is_in(want.store):  # such a host need not wait for the bundle
                    self._instruct(want, "look")
            return
        if entry.in_cache is None and artifact.has_cache:
            entry.awaits_cache = True
            return self._act(b.SearchCache(artifact))
        for want in waiting:
            busy_stores = [other.store for other in entry.wants if other.told in ("build", "restore")]
            if entry.is_in(want.store):
                self._instruct(want, "look")
            elif entry.bundle:
                if want.store not in busy_stores:
                    self._instruct(want, "restore", entry.bundle)
            elif entry.in_cache:
                entry.awaits_cache = True
                return self._act(b.FetchBundle(artifact))
            elif artifact.is_folder:
                self._instruct(want, "build")
            elif entry.holders and not entry.cannot_pack:
                return self._pack(entry)
            elif len(failures := entry.failures.get(want.number, [])) >= _MOST_BUILDS and not entry.holders:
                self._instruct(want, "fail", failures[0])
            elif not (want.store in busy_stores if entry.cannot_pack else busy_stores):
                self._instruct(want, "build")
        if entry.may_be_cached and entry.holders and not entry.cannot_pack:
            if entry.is_due or not (artifact.is_folder or entry.in_cache or entry.was_packed):
                self._pack(entry)

    def _instruct(self, want: _Want, do: b.Instruction, detail: str = "") -> None:
        want.told, want.bundle = do, want.entry.bundle
        self._act(b.InstructBuilder(want.builder, do, detail))

    def _pack(self, entry: _ArtifactState) -> None:
        entry.packer, (_, holder) = next(iter(entry.holders.items()))
        entry.is_due = False
        self._act(b.PackBundle(entry.artifact, holder, entry.listing))
