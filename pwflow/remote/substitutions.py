"""Makes a failure inside `<(...)` or `>(...)` fail a bash script, as one in a pipe does. bash itself ignores it.

Each substitution is given an exit trap, which notes a failure in a file and stops the script. Whoever runs the script
reads that file last, since a `>(...)` may outlive the shell. Hosts do not have the master's scanner of commands, so the
few rules that tell code from text are here too. Workers and `sh` import this only for a script that needs it.
"""

from __future__ import annotations

import os
import re
import select
import shlex
import tempfile

from pwflow.remote.files.aside import make_folders
from pwflow.remote.machine import read_or_empty

# _pwflow_watch is given `in` or `out`, whether the substitution is one pipeline, and whether it is inside $(...), where
# bash turns errexit off. It does nothing wherever a failure in a pipe would be let pass, as after `if` or before `||`.
# A writer whose reader has had enough has not failed, whatever its status; trying to write tells that. Neither has the
# `a` of `<(a | head)`, unless its SIGPIPE kept further commands from running. URG is ignored by any other process.
_PRELUDE = """
_pwflow_watch() {
    [[ $1 = in ]] || echo "began ${BASHPID-}" >> "$_pwflow_notes" || :;
    [[ -o pipefail && ( -o errexit || $3 = 1 ) ]] || return 0;
    _pwflow_heeded=$(set +e; trap 'echo yes' ERR; false; :);
    [[ $_pwflow_heeded ]] || return 0;
    trap "_pwflow_ended \\$? $1 $2" EXIT;
};
_pwflow_ended() {
    [[ $1 != 0 && $1.$3 != 141.1 ]] || return 0;
    [[ $2 = out ]] || (trap '' PIPE; printf ' ') 2>/dev/null || return 0;
    echo "failed $1" >> "$_pwflow_notes";
    kill -s URG $$ 2>/dev/null;
};
_pwflow_watcher=_pwflow_watch;
trap 'exit 1' URG;
"""
# Through variables, so that they do nothing in a function that is exported to another shell.
_WATCH = '"${_pwflow_watcher-:}" %s %d %d; '
_NOTE_READER = '$(echo "reader $!" >> "${_pwflow_notes-/dev/null}")'

_ANYWHERE = r"""\\.|\$\(\(|\$[({]|["}]"""
_IN_QUOTES = re.compile(_ANYWHERE, re.DOTALL)
_IN_CODE = re.compile(
    _ANYWHERE
    + r"""|'[^']*'|\$'(?:[^\\']|\\.)*'|(?<![^\s;&|(])(?:\#[^\n]*|case(?=\s[^\n;]*?\sin\s)|esac\b)
    |<<<|<<(?P<tabs>-?)[ \t]*(?P<end>(?:[^\\'"\s;&|<>()]|\\.|'[^']*'|"[^"]*")+)
    |[<>]\(|\(\(|[()]|\|\s*|&&|[;\n]""",
    re.DOTALL | re.VERBOSE,
)
_CLOSING = re.compile(r"[\s;]*\)")
_NOT_CODE = ("${", "((")
_CLOSERS = {'"': '"', "${": "}", "case": "esac"}  # the other openers are closed by `)`


class _Bracket:
    """A bracket, quote or `case` that has yet to be closed. `at` is where its inside starts."""

    def __init__(self, opener: str, at: int) -> None:
        self.opener = opener
        self.at = at
        self.is_one_pipeline = True


