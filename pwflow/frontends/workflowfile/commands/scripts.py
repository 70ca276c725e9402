"""`script`: an action in a file of its own. One that is not Python is a command, which first tells it of its task.

The file joins the task's `needs`. So it is tracked, staged and mounted as any input is, and so is what it imports.
"""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Any

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.frontends.workflowfile.commands.placeholders import Placeholder
from pwflow.frontends.workflowfile.declaring.declaration import Action, Properties, ScriptCommand
from pwflow.remote.python.script import PythonScript
from pwflow.remote.view import Paths

_STRICT_BASH = ["bash", "-e", "-o", "pipefail"]
_INTERPRETERS = {".r": ["Rscript"], ".jl": ["julia"], ".pl": ["perl"], ".rb": ["ruby"], ".js": ["node"]}
_LONGEST_READ = 1 << 20
# R reads one profile before the script, so ours has to read the user's in turn. `t` is also attached, since many
# scripts begin with `rm(list = ls())`.
_R_PROFILE = """Sys.unsetenv("R_PROFILE_USER")
local({{
  own <- Filter(file.exists, c(Sys.getenv('_pwflow_profile'), ".Rprofile", "~/.Rprofile"))
  if (length(own)) source(own[1])
}})
t <- {}
attach(list(t = t), name = "pwflow", warn.conflicts = FALSE)
"""


python_script = cache(PythonScript)  # an action is packed once for each object


def script_action(path: str) -> Action:
    """`path` starts from the project's folder. The file need not exist yet, since a task may make it."""
    path = "./" + path if path.startswith("-") else path
    ending = os.path.splitext(path)[1].lower()
    if ending == ".py":
        return python_script(path)
    text = b""
    with suppress(OSError), open(path if os.path.isfile(path) else os.devnull, "rb") as file:
        text = file.read(_LONGEST_READ)
    if ending in (".rmd", ".qmd", ".ipynb") or b"\0" in text[:200]:
        raise PwflowError(f"{path} is not a script that an interpreter runs; start it with a command")
    named = os.fsdecode(text[2:].partition(b"\n")[0]).split() if text.startswith(b"#!") else []
    is_shell = any(os.path.basename(word) in ("sh", "bash") for word in named[:3])
    interpreter = named if named and not is_shell and ending != ".r" else _INTERPRETERS.get(ending, _STRICT_BASH)
    command = ScriptCommand(shlex.join([*interpreter, path]))
    command.path, command.interpreter, command.reads_list = path, interpreter, b"PWFLOW_INPUT_LIST" in text
    return command


class ScriptTemplate(Template):
    """The command of a `script`. It uses every value that its task has."""

    __slots__ = ("_command",)

    def __init__(self, command: ScriptCommand, wildcards: tuple[str, ...], properties: Properties) -> None:
        super().__init__("")
        self.text, self._command, self.names = str(command), command, wildcards
        given = {"mem_mb": properties.mem, "checkpoint": properties.checkpoint, "log": properties.log}
        given["input_list"] = command.reads_list
        self.uses = frozenset(["input", "output", "params", "cores", "scratch", *wildcards, *filter(given.get, given)])

    def check(self, values: Mapping[str, object]) -> None:
        self.script(values)

    def render(self, values: Mapping[str, object]) -> str:
        return self.script(values)

    def show(self, values: Mapping[str, object]) -> str:
        return self.text

    def programs(self) -> list[str]:
        return Template(shlex.join(self._command.interpreter)).programs()

    def script(self, values: Mapping[str, Any]) -> str:
        command = shlex.join([*self._command.interpreter, values.get("its script", self._command.path)])
        if self._command.interpreter is _STRICT_BASH:
            command = '"$(command -v bash || echo sh)"' + command.removeprefix("bash")  # an image may have none
        names = ("input", "output", "params", "cores", "mem_mb", "checkpoint", "log", "scratch")
        t: dict[str, Any] = {name: values[name] if name in self.uses else None for name in names}
        t |= {"name": values["task"], "wildcards": {name: values[name] for name in self.names}}
        if "Rscript" in map(os.path.basename, self._command.interpreter):
            profile = _R_PROFILE.format(_in_r(t, "t"))
            return f"_pwflow_profile=$R_PROFILE_USER R_PROFILE_USER=/dev/fd/9 {command} 9<<'END'\n{profile}END"
        if self._command.reads_list:  # the inputs may be too many for a variable
            t["input_list"] = values["input_list"]
            t["input"] = t["input"] if sum(map(len, t["input"])) < 20_000 else None
        own: dict[str, str] = {}
        for name, text in _variables("PWFLOW", t):
            if own.setdefault(name, text) != text:
                raise ValueError(f"two values would reach the script as ${name}; rename one")
        settings = [f"export {name}={shlex.quote(text)}\n" for name, text in own.items()]
        return "".join([*_outer_variables(), *settings]) + command


@cache
def _outer_variables() -> list[str]:
    """Lines that unset the variables of a script which has started this run."""
    is_of_script = re.compile(r"PWFLOW_(?:INPUT|OUTPUT|PARAMS|WILDCARDS|CHECKPOINT)(?:_[A-Z0-9_]*)?").fullmatch
    return [f"unset {name}\n" for name in sorted(filter(is_of_script, os.environ))]


def told(values: Mapping[str, object]) -> dict[str, str]:
    """The variables for these parts of `t`, without those that only R can be given."""
    found = {}
    with suppress(ValueError):
        for name, text in _variables("PWFLOW", values):
            found[name] = text
    return found


def _parts(value: object) -> Mapping[str, object]:
    if isinstance(value, Paths):
        return {name: value[name] for name in value._spans}
    return value if isinstance(value, Mapping) else {}


def _variables(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Each part of the value adds its own name to `name`. A list has an item on each line."""
    if value is not None and not isinstance(value, Mapping):
        yield name, "\n".join(Placeholder("$" + name, "value").words({"value": value}))
    for key, part in dict(_parts(value)).items():
        yield from _variables(f"{name}_{re.sub('[^A-Z0-9]', '_', str(key).upper())}", part)


def _in_r(value: Any, name: str) -> str:
    """The value as R code. A list of one kind of scalar is a vector."""
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).upper()
    if isinstance(value, Integral) or (isinstance(value, Real) and math.isfinite(value)):
        return repr(int(value) if isinstance(value, Integral) else float(value))
    if isinstance(value, Real):
        return "NaN" if math.isnan(value) else "Inf" if float(value) > 0 else "-Inf"
    if (parts := _parts(value)) or isinstance(value, Mapping):
        pairs = (f"{_in_r(str(key), name)} = {_in_r(part, f'{name}${key}')}" for key, part in dict(parts).items())
        return "list(" + ", ".join(pairs) + ")"
    if isinstance(value, list | tuple | range):
        kinds = {float if type(item) is int else type(item) for item in value}
        items = ", ".join(_in_r(item, name) for item in value)
        return f"c({items})" if kinds in ({str}, {float}, {bool}) else f"list({items})" if items else "character()"
    if isinstance(value, str | os.PathLike):
        text = (
            chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(value)
        )
        return '"' + "".join(text) + '"'
    raise ValueError(f"{name} is {value!r}, which R cannot be given; use text, numbers, lists and dicts")
