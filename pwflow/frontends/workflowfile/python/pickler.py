"""cloudpickle, extended so that what it pickles by value also loads on another version of Python."""

from __future__ import annotations
import __future__

import ast
import functools
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from importlib.util import MAGIC_NUMBER
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any, Optional, is_typeddict

import cloudpickle

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.python import classes, functions
from pwflow.frontends.workflowfile.python.attributes import Assignments
from pwflow.frontends.workflowfile.python.source import Sources
from pwflow.remote.python import randomness, unpacking
from pwflow.remote.python.isolation import import_as_user, is_users
from pwflow.remote.python.unpacking import PROTOCOL

_COPIED = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class PickleCache:
    """What the pickles of one run have in common: the sources of functions, and the keys of classes."""

    def __init__(self, workflow_files: Iterable[str]) -> None:
        self.assignments = Assignments(workflow_files)
        self._sources = Sources()
        # Both are keyed by id, and hold the object so that its id is not used again.
        self._code: dict[int, tuple[CodeType, tuple[Any, ...]]] = {}
        self._classes: dict[int, type] = {}

    def code_arguments(self, code: CodeType) -> tuple[Any, ...]:
        if id(code) not in self._code:
            source = None
            if found := self._sources.find(code):
                node = found.node
                lines = "\n".join(found.lines[node.lineno - 1 : node.end_lineno])
                flags = code.co_flags & __future__.annotations.compiler_flag
                columns = node.col_offset, node.end_col_offset
                source = lines, node.lineno, *columns, found.owner, code.co_freevars, flags
            self._code[id(code)] = code, (MAGIC_NUMBER, marshal.dumps(code), code.co_name, code.co_filename, source)
        return self._code[id(code)][1]

    def refuse_hidden_globals(self, function: FunctionType) -> None:
        """Refuse `globals()[name]` for a name that the code does not also use, since a host would lack it."""
        named = functions.names_in(function.__code__).globals
        found = self._sources.find(function.__code__) if "globals" in named and is_users(function.__globals__) else None
        for node in ast.walk(found.node) if found else ():
            key = _key_in_globals(node)
            name = key.value if isinstance(key, ast.Constant) else None
            if not key or name in named:
                continue
            if name in function.__globals__ or not (name or type(node) is ast.Subscript):
                raise PwflowError(
                    "on its host, globals() holds only what the action names; use the variable by its name, or a dict",
                    (function.__code__.co_filename, key.lineno),
                )

    def class_key(self, cls: type) -> int:
        self._classes[id(cls)] = cls
        return id(cls)


