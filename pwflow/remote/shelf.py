"""Guards a work folder under staged storage, where each file is a copy that many tasks and transfers share."""

from __future__ import annotations

import os
from stat import S_ISREG


class Shelf:
    """Paths are relative to the work folder, which is the current one."""

    def __init__(self) -> None:
        self._outputs: set[str] = set()
        self._first_seen: dict[str, tuple[int, dict[str, tuple[int, int] | None]]] = {}
        """For each input, its version, and the size and mtime of it and of each file in it."""
        self._replaced: set[str] = set()
        """What the master or a task's outputs have rightly written over."""

    def claim(self, outputs: list[str]) -> None:
        self._outputs.update(outputs)
        self._replaced.update(outputs)

    def disclaim(self, path: str) -> None:
        self._outputs.discard(path)
        self._replaced.add(path)
        if os.path.isdir(path):  # it is about to be sent again, with what the master has put into it since
            self._first_seen.pop(path, None)

    def is_claimed(self, path: str) -> bool:
        """Whether a task here makes it. The master's directory around it may hold an older one."""
        path = os.path.normpath(path)
        while path and path not in self._outputs:
            path = os.path.dirname(path)
        return bool(path)

    def check_inside(self, path: str) -> None:
        """Raises OSError if a link that a task has left would lead a write or a removal to the host's own files."""
        folder = os.path.realpath(os.path.dirname(path))
        if not os.path.join(folder, "").startswith(os.path.join(os.getcwd(), "")):
            raise OSError("a link leads out of the work folder")

    def check_unchanged(self, versions: dict[str, int]) -> None:
        """Raises OSError unless each file is as its first reader found it. The master cannot see such a change."""
        for path, version in versions.items():
            first = self._first_seen.get(path)
            if first is None or first[0] != version:
                inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
                self._first_seen[path] = version, {each: _look(each) for each in (path, *inside)}
                continue
            for each, seen in first[1].items():
                if _look(each) != seen and not self._is_excused(each, path):
                    raise OSError(
                        f"an earlier task has changed this host's copy of {each}; "
                        "with staged storage, no task may change an input that others read"
                    )

    def _is_excused(self, path: str, directory: str) -> bool:
        """Whether a file within an input may differ from what its first reader found."""
        while len(path) > len(directory) and path not in self._replaced and os.path.basename(path) != "__pycache__":
            path = os.path.dirname(path)
        return len(path) > len(directory)


def _look(path: str) -> tuple[int, int] | None:
    """A directory only has to be there, since outputs may be put in it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if S_ISREG(status.st_mode) else (0, 0)
