"""Reads the facts from Python source, and follows its imports as the interpreter would."""

from __future__ import annotations

import ast
import glob
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from itertools import filterfalse, repeat, takewhile

from pwflow.frontends.workflowfile.discovery import other_languages
from pwflow.frontends.workflowfile.discovery.facts import (
    LOOKS,
    TARGET_KEYWORD,
    Facts,
    constant,
    filled,
    replaced,
    unknown_result,
    value_of,
)
from pwflow.frontends.workflowfile.discovery.process import (
    MOST_VALUES,
    UNKNOWN,
    VARIABLE_END,
    WORKED_OUT,
    Process,
    ProjectFiles,
    Strings,
    joined,
)
from pwflow.frontends.workflowfile.python.project import find_module, imports_in
from pwflow.frontends.workflowfile.python.source import parse

_ANYTHING = ast.Constant(None)
_RUNNERS = frozenset("run call check_call check_output Popen system popen getoutput getstatusoutput sh".split())
_PATHS = frozenset("Path PurePath PosixPath join joinpath".split())
_UNCHANGED = frozenset(
    "str fspath abspath normpath absolute expanduser as_posix strip sorted list tuple values items".split()
)
# The arguments of these are text, even where they spell the name of a file.
_TEXTUAL = re.compile(
    r"print|write|writelines|writerow|debug|info|warn|warning|error|exception|critical|exit|format|startswith|endswith"
    r"|r?split|replace|[lr]?strip|append|extend|add|insert|get|dirname|basename|splitext|with_name|with_suffix"
    r"|dumps|(?:set_)?(?:title|[xy]label)|.*(?:Error|Exception|Exit|Warning)"
)
_OUTPUT_NAME = re.compile(r"(?i)-o|-*(?:out|output|log|dest|save)(?:[-_]?(?:file|path|name|to))*")
_IMPORT_LINE = re.compile(r"(?m)^[ \t]*((?:from +[\w.]+ +)?import +(?:\([^()]*\)|[\w., *]+))")


def facts_in(source: str | bytes, file: str, disk: ProjectFiles, is_main: bool) -> Facts:
    """Read a script, module or notebook. `file` is what its `__file__` holds."""
    if file.endswith(".ipynb"):
        source = _code_of_notebook(source)
    tree = parse(source)
    if tree is None:  # it may be for another version of Python than this one
        text = os.fsdecode(source)
        facts = other_languages.facts_in(text, file, disk)
        trees = filter(None, map(parse, _IMPORT_LINE.findall(text)))
        facts.imports = [each for line in trees for each in imports_in(line)]
        return facts
    if not is_main:
        tree.body = [statement for statement in tree.body if not _is_for_main(statement)]
    return _Reader(tree, file, disk).facts


def _code_of_notebook(source: str | bytes) -> str:
    try:
        code = "\n".join("".join(cell["source"]) for cell in json.loads(source)["cells"] if cell["cell_type"] == "code")
    except (ValueError, LookupError, TypeError):  # the task will say what is wrong with it
        return ""
    return re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", code)


def _is_for_main(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse or not isinstance(statement.test, ast.Compare):
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def _qualify_parameters(function: ast.FunctionDef) -> None:
    """Put the function's name before each of its parameters, so that a reader's `path` is not a writer's."""
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"environ"}
    for node in ast.walk(function):
        if isinstance(node, ast.arg) and node.arg in names:
            node.arg = f"{function.name}.{node.arg}"
        elif isinstance(node, ast.Name) and node.id in names:
            node.id = f"{function.name}.{node.id}"


def _import_of(module: str, package: str) -> tuple[str, tuple[str, ...], int]:
    """The import that a call of `import_module` makes. A part that is computed stands for any submodule."""
    if module.startswith(".") and package.replace(".", "_").isidentifier():
        module = package + module
    level, parts = len(module) - len(module.lstrip(".")), module.lstrip(".").split(".")
    known = list(takewhile(str.isidentifier, parts))
    return ".".join(known), ("*",) if known != parts and (known or level) else (), level