class _Globals:
    """Stands for a module's globals, so that its functions share one dict on the host too."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._basics = {name: namespace[name] for name in ("__name__", "__file__", "__package__") if name in namespace}

    def __reduce__(self) -> tuple[Any, ...]:
        return unpacking.make_globals, (self._basics,)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle. If it then `has_classes`, other versions of Python need a second one that is `portable`."""

    def __init__(self, cache: PickleCache, portable: bool = False) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, PROTOCOL)
        self._cache = cache
        self._portable = portable
        self._globals: dict[int, _Globals] = {}
        self._functions: list[FunctionType] = []
        self.has_classes = False

    def dumps(self, thing: object) -> bytes:
        self.dump(thing)
        self._cache.assignments.refuse_changed(self._functions)
        return self._file.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        if reducer := _REDUCERS.get(type(thing)):
            return reducer(self, thing)
        if isinstance(thing, type):
            return self._class(thing)
        if thing is os.environ:
            return getattr, (os, "environ")
        if isinstance(thing, io.IOBase) and not isinstance(thing, io.StringIO | io.BytesIO):
            if thing is sys.stdout or thing is sys.stderr:
                return getattr, (sys, "stdout" if thing is sys.stdout else "stderr")
            # cloudpickle would send a copy of the content, which is no longer the file.
            raise pickle.PicklingError("it is or holds a file object; open the file inside the action")
        if randomness.is_unseeded(thing):
            return randomness.reduce_unseeded(thing)
        own = vars(type(thing))
        if self._portable and "__slots__" in own and "__dataclass_fields__" in own:
            values = {name: getattr(thing, name) for name in own["__dataclass_fields__"] if hasattr(thing, name)}
            return object.__new__, (type(thing),), values, None, None, unpacking.fill_instance
        return NotImplemented

    def _function(self, function: FunctionType) -> Any:
        _refuse_master_only(function)
        self._cache.assignments.refuse(function)
        self._functions.append(function)
        if functions.is_importable(function):
            return NotImplemented
        if function.__globals__ is vars(functools) and hasattr(function, "registry"):  # it holds weak references
            registry = dict(vars(function)["registry"])
            return functools.singledispatch, (registry[object],), registry, None, None, unpacking.fill_registry
        self._cache.refuse_hidden_globals(function)
        code, used = function.__code__, functions.used_globals(function)
        home = self._globals.setdefault(id(function.__globals__), _Globals(function.__globals__))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        attributes = {name: getattr(function, name) for name in _COPIED} | vars(function)
        attributes.pop("__annotate__", None)  # `wraps` copies it from 3.14 on, and it has no source
        if annotations := functions.annotations_of(function):
            attributes["__annotations__"] = _plain_annotations(annotations)
        submodules = functions.used_submodules(code, [*used.values(), *functions.own_variables(function).values()])
        state = (used, attributes, submodules)
        return unpacking.make_function, (code, home, cells), state, None, None, unpacking.fill_function

    def _code(self, code: CodeType) -> Any:
        return unpacking.make_code, self._cache.code_arguments(code)

    def _cell(self, cell: CellType) -> Any:
        try:
            return unpacking.make_cell, (), (cell.cell_contents,), None, None, unpacking.fill_cell
        except ValueError:
            return unpacking.make_cell, ()

    def _module(self, module: ModuleType) -> Any:
        return (import_as_user, (module.__name__,)) if module.__name__ in sys.modules else NotImplemented

    def _method(self, method: Any) -> Any:
        if module := functions.exporting_module(method):
            return getattr, (module, method.__name__)
        if isinstance(method, MethodType):
            _refuse_master_only(method.__func__)
            owner, name = method.__self__, getattr(method, "__name__", "")
            if isinstance(owner, type) and functions.is_importable(owner) and getattr(owner, name, None) == method:
                return getattr, (owner, name)
        return NotImplemented

    def _cached(self, cached: Any) -> Any:
        if functions.is_importable(cached):
            return NotImplemented
        settings = cached.cache_parameters()
        names = {name: getattr(cached, name) for name in ("__module__", "__qualname__")}
        return unpacking.make_cached, (cached.__wrapped__, settings["maxsize"], settings["typed"]), names

    def _cached_property(self, cached: Any) -> Any:
        return functools.cached_property, (cached.func,), {"attrname": cached.attrname}  # without its lock

    def _union(self, union: Any) -> Any:
        self.has_classes = True
        return (unpacking.make_union, (union.__args__,)) if self._portable else NotImplemented

    def _class(self, cls: type) -> Any:
        _refuse_master_only(cls)
        if functions.is_importable(cls) or not classes.is_written_in_python(cls):
            return super().reducer_override(cls)
        if self._portable and is_typeddict(cls):
            required, optional = (sorted(getattr(cls, f"__{kind}_keys__")) for kind in ("required", "optional"))
            annotations = _plain_annotations(cls.__annotations__)
            return unpacking.make_typed_dict, (cls.__name__, annotations, required, optional)
        self.has_classes = True
        # cloudpickle loses what an enum's `__init__` gave its members, and would import a module that declares tasks.
        is_ours = self._portable or issubclass(cls, Enum) or classes.has_forward_fields(cls)
        native = NotImplemented if is_ours else super().reducer_override(cls)
        if native is not NotImplemented:
            return native
        parts, key = classes.describe(cls), self._cache.class_key(cls)
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        state = (names | parts.attributes, parts.member_attributes, parts.dataclass)
        make: tuple[Any, ...]
        if parts.named_tuple:
            make = unpacking.make_named_tuple, (key, cls.__name__, *parts.named_tuple)
        else:
            bases = vars(cls).get("__orig_bases__", ())
            if not any(type(base).__module__ == "typing" for base in bases):  # `Generic` is no base without its [T]
                bases = cls.__bases__
            meta = type if type(cls) in map(type, cls.__bases__) else type(cls)  # enum's has changed its name
            make = unpacking.make_class, (key, cls.__name__, bases, meta, names | parts.members)
        return *make, state, None, None, unpacking.fill_class


_REDUCERS: dict[type, Callable[[Pickler, Any], Any]] = {
    FunctionType: Pickler._function,
    UnionType: Pickler._union,
    type(Optional[int]): Pickler._union,  # noqa: UP045 (until 3.14 this is another type)
    CodeType: Pickler._code,
    CellType: Pickler._cell,
    ModuleType: Pickler._module,
    MethodType: Pickler._method,
    BuiltinMethodType: Pickler._method,
    functions.CachedFunction: Pickler._cached,
    functools.cached_property: Pickler._cached_property,
}


def _key_in_globals(node: ast.AST) -> ast.expr | None:
    """The key that an expression looks up in `globals()`; or that call itself, if the expression iterates over it."""
    parts: tuple[ast.expr, ast.expr] | None = None
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        parts = node.value, node.slice
    elif isinstance(node, ast.Compare):
        parts = node.comparators[0], node.left
    elif isinstance(node, ast.For | ast.comprehension):
        parts = node.iter, node.iter
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in ("get", "items", "keys", "values"):
            parts = node.func.value, node.args[0] if node.args else node
    return parts[1] if parts and ast.unparse(parts[0]) == "globals()" else None


def _refuse_master_only(thing: Any) -> None:
    if functions.is_master_only(thing):
        raise pickle.PicklingError(f"pwflow's {thing.__name__} works only on the master; use it outside the action")


def _plain_annotations(annotations: dict[str, Any]) -> dict[str, Any]:
    """Turn annotations into text, so that a host need not import their modules nor know `list[int]`."""
    return {
        name: value if value is None or isinstance(value, str) or _is_builtin(value) else _as_text(value)
        for name, value in annotations.items()
    }


def _is_builtin(value: object) -> bool:
    return type(value) is type and value.__module__ == "builtins"


def _as_text(annotation: object) -> str:
    return annotation.__qualname__ if type(annotation) is type else repr(annotation)
