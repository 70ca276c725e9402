"""All that an environment is built from. The master reads it once, so every host builds the same."""

from __future__ import annotations

import json
import os
import subprocess
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

from pwflow.config.containers import Container, ContainerRule
from pwflow.config.settings import Settings
from pwflow.config.units import show_size
from pwflow.errors import Place, PwflowError
from pwflow.remote.files.stamps import digest
from pwflow.remote.machine import APPTAINERS, find_program
from pwflow.remote.software.engines import CONTENT_FORMAT, engines_for, file_of, source_for
from pwflow.software.checkout import Checkout
from pwflow.state.folder import FOLDER, LISTS, cannot_write

_MOST_BYTES = 256 << 20
_MOST_FILES = 10_000
_LEFT_BY_BUILDS = ("build", ".egg-info", ".venv")
_PASSED_OVER = (".git", "__pycache__", ".DS_Store", ".ipynb_checkpoints")


class Spec:
    """Files are kept by their absolute paths, and a host lays them out in that shape. No path enters the digest."""

    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.kind = kind
        self.file = os.path.abspath(name)
        """What the builder is given: absolute, or from `start`, the folder that it starts in."""
        self.start = os.getcwd()
        self.files: dict[str, tuple[bytes, bool]] = {}
        self.links: dict[str, str] = {}
        """Folders of packages, which a host must have itself."""
        self.reads_in_place = False
        """It names a package folder by an absolute path, so the installer does not get a new copy of that."""
        self.names_index = False
        """Its files say which index pip is to use."""
        self.filled_in: set[str] = set()
        """The variables that its requirements name as `${NAME}`. Of a URL only git's revision counts, and no login."""
        self.variables: dict[str, str] = {}
        self.packages: dict[str, str | None] = {}
        """Each that is named, with the lowest version that is allowed."""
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
        """A file, or all those in a folder."""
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
                    data = file.read(_MOST_BYTES + 1)
            except OSError as error:
                raise PwflowError(f"cannot read {path}: {error.strerror}", place) from None
            self._bytes += len(data)
            if self._bytes > _MOST_BYTES or len(self.files) >= _MOST_FILES:
                limit = f"{show_size(_MOST_BYTES)} or {_MOST_FILES:,} files"
                raise PwflowError(f"with {path}, what {self.name} is built from is over the limit of {limit}", place)
            self.files[os.path.abspath(path)] = data, os.access(path, os.X_OK)
            self._hasher.update(b"%s\0%d\0%s" % (os.fsencode(os.path.relpath(path, top)), len(data), data))

    def add_package(self, path: str, place: Place | None) -> None:
        """A local one, by its path from `start`."""
        self.reads_in_place |= os.path.isabs(path) and os.path.isdir(path)
        self.add_files(self.from_start(path), place, _LEFT_BY_BUILDS)

    def from_start(self, path: str) -> str:
        return os.path.relpath(os.path.join(self.start, path))

    def message(self) -> dict[str, Any]:
        files = {path: (b2a_base64(data).decode(), runs) for path, (data, runs) in self.files.items()}
        return {
            **{key: getattr(self, key) for key in ("name", "kind", "digest", "start", "links", "variables")},
            "reads_in_place": self.reads_in_place,
            "names_index": self.names_index,
            "file": os.path.relpath(self.file, self.start),
            "files": files,
        }


# Which version of each image and environment the project's results are made with.
#
# A tag may come to name another image, and a requirement that is not pinned another release, while the workflow stays
# as
# it is. So `.pwflow/versions.json` has an entry for each, under its key: the digest of what the workflow asks for, and
# one of the platform. An entry has the version that holds `now`, the `host` that had it, and a digest of the `first`.
# Tasks depend on the versions that are not the first, so a record that was made before any entry stands.


_PATH = os.path.join(FOLDER, "versions.json")
_FIELDS = ("first", "now", "host")

Entries = dict[str, dict[str, str]]


class Versions:
    """Its methods raise PwflowError."""

    def __init__(self) -> None:
        self._entries = _read()
        self._unsaved: Entries = {}

    def of(self, asked_for: str) -> Entries:
        """Those of one image or environment, by its digest."""
        return {key: entry for key, entry in self._entries.items() if key.startswith(asked_for + "-")}

    def note(self, key: str, version: str, host: str) -> None:
        entry = self._entries.get(key)
        if not entry or entry["now"] != version:
            self._entries[key] = {"first": entry["first"] if entry else digest(version), "now": version, "host": host}
            self._unsaved[key] = self._entries[key]

    def save(self) -> None:
        """The caller holds the folder's lock."""
        if not self._unsaved:
            return
        try:
            with open(_PATH + ".new", "w") as file:
                json.dump(_read() | self._unsaved, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            os.replace(_PATH + ".new", _PATH)
        except OSError as error:
            raise cannot_write(error) from None
        self._unsaved = {}


def _read() -> Entries:
    try:
        with open(_PATH, "rb") as file:
            return {key: {f: str(entry[f]) for f in _FIELDS} for key, entry in json.load(file).items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise PwflowError(f"cannot read this file: {error.strerror}", (_PATH, 0)) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        advice = "remove it to take the present images and environments for those of the existing results"
        raise PwflowError(f"this file is damaged; {advice}", (_PATH, 0)) from None


def revision(entries: Entries) -> str:
    """What tasks depend on. It is empty while each entry has its first version."""
    later = sorted((key, entry["now"]) for key, entry in entries.items() if digest(entry["now"]) != entry["first"])
    return digest(ascii(later)) if later else ""


# All the software of one task, as a worker is told of it.


def store_of(settings: Settings) -> dict[str, str]:
    folder = settings.software_dir or os.path.join(FOLDER, "software")
    is_inside = not os.path.normpath(folder).startswith(("/", "..", "~", "$"))
    return {"folder": folder, "project": "" if is_inside else os.getcwd()}


class SoftwareEnv:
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
    def attachment(self) -> dict[str, Any]:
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


# Which rule chooses a task's image, and which image a name stands for on this machine.


_PATIENCE = 5


class Chooser:
    def __init__(self, rules: Sequence[ContainerRule]) -> None:
        self._rules = rules
        self._checkout = Checkout()
        self._required: dict[tuple[str, Spec | None], bool] = {}

    def choose(self, task: str, programs: Callable[[], Sequence[str]], spec: Spec | None) -> ContainerRule | None:
        for rule in self._rules:
            if not self.objection(rule, task, programs, spec):
                return rule
        return None

    def objection(
        self, rule: ContainerRule, task: str, programs: Callable[[], Sequence[str]], spec: Spec | None
    ) -> str:
        """The first of its conditions that does not hold, if any."""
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


def local_engine(image: str, chosen: str | None) -> str | None:
    """The engine that this machine would use, if that keeps images under their names."""
    name = chosen or next(filter(find_program, engines_for(image)), None)
    return None if name in APPTAINERS or file_of(image) else name


def local_versions(engine: str, images: Sequence[str]) -> dict[str, str]:
    """Of those that it has. No registry is asked, and a task that needs an image will say what is wrong with it."""
    argv = [engine, "image", "inspect", "--format", CONTENT_FORMAT, *(source_for(engine, image) for image in images)]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = [line for line in os.fsdecode(done.stdout).split("\n") if line]
    if len(lines) == len(images):
        return dict(zip(images, map(digest, lines), strict=True))
    # The lines do not say which images are missing.
    singly = (local_versions(engine, [image]) for image in images if 0 < len(lines) < len(images))
    return {image: version for found in singly for image, version in found.items()}
