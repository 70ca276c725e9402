"""Path patterns such as `bam/{sample}.bam`: matching a path, filling in wildcards, and `expand`. No file is read.

`{name}` is one or more characters within a path segment, though never of a segment that is `.` or `..`.
`{name:regex}` is whatever the regex says. `{{` and `}}` are braces. Bad input raises ValueError.
"""

from __future__ import annotations

import os
import re
from itertools import islice, product, starmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from typing import Any

# One step through a regex: an escape, a character class, or any other character.
_ATOM = r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|."
# Holds unless the next character is in a segment that is `.` or `..`.
_NOT_DOTS = r"(?!\.(?:(?<![^/]\.)\.?|(?<=\.\.)(?<![^/]\.\.))(?![^/]))"
_BRACE = re.compile(r"\{\{|\}\}|\{(\w+)([:}])|[{}]")
_MOST_SPLITS = 1000

EXPANDED: list[tuple[Pattern, dict[str, list[str]]]] = []
"""Each call of `expand`, with its values. They decide where a path fits a rule in more than one way."""


class Pattern:
    """A parsed pattern. `literals` holds the text around the wildcards in `slots`, so it is longer by one."""

    __slots__ = ("text", "names", "literal_count", "prefix", "suffix", "literals", "slots", "regexes", "fill", "match")

    fill: Callable[[Mapping[str, str]], str]  # the path for these wildcards; KeyError if one is missing
    match: Callable[[str], dict[str, str] | None]  # the wildcards of a path that fits, else None

    def __init__(self, text: str) -> None:
        self.text = text
        self.literals, self.slots, self.regexes = _parse(text)
        self.names = tuple(dict.fromkeys(self.slots))
        self.literal_count = sum(map(len, self.literals))
        self.prefix, self.suffix = self.literals[0], self.literals[-1]
        # Both run once or more per task, so they are the quickest callable for this pattern, not general methods.
        literals = [literal.replace("%", "%%") for literal in self.literals]
        self.fill = _weave(literals, [f"%({name})s" for name in self.slots]).__mod__
        self.match = self._matcher() if self.regexes else self._first_match

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"

    def __reduce__(self) -> tuple[type[Pattern], tuple[str]]:
        return Pattern, (self.text,)

    def spell(self, name: str) -> str:
        """One wildcard as it is written in a pattern."""
        return f"{{{name}:{self.regexes[name]}}}" if name in self.regexes else f"{{{name}}}"

    def may_hold_slash(self, name: str) -> bool:
        """False only if this wildcard is sure to stay within one path segment."""
        for atom in re.findall(_ATOM, self.regexes.get(name, "")):
            if atom in (".", "/", r"\/", r"\D", r"\S", r"\W", r"\x", r"\u", r"\U", r"\N", r"\0"):
                return True
            if atom[0] == "[" and (atom == "[" or re.match(atom, "/")):
                return True
        return False

    def is_in_doubt(self, paths: Sequence[str]) -> bool:
        """Whether any of these paths, which all fit, can be split among the wildcards in more than one way."""
        if len(self.names) < 2:
            return False
        between = self.literals[1:-1]
        if all("/" in literal for literal in between) and sum(map(self.may_hold_slash, self.slots)) < 2:
            return False
        # If no value holds a character that starts a separator, each wildcard has to end at the next such character.
        own, text = "".join(self.literals), "".join(paths)
        if all(literal and text.count(literal[0]) == own.count(literal[0]) * len(paths) for literal in between):
            return False
        return any(len(self.splits(path)) > 1 for path in paths)

    def splits(self, path: str) -> list[dict[str, str]]:
        """The ways in which a path fits, starting with that of `match`."""
        first = self.match(path)
        if first is None:
            return []
        every = islice(self._splits_from(path, 0, len(self.prefix), {}), _MOST_SPLITS)
        return [first, *[split for split in every if split != first]]

    def _splits_from(self, path: str, index: int, start: int, known: dict[str, str]) -> Iterator[dict[str, str]]:
        name, literal, is_last = self.slots[index], self.literals[index + 1], index + 1 == len(self.slots)
        end = len(path) - len(literal) if is_last else path.rfind(literal, start)
        while end >= start:
            value, regex = path[start:end], self.regexes.get(name)
            fits = re.fullmatch(regex, value, re.DOTALL) if regex else value and "/" not in value
            if fits and known.get(name, value) == value:
                if is_last:
                    yield {**known, name: value}
                else:
                    yield from self._splits_from(path, index + 1, end + len(literal), {**known, name: value})
            end = -1 if is_last or end == start else path.rfind(literal, start, end + len(literal) - 1)

    def wildcards_of(self, path: str) -> dict[str, str] | None:
        """As `match`, for a path that is known to fit."""
        if len(self.slots) == 1:
            return {self.slots[0]: path[len(self.prefix) : -len(self.suffix) or None]}
        return self.match(path)

    def match_all(self, paths: list[str]) -> list[re.Match[str] | None]:
        """`fill` takes such a match in place of the wildcards."""
        return list(map(_compile(self._regex(), self.text).fullmatch, paths))

    def _first_match(self, path: str) -> dict[str, str] | None:
        # Compiling waits until now, since the patterns of inputs are only ever filled.
        self.match = self._matcher()
        return self.match(path)

    def _matcher(self) -> Callable[[str], dict[str, str] | None]:
        regex = _compile(self._regex(), self.text)
        fullmatch, names = regex.fullmatch, self.names
        if len(names) == 1:
            (only,) = names
            return lambda path: {only: found[1]} if (found := fullmatch(path)) else None
        if len(names) == regex.groups == 2:
            first, second = names
            return lambda path: {first: found[1], second: found[2]} if (found := fullmatch(path)) else None
        if len(names) == len(regex.groupindex):
            return lambda path: found.groupdict() if (found := fullmatch(path)) else None
        return lambda path: {name: found[name] for name in names} if (found := fullmatch(path)) else None

    def _regex(self) -> str:
        groups = []
        for index, name in enumerate(self.slots):
            body = _embeddable(self.regexes[name], self.text) if name in self.regexes else "[^/]+"
            group = f"(?P={name})" if name in self.slots[:index] else f"(?P<{name}>{body})"
            beside = self.literals[index].rpartition("/")[2] + self.literals[index + 1].partition("/")[0]
            groups.append(group if name in self.regexes or beside.strip(".") else _NOT_DOTS + group)
        return _weave([re.escape(literal) for literal in self.literals], groups)


