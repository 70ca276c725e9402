"""The software that a task asks for, as the master reads it once, so that every host gets the same.

A Spec is all that an environment is built from, a SoftwareEnv is all the software of one task, and an ImageChooser
applies `container_rules`. The digests made here are part of stored keys and records, so their inputs must not change.
"""

from __future__ import annotations

import os
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING

from pwflow.config.checkout import Checkout
from pwflow.config.containers import Container, ContainerRule
from pwflow.config.settings import Settings
from pwflow.config.units import show_size
from pwflow.errors import Place, PwflowError
from pwflow.remote.files.stamps import digest
from pwflow.software.versions import Entries, revision
from pwflow.state import FOLDER
from pwflow.state.folder import LISTS

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import ContainerImage, DefineSoftware, SoftwareFiles, StoreLocation

_MOST_BYTES = 256 << 20
_MOST_FILES = 10_000
_LEFT_BY_BUILDS = ("build", ".egg-info", ".venv")
_PASSED_OVER = (".git", "__pycache__", ".DS_Store", ".ipynb_checkpoints")
_Programs = Callable[[], Sequence[str]]  # finds the programs that a task runs, which few rules need


class Spec:
    """All that an environment is built from.

    Files are kept by their absolute paths, and a host lays them out in that shape. No path enters the digest.
    """

    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.kind = kind
        self.file = os.path.abspath(name)  # the file that the installer is given
        self.start = os.getcwd()  # the folder in which the installer starts
        self.files: dict[str, tuple[bytes, bool]] = {}
        self.links: dict[str, str] = {}  # folders of packages, which a host must have itself
        self.reads_in_place = False  # a package folder has an absolute path, so the installer gets no new copy of it
        self.names_index = False  # True if the files say which index pip is to use
        self.filled_in: set[str] = set()  # each `${NAME}` in requirements; in a URL, only git's revision and no login
        self.variables: dict[str, str] = {}
        self.packages: dict[str, str | None] = {}  # each package that is named, with the lowest version that is allowed
        self._hasher = blake2b(digest_size=8)
        self._bytes = 0

    @property
    def digest(self) -> str:
        hasher = self._hasher.copy()
        hasher.update(self.kind.encode())
        return hasher.hexdigest()

    def add_text(self, path: str, text: str, essence: str) -> None:
        """`essence` leaves out what makes no difference, such as comments."""
        self.files[os.path.abspath(path)] = text.encode(), False
        self.add_to_digest(essence)

    def add_to_digest(self, essence: str) -> None:
        self._hasher.update(b"%d\0%s" % (len(essence), essence.encode()))

    def add_files(self, top: str, place: Place | None, skipped: tuple[str, ...] = ()) -> None:
        """Adds a file, or all the files in a folder."""
        if (os.getcwd() + "/").startswith(os.path.join(os.path.realpath(top), "")):
            raise PwflowError(f"'{top}' holds the whole project, so it cannot be a part of an environment", place)
        paths = [] if os.path.isdir(top) else [top]
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if not name.endswith(_PASSED_OVER + skipped)]
            paths += [os.path.join(folder, name) for name in names if not name.endswith((*_PASSED_OVER, "~", ".swp"))]
        for path in sorted(paths):
            try:
                if os.path.exists(path) and not os.path.isfile(path):
                    continue
                with open(path, "rb") as file:
                    data = file.read(min(os.path.getsize(path), _MOST_BYTES + 1))
            except OSError as error:
                raise PwflowError(f"cannot read {path}: {error.strerror}", place) from None
            self._bytes += len(data)
            if self._bytes > _MOST_BYTES or len(self.files) >= _MOST_FILES:
                limit = f"{show_size(_MOST_BYTES)} or {_MOST_FILES:,} files"
                raise PwflowError(f"with {path}, what {self.name} is built from is over the limit of {limit}", place)
            self.files[os.path.abspath(path)] = data, os.access(path, os.X_OK)
            self._hasher.update(b"%s\0%d\0%s" % (os.fsencode(os.path.relpath(path, top)), len(data), data))

    def add_package(self, path: str, place: Place | None) -> None:
        """Adds a local package, by its path from `start`."""
        self.reads_in_place |= os.path.isabs(path) and os.path.isdir(path)
        self.add_files(self.from_start(path), place, _LEFT_BY_BUILDS)

    def from_start(self, path: str) -> str:
        return os.path.relpath(os.path.join(self.start, path))

    def describe(self, versions: Entries) -> SoftwareFiles:
        return {
            "name": self.name,
            "kind": self.kind,
            "digest": self.digest,
            "file": os.path.relpath(self.file, self.start),
            "start": self.start,
            "files": {path: (b2a_base64(data).decode(), runs) for path, (data, runs) in self.files.items()},
            "links": self.links,
            "variables": self.variables,
            "reads_in_place": self.reads_in_place,
            "names_index": self.names_index,
            "versions": versions,
        }


