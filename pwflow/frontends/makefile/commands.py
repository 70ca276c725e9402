"""Turns a line of a recipe into a process. A simple line is started without a shell, exactly where make does so.

The difference shows: `echo` is then the program, which treats backslashes otherwise than the shell's own.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping
from typing import NamedTuple

from pwflow.frontends.makefile.output import CLOSED
from pwflow.frontends.makefile.text import BLANK, SPACE, encode, from_system

Environment = dict[bytes, bytes]
NOT_FOUND = 127
STANDARD_SHELL = "/bin/sh"

_BOURNE_SHELLS = ("sh", "bash", "ksh", "rksh", "zsh", "ash", "dash")
_SHELL_WORDS = frozenset(
    ". : alias bg break case cd command continue eval exec exit export fc fg for getopts hash if jobs login logout "
    "read readonly return set shift test times trap type ulimit umask unalias unset wait while".split()
)
_SPECIAL = r"""#;"*?\[\]&|<>(){}$`^~!"""
_is_plain = re.compile(rf"[^{_SPECIAL}'\\\n\r\f\v]*").fullmatch
_piece = re.compile(rf"([ \t]+)|'([^']*)'|\\(.?)|([^{_SPECIAL}'\\ \t]+)", re.DOTALL).match
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_HARMLESS = (b"PYTHON", b"PYTHONUNBUFFERED", b"PYTHONDONTWRITEBYTECODE", b"PYTHONHASHSEED")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_GAP = r"(?:\s|\\\n)"
_LEADING_WORD = rf"""if|then|else|elif|do|while|until|!|exec|time|env|nice|nohup|\w+=(?:{_QUOTED}|[^\s'"\\;&|])*"""
_BEFORE_A_PROGRAM = rf"(?:^|[;&|({{`\n]|\$\(){_GAP}*(?:(?:{_LEADING_WORD}){_GAP}+)*"
_PACKAGES = os.path.abspath(__file__).rsplit("/", 4)[0]
COMMAND = os.path.abspath(sys.argv[0])
_EXCLUSIONS = {b"TAR_OPTIONS": b"--exclude=.pwflow*", b"ZIPOPT": b"-x*.pwflow*"}


class RecipeShell(NamedTuple):
    """The values of SHELL, .SHELLFLAGS and IFS."""

    program: str
    flags: str
    separators: str = ""

    @property
    def is_bourne(self) -> bool:
        return any(os.path.basename(word) in _BOURNE_SHELLS for word in self.program.split())

    def running(self, script: str) -> list[str]:
        """The argument list that has this shell run the script."""
        start = re.sub(f"[{_SPECIAL}]", r"\\\g<0>", self.program) + " " + self.flags
        words = simple_words(start)
        return [STANDARD_SHELL, "-c", start + ' "$0"', script] if words is None else [*words, script]


def leave_out_state(environment: Environment, name: bytes) -> None:
    """Have tar or zip, whose variable is `name`, leave out the project's `.pwflow*` folders."""
    given = environment.get(name)
    environment[name] = _EXCLUSIONS[name] if given is None else _EXCLUSIONS[name] + b" " + given


def own_environment() -> Environment:
    """A copy of the environment. `dict(os.environb)` is too slow for a forked make."""
    return dict(vars(os.environb)["_data"])


def inherited_environment() -> Environment:
    """Ours, less what an outer make's `leave_out_state` has added. A makefile may use those names for itself."""
    environment = own_environment()
    for name, option in _EXCLUSIONS.items():
        if environment.get(name) == option:
            del environment[name]
        elif name in environment:
            environment[name] = environment[name].removeprefix(option + b" ")
    return environment


def arguments_for(line: str, shell: RecipeShell) -> list[str]:
    """The line's argument list, empty if there is nothing to run. Bare newlines, from `$(shell)`, reach no shell."""
    line = line.lstrip(BLANK)
    if not line:
        return []
    is_standard = shell.program == STANDARD_SHELL and shell.flags in ("-c", "-ec")
    if is_standard and not shell.separators.strip(SPACE):
        words = line.split() if _is_plain(line) else simple_words(line)
        if words is not None and not (words and ("=" in words[0] or words[0] in _SHELL_WORDS)):
            return words
    if "\n" in line:
        line = re.sub(r"(?<!\\)\n", "", line)
    return [STANDARD_SHELL, shell.flags, line] if is_standard else shell.running(line)


def simple_words(line: str) -> list[str] | None:
    """Split a line into words. Returns None if it needs a shell."""
    words: list[str] = []
    at, is_open = 0, False
    while at < len(line):
        found = _piece(line, at)
        if found is None:
            return None
        at = found.end()
        if found[1]:
            is_open = False
        elif found[3] not in ("\n", ""):
            if not is_open:
                words.append("")
            words[-1] += found[found.lastindex or 0]
            is_open = True
    return words


def spawn(argv: list[str], environment: Mapping[bytes, bytes], streams: tuple[int, int], stdin: int = 0) -> int:
    """Start a child in our process group and on our terminal. Raises OSError."""
    program = argv[0] if "/" in argv[0] else find_program(encode(argv[0]), environment)
    actions = [
        (os.POSIX_SPAWN_CLOSE, number) if fd in CLOSED else (os.POSIX_SPAWN_DUP2, fd, number)
        for number, fd in enumerate((stdin, *streams))
        if fd != number or fd in CLOSED
    ]
    try:
        return os.posix_spawn(program, argv, environment, file_actions=actions or None, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return spawn([STANDARD_SHELL, os.fsdecode(program), *argv[1:]], environment, streams, stdin)


def find_program(name: bytes, environment: Mapping[bytes, bytes]) -> bytes:
    folders = environment.get(b"PATH") or b"/bin:/usr/bin"
    paths = [(folder or b".") + b"/" + name for folder in folders.split(b":")]
    for path in paths:
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    code = errno.EACCES if name and any(map(os.path.exists, paths)) else errno.ENOENT
    raise OSError(code, os.strerror(code))


def isolated(argv: list[str], program: str, environment: Environment) -> list[str]:
    """Rewrite each call of `program`, the value of $(MAKE), so that a recipe's PYTHONPATH and the like cannot harm it.

    The nested make's own recipes still get those variables. The remedy has to be in the call, since the installed
    command imports standard modules before any line of ours.
    """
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
    """Whether a variable may break a new Python. Our own values are harmless, unless ignored or relative."""
    for name, value in environment.items():
        if name.startswith(b"PYTHON") and name not in _HARMLESS:
            is_relative = name == b"PYTHONPATH" and not all(part.startswith(b"/") for part in value.split(b":"))
            if is_relative or sys.flags.ignore_environment or os.environb.get(name) != value:
                return True
    return False


def _call() -> list[str]:
    """The command for an isolated make. It gets our `sys.path`, since pwflow may be installed through PYTHONPATH."""
    path = [*dict.fromkeys([*map(os.path.abspath, sys.path[0 if sys.flags.isolated else 1 :]), _PACKAGES])]
    code = f"import sys; sys.path[:] = {path!a}; del sys.argv[0]; from pwflow.cli.main import main; main()"
    return [from_system(word) for word in (sys.executable, "-I", "-c", code, COMMAND)]
