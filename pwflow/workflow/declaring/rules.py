"""Rules, indexed so that a path is tried only against the patterns that end as it does."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

from pwflow.graph.locations import folder_of
from pwflow.graph.paths import key_of
from pwflow.remote.patterns import Pattern
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.entries import LONG_LIST

Fits = tuple[list[str], list[Any]]
"""Keys, and the wildcards of each."""


class Rule:
    """Raises ValueError for outputs that cannot be one task's."""

    def __init__(self, declaration: Declaration, root: str) -> None:
        self.declaration = declaration
        self.outputs = [Pattern(text) for text in declaration.output]
        self.names = self.outputs[0].names
        if any(set(output.names) != set(self.names) for output in self.outputs):
            raise ValueError("all outputs of a rule must have the same wildcards")
        self.keys = [_for_keys(output, root) for output in self.outputs]
        properties = declaration.properties
        self.computes_inputs = not all(type(entry) in (str, Pattern) for entry in declaration.input)
        self.is_plain = (
            len(self.outputs) == 1
            and self.keys[0] is self.outputs[0]
            and not (properties.needs or properties.after)
            and not self.computes_inputs
            and len(declaration.input) <= LONG_LIST
        )
        """It makes one file, under the name that is asked for, from nothing but a few paths."""

    def may_write_in(self, folder: str) -> bool:
        """False only if no output can lie in this folder, which is a key and a slash."""
        for output, pattern in zip(self.outputs, self.keys, strict=True):
            if folder.startswith(folder_of(pattern.prefix)):
                if any(map(pattern.may_hold_slash, pattern.names)):
                    return True
                depth = "".join(pattern.literals).count("/")
                is_directory = output.text.endswith("/")
                if folder.count("/") == depth or (is_directory and folder.count("/") > depth):
                    if folder.startswith("/") == pattern.prefix.startswith("/"):
                        return True
        return False

    def fill_outputs(self, wildcards: dict[str, str]) -> tuple[str, ...]:
        return tuple([pattern.fill(wildcards) for pattern in self.outputs])

    def fill_inputs(self, wildcards: dict[str, str]) -> tuple[str, ...]:
        """For a rule that does not compute them."""
        entries = self.declaration.input
        if len(entries) == 1:
            return entries if type(entries[0]) is str else (entries[0].fill(wildcards),)
        return tuple([entry if type(entry) is str else entry.fill(wildcards) for entry in entries])

    def fill_all_inputs(self, wildcards: list[dict[str, str]]) -> Iterable[tuple[str, ...]]:
        """`fill_inputs` for many tasks."""
        entries = self.declaration.input
        columns = [[entry] * len(wildcards) if type(entry) is str else map(entry.fill, wildcards) for entry in entries]
        return zip(*columns, strict=True) if columns else [()] * len(wildcards)


def _for_keys(pattern: Pattern, root: str) -> Pattern:
    """The pattern that the keys of its paths fit."""
    slots = [f"\0{index}\0" for index in range(len(pattern.slots))]
    path = "".join(literal + slot for literal, slot in zip(pattern.literals, [*slots, ""], strict=True))
    text = key_of(path, root).replace("{", "{{").replace("}", "}}")
    for slot, name in zip(slots, pattern.slots, strict=True):
        text = text.replace(slot, pattern.spell(name))
    return pattern if text == pattern.text else Pattern(text)


class RuleIndex:
    def __init__(self) -> None:
        self.all: list[Rule] = []
        self.directories: list[tuple[Pattern, Rule]] = []
        self._by_ending: dict[str, list[tuple[Pattern, Rule]]] = {}
        self._any_ending: list[tuple[Pattern, Rule]] = []

    def copy(self) -> RuleIndex:
        other = RuleIndex()
        for rule in self.all:
            other.add(rule)
        return other

    def add(self, rule: Rule) -> None:
        self.all.append(rule)
        for output, pattern in zip(rule.outputs, rule.keys, strict=True):
            _, dot, ending = pattern.suffix.rpartition(".")
            if dot:
                lists = [self._by_ending.setdefault(ending, list(self._any_ending))]
            else:
                lists = [self._any_ending, *self._by_ending.values()]
            if output.text.endswith("/"):
                lists.append(self.directories)
            for candidates in lists:
                candidates.append((pattern, rule))
                candidates.sort(key=lambda candidate: -candidate[0].literal_count)

    def matches(self, key: str) -> list[tuple[Pattern, Rule, dict[str, str]]]:
        """The rules that fit, the most specific first."""
        found = []
        for pattern, rule in self._by_ending.get(key.rpartition(".")[2], self._any_ending):
            if key.startswith(pattern.prefix) and (wildcards := pattern.match(key)) is not None:
                found.append((pattern, rule, wildcards))
        return found

    def sort_out(self, keys: list[str]) -> tuple[dict[Rule, Fits], list[str]] | None:
        """For each rule the keys that it fits, and then the keys that no rule fits.

        None if a key fits two rules, or one in two ways.
        """
        fits: dict[Rule, Fits] = {}
        unfit: list[str] = []
        for candidates, group in self._by_candidates(keys):
            taken: set[str] = set()
            text = "\0" + "\0".join(group)
            for pattern, rule in candidates:
                found = pattern.match_all(group) if "\0" + pattern.prefix in text else []
                if found.count(None) < len(found):
                    fitting = [key for key, wildcards in zip(group, found, strict=True) if wildcards is not None]
                    if not taken.isdisjoint(fitting) or pattern.is_in_doubt(fitting):
                        return None
                    taken.update(fitting)
                    its_keys, its_wildcards = fits.setdefault(rule, ([], []))
                    its_keys += fitting
                    its_wildcards += [wildcards for wildcards in found if wildcards is not None]
            if len(taken) < len(group):
                unfit += filterfalse(taken.__contains__, group)
        return fits, unfit

    def _by_candidates(self, keys: list[str]) -> list[tuple[list[tuple[Pattern, Rule]], list[str]]]:
        if not self._by_ending:
            return [(self._any_ending, keys)]
        groups: dict[Any, list[str]] = {}
        for key in keys:
            ending = key.rpartition(".")[2]
            groups.setdefault(ending if ending in self._by_ending else None, []).append(key)
        return [(self._by_ending.get(ending, self._any_ending), group) for ending, group in groups.items()]

    def has_closer_fit(self, key: str, declaration: Declaration) -> bool:
        """Whether another rule comes before this one for the path."""
        matches = self.matches(key)
        return len(matches) > 1 and matches[0][1].declaration is not declaration
