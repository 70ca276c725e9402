"""Which braces in a command are placeholders, and the text that each one stands for. Knows nothing of the shell."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

from pwflow.errors import suggest
from pwflow.frontends.workflowfile.planning.lists import Joined

RESERVED = frozenset({"input", "output", "input_list", "params", "cores", "mem_mb", "task", "checkpoint", "scratch"})
MAY_BE_WILDCARDS = frozenset({"scratch"})
"""The built-in placeholders, and those of them that give way to a wildcard or task argument of their name."""

NODE_PLACEHOLDERS = ("hostfile", "mpirun")
"""The further placeholders of a task with `nodes`. In any other task these names may be wildcards."""

HOLE = "\0"
"""Marks the place of a placeholder in a masked command. No real command can hold this character."""

INERT = re.compile(r"[\w%+,./:=@-]+", re.ASCII)
"""Matches text that needs no quotes as an argument."""

_LISTS = (list, tuple, range, Joined)
_STEP = r"\.[\w-]+|\[-?[0-9]{1,9}\]|\[[A-Za-z_]\w*\]"
# Formats that cannot be mistaken for an object of jq or JavaScript, as `{n:1}` and `{n:x}` could.
_FORMAT = r"q|d|[+#]?0[0-9]{1,2}|0?[<>^][0-9]{1,2}[ds]?|(?=[^a-zA-Z])[+#]?[0-9]{0,3}[,_]?(?:\.[0-9]{1,2})?[bdeEfgoxX%]"
_BRACES = re.compile(rf"(\{{)?\{{(\w+)((?:{_STEP})*)(?::({_FORMAT}))?\}}(?(1)\}})")
_SNAKEMAKE_NAMES = {"threads": "cores", "resources.mem_mb": "mem_mb"}


class Placeholder:
    """One placeholder, such as `{input.reads[0]}`: a name, and the steps from its value to the part that is meant."""

    __slots__ = ("text", "name", "steps", "format", "bare_name")

    def __init__(self, text: str, path: str, format: str = "") -> None:
        """`text` is as typed. `path` is the same in pwflow's own spelling, such as `input.reads[0]`."""
        self.text = text
        self.name, *steps = re.findall(r"^\w+|(?<=\.)[\w-]+|\[[^]]+", path)
        self.steps = [int(step[1:]) if re.fullmatch(r"\[-?[0-9]+", step) else step.lstrip("[") for step in steps]
        self.format = "" if format == "q" else format  # Snakemake's request for quotes, which every value gets
        self.bare_name = "" if self.steps or self.format else self.name

    def words(self, values: Mapping[str, object]) -> list[str]:
        """The value as text: one word, or as many as a list has items."""
        try:
            value = values[self.name]
        except KeyError:
            raise ValueError(f"{self.text} has no value in this task") from None
        for step in self.steps:
            value = self._named(value, step) if isinstance(step, str) else self._numbered(value, step)
        if type(value) is tuple and len(value) == 1:
            value = value[0]
        words: list[str] = [value] if type(value) is str else self._flatten(value)
        if self.format:
            words = [self._formatted(word) for word in words]
        text = "".join(words)
        if HOLE in text:
            raise ValueError(f"the value of {self.text} holds a NUL character, which no command can be given")
        if not text.isascii():
            try:
                text.encode(errors="surrogateescape")
            except UnicodeError:
                raise ValueError(f"the value of {self.text} is not valid text: {text!a}") from None
        return words

    def _formatted(self, word: str) -> str:
        """Apply the format. A wildcard is text, so it is first read as the kind of number that the format needs."""
        is_text = self.format[-1] == "s" or re.fullmatch("0?[<>^][0-9]+", self.format)
        kind = str if is_text else float if self.format[-1] in "eEfg%" else int
        try:
            return format(kind(word), self.format)
        except ValueError:
            raise ValueError(f"{self.text}: the value {word!r} does not fit the format {self.format}") from None

    def _named(self, value: object, name: str) -> object:
        known = value if isinstance(value, Mapping) else getattr(value, "_spans", ())
        if name in known:
            return value[name]  # type: ignore[index]
        names = [str(key) for key in known]
        there_are = f"the names are {', '.join(names)}" if names else "it has no named parts"
        raise ValueError(f"{self.text}: nothing in {self.name} is named {name!r}{suggest(name, names)}; {there_are}")

    def _numbered(self, value: object, index: int) -> object:
        if isinstance(value, str) and self.name in ("input", "output"):
            value = [value]  # an input function may return one path for this task and a list for the next
        if isinstance(value, Mapping):
            example = f"{{{self.name}.{next(iter(value), 'name')}}}"
            raise ValueError(f"{self.text}: the values of a dict go by name, as in {example}")
        if not isinstance(value, _LISTS):
            raise ValueError(f"{self.text}: only a list can be indexed, and this is {value!r}")
        if -len(value) <= index < len(value):
            return value[index]
        last = f"it has {len(value)}, so the last is [{len(value) - 1}]" if value else "it is empty"
        raise ValueError(f"{self.text}: the list has no item [{index}]; {last}")

    def _flatten(self, value: object) -> list[str]:
        if isinstance(value, _LISTS):
            words = []
            for item in value:
                if type(item) is str:
                    words.append(item)
                else:
                    words += self._flatten(item)
            return words
        if isinstance(value, set | frozenset):
            return sorted(self._flatten(list(value)))
        if isinstance(value, Mapping):
            example = f"{self.text[:-1]}.{next(iter(value), 'name')}}}"
            raise ValueError(f"{self.text} is a dict; name one of its values, as in {example}")
        if isinstance(value, bytes | os.PathLike):
            return [os.fsdecode(value)]
        if isinstance(value, FunctionType | BuiltinFunctionType | MethodType | partial):
            name = self.steps[0] if self.steps else "name"
            raise ValueError(
                f"the value of {self.text} is a function; make `params` itself the function, "
                f'as in params=lambda w: {{"{name}": ...}}'
            )
        return ["" if value is None else str(value)]


