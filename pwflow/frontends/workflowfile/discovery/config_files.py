"""Finds the paths in a config file or a table of any format, by its words alone.

A relative path may start at the project's folder or at the file's own. It may be put together from other settings, as
`${root}/ref.fa` is, or be a glob, a template such as `reads/{id}.fq`, or the dotted name of a Python module.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Literal, NamedTuple

from pwflow.frontends.workflowfile.discovery.process import (
    UNKNOWN,
    ProjectFiles,
    affects_result,
    is_credential,
    looks_like_path,
)
from pwflow.frontends.workflowfile.discovery.programs import SETTINGS_ENDINGS

is_named_like_list = re.compile(
    rf"(?i)(?:\.(?:{SETTINGS_ENDINGS}|config|nml|fofn|list|mk)|makefile"
    r"|(?:conf|param|setting|option|inputs|samples|sheet|manifest|files|list)[^/]*\.(?:json|xml|[ct]sv|txt))$"
).search
is_table = re.compile(r"(?i)\.(?:[ct]sv|tab|txt|li?st|fofn)$").search
is_text_format = re.compile(r"(?i)\.(?:jsonl?|xml|[ct]sv|tab|txt|lst|inp?)$").search
_OF_SETTINGS = ".json", ".xml"  # unlike tables, these often hold settings
_may_hold_path = re.compile(r"\.[A-Za-z]|/").search
_is_like_folder = re.compile(r"(?i)(?!(?:true|false|null|none|yes|no|on|off)$)[a-z][\w-]*/?").fullmatch
_COMMENT = re.compile(r"(?m)(?:^|\s)#(?!include).*")
_ESCAPE = re.compile(r"\\(?:/|u[0-9a-fA-F]{4})")
_URL = re.compile(r"""(?<!file)://[^\s"',<]*""")
_words = re.compile(r"[^\s()]+").findall
_BETWEEN_VALUES = re.compile(r"""[\t,;:="'\[\]{}<>]|- """)
_ASSIGNMENT = re.compile(r"""\b(\w+)["']?[ \t]*[:?]?[:=][ \t]*["']?([^\s"',]{1,200})""")
_REFERENCE = re.compile(
    r"\$\{(?:(?:oc\.)?env:)?([\w.]+)[^{}\n]*\}|\$\((\w+)\)|\$([A-Z_]\w+)|%\((\w+)\)s|\{\{ *([\w.]+) *\}\}|\{(\w+)\}"
)
_DEEPEST_REFERENCE, _LONGEST_VALUE, _SHORT = 4, 1000, 1000
_LONGEST, _LONGEST_SETTINGS = 2**25, 2**14
_TO_SPACES = str.maketrans(dict.fromkeys(",;:=\"'[]{}<>()/\\", " "))
ANY_SETTING = "*"  # the setting of a path that was found without parsing, and so counts for every reader

Kind = Literal["path", "glob", "computed"]


class Entry(NamedTuple):
    kind: Kind
    key: str  # with a `*` for each computed part
    setting: str  # the last word before it
    row: list[str]  # the values on its line


