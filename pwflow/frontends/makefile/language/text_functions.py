"""The functions whose results depend on their arguments alone."""

from __future__ import annotations

import re
from itertools import zip_longest

from pwflow.frontends.makefile.language.syntax import Function
from pwflow.frontends.makefile.text import SPACE, Pattern, parse_pattern


class Misuse(Exception):
    """An argument is not what the function takes."""


def _subst(old: str, new: str, text: str) -> str:
    return text.replace(old, new) if old else text + new


def _patsubst(old: str, new: str, text: str) -> str:
    pattern, replacement = parse_pattern(old), parse_pattern(new)
    if pattern[1] is not None:
        return _replace_fitting(pattern[0], pattern[1], replacement, text)
    whole = "%".join(part for part in replacement if part is not None)
    if not pattern[0]:
        return text + whole if not text or text[-1] in SPACE else text
    return re.sub(f"(?<![^{SPACE}]){re.escape(pattern[0])}(?![^{SPACE}])", lambda _: whole, text)


def substitute_endings(old: str, new: str, text: str) -> str:
    """What `$(name:old=new)` does to the variable's value."""
    before, after = parse_pattern(old)
    if after is None:
        return _replace_fitting("", before, ("", new), text)
    return _replace_fitting(before, after, parse_pattern(new), text)


def _replace_fitting(before: str, after: str, replacement: Pattern, text: str) -> str:
    head, tail = replacement
    start, cut = len(before), len(after)
    results = []
    for word in text.split():
        if not (word.endswith(after) and word.startswith(before) and len(word) >= start + cut):
            results.append(word)
        elif tail is not None:
            results.append(head + word[start : len(word) - cut] + tail)
        elif head:
            results.append(head)
    return " ".join(results)


def _filter(patterns: str, text: str, keep: bool = True) -> str:
    literals, wild = set(), []
    for before, after in map(parse_pattern, patterns.split()):
        if after is None:
            literals.add(before)
        else:
            wild.append((before, after, len(before) + len(after)))
    words = text.split()
    for before, after, least in wild:
        literals.update([w for w in words if w.endswith(after) and w.startswith(before) and len(w) >= least])
    return " ".join([word for word in words if (word in literals) is keep])


def _sort(text: str) -> str:
    words = sorted(set(text.split()))
    if not text.isascii():  # make puts first the words that begin beyond ASCII
        words.sort(key=lambda word: word[0].isascii())
    return " ".join(words)


def _number(text: str, which: str, function: str) -> int:
    digits = text.strip(SPACE)
    if not text or (digits and not (digits.isascii() and digits.isdigit())):
        raise Misuse(f"non-numeric {which} argument to '{function}' function: '{text}'")
    return int(digits.lstrip("0")[:18] or 0)


def _word(position: str, text: str) -> str:
    number = _number(position, "first", "word")
    if not number:
        raise Misuse("first argument to 'word' function must be greater than 0")
    return "".join(text.split(None, number)[number - 1 : number])


def _wordlist(first: str, last: str, text: str) -> str:
    start, end = _number(first, "first", "wordlist"), _number(last, "second", "wordlist")
    if not start:
        raise Misuse("invalid first argument to 'wordlist' function: '0'")
    # The blanks between the chosen words stay as they are.
    rest = "".join(text.split(None, start - 1)[start - 1 :]) if end >= start else ""
    beyond = "".join(rest.split(None, end - start + 1)[end - start + 1 :])
    return rest[: len(rest) - len(beyond)].rstrip(SPACE)


def _ending_at(word: str) -> int:
    dot = word.rfind(".")
    return dot if dot > word.rfind("/") else len(word)


def _suffix(text: str) -> str:
    return " ".join(filter(None, [word[_ending_at(word) :] for word in text.split()]))


def _join(heads: str, tails: str) -> str:
    return " ".join([head + tail for head, tail in zip_longest(heads.split(), tails.split(), fillvalue="")])


TEXT_FUNCTIONS = {
    name: Function(run, count, count, is_pure=True)
    for name, count, run in [
        ("subst", 3, _subst),
        ("patsubst", 3, _patsubst),
        ("strip", 1, lambda text: " ".join(text.split())),
        ("findstring", 2, lambda wanted, text: wanted if wanted in text else ""),
        ("filter", 2, _filter),
        ("filter-out", 2, lambda patterns, text: _filter(patterns, text, keep=False)),
        ("sort", 1, _sort),
        ("word", 2, _word),
        ("wordlist", 3, _wordlist),
        ("words", 1, lambda text: str(len(text.split()))),
        ("firstword", 1, lambda text: "".join(text.split(None, 1)[:1])),
        ("lastword", 1, lambda text: "".join(text.rsplit(None, 1)[-1:])),
        ("dir", 1, lambda text: " ".join([word[: word.rfind("/") + 1] or "./" for word in text.split()])),
        ("notdir", 1, lambda text: " ".join([word[word.rfind("/") + 1 :] for word in text.split()])),
        ("suffix", 1, _suffix),
        ("basename", 1, lambda text: " ".join([word[: _ending_at(word)] for word in text.split()])),
        ("addsuffix", 2, lambda suffix, text: " ".join([word + suffix for word in text.split()])),
        ("addprefix", 2, lambda prefix, text: " ".join([prefix + word for word in text.split()])),
        ("join", 2, _join),
    ]
}
