"""Follows the attributes of the user's modules that an action reads, such as `cfg.DEPTH`.

A host imports such a module afresh. So a value that the module's source does not spell out must enter the fingerprint,
and one that the Workflowfile has assigned must be refused, since the host would never see it.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pwflow.errors import Place, PwflowError
from pwflow.frontends.workflowfile.python import classes, functions, module_state
from pwflow.frontends.workflowfile.python.source import Sources, parse
from pwflow.remote.python.isolation import is_installed, is_users

_SCALARS = (str, bytes, int, float, complex, type(None), PurePath, range)
_WRAPPERS = (MethodType, staticmethod, classmethod)
_MUTATORS = ("add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")


def read_by(function: FunctionType, variables: Iterable[object]) -> Iterator[tuple[ModuleType, str]]:
    """Yield each attribute of a user's module that the function may read. `variables` are the values that it uses.

    Any attribute name in its code is tried on every module that it holds, since a module can go by other names.
    """
    names = functions.names_in(function.__code__)
    imported = [name for each in names.imports for name in (each.module, functions.package_of(each.module))]
    modules: list[Any] = list(filter(_is_users_module, [*variables, *map(sys.modules.get, imported)]))
    for module in modules:
        for name in sorted(names.attributes_read & vars(module).keys()):
            value = vars(module)[name]
            if _is_users_module(value):
                modules += [] if value in modules else [value]
            elif not classes.is_dunder(name):
                yield module, name


def is_plain(value: object) -> bool:
    """True for data made only of scalars, built-in containers, namespaces and dataclasses."""
    pending: list[Any] = [value]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += value
        elif isinstance(value, SimpleNamespace):
            pending += vars(value).values()
        elif hasattr(type(value), "__dataclass_fields__"):
            pending += [getattr(value, name, None) for name in type(value).__dataclass_fields__]
        else:
            return False
    return True


class Literals:
    """Compares the values in modules with the literals in their source."""

    def __init__(self) -> None:
        self._nodes: dict[ModuleType, dict[str, ast.expr]] = {}
        self._same: dict[tuple[ModuleType, str], bool | None] = {}

    def is_as_written(self, module: ModuleType, name: str) -> bool | None:
        """Whether the variable still equals its literal. None if the module has no `name = literal`."""
        if (module, name) not in self._same:
            try:
                written, value = ast.literal_eval(self._assigned(module)[name]), vars(module)[name]
                self._same[module, name] = is_plain(value) and type(value) is type(written) and value == written
            except (KeyError, ValueError, TypeError, RecursionError):
                self._same[module, name] = None
        return self._same[module, name]

    def _assigned(self, module: ModuleType) -> dict[str, ast.expr]:
        if module not in self._nodes:
            nodes = self._nodes[module] = {}
            try:
                with open(vars(module)["__file__"], "rb") as stream:
                    tree = parse(stream.read())
            except OSError:
                tree = None
            for node in tree.body if tree else ():
                if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                    nodes |= {target.id: node.value for target in targets if isinstance(target, ast.Name)}
        return self._nodes[module]


class Assignments:
    """Refuses actions that read what the master has put into a module. `sources` are the workflow's files."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = list(sources)
        self._literals = Literals()
        self._definitions = Sources()
        self._changed: dict[tuple[ModuleType, str], bool] = {}
        self._found: dict[str, list[tuple[list[str], Place, bool]]] = {}

    def refuse(self, function: FunctionType) -> None:
        """Raise if the function, or one that it imports, reads an attribute that the workflow's files assign."""
        variables = functions.used_globals(function) | functions.own_variables(function)
        needed = _needed_by(function, variables)
        if not needed:
            return
        own = functions.names_in(function.__code__).attributes_set
        # What an imported module assigns, it assigns on the host too.
        defining = [] if functions.is_importable(function) else [function.__code__.co_filename]
        for file in dict.fromkeys(self._sources + defining):
            if file not in self._found:
                tree = parse("".join(linecache.getlines(file)))
                self._found[file] = list(_assignments(tree, file)) if tree else []
            for (first, *steps), place, at_top in self._found[file]:
                module = variables.get(first, function.__globals__.get(first, sys.modules.get(first)))
                while steps[1:] and isinstance(module, ModuleType) and _is_users_module(vars(module).get(steps[0])):
                    module = vars(module)[steps.pop(0)]
                if isinstance(module, ModuleType) and (module, steps[0]) in needed and steps[0] not in own:
                    # An assignment inside a function may be meant for the host, so it counts only if the value has
                    # changed.
                    same = self._literals.is_as_written(module, steps[0])
                    if same is False or (same is None and at_top):
                        raise PwflowError(
                            f"this changes {module.__name__}.{steps[0]} on the master only, and {function.__name__} "
                            "would read the module's own value on its host; pass the value in `params`",
                            place,
                        )

    def refuse_changed(self, functions_sent: list[FunctionType]) -> None:
        """Raise if these functions read what the master has changed in any other way, as by `config.load()`."""
        for function in functions_sent:
            needed = _needed_by(function, functions.used_globals(function) | functions.own_variables(function))
            for key in sorted(needed, key=lambda key: (key[0].__name__, key[1])):
                if key not in self._changed:
                    self._changed[key] = not classes.is_dunder(key[1]) and module_state.has_changed(*key)
                if self._changed[key] and not self._may_set(functions_sent, *key):
                    raise PwflowError(
                        f"{key[0].__name__}.{key[1]} was changed on the master only, and {function.__name__} would "
                        "read the module's own value on its host; set it inside the action, or pass it in `params`",
                        (function.__code__.co_filename, function.__code__.co_firstlineno),
                    )

    def _may_set(self, start: list[FunctionType], module: ModuleType, name: str) -> bool:
        """Whether the action, or what it calls, may set the variable itself, as it would a cache."""
        pending: list[Any] = list(start)
        seen: set[int] = set()
        attributes: set[str] = set()
        methods: list[FunctionType] = []
        value = vars(module)[name]
        while pending:
            thing = pending.pop()
            thing = getattr(thing, "__func__", thing) if type(thing) in _WRAPPERS else thing
            if type(thing) is functions.CachedFunction:
                pending.append(thing.__wrapped__)
            elif id(thing) in seen:
                pass
            elif type(thing) is FunctionType and is_users(thing.__globals__):
                seen.add(id(thing))
                found = self._definitions.find(thing.__code__)
                set_here = _names_set(found.node) if found else {name}
                is_own_method = thing in methods and thing.__name__ != "__init__" and _has_method(value, thing)
                if name in set_here or "*" in set_here or (is_own_method and set_here & {"self", "cls"}):
                    return True
                variables = (functions.used_globals(thing) | functions.own_variables(thing)).values()
                pending += [*variables, *(vars(home)[each] for home, each in read_by(thing, variables))]
                attributes |= functions.names_in(thing.__code__).attributes
            else:
                seen.add(id(thing))
                for kind in (thing if isinstance(thing, type) else type(thing)).__mro__:
                    own = [getattr(each, "fget", getattr(each, "__func__", each)) for each in vars(kind).values()]
                    methods += [each for each in own if type(each) is FunctionType]
            if not pending:
                called = [each for each in methods if each.__name__ in attributes or classes.is_dunder(each.__name__)]
                pending = [each for each in called if id(each) not in seen and is_users(each.__globals__)]
        return False


