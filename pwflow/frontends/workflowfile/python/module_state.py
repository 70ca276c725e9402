"""Notices what the master changes in the user's modules after their import, which a host would not see."""

from __future__ import annotations

import sys
from importlib.machinery import SourceFileLoader
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

from pwflow.remote.python.isolation import is_users

_MOST_ITEMS = 2000  # compared for each variable, so that a large table costs little
_SCALARS = (str, bytes, int, float, complex, type(None))

_as_imported: dict[ModuleType, dict[str, list[object]]] = {}
_importing: list[ModuleType] = []


def watch_imports() -> None:
    """From now on, take a snapshot of each of the user's modules once it is imported."""
    SourceFileLoader.exec_module = _exec_module  # type: ignore[method-assign, assignment]


def has_changed(module: ModuleType, name: str) -> bool:
    return module in _as_imported and _as_imported[module].get(name) != _state(vars(module)[name])


def _exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
    if not is_users(vars(module)):
        return super(SourceFileLoader, loader).exec_module(module)
    # A change that one module makes to another during its import is made on a host too, so it joins the snapshot.
    before = {} if _importing else {each: _states(each) for each in _as_imported if _is_loaded(each)}
    _importing.append(module)
    is_outermost = len(_importing) == 1
    try:
        super(SourceFileLoader, loader).exec_module(module)
    finally:
        if is_outermost:
            for each, states in before.items():
                _as_imported[each].update(item for item in _states(each).items() if item[1] != states.get(item[0]))
            _as_imported.update({each: _states(each) for each in _importing})
            _importing.clear()


def _is_loaded(module: ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module


def _states(module: ModuleType) -> dict[str, list[object]]:
    return {name: _state(value) for name, value in list(vars(module).items()) if not name.startswith("__")}


def _state(value: object) -> list[object]:
    """A flat copy of the plain data in a value. Anything else counts only by its identity."""
    items: list[Any] = [value]
    state: list[object] = []
    for item in items:
        kind, room = type(item), max(0, _MOST_ITEMS - len(items))
        if issubclass(kind, _SCALARS):
            state.append(repr(item) if issubclass(kind, float) else item)  # NaN differs from itself
        elif issubclass(kind, dict | list | tuple | set | frozenset):
            state.append(len(item))
            items += islice(item, room)
            items += islice(item.values(), room) if issubclass(kind, dict) else ()
        elif kind is SimpleNamespace or _is_users_class(item if issubclass(kind, type) else kind):
            # Private attributes and cached properties are filled by merely using the object.
            attributes = getattr(item, "__dict__", {}).items()
            items += islice((each for each in attributes if each[0][0] != "_" and not _is_cached(kind, each[0])), room)
        else:
            state.append(id(item))
    return state


def _is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def _is_cached(kind: type, name: str) -> bool:
    return hasattr(getattr(kind, name, None), "attrname")
