"""A process as the scanner imagines it: its folder, its variables, and what it has named so far."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice, product
from typing import NamedTuple, Protocol

from pwflow.workflow.discovery.disk import UNKNOWN, Disk, language_of_suffix, may_be_script
from pwflow.workflow.discovery.variables import counts

INPUT, OUTPUT = "pwflow-input.x", "pwflow-output.x"
"""Stand for the declared paths in a command, so that all the tasks of a rule have the same text."""
MOST_VALUES = 200
"""A variable or an expression keeps at most this many of the values that it may have."""
_LONGEST = 2**17

Values = tuple[str, ...]

_LIKE_A_PATH = re.compile(r"(?!-)[\w.+~/@%-]*(?:\.[A-Za-z]\w*|/[\w.+-]*[\w+-])")
_NO_PATH = re.compile("[\0-\x1f\ud800-\udc7f\udd00-\udfff]|://")  # UNKNOWN is a control character too
_PATH_IN_TEXT = re.compile(r"[\w./+-]*\.[A-Za-z]\w*")
_SEPARATORS = re.compile(r"[=,:@;]")
_GLUED_OPTION = re.compile(r"-[A-Za-z].")


def looks_like_path(text: str) -> bool:
    return len(text) < 1000 and bool(_LIKE_A_PATH.fullmatch(text))


def joined(parts: Iterable[Values], separator: str = "") -> Values:
    """Every way to join one value of each part. With `/`, an absolute part starts the path anew."""
    texts: Values | None = None
    for values in parts:
        if texts is None:
            texts = values
        else:
            pairs = islice(product(texts, values), max(MOST_VALUES, len(texts), len(values)))
            texts = tuple(b if separator == "/" and b[:1] == "/" else (a + separator + b)[:_LONGEST] for a, b in pairs)
    return ("",) if texts is None else texts


class Run(NamedTuple):
    """How a command starts one of its declared inputs."""

    language: str | None
    folder: str
    exported: tuple[tuple[str, Values], ...]


class Found:
    __slots__ = ("changes_status", "files", "globs", "runs", "variables", "written")

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.written: set[str] = set()
        self.variables: set[str] = set()
        self.globs: set[str] = set()
        self.runs: set[Run] = set()
        self.changes_status = False

    def add(self, other: Found) -> None:
        self.files |= other.files
        self.written |= other.written
        self.variables |= other.variables
        self.globs |= other.globs
        self.runs |= other.runs
        self.changes_status |= other.changes_status


class Languages(Protocol):
    """Reads code on behalf of a process. Each language may start any other, so none imports another."""

    def run_file(self, process: Process, language: str, key: str, arguments: Sequence[str]) -> None: ...
    def run_text(self, process: Process, language: str, text: str, arguments: Sequence[str] = ()) -> None: ...
    def run_module(self, process: Process, name: str) -> None: ...
    def may_go_on(self) -> bool: ...


class Process:
    def __init__(self, disk: Disk, languages: Languages, exported: dict[str, Values]) -> None:
        self.disk = disk
        self.languages = languages
        self.found = Found()
        self.folder = disk.root  # absolute, or with UNKNOWN in it
        self.script_folder = disk.root
        self.constants: dict[str, Values] = {}  # of the Python modules that it has imported
        self.exported = exported  # what lies over the inherited environment; replaced, never changed in place

    def child(self) -> Process:
        """It adds to the same findings, but its folder and variables are its own."""
        child = object.__new__(Process)
        vars(child).update(vars(self))
        return child

    def export(self, name: str, values: Values) -> None:
        self.exported = {**self.exported, name: values}

    def variable(self, name: str) -> Values:
        """The values that it may have; none if it is unset. An inherited one is noted."""
        if name in self.exported:
            return self.exported[name]
        if name == "PWD":
            return (self.folder,)
        if counts(name):
            self.found.variables.add(name)
        elif name not in os.environ:  # the host or the job may set it
            return (UNKNOWN,)
        return (os.environ[name],) if name in os.environ else ()

    def folders_in(self, name: str) -> list[str]:
        """The project's folders in a variable such as PATH."""
        values = self.exported[name] if name in self.exported else (os.environ.get(name, ""),)
        return [key for value in values for key in self.disk.folders_in(value, self.folder)]

    def change_folder(self, path: str) -> None:
        is_unknown = INPUT in path or OUTPUT in path or _NO_PATH.search(path)
        self.folder = UNKNOWN if is_unknown else os.path.join(self.folder, path).removesuffix("/.")

    def key(self, path: str) -> str | None:
        if not path or _NO_PATH.search(path) or len(path) > 4000 or (UNKNOWN in self.folder and path[0] != "/"):
            return None
        return self.disk.key(path, self.folder)

    def write(self, path: str) -> None:
        if key := self.key(path):
            self.found.written.add(key)

    def read(self, path: str) -> str | None:
        """Note a path that is certainly opened, and return its key."""
        if key := self.key(path) or self._guess(path):
            self.found.files.add(key)
        return key

    def run(self, path: str, language: str | None = None, arguments: Sequence[str] = ()) -> None:
        """Note a script or a program, and follow it."""
        if path.endswith(INPUT):
            self.found.runs.add(Run(language, self.folder, tuple(self.exported.items())))
        elif (key := self.read(path)) and (language := language or self.disk.language(key, is_executed=True)):
            self.languages.run_file(self, language, key, arguments)

    def mention(self, word: str, follow: bool = True) -> None:
        """Note the paths in an argument, which may be anything: `x.yml`, `--config=x.yml`, `-fx.awk`, `a.txt,b.txt`."""
        if word in (INPUT, OUTPUT):
            return
        if not word.startswith("-"):
            self._maybe_read(word, follow)
        elif _GLUED_OPTION.match(word) and "." in word:
            self._maybe_read(word[2:], follow)
        if _SEPARATORS.search(word) and "://" not in word:
            name, equals, value = word.partition("=")
            for part in {value, *_SEPARATORS.split(value if equals else name)}:
                self._maybe_read(part, follow)
        if follow and (" " in word or "(" in word):  # options for another program, or code in an unknown language
            for part in _PATH_IN_TEXT.findall(word[:1000]):
                if self.disk.is_file(self.key(part) or "."):
                    self._maybe_read(part, follow)

    def matches(self, pattern: str) -> list[str]:
        """The absolute paths that a glob gives now."""
        return list(map(self.disk.path, self.disk.glob(pattern, self.folder))) if self.key(pattern) else []

    def read_matches(self, pattern: str) -> None:
        if key := self.pattern_key(pattern):
            self.found.globs.add(key)
            self.found.files.update(self.disk.glob(pattern, self.folder))

    def pattern_key(self, pattern: str) -> str | None:
        return None if INPUT in pattern or OUTPUT in pattern else self.key(pattern)

    def _maybe_read(self, word: str, follow: bool) -> None:
        key = self.key(word) or self._guess(word)
        if key and (looks_like_path(word) or self.disk.is_file(key) or self.disk.output_at(key)):
            self.found.files.add(key)
            if follow and may_be_script(key) and (language := self.disk.language(key)):
                self.languages.run_file(self, language, key, (UNKNOWN,))
        elif "*" in word and "/" in word and looks_like_path(word.replace("*", "x")):  # the program expands it
            self.read_matches(word)

    def _guess(self, path: str) -> str | None:
        """For a path in a folder that is not known: a script of that name, or a file that `..` leads back to."""
        if UNKNOWN not in path and UNKNOWN not in self.folder:
            return None
        _, unknown, tail = os.path.join(self.folder, path).rpartition(UNKNOWN + "/")
        rest = re.sub(r"^(?:\.\.?/)+", "", tail)
        if unknown and looks_like_path(rest) and (tail.startswith("../") or language_of_suffix(rest)):
            for key in (self.disk.key(tail, self.script_folder), self.disk.key(rest, self.disk.root)):
                if key and not key.startswith("..") and self.disk.is_file(key):
                    return key
        return None
