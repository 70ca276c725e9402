"""Keeps a recipe's PYTHONPATH, PYTHONHOME and the like from a nested make's Python, and leaves them to its recipes.

The installed command imports standard modules before any line of ours, so the remedy has to be in the call.
"""

from __future__ import annotations

import os
import re
import shlex
import sys

from pwflow.frontends.makefile.building.exports import Environment
from pwflow.frontends.makefile.text import from_system

_HARMLESS = (b"PYTHON", b"PYTHONUNBUFFERED", b"PYTHONDONTWRITEBYTECODE", b"PYTHONHASHSEED")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_BEFORE_A_PROGRAM = (
    r"(?:^|[;&|({`\n]|\$\()(?:\s|\\\n)*"
    rf"""(?:(?:if|then|else|elif|do|while|until|!|exec|time|env|nice|nohup|\w+=(?:{_QUOTED}|[^\s'"\\;&|])*)(?:\s|\\\n)+)*"""
)
_PACKAGES = os.path.abspath(__file__).rsplit("/", 4)[0]
_COMMAND = os.path.abspath(sys.argv[0])


def isolated(argv: list[str], program: str, environment: Environment) -> list[str]:
    """With each call of `program`, which is what `$(MAKE)` gives, made proof against the variables if there is need."""
    if not (_may_harm(environment) or re.search(r"\bPYTHON[A-Z]+=", " ".join(argv))):
        return argv
    words = program.split(" ")
    if argv[: len(words)] == words:
        return [*_call(), *argv[len(words) :]]
    if argv[0] == "env" and program in argv:
        at = argv.index(program)
        return [*argv[:at], *_call(), *argv[at + 1 :]]
    if not (len(argv) > 2 and re.fullmatch(r"-[a-z]*c", argv[-2]) and any(word.endswith("sh") for word in argv[:-2])):
        return argv
    name = re.escape(program)
    call = rf"""(?s)({_BEFORE_A_PROGRAM})(?:{name}|"{name}"|'{name}')(?![^\s;&|)`])|{_QUOTED}"""
    script = re.sub(call, lambda found: found[0] if found[1] is None else found[1] + shlex.join(_call()), argv[-1])
    return [*argv[:-1], script]


def _may_harm(environment: Environment) -> bool:
    """What this process was started with has proved harmless, unless it was ignored or depends on the folder."""
    for name, value in environment.items():
        if name.startswith(b"PYTHON") and name not in _HARMLESS:
            is_relative = name == b"PYTHONPATH" and not all(part.startswith(b"/") for part in value.split(b":"))
            if is_relative or sys.flags.ignore_environment or os.environb.get(name) != value:
                return True
    return False


def _call() -> list[str]:
    """The new Python finds modules where this one does, since pwflow itself may be installed through PYTHONPATH."""
    path = [*dict.fromkeys([*map(os.path.abspath, sys.path[0 if sys.flags.isolated else 1 :]), _PACKAGES])]
    code = f"import sys; sys.path[:] = {path!a}; del sys.argv[0]; from pwflow.cli.main import main; main()"
    return [from_system(word) for word in (sys.executable, "-I", "-c", code, _COMMAND)]
