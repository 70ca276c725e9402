"""All the software of one task, as a worker is told of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pwflow.containers import Container
from pwflow.remote.stamps import digest
from pwflow.settings import Settings
from pwflow.software.spec import Spec
from pwflow.software.versions import Entries, revision
from pwflow.store.folder import FOLDER, LISTS


def store_of(settings: Settings) -> dict[str, str]:
    folder = settings.software_dir or os.path.join(FOLDER, "software")
    is_inside = not os.path.normpath(folder).startswith(("/", "..", "~", "$"))
    return {"folder": folder, "project": "" if is_inside else os.getcwd()}


class Outfit:
    def __init__(
        self,
        spec: Spec | None,
        container: Container | None,
        caches: dict[str, str],
        setup: str,
        settings: Settings,
        image_digest: Callable[[str], str],
        versions_of: Callable[[str], Entries],
    ) -> None:
        """The two functions give what the plan has gone by, however the files have changed since."""
        self._image_digest = image_digest
        self._versions_of = versions_of
        self.spec = spec
        self.container = container
        self._caches = caches
        self._setup = setup
        self._settings = settings
        self.kind = digest(ascii((spec and (spec.name, spec.digest), container, caches, setup)))
        """Its name in requests. Unlike the parcel's id, it is known before its image is made."""

    @cached_property
    def parcel(self) -> dict[str, Any]:
        """Ask only once an image that a task makes is there. Raises OSError."""
        container = None
        if self.container and (image := self.container.image):
            engine = self.container.engine or self._settings.container_engine
            container = {
                "image": image,
                "digest": (asked_for := self._image_digest(image)),
                "versions": self._versions_of(asked_for),
                "revision": revision(self._versions_of(asked_for)),
                "args": dict(self.container.args or ()),
                "engine": engine,
            }
        return {
            "op": "software",
            "do": "learn",
            "id": digest(
                ascii((self.spec and (self.spec.name, self.spec.digest), container, self._caches, self._setup))
            ),
            "kind": self.kind,
            "software": self.spec and {**self.spec.message(), "versions": self._versions_of(self.spec.digest)},
            "container": container,
            "caches": self._caches,
            "setup": self._setup + "\n" if self._setup else "",
            "store": store_of(self._settings),
            "scratch": LISTS,
            "file_wait": self._settings.file_wait,
        }
