"""Fingerprints of Python actions and of params, which change when the result may, and for no other reason.

An action's fingerprint covers its code and the values, functions, classes and project modules that it uses. It does not
depend on comments, layout, the project's location, the hash seed or the version of Python. Fingerprints are stored, so
any change to what is hashed here, the tags and labels included, reruns users' finished work.

The digest of some code does not descend into the globals, classes and modules that the code refers to. It lists them as
`uses`, so that each is digested once and can be named when it changes, and so that recursion needs no care.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pwflow.frontends.workflowfile.python import classes, functions
from pwflow.frontends.workflowfile.python.attributes import Literals, is_plain, read_by
from pwflow.frontends.workflowfile.python.dict_order import ACTION, PARAMS, WrittenOrders
from pwflow.frontends.workflowfile.python.functions import Import, package_of
from pwflow.frontends.workflowfile.python.loop_values import resolve, unwrap
from pwflow.frontends.workflowfile.python.project import Project
from pwflow.frontends.workflowfile.python.source import (
    Sources,
    digest,
    function_digest,
    instructions,
    tree_digest,
    utf8,
)
from pwflow.frontends.workflowfile.python.values import Digest, Order, ValueDigester, joint_order
from pwflow.remote.python.isolation import is_installed
from pwflow.remote.python.unpacking import SCRIPTS
from pwflow.state.records import Label

_PARTS_OF_OS = ("posix", "posixpath", "genericpath")  # functions move among these as they are rewritten in C
_SHORT = 8  # bytes in the digest of a part or a param
_KINDS: list[tuple[Any, str]] = [
    (functions.ROUTINES, Label.FUNCTION),
    (type, Label.CLASS),
    (ModuleType, Label.IMPORT),
]
_OF_THE_ACTION = (Label.CODE, Label.ARGUMENTS, Label.OBJECT, Label.DECORATOR)

Orders = dict[str, tuple[str, Order]]
"""For each part that holds dicts, by its label: the name of the variable, and the order of their keys."""


class Fingerprint(NamedTuple):
    digest: str
    parts: dict[str, str]  # by `Label`
    incomparable: list[str]  # the names of values whose changes would go unnoticed
    files: list[str]  # of the project's modules among the parts


class _Part(NamedTuple):
    label: str
    name: str
    digest: Digest


class Fingerprinter:
    """Fingerprints for one run of the project in `root`. Files, globals and large values are each read once.

    `workflow_files` are the Workflowfile and what it includes. Their folders belong to the project, wherever they are.
    """

    def __init__(self, root: str, workflow_files: Iterable[str] = ()) -> None:
        self._root = root
        self._workflow_files = list(workflow_files)
        self._projects: dict[tuple[str, ...], Project] = {(): Project(root)}
        self._sources = Sources()
        self._actions: dict[int, tuple[object, Fingerprint, Orders]] = {}  # holds each, so its id stays its own
        self._homes: dict[tuple[object, str | None], _Home] = {}
        self._written_orders: dict[str | None, WrittenOrders] = {}

    def action(self, function: Callable[..., object]) -> Fingerprint:
        if id(function) not in self._actions:
            resolved = resolve(function)
            self._actions[id(function)] = function, *self._home(*_origin(resolved)).fingerprint(resolved)
        return self._actions[id(function)][1]

    def files(self, function: Callable[..., object]) -> list[str]:
        """The absolute paths of the project's modules that an action's fingerprint covers."""
        return self.action(function).files

    def value(self, value: object) -> str | None:
        """The digest of one param, or None if it cannot be compared."""
        home = self._home(None, None)
        if (scalar := home.values.scalar(value)) is not None:
            return digest(scalar)[:_SHORT].hex()
        result = home.values.walk(value)
        if result.uses:
            whole = home.combine([_Part("", "", result)])[0]
            return None if whole.incomparable else whole.digest[: 2 * _SHORT]
        return result.data[:_SHORT].hex() if result.comparable else None

    def orders(self, action: Callable[..., object], params: Mapping[str, object]) -> dict[str, tuple[str, str]]:
        """For the params and each part that holds dicts: a digest of their order, and one that shows an edit of it."""
        self.action(action)
        ordered = self._actions[id(action)][2]
        if params and (walked := self._home(None, None).values.walk(params)).order:
            ordered = ordered | {Label.PARAMS: (PARAMS, joint_order([walked]))}
        if not ordered:
            return {}
        namespace, file = _origin(unwrap(action))
        if file not in self._written_orders:
            files = [*self._workflow_files, *filter(None, [file])]
            self._written_orders[file] = WrittenOrders(self._project_for(file), files, namespace or {})
        written, found = self._written_orders[file], {}
        is_all_known = not written.may_be_arbitrary(PARAMS + "?")
        if Label.PARAMS in ordered and written.may_be_arbitrary(PARAMS) and is_all_known:
            for name, value in params.items():  # one param's arbitrary order must not hide a change in another's
                if (walked := self._home(None, None).values.walk(value)).order:
                    ordered[Label.PARAM + name] = PARAMS + name, joint_order([walked])
        for label, (name, (order, keys)) in ordered.items():
            variable = ACTION if label in _OF_THE_ACTION else name
            is_arbitrary = not label.startswith(Label.TEXT) and written.may_be_arbitrary(variable)
            found[label] = order[:_SHORT].hex(), (written.of(keys) if is_arbitrary else digest(order))[:_SHORT].hex()
        return found

    def forget_values(self) -> None:
        """Forget the values read so far. Call this after user code has run that may have changed them."""
        self._homes.clear()

    def _home(self, namespace: dict[str, Any] | None, file: str | None) -> _Home:
        # The tasks of a loop have copies of one namespace, and its large values are to be read once.
        key = namespace and namespace.get("__name__"), file
        if key not in self._homes:
            project = self._project_for(file)
            files = list(dict.fromkeys(filter(None, [file, *self._workflow_files])))
            self._homes[key] = _Home(project, CodeDigester(project, self._sources, namespace, files))
        return self._homes[key]

    def _project_for(self, file: str | None) -> Project:
        # Each action has its own set of folders, so that its digest does not depend on which others were asked for.
        folders = self._projects[()].folders_outside(filter(None, [file, *self._workflow_files]))
        if folders not in self._projects:
            self._projects[folders] = Project(self._root, folders)
        return self._projects[folders]


class _Home:
    """Fingerprints the actions that share one set of globals."""

    def __init__(self, project: Project, code: CodeDigester) -> None:
        self._project = project
        self._code = code
        self._used: dict[Hashable, _Part] = {}
        self.values = code.values

    def fingerprint(self, action: object) -> tuple[Fingerprint, Orders]:
        parts = list(self._own_parts(action))
        fingerprint, ordered = self.combine(parts)
        for cls in self._classes(parts) if self._code.texts else ():
            if id(cls) in self._code.texts:
                ordered[Label.TEXT + Label.CLASS + cls.__name__] = "", (self._text_digest(cls), frozenset())
        return fingerprint, ordered

    def _classes(self, parts: list[_Part]) -> list[Any]:
        uses = {use for part in parts for use in part.digest.uses if isinstance(use, Use) and use.kind == "class"}
        return [use.value for use in sorted(uses, key=lambda use: use.name)]

    def _text_digest(self, cls: type) -> bytes:
        """The digest of a class's source, and of the classes that it names, as one pydantic model names another."""
        found, texts = [cls], []
        for each in found:
            if text := self._code.texts.get(id(each)):
                parts = [_Part("", "", text)]
                texts.append(utf8(self.combine(parts)[0].digest))
                found += [other for other in self._classes(parts) if other not in found]
        return digest(*texts)

    def combine(self, parts: list[_Part]) -> tuple[Fingerprint, Orders]:
        """Extend `parts` by all that they use, directly or not, and make one fingerprint of them."""
        seen: set[Hashable] = set()
        by_label: dict[str, set[bytes]] = {}
        holders: dict[str, list[Digest]] = {}
        for part in parts:
            by_label.setdefault(part.label, set()).add(part.digest.data)
            if part.digest.order:
                holders.setdefault(part.label, []).append(part.digest)
            parts += [self._part_for(use) for use in part.digest.uses - seen if not isinstance(use, _Docstring)]
            seen |= part.digest.uses
        short = {label: digest(*sorted(by_label[label]))[:_SHORT].hex() for label in sorted(by_label)}
        whole = digest(*[utf8(text) for item in short.items() for text in item]).hex()
        names = {part.label: part.name for part in parts}
        ordered = {
            label: (names[label], joint_order(sorted(held, key=lambda each: each.order)))
            for label, held in holders.items()
        }
        if docs := sorted(use.text for use in seen if isinstance(use, _Docstring)):  # older records lack these
            ordered[Label.TEXT + "a docstring that it reads"] = "", (digest(*map(utf8, docs)), frozenset())
        incomparable = sorted({part.name for part in parts if not part.digest.comparable})
        modules = [self._project.file_of(use.name) for use in seen if isinstance(use, Use) and use.kind == "module"]
        return Fingerprint(whole, short, incomparable, sorted(map(os.path.abspath, filter(None, modules)))), ordered

    def _own_parts(self, action: Any) -> Iterator[_Part]:
        """Take an action apart into its partials, methods and decorators, down to the function that the user wrote."""
        walk = self.values.walk
        depth = 0  # is hashed with each layer, so that the order of the layers counts
        while (inner := functions.inside(action)) is not None:
            depth += 1
            if isinstance(action, functools.partial):
                yield _Part(Label.ARGUMENTS, Label.ARGUMENTS, walk([depth, action.args, action.keywords]))
            elif isinstance(action, MethodType):
                yield _Part(Label.OBJECT, "self", walk(action.__self__))
            else:
                yield _Part(Label.DECORATOR, Label.DECORATOR, walk([depth, action], without=inner))
            action = inner
        if not isinstance(action, FunctionType):
            yield _Part(Label.OBJECT, "self", walk(action))
        elif self._code.counts_by_name(action) and self._code.is_library_code(action):
            yield _Part(Label.CODE, "", walk(action))
        elif self._code.counts_by_name(action):
            yield _Part(Label.CODE, "", walk(action)._replace(data=self._code.body(action).data))
        else:
            variables = functions.own_variables(action)
            body = self._code.body(action)
            yield _Part(Label.CODE, "", body._replace(uses=body.uses | self._code.reached(action, variables)))
            yield from (self._variable(name, value) for name, value in variables.items())

    def _part_for(self, use: Any) -> _Part:
        if use not in self._used:
            self._used[use] = self._look_at(use)
        return self._used[use]

    def _look_at(self, use: Use) -> _Part:
        if use.kind == "global":
            return self._variable(use.name, use.value)
        if isinstance(use.value, type):
            return _Part(Label.CLASS + use.name, use.name, self._code.of_class(use.value))
        data, imported = self._project.read(use.name)
        path = self._project.label(use.name)
        return _Part(Label.MODULE + path, use.name, Digest(data, frozenset(Use("module", name) for name in imported)))

    def _variable(self, name: str, value: object) -> _Part:
        kind = next((word for types, word in _KINDS if issubclass(type(value), types)), Label.VALUE)
        return _Part(kind + name, name, self.values.walk(value))


