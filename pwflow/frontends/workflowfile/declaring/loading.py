"""Runs a Workflowfile with the `name=value` parameters that it is given, and reports its mistakes by line."""

from __future__ import annotations

import json
import linecache
import os
import re
import sys
from collections.abc import Mapping
from importlib.util import decode_source
from types import ModuleType
from typing import Any

from pwflow.config.settings import WORKFLOW_FILES, switch
from pwflow.config.yamlfile import Node, read_bytes
from pwflow.errors import Place, PwflowError, from_user_code, suggest
from pwflow.frontends.workflowfile.python import module_state
from pwflow.remote.python import isolation, randomness

MODULE = "__workflow__"
REQUIRED: Any = object()
"""The default of a parameter that has none."""
_LARGEST = 256 << 20
_LITERAL = r"(?i)true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?"
_PASTED = {
    r"U\+201[89A-F]": "that is a typographic quote: type a straight one",
    r"U\+(00A0|200[0-9A]|202F|3000)": "that is a non-breaking or typographic space: type a plain one",
    r"U\+(200[B-F]|2060|FEFF)": "that character is invisible: type the line again",
}

# These hooks start at import, because a program that makes its own `Workflow` loads no Workflowfile.
isolation.distrust_caches()
isolation.protect()
randomness.watch()
module_state.watch_imports()


def find_workflowfile(given: str | None) -> str:
    path = given or next((name for name in WORKFLOW_FILES if os.path.lexists(name)), None)
    if path is None:
        hint = suggest(WORKFLOW_FILES[0], os.listdir("."))
        raise PwflowError(f"there is no Workflowfile in this folder{hint}; name one with -f")
    return path


def execute(path: str, module: ModuleType) -> None:
    """Run a Workflowfile with `module` as its globals."""
    text = _read(path)
    # With no mtime the entry is never checked against the file, which may be edited during a long run.
    linecache.cache[path] = len(text), None, [line + "\n" for line in text.split("\n")], path
    folder = os.path.dirname(os.path.abspath(path))
    if folder not in sys.path[:-1]:  # `python -m pwflow` has put the current folder last
        sys.path.insert(0, folder)
    outer = sys.modules.get(MODULE), vars(module).get("__file__"), sys.dont_write_bytecode
    sys.modules[MODULE] = module  # dataclasses look their module up
    module.__file__ = os.path.abspath(path)
    sys.dont_write_bytecode = True  # another Python could mistake the cache for that of an edited module
    try:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.msg:
            error.msg += next((f"; {hint}" for codes, hint in _PASTED.items() if re.search(codes, error.msg)), "")
        raise from_user_code(error, fallback=(path, 0)) from None
    finally:
        sys.dont_write_bytecode = outer[2]
        module.__file__ = outer[1] or module.__file__
        if outer[0] is None:
            sys.modules.pop(MODULE, None)
        else:
            sys.modules[MODULE] = outer[0]


def _read(path: str) -> str:
    try:
        data = read_bytes(path, _LARGEST)
    except OSError as error:
        folder = os.path.dirname(path)
        beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") and not os.path.exists(path) else []
        raise PwflowError(f"cannot read {path}: {error.strerror}{suggest(os.path.basename(path), beside)}") from None
    return _decode(data, path)


def _decode(data: bytes, path: str) -> str:
    """Decode as Python does: UTF-8, or what a `coding` line names."""

    def refusal(cause: str, offset: int) -> PwflowError:
        return PwflowError(cause, (path, data.count(b"\n", 0, offset) + 1))

    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or data[:2].count(0) == 1:
        raise refusal("this file is UTF-16 or UTF-32; save it as UTF-8", 0)
    if b"\0" in data:
        raise refusal("this is not a text file; save it as UTF-8", data.index(b"\0"))
    if b"\r\r\n" in data:  # Python would read two line ends, which breaks a command's continued lines
        raise refusal("this line ends in CR CR LF; save the file with plain line ends", data.index(b"\r\r\n"))
    try:
        return decode_source(data.removesuffix(b"\x1a"))  # the mark with which DOS ends a file
    except (SyntaxError, LookupError, ValueError) as error:
        cause = error.__context__ if isinstance(error, SyntaxError) else error
        if isinstance(cause, UnicodeDecodeError):
            message = f"this line is not {cause.encoding.upper()} text; save the file as UTF-8"
            raise refusal(message, data.find(cause.object) + cause.start) from None
        if isinstance(error, SyntaxError):
            raise refusal(error.msg, 0) from None
        raise PwflowError("its 'coding' line names no encoding of text", (path, 0)) from None


class Parameters:
    """The `name=value` words of a command line, and which of them the workflow has read."""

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
        if isinstance(value, Node):
            return _from_file(name, value, self.defaults[name])
        return _from_text(name, value, self.defaults[name]) if isinstance(value, str) else value

    def check_all_read(self) -> None:
        for name, value in self._given.items():
            if name not in self.defaults:
                known = f"; it reads {', '.join(self.defaults)}" if self.defaults else ""
                message = f"the workflow reads no param '{name}'{suggest(name, self.defaults) or known}"
                raise PwflowError(message, value.place if isinstance(value, Node) else None)


def _from_file(name: str, node: Node, default: Any) -> Any:
    """A value takes the type of its default. With none, it is read as in JSON, so `007` and `no` are text."""
    if node.is_null:
        if default is not None and not node.value:
            raise node.error(f"the param '{name}' has no value; give one, or write null for None")
        return None
    if isinstance(node.value, str):
        if default is not None and not isinstance(default, Mapping):
            return _from_text(name, node.value, default, node.place)
        if default is None:
            return (
                json.loads(node.value.lower())
                if re.fullmatch(_LITERAL, node.value) and not node.is_quoted
                else node.value
            )
    elif isinstance(node.value, list):
        if default is None or isinstance(default, list | tuple):
            items = [_from_file(name, item, default[0] if default else None) for item in node.value]
            return tuple(items) if isinstance(default, tuple) else items
    elif default is None or isinstance(default, Mapping):
        return {key: _from_file(f"{name}.{key}", item, (default or {}).get(key)) for key, item in node.value.items()}
    raise node.error(f"the param '{name}' must be of the same kind as its default, {default!r}")


def _from_text(name: str, text: str, default: Any, place: Place | None = None) -> Any:
    try:
        return _convert(text, default)
    except ValueError:
        like = default[0] if isinstance(default, list | tuple) and default else default
        kind = {bool: "true or false", int: "a whole number", float: "a number"}.get(type(like), "of that type")
        raise PwflowError(f"{name}={text} is not {kind}, as its default {default!r} is", place) from None


def _convert(text: str, default: Any) -> Any:
    if isinstance(default, bool):
        return switch(text.strip() or False)
    if isinstance(default, list | tuple):
        items = [item.strip() for item in text.split(",") if item.strip()]
        return type(default)(_convert(item, default[0] if default else "") for item in items)
    if isinstance(default, int | float | os.PathLike):
        kind: Any = type(default)
        return kind(text.removesuffix(".0") if kind is int else text)
    return text
