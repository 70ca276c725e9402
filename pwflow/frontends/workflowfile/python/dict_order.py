"""Tells a dict that the user has reordered from one that merely comes out in another order.

A dict that was built from a set or a folder's listing has an arbitrary order, which proves nothing by itself. Its order
counts only together with a change in the order in which the project's code writes those keys out, which no hash seed
can move. The order of any other dict counts by itself.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from pwflow.frontends.workflowfile.python.functions import package_of
from pwflow.frontends.workflowfile.python.project import Project
from pwflow.frontends.workflowfile.python.source import digest, parse, utf8
from pwflow.remote.python.isolation import is_installed

PARAMS = "params="
"""A pseudo-variable for the `params` of all declarations. With a key appended it is that param; with `?`, the rest."""
ACTION = "run="
"""A pseudo-variable for the arguments and objects that are bound into actions."""

_SOURCES = frozenset(
    "set frozenset union intersection difference symmetric_difference listdir scandir walk fwalk iterdir iglob rglob"
    " as_completed imap_unordered shuffle sample permutation".split()
)
_WITHOUT_ORDER = frozenset(
    "sorted natsorted len sum min max any all bool isinstance sort_values sort_index print glob match".split()
)
_MUTATORS = frozenset("append appendleft extend insert setdefault update".split())
_SET_OPERATORS = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Sub)
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Scopes = tuple[tuple[int, frozenset[str]], ...]
"""The functions around a statement, innermost first, each with its id and its own variables."""
_Name = tuple[int, str]
"""The id of a function and one of its variables. Globals, attributes and functions of all files have 0."""
_SOURCE: _Name = (0, "")
"""The origin of every arbitrary order."""
_HOLDS_SETS: _Name = (0, "+")
"""The origin of a dict of sets, whose own order is fixed. The variable `+name` stands for the sets in `name`."""
Keys = frozenset[object]


class WrittenOrders:
    """The orders in which `files`, and the project's loaded modules, write out the keys of dicts."""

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
        """Whether the order of a variable such as `config.SIZES` may be arbitrary. Without source, any may."""
        return self._arbitrary is None or name.rpartition(".")[2] in self._arbitrary

    def of(self, key_sets: Iterable[Keys]) -> bytes:
        """A digest of every order in which the code writes these sets of keys."""
        return digest(*sorted(self._digests[keys] for keys in key_sets if keys in self._digests))


def _written_keys(tree: ast.Module) -> Iterator[list[object]]:
    """Yield the keys of each `{"a": 1, "b": 2}`, `dict(a=1, b=2)`, `["a", "b"]` and `[("a", 1), ("b", 2)]`."""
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
    """The values of the nodes, or an empty list unless each is a hashable literal."""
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


