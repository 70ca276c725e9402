"""All that an environment is built from. The master reads it once, so every host builds the same."""

from __future__ import annotations

import os
from binascii import b2a_base64
from hashlib import blake2b
from typing import Any

from pwflow.errors import Place, PwflowError
from pwflow.units import show_size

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
