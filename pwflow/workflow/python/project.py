"""The project's own modules: which files they are, their digests, and what they import. Nothing is imported here."""

from __future__ import annotations

import ast
import os
import re
import sys
from importlib.machinery import all_suffixes

from pwflow.workflow.python import syntax
from pwflow.workflow.python.functions import Import, package_of
from pwflow.workflow.python.source import parse

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Project:
    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)
        self._spellings = sorted({self._root, os.path.realpath(root)} - {"/"}, key=len, reverse=True)
        self._mention = re.compile(rf"(?<![\w.-])(?:{'|'.join(map(re.escape, self._spellings))})(?![\w.-])")
        self._files: dict[str, str | None] = {}
        self._read: dict[str, tuple[bytes, list[str]]] = {}

    def without_root(self, text: str) -> str:
        """The same text wherever the project lies."""
        for spelling in self._spellings:
            if spelling in text:
                return self._mention.sub("\0root", text)
        return text

    def owns(self, file: str | None) -> bool:
        return file is not None and self.relative(file) is not None

    def relative(self, file: str) -> str | None:
        """The path from the root, or None if the file is not the project's own."""
        for path in (os.path.abspath(file), os.path.realpath(file)):
            for root in self._spellings or [""]:
                if path.startswith(root + "/") and not path.startswith(_STANDARD_LIBRARY):
                    return None if _in_environment(root, path) else path[len(root) + 1 :]
        return None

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
                self._read[module] = syntax.digest(content), []
            else:
                package = module if os.path.basename(file) == "__init__.py" else module.rpartition(".")[0]
                imported = [name for each in _imports(tree) for name in self.modules_run_by(each, package)]
                self._read[module] = syntax.tree_digest(tree), imported
        return self._read[module]

    def _find(self, module: str) -> str | None:
        # The root goes first, as on a host. `sys.modules` goes last, as it may hold another project's modules.
        folders = [self._root, *sys.path]
        file = None
        for part in module.split("."):
            file, folders = _search(part, folders)
        loaded = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return file or (loaded if isinstance(loaded, str) else None)


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    return file.startswith(_STANDARD_LIBRARY) or any(folder in _LIBRARY_FOLDERS for folder in file.split("/"))


def _search(name: str, folders: list[str]) -> tuple[str | None, list[str]]:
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


def _imports(tree: ast.Module) -> list[Import]:
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [Import(alias.name, (), 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found.append(Import(node.module or "", tuple(alias.name for alias in node.names), node.level))
    return found
