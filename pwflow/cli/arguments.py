"""The command's options: how they are spelled, which go together, and how they are parsed.

The line is read as make reads its own. It is parsed by hand, since `-j` looks ahead and start-up time counts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pwflow.config.settings import SPECULATION, Settings, convert_setting, names_hosts_file, whole_number
from pwflow.errors import PwflowError, suggest


class UserRequest(NamedTuple):
    """A parsed command line. Paths are as typed, so they hold once `directory` is entered."""

    targets: list[str]
    params: dict[str, str]
    directory: str | None
    mode: str
    dry: bool
    always: bool
    force: bool
    what_if: list[str]
    why: list[str]
    flags: dict[str, Any]  # The settings that the line gives. A bare `-j` gives `jobs` as None.
    subject: str = ""  # the mode's own value, such as the FILE of `--report FILE`
    run: str | None = None
    compare: str | None = None
    fold: int | None = None
    as_json: bool = False
    detach: bool = False
    simulation: Mapping[str, list[str]] = MappingProxyType({})  # the values of the options that go with `--simulate`

    @property
    def replays(self) -> bool:
        """Whether an earlier run or a trace is to be simulated, which needs no workflow."""
        return self.mode == "simulate" and (self.run is not None or "from_trace" in self.simulation)


RUN_MODES = ("status", "watch", "wait", "cancel", "log", "runs", "report", "export")  # these load no workflow
_MODES: tuple[str, ...] = ("question", "touch", "clean", "tasks", "prerequisites", "why", "check_hosts", "clear_mounts")
_MODES += ("show_config", "simulate", *RUN_MODES, "graph", "completion", "join", "drain")
_MODES += ("build_software", "clean_software", "archive_pending", "cache_trim")
_MODES += ("how", "prune")
_WITH_SUBJECT = ("how", "cache_trim", "log", "report", "export", "graph", "completion", "join", "drain")
_SIMULATING: tuple[str, ...] = ("from_trace", "cluster", "policy", "bandwidth", "failure_rate", "slowdown", "arrivals")
_SIMULATING += ("seeds", "plot", "train")
_GOES_WITH: dict[str, tuple[str, ...]] = {
    "json": ("how", "status", "watch", "log", "runs", "simulate"),
    "run": ("status", "watch", "wait", "cancel", "log", "report", "export", "simulate"),
    **dict.fromkeys(_SIMULATING, ("simulate",)),
    "compare": ("report",),
    "fold": ("graph",),
}
"""The options that only some modes take."""
_SWITCHES = ("silent", "yes", "listen", "affinity", "steal", "partition")
_PRESETS: dict[str, tuple[str, object]] = {
    **{name: (name, True) for name in _SWITCHES},
    **{"no_" + name: (name, False) for name in _SWITCHES},
    "no_speculate": ("speculate", "none"),
    "keep_going": ("on_failure", "continue"),
    "no_keep_going": ("on_failure", "wait"),
}
"""The options that take no value, each with the setting and the value that it stands for."""
WITH_VALUE = {"directory", "what_if", "why", "run", "compare", "fold", *_WITH_SUBJECT, *_SIMULATING, *Settings._fields}
WITH_VALUE.add("set")  # the flag of the setting `rules`
WITH_VALUE -= {*_PRESETS, "rules", "container_rules"}
_OTHER_SPELLINGS = {
    "file": "-f --makefile",
    "jobs": "-j",
    "hosts": "-F --hostfile",
    "directory": "-C",
    "dry_run": "-n --just-print --recon",
    "always_make": "-B",
    "what_if": "-W --new-file --assume-new",
    "question": "-q",
    "touch": "-t",
    "tasks": "-T",
    "prerequisites": "-P --prereqs",
    "keep_going": "-k",
    "no_keep_going": "-S --stop",
    "silent": "-s --quiet",
    "yes": "-y",
    "force": "",
    "json": "",
    "detach": "",
    "help": "-h",
    "version": "-v",
}
OPTIONS = {
    spelling: name
    for name in (*sorted(WITH_VALUE), *_MODES, *_PRESETS, *_OTHER_SPELLINGS)
    for spelling in ("--" + name.replace("_", "-"), *_OTHER_SPELLINGS.get(name, "").split())
}
"""Each spelling, with its option's name."""

_PARAM = r"[^\W\d][\w.-]*="
_NUMBER = r"[0-9]+(\.[0-9]+)?"


class _Item(NamedTuple):
    """An option, or a `target` or `param` word."""

    name: str
    spelling: str
    value: str | None = None


def parse_arguments(argv: list[str]) -> UserRequest:
    items = list(_scan(argv))

    def values(name: str) -> list[str]:
        return [item.value or "" for item in items if item.name == name]

    directories = [os.path.expanduser(path) for path in values("directory")]
    directory = os.path.join(*directories) if directories else None
    items = _join_optional_values(items, directory or "")
    given = {item.name: item.spelling for item in items}
    if len(set(values("file"))) > 1:
        raise PwflowError("-f is given twice; use include() to join Workflowfiles")
    mode = _mode(given)
    if "force" in given and "target" not in given and mode not in ("help", "version", "why"):
        raise PwflowError("--force redoes the targets that you name, and none is named; -B redoes everything")
    if mode in ("join", "drain") and (len(values(mode)) > 1 or "target" in given or "param" in given):
        raise PwflowError(f"{given[mode]} takes one value, and no targets or parameters")
    if mode == "prune" and "target" in given:
        raise PwflowError("--prune takes no target, since it looks at the whole workflow; --clean takes targets")
    last = {item.name: item.value for item in items}
    try:
        fold = whole_number(last["fold"], 0) if "fold" in last else None
    except ValueError as error:
        raise PwflowError(f"--fold: {error}") from None
    return UserRequest(
        targets=values("target"),
        params={name: value for name, _, value in (word.partition("=") for word in values("param"))},
        directory=directory,
        mode=mode,
        dry="dry_run" in given,
        always="always_make" in given,
        force="force" in given,
        what_if=values("what_if"),
        why=values("why"),
        flags=_flags(items, directory or ""),
        subject=last[mode] or "" if mode in _WITH_SUBJECT else "",
        run=last.get("run"),
        compare=last.get("compare"),
        fold=fold,
        as_json="json" in given,
        detach="detach" in given,
        simulation={name: values(name) for name in _SIMULATING if name in given},
    )


