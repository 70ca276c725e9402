"""What a function uses, and whether a host can import it. Packing and fingerprints agree because both ask here."""

from __future__ import annotations

import dis
import linecache
import re
import sys
from collections import namedtuple
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from pwflow.remote.python.unpacking import SCRIPTS

CachedFunction: type[Any] = type(lru_cache(print))
ROUTINES = (FunctionType, BuiltinMethodType, MethodType, CachedFunction)


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]  # after `from module import`
    level: int  # leading dots


class Names(NamedTuple):
    """What some code mentions, with the code nested in it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[Import, ...]
    attributes_read: frozenset[str]
    attributes_set: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    read, attributes, imports = set(), set(code.co_names), []
    loaded, stored = set(), set()
    class_locals = {"__name__", "__annotations__"}  # every class body reads these
    recent: tuple[Any, Any] = (0, None)
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            read.add(argument)
        elif operation == "LOAD_NAME" and argument not in class_locals:
            read.add(argument)
        elif operation == "STORE_NAME":
            class_locals.add(argument)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            loaded.add(argument)
        elif operation == "STORE_ATTR":
            stored.add(argument)
        elif operation == "IMPORT_NAME":
            imports.append(Import(argument, recent[1] or (), recent[0]))
        elif isinstance(argument, CodeType):
            inner = names_in(argument)
            read.update(inner.globals)
            attributes |= inner.attributes
            imports += inner.imports
            loaded |= inner.attributes_read
            stored |= inner.attributes_set
        recent = (recent[1], argument)
    return Names(tuple(sorted(read)), frozenset(attributes), tuple(imports), frozenset(loaded), frozenset(stored))


def used_globals(function: FunctionType) -> dict[str, Any]:
    namespace = function.__globals__
    return {name: namespace[name] for name in names_in(function.__code__).globals if name in namespace}


def own_variables(function: FunctionType) -> dict[str, Any]:
    """The values of its closure and of its defaults."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    variables = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    variables.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            pass  # not assigned yet
    return variables


def annotations_of(thing: FunctionType | type) -> dict[str, Any]:
    try:
        return thing.__annotations__
    except NameError:  # from Python 3.14 they are evaluated only now, and may name what was never imported
        if sys.version_info >= (3, 14):
            import annotationlib

            return annotationlib.get_annotations(thing, format=annotationlib.Format.STRING)
        raise


def used_submodules(code: CodeType, values: Iterable[object]) -> list[str]:
    """After `import a.b`, a function holds only `a`. Return each such `a.b` that it may reach."""
    found = [value.__name__ for value in values if type(value) is ModuleType and "__path__" in vars(value)]
    packages = len(found)
    for package in found:
        found += [name for each in sorted(names_in(code).attributes) if (name := f"{package}.{each}") in sys.modules]
    return found[packages:]


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_master_only(thing: object) -> bool:
    """Whether a function or class is from a part of pwflow that hosts do not have."""
    name = getattr(thing, "__module__", None)
    return package_of(name) == "pwflow" and not str(name).startswith("pwflow.remote")


def is_importable(thing: Any) -> bool:
    """Whether a host gets this function or class by importing its module."""
    name = getattr(thing, "__module__", None)
    module = sys.modules.get(name or "")
    if module is None or name in SCRIPTS:
        return False
    found: object = module
    for part in getattr(thing, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is thing and not declares_workflow(module)


@lru_cache(maxsize=1024)
def declares_workflow(module: ModuleType) -> bool:
    """A module that uses `Workflow` is treated like a Workflowfile: it runs on the master only."""
    if package_of(module.__name__) == "pwflow":
        return False
    values = list(vars(module).values())
    if any(is_master_only(value if type(value) in (type, FunctionType) else type(value)) for value in values):
        return True
    if not any(value is sys.modules["pwflow"] for value in values):
        return False
    return bool(re.search(r"\.Workflow\b", "".join(linecache.getlines(vars(module).get("__file__") or ""))))


def exporting_module(method: MethodType | BuiltinMethodType) -> ModuleType | None:
    """The module that offers a bound method as a function, as `random` does. Its hidden object is no value to copy."""
    if isinstance(method.__self__, ModuleType):
        return None  # a plain function written in C
    module = sys.modules.get(type(method.__self__).__module__)
    name = getattr(method, "__name__", "")
    return module if module and module.__name__ not in SCRIPTS and vars(module).get(name) is method else None


def inside(action: Any) -> object:
    """What a partial, a bound method or a decorator's wrapper calls. None if a host imports the wrapper whole."""
    if isinstance(action, partial):
        return action.func
    if isinstance(action, MethodType):
        return action.__func__
    if isinstance(action, FunctionType | CachedFunction) and not is_importable(action):
        return getattr(action, "__wrapped__", None)
    return None


def innermost(action: object) -> object:
    while (inner := inside(action)) is not None:
        action = inner
    return action


# Describes a class by what its author wrote, without what one version of Python generated for it.


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BOOKKEEPING = {
    *("__module__", "__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl", "__classdictcell__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__firstlineno__", "__static_attributes__"),
    *("__orig_bases__", "__parameters__", "__type_params__", "__dataclass_fields__", "__dataclass_params__"),
}
_ENUM_HOOKS = {"__new_member__", "_new_member_", "_generate_next_value_"}  # they are done once the members exist
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_SETTINGS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")

Dataclass = tuple[dict[str, bool], list[tuple[str, bool, dict[str, Any]]]]
"""The decorator's options; and for each field its name, whether it is an InitVar, and the arguments of `field`."""


class ClassParts(NamedTuple):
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
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    generated = code.co_filename == "<string>" and "__create_fn__" in getattr(code, "co_qualname", "__create_fn__")
    return not generated and package_of(function.__globals__.get("__name__")) not in sys.stdlib_module_names


def has_forward_fields(cls: type) -> bool:
    """From Python 3.14 such a field's type holds all its module's globals, which a plain pickle would take along."""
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