def _weave(literals: list[str], between: list[str]) -> str:
    return literals[0] + "".join([item + literals[index] for index, item in enumerate(between, 1)])


def _parse(text: str) -> tuple[list[str], list[str], dict[str, str]]:
    literals, slots, at = [""], [], 0
    regexes: dict[str, str] = {}
    while brace := _BRACE.search(text, at):
        literals[-1] += text[at : brace.start()]
        at, name = brace.end(), brace[1]
        if brace[0] in ("{{", "}}"):
            literals[-1] += brace[0][0]
            continue
        if not name or not name.isidentifier():
            raise ValueError(
                f"the brace at character {brace.start() + 1} of the pattern {text!r} is not part of a wildcard; "
                "write {name} or {name:regex}, or double a brace that is part of the path"
            )
        if brace[2] == ":":
            end = _regex_end(text, at)
            if end == at:
                raise ValueError(f"the wildcard {name!r} has an empty regex in the pattern {text!r}")
            if regexes.setdefault(name, text[at:end]) != text[at:end]:
                raise ValueError(f"the wildcard {name!r} has two different regexes in the pattern {text!r}")
            at = end + 1
        slots.append(name)
        literals.append("")
    literals[-1] += text[at:]
    return literals, slots, regexes


def _regex_end(text: str, start: int) -> int:
    depth = 1
    for atom in re.compile(_ATOM).finditer(text, start):
        depth += (atom[0] == "{") - (atom[0] == "}")
        if not depth:
            return atom.start()
    raise ValueError(f"a wildcard is never closed in the pattern {text!r}")