def _insertions(script: str) -> list[tuple[int, str]]:
    """The text to add at each position of the script, in order."""
    insertions = []
    stack = [_Bracket("", 0)]
    documents: list[str] = []
    at = 0
    while found := (_IN_QUOTES if stack[-1].opener == '"' else _IN_CODE).search(script, at):
        token, at, inner = found[0], found.end(), stack[-1]
        if token == _CLOSERS.get(inner.opener):
            stack.pop()
        elif token in ('"', "${", "$("):
            stack.append(_Bracket(token, at))
        elif token in ("((", "$(("):
            stack += _Bracket("((", at), _Bracket("((", at)
        elif token == ")" and inner.opener not in ("", "${", "case"):
            stack.pop()
            if inner.opener in ("<(", ">("):
                is_nested = any(outer.opener == "$(" for outer in stack)
                direction = "in" if inner.opener == "<(" else "out"
                insertions.append((inner.at, _WATCH % (direction, inner.is_one_pipeline, is_nested)))
                insertions += [(at, _NOTE_READER)] * (direction == "out")
        elif inner.opener in _NOT_CODE:
            if token[0] == "#" or token.startswith("<<"):  # no comment, and no here-document
                at = found.start() + (1 if token[0] == "#" else 2)
            elif inner.opener == "((" and token in ("(", "<(", ">("):
                stack.append(_Bracket("((", at))
        elif token in ("(", "<(", ">(", "case"):
            stack.append(_Bracket(token, at))
        elif found.groupdict().get("end"):
            end = re.escape(re.sub(r"""\\(.)|['"]""", r"\1", found["end"]))
            documents.append("(?m)^" + r"\t*" * bool(found["tabs"]) + end + r"(?=\)|$)")
        elif token in (";", "&&", "\n"):
            while token == "\n" and documents:
                last_line = re.compile(documents.pop(0)).search(script, at)
                at = last_line.end() if last_line else len(script)
            if not _CLOSING.match(script, at) and script[inner.at : found.start()].strip():
                for outer in stack:
                    outer.is_one_pipeline = False
    return sorted(insertions, key=lambda insertion: insertion[0])


def watched(script: str, notes: str = os.devnull) -> str:
    """The script with its substitutions watched. Without `notes`, only a failure before the script's end counts."""
    # On the script's first line, so that bash's messages keep their line numbers.
    prelude = f"_pwflow_notes={shlex.quote(notes)}; {' '.join(_PRELUDE.split())}"
    pieces, copied = [f'[ -z "${{BASH_VERSION-}}" ] || eval {shlex.quote(prelude)}; '], 0
    for at, text in _insertions(script):
        pieces += script[copied:at], text
        copied = at
    return "".join(pieces) + script[copied:] if copied else script


class Substitutions:
    """One run of a watched script: run `script`, wait while `is_reading`, ask for the `failure`, remove `notes`."""

    def __init__(self, script: str, folder: str | None = None) -> None:
        """`folder` is for the notes, if the script will not see the usual temporary one."""
        if folder:
            make_folders(folder)
        fd, self.notes = tempfile.mkstemp(prefix="pwflow-", suffix=".notes", dir=folder)
        os.close(fd)
        self.script = watched(script, os.path.abspath(self.notes))

    def _noted(self, kind: str) -> list[int]:
        return [int(number) for number in re.findall(rf"{kind} ([0-9]+)", read_or_empty(self.notes))]

    def is_reading(self) -> bool:
        """Whether a `>(...)` is still at work on input that has ended. One that serves a daemon would never end."""
        readers = self._noted("reader")
        # One that has only just been forked does not have the pipe as its input yet.
        if any(os.path.exists(f"/proc/{pid}/exe") for pid in set(readers).difference(self._noted("began"))):
            return True
        # Last first, since each holds the input of those before it open. One that has just ended may have begun more.
        return any(map(_has_all_input, reversed(readers))) or readers != self._noted("reader")

    def failure(self) -> tuple[int, str] | None:
        """The status of the first substitution that failed, and a message about it."""
        for status in self._noted("failed"):
            advice = "; if a reader such as `head` is meant to end it, start with `set +o pipefail;`" * (status == 141)
            return status, f"a command in <(...) or >(...) exited with status {status}{advice}"
        return None


def _has_all_input(pid: int) -> bool:
    """Whether the process reads from a pipe whose writers have all ended."""
    path = f"/proc/{pid}/fd/0"
    try:
        if not os.readlink(path).startswith("pipe:"):
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    poll = select.poll()
    poll.register(fd, select.POLLHUP)
    events = poll.poll(0)
    os.close(fd)
    return bool(events)
