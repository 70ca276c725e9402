"""Keeps a file's name that a command spells with a wildcard, as in `{sample}.txt`, from being read as an option.

Only a word that is plainly a path gets `./` before it. A value such as `-5` or `-O2` may be meant as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

_WORD = re.compile(r"""<<(?!<).*|(?:[^\s;|&()<>`'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
_WILDCARD = re.compile(r"\{(?:wildcards\.)?(\w+)(?::q)?\}")
_GOES_ON_AS_PATH = re.compile(r"[\w.+*?-]*(?:/[\w./+*?-]*|\.[A-Za-z*]\w*)")


def with_operands(command: str, wildcards: Mapping[str, str], paths: Sequence[str]) -> str:
    """`paths` are the task's inputs and outputs. A here-document, and all after it, is left as it is."""

    def protected(word: re.Match[str]) -> str:
        bare = word[0].replace('"', "").replace("'", "")
        first = _WILDCARD.match(bare)
        if not (first and wildcards.get(first[1], "").startswith("-")):
            return word[0]
        text = _WILDCARD.sub(lambda found: wildcards.get(found[1], found[0]), bare)
        rest = _WILDCARD.sub("0", bare[first.end() :])
        is_stem = bool(rest) and any(path.startswith(text) for path in paths)
        is_path = text in paths or text + "/" in paths or is_stem or _GOES_ON_AS_PATH.fullmatch(rest)
        return "./" + word[0] if is_path else word[0]

    return _WORD.sub(protected, command)
