"""Fills a task's wildcards into its `params`, `env` and `setup`, where braces that name no wildcard are plain text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from pwflow.errors import PwflowError, suggest
from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.frontends.workflowfile.commands.placeholders import RESERVED
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.remote.patterns import Pattern

_BRACES = re.compile(r"(?<![${])(\{)?\{(?:wildcards\.)?(\w+)((?:\.\w+|\[-?\w+\])*)\}(?(1)\})")
_RESOURCES = ("cores", "mem_mb", "scratch")
_pattern = cache(Pattern)


def fill_text(text: str, values: Mapping[str, object] | None) -> str:
    """`{name}` becomes its value, and `{{name}}` becomes `{name}`."""
    if not values or "{" not in text:
        return text

    def replace(found: re.Match[str]) -> str:
        if found[2] not in values or found[3]:
            return found[0]
        return found[0][1:-1] if found[1] else str(values[found[2]])

    return _BRACES.sub(replace, text)


def at_home(text: str) -> str:
    return os.path.expanduser(text) if text[:2] == "~/" else text


def fill_value(value: Any, wildcards: Mapping[str, str]) -> Any:
    return map_texts(value, lambda text: fill_text(text, wildcards))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Change the texts in a param, at any depth. Returns the same object if none has changed."""
    kind = type(value)
    if kind is str:
        filled = change(value)
        return value if filled == value else filled
    if kind in (list, tuple, dict):
        items = list(value.values()) if kind is dict else value
        new = [map_texts(item, change) for item in items]
        if any(one is not other for one, other in zip(items, new, strict=True)):
            return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
    elif hasattr(value, "with_name") and (filled := change(str(value))) != str(value):  # a pathlib path
        return kind(filled)
    return value


def filled_env(task: Task, resources: Mapping[str, object] | None = None) -> dict[str, str]:
    """The task's `env`. `resources` are those of `_RESOURCES`, which are known only for an attempt."""
    env = task.declaration.properties.env
    if not env:
        return {}
    values = {**(resources or {}), **(task.wildcards or {})}
    return {name: fill_text(at_home(text), values) for name, text in env.items()}


def filled_setup(task: Task) -> str:
    """The set-up lines, with values quoted as in a command."""
    setup = task.declaration.properties.setup or ""
    if not task.wildcards or fill_text(setup, task.wildcards) == setup:
        return setup
    try:
        return Template(setup, tuple(task.wildcards)).script(task.wildcards)
    except ValueError as error:
        raise PwflowError(f"setup: {error}", task.place) from None


def filled_path(task: Task, name: str) -> str | None:
    """The path of a task's `checkpoint` or `log`, with its wildcards filled in."""
    text: str | None = getattr(task.declaration.properties, name)
    if not text or not task.wildcards or text == os.devnull:
        return text
    try:
        pattern = _pattern(text)
    except ValueError as error:
        raise PwflowError(f"{name}: {error}", task.place) from None
    if set(pattern.names) != set(task.wildcards):
        names = ", ".join(f"{{{wildcard}}}" for wildcard in task.wildcards)
        raise PwflowError(f"{name}: it must hold just {names}, so that each task has its own", task.place)
    return pattern.fill(task.wildcards)


def refuse_unfilled(task: Task) -> None:
    """Raise for a placeholder of commands, such as `{output}`, in a place where nothing would fill it in."""
    properties = task.declaration.properties
    texts = [("setup", properties.setup or "")] + [
        (f"env.{name}", text) for name, text in (properties.env or {}).items()
    ]
    if isinstance(task.declaration.run, str) and isinstance(properties.params, dict):  # an action may format its own
        texts += [(f"params.{name}", text) for name, value in properties.params.items() for text in _texts(value)]
    for label, text in texts:
        known = {*(task.wildcards or ()), *(_RESOURCES if label.startswith("env.") else ())}
        unfilled = [found for found in _BRACES.finditer(text) if not (found[1] or found[2] in known)]
        for found in unfilled:
            if len(found[2]) > 3 and (hint := suggest(found[2], list(task.wildcards or ()))):
                raise PwflowError(f"{label} holds {found[0]}, which is no wildcard of this rule{hint}", task.place)
        ours = [found[0] for found in unfilled if found[2] in {*RESERVED, "threads"} or "wildcards." in found[0]]
        # A value that also holds names unknown to pwflow is data, or a template for another tool.
        if ours and (label == "setup" or len(ours) == len(unfilled)):
            raise PwflowError(
                f"{label} holds {ours[0]}, which is not filled in there; put it in the command", task.place
            )


def _texts(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _texts(item)