def _has_method(value: object, function: FunctionType) -> bool:
    return hasattr(value if isinstance(value, type) else type(value), function.__name__)


def _names_set(definition: ast.AST) -> set[str]:
    """The globals, attributes and containers that a function assigns or adds to. "*" stands for any."""
    names: set[str] = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Name) and node.id in ("setattr", "globals", "vars"):
            names.add("*")
        elif isinstance(node, ast.Attribute | ast.Subscript):
            if not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _MUTATORS:
                target: ast.expr = node
                while isinstance(target, ast.Attribute | ast.Subscript):
                    names.add(getattr(target, "attr", ""))
                    target = target.value
                names.add(getattr(target, "id", ""))
    return names


def _needed_by(function: FunctionType, variables: dict[str, Any]) -> set[tuple[ModuleType, str]]:
    """The variables of modules that a function reads, itself or through the functions that it imports."""
    needed = set(read_by(function, variables.values()))
    pending = [function, *variables.values(), *(vars(module)[name] for module, name in needed)]
    seen = set()
    while pending:
        called = pending.pop()
        if type(called) is FunctionType and called not in seen and functions.is_importable(called):
            seen.add(called)
            home = sys.modules[called.__module__]
            if _is_users_module(home) and vars(home) is called.__globals__:
                used = functions.used_globals(called)
                found = {(home, name) for name in used}.union(read_by(called, used.values()))
                needed |= found
                pending += [vars(module)[name] for module, name in found]
    return needed


def _is_users_module(value: Any) -> bool:
    if not issubclass(type(value), ModuleType) or functions.package_of(value.__name__) == "pwflow":
        return False
    file = vars(value).get("__file__")
    return not is_installed(file) if isinstance(file, str) else "__path__" in vars(value)


def _assignments(tree: ast.Module, file: str) -> Iterator[tuple[list[str], Place, bool]]:
    """For each `a.b = ...`, `a.b[0] += ...` or `a.b.update(...)`: its names, its place, and whether it is top-level."""
    pending: list[tuple[ast.AST, bool]] = [(tree, True)]
    while pending:
        node, at_top = pending.pop()
        inner = at_top and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            target = node.func.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        else:
            continue
        names: list[str] = []
        while isinstance(target, ast.Attribute | ast.Subscript):
            names = [target.attr, *names] if isinstance(target, ast.Attribute) else names
            target = target.value
        if names and isinstance(target, ast.Name):
            yield [target.id, *names], (file, node.lineno), at_top