class Interpreter:
    """Follows one Python process. `first_folder` is the key of the folder that it puts first in `sys.path`."""

    def __init__(self, process: Process, facts_of: Callable[[str, bool], Facts], first_folder: str | None) -> None:
        self._process = process
        process.constants = {}
        self._facts_of = facts_of
        self._path = [*filter(None, [first_folder]), *process.folders_in("PYTHONPATH")]
        self._pending: list[tuple[Facts, str]] = []
        self._seen: set[str] = set()

    def run(self, facts: Facts, folder: str) -> None:
        self._pending.append((facts, folder))
        self._finish()

    def run_module(self, name: str) -> None:
        self._import(name, ("__main__",), self._path, is_main=True)
        self._import_installed(name, ("__main__",))
        self._finish()

    def _finish(self) -> None:
        process = self._process
        for facts, folder in self._pending:  # the list grows meanwhile
            for name, values in facts.constants.items():
                process.constants[name] = process.constants.get(name, ()) + values
            added = filter(None, (process.key(entry or ".") for entry in filled(process, facts.search_path)))
            self._path = list(dict.fromkeys([*self._path, *added]))
            for path in filled(process, facts.included):
                self._load(process.read(path), True)
            for module, names, level in facts.imports:
                above = os.path.normpath(os.path.join(folder, *[".."] * (level - 1)))
                # Whether a folder was put before or after the others is not followed, so each is searched.
                for folders in [[above]] if level else [self._path, *([each] for each in self._path)]:
                    self._import(module, names, folders)
                if not level:
                    self._import_installed(module, names)
        for facts, _ in self._pending:
            facts.apply(process)

    def _import_installed(self, module: str, names: tuple[str, ...]) -> None:
        """Look for a module in the project's own package, which may be installed with `pip install -e`."""
        disk, top = self._process.disk, module.partition(".")[0]
        for folder in ("src", ".") if disk.package and top else ():
            if disk.is_file(os.path.normpath(f"{folder}/{top}/__init__.py")):
                self._import(module, names, [folder])

    def _import(self, module: str, names: tuple[str, ...], folders: list[str], is_main: bool = False) -> None:
        if not module and names:  # `from . import name`
            self._load(self._process.key(self._process.disk.path(folders[0] + "/__init__.py")), False)
        parts = module.split(".") if module else []
        for index, part in enumerate(parts):
            may_appear = index > 0 or part not in sys.stdlib_module_names
            folders = self._find(part, folders, may_appear, is_main and index + 1 == len(parts))
        for name in names:
            if name != "*":
                self._find(name, folders, False, is_main)
            elif folders:  # `__all__`, or a name that is computed, may give any module of the package
                self._process.found.globs.add(os.path.normpath(glob.escape(folders[0]) + "/*.py"))
                for key in self._process.disk.glob(folders[0] + "/*.py", self._process.disk.root):
                    self._load(key, False)

    def _find(self, name: str, folders: list[str], may_appear: bool, is_main: bool) -> list[str]:
        """Load the module, and return the folders of its submodules."""
        disk = self._process.disk
        file, inner = find_module(name, [disk.path(folder) for folder in folders])
        if file:
            self._load(disk.key(file, disk.root), is_main)
        elif may_appear and name.isidentifier():
            for path in [f"{folder}/{name}{end}" for folder in folders for end in (".py", "/__init__.py")]:
                self._load(disk.key(path, disk.root), False)
        return [key for key in (disk.key(folder, disk.root) for folder in inner) if key]

    def _load(self, key: str | None, is_main: bool) -> None:
        if key and key not in self._seen:
            self._seen.add(key)
            self._process.found.files.add(key)
            if self._process.disk.is_file(key) and not key.endswith(".so"):
                self._pending.append((self._facts_of(key, is_main), os.path.dirname(key)))