def _origin(action: object) -> tuple[dict[str, Any] | None, str | None]:
    """An action's globals, if it is sent by value, and a file in the folder or top package that defines it."""
    action = functions.innermost(action)
    if not isinstance(action, FunctionType):
        return None, None
    namespace, file = action.__globals__, action.__code__.co_filename
    package = namespace.get("__package__") or ""
    for _ in range(package.count(".")):
        file = os.path.dirname(file)
    is_pwflows = functions.package_of(package) == "pwflow"
    return (None if functions.is_importable(action) else namespace), (None if is_pwflows else file)


class Use:
    """A "global", "class" or "module" that code refers to by name. `owner` tells two of one name apart."""

    def __init__(self, kind: str, name: str, owner: int = 0, value: object = None) -> None:
        self.kind = kind
        self.name = name
        self.value = value
        self._key = (kind, name, owner)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Use) and self._key == other._key


class _Docstring(NamedTuple):
    """A docstring that an action reads, and that therefore counts as part of the action."""

    text: str


class CodeDigester:
    """Digests functions, classes and modules, for the actions whose globals are `home`.

    A function that is defined beside those actions counts by itself, not as its whole module.
    """

    def __init__(self, project: Project, sources: Sources, home: dict[str, Any] | None, files: list[str]) -> None:
        """`files` are where to look for the source of the classes that are defined beside the actions."""
        self._files = files
        self.texts: dict[int, Digest] = {}
        """By id, the digests of the source of classes that a library's metaclass has rebuilt, as pydantic's does."""
        self._project = project
        self._sources = sources
        self._home = home
        self._literals = Literals()
        self._bodies: dict[tuple[int, int], tuple[FunctionType, Digest]] = {}
        self._code: dict[int, tuple[CodeType, bytes]] = {}
        self._plain: dict[Use, bool] = {}
        self.values = ValueDigester(project, self._visit)

    def counts_by_name(self, thing: Any) -> bool:
        """True if this function or class is digested as its name, plus its module if that is the project's."""
        if self._home is not None and getattr(thing, "__module__", None) == self._home.get("__name__"):
            return False
        return functions.is_importable(thing)

    def is_library_code(self, function: FunctionType) -> bool:
        """True if the function's code belongs to a library, as that of a wrapper from a library's decorator does."""
        name = function.__globals__.get("__name__")
        module = sys.modules.get(name or "")
        if module is None or name in SCRIPTS or vars(module) is not function.__globals__:
            return False
        if self._project.file_of(module.__name__) or functions.declares_workflow(module):
            return False
        return package_of(name) == "pwflow" or is_installed(vars(module).get("__file__") or "")

    def body(self, function: FunctionType) -> Digest:
        """The digest of a function's code, globals and imports. All closures from one `def` share it."""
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
        self.texts[id(cls)] = Digest(digest(tree_digest(nodes), values.data), values.uses, values.comparable)
        return result

    def source_digest(self, code: CodeType) -> bytes:
        if id(code) not in self._code:
            found = self._sources.find(code)
            data = function_digest(found.node) if found else digest(ascii(instructions(code)).encode())
            self._code[id(code)] = code, data
        return self._code[id(code)][1]

    def modules(self, statement: Import, package: str | None = None) -> frozenset[Hashable]:
        """The project's modules that an import runs, as uses."""
        return frozenset(Use("module", name) for name in self._project.modules_run_by(statement, package))

    def reached(self, function: FunctionType, variables: dict[str, Any]) -> frozenset[Hashable]:
        """The submodules and data that a function reaches through modules, but for literals in their source."""
        names = functions.used_submodules(function.__code__, variables.values())
        uses = {use for name in names for use in self.modules(Import(name, (), 0))}
        for module, name in read_by(function, variables.values()):
            if self._project.file_of(module.__name__) and not self._literals.is_as_written(module, name):
                use = Use("global", f"{module.__name__}.{name}", id(module), vars(module)[name])
                if use not in self._plain:
                    self._plain[use] = is_plain(use.value)
                if self._plain[use]:
                    uses.add(use)
        if not (attributes := functions.names_in(function.__code__).attributes).isdisjoint(("__doc__", "getdoc")):
            uses.update(self._docstrings(variables.values(), attributes))
        return frozenset(uses)

    def _docstrings(self, values: Iterable[Any], attributes: frozenset[str]) -> Iterator[_Docstring]:
        """Those of the user's own functions, classes and modules among the values and their named attributes."""
        for value in values:
            is_module = isinstance(value, ModuleType)
            if self._project.file_of(value.__name__) if is_module else self._is_users(value):
                inner = filter(self._is_users, map(getattr(value, "__dict__", {}).get, attributes))
                yield from (_Docstring(" ".join(str(each.__doc__).split())) for each in (value, *inner))

    def _is_users(self, value: Any) -> bool:
        if not isinstance(value, FunctionType | type):
            return False
        return not self.counts_by_name(value) or bool(self._project.file_of(value.__module__))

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
    """A name without a library's inner modules, which change by version: `pathlib._local.Path` is `pathlib.Path`."""
    package = package_of(module).lstrip("_")
    return f"os.{name.removeprefix('_path_')}" if package in _PARTS_OF_OS else f"{package}.{name}"
