"""Keeps Python from running the cached bytecode of a user's module that has been edited since.

Python compares only the size of a source and the second of its mtime, and an edit can keep both. No edit keeps the
ctime, so a cache is trusted here only if it was written well after that.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import CodeType

_MARGIN = 2 * 10**9  # an edit may come between Python's reading of a source and its writing of the cache
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")

compiled: dict[str, tuple[bytes, CodeType]] = {}
"""The source and code of each module that was compiled, by its path."""


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    return file.startswith(STANDARD_LIBRARY) or _LIBRARY_FOLDERS[0] in file or _LIBRARY_FOLDERS[1] in file


def remove_outdated(sources: Iterable[str]) -> bool:
    """For other Pythons, of any version, that are about to import these files. False if a cache had to stay."""
    all_gone = True
    listings: dict[str, list[str]] = {}
    for source in sources:
        folder, name = os.path.split(os.path.abspath(source))
        if not name.endswith(".py"):
            continue
        prefix = os.environ.get("PYTHONPYCACHEPREFIX")
        for caches in (os.path.join(folder, "__pycache__"), *([prefix + folder] if prefix else ())):
            if caches not in listings:
                try:
                    listings[caches] = os.listdir(caches)
                except OSError:
                    listings[caches] = []
            for each in listings[caches]:
                cache = os.path.join(caches, each)
                if each.startswith(name[:-2]) and each.endswith(".pyc") and not _is_current(cache, source):
                    try:
                        os.unlink(cache)
                    except OSError:
                        all_gone = all_gone and not os.path.exists(cache)
    return all_gone


def distrust_caches() -> None:
    """For this process. The loader itself is changed, so that modules loaded by their path are covered too."""
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]


def compile_source(path: str) -> CodeType:
    """Compiles a file, unless this process or the one that it was forked from has compiled the same text."""
    with open(path, "rb") as file:
        source = file.read()
    known = compiled.get(path)
    if not known or known[0] != source:
        known = compiled[path] = source, compile(source, path, "exec", dont_inherit=True)
    return known[1]


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = os.fspath(loader.path)
    if not is_installed(path) and not (name or "").startswith("pwflow."):
        cache = sys.modules["_frozen_importlib_external"].cache_from_source(path)  # importlib.util is slow to import
        if not _is_current(cache, path):
            return compile_source(path)
    return super(SourceFileLoader, loader).get_code(name)


def _is_current(cache: str, source: str) -> bool:
    try:
        return os.stat(cache).st_mtime_ns > max(os.stat(source).st_ctime_ns, os.lstat(source).st_ctime_ns) + _MARGIN
    except OSError:
        return False