def _compile(regex: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(regex, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"bad regex in the pattern {text!r}: {getattr(error, 'msg', error)}") from None


def _embeddable(regex: str, text: str) -> str:
    """The user's regex, changed so that it means inside a longer one what it means alone."""
    _compile(regex, text)
    flags = re.match(r"\(\?([aimsux]+)\)", regex)
    atoms = re.findall(_ATOM, regex[flags.end() :] if flags else regex)
    if any(re.fullmatch(r"\\[1-9]", atom) for atom in atoms):
        raise ValueError(f"groups cannot be referred to by number in the pattern {text!r}; use (?P<x>...) and (?P=x)")
    # A wildcard is matched whole anyway, and an anchor in the middle of a path would never hold.
    body = "".join(atom for atom in atoms if atom not in ("^", "$", r"\A", r"\Z"))
    return f"(?{flags[1]}:{body})" if flags else body


def escape(path: str) -> str:
    """The pattern that fits exactly this path."""
    return path.replace("{", "{{").replace("}", "}}")


def expand(
    pattern: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], rows: Any = None, /, **values: Any
) -> list[str]:
    """Fill each pattern from each of the rows, and with every combination of the values; the last varies fastest.

    A wildcard that is given no value stays in place, so that the result can be the input of a rule.
    """
    patterns = [Pattern(os.path.expanduser(text)) for text in _texts(pattern)]
    known = [name for each in patterns for name in each.names]
    for name in values:
        if patterns and name not in known:
            raise ValueError(_no_such_wildcard(name, patterns, known))
    choices = {name: _texts(value) for name, value in values.items()}
    of_rows = [{}] if rows is None else _from_rows(rows, [name for name in known if name not in values])
    return [path for each in patterns for row in of_rows for path in _combinations(each, {**row, **choices})]


def _from_rows(rows: Any, names: list[str]) -> list[dict[str, list[str]]]:
    """Each row's values for these wildcards. A row is a mapping, or has attributes as those of `match` do."""
    if isinstance(rows, dict):  # a table by its key
        rows = dict.values(rows)
    found = []
    for row in rows:
        fields = row._asdict() if hasattr(type(row), "_asdict") else row
        fields = fields if hasattr(type(fields), "keys") else getattr(row, "__dict__", None)
        if fields is None:
            raise ValueError(f"expand() takes rows that name their values, not {row!r}; or give a list as NAME=[...]")
        found.append({name: _texts(fields[name]) for name in names if name in fields})
        for name in names:
            if found[-1].get(name) == [""] or (name in found[0]) != (name in fields):
                raise ValueError(f"expand() needs a value for {{{name}}} in every row; see row {len(found)}, {row!r}")
        if names and not found[-1]:
            raise ValueError(f"expand() finds none of the wildcards {', '.join(names)} in the row {row!r}")
    return found


def _combinations(pattern: Pattern, choices: dict[str, list[str]]) -> Iterator[str]:
    given = [name for name in choices if name in pattern.names]
    for name in given:
        _check_values(pattern, name, choices[name])
    EXPANDED.append((pattern, choices))
    literals, columns = pattern.literals, [choices[name] for name in given]
    if len(given) < len(pattern.names):
        literals = [escape(literal) for literal in literals]
        columns = [[escape(value) for value in column] for column in columns]
    fields = [f"{{{given.index(name)}}}" if name in given else escape(pattern.spell(name)) for name in pattern.slots]
    return starmap(_weave([escape(literal) for literal in literals], fields).format, product(*columns))


def _check_values(pattern: Pattern, name: str, values: list[str]) -> None:
    if name in pattern.regexes:
        regex = _compile(pattern.regexes[name], pattern.text)
        for value in values:
            if not regex.fullmatch(value):
                raise ValueError(
                    f"expand() got {value!r} for {pattern.spell(name)}, which does not match it: after the colon comes "
                    f"a regex, not a format; format the values first, and write {{{name}}}"
                )


def _texts(value: Any) -> list[str]:
    if isinstance(value, (str, bytes, os.PathLike)) and not isinstance(value, list):
        return [os.fsdecode(value)]
    try:
        items = iter(value)
    except TypeError:
        return [str(value)]
    values = list(items)
    if set(map(type, values)) <= {str, int, float}:
        texts = list(map(str, values))
    else:
        texts = [text for item in values for text in _texts(item)]
    # The order of a set differs from run to run, and a changed list of inputs would rerun the task.
    return sorted(texts) if isinstance(value, (set, frozenset)) else texts


def _no_such_wildcard(name: str, patterns: list[Pattern], known: list[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, known, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return (
        f"expand() got values for {name!r}, which is no wildcard of {', '.join(repr(p.text) for p in patterns)}{hint}"
    )
