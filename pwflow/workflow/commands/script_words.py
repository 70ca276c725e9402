"""Guesses, from a command's words alone, which programs and scripts it runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile

from pwflow.workflow.commands.placeholders import HOLE, Placeholder
from pwflow.workflow.commands.simple_command import split_words

# For each interpreter: the options that give it a program in place of a file, and those that take a value.
_SHELL = ("c", ("-o", "-O", "+o"))
_INTERPRETERS: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(("bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh"), _SHELL),
    **dict.fromkeys(("python", "pypy"), ("cm", ("-W", "-X"))),
    **dict.fromkeys(("perl", "ruby", "node", "julia", "lua", "Rscript"), ("eE", ("-I", "-r", "-t"))),
    **dict.fromkeys(("source", ".", "tclsh", "php", "octave", "gnuplot"), ("e", ())),
}
_FILE_OPTION = frozenset({"awk", "gawk", "mawk", "sed", "jq", "R"})
_WRAPPERS = frozenset(
    {"command", "env", "exec", "nice", "nohup", "stdbuf", "time", "timeout", "xargs", "mpirun", "srun"}
)
_ENVIRONMENTS = frozenset({"conda", "mamba", "micromamba", "pixi", "poetry", "uv"})  # each has a `run`
_OF_AN_ENVIRONMENT = ("-n", "--name", "-p", "--prefix", "--python", "-e", "--environment", "--with")
_OF_A_WRAPPER = re.compile(r"-.*|\w+=.*|[0-9.]+[smhd]?|", re.DOTALL)
_STAND_IN = re.compile("@value([0-9]+)@")


def scripts_in(masked: str, placeholders: list[Placeholder], values: Mapping[str, object] | None = None) -> list[str]:
    """For a script with a HOLE for each placeholder. Those that `values` has count as their text."""
    texts: list[str] = []
    unknown: list[Placeholder] = []
    masked, *pieces = masked.split(HOLE)
    for placeholder, piece in zip(placeholders, pieces, strict=True):
        try:
            words = placeholder.words(values or {})
        except ValueError:
            unknown.append(placeholder)
            masked += HOLE + piece
        else:  # whatever a value holds, the shell sees none of it as syntax
            masked += " ".join(f"@value{len(texts) + index}@" for index in range(len(words))) + piece
            texts += words
    known = {str(index): text for index, text in enumerate(texts)}
    commands = _commands(masked, unknown)
    return find_scripts([_STAND_IN.sub(lambda at: known.get(at[1], at[0]), word) for word in each] for each in commands)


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
    from pwflow.workflow.commands.shell_syntax import Scanner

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


def find_scripts(commands: Iterable[Sequence[str]]) -> list[str]:
    """Each command is its words, with an empty one wherever the text is not known."""
    scripts: list[str] = []
    folder = ""
    for words in commands:
        if words[0] in ("cd", "pushd"):
            if folder or len(words) != 2 or words[1][:1] in ("", "-"):
                break
            folder = words[1]
            continue
        script = _script(words)
        if script and folder:
            script = os.path.normpath(os.path.join(folder, script))
        if script and script not in scripts:
            scripts.append(script)
        if folder:
            break  # the `cd` may have been in a subshell, so from here on a relative path could be anywhere
    return scripts


def _script(words: Sequence[str]) -> str:
    program, *rest = words
    name = program.rpartition("/")[2]
    if name in _WRAPPERS:
        start = next((index for index, word in enumerate(rest) if not _OF_A_WRAPPER.fullmatch(word)), None)
        # After a word that is not known, only an interpreter tells a program from an argument.
        found = "" if start is None else _script(rest[start:])
        return "" if start and not rest[start - 1] and found == rest[start] else found
    if name in _ENVIRONMENTS and rest[:1] == ["run"]:
        rest = rest[1:]
        while rest and rest[0].startswith("-") and not rest[0].startswith(("--cwd", "--directory")):
            rest = rest[2 if rest[0] in _OF_AN_ENVIRONMENT else 1 :]
        return _script(rest) if rest and not rest[0].startswith("-") else ""
    if name in _FILE_OPTION:
        return rest[rest.index("-f") + 1] if "-f" in rest[:-1] else ""
    interpreter = _INTERPRETERS.get(name.rstrip("0123456789.") or name)
    if not interpreter:
        return program if "/" in program else ""
    inline, with_value = interpreter
    arguments = iter(rest)
    for word in arguments:
        if word in with_value or (interpreter is _SHELL and re.fullmatch(r"-[a-z]+o", word)):
            next(arguments, None)
        elif word == "-m" and "m" in inline:
            module = next(arguments, "")
            return module and module.replace(".", "/") + ".py"
        elif not word.startswith("-"):
            return word
        elif word == "-" or (re.fullmatch(r"-[a-zA-Z]{1,4}", word) and word[-1] in inline):
            break
    return ""
