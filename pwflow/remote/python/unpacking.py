"""The form in which actions and params are sent, and how a host turns it back into objects.

The pickles call the `make_` and `fill_` functions here. Code arrives both as bytecode and as source, which is compiled
if this Python cannot read the bytecode. What Python generates for a dataclass, a named tuple or an enum differs by
version, so it is generated again.
"""

from __future__ import annotations

import binascii
import builtins
import io
import marshal
import os
import pickle
import sys
import types
import zlib
from collections import namedtuple
from functools import lru_cache
from importlib import import_module
from importlib.util import MAGIC_NUMBER

from pwflow.remote.python import isolation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Source = tuple[str, int, int, int, str, tuple[str, ...], int]


SCRIPTS = ("__main__", "__workflow__")
"""The names of modules that a host cannot import."""

carried_lines: dict[str, dict[int, str]] = {}
"""Source lines by file and number, for tracebacks: the file may be absent here, or edited by now."""

new_scripts: dict[str, types.ModuleType] = {}
"""The stand-ins for SCRIPTS that the current load has made."""

PROTOCOL = 5  # the newest that Python 3.8 reads
_VERSION = "{}.{}".format(*sys.version_info)
_WORTH_COMPRESSING = 4096
_CLOUDPICKLE = "_pwflow_cloudpickle"  # leaves the host's own cloudpickle, if it has one, to the user
# The classes made so far, by the master's key, so that an action and its params agree on what a class is.
_made: dict[int, type] = {}


class UnpackingError(Exception):
    """What the master sent cannot be loaded on this host."""


def encode(native: bytes, portable: bytes | None = None) -> str:
    """Wrap a pickle as ASCII. `portable` takes its place on other versions of Python."""
    data = pickle.dumps((MAGIC_NUMBER, _VERSION, native, portable), PROTOCOL)
    mark, data = ("z", zlib.compress(data, 1)) if len(data) > _WORTH_COMPRESSING else ("p", data)
    return mark + binascii.b2a_base64(data, newline=False).decode("ascii")


class Packed:
    """The decoded result of `encode`. Each `load` gives a new copy of its content."""

    def __init__(self, text: str) -> None:
        data = binascii.a2b_base64(text[1:])
        magic, self._version, native, portable = pickle.loads(zlib.decompress(data) if text[0] == "z" else data)
        self._foreign = magic != MAGIC_NUMBER
        self.data: bytes = portable if self._foreign and portable else native

    def load(self, what: str) -> tuple[Any, dict[str, types.ModuleType]]:
        """Return the content, and the modules that hold the globals of its scripts."""
        scripts = new_scripts
        try:
            return _Unpickler(io.BytesIO(self.data)).load(), scripts.copy()
        except MemoryError:
            raise
        except Exception as error:
            raise UnpackingError(self._explain(what, error)).with_traceback(error.__traceback__) from None
        finally:
            scripts.clear()

    def _explain(self, what: str, error: Exception) -> str:
        plain = isinstance(error, (VersionError, ImportError))
        text = f"cannot load {what}: " + (str(error) if plain else f"{type(error).__name__}: {error}")
        if self._foreign:
            text += f". The master runs Python {self._version} and this host runs {_VERSION} ({sys.executable})"
        elif isinstance(error, ImportError):
            text += f". This host runs {sys.executable}"
        else:
            return text
        return text + "; `python:` in the hosts file chooses another"


def install_library(text: str) -> None:
    """Apply the result of `Packer.library`: the search path, and the source of cloudpickle."""
    _Unpickler.cloudpickle_source, search_path, (pythonpath, inherited), reserved = Packed(text).load("the library")[0]
    # For a task with its own software, container or PYTHONPATH, the folders of the master's PYTHONPATH come last.
    last = [] if os.environ.get("PYTHONPATH") == pythonpath else list(map(os.path.abspath, inherited))
    first = [folder for folder in map(os.path.abspath, search_path) if folder not in last]
    sys.path[:] = dict.fromkeys([*first, *sys.path, *last])
    isolation.protect(reserved)


class _Unpickler(pickle.Unpickler):
    cloudpickle_source = ""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "cloudpickle":
            module = self._cloudpickle()
        try:
            isolation.import_as_user(module)
            return super().find_class(module, name)
        except ModuleNotFoundError:
            # Private modules come and go: Path is in `pathlib._local` on Python 3.13 alone.
            public, private, _ = module.partition("._")
            if not private or not hasattr(sys.modules.get(public), name):
                raise
            return super().find_class(public, name)

    def _cloudpickle(self) -> str:
        """Load cloudpickle on first need: it is slow to import, and plain functions do without it."""
        if _CLOUDPICKLE not in sys.modules:
            module = types.ModuleType(_CLOUDPICKLE)
            exec(compile(self.cloudpickle_source, "<cloudpickle>", "exec", dont_inherit=True), vars(module))
            sys.modules[_CLOUDPICKLE] = module
        return _CLOUDPICKLE


