"""The `name=value` words of a command line, and which of them the workflow has read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pwflow.errors import PwflowError, suggest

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
