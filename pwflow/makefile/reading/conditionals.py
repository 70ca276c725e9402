"""`ifeq`, `ifdef` and their kin, within one makefile or one `$(eval)`."""

from __future__ import annotations

from pwflow.makefile.language.expansion import Expander
from pwflow.makefile.reading.lines import first_word
from pwflow.makefile.text import BLANK, SPACE
from pwflow.makefile.voice import Stop

_TESTS = ("ifdef", "ifndef", "ifeq", "ifneq")
KEYWORDS = (*_TESTS, "else", "endif")
_TAKING, _SEEKING, _PAST = range(3)


class _Malformed(Exception):
    pass


class Conditionals:
    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        self._states: list[int] = []
        self._has_else: list[bool] = []
        self.is_skipping = False

    @property
    def is_open(self) -> bool:
        return bool(self._states)

    def obey(self, keyword: str, rest: str) -> None:
        try:
            if keyword in _TESTS:
                self._states.append(_PAST if self.is_skipping else self._test(keyword, rest))
                self._has_else.append(False)
            elif not self._states:
                raise Stop(f"extraneous '{keyword}'", self._expander.place)
            elif keyword == "else":
                self._else(rest)
            else:
                self._nothing_after(keyword, rest)
                del self._states[-1], self._has_else[-1]
        except _Malformed:
            raise Stop("invalid syntax in conditional", self._expander.place) from None
        self.is_skipping = bool(self._states) and self._states[-1] != _TAKING

    def _else(self, rest: str) -> None:
        if self._has_else[-1]:
            raise Stop("only one 'else' per conditional", self._expander.place)
        keyword, condition = first_word(rest)
        self._has_else[-1] = not rest
        state = self._states[-1] = _TAKING if self._states[-1] == _SEEKING else _PAST
        if keyword not in _TESTS:
            self._nothing_after("else", rest)
        elif state == _TAKING:
            self._states[-1] = self._test(keyword, condition)

    def _nothing_after(self, keyword: str, rest: str) -> None:
        if rest.strip(SPACE):
            self._expander.voice.complain(f"extraneous text after '{keyword}' directive", self._expander.place)

    def _test(self, keyword: str, text: str) -> int:
        expander = self._expander
        if keyword.endswith("def"):
            name = expander.expand(text).rstrip(SPACE)
            if any(blank in name for blank in SPACE):
                raise _Malformed
            variable = expander.lookup(name)
            holds = bool(variable and variable.value)
        else:
            left, right, rest = _in_brackets(text) if text.startswith("(") else _in_quotes(text)
            left = expander.expand(left)
            self._nothing_after(keyword, rest)
            holds = left == expander.expand(right)
        return _TAKING if holds != keyword.startswith("ifn") else _SEEKING


def _in_brackets(text: str) -> tuple[str, str, str]:
    comma = _outside_brackets(text, ",", 1)
    end = _outside_brackets(text, ")", comma + 1)
    return text[1:comma].rstrip(BLANK), text[comma + 1 : end].lstrip(SPACE), text[end + 1 :]


def _outside_brackets(text: str, wanted: str, start: int) -> int:
    at = text.find(wanted, start)
    while at >= 0 and text.count("(", start, at) > text.count(")", start, at):
        at = text.find(wanted, at + 1)
    if at < 0:
        raise _Malformed
    return at


def _in_quotes(text: str) -> tuple[str, str, str]:
    sides = []
    for _ in range(2):
        if not text.startswith(("'", '"')) or text[0] not in text[1:]:
            raise _Malformed
        side, _quote, text = text[1:].partition(text[0])
        sides.append(side)
        text = text.lstrip(SPACE)
    return sides[0], sides[1], text