class VersionError(Exception):
    """Code cannot be rebuilt for this version of Python."""


@lru_cache(maxsize=1024)
def make_code(magic: bytes, bytecode: bytes, name: str, file: str, source: Source | None) -> types.CodeType:
    if source:
        carried_lines.setdefault(file, {}).update(enumerate(source[0].split("\n"), source[1]))
    if magic == MAGIC_NUMBER:
        code: types.CodeType = marshal.loads(bytecode)
        return code
    if source is None:
        raise VersionError(f"there is no source for the function {name} ({file}) to compile here")
    try:
        return _compile(name, file, source)
    except SyntaxError as error:
        raise VersionError(f"the syntax of {name} at {file}:{error.lineno} is too new ({error.msg})") from None


def _compile(name: str, file: str, source: Source) -> types.CodeType:
    """Compile one function inside scopes like its own, and pick out its code. Nothing is executed."""
    import ast

    owner, free, flags = source[4:]
    node = _parse(name, source)
    # These belong to the enclosing scope, and their values travel with the function.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    node.type_params = []
    # Without `global`, a function that calls itself would look for its name in the made-up scope.
    first = "pass" if name in free or name == "<lambda>" else f"global {name}"
    tree: Any = ast.parse(f"class {owner or '_'}:\n def scope({', '.join(free)}): {first}")
    tree.body[0].body[0].body.append(ast.copy_location(ast.Expr(node), node) if name == "<lambda>" else node)
    code: types.CodeType = compile(tree, file, "exec", flags, dont_inherit=True)
    for step in (owner or "_", "scope", name):
        code = next(c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == step)
    return code


def _parse(name: str, source: Source) -> Any:
    import ast

    lines, line, start, end = source[:4]
    if name == "<lambda>":
        before, _, last = lines.encode().rpartition(b"\n")
        text = (before + b"\n" + last[:end] if before else last[:end])[start:].decode()
        head, lines = "(", " " * start + text + ")"
    else:
        head = "if 1:" if start else ""  # dedenting would alter strings of several lines
    try:
        # The real file name would make Python quote the wrong line of that file.
        tree: Any = ast.parse(f"{head}\n{lines}\n")
    except SyntaxError as error:
        error.lineno = (error.lineno or 2) + line - 2
        raise
    top = ast.increment_lineno(tree, line - 2).body[0]
    return top.value if name == "<lambda>" else top.body[0] if start else top


def make_globals(basics: dict[str, Any]) -> types.ModuleType:
    module = types.ModuleType(basics.get("__name__") or "?")
    vars(module).update(basics, __builtins__=vars(builtins))
    if module.__name__ in SCRIPTS:
        new_scripts.setdefault(module.__name__, module)
    return module


def make_function(code: types.CodeType, home: types.ModuleType, cells: dict[str, Any]) -> types.FunctionType:
    return types.FunctionType(code, vars(home), None, None, tuple([cells[name] for name in code.co_freevars]))


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any], list[str]]) -> None:
    """Give a function its globals and attributes. This is a second step, since they may refer back to it."""
    used_globals, attributes, submodules = state
    function.__globals__.update(used_globals)
    for name, value in attributes.items():
        setattr(function, name, value)
    for name in submodules:
        try:
            import_module(name)
        except ImportError:
            pass  # it was only a guess from an attribute's name


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, content: tuple[object]) -> None:
    (cell.cell_contents,) = content


def make_cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Callable[..., Any]:
    return lru_cache(maxsize, typed)(function)


def fill_registry(generic: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        generic.register(kind, function)


def make_class(key: int, name: str, bases: tuple[type, ...], meta: type, body: dict[str, Any]) -> type:
    """Make an empty class, or an enum whose members are in `body`."""

    def fill(namespace: dict[str, Any]) -> None:
        for item in body.items():
            namespace.__setitem__(*item)  # `update` would bypass an enum's bookkeeping

    if key not in _made:
        _made[key] = types.new_class(name, bases, {"metaclass": meta}, fill)
    return _made[key]


def make_union(members: tuple[Any, ...]) -> Any:
    import typing

    return typing.Union[members]


def make_typed_dict(name: str, annotations: dict[str, Any], required: list[str], optional: list[str]) -> Any:
    import typing

    made = vars(typing)["TypedDict"](name, {}, total=not optional)
    made.__annotations__ = annotations
    made.__required_keys__, made.__optional_keys__ = frozenset(required), frozenset(optional)
    return made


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
