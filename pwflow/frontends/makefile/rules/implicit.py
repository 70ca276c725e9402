"""Searches for a pattern rule, or a chain of them, for a target that has no recipe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from pwflow.frontends.makefile.language.expansion import Expander, Scope
from pwflow.frontends.makefile.names import is_wild, matching_paths, split_member
from pwflow.frontends.makefile.rules.database import NORMAL, ORDER_ONLY, PatternRule, RuleDatabase, Target, parse_needs
from pwflow.frontends.makefile.rules.files import FileFinder
from pwflow.frontends.makefile.rules.scopes import AutomaticVariables, TargetScopes
from pwflow.frontends.makefile.text import SPACE, after_reference

_Candidate = tuple[PatternRule, tuple[str, str]]
"""A rule with one of its target patterns."""

_LONGEST_CHAIN = 6
_MOST_ENDINGS = 100
"""The number of file endings that are told apart. Further ones, such as `.0001` and `.0002`, count as one."""
_FIRST_STAND_IN = 0x100
"""The characters from here on stand in for parts of folders. No name has them, since names are held as bytes."""

_Shortlist = tuple[list[_Candidate], list[_Candidate]]


_ANYTHING = ("", "")


class _Fit(NamedTuple):
    """A target pattern that matches a name."""

    rule: PatternRule
    pattern: tuple[str, str]
    folder: str
    """The name's folder, if the pattern names none."""
    stem: str


class _Match(NamedTuple):
    """A rule that applies to a name, with its prerequisites."""

    fit: _Fit
    needs: list[tuple[str, int]]
    chains: dict[str, _Match]
    """How to make the prerequisites that do not exist."""


class ImplicitSearch:
    """make's search for implicit rules, among those that the `RuleFilter` has not ruled out."""

    def __init__(self, database: RuleDatabase, files: FileFinder, scopes: TargetScopes, expander: Expander) -> None:
        self._database = database
        self._files = files
        self._scopes = scopes
        self._expander = expander
        self._filter = RuleFilter(database, files)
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
            fitting = promising = self._filter.candidates
        else:
            fitting, promising = self._filter.for_name(name)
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
        """Expand the prerequisites word by word, so that a `$(shell)` after one that cannot be had is not run."""
        automatic = AutomaticVariables(self._database, target)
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
                need.secondary |= need.is_target  # a file that is another target's sibling is kept
                self._filter.note_new(need.name)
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
                    self._filter.note_new(sibling.name)
                    sibling.precious |= self._is_precious(other)
                    target.siblings.append(sibling)

    def _is_precious(self, pattern: tuple[str, str]) -> bool:
        named = self._database.targets.get("%".join(pattern))
        return named is not None and named.precious


def _fits(candidates: list[_Candidate], name: str) -> list[_Fit]:
    cut = 0 if name[-1] == ")" else name.rfind("/") + 1
    fits = []
    for rule, pattern in candidates:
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


class _FolderGroup:
    """Folders that the rules cannot tell apart, such as one for each sample. They share their answers."""

    def __init__(self) -> None:
        self.present: set[tuple[str, str]] = set()
        """The shapes that one of the folders has been seen to have."""
        self.absent: dict[str, list[str]] = {}
        """The shapes, by their heads, on whose absence the answers rest."""
        self.obtainable: dict[tuple[str, str], bool] = {}
        self.shortlists: dict[str, _Shortlist] = {}
        self.stand_ins: dict[int, str] = {}
        """The part that each stand-in replaces, in the folder that was last asked about."""
        self.recipes_run = 0


