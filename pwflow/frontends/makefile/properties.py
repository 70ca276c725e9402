"""Parses the comment above a rule that gives it task properties, such as `# pwflow: cores=4 mem=8G`."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pwflow.config.settings import Override
from pwflow.errors import Place, suggest
from pwflow.frontends.makefile import OVERRIDES
from pwflow.frontends.makefile.building.jobs import names_make
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.database import Comments, RuleDatabase, Target
from pwflow.frontends.makefile.text import from_system, to_system, without_comment
from pwflow.model.resources import CORE, Request, core_range, read_property, read_resource

if TYPE_CHECKING:
    from pwflow.config.containers import Container

_SOFTWARE = ("software", "container")
_MOST_CANDIDATES = 2000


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
        if name in _SOFTWARE and text:
            values[name] = text.lower() not in ("false", "no", "off", "none") and read_property(name, text)
        else:
            values[name] = read_resource(name, text if equals else None, _SOFTWARE)
    asked = {name: values.pop(name) for name in Request._fields if name in values and name != "time"}
    asked["time"] = values.get("time", 0)
    asked["labels"] = frozenset(asked.get("labels", ()))
    asked["cores"], asked["most_cores"] = core_range(asked.get("cores", CORE))
    return RuleProperties(words, Request(**asked), **values)


def overriding_words(overrides: Sequence[Override], target: Target) -> list[str]:
    """What `rules:` and `--set` give a target. Its own name comes last, so that it wins over a pattern."""
    fitting = [each for each in overrides if any(_fits(each, made.name) for made in (target, *(target.siblings or ())))]
    return [f"{each.key}={each.text}" for each in sorted(fitting, key=lambda each: "%" not in each.rule)]


def _fits(override: Override, name: str) -> bool:
    start, percent, end = from_system(override.rule).partition("%")
    return name.startswith(start) and name[len(start) :].endswith(end) if percent else name == start


def share_overrides(own: tuple[Override, ...]) -> tuple[Override, ...]:
    """Add the outer make's overrides to this one's, and leave them all in the environment for nested makes."""
    here = os.getcwd()
    with suppress(ValueError, TypeError):
        outer, entries = json.loads(os.environ.get(OVERRIDES, ""))
        prefix = os.path.relpath(here, outer) + "/"
        own += tuple(Override(rule.removeprefix(prefix), key, text) for rule, key, text in entries)
    os.environ[OVERRIDES] = json.dumps([here, [each[:3] for each in own]])
    return own


def check_overrides(overrides: Sequence[Override], database: RuleDatabase) -> None:
    """Raises PwflowError for a name that no rule could make, unless a nested make may have it."""
    recipes = [it.recipe for it in database.targets.values()] + [it.recipe for it in database.pattern_rules.values()]
    if any(names_make(line) for recipe in filter(None, recipes) for line in recipe.lines):
        return
    patterns = [pair for rule in database.pattern_rules.values() for pair in rule.targets if any(pair)]
    names = [*("%".join(pair) for pair in patterns), *(name for name, it in database.targets.items() if it.is_target)]
    for override in overrides:
        word = from_system(override.rule)
        is_implicit = any(word.endswith(end) and f"/{start}" in f"/{word}" for start, end in patterns)
        if not (is_implicit or word in database.targets or any(_fits(override, name) for name in names)):
            hint = suggest(override.rule, map(to_system, names[:_MOST_CANDIDATES]))
            raise override.error(f"the makefile has no target or pattern '{override.rule}'{hint}")
