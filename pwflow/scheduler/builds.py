"""Decides which host builds each software environment, and which hosts wait for it or restore it from a bundle.

It is a state machine with no I/O and no clock; `software/builds.py` sends its events and performs its actions. One
host at a time builds an environment. A host that shares a store with one that has it looks again, and any other
restores a bundle, which comes from the cache or is packed by a host that has it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pwflow.scheduler.provisioning_messages import (
    Artifact,
    ArtifactFound,
    ArtifactWanted,
    BuildAction,
    Builder,
    BuilderFailed,
    BuilderHostLost,
    BundleDamaged,
    BundleFetched,
    BundlePacked,
    CacheFailed,
    CacheSearched,
    CancelPacking,
    DiscardBundle,
    FetchBundle,
    FolderReleased,
    InstructBuilder,
    Instruction,
    PackBundle,
    SearchCache,
    SkipFolder,
    StoreBundle,
)

_MOST_BUILDS = 2
"""After so many builds have failed, the fault is taken to be the environment's and not a host's."""


class _Entry:
    """All that is known of one artifact."""

    in_cache: bool | None = None
    """None until the cache has been searched."""
    listing = ""
    bundle: str | None = None
    """Where the master has a bundle of it."""
    packer: int | None = None
    """The host that is packing it now."""
    awaits_cache = is_cache_down = was_packed = cannot_pack = False
    is_due = False
    """True for a cache folder that is to be packed and stored."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.wants: list[_Want] = []
        self.holders: dict[int, tuple[str, Builder]] = {}
        """Each host that has it, with that host's store and the builder that found it."""
        self.found_by: set[Builder] = set()
        """If one of these builders wants it again, its files have been removed."""
        self.stores: dict[int, str] = {}
        """The store of each host that has had it, also of those that have left."""
        self.failures: dict[int, list[str]] = {}
        """The problems of failed builds, by the number of the attempt."""

    @property
    def may_be_cached(self) -> bool:
        return self.artifact.has_cache and not self.is_cache_down

    def is_in(self, store: str) -> bool:
        return any(store == theirs for theirs, _ in self.holders.values())


class _Want:
    told: Instruction | None = None
    bundle: str | None = None

    def __init__(self, builder: Builder, entry: _Entry, store: str, number: int) -> None:
        self.builder = builder
        self.entry = entry
        self.store = store
        self.number = number


