"""Describes a class by what its author wrote, without what one version of Python has generated for it."""

from __future__ import annotations

import sys
from collections import namedtuple
from enum import Enum
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from pwflow.frontends.workflowfile.python.functions import annotations_of, package_of

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BOOKKEEPING = {
    *("__module__", "__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl", "__classdictcell__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__firstlineno__", "__static_attributes__"),
    *("__orig_bases__", "__parameters__", "__type_params__", "__dataclass_fields__", "__dataclass_params__"),
}
_ENUM_HOOKS = {"__new_member__", "_new_member_", "_generate_next_value_"}  # used only to make the members
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_SETTINGS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")

Dataclass = tuple[dict[str, bool], list[tuple[str, bool, dict[str, Any]]]]
"""The decorator's options; and for each field its name, whether it is an InitVar, and the arguments of `field`."""


class ClassParts(NamedTuple):
    """A class taken apart, so that it can be digested, or rebuilt by another version of Python."""

    attributes: dict[str, Any]
    members: dict[str, Any]  # of an enum
    member_attributes: dict[str, dict[str, Any]]
    named_tuple: tuple[tuple[str, ...], list[Any]] | None  # fields and defaults
    dataclass: Dataclass | None


def is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_users_method(value: object) -> bool:
    """False for a method that is generated or that comes from the standard library."""
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    generated = code.co_filename == "<string>" and "__create_fn__" in getattr(code, "co_qualname", "__create_fn__")
    return not generated and package_of(function.__globals__.get("__name__")) not in sys.stdlib_module_names


def has_forward_fields(cls: type) -> bool:
    """True for a dataclass with forward references. From Python 3.14 they would pickle all their module's globals."""
    fields = getattr(cls, "__dataclass_fields__", {}).values() if sys.version_info >= (3, 14) else ()
    return any("ForwardRef(" in repr(field.type) for field in fields)


def describe(cls: Any) -> ClassParts:
    own = vars(cls)
    members, member_attributes, named_tuple, dataclass = {}, {}, None, None
    generated: set[str] = set()
    dropped = set(_BOOKKEEPING)
    if issubclass(cls, Enum):
        for name, member in cls.__members__.items():
            members[name] = member.value
            member_attributes[name] = {key: value for key, value in vars(member).items() if not _is_enums_own(key)}
        generated = set(filter(_is_enums_own, own))
        dropped |= {*members, *_ENUM_HOOKS}
    elif tuple in cls.__bases__ and "_field_defaults" in own:
        named_tuple = (cls._fields, list(cls._field_defaults.values()))
        generated = set(vars(namedtuple("Model", ())))
        dropped |= {*cls._fields, "__new__"}
    elif "__dataclass_fields__" in own:
        dataclass = _describe_dataclass(cls)
        generated = {name for name, value in own.items() if _is_dataclass_method(name, value)}
        dropped |= {name for name, _, _ in dataclass[1]}
        if not isinstance(own.get("__doc__"), str | None):  # 3.15 writes it on demand
            dropped.add("__doc__")
    attributes = {
        name: value
        for name, value in own.items()
        if name not in dropped
        and not isinstance(value, MemberDescriptorType | GetSetDescriptorType)
        and (name not in generated or is_users_method(value))
    }
    return ClassParts(attributes, members, member_attributes, named_tuple, dataclass)


def _is_enums_own(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _is_dataclass_method(name: str, value: object) -> bool:
    if not isinstance(value, FunctionType):
        return name == "__hash__"
    return is_dunder(name) and value.__module__ != "functools"  # those are from `total_ordering`


def _describe_dataclass(cls: Any) -> Dataclass:
    import dataclasses

    fields = []
    for name in annotations_of(cls):
        field = cls.__dataclass_fields__.get(name)
        kind = field._field_type.name if field else None
        if kind in ("_FIELD", "_FIELD_INITVAR"):
            settings = {
                key: value for key in _FIELD_SETTINGS if (value := getattr(field, key)) is not dataclasses.MISSING
            }
            fields.append((name, kind == "_FIELD_INITVAR", settings | {"metadata": dict(field.metadata)}))
    return {name: getattr(cls.__dataclass_params__, name) for name in _DATACLASS_OPTIONS}, fields
