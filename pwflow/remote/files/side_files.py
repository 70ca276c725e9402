"""Finds the files that an attempt writes beside its outputs without declaring them, as an index beside its file.

Only the result cache and staged storage need to know. Without a private folder, a name and a change are all the
evidence that there is, so the master has the last word on whose a file is.
"""

from __future__ import annotations

import os
from threading import Lock

from pwflow.remote.files.stamps import stamp
from pwflow.remote.finding import is_set_aside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MOST = 20_000  # so that all fit in one message
_MOST_READ = 64
_lock = Lock()
_running: set[SideFiles] = set()
_unclaimed: set[str] = set()
"""New files in a work folder that any of the running attempts may still be writing."""


def starts_of(outputs: Iterable[str]) -> tuple[str, ...]:
    """How the paths start that are named after these, as ref.2.bt2 is after ref.1.bt2."""
    stems = [(folder + slash, name) for folder, slash, name in (path.rpartition("/") for path in outputs)]
    return tuple(folder + name[0] + name[1:].partition(".")[0] + sign for folder, name in stems for sign in "._")


class SideFiles:
    """Make it before the action runs, and `close` it however that ends."""

    def __init__(self, outputs: list[str], is_work_folder: bool) -> None:
        """From a work folder the files will be fetched, so none is reported while another attempt may write it."""
        self._outputs = outputs
        self._starts = starts_of(outputs)
        self._is_work_folder = is_work_folder
        with _lock:
            _running.add(self)
        self._before = self._look()

    def _look(self) -> dict[str, tuple[int, int, str] | None]:
        """The paths in the outputs' folders. Those that are named after an output have their size and mtime."""
        found: dict[str, tuple[int, int, str] | None] = {}
        for folder in {path[: path.rfind("/") + 1] for path in self._outputs}:
            for path in [folder + name for name in os.listdir(folder + ".")]:
                found[path] = _stamp_of(path, -1) if path.startswith(self._starts) else None
        return found

    def changed(self, hash_limit: int) -> dict[str, tuple[int, int, bool, str]]:
        """The size and mtime of each, whether it is new, and for the first few small ones a digest."""
        before = self._before
        paths = {path for path, state in self._look().items() if before.get(path, ()) != state}
        paths = set(filter(self._may_be_side_file, paths))
        with _lock:
            _running.discard(self)
            if self._is_work_folder:
                others = tuple(start for other in _running for start in other._starts)
                own = {path for path in paths if path.startswith(self._starts) and not path.startswith(others)}
                _unclaimed.update(filter(os.path.isfile, paths))
                paths = own if _running else own | _unclaimed
                _unclaimed.difference_update(paths)
        likeliest = sorted(paths, key=lambda path: (not path.startswith(self._starts), path))[:_MOST]
        stamps = {path: _stamp_of(path, hash_limit if at < _MOST_READ else -1) for at, path in enumerate(likeliest)}
        return {path: (seen[0], seen[1], path not in before, seen[2]) for path, seen in stamps.items() if seen}

    def _may_be_side_file(self, path: str) -> bool:
        name = os.path.basename(path)
        is_hidden = name[0] == "." and not path.startswith(self._starts)
        return not (path in self._outputs or is_hidden or is_set_aside(name) or name == "__pycache__")

    def close(self) -> None:
        with _lock:
            _running.discard(self)


def _stamp_of(path: str, hash_limit: int) -> tuple[int, int, str] | None:
    try:
        return stamp(path, hash_limit)
    except OSError:
        return None
