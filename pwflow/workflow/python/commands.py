"""The commands that a Python action runs, as far as its source spells them out. Nothing is called to find them."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pwflow.workflow.python import functions
from pwflow.workflow.python.source import Sources

UNKNOWN = "${unknown}"
"""Stands for text that only the running action knows."""

_RUNNERS = {"sh", "pwflow.sh", "os.system"} | {
    f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output", "Popen")
}


def commands_in(action: object, sources: Sources, params: Mapping[str, object]) -> Iterator[str | list[str]]:
    """Each is a script or a list of words. The functions of the same file that the action uses are read as well."""
    pending, seen = [action], set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        known = functions.used_globals(function) | functions.own_variables(function)
        pending += [each for each in known.values() if type(each) is FunctionType and _same_file(each, function)]
        pending.append(vars(function).get("__wrapped__"))
        if found := sources.find(function.__code__):
            yield from _Reader(found.node, known, params).commands()


def _same_file(one: FunctionType, other: FunctionType) -> bool:
    return one.__globals__ is other.__globals__


class _Reader:
    def __init__(self, tree: ast.AST, known: dict[str, Any], params: Mapping[str, object]) -> None:
        self._nodes = list(ast.walk(tree))
        self._known = known
        self._params = params
        stores = [node.id for node in self._nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        self._assigned_once = {
            target.id: node.value
            for node in self._nodes
            if isinstance(node, ast.Assign)
            for target in node.targets
            if isinstance(target, ast.Name) and stores.count(target.id) == 1
        }

    def commands(self) -> Iterator[str | list[str]]:
        for node in self._nodes:
            if isinstance(node, ast.Call) and node.args and _dotted(node.func) in _RUNNERS:
                if all(keyword.arg != "cwd" for keyword in node.keywords):
                    try:
                        yield self._value(node.args[0])
                    except RecursionError:
                        pass

    def _value(self, node: ast.expr) -> str | list[str]:
        if isinstance(node, ast.Constant):
            return _as_text(node.value)
        if isinstance(node, ast.List | ast.Tuple):
            items = [self._value(item) for item in node.elts]
            return [word for item in items for word in ([item] if isinstance(item, str) else item)]
        if isinstance(node, ast.Starred | ast.FormattedValue):
            return self._value(node.value)
        if isinstance(node, ast.JoinedStr):
            return "".join(piece if isinstance(piece, str) else UNKNOWN for piece in map(self._value, node.values))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            left, right = self._value(node.left), self._value(node.right)
            if isinstance(left, list):
                return left + (right if isinstance(right, list) else [UNKNOWN])
            return left + right if isinstance(right, str) else UNKNOWN
        if isinstance(node, ast.Name):
            assigned = self._assigned_once.get(node.id)
            return self._value(assigned) if assigned else _as_text(self._known.get(node.id))
        if isinstance(node, ast.Attribute | ast.Subscript) and _dotted(node.value).endswith(".params"):
            name = node.attr if isinstance(node, ast.Attribute) else self._value(node.slice)
            return _as_text(self._params.get(str(name)))
        return os.path.basename(sys.executable) if _dotted(node) == "sys.executable" else UNKNOWN


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _as_text(value: object) -> str | list[str]:
    if isinstance(value, list | tuple):
        return [str(item) if isinstance(item, str | PurePath) else UNKNOWN for item in value]
    return str(value) if isinstance(value, str | PurePath | int | float) else UNKNOWN
