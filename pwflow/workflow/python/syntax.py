"""Digests of source code that ignore comments, docstrings and layout, and are the same on every version of Python.

These digests are stored in users' journals: any change to what is fed to the hash reruns their tasks.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from pwflow.workflow.python.source import FunctionNode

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
