"""Finds and opens makefiles, and remembers which were asked for."""

from __future__ import annotations

import os
from typing import NamedTuple

from pwflow.errors import Place
from pwflow.makefile.language.assignments import Assignment, assign
from pwflow.makefile.language.expansion import Expander
from pwflow.makefile.names import without_dot
from pwflow.makefile.reading.source import Source
from pwflow.makefile.rules.database import Database
from pwflow.makefile.text import decode
from pwflow.makefile.voice import Stop

LARGEST_MAKEFILE = 256 << 20
_DEEPEST_INCLUDE = 1000


class Makefile(NamedTuple):
    name: str
    optional: bool
    named_at: Place | None
    problem: str | None
    """Why it could not be read."""


class Reader:
    def __init__(self, database: Database, expander: Expander, include_folders: list[str]) -> None:
        self.database = database
        self.expander = expander
        self.recipe_prefix = "\t"
        self.makefiles: list[Makefile] = []
        self._folders = include_folders
        self._depth = 0
        expander.evaluate = self.evaluate

    def evaluate(self, text: str) -> None:
        self._read(text, self.expander.place, is_file=False, sets_default=True)

    def include(self, name: str, optional: bool, sets_default: bool = True, search: bool = True) -> Makefile:
        problem = None
        for path in [name, *(f"{folder}/{name}" for folder in self._folders if search and name[0] != "/")]:
            try:
                with open(path, "rb") as file:
                    content = file.read(-1 if os.path.isfile(path) else LARGEST_MAKEFILE + 1)
            except IsADirectoryError as error:
                raise Stop(f"{path}: {error.strerror}") from None
            except OSError as error:
                problem = problem or error.strerror
                continue
            self.makefiles.append(makefile := Makefile(without_dot(path), optional, self.expander.place, None))
            self.read_file(makefile.name, content, sets_default)
            return makefile
        self.makefiles.append(Makefile(without_dot(name), optional, self.expander.place, problem))
        return self.makefiles[-1]

    def read_file(self, name: str, content: bytes, sets_default: bool = True) -> None:
        if len(content) > LARGEST_MAKEFILE:
            raise Stop(f"'{name}' is larger than the limit of {LARGEST_MAKEFILE >> 20} MiB", self.expander.place)
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise Stop("this file is UTF-16 text; save it as UTF-8", (name, 1))
        if self._depth > _DEEPEST_INCLUDE:
            raise Stop(f"'{name}' is included more than {_DEEPEST_INCLUDE:,} deep", self.expander.place)
        assign(self.expander, Assignment("MAKEFILE_LIST", "+=", name.replace("$", "$$")), None)
        text = decode(content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        if "\0" in text:
            raise Stop("this is not a text file", (name, text.count("\n", 0, text.index("\0")) + 1))
        self._depth += 1
        self._read(text, (name, 1), True, sets_default)
        self._depth -= 1

    def _read(self, text: str, start: Place | None, is_file: bool, sets_default: bool) -> None:
        outer = self.expander.place
        try:
            Source(self, text, start, is_file, sets_default).read()
        finally:
            self.expander.place = outer
