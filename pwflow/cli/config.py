"""Joins the defaults, `pwflow.yml`, a profile and the flags into one set of settings, and notes each one's origin."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pwflow.cluster.choice import describe, with_bare_jobs
from pwflow.config.logins import hide_logins
from pwflow.config.settings import SETTINGS_FILES, Override, Settings, convert_setting, make_settings
from pwflow.config.units import count, parse_duration, parse_size, show_duration, show_size
from pwflow.errors import PwflowError, show_place, suggest
from pwflow.model.resources import read_override

if TYPE_CHECKING:
    from pwflow.config.yamlfile import Node

DEFAULT = "default"
COMMAND_LINE = "command line"
_WIDEST = 60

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
    **dict.fromkeys(("speculate", "software", "software_cache", "cache", "archive", "trial", "profile"), "(none)"),
}


class _Layers:
    """Settings from one source after another. A later one wins, but limits, rules and params are merged by name."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins = dict.fromkeys(Settings._fields, DEFAULT)
        self.params: dict[str, Node | str] = {}

    def set(self, name: str, value: Any, origin: str) -> None:
        if name in ("jobs", "hosts"):
            other = "hosts" if name == "jobs" else "jobs"
            self.values[other], self.origins[other] = None, DEFAULT
        elif name == "limit":
            given, value = value, convert_setting(name, self.values.get(name, ()) + value)[1]
            origin += f" and {self.origins[name]}" * (value != given)
        elif name == "rules":
            for override in value:
                read_override(override)
                self.origins[f"rules.{override.rule}.{override.key}"] = override.origin or origin
            value = convert_setting(name, self.values.get(name, ()) + value)[1]
        self.values[name], self.origins[name] = value, origin

    def read(self, fields: dict[str, Node], profile: str = "") -> None:
        placed: Node | None = None  # the node of `jobs` or `hosts`
        for key, node in fields.items():
            if node.is_null:
                continue
            if key == "params":
                self.read_params(_load(_beside(node, key)) if isinstance(node.value, str) else node, profile)
                continue
            name, value = _convert(key, node, profile)
            if name in ("jobs", "hosts"):
                if placed:
                    raise node.error(f"give 'jobs' or 'hosts', not both; the other is at {show_place(placed.place)}")
                placed = node
            self.set(name, _beside(node, key) if name == "hosts" else value, _origin(node, profile))

    def read_params(self, node: Node, profile: str = "") -> None:
        for name, value in _entries(node, "each param with its value, as in 'depth: 30'").items():
            self.params[name] = value
            self.origins["params"] = self.origins["params." + name] = _origin(value, profile)


def load_settings(flags: Mapping[str, Any], params: Mapping[str, str] = {}) -> tuple[Settings, dict[str, str]]:
    """The settings, and for each `default`, `command line` or its line in a file.

    Each entry of `rules` and `params` has an origin too, under a name like `rules.align.mem`.
    """
    layers, fields = _Layers(), _read_file()
    profiles = fields.pop("profiles", None)
    layers.read(fields)
    if name := flags.get("profile") or layers.values.get("profile"):
        layers.read(_profile(name, profiles), name)
    for key, value in flags.items():
        if key != "params":
            layers.set(key, value, COMMAND_LINE)
    for path in flags.get("params", ()):
        layers.read_params(_load(path))
    for key, text in params.items():
        layers.params[key], layers.origins["params." + key] = text, COMMAND_LINE
    own = {"profile": layers.values.pop("profile", None), "params": tuple(layers.params.items())}
    settings = make_settings(**layers.values)._replace(**own)
    if flags.get("jobs", 1) is None:
        settings = with_bare_jobs(settings)
    return settings, layers.origins


def _load(path: str) -> Node:
    from pwflow.config.yamlfile import load_yaml

    return load_yaml(path)


def _read_file(folder: str = "") -> dict[str, Node]:
    paths = [path for name in SETTINGS_FILES if os.path.lexists(path := os.path.join(folder, name))]
    if len(paths) > 1:
        raise PwflowError(f"both {paths[0]} and {paths[1]} exist; keep one")
    return _load(paths[0]).fields((*Settings._fields, "profiles"), "setting") if paths else {}


def _profile(name: str, of_project: Node | None) -> dict[str, Node]:
    folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "pwflow")
    profiles = _entries(of_project, "each profile's name with its settings")
    if name not in profiles:
        profiles |= _entries(_read_file(folder).get("profiles"), "each profile's name with its settings")
    if name not in profiles:
        hint = suggest(name, profiles) or f"; there are {', '.join(profiles)}" * bool(profiles)
        raise PwflowError(f"there is no profile '{name}' in pwflow.yml, nor in {folder}/pwflow.yml{hint}")
    return profiles[name].fields([key for key in Settings._fields if key != "profile"], "setting")


def _entries(node: Node | None, what: str) -> dict[str, Node]:
    """A mapping whose keys are the user's own names."""
    if node is None or node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(f"expected {what}")
    return dict(node.value)


def _origin(node: Node, profile: str) -> str:
    return show_place(node.place) + f" (profile {profile})" * bool(profile)


def _beside(node: Node, key: str) -> str:
    """A profile in the user's own file may name a file that lies beside it. Any other is the project's."""
    path = os.path.expanduser(node.text(key).strip())
    beside = os.path.join(os.path.dirname(node.place[0]), path)
    return beside if os.path.exists(beside) else path


def _convert(key: str, node: Node, profile: str) -> tuple[str, object]:
    if key == "hosts" and not isinstance(node.value, str):
        raise node.error("hosts: give the path of a hosts file here, and list the hosts in that file")
    try:
        if key == "profile":
            return key, node.text(key)
        if key == "rules":
            return key, tuple(_read_overrides(node, profile))
        return convert_setting(key, _read_rules(node) if key == "container_rules" else node.plain())
    except ValueError as error:
        raise node.error(f"{key}: {error}") from None


def _read_overrides(node: Node, profile: str) -> Iterator[Override]:
    for rule, resources in _entries(node, "each rule's name with its resources, as in 'align: {mem: 8G}'").items():
        for key, value in _entries(resources, f"the resources of '{rule}', as in '{{mem: 8G}}'").items():
            yield Override.of(rule, key, value.plain())._replace(place=value.place, origin=_origin(value, profile))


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
    entries = {f"rules.{override.rule}.{override.key}": override.text for override in settings.rules}
    entries |= {"params." + name: _show_param(name, node) for name, node in settings.params}
    listed = {name.partition(".")[0] for name in entries}
    shown = {name: _show(name, value) for name, value in settings._asdict().items() if name not in listed}
    if settings.hosts:
        shown["jobs"] = "(from the hosts file)"
    shown |= describe(settings) | entries
    name_width, value_width = max(map(len, shown)), min(_WIDEST, max(map(len, shown.values())))
    return "".join(f"{name:{name_width}}  {value:{value_width}}  {origins[name]}\n" for name, value in shown.items())


def _show_param(name: str, node: Node | str) -> str:
    import json

    from pwflow.frontends.workflowfile.discovery.process import is_credential
    from pwflow.state.runlog import plain_data

    value = plain_data({name: node if isinstance(node, str) else node.plain()}, str, is_credential)[name]
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)


def _show(name: str, value: object) -> str:
    if value is None:
        return _UNSET[name]
    if name == "container_rules" and isinstance(value, tuple) and value:
        return count(len(value), "rule")
    if name in ("software_cache", "cache", "archive"):
        return hide_logins(str(value))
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