# Many thousands of distinct commands share a handful of spellings.
_parsed: dict[tuple[str, bool], Placeholder] = {}
_meant: dict[tuple[str, tuple[str, ...]], str | None] = {}


def cut_out(text: str, names: tuple[str, ...]) -> tuple[str, list[Placeholder]]:
    """Return the masked command, with a HOLE for each placeholder and `{{input}}` undoubled, and the placeholders."""
    found: list[Placeholder] = []

    def replace(braces: re.Match[str]) -> str:
        spelling, name, start = braces[0], braces[2], braces.start()
        is_own = name in RESERVED or name in names
        path = name + braces[3] if is_own else _from_snakemake(name + braces[3], names)
        if braces[1]:
            return spelling[1:-1] if path or _near_miss(name, names) else spelling
        if start and text[start - 1] == "$":
            return spelling
        if path:
            key = spelling, is_own
            found.append(_parsed.get(key) or _parsed.setdefault(key, Placeholder(spelling, path, braces[4] or "")))
            return HOLE
        if (meant := _near_miss(name, names)) and not _in_variable(text[:start]):
            raise ValueError(
                f"{spelling} is no placeholder (did you mean {spelling.replace(name, meant, 1)}?); "
                f"if it is plain text, write {{{spelling}}}"
            )
        return spelling

    return _BRACES.sub(replace, text), found


def _from_snakemake(path: str, names: tuple[str, ...]) -> str | None:
    """Translate one of Snakemake's placeholders, if the task has a value for it."""
    path = path.replace("[", ".").replace("]", "")
    name, _, wildcard = path.partition(".")
    return wildcard if name == "wildcards" and wildcard in names else _SNAKEMAKE_NAMES.get(path)


def _near_miss(word: str, names: tuple[str, ...]) -> str | None:
    """The placeholder's name that `word` is a misspelling of, if any."""
    if (word, names) not in _meant:
        candidates = (
            name for name in (*names, *sorted(RESERVED - MAY_BE_WILDCARDS)) if len(name) >= 4 and _one_edit(word, name)
        )
        _meant[word, names] = next(candidates, None)
    return _meant[word, names]


def _one_edit(a: str, b: str) -> bool:
    """Whether one letter added, dropped or changed, or two neighbours swapped, makes one of the other."""
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def _in_variable(before: str) -> bool:
    """Whether this text ends inside `${...}`."""
    opened = []
    for brace in re.findall(r"\$?\{|\}", before):
        if brace != "}":
            opened.append(brace)
        elif opened:
            opened.pop()
    return "${" in opened
