"""The search for a pattern rule, or a chain of them, for a target that has no recipe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pwflow.makefile.archives import split_member
from pwflow.makefile.language.expansion import Expander
from pwflow.makefile.language.variables import Scope
from pwflow.makefile.rules.database import Database, parse_needs
from pwflow.makefile.rules.files import Files
from pwflow.makefile.rules.prospects import Option, Prospects
from pwflow.makefile.rules.scopes import Automatic, Scopes
from pwflow.makefile.rules.targets import NORMAL, ORDER_ONLY, PatternRule, Target
from pwflow.makefile.text import SPACE, after_reference
from pwflow.makefile.wildcards import is_wild, matching_paths

_ANYTHING = ("", "")


class _Fit(NamedTuple):
    rule: PatternRule
    pattern: tuple[str, str]
    folder: str
    """The name's folder, if the pattern names none."""
    stem: str


class _Match(NamedTuple):
    fit: _Fit
    needs: list[tuple[str, int]]
    chains: dict[str, _Match]
    """How to make the prerequisites that do not exist."""


class Search:
    def __init__(self, database: Database, files: Files, scopes: Scopes, expander: Expander) -> None:
        self._database = database
        self._files = files
        self._scopes = scopes
        self._expander = expander
        self._prospects = Prospects(database, files)
        self._impossible: set[str] = set()

    def find_recipe(self, target: Target) -> None:
        target.searched = True
        name = target.name
        match = self._match(target, name, chained=False)
        if match is None and name[-1] == ")" and (member := split_member(name)):
            match = self._match(target, f"({member[1]})", chained=False)
        if match:
            self._apply(target, match)

    def _match(self, target: Target, name: str, chained: bool) -> _Match | None:
        if name[-1] == ")":
            fitting = promising = self._prospects.options
        else:
            fitting, promising = self._prospects.for_name(name)
        if not promising:
            return None
        fits = _fits(promising, name)
        if any(_ANYTHING in fit.rule.targets and not fit.rule.terminal for fit in fits):
            if chained or any(fit.pattern != _ANYTHING for fit in _fits(fitting, name)):
                fits = [fit for fit in fits if fit.rule.terminal or _ANYTHING not in fit.rule.targets]
        if len(fits) > 1:
            fits.sort(key=lambda fit: len(fit.folder) + len(fit.stem))
        for may_chain in (False, True):
            for fit in fits:
                if fit.rule.recipe and not (may_chain and fit.rule.terminal):
                    if match := self._try(target, fit, may_chain):
                        return match
        return None

    def _try(self, target: Target, fit: _Fit, may_chain: bool) -> _Match | None:
        match = _Match(fit, [], {})
        files = self._files
        for name, kind in self._needs(target, fit):
            match.needs.append((name, kind))
            if name in self._impossible:
                return None
            if name in self._database.targets or files.exists(name) or files.search(name):
                continue
            if not may_chain:
                return None
            link = Target(name)
            link.parent = target
            fit.rule.in_use = True
            try:
                chain = self._match(link, name, chained=True)
            finally:
                fit.rule.in_use = False
            if chain is None:
                self._impossible.add(name)
                return None
            match.chains[name] = chain
        return match

    def _needs(self, target: Target, fit: _Fit) -> Iterable[tuple[str, int]]:
        if fit.rule.deferred is not None:
            return self._expand_again(target, fit, fit.rule.deferred)
        needs = []
        for text, kind in fit.rule.needs:
            name = fit.folder + text.replace("%", fit.stem, 1) if "%" in text else text
            needs += [(path, kind) for path in matching_paths(name) or [name]] if is_wild(text) else [(name, kind)]
        return needs

    def _expand_again(self, target: Target, fit: _Fit, text: str) -> Iterator[tuple[str, int]]:
        """Word by word, so that a `$(shell)` after a prerequisite that cannot be had is not run."""
        automatic = Automatic(self._database, target)
        automatic.stem = fit.folder + fit.stem
        scope = Scope(automatic, self._scopes.of(target))
        kind = NORMAL
        for word in _words_with_references(text):
            folder = fit.folder if "%" in word else ""
            word = word.replace("%", "$(*F)" if fit.folder else "$*", 1)
            expanded = self._expander.expand_in(scope, word, None)
            yield from [(folder + name, max(kind, its_kind)) for name, its_kind in parse_needs(expanded)]
            if "|" in expanded:
                kind = ORDER_ONLY

    def _apply(self, target: Target, match: _Match) -> None:
        database, (rule, pattern, folder, stem) = self._database, match.fit
        edges = database.edges_to(match.needs)
        for need, _ in edges:
            if chain := match.chains.pop(need.name, None):
                need.intermediate = need.searched = True
                need.secondary |= need.is_target  # as another's sibling, it is kept
                self._prospects.note_new(need.name)
                self._apply(need, chain)
            elif rule.terminal:
                need.searched = True
        target.edges = edges + target.edges
        if database.extra_edges and not target.is_target:
            database.add_extra_edges(target)
        target.recipe, target.stem, target.label = rule.recipe, folder + stem, "%".join(pattern)
        target.is_target = True
        target.precious |= self._is_precious(pattern)
        if len(rule.targets) > 1:
            target.siblings = []
            for other in rule.targets:
                if other != pattern:
                    sibling = database.enter(folder + other[0] + stem + other[1])
                    sibling.is_target = True
                    self._prospects.note_new(sibling.name)
                    sibling.precious |= self._is_precious(other)
                    target.siblings.append(sibling)

    def _is_precious(self, pattern: tuple[str, str]) -> bool:
        named = self._database.targets.get("%".join(pattern))
        return named is not None and named.precious


def _fits(options: list[Option], name: str) -> list[_Fit]:
    cut = 0 if name[-1] == ")" else name.rfind("/") + 1
    fits = []
    for rule, pattern in options:
        before, after = pattern
        start = 0 if "/" in before or "/" in after else cut
        end = len(name) - len(after)
        if name.endswith(after) and name.startswith(before, start) and not rule.in_use:
            if end - len(before) >= max(start, 1):
                fits.append(_Fit(rule, pattern, name[:start], name[start + len(before) : end]))
    return fits


def _words_with_references(text: str) -> list[str]:
    words, start, at = [], 0, 0
    while at <= len(text):
        if at == len(text) or text[at] in SPACE + "|":
            words += [text[start:at], text[at : at + 1].strip(SPACE)]
            start = at + 1
        at = min(after_reference(text, at), len(text)) if text[at : at + 1] == "$" else at + 1
    return [word for word in words if word]
