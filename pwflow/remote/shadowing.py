"""Keeps a project's own `queue.py` or `json.py` away from pwflow, the standard library and other libraries.

The project's folder comes first on `sys.path`, so such a file would take the place of Python's module for everyone.
Here only the user's code gets it. The two modules then share one name, and take turns in `sys.modules`.
"""

from __future__ import annotations

import builtins
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

from pwflow.remote.bytecode import STANDARD_LIBRARY, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

_plain_import = builtins.__import__
_waiting: dict[str, dict[str, ModuleType]] = {}
"""For each shared name, the module that is out of `sys.modules` at present, with its submodules."""
reserved: set[str] = set()
"""What the master had imported before any of the user's code ran. The user gets the same, as with `os` in Python."""


def protect(names: Iterable[str] | None = None) -> None:
    """`names` are the master's `reserved`, on a host."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        loaded = [name for name in sys.modules if "." not in name and not _is_users_module(sys.modules[name])]
        reserved.update(loaded if names is None else names)
        for name in loaded:
            if name not in reserved and getattr(sys.modules[name], "__file__", None) and _is_shadowed(name):
                _share(name)


def import_as_user(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if top in _waiting and top in sys.modules and not _is_users_module(sys.modules[top]):
        _swap(top)
    return import_module(name)


def is_users(namespace: Any) -> bool:
    """Whether these are the globals of the user's code."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name in ("__workflow__", "__main__"):
        return True
    return isinstance(file, str) and not is_installed(file) and name.partition(".")[0] != "pwflow"


class _Finder:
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