def store_of(settings: Settings) -> StoreLocation:
    folder = settings.software_dir or os.path.join(FOLDER, "software")
    is_inside = not os.path.normpath(folder).startswith(("/", "..", "~", "$"))
    return {"folder": folder, "project": "" if is_inside else os.getcwd()}


class SoftwareEnv:
    """All the software of one task: its environment, container, cache folders and set-up lines."""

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
        """The two functions return what the plan has gone by, however the files have changed since."""
        self.spec, self.container, self._caches, self._setup = spec, container, caches, setup
        self._settings, self._image_digest, self._versions_of = settings, image_digest, versions_of
        self.image = ((container and container.image) or "").removeprefix("docker://")
        self.kind = digest(ascii((spec and (spec.name, spec.digest), container, caches, setup)))
        """Its name in resource requests. Unlike the attachment's id, this is known before a task makes its image."""

    @cached_property
    def attachment(self) -> DefineSoftware:
        """What a worker is told of it. If a task makes the image, that must exist by now. Raises OSError."""
        spec = self.spec
        container: ContainerImage | None = None
        if self.container and (image := self.container.image):
            container = {
                "image": image,
                "digest": (asked_for := self._image_digest(image)),
                "versions": self._versions_of(asked_for),
                "revision": revision(self._versions_of(asked_for)),
                "args": dict(self.container.args or ()),
                "engine": self.container.engine or self._settings.container_engine,
            }
        return {
            "op": "software",
            "do": "learn",
            "id": digest(ascii((spec and (spec.name, spec.digest), container, self._caches, self._setup))),
            "kind": self.kind,
            "software": spec.describe(self._versions_of(spec.digest)) if spec else None,
            "container": container,
            "caches": self._caches,
            "setup": self._setup + "\n" if self._setup else "",
            "store": store_of(self._settings),
            "scratch": LISTS,
            "file_wait": self._settings.file_wait,
        }


class ImageChooser:
    """Finds the first of the `container_rules` that a task meets."""

    def __init__(self, rules: Sequence[ContainerRule]) -> None:
        self._rules = rules
        self._checkout = Checkout()
        self._required: dict[tuple[str, Spec | None], bool] = {}

    def choose(self, task: str, programs: _Programs, spec: Spec | None) -> ContainerRule | None:
        for rule in self._rules:
            if not self.objection(rule, task, programs, spec):
                return rule
        return None

    def objection(self, rule: ContainerRule, task: str, programs: _Programs, spec: Spec | None) -> str:
        """Returns the name of the rule's first condition that the task does not meet, if there is one."""
        for name, pattern in rule.patterns:
            texts = [task] if name == "task" else programs() if name == "program" else [getattr(self._checkout, name)]
            if not any(map(pattern.search, texts)):
                return name
        if rule.requirements and (rule.label, spec) not in self._required:
            self._required[rule.label, spec] = spec is not None and all(_has(spec, *one) for one in rule.requirements)
        return "requirements" if rule.requirements and not self._required[rule.label, spec] else ""


def _has(spec: Spec, name: str, specifier: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    name = canonicalize_name(name)
    if not specifier:
        return name in spec.packages
    try:
        return SpecifierSet(specifier).contains(Version(spec.packages.get(name) or ""), prereleases=True)
    except InvalidVersion:
        return False
