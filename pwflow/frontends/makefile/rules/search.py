"""make's two searches: for files along VPATH, and for the pattern rules that make a target which has no recipe."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import islice, repeat
from stat import S_ISLNK

from pwflow.frontends.makefile.expansion import Expander, Scope
from pwflow.frontends.makefile.names import matching_paths, members, split_member
from pwflow.frontends.makefile.rules.database import (
    MISSING,
    NEWEST,
    NORMAL,
    OLDEST,
    ORDER_ONLY,
    WAIT,
    PatternRule,
    RuleDatabase,
    Target,
    parse_needs,
)
from pwflow.frontends.makefile.rules.scopes import AutomaticVariables, TargetScopes, with_stem
from pwflow.frontends.makefile.text import SPACE, after_reference, fill, from_system, parse_pattern, stem_of
from pwflow.remote.files.caching import CACHES_STAT, MAY_LAG, current_stat, refresh_name, revalidated

SECOND = 10**9
_FEW_NAMES = 500


def parse_folders(text: str) -> list[str]:
    return [folder.rstrip("/") or "/" for folder in text.replace(":", " ").split()]


class FileFinder:
    """Finds files and their mtimes."""

    def __init__(self, database: RuleDatabase, expander: Expander, symlink_times: bool) -> None:
        self._database = database
        self._expander = expander
        self._symlink_times = symlink_times
        self._listings: dict[str, set[str]] = {}
        self.recipes_run = 0  # counted by the walk, so that `RuleFilter` knows when files may have appeared
        self._listed_after = 0
        self._read_folder = lru_cache(16)(self._list)
        self.links: set[str] = set()  # the paths that were found to be symbolic links
        self._search_paths = list(database.search_paths)
        if general := parse_folders(expander.value_if_defined("VPATH")):
            self._search_paths.append((("", ""), general))
        self._gpath = parse_folders(expander.value_if_defined("GPATH"))
        self.search_folders = list(dict.fromkeys(folder for _, folders in self._search_paths for folder in folders))

    def listing(self, folder: str, keep: bool = True) -> set[str]:
        """The names in a folder, given as "" or with a final slash. Do not `keep` one that make has yet to read."""
        names = self._listings.get(folder)
        if names is None:
            names = self._read_folder(folder, self.recipes_run)
            if keep or not folder:
                self._listings[folder] = names
        return names

    @staticmethod
    def _list(folder: str, recipes_run: int) -> set[str]:
        """`recipes_run` only keeps a cached answer from outliving a recipe."""
        refresh_name(folder)
        try:
            names = os.listdir(folder or ".")
        except OSError:
            return set()
        names += ".", ".."
        return set(names if "".join(names).isascii() else map(from_system, names))

    def forget_listings(self, at_any_cost: bool) -> bool:
        """Have folders listed anew if a recipe has run since. Returns whether they will be."""
        if self._listed_after == self.recipes_run:
            return False
        if not at_any_cost and sum(map(len, self._listings.values())) > _FEW_NAMES:
            return False
        self._listed_after, self._listings = self.recipes_run, {}
        return True

    def exists(self, name: str) -> bool:
        if name[-1] == ")" and (member := split_member(name)):
            return self._member_mtime(*member) != MISSING
        folder, slash, last = name.rpartition("/")
        return (last or ".") in (self._listings.get(folder + slash) or self.listing(folder + slash))

    def search(self, name: str) -> str | None:
        """Where a search path has the file, or has a rule for it."""
        found = self._ranked_search(name)
        return found and found[1]

    def _ranked_search(self, name: str) -> tuple[tuple[int, int], str] | None:
        """The rank and the path of the file's first place on the search paths."""
        targets = self._database.targets
        must_be_target = name in targets and targets[name].is_target
        for number, (pattern, folders) in enumerate(self._search_paths if name[0] != "/" else ()):
            for index, folder in enumerate(folders if stem_of(name, pattern) is not None else ()):
                path = f"{folder.rstrip('/')}/{name}"
                known = targets.get(path.removeprefix("./"))
                if (known and (known.is_target or not must_be_target)) or (self.exists(path) and os.path.exists(path)):
                    return (number, index), path
        return None

    def mtime_elsewhere(self, target: Target) -> int:
        """Look on the search paths for a file that is not here."""
        if target.phony or target.path != target.name:
            return MISSING
        found = self.search(target.name) if self._search_paths else None
        if found is None and target.name.startswith("-l"):
            found = self._library(target.name[2:])
        return self._found_at(target, found) if found and found.removeprefix("./") != target.name else MISSING

    def mtime_at(self, path: str) -> int:
        if path[-1] == ")" and (member := split_member(path)):
            return self._member_mtime(*member)
        try:
            if MAY_LAG:
                refresh_name(path)
            status = os.lstat(path)
            if S_ISLNK(status.st_mode):
                self.links.add(path)
                status = current_stat(path)
            elif MAY_LAG and CACHES_STAT[status.st_dev]:
                status = revalidated(path, status)
            mtime = status.st_mtime_ns
        except (FileNotFoundError, NotADirectoryError, ValueError):
            mtime = MISSING
        except OSError as error:
            self._expander.printer.complain(f"stat: {path}: {error.strerror}")
            return MISSING
        if not self._symlink_times:
            return mtime
        seen = set()
        while os.path.islink(path) and path not in seen:
            seen.add(path)
            mtime = max(mtime, os.lstat(path).st_mtime_ns)
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        return mtime

    def _member_mtime(self, archive: str, member: str) -> int:
        path = archive if os.path.exists(archive) else self.search(archive) or archive
        date = members(path).get(os.path.basename(member), 0)
        return date * SECOND if date > 0 else MISSING

    def _found_at(self, target: Target, path: str) -> int:
        targets = self._database.targets
        if path in targets:
            self._merge(target, targets[path])
        else:
            target.path = path
            if path.removesuffix("/" + target.name) in self._gpath:
                target.name = path  # it is remade where it was found
        assumed = targets.get(path.removeprefix("./"), target).mtime
        return assumed if assumed in (OLDEST, NEWEST) else self.mtime_at(path)

    def _merge(self, target: Target, other: Target) -> None:
        """Make `target` an alias of `other`, the name under which a search path has it."""
        if target.recipe and other.recipe and target.recipe is not other.recipe:
            say, place = self._expander.printer.complain, target.recipe.place
            if other.recipe.place:
                file, line = target.recipe.place or other.recipe.place
                say(f"Recipe was specified for file '{target.name}' at {file}:{line},", place)
            else:
                say(f"Recipe for file '{target.name}' was found by implicit rule search,", place)
            say(f"but '{target.name}' is now considered the same file as '{other.name}'.", place)
            say(f"Recipe for '{target.name}' will be ignored in favor of the one for '{other.name}'.", place)
        other.recipe = other.recipe or target.recipe
        other.entries = other.entries or target.entries
        other.edges = other.edges + target.edges
        if target.variables:
            other.variables = target.variables | (other.variables or {})
        for mark in ("precious", "searched", "is_target", "is_goal"):
            setattr(other, mark, getattr(other, mark) or getattr(target, mark))
        target.alias = other

    def _library(self, name: str) -> str | None:
        """Find a prerequisite `-lNAME`: here, else the earliest on a search path, else in the system's folders."""
        candidates = []
        for word in self._expander.value(".LIBPATTERNS").split():
            pattern = parse_pattern(word)
            if pattern[1] is None:
                self._expander.printer.complain(f".LIBPATTERNS element '{word}' is not a pattern")
            elif os.path.exists(fill(pattern, name)):
                return fill(pattern, name)
            else:
                candidates.append(fill(pattern, name))
        if places := list(filter(None, map(self._ranked_search, candidates))):
            return min(places, key=lambda place: place[0])[1]
        import sysconfig

        system = ["/lib", "/usr/lib", f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/local/lib"]
        return next(filter(os.path.exists, (f"{folder}/{file}" for folder in system for file in candidates)), None)


_Candidate = tuple[PatternRule, tuple[str, str]]  # a rule with one of its target patterns

_LONGEST_CHAIN = 6
_SAMPLE = 4
_MOST_ENDINGS = 100  # further file endings, such as `.0001` and `.0002`, are not told apart
_FIRST_STAND_IN = 0x100
"""The characters from here on stand in for parts of folders. No name has them, since names are held as bytes."""
_Shortlist = tuple[list[_Candidate], list[_Candidate]]  # those that fit, and those that may also find prerequisites
_ANYTHING = ("", "")


class _Fit:
    """A target pattern that matches a name. `ImplicitSearch._try` fills in the prerequisites."""

    __slots__ = ("rule", "pattern", "folder", "stem", "needs", "literal")
    needs: list[tuple[str, int, _Fit | None]]  # each with its kind, and how to make it if it does not exist
    literal: tuple[str, ...]  # those in which the stem has no part, and which so are not intermediate

    def __init__(self, rule: PatternRule, pattern: tuple[str, str], folder: str, stem: str) -> None:
        self.rule = rule
        self.pattern = pattern
        self.folder = folder  # the name's folder, if the pattern names none
        self.stem = stem


class ImplicitSearch:
    """make's search for implicit rules, among those that the `RuleFilter` has not ruled out."""

    def __init__(self, files: FileFinder, scopes: TargetScopes) -> None:
        self._database = scopes.database
        self._files = files
        self.scopes = scopes
        self._filter = RuleFilter(scopes.database, files)
        self._impossible: set[str] = set()
        self._passed_over = 0  # counts the prerequisites that were not accepted though some rule names them

    def find_recipe(self, target: Target) -> None:
        target.searched = True
        if not self._filter.candidates:
            return
        name, match = target.name, None
        shortlist = self._filter.for_name(name)
        if shortlist[1] and (match := self._match(target, name, shortlist)):
            return self._apply(target, match)
        if self._files.recipes_run and self._files.forget_listings(target.mtime == MISSING):
            self._impossible.clear()
            self._filter.forget_folders()
            match = self._match(target, name, self._filter.for_name(name))
        if name[-1] == ")" and match is None and (member := split_member(name)):
            match = self._match(target, name := f"({member[1]})", self._filter.for_name(name))
        if match:
            self._apply(target, match)

    def _match(
        self, target: Target, name: str, shortlist: _Shortlist, chained: bool = False, is_lenient: bool = False
    ) -> _Fit | None:
        """`is_lenient` is the last resort, in which a file that any rule names is taken to exist."""
        fitting, promising = shortlist
        if not (promising and (fits := _fits(promising, name))):
            return None
        if len(fits) > 1 or fits[0].rule.fits_anything:
            fits = _ranked(fits, fitting, name, chained)
        passed_over = self._passed_over
        for may_chain in (False, True):
            for fit in fits:
                if fit.rule.recipe and not (may_chain and fit.rule.terminal):
                    if self._try(target, fit, may_chain, is_lenient):
                        return fit
        if is_lenient or passed_over == self._passed_over:
            return None
        return self._match(target, name, self._filter.for_name(name), chained, True)

    def _try(self, target: Target, fit: _Fit, may_chain: bool, is_lenient: bool) -> bool:
        files, fit.needs, fit.literal = self._files, [], ()
        for name, kind in self._needs(target, fit):
            known, chain = self._database.targets.get(name), None
            if not ((known and known.is_target) or kind == WAIT):
                if name in self._impossible:
                    return False
                if not (files.exists(name) or (known and (is_lenient or known in target.needs)) or files.search(name)):
                    self._passed_over += bool(known)
                    if not (may_chain and (chain := self._chain(target, fit.rule, name, is_lenient))):
                        return False
            fit.needs.append((name, kind, chain))
        return True

    def _chain(self, target: Target, rule: PatternRule, name: str, is_lenient: bool) -> _Fit | None:
        link = Target(name)
        link.parent, rule.in_use = target, True
        try:
            chain = self._match(link, name, self._filter.for_name(name), chained=True, is_lenient=is_lenient)
        finally:
            rule.in_use = False
        if chain is None and name not in self._database.targets:
            self._impossible.add(name)
        return chain

    def _needs(self, target: Target, fit: _Fit) -> Iterable[tuple[str, int]]:
        if fit.rule.deferred is not None:
            return self._expand_again(target, fit, fit.rule.deferred)
        needs: list[tuple[str, int]] = []
        for before, percent, after, has_wildcards, kind in fit.rule.templates:
            if percent:
                name = f"{fit.folder}{before}{fit.stem}{after}"
            else:
                fit.literal += (name := before,)
            if has_wildcards:
                needs += zip(matching_paths(name) or [name], repeat(kind))
            else:
                needs.append((name, kind))
        return needs

    def _expand_again(self, target: Target, fit: _Fit, text: str) -> Iterator[tuple[str, int]]:
        """Expand the prerequisites word by word, so that a `$(shell)` after one that cannot be had is not run."""
        automatic = AutomaticVariables(self._database, target)
        automatic.stem = fit.folder + fit.stem
        scope = Scope(automatic, self.scopes.of(target))
        kind = NORMAL
        for word in _words_with_references(text):
            folder = fit.folder if "%" in word else ""
            expanded = self.scopes.expander.expand_in(scope, with_stem(word, "$(*F)" if fit.folder else "$*"), None)
            needs = [(folder + name, max(kind, its_kind)) for name, its_kind in parse_needs(expanded)]
            if "%" not in word:
                fit.literal += tuple([name for name, _ in needs])
            yield from needs
            if "|" in expanded:
                kind = ORDER_ONLY

    def _apply(self, target: Target, fit: _Fit) -> None:
        database, rule, pattern = self._database, fit.rule, fit.pattern
        edges = []
        for name in fit.literal:
            self._enter(name).is_implied = False
        for name, kind, chain in fit.needs:
            edges.append((need := self._enter(name), kind))
            if chain and not need.recipe:
                need.searched = True
                self._filter.note_new(need.name)
                self._apply(need, chain)
            elif rule.terminal:
                need.searched = True
            if need.is_implied and need.is_target and not need.not_intermediate and (chain or not need.recipe):
                need.intermediate = True
        target.edges = edges + target.edges if target.edges else edges
        if database.extra_edges and not target.is_target:
            database.add_extra_edges(target)
        target.recipe, target.stem, target.label = rule.recipe, fit.folder + fit.stem, rule.labels[pattern]
        target.is_target = True
        if database.no_intermediates or target.label in database.targets:
            self._mark_as_its_pattern(target, target.label)
        if len(rule.targets) > 1:
            target.siblings = []
            for other in rule.targets:
                if other != pattern:
                    sibling = self._enter(fit.folder + other[0] + fit.stem + other[1])
                    sibling.is_target = True
                    self._filter.note_new(sibling.name)
                    self._mark_as_its_pattern(sibling, rule.labels[other])
                    target.siblings.append(sibling)

    def _enter(self, name: str) -> Target:
        target = self._database.targets.get(name)
        if target is None:
            target = self._database.targets[name] = Target(name)
            target.is_implied = True
        return target

    def _mark_as_its_pattern(self, target: Target, pattern: str) -> None:
        if named := self._database.targets.get(pattern):
            target.precious |= named.precious
            target.not_intermediate |= named.not_intermediate
        if self._database.no_intermediates:
            target.not_intermediate = True


def _fits(candidates: list[_Candidate], name: str) -> list[_Fit]:
    fits = []
    for rule, pattern in candidates:
        before, after = pattern
        folder, rest = "", name
        if not ("/" in before or "/" in after or name[-1] == ")"):
            folder, slash, rest = name.rpartition("/")
            folder += slash
        stem = rest.removeprefix(before).removesuffix(after)
        if before + stem + after == rest and (stem or folder) and not rule.in_use:
            fits.append(_Fit(rule, pattern, folder, stem))
    return fits


def _ranked(fits: list[_Fit], fitting: list[_Candidate], name: str, chained: bool) -> list[_Fit]:
    """Shortest stem first. Unless it is terminal, a rule for any name is kept only where no other pattern fits."""
    specific = [fit for fit in fits if fit.rule.terminal or not fit.rule.fits_anything]
    if len(specific) < len(fits) and (chained or any(fit.pattern != _ANYTHING for fit in _fits(fitting, name))):
        fits = specific
    return sorted(fits, key=lambda fit: len(fit.folder) + len(fit.stem))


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
        self.present: set[tuple[str, str]] = set()  # the shapes that one of the folders has been seen to have
        self.absent: dict[str, list[str]] = defaultdict(list)  # by head, the shapes on whose absence the answers rest
        self.obtainable: dict[tuple[str, str], bool] = {}
        self.shortlists: dict[str | None, _Shortlist] = {}
        self.links: dict[str, list[_Candidate]] = {}  # by head, the rules for any ending that may be in a chain
        self.stand_ins: dict[int, str] = {}  # what each one replaces in the folder last asked about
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
            (rule, "/" + before, after)
            for rule, _ in self.candidates
            if rule.terminal
            for before, percent, after, _, _ in rule.templates
            if percent
        ]
        self._always_tried: set[PatternRule] = set()
        self._by_kind: dict[tuple[str, str, str], _Shortlist] = {}
        self._groups: dict[str, _FolderGroup] = {}
        self._by_ending: dict[str, list[_Candidate]] = {"": []}
        """The candidates that can stand inside a chain, by the last ending of their pattern."""
        self._own_endings: list[str] = []  # for each candidate, the ending that its names must have, if any
        for candidate in self.candidates:
            rule, pattern = candidate
            ending = _last_ending(pattern[1])
            self._own_endings.append("" if "/" in ending else ending)
            if rule.recipe and (rule.terminal or pattern != _ANYTHING):
                self._by_ending.setdefault(ending, []).append(candidate)
        self._endings: set[str] = set()
        self._names: dict[str, str] = {}
        self._names_by_head: dict[str, str] = {}
        self._recipes_run = 0

    def for_name(self, name: str) -> _Shortlist:
        """The candidates that may fit the name, and those of them that may also find their prerequisites."""
        if name[-1] == ")":
            return self.candidates, self.candidates
        folder, slash, last = name.rpartition("/")
        ending = last[last.rfind(".") :] if "." in last else ""
        found = self._by_kind.get(kind := (folder, slash, ending))
        if found is None:
            found = self._by_kind[kind] = self._shortlist(folder + slash, ending)
        return found

    def forget_folders(self) -> None:
        self._by_kind.clear()
        self._names, self._names_by_head = {}, {}
        for group in self._groups.values():
            group.recipes_run = -1

    def note_new(self, name: str) -> None:
        """Note a name that a search has added. That matters only to terminal rules, as the others count on chains."""
        for rule, before, after in self._terminal_needs:
            if name.endswith(after) and before in "/" + name and rule not in self._always_tried:
                self._always_tried.add(rule)
                self._by_kind.clear()
                self._groups.clear()

    def _shortlist(self, folder: str, given: str) -> _Shortlist:
        if len(self._endings) < _MOST_ENDINGS:
            self._endings.add(given)
        ending, tail = (given, given) if given in self._endings else (None, "")
        if self._recipes_run != self._files.recipes_run:  # a recipe may have left files that no rule names
            self._recipes_run = self._files.recipes_run
            self._names, self._names_by_head = {}, {}
        head = self._select_group(folder)
        shortlists = self._group.shortlists
        if ending not in shortlists:
            alike = self._with_ending(ending)
            fitting = [candidate for candidate in alike if _stem_shape(candidate[1], head, tail)]
            promising = [candidate for candidate in fitting if self._may_apply(candidate, head, tail)]
            shortlists[ending] = fitting, promising
        return shortlists[ending]

    def _with_ending(self, ending: str | None) -> list[_Candidate]:
        """The candidates whose pattern allows this last ending, which is "" for a name with none."""
        if ending is None:
            return self.candidates
        return [one for one, own in zip(self.candidates, self._own_endings, strict=True) if own in ("", ending)]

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
            known = [
                (start, tails, self._names_from(start.translate(stand_ins))) for start, tails in group.absent.items()
            ]
            if found := [(start, tail) for start, tails, names in known for tail in tails if tail + "\n" in names]:
                group.present.update(found)
                group.absent, group.obtainable, group.shortlists, group.links = defaultdict(list), {}, {}, {}
        return head

    def _may_apply(self, candidate: _Candidate, head: str, tail: str, chain: tuple[PatternRule, ...] = ()) -> bool:
        rule, pattern = candidate
        shape = _stem_shape(pattern, head, tail)
        if shape is None or rule.recipe is None:
            return False
        folder, stem_head, stem_tail = shape
        if "/" in pattern[1] or "/" in pattern[0].removeprefix(head) or rule in self._always_tried:
            return True
        if rule in chain:  # a rule that feeds itself, such as `p%: p%1`, has ever more shapes to ask about
            return True
        for before, percent, after, has_wildcards, _ in rule.templates:
            need_head, need_tail = folder + before + stem_head, stem_tail + after
            if percent and not has_wildcards and not self._may_exist(need_head, need_tail):
                if rule.terminal or not self._may_be_made(need_head, need_tail, (*chain, rule)):
                    return False
        return True

    def _may_be_made(self, head: str, tail: str, chain: tuple[PatternRule, ...]) -> bool:
        obtainable = self._group.obtainable
        if (head, tail) not in obtainable:
            obtainable[head, tail] = True  # for a chain that comes back to this shape
            ending = _last_ending(tail)
            if ending in ("", tail) or self._may_be_made(head, ending, chain):  # one answer serves many longer tails
                applies = (self._may_apply(candidate, head, tail, chain) for candidate in self._links(head, ending))
                obtainable[head, tail] = len(chain) > _LONGEST_CHAIN or any(applies)
            else:
                obtainable[head, tail] = False
        return obtainable[head, tail]

    def _links(self, head: str, ending: str) -> list[_Candidate]:
        """The candidates that can stand inside a chain, for names with this last ending or, for "", with any."""
        if not ending:
            return [candidate for candidates in self._by_ending.values() for candidate in candidates]
        links = self._group.links
        if head not in links:
            general = self._by_ending[""]
            links[head] = [one for one in general if not one[0].terminal or self._may_apply(one, head, "")]
        return links[head] + self._by_ending.get(ending, [])

    def _may_exist(self, head: str, tail: str) -> bool:
        group = self._group
        if "/" in tail or tail[-1:] == ")" or (head, tail) in group.present:
            return True
        real = head.translate(group.stand_ins)
        if (real not in self._names_by_head and self._is_common(real, tail)) or tail + "\n" in self._names_from(real):
            return True
        group.absent[head].append(tail)
        return False

    def _is_common(self, head: str, tail: str) -> bool:
        """Whether a few of the folder's names show this shape, which spares going through all of a large one."""
        cut = head.rfind("/") + 1
        few = islice(self._files.listing(head[:cut], keep=False), _SAMPLE)
        return any(name.endswith(tail) and name.startswith(head[cut:]) for name in few)

    def _names_from(self, head: str) -> str:
        """Names, each ending in a newline, among which are all with this head, which has no stand-ins."""
        if head not in self._names_by_head:
            found = []
            for start in (head, *(f"{folder.rstrip('/')}/{head}" for folder in self._files.search_folders)):
                cut = start.rfind("/") + 1
                if "\n" + start[cut:] in (names := self._names_in(start[:cut])):
                    found.append(names)
            self._names_by_head[head] = "".join(found)
        return self._names_by_head[head]

    def _names_in(self, folder: str) -> str:
        """The folder's names on disk and in the makefiles, each between two newlines."""
        if folder not in self._names:
            names = [*self._files.listing(folder, keep=False), *self._mentioned.get(folder.removeprefix("./"), ())]
            self._names[folder] = "\n" + "\n".join(names) + "\n" if names else ""
        return self._names[folder]

    @cached_property
    def _mentioned(self) -> dict[str, list[str]]:
        suffixes = set(self._database.suffixes())
        by_folder: dict[str, list[str]] = defaultdict(list)
        for name, target in self._database.targets.items():
            if name not in suffixes and not (target.recipe and target.recipe.place is None and not target.label):
                folder, slash, last = name.rpartition("/")
                by_folder[folder + slash].append(last)
        return by_folder


@lru_cache(1 << 14)  # a forked make asks much what its parent has asked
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


def _last_ending(tail: str) -> str:
    return tail[tail.rfind(".") :] if "." in tail else ""


def _overlap(left: str, right: str) -> int:
    return next(size for size in range(min(len(left), len(right)), -1, -1) if left.endswith(right[:size]))
