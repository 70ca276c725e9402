"""The search for a pattern rule, or a chain of them, for a target that has no recipe."""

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

# Rules out pattern rules for a whole folder at once.
#
# The built-in rules ask some three hundred questions about each source file: is there a `NAME.c`, a `RCS/NAME.y,v`?
# Here they are asked about a *shape*, all names with one head and one tail, and the answer serves every file of that
# shape, and other folders as long as they lack what this one lacks. It errs only towards "perhaps".


Option = tuple[PatternRule, tuple[str, str]]
"""A rule with one of its target patterns."""

_LONGEST_CHAIN = 6
_MOST_ENDINGS = 100
"""Further ones, such as `.0001` and `.0002`, are all taken for one."""
_FIRST_STAND_IN = 0x100
"""No name has these characters, since names are held as bytes."""

_Verdict = tuple[list[Option], list[Option]]


class _FolderGroup:
    """Folders that the rules cannot tell apart, such as one for each sample. They share their answers."""

    def __init__(self) -> None:
        self.present: set[tuple[str, str]] = set()
        """The shapes that one of them has been seen to have."""
        self.absent: dict[str, list[str]] = {}
        """The shapes, by their heads, on whose absence the answers rest."""
        self.obtainable: dict[tuple[str, str], bool] = {}
        self.verdicts: dict[str, _Verdict] = {}
        self.stand_ins: dict[int, str] = {}
        """For the folder that was last asked about: what each stands for."""
        self.recipes_run = 0


class RuleFilter:
    _group: _FolderGroup

    def __init__(self, database: RuleDatabase, files: FileFinder) -> None:
        self._database = database
        self._files = files
        self.options: list[Option] = [
            (rule, pattern)
            for rule in database.pattern_rules.values()
            if rule.recipe or not (rule.needs or rule.deferred)  # the others only cancel a rule
            for pattern in rule.targets
        ]
        heads = {before for _, (before, after) in self.options if "/" in before + after}
        self._named_folders = "\n".join(heads)
        self._named_starts = tuple({head[at:] for head in heads for at in range(head.rfind("/") + 1, len(head))})
        self._terminal_needs = [
            (rule, "/" + need.partition("%")[0], need.partition("%")[2])
            for rule, _ in self.options
            for need, _ in (rule.needs if rule.terminal else ())
            if "%" in need
        ]
        self._always_tried: set[PatternRule] = set()
        self._by_kind: dict[tuple[str, str], _Verdict] = {}
        self._groups: dict[str, _FolderGroup] = {}
        self._links: dict[str, list[Option]] = {}
        self._endings: set[str] = set()
        self._names: dict[str, str] = {}
        self._recipes_run = 0

    def for_name(self, name: str) -> _Verdict:
        """The options that may fit the name, and those of them that may also find their prerequisites."""
        cut = name.rfind("/") + 1
        dot = name.rfind(".", cut)
        kind = name[:cut], name[dot:] if dot >= 0 else ""
        found = self._by_kind.get(kind)
        if found is None:
            found = self._by_kind[kind] = self._judge(*kind)
        return found

    def note_new(self, name: str) -> None:
        """A search has entered it. Only for a terminal rule is that news: the others reckon with what can be made."""
        for rule, before, after in self._terminal_needs:
            if name.endswith(after) and before in "/" + name and rule not in self._always_tried:
                self._always_tried.add(rule)
                self._by_kind.clear()
                self._groups.clear()

    def _judge(self, folder: str, tail: str) -> _Verdict:
        if len(self._endings) < _MOST_ENDINGS:
            self._endings.add(tail)
        tail = tail if tail in self._endings else ""
        if self._recipes_run != self._files.recipes_run:  # one may have left files that no rule names
            self._recipes_run = self._files.recipes_run
            self._names.clear()
        head = self._turn_to(folder)
        verdicts = self._group.verdicts
        if tail not in verdicts:
            fitting = [option for option in self.options if _stem_shape(option[1], head, tail)]
            verdicts[tail] = fitting, [option for option in fitting if self._may_apply(option, head, tail, 0)]
        return verdicts[tail]

    def _turn_to(self, folder: str) -> str:
        """Returns it with a stand-in for each part that no rule names, and makes its family's answers hold for it."""
        parts, stand_ins = folder.split("/"), {}
        for index, part in enumerate(parts):
            if part and part + "/" not in self._named_folders and not part.startswith(self._named_starts):
                stand_ins[_FIRST_STAND_IN + index], parts[index] = part, chr(_FIRST_STAND_IN + index)
        head = "/".join(parts)
        family = self._group = self._groups.get(head) or self._groups.setdefault(head, _FolderGroup())
        if (family.stand_ins, family.recipes_run) != (stand_ins, self._recipes_run):
            family.stand_ins, family.recipes_run = stand_ins, self._recipes_run
            found = [(start, tail) for start, tails in family.absent.items() for tail in self._existing(start, tails)]
            if found:
                family.present.update(found)
                family.absent, family.obtainable, family.verdicts = {}, {}, {}
        return head

    def _may_apply(self, option: Option, head: str, tail: str, depth: int) -> bool:
        rule, pattern = option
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
                self._may_apply(option, head, tail, depth) for option in self._links_for(tail)
            )
        return obtainable[head, tail]

    def _links_for(self, tail: str) -> list[Option]:
        """The options that can stand inside a chain, for names that end so."""
        if tail not in self._links:
            self._links[tail] = [
                (rule, pattern)
                for rule, pattern in self.options
                if (tail.endswith(pattern[1]) or pattern[1].endswith(tail)) and (rule.terminal or pattern != ("", ""))
            ]
        return self._links[tail]

    def _may_exist(self, head: str, tail: str) -> bool:
        family = self._group
        if "/" in tail or tail.endswith(")") or (head, tail) in family.present or self._existing(head, [tail]):
            return True
        family.absent.setdefault(head, []).append(tail)
        return False

    def _existing(self, head: str, tails: list[str]) -> list[str]:
        """Those of the tails with which a name may exist, in the folder that was last asked about."""
        head, found = head.translate(self._group.stand_ins), []
        for start in (head, *(f"{folder.rstrip('/')}/{head}" for folder in self._files.search_folders)):
            cut = start.rfind("/") + 1
            names = self._names_in(start[:cut])
            if "\n" + start[cut:] in names:
                found += [tail for tail in tails if tail + "\n" in names]
        return found

    def _names_in(self, folder: str) -> str:
        """Those on disk and those in the makefiles, each between two newlines."""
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
    """If names of this shape can fit: the folder that goes before prerequisites, and the stem's own head and tail."""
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


class ImplicitSearch:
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
            fitting = promising = self._filter.options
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
        """Word by word, so that a `$(shell)` after a prerequisite that cannot be had is not run."""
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
                need.secondary |= need.is_target  # as another's sibling, it is kept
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
