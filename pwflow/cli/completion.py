"""Completion for bash and zsh. Their scripts only hand over the line as typed so far, and offer what this prints."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pwflow.cli.arguments import OPTIONS, WITH_VALUE, UserRequest, parse_arguments
from pwflow.config.settings import CHOICES
from pwflow.errors import PwflowError
from pwflow.state.runs import LogReader, list_runs

_SCRIPTS = {
    "bash": """\
_pwflow() {
    mapfile -t COMPREPLY < <("${1/#\\~/$HOME}" --completion bash -- "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
    if [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY == *[/=] ]]; then compopt -o nospace 2>/dev/null; fi
}
complete -F _pwflow pwflow
""",
    "zsh": """\
#compdef pwflow
_pwflow() {
    local -a found
    local line="${words[1,CURRENT-1]} ${compstate[quote]}$PREFIX"
    found=(${(f)"$(${~words[1]} --completion zsh -- "$line" 2>/dev/null)"})
    compadd -S '' -- ${(M)found:#*[/=]}
    compadd -- ${found:#*[/=]}
}
if [[ $funcstack[1] == _pwflow ]]; then _pwflow "$@"; else compdef _pwflow pwflow; fi
""",
}
_PATHS: tuple[str, ...] = ("file", "jobs", "hosts", "directory", "what_if", "report", "export", "graph", "join")
_PATHS += ("software", "software_dir", "software_cache", "archive", "archive_outputs", "from_trace", "plot", "train")
_PATHS += ("cache",)

Targets = Callable[[UserRequest], Iterable[str]]


def complete(request: UserRequest, targets: Targets) -> int:
    """With no line, print the shell's script. `targets` names what can be built, given the line's own flags."""
    shell = request.subject
    if shell not in _SCRIPTS:
        raise PwflowError(f"--completion: '{shell}' is not one of {', '.join(_SCRIPTS)}")
    if not request.targets:
        print(_SCRIPTS[shell], end="")
        return 0
    words, is_quoted = _split(request.targets[0])
    found = sorted({_next_step(name, words[-1]) for name in _candidates(words[1:], targets)} - {""})
    if shell == "bash":
        # bash replaces only what follows the last `:` or `=`, and quotes nothing itself.
        replaced = request.targets[-1] if is_quoted else _split("x " + request.targets[-1])[0][-1]
        found = [name[max(0, len(words[-1]) - len(replaced)) :] for name in found]
        if is_quoted and max("'\"", key=request.targets[0].rfind) == "'":
            found = [name.replace("'", "'\\''") for name in found]
        else:
            special = r'["$`\\]' if is_quoted else r"[^\w/.,:=@%+~-]"
            found = [re.sub(special, r"\\\g<0>", name) for name in found]
    print("".join(name + "\n" for name in found), end="")
    return 0


def _split(line: str) -> tuple[list[str], bool]:
    """The words, of which the last is the one being typed, and whether its quote is still open."""
    for quote in ("", "'", '"'):
        with suppress(ValueError):
            *words, last = shlex.split(line + "_" + quote)
            return [*words, last[:-1]], bool(quote)
    return [""], False


def _next_step(name: str, typed: str) -> str:
    """What to offer for `name`, or "" if it does not fit. A path is completed a folder at a time."""
    if not (name.startswith(typed) and name.isprintable()):
        return ""
    return name[: name.find("/", len(typed)) + 1 or None]


def _candidates(words: list[str], targets: Targets) -> list[str]:
    if not words:
        return []
    *before, typed = words
    option, joined = "", ""
    if "--" not in before:
        if typed.startswith("-") and "=" not in typed:
            return [spelling for spelling in OPTIONS if spelling.startswith("--")]
        if typed.startswith("--"):
            spelling, _, typed = typed.partition("=")
            option, joined = OPTIONS.get(spelling, "help"), spelling + "="
        elif before and OPTIONS.get(before[-1]) in WITH_VALUE:
            option = OPTIONS[before.pop()]
    # A workflow may print, fail or exit while it is read. None of that belongs on the user's command line.
    with _silenced(), suppress(Exception, SystemExit):
        request = parse_arguments(before)
        os.chdir(request.directory or ".")
        return [joined + name for name in _values(option, typed, request, targets)]
    return []


def _values(option: str, typed: str, request: UserRequest, targets: Targets) -> Iterable[str]:
    if option in ("", "why"):
        return targets(request)
    if option in _PATHS:
        return _paths(typed, only_folders=option == "directory")
    if option in ("run", "compare"):
        return list_runs()
    if option == "log":
        return _logged_tasks()
    return _SCRIPTS if option == "completion" else CHOICES.get(option, ())


def _paths(typed: str, only_folders: bool) -> Iterator[str]:
    folder, slash, start = typed.rpartition("/")
    for entry in os.scandir(os.path.expanduser(folder + slash) or "."):
        if (entry.is_dir() or not only_folders) and (start or not entry.name.startswith(".")):
            yield folder + slash + entry.name + "/" * entry.is_dir()


def _logged_tasks() -> set[str]:
    names: set[str] = set()

    def take(event: Mapping[str, object]) -> None:
        if "task" in event:
            names.add(str(event["task"]))

    for run in list_runs():
        if not names:
            LogReader(run, without=("output", "located", "tasks", "attempt_ended")).read(take)
    return names


@contextmanager
def _silenced() -> Iterator[None]:
    kept = os.dup(1)
    with open(os.devnull, "r+b") as nowhere:
        os.dup2(nowhere.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