class RuleFilter:
    """Rules out pattern rules for a whole folder at once. It may keep a rule in vain, but never drops one that applies.

    The built-in rules ask some three hundred questions about each source file: is there a `NAME.c`, a `RCS/NAME.y,v`?
    Here they are asked about a *shape*, which is all names with one head and one tail. The answer serves every file of
    that shape, and other folders as long as they lack what this one lacks.
    """

    _group: _FolderGroup

    def __init__(self, database: RuleDatabase, files: FileFinder) -> None:
        self._database = database
        self._files = files
        self.candidates: list[_Candidate] = [
            (rule, pattern)
            for rule in database.pattern_rules.values()
            if rule.recipe or not (rule.needs or rule.deferred)  # the others only cancel a rule
            for pattern in rule.targets
        ]
        heads = {before for _, (before, after) in self.candidates if "/" in before + after}
        self._named_folders = "\n".join(heads)
        self._named_starts = tuple({head[at:] for head in heads for at in range(head.rfind("/") + 1, len(head))})
        self._terminal_needs = [
            (rule, "/" + need.partition("%")[0], need.partition("%")[2])
            for rule, _ in self.candidates
            for need, _ in (rule.needs if rule.terminal else ())
            if "%" in need
        ]
        self._always_tried: set[PatternRule] = set()
        self._by_kind: dict[tuple[str, str], _Shortlist] = {}
        self._groups: dict[str, _FolderGroup] = {}
        self._links: dict[str, list[_Candidate]] = {}
        self._endings: set[str] = set()
        self._names: dict[str, str] = {}
        self._recipes_run = 0

    def for_name(self, name: str) -> _Shortlist:
        """The candidates that may fit the name, and those of them that may also find their prerequisites."""
        cut = name.rfind("/") + 1
        dot = name.rfind(".", cut)
        kind = name[:cut], name[dot:] if dot >= 0 else ""
        found = self._by_kind.get(kind)
        if found is None:
            found = self._by_kind[kind] = self._shortlist(*kind)
        return found

    def note_new(self, name: str) -> None:
        """Note a name that a search has added. That matters only to terminal rules, as the others count on chains."""
        for rule, before, after in self._terminal_needs:
            if name.endswith(after) and before in "/" + name and rule not in self._always_tried:
                self._always_tried.add(rule)
                self._by_kind.clear()
                self._groups.clear()

    def _shortlist(self, folder: str, tail: str) -> _Shortlist:
        if len(self._endings) < _MOST_ENDINGS:
            self._endings.add(tail)
        tail = tail if tail in self._endings else ""
        if self._recipes_run != self._files.recipes_run:  # a recipe may have left files that no rule names
            self._recipes_run = self._files.recipes_run
            self._names.clear()
        head = self._select_group(folder)
        shortlists = self._group.shortlists
        if tail not in shortlists:
            fitting = [candidate for candidate in self.candidates if _stem_shape(candidate[1], head, tail)]
            shortlists[tail] = (
                fitting,
                [candidate for candidate in fitting if self._may_apply(candidate, head, tail, 0)],
            )
        return shortlists[tail]

    def _select_group(self, folder: str) -> str:
        """Make the folder's group current. Returns the folder with a stand-in for each part that no rule names."""
        parts, stand_ins = folder.split("/"), {}
        for index, part in enumerate(parts):
            if part and part + "/" not in self._named_folders and not part.startswith(self._named_starts):
                stand_ins[_FIRST_STAND_IN + index], parts[index] = part, chr(_FIRST_STAND_IN + index)
        head = "/".join(parts)
        group = self._group = self._groups.get(head) or self._groups.setdefault(head, _FolderGroup())
        if (group.stand_ins, group.recipes_run) != (stand_ins, self._recipes_run):
            group.stand_ins, group.recipes_run = stand_ins, self._recipes_run
            found = [(start, tail) for start, tails in group.absent.items() for tail in self._existing(start, tails)]
            if found:
                group.present.update(found)
                group.absent, group.obtainable, group.shortlists = {}, {}, {}
        return head

    def _may_apply(self, candidate: _Candidate, head: str, tail: str, depth: int) -> bool:
        rule, pattern = candidate
        shape = _stem_shape(pattern, head, tail)
        if shape is None or rule.recipe is None:
            return False
        folder, stem_head, stem_tail = shape
        if "/" in pattern[1] or "/" in pattern[0].removeprefix(head) or rule in self._always_tried:
            return True
        for need, _ in rule.needs:
            before, percent, after = need.partition("%")
            need_head, need_tail = folder + before + stem_head, stem_tail + after
            if percent and not is_wild(need) and not self._may_exist(need_head, need_tail):
                if rule.terminal or not self._may_be_made(need_head, need_tail, depth + 1):
                    return False
        return True

    def _may_be_made(self, head: str, tail: str, depth: int) -> bool:
        obtainable = self._group.obtainable
        if (head, tail) not in obtainable:
            obtainable[head, tail] = True  # for a chain that comes back to this shape
            obtainable[head, tail] = depth > _LONGEST_CHAIN or any(
                self._may_apply(candidate, head, tail, depth) for candidate in self._links_for(tail)
            )
        return obtainable[head, tail]

    def _links_for(self, tail: str) -> list[_Candidate]:
        """The candidates that can stand inside a chain, for names that end so."""
        if tail not in self._links:
            self._links[tail] = [
                (rule, pattern)
                for rule, pattern in self.candidates
                if (tail.endswith(pattern[1]) or pattern[1].endswith(tail)) and (rule.terminal or pattern != ("", ""))
            ]
        return self._links[tail]

    def _may_exist(self, head: str, tail: str) -> bool:
        group = self._group
        if "/" in tail or tail.endswith(")") or (head, tail) in group.present or self._existing(head, [tail]):
            return True
        group.absent.setdefault(head, []).append(tail)
        return False

    def _existing(self, head: str, tails: list[str]) -> list[str]:
        """The tails with which a name may exist, in the folder that was last asked about."""
        head, found = head.translate(self._group.stand_ins), []
        for start in (head, *(f"{folder.rstrip('/')}/{head}" for folder in self._files.search_folders)):
            cut = start.rfind("/") + 1
            names = self._names_in(start[:cut])
            if "\n" + start[cut:] in names:
                found += [tail for tail in tails if tail + "\n" in names]
        return found

    def _names_in(self, folder: str) -> str:
        """The folder's names on disk and in the makefiles, each between two newlines."""
        if folder not in self._names:
            names = [*self._files.listing(folder, keep=False), *self._mentioned.get(folder.removeprefix("./"), ())]
            self._names[folder] = "\n" + "\n".join(names) + "\n" if names else ""
        return self._names[folder]

    @cached_property
    def _mentioned(self) -> dict[str, list[str]]:
        suffixes = {suffix.name for suffix, _ in self._database.enter(".SUFFIXES").edges}
        by_folder: dict[str, list[str]] = {}
        for name, target in self._database.targets.items():
            if name not in suffixes and not (target.recipe and target.recipe.place is None and not target.label):
                cut = name.rfind("/") + 1
                by_folder.setdefault(name[:cut], []).append(name[cut:])
        return by_folder


def _stem_shape(pattern: tuple[str, str], head: str, tail: str) -> tuple[str, str, str] | None:
    """If names of this shape can match: the folder that goes before prerequisites, and the stem's head and tail."""
    before, after = pattern
    folder = "" if "/" in before + after else head[: head.rfind("/") + 1]
    head = head[len(folder) :]
    if not (head.startswith(before) or before.startswith(head)) or not (tail.endswith(after) or after.endswith(tail)):
        return None
    # In a short name, the pattern's start may reach into the tail, and its end into the head.
    head_end = len(head) - _overlap(head, after[: max(0, len(after) - len(tail))])
    tail_start = _overlap(before[len(head) :], tail)
    return folder, head[len(before) : head_end], tail[tail_start : max(0, len(tail) - len(after))]


def _overlap(left: str, right: str) -> int:
    return next(size for size in range(min(len(left), len(right)), -1, -1) if left.endswith(right[:size]))
