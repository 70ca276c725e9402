"""A task's `container`, and the `container_rules` that choose one, as values. Mistakes raise ValueError."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from pwflow.config.yamlfile import known_keys
from pwflow.remote.machine import ENGINES

CONDITIONS = ("task", "project", "remote", "branch", "program")
_OF_A_CONTAINER = ("image", "args", "engine")
RULE_KEYS = ("name", *CONDITIONS, "requirements", *_OF_A_CONTAINER)
_WITH_ARGS = ENGINES[:1] + ENGINES[2:]  # Singularity uses Apptainer's args


class Container(NamedTuple):
    """A task's choice of container. A value that is None is left to a rule."""

    image: str | None = None
    args: tuple[tuple[str, tuple[str, ...]], ...] | None = None  # each engine, with its further arguments
    engine: str | None = None


class ContainerRule(NamedTuple):
    """Gives its container to the tasks that match all its patterns and requirements."""

    label: str
    patterns: tuple[tuple[str, re.Pattern[str]], ...]
    requirements: tuple[tuple[str, str], ...]  # packages, each with a version specifier, which may be empty
    container: Container


def read_container(value: object) -> Container:
    if not isinstance(value, Mapping):
        return Container(_image(value))
    return _container(known_keys(value, _OF_A_CONTAINER))


def read_rules(value: object) -> tuple[ContainerRule, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError("it must be a list of rules; start each with '- '")
    return tuple(read_rule(rule, number) for number, rule in enumerate(value, 1))


def read_rule(value: object, number: int) -> ContainerRule:
    if isinstance(value, ContainerRule):
        return value
    label = f"rule {number}"
    try:
        if not isinstance(value, Mapping):
            raise ValueError("it must be 'key: value' pairs, with an image among them")
        label += "".join(f" ({name})" for key, name in value.items() if str(key).lower() == "name" and name)
        given = known_keys(value, RULE_KEYS)
        if not given.get("image"):
            raise ValueError("it has no image")
        patterns = tuple((name, _pattern(name, given[name])) for name in CONDITIONS if name in given)
        return ContainerRule(label, patterns, _requirements(given.get("requirements")), _container(given))
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def _container(given: dict[str, object]) -> Container:
    image, args, engine = given.get("image"), given.get("args"), str(given.get("engine") or "").lower() or None
    if engine and engine not in ENGINES:
        raise ValueError(f"the engine {engine!r} is not one of {', '.join(ENGINES)}")
    by_engine = known_keys(args, _WITH_ARGS) if isinstance(args, Mapping) else dict.fromkeys(_WITH_ARGS, args)
    words = None if args is None else tuple((name, _arguments(each)) for name, each in sorted(by_engine.items()))
    return Container(None if image is None else _image(image), words, engine)


def _image(value: object) -> str:
    image = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(image, str) or not image.strip() or not image.isprintable() or image.strip()[0] == "-":
        raise ValueError(f"{value!r} is not the name or the path of an image")
    return os.path.join(".", image) if isinstance(value, os.PathLike) else image.strip()


def _arguments(value: object) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else value or ()
    if not isinstance(words, list | tuple) or not all(isinstance(word, str | int | os.PathLike) for word in words):
        raise ValueError(f"args: {value!r} is not a list of arguments")
    return tuple(map(str, words))


def _pattern(name: str, value: object) -> re.Pattern[str]:
    if not isinstance(value, str):
        raise ValueError(f"{name}: give one regular expression, in quotes if it holds [ or {{")
    try:
        return re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        hint = "; for any text write .*" if value.startswith("*") else ""
        raise ValueError(f"{name}: {value!r} is not a regular expression ({error}){hint}") from None


def _requirements(value: object) -> tuple[tuple[str, str], ...]:
    if not value:
        return ()
    from packaging.requirements import InvalidRequirement, Requirement

    if isinstance(value, Mapping):
        texts = [f"{name} {specifier or ''}" for name, specifier in value.items()]
    else:
        texts = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
    found = []
    for text in texts:
        try:
            requirement = Requirement(text.strip())
        except InvalidRequirement:
            raise ValueError(f"requirements: {text!r} is not a name and a specifier, like 'torch>=2,<3'") from None
        found.append((requirement.name, str(requirement.specifier)))
    return tuple(found)
