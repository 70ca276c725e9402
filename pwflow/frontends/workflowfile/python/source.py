"""Finds the source of a function or class, and digests it. Each file is parsed once.

The digests ignore comments, docstrings and layout, and are the same on every version of Python. They are stored, so any
change to what is hashed here reruns users' finished work.
"""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from hashlib import blake2b
from types import CodeType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "is_lazy"}  # every import has the last from 3.15


class Definition(NamedTuple):
    """A `def` or `lambda` in its file."""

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
    """What code does, as plain data without file, lines or docstring. The result differs between Python versions."""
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
    """Finds the definition that a code object was compiled from."""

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


def digest(*pieces: bytes) -> bytes:
    return blake2b(b"".join([b"%d:%b" % (len(piece), piece) for piece in pieces]), digest_size=16).digest()


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def function_digest(node: FunctionNode) -> bytes:
    """Digest a function's parameters and body, without its name, decorators, annotations or defaults."""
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
    """A node's fields, without the empty ones: newer versions of Python add fields that older syntax leaves empty."""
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