class ArbitraryOrders:
    """Finds the variables whose order is arbitrary, by following values from statement to statement.

    The analysis knows nothing of branches or types, and in doubt takes an order to be arbitrary. `namespace` shows
    which globals are or hold sets, wherever they got them.
    """

    def __init__(self, trees: list[ast.Module], namespace: Mapping[str, object]) -> None:
        sets = [name for name, value in namespace.items() if isinstance(value, set | frozenset)]
        sets += [f"+{name}" for name, value in namespace.items() if _holds_sets(value)]
        self._flows: dict[_Name, set[_Name]] = {_SOURCE: {(0, name) for name in sets}}
        self._functions: dict[str, list[_Function]] = {}
        self._enclosed: set[_Name] = set()
        self._has_library_glob = False
        for node in (node for tree in trees for node in ast.walk(tree)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.ClassDef):
                inits = [each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"]
                self._functions.setdefault(node.name, []).extend(inits)
            elif isinstance(node, ast.ImportFrom) and node.module == "glob":
                self._has_library_glob = True
        for tree in trees:
            self._block(tree.body, (), set())
        found, pending = {_SOURCE}, [_SOURCE]
        while pending:
            new = self._flows.get(pending.pop(), set()) - found
            found |= new
            pending += new
        self.names = {name[1] for name in found if not name[0] or name in self._enclosed}
        """The globals, attributes, functions, closure variables and defaults that are in arbitrary order."""

    def _flow(self, sources: set[_Name], targets: Iterable[_Name]) -> None:
        """Note that the order of each target may come from any of the sources."""
        for target in targets:
            for scope, name in sources - {_HOLDS_SETS}:
                self._flows.setdefault((scope, name), set()).add(target)
                self._flows.setdefault((scope, f"+{name}"), set()).add(target)
            if _HOLDS_SETS in sources:
                self._flows[_SOURCE].add((target[0], f"+{target[1]}"))

    def _block(self, nodes: Iterable[ast.AST], scopes: _Scopes, loops: set[_Name]) -> None:
        """Follow these statements. `loops` has what the loops around them iterate over."""
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._flow(self._function(node, scopes), [(0, node.name)])
                self._block(node.decorator_list, scopes, loops)
            elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
                through = self._read(node.test if isinstance(node, ast.While) else node.iter, scopes, loops)
                if not isinstance(node, ast.While):
                    self._flow(self._read_items(node.iter, scopes), self._targets(node.target, scopes))
                self._block([*node.body, *node.orelse], scopes, loops | through)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    is_item = isinstance(target, ast.Subscript)
                    value = {_HOLDS_SETS} if is_item and _is_set(node.value) else self._read(node.value, scopes, loops)
                    targets = self._targets(target, scopes)
                    adds = isinstance(node, ast.AugAssign) or is_item
                    adds = adds or not self._read(node.value, scopes, set()).isdisjoint(targets)
                    self._flow(value | loops if adds else value, targets)
                    if is_item:
                        self._flow(value | loops, [(scope, f"*{name}") for scope, name in targets])
            elif isinstance(node, ast.Return) and node.value and scopes:
                self._flow(self._read(node.value, scopes, loops), [(scopes[0][0], "")])
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    self._flow({(0, alias.name)}, [self._name(alias.asname or alias.name, scopes)])
                    self._flow({_SOURCE} if alias.name in _SOURCES else set(), [(0, alias.asname or alias.name)])
            elif isinstance(node, ast.ClassDef):
                self._block(node.body, scopes, loops)
                self._flow({(0, name) for name in _members(node)}, [(0, node.name)])
            elif isinstance(node, ast.expr):
                self._read(node, scopes, loops)
            else:
                self._block(ast.iter_child_nodes(node), scopes, loops)

    def _function(self, node: _Function, scopes: _Scopes) -> set[_Name]:
        """Follow a function's body, and return the pseudo-variable for its result."""
        arguments, body = node.args, node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        inside = [each for statement in body for each in ast.walk(statement)]
        own = {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
        own |= {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        own -= {name for each in inside if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
        positional = zip(reversed(arguments.posonlyargs + arguments.args), reversed(arguments.defaults), strict=False)
        for argument, default in [*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]:
            if default:
                self._enclosed.add((id(node), argument.arg))
                self._flow(self._read(default, scopes, set()), [(id(node), argument.arg)])
        self._block(body, ((id(node), frozenset(own)), *scopes), set())
        return {(id(node), "")}

    def _name(self, name: str, scopes: _Scopes) -> _Name:
        scope = next((scope for scope, own in scopes if name in own), 0)
        if scope and scope != scopes[0][0]:
            self._enclosed.add((scope, name))
        return (0, name) if name in self._functions else (scope, name)

    def _targets(self, node: ast.AST, scopes: _Scopes) -> list[_Name]:
        """The variables that are changed by assigning to an expression, or by adding to it."""
        if isinstance(node, ast.Name):
            return [self._name(node.id, scopes)]
        if isinstance(node, ast.Tuple | ast.List):
            return [target for each in node.elts for target in self._targets(each, scopes)]
        inner = getattr(node, "value", None) or getattr(getattr(node, "func", None), "value", None)
        attribute = [(0, node.attr)] if isinstance(node, ast.Attribute) else []
        return attribute + (self._targets(inner, scopes) if isinstance(inner, ast.AST) else [])

    def _read_items(self, node: ast.expr, scopes: _Scopes) -> set[_Name]:
        """What the order within the items of a container may come from. A set's own order does not affect it."""
        return self._read(node, scopes, set()) - {_SOURCE}

    def _read(self, root: ast.AST, scopes: _Scopes, loops: set[_Name]) -> set[_Name]:
        """What the order of an expression's value may come from."""
        found: set[_Name] = set()
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name):
                found.add(_SOURCE if node.id in ("set", "frozenset") else self._name(node.id, scopes))
            elif _is_set(node) or _is_operation_on_keys(node):
                found.add(_SOURCE)
            elif isinstance(node, ast.Constant):
                found |= {_SOURCE} if isinstance(node.value, str) and node.value.startswith("find ") else set()
            elif isinstance(node, ast.Dict) and any(map(_is_set, node.values)):
                found.add(_HOLDS_SETS)
                pending += [each for each in (*node.keys, *node.values) if each and not _is_set(each)]
            elif isinstance(node, ast.Call):
                found |= self._call(node, scopes, loops)
            elif isinstance(node, ast.Lambda):
                found |= self._function(node, scopes)
            elif isinstance(node, ast.Yield | ast.YieldFrom) and node.value and scopes:
                self._flow(self._read(node.value, scopes, loops) | loops, [(scopes[0][0], "")])
            elif isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp):
                own = [each.id for loop in node.generators for each in ast.walk(loop.target) if type(each) is ast.Name]
                inner = (*scopes[:1], (id(node), frozenset(own)), *scopes[1:]) if scopes else ((-1, frozenset(own)),)
                through = {name for loop in node.generators for name in self._read(loop.iter, scopes, loops)}
                for part in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
                    is_held = _is_set(part) and isinstance(node, ast.DictComp)
                    found |= through | ({_HOLDS_SETS} if is_held else self._read(part, inner, loops | through))
            elif not isinstance(node, ast.Compare):
                if isinstance(node, ast.Attribute):
                    found.add(_SOURCE if node.attr in _SOURCES - {"sample"} else (0, node.attr))
                elif isinstance(node, ast.NamedExpr):
                    self._flow(self._read(node.value, scopes, loops), self._targets(node.target, scopes))
                pending += ast.iter_child_nodes(node)
        return found

    def _call(self, node: ast.Call, scopes: _Scopes, loops: set[_Name]) -> set[_Name]:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        given = [*node.args, *[keyword.value for keyword in node.keywords]]
        holds = name in ("defaultdict", "setdefault")
        read = [{_HOLDS_SETS} if holds and _is_set(each) else self._read(each, scopes, loops) for each in given]
        arguments: set[_Name] = set().union(*read)
        for keyword, value in zip(node.keywords, read[len(node.args) :], strict=True):
            if keyword.arg in ("params", None):
                self._flow(value, [(0, PARAMS)])
                written = keyword.value
                if isinstance(written, ast.Dict) and all(isinstance(key, ast.Constant) for key in written.keys):
                    for key, each in zip(written.keys, written.values, strict=True):
                        self._flow(self._read(each, scopes, loops), [(0, PARAMS + str(getattr(key, "value", "")))])
                else:
                    self._flow(value, [(0, PARAMS + "?")])
            self._flow(value, [(0, ACTION)] if keyword.arg == "run" else [])
        if name in ("file", "rule", "task") and len(node.args) > 2:
            self._flow(read[2], [(0, ACTION)])
        is_method = isinstance(node.func, ast.Attribute)
        if name in _SOURCES or (name == "glob" and (is_method or self._has_library_glob)):  # pwflow's `glob` sorts
            self._flow({_SOURCE}, self._targets(given[0], scopes) if name == "shuffle" and given else [])
            return {_SOURCE}
        if name in _WITHOUT_ORDER:
            # Sorting leaves the dicts within as they are, and ties too.
            return arguments if any(keyword.arg == "key" for keyword in node.keywords) else set()
        if name in _MUTATORS and is_method:
            targets = self._targets(node.func, scopes)[1:]
            self._flow(arguments | loops, [*targets, *[(scope, f"*{each}") for scope, each in targets]])
        for function in self._functions.get(name, ()):
            for parameter in (each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)):
                self._flow(arguments, [(id(function), parameter)])
                # A name with a star stands for what the function adds to its argument.
                self._flow(
                    {(id(function), f"*{parameter}")}, [t for each in given for t in self._targets(each, scopes)]
                )
            self._flow(loops, _filled_by(function))
        return arguments | self._read(node.func, scopes, loops)


def _is_set(node: ast.AST) -> bool:
    """Whether an expression is a set, or the type."""
    name = getattr(getattr(node, "func", node), "id", "")
    return isinstance(node, ast.Set | ast.SetComp) or name in ("set", "frozenset")


def _holds_sets(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(isinstance(each, set | frozenset) for each in islice(items, 100))


def _is_operation_on_keys(node: ast.AST) -> bool:
    """True for an expression such as `a.keys() & b.keys()`, which gives a set."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, _SET_OPERATORS):
        return False
    return any(
        getattr(getattr(side, "func", None), "attr", "") in ("keys", "items") for side in (node.left, node.right)
    )


def _members(node: ast.ClassDef) -> set[str]:
    """The attributes that a class or its methods assign."""
    outside = [each for part in node.body if not isinstance(part, _Function) for each in ast.walk(part)]
    names = {each.id for each in outside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return names | {each.attr for each in ast.walk(node) if type(each) is ast.Attribute and type(each.ctx) is ast.Store}


def _filled_by(function: _Function) -> list[_Name]:
    """The containers that a function adds items to, whose order therefore follows that of its calls."""
    filled = []
    for node in ast.walk(function):
        is_filled = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_filled or (isinstance(node, ast.Attribute) and node.attr in _MUTATORS):
            for each in ast.walk(node.value):  # type: ignore[attr-defined]
                if name := getattr(each, "id", None) or getattr(each, "attr", None):
                    filled += [(0, name), (id(function), f"*{name}")]
    return filled
