"""The `storage` and `locality` sections of a hosts file."""

from __future__ import annotations

import os
from typing import Any

from pwflow.errors import suggest
from pwflow.hosts.spec import Locality
from pwflow.settings import whole_number
from pwflow.units import parse_duration
from pwflow.yamlfile import Node

LOCALITY_KEYS = ("provider", "command", "processes", "timeout")
STORAGE_SECTIONS = ("storage", "locality")
_STORAGES = ("shared", "staged")
_PROVIDERS = ("auto", "writer", "gfarm")
_MOST_PROCESSES = 32


def read_storage(sections: dict[str, Node]) -> dict[str, Any]:
    """The fields of a `Cluster` that these sections set."""
    given = {key: sections[key] for key in STORAGE_SECTIONS if key in sections and not sections[key].is_null}
    storage = _one_of(given["storage"], "storage", _STORAGES) if "storage" in given else "shared"
    locality = _read_locality(given["locality"]) if "locality" in given else Locality()
    if storage == "staged" and (locality.command or locality.provider == "gfarm"):
        raise given["locality"].error("with staged storage pwflow knows where each file is; leave out 'locality'")
    return {"storage": storage, "locality": locality}


def _one_of(node: Node, what: str, choices: tuple[str, ...], more: str = "") -> str:
    word = node.text(what).strip().lower()
    if word not in choices:
        raise node.error(
            f"{what}: {word[:80]!r} is not one of {', '.join(choices)}{suggest(word[:80], choices) or more}"
        )
    return word


def _read_locality(node: Node) -> Locality:
    if isinstance(node.value, str):
        return Locality(_one_of(node, "locality", _PROVIDERS, "; a program goes in 'locality: {command: ...}'"))
    fields = node.fields(LOCALITY_KEYS, "key of 'locality'")
    fields = {key: value for key, value in fields.items() if not value.is_null}
    if "provider" in fields and "command" in fields:
        raise fields["command"].error("give 'provider' or 'command', not both")
    values: dict[str, Any] = {}
    for key, field in fields.items():
        try:
            values[key] = _read_field(key, field)
        except ValueError as error:
            raise field.error(f"{key}: {error}") from None
    return Locality(**values)


def _read_field(key: str, node: Node) -> object:
    if key == "provider":
        return _one_of(node, key, _PROVIDERS)
    if key == "processes":
        return whole_number(node.text(key), 1, _MOST_PROCESSES)
    if key == "timeout":
        if not (seconds := parse_duration(node.text(key))):
            raise ValueError("it must be longer than 0 seconds")
        return seconds
    import shlex

    if isinstance(node.value, list):
        words = [item.text("a word of the command") for item in node.value]
    else:
        words = shlex.split(node.text(key))
    if not (words and words[0]) or any("\0" in word for word in words):
        raise ValueError("it must name a program")
    return os.path.expanduser(words[0]), *words[1:]
