"""Guesses, from a command's words alone, which programs it starts. Container rules choose by them."""

from __future__ import annotations

import re
from itertools import dropwhile

from pwflow.frontends.workflowfile.commands.command import split_words
from pwflow.frontends.workflowfile.commands.placeholders import Placeholder

_WRAPPERS = frozenset(
    {"command", "env", "exec", "nice", "nohup", "stdbuf", "time", "timeout", "xargs", "mpirun", "srun"}
)
_OF_A_WRAPPER = re.compile(r"-.*|\w+=.*|[0-9.]+[smhd]?|", re.DOTALL)


def programs_in(masked: str, placeholders: list[Placeholder]) -> list[str]:
    """Without their folders. A wrapper such as `time` is listed with what it starts."""
    programs = []
    for words in _commands(masked, list(placeholders)):
        while words:
            programs.append(words[0].rpartition("/")[2])
            words = list(dropwhile(_OF_A_WRAPPER.fullmatch, words[1:])) if programs[-1] in _WRAPPERS else []
    return [name for name in programs if name]


def _commands(masked: str, placeholders: list[Placeholder]) -> list[list[str]]:
    words = [word if isinstance(word, str) else "" for word in split_words(masked, placeholders)]
    if words and "=" not in words[0]:
        return [words]
    from pwflow.frontends.workflowfile.commands.shell_syntax import Scanner

    scanner = Scanner(masked, placeholders[::-1])
    try:
        scanner.scan()
    except (ValueError, RecursionError):
        return []  # bash will say what is wrong
    return [[_literal(word) for word in command] for command in scanner.commands]


def _literal(word: str) -> str:
    """The text of a word as typed, or nothing if it depends on a placeholder or on the shell."""
    if re.fullmatch(r"""(?:[^\0\\'"$`*?\[{~(]|'[^'\0]*'|"[^"$`\\\0]*")*""", word):
        return re.sub(r"""'([^']*)'|"([^"]*)\"""", r"\1\2", word)
    return ""