class BuildPlanner:
    """Each of its `handlers` takes one type of event, and appends to `actions`."""

    def __init__(self, actions: list[Any]) -> None:
        self._act: Callable[[BuildAction], None] = actions.append
        self._entries: dict[str, _Entry] = {}
        self._wants: dict[Builder, _Want] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            ArtifactWanted: self._on_wanted,
            ArtifactFound: self._on_found,
            BuilderFailed: self._on_failed,
            BundleDamaged: self._on_damaged,
            BuilderHostLost: self._on_host_lost,
            CacheSearched: self._on_searched,
            BundleFetched: self._on_fetched,
            CacheFailed: self._on_cache_failed,
            BundlePacked: self._on_packed,
            FolderReleased: self._on_folder_released,
        }

    def _on_wanted(self, event: ArtifactWanted) -> None:
        entry = self._entry_of(event.artifact)
        if event.builder in entry.found_by and not event.artifact.is_folder:
            entry.found_by.clear()
            entry.holders = {host: held for host, held in entry.holders.items() if held[0] != event.store}
        want = self._wants[event.builder] = _Want(event.builder, entry, event.store, event.number)
        entry.wants.append(want)
        self._review(entry)

    def _on_found(self, event: ArtifactFound) -> None:
        entry, host = self._entry_of(event.artifact), event.builder[0]
        self._end_want(event.builder)
        entry.holders[host], entry.stores[host] = (event.store, event.builder), event.store
        entry.found_by.add(event.builder)
        self._review(entry)

    def _on_failed(self, event: BuilderFailed) -> None:
        if want := self._end_want(event.builder):
            if want.told == "build":
                want.entry.failures.setdefault(want.number, []).append(event.problem)
            self._review(want.entry)

    def _on_damaged(self, event: BundleDamaged) -> None:
        if want := self._end_want(event.builder):
            entry = want.entry
            if entry.bundle and entry.bundle == want.bundle:
                self._act(DiscardBundle(entry.artifact, bool(entry.in_cache), event.problem))
                entry.cannot_pack |= entry.was_packed
                entry.bundle, entry.in_cache, entry.listing = None, False, ""
            self._review(entry)

    def _on_host_lost(self, event: BuilderHostLost) -> None:
        affected = [want.entry for builder, want in self._wants.items() if builder[0] == event.host]
        for builder in [builder for builder in self._wants if builder[0] == event.host]:
            self._end_want(builder)
        for entry in self._entries.values():
            entry.found_by = {builder for builder in entry.found_by if builder[0] != event.host}
            entry.holders.pop(event.host, None)
            if entry.packer == event.host:
                entry.packer = None
                self._act(CancelPacking(entry.artifact))
                affected.append(entry)
        for entry in affected:
            self._review(entry)

    def _on_searched(self, event: CacheSearched) -> None:
        entry = self._entries[event.key]
        entry.awaits_cache, entry.in_cache, entry.listing = False, event.listing is not None, event.listing or ""
        self._review(entry)

    def _on_fetched(self, event: BundleFetched) -> None:
        entry = self._entries[event.key]
        entry.awaits_cache, entry.in_cache, entry.bundle = False, event.bundle is not None, event.bundle
        self._review(entry)

    def _on_cache_failed(self, event: CacheFailed) -> None:
        self._entries[event.key].is_cache_down = True

    def _on_packed(self, event: BundlePacked) -> None:
        entry = self._entries[event.key]
        host, entry.packer = entry.packer, None
        assert host is not None
        entry.cannot_pack |= event.has_failed
        if event.bundle:
            entry.bundle, entry.was_packed = event.bundle, True
            if entry.may_be_cached:
                self._act(StoreBundle(entry.artifact, event.bundle, host))
        self._review(entry)

    def _on_folder_released(self, event: FolderReleased) -> None:
        entry, host = self._entries.get(event.key), event.host
        if not (entry and entry.may_be_cached):
            return
        alike = {other: held for other, held in entry.holders.items() if held[0] == entry.stores.get(host)}
        if alike:
            entry.is_due, entry.holders = True, {host: alike[host]} if host in alike else alike
            self._review(entry)
        else:
            self._act(SkipFolder(entry.artifact, host))

    def _entry_of(self, artifact: Artifact) -> _Entry:
        return self._entries.get(artifact.key) or self._entries.setdefault(artifact.key, _Entry(artifact))

    def _end_want(self, builder: Builder) -> _Want | None:
        if want := self._wants.pop(builder, None):
            want.entry.wants.remove(want)
        return want

    def _review(self, entry: _Entry) -> None:
        """Instructs each builder that need not wait any longer, and starts what the others wait for."""
        artifact, waiting = entry.artifact, [want for want in entry.wants if not want.told]
        if entry.awaits_cache or entry.packer is not None:
            for want in waiting:
                if entry.is_in(want.store):  # such a host need not wait for the bundle
                    self._instruct(want, "look")
            return
        if entry.in_cache is None and artifact.has_cache:
            entry.awaits_cache = True
            return self._act(SearchCache(artifact))
        for want in waiting:
            busy_stores = [other.store for other in entry.wants if other.told in ("build", "restore")]
            if entry.is_in(want.store):
                self._instruct(want, "look")
            elif entry.bundle:
                if want.store not in busy_stores:
                    self._instruct(want, "restore", entry.bundle)
            elif entry.in_cache:
                entry.awaits_cache = True
                return self._act(FetchBundle(artifact))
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

    def _instruct(self, want: _Want, do: Instruction, detail: str = "") -> None:
        want.told, want.bundle = do, want.entry.bundle
        self._act(InstructBuilder(want.builder, do, detail))

    def _pack(self, entry: _Entry) -> None:
        entry.packer, (_, holder) = next(iter(entry.holders.items()))
        entry.is_due = False
        self._act(PackBundle(entry.artifact, holder, entry.listing))