class _Reader:
    """Collects the facts of a syntax tree. Order and most scopes are ignored: a name has all its values at once."""

    def __init__(self, tree: ast.Module, file: str, disk: ProjectFiles) -> None:
        self.facts = Facts()
        self.facts.imports += imports_in(tree)
        self._disk = disk
        self._bound: dict[str, list[ast.expr]] = {}
        self._known: dict[str, Strings] = {"__file__": (file,)}
        self._aliases: dict[str, str] = {}
        self._imported: set[str] = set()
        nodes = list(ast.walk(tree))
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        for function in self._functions.values():
            _qualify_parameters(function)
        for node in nodes:
            self._bind(node)
        if any(map(self._goes_through_environ, nodes)):
            self.facts.search_terms += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
        # A loop that tests for a file only waits for it.
        tests = (inner for node in nodes if isinstance(node, ast.While) for inner in ast.walk(node.test))
        waits = {node for node in tests if isinstance(node, ast.Call) and LOOKS.fullmatch(self._name(node.func))}
        for node in filterfalse(waits.__contains__, nodes):
            try:
                self._visit(node)
                if isinstance(node, ast.Name) and not node.col_offset and isinstance(node.ctx, ast.Store):
                    if (values := self._values(node)) != (UNKNOWN,):
                        self.facts.constants[node.id] = values
            except RecursionError:  # an expression of thousands of terms
                continue

    def _bind(self, node: ast.AST) -> None:
        """Note the expressions that a node binds to names."""
        pairs: list[tuple[ast.AST, ast.expr | None]] = []
        if isinstance(node, ast.Assign):
            pairs = [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
            pairs = [(node.target, node.value)]
        elif isinstance(node, ast.For | ast.comprehension):
            pairs = [(node.target, node.iter)]
        elif isinstance(node, ast.arguments):
            pairs += zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
            pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
            pairs += [(each, _ANYTHING) for each in node.posonlyargs + node.args + node.kwonlyargs]
        elif isinstance(node, ast.withitem) and node.optional_vars:
            pairs = [(node.optional_vars, _ANYTHING)]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "append":
            pairs = [(node.func.value, each) for each in node.args if isinstance(node.func.value, ast.Name)]
        elif isinstance(node, ast.Call) and (function := self._functions.get(self._name(node.func))):
            parameters = [each for each in function.args.args if not each.arg.endswith((".self", ".cls"))]
            pairs += zip(parameters, node.args, strict=False)
            pairs += [(ast.arg(f"{function.name}.{each.arg}"), each.value) for each in node.keywords if each.arg]
        elif isinstance(node, ast.FunctionDef):  # its name stands for what it returns, as a property's does
            pairs = [(ast.arg(node.name), each.value) for each in ast.walk(node) if isinstance(each, ast.Return)]
        elif isinstance(node, ast.alias):
            self._imported.add(node.name.rpartition(".")[2])
            if node.asname:
                self._aliases[node.asname] = node.name.rpartition(".")[2]
        for target, value in pairs:
            if isinstance(target, ast.Tuple):
                pairs += zip(target.elts, value.elts if isinstance(value, ast.Tuple) else repeat(value), strict=False)
            elif value and (name := target.arg if isinstance(target, ast.arg) else self._name(target)):
                self._bound.setdefault(name, []).append(value)

    def _name(self, node: ast.AST) -> str:
        """The last part of a dotted name."""
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, node.id)
        return node.attr if isinstance(node, ast.Attribute) else ""

    def _is_environ(self, node: ast.AST) -> bool:
        name = self._name(node)
        return name == "environ" or any(map(self._is_copy_of_environ, self._bound.get(name, ())))

    def _goes_through_environ(self, node: ast.AST) -> bool:
        if isinstance(node, ast.For | ast.comprehension):
            whole = node.iter
            while isinstance(whole, ast.Call) and self._name(whole.func) in (
                *_UNCHANGED,
                "keys",
                "dict",
                "copy",
                "set",
            ):
                whole = whole.args[0] if whole.args else getattr(whole.func, "value", whole.func)
            return self._is_environ(whole)
        if isinstance(node, ast.Call) and re.fullmatch(
            r"format(_map)?|(safe_)?substitute|filter", self._name(node.func)
        ):
            return any(map(self._is_environ, [*node.args, *(keyword.value for keyword in node.keywords)]))
        return False

    def _is_copy_of_environ(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "copy":
            node = node.func.value
        elif isinstance(node, ast.Call) and self._name(node.func) == "dict" and node.args:
            node = node.args[0]
        return self._name(node) == "environ"

    def _is_sys_path(self, node: ast.AST) -> bool:
        node = node.value if isinstance(node, ast.Subscript) else node
        return isinstance(node, ast.Attribute) and (self._name(node.value), node.attr) == ("sys", "path")

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and self._is_environ(node.value):
            self._variables(node.slice)
        elif isinstance(node, ast.Compare) and self._is_environ(node.comparators[0]):
            self._variables(node.left)
        elif isinstance(node, ast.Assign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if self._is_sys_path(target):
                self.facts.search_path += self._words(node.value)
            elif isinstance(target, ast.Subscript) and self._is_environ(target.value):
                self.facts.assigned |= dict.fromkeys(self._values(target.slice), self._values(node.value))

    def _variables(self, node: ast.expr) -> list[str]:
        names = [name for name in self._values(node) if name.isidentifier()]
        self.facts.variables.update(names)
        return names

    def _call(self, node: ast.Call) -> None:
        facts, name, arguments = self.facts, self._name(node.func), node.args
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        first = self._values(arguments[0]) if arguments else ()
        if self._reads_variable(node):
            self._variables(arguments[0])
        elif name == "expandvars":
            facts.variables.update(re.findall(r"\$\{?(\w+)", " ".join(first)))
        elif (owner and self._is_sys_path(owner)) or name == "addsitedir":
            facts.search_path += [word for argument in arguments[-1:] for word in self._words(argument)]
        elif name in ("import_module", "__import__", "run_module"):
            package = self._any_of(arguments[1:2] or [keywords.get("package", _ANYTHING)])[0]
            imports = [_import_of(each, package) for each in first]
            facts.imports += imports
            if ("", (), 0) in imports:  # the module's whole name is computed
                facts.read.append(UNKNOWN + ".py")
        elif name in ("load_dotenv", "dotenv_values") and not arguments and "dotenv_path" not in keywords:
            facts.read += ".env", f"{self._own_folder}/.env"
        elif name in ("main", "initialize") and "config_path" in keywords:  # of Hydra
            names = self._any_of([keywords["config_name"]]) if "config_name" in keywords else ("config",)
            files = joined([(self._own_folder,), self._values(keywords["config_path"]), names], "/")
            facts.read += [file.removesuffix(".yaml") + ".yaml" for file in files]
        elif name in ("run_path", "spec_from_file_location", "SourceFileLoader", "load_source", "execfile"):
            facts.included += self._values(arguments[-1]) if arguments else ()
        elif name == "exec":
            facts.included += [each for inner in ast.walk(node) for each in self._values(inner) if each[-3:] == ".py"]
        elif name == "chdir":
            facts.folders += first
        elif name in _RUNNERS and (arguments or "args" in keywords):
            folder = self._any_of([keywords["cwd"]])[0] if "cwd" in keywords else "."
            facts.commands += [(each, folder) for each in self._commands((arguments or [keywords["args"]])[0])]
        elif name in ("glob", "iglob"):
            is_path = owner and self._name(owner) != "glob"
            facts.globs += joined([self._values(owner), first], "/") if owner and is_path else first
        elif name == "rglob" and owner and first:
            facts.listed(self._values(owner), "/**/" + first[0].replace(UNKNOWN, "*"))
        elif name == "get_data" and len(arguments) == 2:
            facts.read += joined([self._package(arguments[0]), self._values(arguments[1])], "/")
        elif name in ("open", "File", "ZipFile"):
            self._open(owner, arguments, keywords)
        elif name in ("copy", "copy2", "copyfile") and len(arguments) == 2:
            facts.read += first
            facts.write(self._values(arguments[1]))
        elif name in ("remove", "replace") and owner and self._name(owner) == "os":
            for argument in arguments:
                facts.write(self._values(argument))
        elif name in ("exists", "is_file", "is_dir", "mkdir") and owner and not arguments:
            facts.passed_to(name, self._values(owner))
        elif name in ("listdir", "scandir") and not arguments:
            facts.passed_to(name, (".",))
        elif name in ("getuser", "getlogin"):
            facts.variables.add("USER")
        elif name in ("add_argument", "add_option", "option") and "default" in keywords:
            is_output = any(_OUTPUT_NAME.fullmatch(each) for flag in arguments for each in self._values(flag))
            facts.passed_to("write" if is_output else "", self._values(keywords["default"]))
        elif (
            owner
            and re.fullmatch(r"(read|write)_(text|bytes)|touch|unlink|iterdir|stat", name)
            and (self._name(owner) not in ("os", "path") or self._name(owner) in self._bound)
        ):
            facts.passed_to(name, self._values(owner))
        elif name not in _PATHS and name not in _UNCHANGED and not _TEXTUAL.fullmatch(name):
            data_comes_first = name == "dump" or (owner is not None and self._name(owner) == "torch")
            for index, argument in enumerate(arguments):
                facts.passed_to(name, self._values(argument), index == data_comes_first)
            for keyword, argument in keywords.items():
                if _OUTPUT_NAME.fullmatch(keyword or ""):
                    facts.write(self._values(argument))
                else:
                    facts.passed_to(name, self._values(argument), bool(TARGET_KEYWORD.fullmatch(keyword or "")))

    def _reads_variable(self, node: ast.Call) -> bool:
        name = self._name(node.func)
        if isinstance(node.func, ast.Attribute) and name in ("get", "pop", "setdefault"):
            return bool(node.args) and self._is_environ(node.func.value)
        return bool(node.args) and name == "getenv"

    def _open(self, owner: ast.expr | None, arguments: list[ast.expr], keywords: dict[str | None, ast.expr]) -> None:
        has_path = bool(arguments) and not re.fullmatch(r"[rwax][bt+]*", self._any_of(arguments[:1])[0])
        if owner and not has_path and "file" not in keywords:  # the method of a Path
            arguments = [owner, *arguments]
        file = arguments[0] if arguments else keywords.get("file")
        mode = arguments[1] if arguments[1:] else keywords.get("mode")
        writes = mode and any(re.search("[wax+]|O_WRONLY", each) for each in self._values(mode))
        if file and writes:
            self.facts.write(self._values(file))
        if file and (not writes or (mode and self._values(mode)[0].startswith("r"))):  # "r+" does both
            self.facts.read += self._values(file)

    def _commands(self, node: ast.expr) -> Iterator[str | list[str]]:
        for each in self._bound.get(self._name(node), [node]):
            if isinstance(each, ast.Call) and self._name(each.func) == "split":
                yield from self._values(each.args[0] if each.args else getattr(each.func, "value", each))
            elif any(isinstance(inner, ast.List | ast.Tuple) for inner in (each, getattr(each, "left", None))):
                yield self._words(each)
            else:
                yield from self._values(each)

    def _words(self, node: ast.expr) -> list[str]:
        if isinstance(node, ast.BinOp) and ast.List in (type(node.left), type(node.right)):
            return self._words(node.left) + self._words(node.right)
        if isinstance(node, ast.List | ast.Tuple):
            return [word for item in node.elts for word in self._values(item)]
        return list(self._values(node))

    def _values(self, node: ast.AST) -> Strings:
        """The strings that an expression may be or, if it is a collection, may hold."""
        if isinstance(node, ast.Constant):
            return (node.value if isinstance(node.value, str) else UNKNOWN,)
        if isinstance(node, ast.Attribute) and node.attr == "parent":
            return tuple(map(self._disk.parent, self._values(node.value)))
        if isinstance(node, ast.Attribute) and self._name(node.value) in self._imported:
            return ({"executable": "python", "argv": UNKNOWN}.get(node.attr) or constant(node.attr),)
        if isinstance(node, ast.Name | ast.Attribute):
            return self._of_name(self._name(node))
        if isinstance(node, ast.JoinedStr):
            return joined(map(self._values, node.values))
        if isinstance(node, ast.FormattedValue | ast.Starred):
            return self._values(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
            return joined(map(self._values, (node.left, node.right)), "/" if isinstance(node.op, ast.Div) else "")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return self._formatted(node.left, r"%[-\d.]*[sdfr]", getattr(node.right, "elts", [node.right]))
        if isinstance(node, ast.BinOp):
            return (WORKED_OUT,)
        if isinstance(node, ast.IfExp):
            return self._any_of([node.body, node.orelse])
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return self._any_of(node.elts) if node.elts else ()
        if isinstance(node, ast.Dict | ast.BoolOp):
            return self._any_of(node.values)
        if isinstance(node, ast.Subscript):
            return self._item(node)
        return self._result(node) if isinstance(node, ast.Call) else (UNKNOWN,)

    def _any_of(self, nodes: list[ast.expr]) -> Strings:
        values = dict.fromkeys(value for node in nodes[:MOST_VALUES] for value in self._values(node))
        return tuple(values)[:MOST_VALUES] or (UNKNOWN,)

    def _of_name(self, name: str) -> Strings:
        if name not in self._known:
            self._known[name] = ("python",) if name == "executable" else (UNKNOWN,)  # also while it refers to itself
            if name in self._bound:
                self._known[name] = self._any_of(self._bound[name])
            elif (name in self._imported and name != "argv") or ("*" in self._imported and name.isupper()):
                self._known[name] = (constant(name),)
        return self._known[name]

    def _formatted(self, template: ast.expr, field: str, arguments: list[ast.expr]) -> Strings:
        first, *rest = re.split(field, self._any_of([template])[0])
        parts: list[Strings] = [(first,)]
        for index, text in enumerate(rest):
            parts += [self._values(arguments[index]) if len(arguments) == len(rest) else (UNKNOWN,), (text,)]
        return joined(parts)

    def _item(self, node: ast.Subscript) -> Strings:
        if self._is_environ(node.value):
            return tuple(map(value_of, self._variables(node.slice))) or (UNKNOWN,)
        index = node.slice.value if isinstance(node.slice, ast.Constant) else None
        if isinstance(node.value, ast.Attribute) and node.value.attr == "parents" and isinstance(index, int):
            paths = self._values(node.value.value)
            for _ in range(min(index + 1, 20)):
                paths = tuple(map(self._disk.parent, paths))
            return paths
        if index == 0 and self._name(node.value) == "argv":
            return self._known["__file__"]
        if index == 0 and self._is_sys_path(node):
            return tuple(map(self._disk.parent, self._known["__file__"]))
        if index == 0 and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "os.path.split":
            return tuple(map(self._disk.parent, self._any_of(node.value.args)))
        for table in self._bound.get(self._name(node.value), []):
            if isinstance(table, ast.Dict):
                for key, value in zip(table.keys, table.values, strict=True):
                    if isinstance(key, ast.Constant) and key.value == index:
                        return self._values(value)
        return (UNKNOWN,) if isinstance(node.slice, ast.Slice) else self._values(node.value)

    @property
    def _own_folder(self) -> str:
        return self._disk.parent(self._known["__file__"][0])

    def _package(self, node: ast.expr) -> Strings:
        """The folders that a package may have. One that is not spelled out is taken for this module's own."""
        name, own = self._any_of([node])[0].replace(".", "/"), self._own_folder
        return (own,) if UNKNOWN in name else (self._disk.path(name), self._disk.path("src/" + name), f"{own}/{name}")

    def _result(self, node: ast.Call) -> Strings:
        """The strings that a call may return."""
        name, arguments = self._name(node.func), node.args
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        subject = arguments[0] if arguments else owner
        if self._reads_variable(node):
            return (*map(value_of, self._variables(arguments[0])), *self._any_of(arguments[1:]))
        if name in ("getcwd", "cwd"):
            return (".",)
        if name == "home" and not arguments:
            return ("~",)
        if name in _PATHS and not isinstance(owner, ast.Constant):
            return joined(map(self._values, [owner, *arguments] if owner and name == "joinpath" else arguments), "/")
        if owner and name == "format":
            return self._formatted(owner, r"\{[^{}]*\}", arguments)
        if owner and name == "with_name" and arguments:
            return joined([tuple(map(self._disk.parent, self._values(owner))), self._values(arguments[0])], "/")
        if owner and name == "with_suffix" and arguments:
            stems = tuple(
                UNKNOWN if path.endswith(VARIABLE_END) else os.path.splitext(path)[0] for path in self._values(owner)
            )
            return joined([stems, self._values(arguments[0])])
        if name in self._functions:
            return self._of_name(name)
        if name == "files" and len(arguments) < 2:  # of importlib.resources
            return self._package(arguments[0] if arguments else _ANYTHING)
        if subject and name == "dirname":
            return tuple(map(self._disk.parent, self._values(subject)))
        if subject and name in ("realpath", "resolve"):
            return tuple(map(self._disk.resolve, self._values(subject)))
        if owner and name == "replace" and len(arguments) > 1:
            return replaced(self._values(owner), self._any_of(arguments[:1])[0], self._any_of(arguments[1:2])[0])
        if name == "sub" and len(arguments) > 2:
            return replaced((UNKNOWN,), "", self._any_of(arguments[1:2])[0])
        if subject and name in _UNCHANGED:
            return self._values(subject)
        return unknown_result(name, self._any_of([*filter(None, (owner, *arguments[:1]))]))
