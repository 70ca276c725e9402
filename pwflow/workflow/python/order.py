"""Tells a dict that its user has reordered from one that merely comes out in another order.

A dict that was built from a set has a new order in every process, so its order alone proves nothing. It counts only
together with a change in the order in which the project's code writes those keys out, and no hash seed can move that.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator

from pwflow.remote.bytecode import is_installed
from pwflow.workflow.python.functions import package_of
from pwflow.workflow.python.project import Project
from pwflow.workflow.python.source import parse
from pwflow.workflow.python.syntax import digest, utf8

Keys = frozenset[object]


class Writings:
    """Where the code of `files`, and of the project's modules that are loaded, spells out the keys of a dict."""

    def __init__(self, project: Project, files: Iterable[str]) -> None:
        modules = [module for name, module in list(sys.modules.items()) if package_of(name) != "pwflow"]
        paths = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        own = [file for file in paths if isinstance(file, str) and not is_installed(file) and project.owns(file)]
        orders: dict[Keys, list[bytes]] = {}
        for file in dict.fromkeys([*files, *sorted(own)]):
            tree = parse("".join(linecache.getlines(file)).removeprefix("\ufeff"))
            for keys in _written_keys(tree) if tree else ():
                orders.setdefault(frozenset(keys), []).append(utf8(ascii(keys)))
        self._digests = {keys: digest(*written) for keys, written in orders.items()}

    def of(self, key_sets: Iterable[Keys]) -> bytes:
        return digest(*sorted(self._digests[keys] for keys in key_sets if keys in self._digests))


def _written_keys(tree: ast.Module) -> Iterator[list[object]]:
    """From `{"a": 1, "b": 2}`, `dict(a=1, b=2)`, `["a", "b"]` and `[("a", 1), ("b", 2)]`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            keys = _constants(node.keys)
        elif isinstance(node, ast.List | ast.Tuple):
            keys = _constants(node.elts) or _constants(map(_first_of_pair, node.elts))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
            keys = [keyword.arg for keyword in node.keywords]
        else:
            continue
        if len(keys) > 1:
            yield keys


def _first_of_pair(node: ast.expr) -> ast.expr | None:
    return node.elts[0] if isinstance(node, ast.List | ast.Tuple) and len(node.elts) == 2 else None


def _constants(nodes: Iterable[ast.expr | None]) -> list[object]:
    """Their values, or none at all unless each is a literal key."""
    try:
        values = [node.value if isinstance(node, ast.Constant) else _literal(node) for node in nodes]
        frozenset(values)
    except (ValueError, TypeError, RecursionError):
        return []
    return values


def _literal(node: ast.expr | None) -> object:
    if not isinstance(node, ast.UnaryOp | ast.Tuple):
        raise ValueError
    return ast.literal_eval(node)