class ConfigReader:
    def __init__(self, disk: ProjectFiles) -> None:
        self._disk = disk
        self._names_in = cache(_names_in)

    def read_all(self, key: str, only_whole_values: bool) -> tuple[list[Entry], set[str]]:
        """Parsing is slow, so in the rest of a huge file a path stands for all of the folder with which it starts."""
        entries, variables = self.read(key, _LONGEST, only_whole_values)
        found: set[str] = set()
        if entries and os.path.getsize(key) > _LONGEST:
            with open(key, "rb") as stream:
                stream.seek(_LONGEST - _LONGEST_VALUE)
                while lines := stream.readlines(2**20):
                    found |= self.names_among(key, _words_of(b"".join(lines)))
        return entries + [Entry("path", path, ANY_SETTING, []) for path in sorted(found - {key})], variables

    def words_in(self, key: str, limit: int) -> set[str]:
        return _words_of(_start_of(key, limit))

    def names_among(self, key: str, words: set[str]) -> set[str]:
        """The files and folders, at the top or beside this file, with which these words of it may begin a path."""
        folders = {"", os.path.dirname(key)}
        pairs = ((folder, self._names_in(folder)) for folder in folders)
        return {os.path.join(at, name) for at, names in pairs for word in names.keys() & words for name in names[word]}

    def read(self, key: str, limit: int, only_whole_values: bool) -> tuple[list[Entry], set[str]]:
        """The paths in the first bytes of a file, and the variables of the environment that it refers to."""
        text = _decoded(_start_of(key, limit))
        may_list = is_named_like_list(key) or key.endswith(_OF_SETTINGS) or len(text) < _SHORT or _may_hold_path(text)
        if "\0" in text or not may_list:
            return [], set()
        text = _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), text)
        text = text if key.endswith(_OF_SETTINGS) else _COMMENT.sub("", text)
        text, variables = _with_references_filled(_URL.sub("", text).replace("file://", ""))
        return [*self._entries(key, text, only_whole_values)], variables

    def _entries(self, key: str, text: str, only_whole_values: bool) -> Iterator[Entry]:
        disk, setting = self._disk, ""
        folders = {disk.root, disk.parent(key if key[0] == "/" else disk.path(key))}
        has_groups = key.endswith((".yaml", ".yml")) and re.search(r"(?m)^defaults:", text)

        has_settings = len(text) < _LONGEST_SETTINGS and not (
            is_table(key) or key.lower().endswith((".mk", "makefile"))
        )

        def may_be_folder(word: str) -> bool:
            return bool(has_settings and word is value and _is_like_folder(word) and not is_credential(setting))

        @cache
        def keys_of(word: str, is_bare: bool) -> list[tuple[Kind, str]]:
            kind: Kind = "glob" if "*" in word else "computed" if UNKNOWN in word else "path"
            path = re.sub(f"{UNKNOWN}+", "*", word)
            if not (is_bare or looks_like_path(re.sub("[* ]", "_", path).rstrip("/"))) or not re.search(r"\w", path):
                return []
            keys = {disk.key(path, folder) for folder in folders} | {disk.module_file(word)}
            return [(kind, each) for each in keys if each and each != key]

        for line in text.splitlines():
            row = [*filter(None, map(str.strip, _BETWEEN_VALUES.split(line)))]
            for at, value in enumerate(row):
                is_whole = row[at - 1] == setting if at else line.strip() == value
                words = _words(value)
                for word in [value] if only_whole_values else dict.fromkeys([value, *words]):
                    is_value = is_whole if word is value else len(words) == 2 and word == words[1]
                    is_there = word.rstrip("/") in self._top_names
                    # In settings, a word may be a folder that the program has yet to make.
                    is_bare = is_value or word[-1] == "/" if is_there else at > 0 and is_whole and may_be_folder(word)
                    if is_bare or _may_hold_path(word):
                        yield from (Entry(kind, each, setting, row) for kind, each in keys_of(word, is_bare))
                    if has_groups and (chosen := group_file(key, row[0] if at else "", word)):
                        yield Entry("path", chosen, setting, row)
                    if word.replace("-", "_").isidentifier():
                        setting = word

    @cached_property
    def _top_names(self) -> set[str]:
        """A word with no slash and no ending is a path if it is one of these, and stands as a value."""
        return set(glob.glob("*"))


def group_file(key: str, group: str, choice: str) -> str | None:
    """The file beside a config file that `model: resnet` stands for in Hydra's manner: model/resnet.yaml."""
    path = os.path.normpath(os.path.join(os.path.dirname(key), group.strip("/"), choice + os.path.splitext(key)[1]))
    return path if path[0] != "/" and os.path.isfile(path) else None


def _with_references_filled(text: str) -> tuple[str, set[str]]:
    """Also returns the variables among them. What is neither a setting nor a variable becomes UNKNOWN."""
    variables: set[str] = set()
    if not _REFERENCE.search(text):
        return text, variables
    settings = dict(_ASSIGNMENT.findall(text))

    @cache
    def value_of(name: str, may_be_variable: bool, depth: int) -> str:
        if name in settings and depth:
            return filled(settings[name], depth - 1)[:_LONGEST_VALUE]
        if not (may_be_variable and name.isupper()) or is_credential(name):
            return UNKNOWN
        variables.update(filter(affects_result, [name]))
        return os.environ.get(name, UNKNOWN)

    def filled(part: str, depth: int) -> str:
        return _REFERENCE.sub(
            lambda found: value_of(found[found.lastindex or 0].rpartition(".")[2], found[0][0] == "$", depth), part
        )

    return filled(text, _DEEPEST_REFERENCE), variables


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _words_of(data: bytes) -> set[str]:
    text = _decoded(data)
    return set() if "\0" in text else set(text.translate(_TO_SPACES).split())


def _names_in(folder: str) -> dict[str, list[str]]:
    """The names in a folder, by the first word of each."""
    names: dict[str, list[str]] = {}
    for name in glob.glob("*", root_dir=folder or "."):
        names.setdefault([*name.translate(_TO_SPACES).split(), ""][0], []).append(name)
    return names


def _start_of(key: str, limit: int) -> bytes:
    """The scanner's view is not asked, since it would scan everything anew whenever a task remakes this file."""
    try:
        if os.path.isfile(key):  # opening a named pipe would wait for a writer
            with open(key, "rb") as stream:
                return stream.read(limit)
    except OSError:
        pass  # the task itself will report it
    return b""
