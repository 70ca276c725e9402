"""The scanner's view of the project's files. Each look is made once, until `forget` says that a file is new."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, cached_property

from pwflow.graph.paths import key_of

UNKNOWN = "\x01"
"""Stands for a piece of text that only the running task knows."""
VARIABLE_START, VARIABLE_END = "\x02", "\x03"
"""Enclose the name of a variable of the environment, where its value is still to be filled in."""

_LONGEST_SCRIPT = 2**20
"""Only this many bytes of a script are read. What follows is usually data, such as the archive in an installer."""

_SUFFIXES = {
    **dict.fromkeys("sh bash zsh ksh sbatch slurm pbs".split(), "shell"),
    **dict.fromkeys("R r Rscript Rmd rmd qmd".split(), "r"),
    **dict.fromkeys("pl pm".split(), "perl"),
    **dict.fromkeys("jl rb js mjs lua awk gp gnuplot tcl".split(), "other"),
    **dict.fromkeys("py ipynb".split(), "python"),
}
_INTERPRETERS = {
    **dict.fromkeys("bash sh dash zsh ksh".split(), "shell"),
    **dict.fromkeys("python pypy ipython".split(), "python"),
    **dict.fromkeys("Rscript R".split(), "r"),
    **dict.fromkeys("julia ruby node lua luajit gnuplot tclsh php octave csh tcsh".split(), "other"),
    "perl": "perl",
}
# Numbered files, such as o/123 or part-00017, come by the million and are data.
_COMMAND_NAME = re.compile(r"(?!.*[0-9]{3})[^\W0-9][\w+-]*")


def language_of_interpreter(name: str) -> str | None:
    return _INTERPRETERS.get(name.rstrip("0123456789."))


def language_of_suffix(key: str) -> str | None:
    return _SUFFIXES.get(key.rpartition(".")[2]) if "." in key else None


def may_be_script(key: str) -> bool:
    """Judged by the name alone."""
    name = key.rpartition("/")[2]
    return name.rpartition(".")[2] in _SUFFIXES if "." in name else bool(_COMMAND_NAME.fullmatch(name))


class Disk:
    def __init__(self, root: str, output_at: Callable[[str], str | None]) -> None:
        self.root = root
        self.output_at = cache(output_at)
        self._inside = root.rstrip("/") + "/"
        self._is_file: dict[str, bool] = {}
        self._languages: dict[str, str | None] = {}
        self._plain_texts: set[str] = set()
        self._matches: dict[str, list[str]] = {}
        self._installed: dict[str, bool] = {}
        self._search_paths: dict[tuple[str, str], list[str]] = {}

    def forget(self, key: str) -> bool:
        """Return whether anything that was found so far may depend on this file."""
        patterns = [each for each, keys in self._matches.items() if fnmatchcase(key, each) and key not in keys]
        for pattern in patterns:
            del self._matches[pattern]
        self._languages.pop(key, None)
        self._plain_texts.discard(key)
        return self._is_file.pop(key, None) is not None or bool(patterns)

    def key(self, path: str, folder: str) -> str | None:
        """None for a path that is not the project's. One that climbs out with `..` still is the user's own."""
        if folder != self.root:
            path = os.path.join(folder, path)
        if path.startswith(self._inside):
            path = path[len(self._inside) :].lstrip("/")
        key = key_of(path or ".", self.root)
        if key.startswith(("/", ".pwflow/", ".git/")):
            return None
        return None if ("/bin" in key or "-packages" in key) and self._is_installed(key) else key

    def path(self, key: str) -> str:
        return self._inside + key

    def target(self, key: str) -> str:
        """The key of the file that a link leads to, if that is the project's too."""
        return self.key(os.path.realpath(self.path(key)), self.root) or key

    def resolve(self, path: str) -> str:
        """Follow the links of an absolute path in the project, and leave any other path as it is."""
        key = self.key(path, self.root) if path.startswith(self._inside) and path.isprintable() else None
        return self.path(self.target(key)) if key else path

    def parent(self, path: str) -> str:
        """Like `dirname`, but what lies above the project is spelled from its root, so that it gets a key."""
        path = path.removesuffix("/.").rstrip("/") or path
        if path.endswith((UNKNOWN, VARIABLE_END)):
            return UNKNOWN
        return path + "/.." if path == self.root or path.endswith("/..") else os.path.dirname(path) or "."

    def is_file(self, key: str) -> bool:
        if key not in self._is_file:
            self._is_file[key] = os.path.isfile(self._inside + key)
        return self._is_file[key]

    def glob(self, pattern: str, folder: str) -> list[str]:
        """The keys that match."""
        key = self.key(pattern, folder) if pattern.isprintable() else None
        if key is None:
            return []
        if key not in self._matches:
            import glob

            self._matches[key] = sorted(glob.glob(key, root_dir=self.root))
        return self._matches[key]

    def folders_in(self, search_path: str, folder: str) -> list[str]:
        """The keys of the project's folders in a list such as PATH."""
        if (search_path, folder) not in self._search_paths:
            keys = [self.key(entry, folder) for entry in search_path.split(":") if entry and entry.isprintable()]
            self._search_paths[search_path, folder] = [key for key in dict.fromkeys(keys) if key]
        return self._search_paths[search_path, folder]

    def language(self, key: str, is_executed: bool = False) -> str | None:
        """By the `#!` line, else by the suffix. None for what is no script, or does not exist."""
        if key not in self._languages:
            start = self.content(key, 200)
            names = re.findall(r"[\w.]+", start.partition(b"\n")[0].decode("latin-1")) if start[:2] == b"#!" else []
            by_line = next(filter(None, map(language_of_interpreter, reversed(names))), None)
            self._languages[key] = (by_line or language_of_suffix(key)) if start else None
            if start and start[:2] != b"#!" and b"\0" not in start:
                self._plain_texts.add(key)
        # Bash runs a program that has no `#!` line as a script of its own.
        return self._languages[key] or ("shell" if is_executed and key in self._plain_texts else None)

    def content(self, key: str, limit: int = _LONGEST_SCRIPT) -> bytes:
        """Empty if it cannot be read: the task will then fail with its own message."""
        if not self.is_file(key):  # opening a named pipe would wait for a writer
            return b""
        try:
            with open(self._inside + key, "rb") as stream:
                return stream.read(limit)
        except OSError:
            return b""

    @cached_property
    def package(self) -> str:
        """The text of the project's own packaging files. Where there is one, `pip install -e .` is likely."""
        return os.fsdecode(b"\n".join(map(self.content, ("pyproject.toml", "setup.cfg", "setup.py"))))

    @cached_property
    def entry_points(self) -> dict[str, str]:
        """The module behind each command of that package. All three files write it as `name = module:function`."""
        return dict(re.findall(r"""([\w.-]+)"? *= *["']?([\w.]+):\w""", self.package))

    def _is_installed(self, key: str) -> bool:
        """Whether it belongs to a virtual or conda environment that is kept in the project."""
        if key not in self._installed:
            from pwflow.workflow.python.project import Project

            self._installed[key] = not key.startswith("..") and not Project(self.root).owns(self.path(key))
        return self._installed[key]
