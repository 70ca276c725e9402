"""Finds the `def` or `lambda` that a code object was compiled from. Each file is parsed once."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from importlib.machinery import all_suffixes
from types import CodeType
from typing import Any, NamedTuple

from pwflow.frontends.workflowfile.python.functions import Import, package_of
from pwflow.remote.python.isolation import STANDARD_LIBRARY, is_installed

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Definition(NamedTuple):
    node: FunctionNode
    owner: str  # the nearest class round it, which decides how private names are mangled
    lines: list[str]  # of the whole file


def parse(text: str | bytes) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw them when the file was loaded
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return None


def instructions(code: CodeType) -> list[object]:
    """What code does, as plain data without file, lines or docstring. It differs between versions of Python."""
    steps: list[object] = [code.co_varnames[: code.co_argcount]]
    for step in dis.get_instructions(code):
        argument = step.argval
        if isinstance(argument, CodeType):
            steps.append(instructions(argument))
        elif step.opname != "NOP":
            steps.append(
                (step.opname, sorted(map(ascii, argument)) if type(argument) is frozenset else ascii(argument))
            )
    return steps


class Sources:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def find(self, code: CodeType) -> Definition | None:
        return self._file(code.co_filename).find(code)

    def classes(self, file: str, name: str) -> list[ast.ClassDef]:
        return self._file(file).classes.get(name, [])

    def _file(self, name: str) -> _File:
        if name not in self._files:
            linecache.checkcache(name)
            self._files[name] = _File("".join(linecache.getlines(name)))
        return self._files[name]


class _File:
    def __init__(self, text: str) -> None:
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        self._by_start: dict[tuple[str, int], list[Definition]] = {}
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self._lambda_shapes: dict[str, object] | None = None
        lines = self._text.split("\n")
        tree = parse(self._text)
        pending: list[tuple[ast.AST, str]] = [(tree, "")] if tree else []
        while pending:
            node, owner = pending.pop()
            if isinstance(node, FunctionNode):
                self._by_start.setdefault(_start(node), []).append(Definition(node, owner, lines))
            elif isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, []).append(node)
            inner = node.name if isinstance(node, ast.ClassDef) else owner
            pending += [(child, inner) for child in ast.iter_child_nodes(node)]

    def find(self, code: CodeType) -> Definition | None:
        found = self._by_start.get((code.co_name, code.co_firstlineno), [])
        if len(found) > 1:
            if self._lambda_shapes is None:
                self._lambda_shapes = self._compile_lambdas()
            shape = instructions(code)
            found = [d for d in found if self._lambda_shapes.get(_place(d.node)) == shape]
        return found[0] if found else None

    def _compile_lambdas(self) -> dict[str, object]:
        """Return what each lambda compiles to, to tell apart those that share a line.

        Python 3.10 keeps no columns in code, so each lambda is given an extra parameter that spells its place.
        """
        tree = parse(self._text)
        assert tree
        for node in ast.walk(tree):
            if isinstance(node, ast.Lambda):
                node.args.kwonlyargs.insert(0, ast.copy_location(ast.arg(_place(node)), node))
                node.args.kw_defaults.insert(0, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return {c.co_varnames[c.co_argcount]: instructions(c) for c in _nested(module) if c.co_name == "<lambda>"}


def _place(node: FunctionNode) -> str:
    return f"{node.lineno}:{node.col_offset}"


def _start(node: FunctionNode) -> tuple[str, int]:
    """The name and first line that its code has."""
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, (node.decorator_list[0] if node.decorator_list else node).lineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


# Digests of source code that ignore comments, docstrings and layout, and are the same on every version of Python.
#
# These digests are stored in users' journals: any change to what is fed to the hash reruns their tasks.


_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "is_lazy"}  # every import has the last from 3.15


def digest(*pieces: bytes) -> bytes:
    return blake2b(b"".join([b"%d:%b" % (len(piece), piece) for piece in pieces]), digest_size=16).digest()


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def function_digest(node: FunctionNode) -> bytes:
    """Its parameters and body. Name, decorators and annotations are left out, and defaults count by their values."""
    arguments = node.args
    positional = arguments.posonlyargs + arguments.args
    groups: list[list[Any]] = [positional, [arguments.vararg], arguments.kwonlyargs, [arguments.kwarg]]
    return tree_digest([type(node).__name__, [[each.arg for each in group if each] for group in groups], node.body])


def tree_digest(tree: object) -> bytes:
    return digest(*_tokens(tree))


def _tokens(tree: object) -> Iterator[bytes]:
    # A loop, since a long chain of `+` or `elif` is deeper than Python's stack.
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.AST):
            fields = _fields(item)
            yield utf8(" ".join([type(item).__name__, *fields]))
            pending += fields.values()
        elif isinstance(item, list):
            items = _without_remarks(item)
            yield b"[%d" % len(items)
            pending += items
        elif isinstance(item, str):
            yield b"'" + utf8(item)  # not `repr`, which depends on the version of Unicode
        else:
            yield b"=" + utf8(hex(item) if type(item) is int else repr(item))


def _fields(node: ast.AST) -> dict[str, Any]:
    """The fields that say something. Newer versions add fields, which are empty for older syntax."""
    if isinstance(node, ast.JoinedStr):
        return {"values": _joined(node)}
    fields = {name: getattr(node, name, None) for name in sorted(node._fields) if name not in _IGNORED_FIELDS}
    if isinstance(node, ast.FormattedValue) and node.format_spec:
        fields["format_spec"] = _joined(node.format_spec)
    return {name: value for name, value in fields.items() if value is not None and value != []}


def _joined(node: ast.AST) -> list[object]:
    """The pieces of an f-string. Versions of the parser split its literal text in different ways."""
    pieces: list[Any] = [""]
    for piece in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if isinstance(piece, ast.Constant):
            pieces[-1] += piece.value
        else:
            pieces += [piece, ""]
    return pieces


def _without_remarks(items: list[Any]) -> list[Any]:
    """Drop docstrings, `...` and `pass`."""
    return [
        item
        for item in items
        if not isinstance(item, ast.Pass) and not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
    ]


# The project's own modules: which files they are, their digests, and what they import. Nothing is imported here.


_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Project:
    """`folders` are the project's too, though they lie outside its root."""

    def __init__(self, root: str, folders: Iterable[str] = ()) -> None:
        self._root = os.path.abspath(root)
        self._spellings = sorted({self._root, os.path.realpath(root)} - {"/"}, key=len, reverse=True)
        self._outside = {
            spelling: f"\0folder {number}"
            for number, folder in enumerate(folders)
            for spelling in (folder, os.path.realpath(folder))
        }
        self._marks = self._outside | dict.fromkeys(self._spellings, "\0root")
        longest_first = sorted(map(re.escape, self._marks), key=len, reverse=True)
        self._mention = re.compile(rf"(?<![\w.-])(?:{'|'.join(longest_first)})(?![\w.-])")
        self._files: dict[str, str | None] = {}
        self._read: dict[str, tuple[bytes, list[str]]] = {}

    def without_root(self, text: str) -> str:
        """The same text wherever the project lies."""
        for spelling in self._marks:
            if spelling in text:
                return self._mention.sub(lambda found: self._marks[found[0]], text)
        return text

    def owns(self, file: str | None) -> bool:
        return file is not None and _relative(file, [*(self._spellings or [""]), *self._outside]) is not None

    def folders_outside(self, files: Iterable[str]) -> tuple[str, ...]:
        """The folders of these files that the root does not cover, without those of Python and of libraries."""
        paths = [os.path.normpath(os.path.join(self._root, file)) for file in files if not file.startswith("<")]
        folders = [os.path.dirname(path) for path in paths if not is_installed(path) and not self.owns(path)]
        return tuple(folder for folder in dict.fromkeys(folders) if folder != "/")

    def label(self, module: str) -> str:
        """Its path from the root; or, for a module outside, from the folder that it is imported from."""
        file = self.file_of(module) or ""
        depth = module.count(".") + 1 + (os.path.basename(file) == "__init__.py")
        return _relative(file, self._spellings or [""]) or "/".join(file.split("/")[-depth:])

    def file_of(self, module: str) -> str | None:
        """The file of one of the project's modules; None for a library, or a package without `__init__.py`."""
        if module not in self._files:
            file = (
                None if package_of(module) in ("pwflow", "__main__", *sys.builtin_module_names) else self._find(module)
            )
            self._files[module] = file if self.owns(file) else None
        return self._files[module]

    def modules_run_by(self, statement: Import, package: str | None = None) -> list[str]:
        """The project's modules that an import runs, with the packages above them."""
        parts = statement.module.split(".") if statement.module else []
        if statement.level:
            above = (package or "").split(".")
            parts = above[: len(above) - statement.level + 1] + parts
        names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        names += [".".join([*parts, name]) for name in statement.names]
        return [name for name in names if self.file_of(name)]

    def read(self, module: str) -> tuple[bytes, list[str]]:
        """The digest of a module, and the project's modules that it imports anywhere in its text."""
        if module not in self._read:
            file = self.file_of(module) or ""
            try:
                with open(file, "rb") as stream:
                    content = stream.read()
            except OSError:
                content = b""
            tree = parse(content) if file.endswith(".py") else None
            if tree is None:
                self._read[module] = digest(content), []
            else:
                package = module if os.path.basename(file) == "__init__.py" else module.rpartition(".")[0]
                imported = [name for each in imports_in(tree) for name in self.modules_run_by(each, package)]
                self._read[module] = tree_digest(tree), imported
        return self._read[module]

    def _find(self, module: str) -> str | None:
        # The root goes first, as on a host. `sys.modules` goes last, as it may hold another project's modules.
        folders = [self._root, *sys.path]
        file = None
        for part in module.split("."):
            file, folders = find_module(part, folders)
        loaded = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return file or (loaded if isinstance(loaded, str) else None)


