"""What a function uses, and whether a host can import it. Packing and fingerprints both ask here, so they agree."""

from __future__ import annotations

import dis
import linecache
import re
import sys
from collections.abc import Iterable
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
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
    """The names that some code mentions, including the code nested in it."""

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
    """The values of a function's closure and defaults, by name."""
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
    """The submodules that code may reach through the packages among `values`: `import a.b` binds only `a`."""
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
    """True for a module that uses `Workflow`. Like a Workflowfile, it must not be imported on a host."""
    if package_of(module.__name__) == "pwflow":
        return False
    values = list(vars(module).values())
    if any(is_master_only(value if type(value) in (type, FunctionType) else type(value)) for value in values):
        return True
    if not any(value is sys.modules["pwflow"] for value in values):
        return False
    return bool(re.search(r"\.Workflow\b", "".join(linecache.getlines(vars(module).get("__file__") or ""))))


def exporting_module(method: MethodType | BuiltinMethodType) -> ModuleType | None:
    """The module that offers this bound method as a function, as `random` does. Its object is not to be copied."""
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
