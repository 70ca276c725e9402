"""Fingerprints of Python actions and of params: they change when the result may, and for no other reason.

An action's fingerprint covers its code and the values, functions, classes and project modules that it uses. It does
not depend on comments, layout, the project's location, the hash seed or the version of Python.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pwflow.workflow.python import functions
from pwflow.workflow.python.arbitrary import ACTION, PARAMS
from pwflow.workflow.python.code import CodeDigester, Use
from pwflow.workflow.python.declared import resolve, unwrap
from pwflow.workflow.python.order import Writings
from pwflow.workflow.python.project import Project
from pwflow.workflow.python.source import Sources
from pwflow.workflow.python.syntax import digest, utf8
from pwflow.workflow.python.values import Digest, Order, joint_order

TEXT = "the text of "
"""Starts the label of a digest that is kept with the orders, so that a record without it stands."""
_SHORT = 8  # bytes in the digest of a part or a param

Orders = dict[str, tuple[str, Order]]
"""By label, for the parts that hold dicts: the name of the variable, and their order."""


class Fingerprint(NamedTuple):
    digest: str
    parts: dict[str, str]  # by a label that fits "... changed", such as "its code" or "the value THRESHOLD"
    incomparable: list[str]  # the names of values whose changes would go unnoticed
    files: list[str]  # of the project's modules among the parts


class _Part(NamedTuple):
    label: str
    name: str
    digest: Digest


class Fingerprinter:
    """For one run of the project in `root`. Files, globals and large values are each read once.

    `workflow_files` are the Workflowfile and what it includes: their folders belong to the project, wherever they are.
    """

    def __init__(self, root: str, workflow_files: Iterable[str] = ()) -> None:
        self._root = root
        self._workflow_files = list(workflow_files)
        self._projects: dict[tuple[str, ...], Project] = {(): Project(root)}
        self._sources = Sources()
        self._actions: dict[int, tuple[object, Fingerprint, Orders]] = {}  # holds each, so its id stays its own
        self._homes: dict[tuple[object, str | None], _Home] = {}
        self._writings: dict[str | None, Writings] = {}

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
        """For the params and each part that holds dicts: digests of their order, and of what shows an edit of it."""
        self.action(action)
        ordered = self._actions[id(action)][2]
        if params and (walked := self._home(None, None).values.walk(params)).order:
            ordered = ordered | {"params": (PARAMS, joint_order([walked]))}
        if not ordered:
            return {}
        namespace, file = _origin(unwrap(action))
        if file not in self._writings:
            files = [*self._workflow_files, *filter(None, [file])]
            self._writings[file] = Writings(self._project_for(file), files, namespace or {})
        writings, found = self._writings[file], {}
        if "params" in ordered and writings.may_be_arbitrary(PARAMS) and not writings.may_be_arbitrary(PARAMS + "?"):
            for name, value in params.items():  # one param's arbitrary order must not hide a change in another's
                if (walked := self._home(None, None).values.walk(value)).order:
                    ordered[f"params.{name}"] = PARAMS + name, joint_order([walked])
        for label, (name, (order, keys)) in ordered.items():
            is_arbitrary = not label.startswith(TEXT) and writings.may_be_arbitrary(
                ACTION if label.startswith("its ") else name
            )
            found[label] = order[:_SHORT].hex(), (writings.of(keys) if is_arbitrary else digest(order))[:_SHORT].hex()
        return found

    def forget_values(self) -> None:
        """Read values again for the actions still to come, after user code has run that may have changed them."""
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
    """Fingerprints the actions that share their globals."""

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
                ordered[f"{TEXT}the class {cls.__name__}"] = "", (self._text_digest(cls), frozenset())
        return fingerprint, ordered

    def _classes(self, parts: list[_Part]) -> list[Any]:
        uses = {use for part in parts for use in part.digest.uses if isinstance(use, Use) and use.kind == "class"}
        return [use.value for use in sorted(uses, key=lambda use: use.name)]

    def _text_digest(self, cls: type) -> bytes:
        """With the texts of the classes that it names, as one model does another."""
        found, texts = [cls], []
        for each in found:
            if text := self._code.texts.get(id(each)):
                parts = [_Part("", "", text)]
                texts.append(utf8(self.combine(parts)[0].digest))
                found += [other for other in self._classes(parts) if other not in found]
        return digest(*texts)

    def combine(self, parts: list[_Part]) -> tuple[Fingerprint, Orders]:
        """Add to `parts` all that they use, directly or not, and sum them up."""
        seen: set[Hashable] = set()
        by_label: dict[str, set[bytes]] = {}
        holders: dict[str, list[Digest]] = {}
        for part in parts:
            by_label.setdefault(part.label, set()).add(part.digest.data)
            if part.digest.order:
                holders.setdefault(part.label, []).append(part.digest)
            parts += map(self._part_for, part.digest.uses - seen)
            seen |= part.digest.uses
        short = {label: digest(*sorted(by_label[label]))[:_SHORT].hex() for label in sorted(by_label)}
        whole = digest(*[utf8(text) for item in short.items() for text in item]).hex()
        names = {part.label: part.name for part in parts}
        ordered = {
            label: (names[label], joint_order(sorted(held, key=lambda each: each.order)))
            for label, held in holders.items()
        }
        incomparable = sorted({part.name for part in parts if not part.digest.comparable})
        modules = [self._project.file_of(use.name) for use in seen if isinstance(use, Use) and use.kind == "module"]
        return Fingerprint(whole, short, incomparable, sorted(map(os.path.abspath, filter(None, modules)))), ordered

    def _own_parts(self, action: Any) -> Iterator[_Part]:
        """Take an action apart, down to the function that its user wrote."""
        walk = self.values.walk
        depth = 0  # each layer's digest says which it is, so that their order counts
        while (inner := functions.inside(action)) is not None:
            depth += 1
            if isinstance(action, functools.partial):
                yield _Part("its arguments", "its arguments", walk([depth, action.args, action.keywords]))
            elif isinstance(action, MethodType):
                yield _Part("its object", "self", walk(action.__self__))
            else:
                yield _Part("its decorator", "its decorator", walk([depth, action], without=inner))
            action = inner
        if not isinstance(action, FunctionType):
            yield _Part("its object", "self", walk(action))
        elif self._code.counts_by_name(action) and self._code.is_library_code(action):
            yield _Part("its code", "", walk(action))
        elif self._code.counts_by_name(action):
            yield _Part("its code", "", walk(action)._replace(data=self._code.body(action).data))
        else:
            variables = functions.own_variables(action)
            body = self._code.body(action)
            yield _Part("its code", "", body._replace(uses=body.uses | self._code.reached(action, variables)))
            yield from (self._variable(name, value) for name, value in variables.items())

    def _part_for(self, use: Any) -> _Part:
        if use not in self._used:
            self._used[use] = self._look_at(use)
        return self._used[use]

    def _look_at(self, use: Use) -> _Part:
        if use.kind == "global":
            return self._variable(use.name, use.value)
        if isinstance(use.value, type):
            return _Part(f"the class {use.name}", use.name, self._code.of_class(use.value))
        data, imported = self._project.read(use.name)
        path = self._project.label(use.name)
        return _Part(f"the module {path}", use.name, Digest(data, frozenset(Use("module", name) for name in imported)))

    def _variable(self, name: str, value: object) -> _Part:
        kind = next((word for types, word in _KINDS if issubclass(type(value), types)), "value")
        return _Part(f"the {kind} {name}", name, self.values.walk(value))


_KINDS: list[tuple[Any, str]] = [
    (functions.ROUTINES, "function"),
    (type, "class"),
    (ModuleType, "import"),
]


def _origin(action: object) -> tuple[dict[str, Any] | None, str | None]:
    """The globals of an action that travels by value; and a file in the folder, or top package, that defines it."""
    action = functions.innermost(action)
    if not isinstance(action, FunctionType):
        return None, None
    namespace, file = action.__globals__, action.__code__.co_filename
    package = namespace.get("__package__") or ""
    for _ in range(package.count(".")):
        file = os.path.dirname(file)
    is_pwflows = functions.package_of(package) == "pwflow"
    return (None if functions.is_importable(action) else namespace), (None if is_pwflows else file)
