"""Tells a Makefile from a Workflowfile. That comes before the command line is read, since each has its own flags."""

from __future__ import annotations

import os
import re

from pwflow.errors import PwflowError
from pwflow.makefile import SUBMAKE, USUAL_NAMES
from pwflow.settings import SETTINGS_FILES, WORKFLOW_FILES

_MAKE_PROGRAMS = ("make", "gmake", "gnumake")

_LIKE_A_WORKFLOWFILE = r"(?i)workflowfile(\.\w+)?|.*\.py"
_LIKE_A_MAKEFILE = r"(?i)(gnu)?makefile([._-].*)?|.*\.(mk|mak|make|makefile)(\.\d+)?|-"
_DECLARATION = rb"(?m)^(@|\w+ *= *)?(file|rule|task|include|param)\(|^with namespace\(|^(from|import) pwflow\b"
_LOOKED_AT = 1 << 20


def is_for_make(program: str, argv: list[str]) -> bool:
    folder, files = _folder_and_files(argv)
    speaks_as_make = os.path.basename(program) in _MAKE_PROGRAMS or SUBMAKE in os.environ
    if not files and not speaks_as_make:
        files = _file_in_settings(folder)
    if files:
        return _is_makefile(os.path.join(folder, os.path.expanduser(files[0])), speaks_as_make)
    if speaks_as_make:
        return True
    if any(os.path.lexists(os.path.join(folder, name)) for name in WORKFLOW_FILES):
        return False
    needs_no_file = any(re.match("--eval|-E|--print-data-base|-[a-zA-Z]*p[a-zA-Z]*$", word) for word in argv)
    return needs_no_file or any(os.path.lexists(os.path.join(folder, name)) for name in USUAL_NAMES)


def _folder_and_files(argv: list[str]) -> tuple[str, list[str]]:
    given: dict[str, list[str]] = {"C": [], "f": []}
    words = iter(argv)
    for word in words:
        if word == "--":
            break
        if word[:1] == "-" and (
            found := re.fullmatch(r"(?s)(--(?:directory|file|makefile)(?:=|$)|-[bBdeikLmnpqrRsStwyTP]*[Cf])(.*)", word)
        ):
            letter = "C" if found[1].startswith("--d") or found[1][-1] == "C" else "f"
            given[letter].append(found[2] or next(words, ""))
    return os.path.join("", *map(os.path.expanduser, given["C"])), given["f"]


def _file_in_settings(folder: str) -> list[str]:
    for name in SETTINGS_FILES:
        if os.path.isfile(path := os.path.join(folder, name)):
            from pwflow.yamlfile import load_yaml

            try:
                settings = load_yaml(path).plain()
            except PwflowError:
                continue  # it is reported once the settings are read in earnest
            if isinstance(settings, dict):
                return [value for key, value in settings.items() if key.lower() == "file" and isinstance(value, str)]
    return []


def _is_makefile(path: str, speaks_as_make: bool) -> bool:
    name = os.path.basename(path)
    if re.fullmatch(_LIKE_A_WORKFLOWFILE, name):
        return False
    if speaks_as_make or re.fullmatch(_LIKE_A_MAKEFILE, name) or path == "/dev/null":
        return True
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)  # a pipe can be read only once
    try:
        with open(path, "rb") as file:
            content = file.read(_LOOKED_AT).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return False
    if re.search(_DECLARATION, content) or b"\0" in content:
        return False
    return not _is_python(content) and bool(re.search(rb"(?m)^[^#\s][^\n]*[:=]|^[-s]?include |^\$[({]", content))


def _is_python(content: bytes) -> bool:
    """`all: a` and `x = 1` are Python too, but declare nothing."""
    if (
        re.search(rb"(?m)^\s*@?(\w+\.)?(file|rule|task)\(.*['\"]|^(from \S+ )?import \w", content)
        and b"$(" not in content
    ):
        return True
    import ast

    try:
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError, RecursionError):
        return False
