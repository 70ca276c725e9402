"""Turns a Python action into text that the scanner can read, so that its files are known before it has run."""

from __future__ import annotations

from functools import cache
from os import PathLike, fspath
from types import CodeType, FunctionType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.python.source import Sources


def text_of(action: object, sources: Sources) -> str:
    """The bodies of the function and of those that it calls in its file, after the paths and strings that they use."""
    from pwflow.frontends.workflowfile.python.loop_values import resolve

    constants, bodies = ["import os"], []
    pending, seen = [getattr(called := resolve(action), "func", called)], set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            body, names = _body(function.__code__, sources)
            bodies.append(body)
            for name in names:
                value = function.__globals__.get(name)
                if isinstance(value, str | PathLike):
                    constants.append(f"{name} = {fspath(value)[:4096]!r}")
                elif isinstance(value, FunctionType) and value.__code__.co_filename == function.__code__.co_filename:
                    pending.append(value)
    return "\n".join(constants + bodies)


@cache
def _body(code: CodeType, sources: Sources) -> tuple[str, list[str]]:
    """The text of a function's body, and the names in it."""
    import ast

    definition = sources.find(code)
    if definition is None:
        return "", []
    body = definition.node.body
    parts = body if isinstance(body, list) else [body]
    names = {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
    return "\n".join(map(ast.unparse, parts)), sorted(names)