def _relative(file: str, roots: list[str]) -> str | None:
    """The path from the first root that holds the file, or None if it is not the user's own."""
    for path in (os.path.abspath(file), os.path.realpath(file)):
        for root in roots:
            if path.startswith(root + "/") and not path.startswith(STANDARD_LIBRARY):
                return None if _in_environment(root, path) else path[len(root) + 1 :]
    return None


def find_module(name: str, folders: list[str]) -> tuple[str | None, list[str]]:
    """Return the file that `import name` finds, and the folders of its submodules."""
    portions = []
    for folder in folders:
        stem = os.path.join(folder, name)
        if os.path.isdir(stem):
            portions.append(stem)
            if os.path.isfile(file := os.path.join(stem, "__init__.py")):
                return file, [stem]
        for suffix in all_suffixes():
            if os.path.isfile(stem + suffix):
                return stem + suffix, []
    return None, portions


def _in_environment(root: str, path: str) -> bool:
    while len(path := os.path.dirname(path)) > len(root) + 1:
        if os.path.basename(path) in _LIBRARY_FOLDERS:
            return True
        if any(os.path.exists(os.path.join(path, mark)) for mark in _ENVIRONMENT_MARKS):
            return True
    return False


def imports_in(tree: ast.Module) -> list[Import]:
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [Import(alias.name, (), 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found.append(Import(node.module or "", tuple(alias.name for alias in node.names), node.level))
    return found
