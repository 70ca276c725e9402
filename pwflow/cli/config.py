"""Joins the defaults, `pwflow.yml` and the flags into one set of settings, and remembers where each came from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pwflow.cluster.choice import describe, with_bare_jobs
from pwflow.config.settings import SETTINGS_FILES, Settings, convert_setting, make_settings
from pwflow.config.units import count, parse_duration, parse_size, show_duration, show_size
from pwflow.errors import PwflowError, show_place

if TYPE_CHECKING:
    from pwflow.config.yamlfile import Node

DEFAULT = "default"
COMMAND_LINE = "command line"

_UNSET = {
    "file": "(Workflowfile)",
    "jobs": "(all cores)",
    "hosts": "(this machine)",
    "retry": "(1 with several hosts, else 0)",
    "launcher": "(ssh)",
    "listen_on": "(every address, a free port)",
    "pass_env": "(all)",
    "software_dir": "(.pwflow/software)",
    "container_engine": "(the first that a host has)",
    **dict.fromkeys(("speculate", "software", "software_cache", "cache", "archive", "trial"), "(none)"),
}


def load_settings(flags: Mapping[str, object]) -> tuple[Settings, dict[str, str]]:
    """The settings, and for each `default`, `command line` or its line in the current folder's settings file."""
    values, origins = _read_file()
    if "jobs" in flags or "hosts" in flags:
        for name in ("jobs", "hosts"):
            values.pop(name, None)
            origins.pop(name, None)
    from_file = dict(make_settings(limit=values.get("limit")).limit)
    merged = from_file | dict(make_settings(limit=flags.get("limit")).limit)
    settings = make_settings(**{**values, **flags, "limit": merged})
    if flags.get("jobs", 1) is None:
        settings = with_bare_jobs(settings)
    for name, value in flags.items():
        also_in_file = name == "limit" and settings.limit != make_settings(limit=value).limit
        origins[name] = f"{COMMAND_LINE} and {origins[name]}" if also_in_file else COMMAND_LINE
    return settings, {name: origins.get(name, DEFAULT) for name in Settings._fields}


def _read_file() -> tuple[dict[str, object], dict[str, str]]:
    values: dict[str, object] = {}
    origins: dict[str, str] = {}
    paths = [path for path in SETTINGS_FILES if os.path.lexists(path)]
    if not paths:
        return values, origins
    if len(paths) > 1:
        raise PwflowError(f"both {paths[0]} and {paths[1]} exist; keep one")

    from pwflow.config.yamlfile import load_yaml

    for key, node in load_yaml(paths[0]).fields(Settings._fields, "setting").items():
        if node.is_null:
            continue
        if key == "hosts" and not isinstance(node.value, str):
            raise node.error("hosts: give the path of a hosts file here, and list the hosts in that file")
        try:
            name, value = convert_setting(key, _read_rules(node) if key == "container_rules" else node.plain())
        except ValueError as error:
            raise node.error(f"{key}: {error}") from None
        if name in ("jobs", "hosts") and (other := origins.get("jobs") or origins.get("hosts")):
            raise node.error(f"give 'jobs' or 'hosts', not both; the other is at {other}")
        values[name], origins[name] = value, show_place(node.place)
    return values, origins


def _read_rules(node: Node) -> object:
    """Reads `container_rules` one by one, so that a mistake is reported at its rule's line."""
    from pwflow.config.containers import read_rule

    rules = []
    for number, item in enumerate(node.value if isinstance(node.value, list) else (), 1):
        try:
            rules.append(read_rule(item.plain(), number))
        except ValueError as error:
            raise item.error(f"container_rules: {error}") from None
    return rules or node.plain()


def show_config(settings: Settings, origins: Mapping[str, str]) -> str:
    """A table with a line for each setting: its name, its value and where that came from."""
    shown = {name: _show(name, value) for name, value in settings._asdict().items()}
    if settings.hosts:
        shown["jobs"] = "(from the hosts file)"
    shown |= describe(settings)
    name_width, value_width = max(map(len, shown)), max(map(len, shown.values()))
    return "".join(f"{name:{name_width}}  {value:{value_width}}  {origins[name]}\n" for name, value in shown.items())


def _show(name: str, value: object) -> str:
    if value is None:
        return _UNSET[name]
    if name == "container_rules" and isinstance(value, tuple) and value:
        return count(len(value), "rule")
    if name in ("software_cache", "cache", "archive"):
        from pwflow.config.checkout import without_password

        return without_password(str(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ", ".join(item if isinstance(item, str) else "{}={}".format(*item) for item in value) or "(none)"
    # The short forms round, so each is used only where it is exact.
    if isinstance(value, float):
        short = show_duration(value)
        return short if "e" not in short and parse_duration(short) == value else f"{value:g}s"
    if name == "hash_limit" and isinstance(value, int) and parse_size(show_size(value)) == value:
        return show_size(value)
    return str(value)
