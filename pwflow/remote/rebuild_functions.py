"""Makes functions that travelled by value. Pickles call what is here.

Code arrives both as bytecode and as source. The bytecode is used if this Python reads it, else the source is compiled.
"""

from __future__ import annotations

import builtins
import marshal
import types
from functools import lru_cache
from importlib import import_module
from importlib.util import MAGIC_NUMBER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # The lines that hold a def or lambda, the number of the first, the byte columns where it starts and ends,
    # the class that it stands in, its free variables, and its `__future__` flags.
    Source = tuple[str, int, int, int, str, tuple[str, ...], int]

SCRIPTS = ("__main__", "__workflow__")
"""The names of modules that a host cannot import."""

carried_lines: dict[str, dict[int, str]] = {}
"""Source lines by file and number, for tracebacks: the file may be absent here, or edited by now."""

new_scripts: dict[str, types.ModuleType] = {}
"""Stand-ins for SCRIPTS that the current load has made."""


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
    """Give a function what may refer back to it."""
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
