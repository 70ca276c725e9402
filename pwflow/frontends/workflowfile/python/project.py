"""The project's own modules: which files they are, their digests, and what they import. Nothing is imported here."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterable
from importlib.machinery import all_suffixes

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.python.functions import Import, package_of
from pwflow.frontends.workflowfile.python.source import digest, parse, tree_digest
from pwflow.remote.python.isolation import STANDARD_LIBRARY, is_installed

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Project:
    """Tells the user's modules from libraries. `folders` belong to the project too, though they lie outside it."""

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
        """Replace the project's folders in a text by marks, so that it is the same wherever the project lies."""
        for spelling in self._marks:
            if spelling in text:
                return self._mention.sub(lambda found: self._marks[found[0]], text)
        return text

    def owns(self, file: str | None) -> bool:
        """True for a file of the user's own, which is in the project but in no virtual environment there."""
        return file is not None and _relative(file, [*(self._spellings or [""]), *self._outside]) is not None

    def folders_outside(self, files: Iterable[str]) -> tuple[str, ...]:
        """The folders of these files that the root does not cover, without those of Python and of libraries."""
        paths = [os.path.normpath(os.path.join(self._root, file)) for file in files if not file.startswith("<")]
        folders = [os.path.dirname(path) for path in paths if not is_installed(path) and not self.owns(path)]
        return tuple(folder for folder in dict.fromkeys(folders) if folder != "/")

    def label(self, module: str) -> str:
        """A module's path from the root; or, for one outside, from the folder that it is imported from."""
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
        file = _find_dotted(module, [self._root, *sys.path])
        loaded = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return file or (loaded if isinstance(loaded, str) else None)


def refuse_ambiguous_imports(root: str, workflow_files: list[str]) -> None:
    """Python has one module of each name, so a workflow file could get the helper that lies beside another."""
    project = Project(root, Project(root).folders_outside(workflow_files))
    folders = dict.fromkeys(os.path.dirname(file) for file in workflow_files)
    seen = set()
    for file in dict.fromkeys(workflow_files):
        tree = parse("".join(linecache.getlines(file)))
        modules = [name for each in (imports_in(tree) if tree else ()) for name in project.modules_run_by(each)]
        while modules:
            if (module := modules.pop()) in seen:
                continue
            seen.add(module)
            found = {os.path.realpath(path): path for folder in folders if (path := _find_dotted(module, [folder]))}
            if len(found) > 1:
                cause = f"the module '{module}' could be {' or '.join(found.values())}"
                raise PwflowError(f"{cause}, and all of a workflow's files share one; rename one of them", (file, 0))
            modules += project.read(module)[1]


def _find_dotted(module: str, folders: list[str]) -> str | None:
    file = None
    for part in module.split("."):
        file, folders = find_module(part, folders)
    return file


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
