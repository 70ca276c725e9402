"""Changes how Python imports the user's modules, on the master and on hosts, to prevent two silent mistakes.

Stale bytecode: Python compares only the size of a source and the second of its mtime, and an edit can keep both. No
edit keeps the ctime, so after `distrust_caches` a cache is used only if it was written well after that.

Shadowing: the project's folder comes first on `sys.path`, so its own `queue.py` would replace Python's for everyone.
After `protect` only the user's code gets it. The two modules share one name, and take turns in `sys.modules`.
"""

from __future__ import annotations

import builtins
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import CodeType, FrameType, ModuleType
    from typing import Any


_MARGIN = 2 * 10**9  # an edit may come between Python's reading of a source and its writing of the cache
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")

compiled: dict[str, tuple[bytes, CodeType]] = {}
"""The source and code of each module that this process has compiled, by its path."""
_plain_import = builtins.__import__
_waiting: dict[str, dict[str, ModuleType]] = {}
"""For each shared name, the module that is out of `sys.modules` at present, with its submodules."""
reserved: set[str] = set()
"""The modules that the master had imported before any user code ran. As with `os`, the user cannot shadow these."""


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    return file.startswith(STANDARD_LIBRARY) or _LIBRARY_FOLDERS[0] in file or _LIBRARY_FOLDERS[1] in file


def is_users(namespace: Any) -> bool:
    """Whether these are the globals of the user's code."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name in ("__workflow__", "__main__"):
        return True
    return isinstance(file, str) and not is_installed(file) and name.partition(".")[0] != "pwflow"


def remove_outdated(sources: Iterable[str]) -> bool:
    """Remove the stale caches of files that other Pythons are about to import. Returns False if one had to stay."""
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
    """Make this process ignore stale caches. The loader itself is patched, to cover modules loaded by path too."""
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


def protect(names: Iterable[str] | None = None) -> None:
    """Keep the user's modules from shadowing others. On a host, `names` are the master's `reserved`."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        loaded = [name for name in sys.modules if "." not in name and not _is_users_module(sys.modules[name])]
        reserved.update(loaded if names is None else names)
        for name in loaded:
            if name not in reserved and getattr(sys.modules[name], "__file__", None) and _is_shadowed(name):
                _share(name)


def import_as_user(name: str) -> ModuleType:
    """Import a module as the user's code would get it."""
    top = name.partition(".")[0]
    if top in _waiting and top in sys.modules and not _is_users_module(sys.modules[top]):
        _swap(top)
    return import_module(name)


class _Finder:
    """Notices an import of a shadowed name, and gives Python's own module to any importer but the user."""

    @staticmethod
    def find_spec(name: str, path: object = None, _: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        importer = frame.f_globals if frame else {}
        if frame and frame.f_code is _import.__code__:
            importer = frame.f_locals["globals"] or {}
        is_for_user = is_users(importer) or (frame is not None and frame.f_code is import_as_user.__code__)
        # A user may well put another version of a library first, for other libraries too, but not for pwflow.
        is_ours = not is_for_user and str(importer.get("__name__")).startswith("pwflow.")
        folders = [folder for folder in map(str, sys.path) if _is_standard(folder, or_installed=is_ours)]
        spec = PathFinder.find_spec(name, folders)
        if not spec or not spec.origin or not _is_shadowed(name):
            return None
        if name not in reserved:
            _share(name)
        return None if is_for_user and name not in reserved else spec


def _is_standard(folder: str, or_installed: bool) -> bool:
    folder = os.path.join(folder, "")
    return is_installed(folder) if or_installed else folder.startswith(STANDARD_LIBRARY) and "-packages/" not in folder


def _is_shadowed(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    return bool(spec and spec.origin and not is_installed(spec.origin))


def _is_users_module(module: object) -> bool:
    return is_users(getattr(module, "__dict__", {}))


def _share(name: str) -> None:
    _waiting.setdefault(name, {})
    builtins.__import__ = _import


def _swap(top: str) -> None:
    leaving = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}
    sys.modules.update(_waiting[top])
    _waiting[top] = leaving


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    """Replaces `__import__`, to put the right one of two modules of a name into `sys.modules` first."""
    importer = globals or {}
    top = str(importer.get("__package__") if level else name).partition(".")[0]
    if top not in _waiting or top not in sys.modules or is_users(importer) == _is_users_module(sys.modules[top]):
        return _plain_import(name, globals, locals, fromlist, level)
    _swap(top)
    try:
        return _plain_import(name, globals, locals, fromlist, level)
    finally:
        if not is_users(importer):  # pickle looks for the user's classes in `sys.modules`
            _swap(top)
