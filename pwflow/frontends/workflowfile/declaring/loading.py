"""Runs a Workflowfile, however it was saved, and reports its mistakes by the user's line."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pwflow.config.settings import WORKFLOW_FILES
from pwflow.errors import PwflowError, suggest
from pwflow.frontends.workflowfile.declaring.user_code import explain
from pwflow.frontends.workflowfile.python import module_state
from pwflow.remote.python import isolation as bytecode
from pwflow.remote.python import isolation as randomness
from pwflow.remote.python import isolation as shadowing

MODULE = "__workflow__"
_LARGEST = 256 << 20
_PASTED = {
    r"U\+201[89A-F]": "that is a typographic quote: type a straight one",
    r"U\+(00A0|200[0-9A]|202F|3000)": "that is a non-breaking or typographic space: type a plain one",
    r"U\+(200[B-F]|2060|FEFF)": "that character is invisible: type the line again",
}

# A program that makes its own `Workflow` loads no Workflowfile, so these begin as soon as it imports that class.
bytecode.distrust_caches()
shadowing.protect()
randomness.watch()
module_state.watch_imports()


def find_workflowfile(given: str | None) -> str:
    path = given or next((name for name in WORKFLOW_FILES if os.path.lexists(name)), None)
    if path is None:
        hint = suggest(WORKFLOW_FILES[0], os.listdir("."))
        raise PwflowError(f"there is no Workflowfile in this folder{hint}; name one with -f")
    return path


def execute(path: str, module: ModuleType) -> None:
    text = _read(path)
    # With no mtime the entry is never checked against the file, which may be edited during a long run.
    linecache.cache[path] = len(text), None, [line + "\n" for line in text.split("\n")], path
    folder = os.path.dirname(os.path.abspath(path))
    if folder not in sys.path[:-1]:  # `python -m pwflow` has put the current folder last
        sys.path.insert(0, folder)
    outer = sys.modules.get(MODULE), vars(module).get("__file__"), sys.dont_write_bytecode
    sys.modules[MODULE] = module  # dataclasses look their module up
    module.__file__ = os.path.abspath(path)
    sys.dont_write_bytecode = True  # a Python that is run later could take it for that of an edited module
    try:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.msg:
            error.msg += next((f"; {hint}" for codes, hint in _PASTED.items() if re.search(codes, error.msg)), "")
        raise explain(error, fallback=(path, 0)) from None
    finally:
        sys.dont_write_bytecode = outer[2]
        module.__file__ = outer[1] or module.__file__
        if outer[0] is None:
            sys.modules.pop(MODULE, None)
        else:
            sys.modules[MODULE] = outer[0]


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        folder = os.path.dirname(path)
        beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") and not os.path.exists(path) else []
        raise PwflowError(f"cannot read {path}: {error.strerror}{suggest(os.path.basename(path), beside)}") from None
    if len(data) > _LARGEST:
        raise PwflowError(f"this file is larger than the limit of {_LARGEST >> 20} MiB", (path, 0))
    return _decode(data, path)


def _decode(data: bytes, path: str) -> str:
    try:
        text = data.decode(_encoding(data, path))
    except UnicodeDecodeError as error:
        line = _plain_line_ends(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise PwflowError(
            f"this line is not {error.encoding.upper()} text; save the file as UTF-8", (path, line)
        ) from None
    except (LookupError, ValueError):
        raise PwflowError("its 'coding' line names no encoding of text", (path, 0)) from None
    text = _plain_line_ends(text.removesuffix("\x1a"))
    if "\0" in text:
        raise PwflowError(
            "this is not a text file; save it as UTF-8", (path, text.count("\n", 0, text.index("\0")) + 1)
        )
    return text


def _encoding(data: bytes, path: str) -> str:
    if b"\0" in data:
        from json import detect_encoding

        return detect_encoding(data)
    if b"coding" not in b"".join(data.split(b"\n", 2)[:2]):
        return "utf-8-sig"
    import io
    import tokenize

    try:
        return tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    except SyntaxError as error:
        raise PwflowError(error.msg, (path, 1)) from None


def _plain_line_ends(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


# The `name=value` words of a command line, and which of them the workflow has read.


_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0", ""), False)
REQUIRED: Any = object()


class Parameters:
    def __init__(self, given: Mapping[str, object]) -> None:
        self._given = dict(given)
        self.defaults: dict[str, object] = {}
        self.values: dict[str, object] = {}

    def read(self, name: str, default: Any = REQUIRED) -> Any:
        self.values[name] = self._value(name, default)
        return self.values[name]

    def _value(self, name: str, default: Any) -> Any:
        self.defaults[name] = None if default is REQUIRED else default
        if name not in self._given:
            if default is REQUIRED:
                raise PwflowError(f"the param '{name}' has no default; give it as {name}=VALUE")
            return default
        value = self._given[name]
        try:
            return _convert(value, self.defaults[name]) if isinstance(value, str) else value
        except (ValueError, KeyError):
            like = default[0] if isinstance(default, list | tuple) and default else default
            kind = {bool: "true or false", int: "a whole number", float: "a number"}.get(type(like), "of that type")
            raise PwflowError(f"{name}={value} is not {kind}, as its default {default!r} is") from None

    def check_all_read(self) -> None:
        for name in self._given:
            if name not in self.defaults:
                known = f"; it reads {', '.join(self.defaults)}" if self.defaults else ""
                raise PwflowError(f"the workflow reads no param '{name}'{suggest(name, self.defaults) or known}")


def _convert(text: str, default: Any) -> Any:
    if isinstance(default, bool):
        return _TRUTH[text.strip().lower()]
    if isinstance(default, list | tuple):
        items = [item.strip() for item in text.split(",") if item.strip()]
        return type(default)(_convert(item, default[0] if default else "") for item in items)
    if isinstance(default, int | float | os.PathLike):
        kind: Any = type(default)
        return kind(text)
    return text
