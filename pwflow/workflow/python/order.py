"""Tells a dict that has been reordered from one that merely comes out in another order.

A dict that was built from a set has a new order in every process, so its order alone proves nothing. It counts only
together with a change in the order in which the project's code writes those keys out, and no hash seed can move that.
The order of any other dict counts by itself; `arbitrary.py` tells the two apart.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping

from pwflow.remote.bytecode import is_installed
from pwflow.workflow.python.arbitrary import ArbitraryOrders
from pwflow.workflow.python.functions import package_of
from pwflow.workflow.python.project import Project
from pwflow.workflow.python.source import parse
from pwflow.workflow.python.syntax import digest, utf8

Keys = frozenset[object]


class Writings:
    """Where the code of `files`, and of the project's modules that are loaded, spells out the keys of a dict."""

    def __init__(self, project: Project, files: Iterable[str], namespace: Mapping[str, object]) -> None:
        """`namespace` has the globals of an action."""
        modules = [module for name, module in list(sys.modules.items()) if package_of(name) != "pwflow"]
        paths = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        own = [file for file in paths if isinstance(file, str) and not is_installed(file) and project.owns(file)]
        orders: dict[Keys, list[bytes]] = {}
        texts = ["".join(linecache.getlines(file)) for file in dict.fromkeys([*files, *sorted(own)])]
        trees = [tree for text in texts if (tree := parse(text.removeprefix("\ufeff")))]
        self._arbitrary = (
            ArbitraryOrders(trees, namespace).names if len(trees) == len(texts) and all(texts[:1]) else None
        )
        for tree in trees:
            for keys in _written_keys(tree):
                orders.setdefault(frozenset(keys), []).append(utf8(ascii(keys)))
        self._digests = {keys: digest(*written) for keys, written in orders.items()}

    def may_be_arbitrary(self, name: str) -> bool:
        """For a variable, such as `SIZES` or `config.SIZES`. Where the code cannot be read, any may be."""
        return self._arbitrary is None or name.rpartition(".")[2] in self._arbitrary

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
