"""Digests of functions, classes and modules.

A digest does not descend into the globals, classes and project modules that it refers to. It lists them as `uses`,
so that each is digested once and can be named when it changes, and so that recursion needs no care.
"""

from __future__ import annotations

import ast
import functools
import sys
from abc import ABCMeta
from collections.abc import Hashable
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pwflow.remote.bytecode import is_installed
from pwflow.remote.rebuild_functions import SCRIPTS
from pwflow.workflow.python import classes, functions, syntax
from pwflow.workflow.python.attributes import Literals, is_plain, read_by
from pwflow.workflow.python.functions import Import, package_of
from pwflow.workflow.python.project import Project
from pwflow.workflow.python.source import Sources, instructions
from pwflow.workflow.python.values import Digest, ValueDigester

_PARTS_OF_OS = ("posix", "posixpath", "genericpath")  # functions move among these as they are rewritten in C


class Use:
    """A "global", "class" or "module" that code refers to by name. `owner` tells apart two of one name."""

    def __init__(self, kind: str, name: str, owner: int = 0, value: object = None) -> None:
        self.kind = kind
        self.name = name
        self.value = value
        self._key = (kind, name, owner)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Use) and self._key == other._key


class CodeDigester:
    """For the actions whose globals are `home`. Functions beside them count singly, not as their whole module."""

    def __init__(self, project: Project, sources: Sources, home: dict[str, Any] | None, files: list[str]) -> None:
        """`files` are those in which the classes beside the actions may be written."""
        self._files = files
        self.texts: dict[int, Digest] = {}
        """By id, of the classes that a library has rebuilt, as pydantic does, with the values that their text names."""
        self._project = project
        self._sources = sources
        self._home = home
        self._literals = Literals()
        self._bodies: dict[tuple[int, int], tuple[FunctionType, Digest]] = {}
        self._code: dict[int, tuple[CodeType, bytes]] = {}
        self._plain: dict[Use, bool] = {}
        self.values = ValueDigester(project, self._visit)

    def counts_by_name(self, thing: Any) -> bool:
        """Whether its name, with its module if that is the project's, stands for this function or class."""
        if self._home is not None and getattr(thing, "__module__", None) == self._home.get("__name__"):
            return False
        return functions.is_importable(thing)

    def is_library_code(self, function: FunctionType) -> bool:
        """As is the wrapper that a library's decorator makes."""
        name = function.__globals__.get("__name__")
        module = sys.modules.get(name or "")
        if module is None or name in SCRIPTS or vars(module) is not function.__globals__:
            return False
        if self._project.file_of(module.__name__) or functions.declares_workflow(module):
            return False
        return package_of(name) == "pwflow" or is_installed(vars(module).get("__file__") or "")

    def body(self, function: FunctionType) -> Digest:
        """Its code and the globals and imports in that; the same for all closures from one `def`."""
        key = (id(function.__code__), id(function.__globals__))
        if key not in self._bodies:
            self._bodies[key] = function, self._body(function)
        return self._bodies[key][1]

    def of_class(self, cls: type) -> Digest:
        parts = classes.describe(cls)
        attributes = {
            name: value
            for name, value in parts.attributes.items()
            if not classes.is_dunder(name) or classes.is_users_method(value) or hasattr(value, "__wrapped__")
        }
        members = list(parts.members.items())
        meta = None if type(cls) in map(type, cls.__bases__) else type(cls)  # enum's has changed its name
        result = self.values.walk([cls.__bases__, meta, attributes, members, parts.named_tuple, parts.dataclass])
        plain = type(cls) in (type, ABCMeta) or package_of(type(cls).__module__) in ("enum", "typing", *SCRIPTS)
        if plain or self._project.file_of(type(cls).__module__):
            return result
        # A library's metaclass may keep the class's settings anywhere, so the class's text has to show a change.
        nodes = [node for file in self._files for node in self._sources.classes(file, cls.__name__)]
        if not nodes or self._home is None:
            return result._replace(comparable=False)
        named = {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}
        values = self.values.walk({name: self._home[name] for name in sorted(named & self._home.keys())})
        self.texts[id(cls)] = Digest(
            syntax.digest(syntax.tree_digest(nodes), values.data), values.uses, values.comparable
        )
        return result

    def source_digest(self, code: CodeType) -> bytes:
        if id(code) not in self._code:
            found = self._sources.find(code)
            data = syntax.function_digest(found.node) if found else syntax.digest(ascii(instructions(code)).encode())
            self._code[id(code)] = code, data
        return self._code[id(code)][1]

    def modules(self, statement: Import, package: str | None = None) -> frozenset[Hashable]:
        return frozenset(Use("module", name) for name in self._project.modules_run_by(statement, package))

    def reached(self, function: FunctionType, variables: dict[str, Any]) -> frozenset[Hashable]:
        """The submodules and data that it reaches through modules. A literal counts with its module's text already."""
        names = functions.used_submodules(function.__code__, variables.values())
        uses = {use for name in names for use in self.modules(Import(name, (), 0))}
        for module, name in read_by(function, variables.values()):
            if self._project.file_of(module.__name__) and not self._literals.is_as_written(module, name):
                use = Use("global", f"{module.__name__}.{name}", id(module), vars(module)[name])
                if use not in self._plain:
                    self._plain[use] = is_plain(use.value)
                if self._plain[use]:
                    uses.add(use)
        return frozenset(uses)

    def _body(self, function: FunctionType) -> Digest:
        namespace = function.__globals__
        if self.is_library_code(function):
            return Digest(_library_name(namespace["__name__"], "<function>").encode())
        used = functions.used_globals(function)
        uses = self.reached(function, used)
        uses |= {Use("global", name, id(namespace), value) for name, value in used.items() if name != "__name__"}
        for statement in functions.names_in(function.__code__).imports:
            uses |= self.modules(statement, namespace.get("__package__"))
        return Digest(self.source_digest(function.__code__), uses)

    def _visit(self, value: Any) -> Digest | None:
        kind, sequence = type(value), self.values.sequence
        if issubclass(kind, ModuleType):
            return sequence("module", [value.__name__], self.modules(Import(value.__name__, (), 0)))
        if issubclass(kind, type):
            if self.counts_by_name(value) or not classes.is_written_in_python(value):
                return self._named(value.__module__, value.__qualname__)
            return sequence("class", [value.__qualname__], [Use("class", value.__name__, id(value), value)])
        if kind is FunctionType or kind is functions.CachedFunction:
            return self._function(value)
        if kind is MethodType or kind is BuiltinMethodType:
            return self._method(value)
        if kind is functools.partial:
            return sequence("partial", [value.func, value.args, value.keywords])
        if kind is staticmethod or kind is classmethod:
            return sequence(kind.__name__, [value.__func__])
        if kind is property:
            return sequence("property", [value.fget, value.fset, value.fdel])
        if kind is functools.cached_property:
            return sequence("property", [value.func, None, None])
        if kind is CodeType:
            return Digest(self.source_digest(value))
        return None

    def _function(self, function: Any) -> Digest:
        if self.counts_by_name(function):
            return self._named(function.__module__, function.__qualname__)
        wrapped = getattr(function, "__wrapped__", None)
        if type(function) is not FunctionType:
            return self.values.sequence("cached", [wrapped])
        package = package_of(function.__globals__.get("__name__"))
        if wrapped and package in sys.stdlib_module_names and self.is_library_code(function):
            # What such a wrapper holds differs by version. The registry is that of `singledispatch`.
            return self.values.sequence(package, [wrapped, getattr(function, "registry", None)])
        variables = functions.own_variables(function)
        attributes = {name: value for name, value in vars(function).items() if not classes.is_dunder(name)}
        parts = [self.body(function), variables, attributes]
        return self.values.sequence("function", parts, self.reached(function, variables))

    def _method(self, method: Any) -> Digest:
        owner = method.__self__
        if module := functions.exporting_module(method):
            return self._named(module.__name__, method.__name__)
        if owner is None or isinstance(owner, ModuleType):
            return self._named(method.__module__ or "", method.__qualname__)
        # A library may turn a method from Python into C.
        function = getattr(method, "__func__", None)
        by_name = function is None or (type(function) is FunctionType and self.is_library_code(function))
        return self.values.sequence("method", [owner, method.__name__ if by_name else function])

    def _named(self, module: str, name: str) -> Digest:
        if self._project.file_of(module):
            return self.values.sequence("named", [module, name], self.modules(Import(module, (), 0)))
        return self.values.sequence("named", [_library_name(module, name)])


def _library_name(module: str, name: str) -> str:
    """Leaves out the inner module, which is a library's own business: `pathlib._local.Path` is `pathlib.Path`."""
    package = package_of(module).lstrip("_")
    return f"os.{name.removeprefix('_path_')}" if package in _PARTS_OF_OS else f"{package}.{name}"