def _scan(argv: list[str]) -> Iterator[_Item]:
    rest = iter(argv)
    for word in rest:
        if word == "--":
            yield from (_Item("target", "--", target) for target in rest)
        elif word.startswith("--"):
            spelling, equals, value = word.partition("=")
            yield _option(spelling.replace("_", "-"), value if equals else None, rest, word)
        elif word.startswith("-") and word != "-":
            for end, letter in enumerate(word[1:], 2):
                takes_rest = OPTIONS.get("-" + letter) in WITH_VALUE
                yield _option("-" + letter, word[end:] or None if takes_rest else None, rest, word)
                if takes_rest:
                    break
        else:
            yield _Item("param" if re.match(_PARAM, word) else "target", "", word)


def _option(spelling: str, value: str | None, rest: Iterator[str], word: str) -> _Item:
    name = OPTIONS.get(spelling)
    if name is None:
        typed = word.partition("=")[0]
        long_names = {known[2:] for known in OPTIONS if known.startswith("--")}
        begun = [known for known in long_names if known.startswith(typed[2:])] if typed[2:] else []
        hint = suggest(begun[0] if len(begun) == 1 else typed.lstrip("-"), long_names).replace(" '", " '--")
        within = "" if typed.replace("_", "-") == spelling else f" in '{typed}'"
        raise PwflowError(f"unknown option '{spelling}'{within}{hint or '; see pwflow --help'}")
    if name not in WITH_VALUE:
        if value is not None:
            raise PwflowError(f"{spelling} takes no value")
    elif value is None and name not in ("jobs", "speculate"):
        value = next(rest, None)
        if value is None or value in OPTIONS:
            raise PwflowError(f"{spelling} needs a value")
    return _Item(name, spelling, value)


def _join_optional_values(items: list[_Item], directory: str) -> list[_Item]:
    """Give each bare `-j` or `--speculate` the next word, if it is meant for it. That depends on every `-C`."""
    joined: list[_Item] = []
    bare = ""
    for item in items:
        word = item.value or ""
        bare = bare if item.name == "target" and not item.spelling else ""
        is_jobs = bare == "jobs" and (re.fullmatch(_NUMBER, word) or names_hosts_file(word, directory))
        if is_jobs or (bare == "speculate" and re.fullmatch(SPECULATION, word)):
            joined[-1] = joined[-1]._replace(value=word)
        else:
            joined.append(item._replace(value="late") if item.name == "speculate" and item.value is None else item)
        bare = item.name if item.value is None else ""
    return joined


def _mode(given: dict[str, str]) -> str:
    for mode in ("help", "version"):
        if mode in given:
            return mode
    modes = [name for name in given if name in _MODES]
    if "dry_run" in given and modes not in (["clean"], ["prune"], ["touch"], ["clean_software"], ["cache_trim"]):
        modes.append("dry_run")
    if "detach" in given and (others := [*modes, *given.keys() & {"json", "run"}]):
        raise PwflowError(f"--detach starts a run, so it cannot be used with {given[others[0]]}")
    if len(modes) > 1:
        raise PwflowError(f"{given[modes[0]]} and {given[modes[1]]} cannot be used together")
    mode = modes[0].removesuffix("_run") if modes else "status" if given.keys() & {"json", "run"} else "run"
    for name, fitting in _GOES_WITH.items():
        if name in given and mode not in fitting:
            raise PwflowError(f"--{name} goes only with {', '.join('--' + other for other in fitting)}")
    return mode


def _flags(items: list[_Item], directory: str) -> dict[str, object]:
    flags: dict[str, object] = {}
    for item in items:
        name, value = _PRESETS.get(item.name, ("rules" if item.name == "set" else item.name, item.value))
        if name in ("profile", "params"):  # `load_settings` reads their files
            flags[name] = value if name == "profile" else [each.value for each in items if each.name == name]
            continue
        if name not in Settings._fields:
            continue
        if name == "jobs" and item.value and names_hosts_file(item.value, directory):
            name = "hosts"
        try:
            if value is not None:
                name, value = convert_setting(name, value)
            earlier = flags.get(name)
            if isinstance(earlier, tuple) and isinstance(value, tuple):
                name, value = convert_setting(name, earlier + value)
        except ValueError as error:
            hint = "; -F takes a hosts file of any name" if name == "jobs" else ""
            raise PwflowError(f"{item.spelling}: {error}{hint}") from None
        if name in ("jobs", "hosts"):
            flags.pop("hosts" if name == "jobs" else "jobs", None)
        flags[name] = value
    return flags
