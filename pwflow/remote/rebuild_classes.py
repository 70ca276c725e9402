"""Makes classes that travelled by value from another version of Python. Pickles call what is here.

What Python generates for a dataclass, a named tuple or an enum differs by version, so it is generated again.
"""

from __future__ import annotations

import sys
import types
from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# By the master's key, so that an action and its params agree on what a class is.
_made: dict[int, type] = {}


def make_class(key: int, name: str, bases: tuple[type, ...], meta: type, body: dict[str, Any]) -> type:
    """Make an empty class, or an enum whose members are in `body`."""

    def fill(namespace: dict[str, Any]) -> None:
        for item in body.items():
            namespace.__setitem__(*item)  # `update` would bypass an enum's bookkeeping

    if key not in _made:
        _made[key] = types.new_class(name, bases, {"metaclass": meta}, fill)
    return _made[key]


def make_named_tuple(key: int, name: str, fields: tuple[str, ...], defaults: list[Any]) -> type:
    if key not in _made:
        _made[key] = namedtuple(name, fields, defaults=defaults, rename=True)
    return _made[key]


def fill_class(cls: type, state: tuple[dict[str, Any], dict[str, dict[str, Any]], Any]) -> None:
    attributes, member_attributes, dataclass = state
    for name, value in attributes.items():
        setattr(cls, name, value)
    for name, values in member_attributes.items():
        vars(getattr(cls, name)).update(values)
    if dataclass and "__dataclass_fields__" not in vars(cls):
        _make_dataclass(cls, *dataclass)


def _make_dataclass(cls: type, options: dict[str, bool], fields: list[tuple[str, bool, dict[str, Any]]]) -> None:
    import dataclasses

    cls.__annotations__ = {name: dataclasses.InitVar if init_only else object for name, init_only, _ in fields}
    for name, _, settings in fields:
        if sys.version_info < (3, 10):
            settings.pop("kw_only", None)
        setattr(cls, name, dataclasses.field(**settings))
    dataclasses.dataclass(**options)(cls)


def fill_instance(instance: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        object.__setattr__(instance, name, value)
