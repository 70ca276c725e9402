"""Parses the comment above a rule that gives it task properties, such as `# pwflow: cores=4 mem=8G`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pwflow.config.settings import switch
from pwflow.errors import Place, suggest
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.database import Comments
from pwflow.frontends.makefile.text import to_system, without_comment
from pwflow.model.resources import Request, read_property

if TYPE_CHECKING:
    from pwflow.config.containers import Container

_SWITCHES = ("exclusive", "reserve", "local", "steal")
_LISTS = ("allow", "deny", "labels")
_SOFTWARE = ("software", "container")
_NAMES = ("cores", "mem", "gpus", "uses", "retry", "timeout", "time", "priority", *_SOFTWARE, *_SWITCHES, *_LISTS)


class RuleProperties(NamedTuple):
    """A rule's task properties. `words` are the comment's, from which the dispatcher parses them again."""

    words: list[str]
    request: Request
    retry: int | None = None
    timeout: float | None = None
    time: float | None = None
    priority: float = 0
    steal: bool = True
    software: str | Literal[False] | None = None
    container: Container | Literal[False] | None = None


def parse_properties(comments: Comments, expand: Callable[[str, Place | None], str]) -> RuleProperties:
    words: list[str] = []
    for text, place in comments:
        try:
            text = re.sub(r"\s*=\s*", "=", re.sub(r",(?=\s*\w+\s*=|\s+(exclusive|reserve|local)\b)", " ", text))
            words += shlex.split(to_system(expand(without_comment(text), place)))
            properties = properties_from(words)  # after each comment, so that an error names its line
        except ValueError as error:
            raise MakeError(f"in this 'pwflow:' comment, {error}", place) from None
    return properties


def properties_from(words: list[str]) -> RuleProperties:
    """Parse words of the form `name=value`. Raises ValueError."""
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if name not in _NAMES:
            raise ValueError(f"'{name}' is not a property that a Makefile's rule can have{suggest(name, _NAMES)}")
        if not text and (equals or name not in _SWITCHES):
            raise ValueError(f"'{name}' needs a value: write {name}=VALUE")
        values[name] = read_property(name, _typed(name, text or "true"))
    asked = {name: values.pop(name) for name in Request._fields if name in values and name != "time"}
    asked["time"] = values.get("time", 0)
    asked["labels"] = frozenset(asked.get("labels", ()))
    return RuleProperties(words, Request(**asked), **values)


def _typed(name: str, text: str) -> object:
    if name in _SWITCHES:
        return switch(text)
    if name in _SOFTWARE and text.lower() in ("false", "no", "off", "none"):
        return False
    if name == "uses":
        return {limit: units or 1 for limit, _, units in (item.partition(":") for item in text.split(","))}
    return text.split(",") if name in _LISTS else text
