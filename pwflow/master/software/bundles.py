"""Moves bundles between the master and `software_cache`, off the loop. A cache that fails costs a warning."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pwflow.master.software.items import Item
from pwflow.remote.bundle import split_header
from pwflow.remote.loop import Loop
from pwflow.remote.sharing import make_folders
from pwflow.software.vault import Vault, open_vault
from pwflow.store.folder import INCOMING

_HEADER = 1 << 14


class Bundles:
    def __init__(self, loop: Loop, software_cache: str | None, emit: Callable[..., object]) -> None:
        self._loop = loop
        self._cache = open_vault(software_cache, "software_cache") if software_cache else None
        self._emit = emit
        self.has_cache = self._cache is not None
        self.in_progress = self.failures = 0

    def new_path(self) -> str:
        with suppress(OSError):  # writing there will say so
            make_folders(INCOMING)
        return os.path.abspath(os.path.join(INCOMING, f"bundle-{os.urandom(6).hex()}"))

    def look_up(self, item: Item, then: Callable[[Item], object]) -> None:
        def found(start: bytes | None) -> None:
            item.in_cache, item.is_busy = start is not None, False
            with suppress(ValueError):
                item.listing = split_header(start or b"")[0]["listing"]
            then(item)

        item.is_busy = True
        self._do(item, "look for", lambda cache: cache.start_of(_name(item), _HEADER), found)

    def fetch(self, item: Item, then: Callable[[Item], object]) -> None:
        def fetched(path: str | None) -> None:
            item.bundle, item.in_cache, item.is_busy = path, path is not None, False
            then(item)

        item.is_busy, spare = True, self.new_path()
        self._do(item, "fetch", lambda cache: cache.fetch(_name(item), spare), fetched)

    def put(self, item: Item, on_success: Callable[[], object]) -> None:
        def done(_: None) -> None:
            if not item.is_cache_down:
                on_success()

        path = item.bundle or ""
        self._do(item, "store", lambda cache: cache.put(path, _name(item)), done)

    def _do(self, item: Item, verb: str, work: Callable[[Vault], Any], then: Callable[[Any], object]) -> None:
        """On a thread of its own, since the loop's few would be held up for as long as a server is silent."""
        cache = self._cache
        assert cache

        def ended(value: Any, error: OSError | None) -> None:
            self.in_progress -= 1
            if error:
                item.is_cache_down = True
                self.failures += 1
                self._emit("warning", text=f"cannot {verb} {item.name} in {cache.name}: {error}")
            then(value)

        def run() -> None:
            try:
                self._loop.post(partial(ended, work(cache), None))
            except OSError as error:
                self._loop.post(partial(ended, None, error))

        self.in_progress += 1
        threading.Thread(target=run, daemon=True).start()


def _name(item: Item) -> str:
    return item.key + ".bundle"
