"""Finds the files that a config file, a sample sheet or a Makefile names, since its reader may open them.

Such a file names results as often as inputs. So another task's output counts only if something shows that it is read:
its maker is not given the file, or is waited for anyway, or the reader's code uses the setting that holds the path.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple, Protocol

from pwflow.frontends.workflowfile.commands.filling import fill_text
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, CallSite, Declaration
from pwflow.frontends.workflowfile.discovery.config_files import (
    ANY_SETTING,
    ConfigReader,
    Entry,
    group_file,
    is_named_like_list,
    is_table,
    is_text_format,
)
from pwflow.frontends.workflowfile.discovery.process import ProjectFiles, in_folder, is_credential, may_be_script
from pwflow.frontends.workflowfile.discovery.programs import is_label, is_to_fill
from pwflow.frontends.workflowfile.discovery.scanner import NOTHING, Keys, References
from pwflow.frontends.workflowfile.planning.lists import PerList, pieces_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import UNLISTED, Task
from pwflow.model.paths import parents_of

_is_for_results = re.compile(r"(?i)result|.*_out(?:put)?s?(?:_|dir|$)").match
_PLACE = "place"  # a folder, or the start of names
_SURE, _HANDED = "sure", "handed"  # the places for `sure_places` and `guessed` in `References`
_CHOICE = re.compile(r"(?<![^\s+])([\w/]+)=([\w/-]+)")
_NAME_IN_CODE = re.compile(r"""(?<=["'.${])[A-Za-z_][\w-]*""")
_START = 2**15
_MOST_MISSING = 10_000  # a long table may have a million words that only look like paths
_ENOUGH = 100
"""If this many files with one ending under one top folder name no file, the others get a quick test first."""


class _Group(NamedTuple):
    """The listed files that one line of the workflow makes, or the sources."""

    maker: Task | None
    keys: Keys  # those that are at hand
    by_setting: dict[str, Keys]
    makers_code: set[Keys] | None  # as `_names_in_code` gives it, if the maker is given the file too


class _Listing(NamedTuple):
    """What one file names, at any depth."""

    groups: list[_Group]
    rows: dict[str, list[str]]  # for each value, the sources on its lines
    vague: dict[str, set[tuple[str, str]]]  # by setting, the globs, templates and places, each with its kind
    variables: frozenset[str]
    places: Keys  # for a long sample sheet, all the keys in `vague`
    is_table: bool  # it has no settings that a script could name


class Listed(NamedTuple):
    """What a task may read by way of its config files."""

    guesses: set[Keys]
    of_other_samples: set[Keys]  # the inputs that only some tasks of a rule declare
    sheets: set[Keys]  # the places in each long sheet, if the task has only its own rows among `others`
    others: References  # globs, variables, and what `Completions` has to resolve


class TaskTexts(Protocol):
    """What `ListedFiles` asks of `Mentions`."""

    def is_made(self, key: str) -> bool: ...
    def may_be_made(self, key: str) -> bool: ...
    def is_for_outputs(self, place: str) -> bool: ...
    def has_record(self, key: str) -> bool: ...
    def in_own_text(self, task: Task) -> References: ...
    def code_of(self, task: Task) -> str: ...


class ListedFiles:
    def __init__(self, plan: Plan, disk: ProjectFiles, texts: TaskTexts) -> None:
        self._plan = plan
        self._disk = disk
        self._reader = ConfigReader(disk)
        self._tasks = texts
        self._listings: dict[str, _Listing | None] = {}
        self.looked_at = self._listings.keys()
        self._in_long_lists: set[str] = set()
        self._read_for: dict[str, set[str]] = defaultdict(set)
        """For a file that another one names, the files whose listings cover it."""
        self._long_lists: PerList[list[str]] = PerList()
        self._parts: PerList[tuple[Keys, Keys]] = PerList()
        self._without_paths: Counter[tuple[str, str]] = Counter()
        self._names_in = cache(lambda code: frozenset(_NAME_IN_CODE.findall(code)))
        self._texts: dict[str, str] = {}
        self.paths: set[str] = set()
        """All the sources that were found so far, whether or not they exist."""
        self.missing: set[str] = set()
        """Those of them that did not exist when their config file was read."""

    def of(self, task: Task, named: References, is_observed: bool) -> Listed | None:
        """A task that `is_observed` reports what Python opens, so only the settings that it uses are guessed at."""
        keys = [key for piece in pieces_of(task.reads) for key in self._long_lists.get(piece, self._that_list)]
        keys += filter(self._listing, named.files)
        if not keys:
            return None
        chosen = self._chosen_by_command(task, keys)
        found, vague, variables = {frozenset(chosen)}, defaultdict[str, set[str]](set), frozenset[str]()
        sheets, is_one_of_many = set[Keys](), self._plan.count_of_line(task) > 1
        for listing in filter(None, map(self._listing, (*keys, *chosen))):
            sheets.update([listing.places] if listing.places and is_one_of_many and not is_observed else ())
            found.update(self._read_by(task, named, listing, is_observed))
            variables |= frozenset() if is_observed else listing.variables
            for kind, key in self._vague_for(task, named, listing, is_observed) if listing.vague else ():
                vague[kind].add(key)
        globs, computed, given = (frozenset(vague[kind]) for kind in ("glob", "computed", _PLACE))
        others = NOTHING._replace(variables=variables, globs=globs, computed=computed, given=given)
        if vague[_SURE] or vague[_HANDED]:
            guessed = frozenset((key, "") for key in vague[_HANDED])
            others = others._replace(sure_places=frozenset(vague[_SURE]), guessed=guessed)
        if not task.has_wildcards:
            return Listed(found, set(), sheets, others)
        parts = [self._parts.get(some, self._split_by_sample) for some in found]
        return Listed({common for common, _ in parts}, {varying for _, varying in parts if varying}, sheets, others)

    def _split_by_sample(self, keys: Keys) -> tuple[Keys, Keys]:
        return keys - self._per_sample, keys & self._per_sample

    def _chosen_by_command(self, task: Task, keys: list[str]) -> list[str]:
        """The files that arguments such as `model=resnet` choose beside a config file."""
        run, configs = task.declaration.run, [key for key in keys[:LONG_LIST] if key.endswith((".yaml", ".yml"))]
        choices = _CHOICE.findall(fill_text(run, task.wildcards)) if configs and isinstance(run, str) else []
        return [*filter(None, (group_file(key, *choice) for key in configs for choice in choices))]

    def names_files(self, key: str) -> bool:
        return bool(self._listings.get(key))

    def forget(self, key: str) -> None:
        """Call when a file has been made or edited."""
        for each in (key, *self._read_for.pop(key, ())):
            self._listings.pop(each, None)
        self._texts.pop(key, None)
        if key in self._in_long_lists:
            self._long_lists.clear()

    def _read_by(self, task: Task, named: References, listing: _Listing, is_observed: bool) -> Iterator[Keys]:
        site = task.declaration.site
        for maker, keys, by_setting, makers_code in listing.groups:
            if maker is None and not is_observed:
                yield keys
                # The task's own row may name files that it writes, which only a look around its attempt can tell.
                for value in (*(task.wildcards or {}).values(), *task.reads[:1], *task.makes) if listing.rows else ():
                    yield frozenset(listing.rows.get(value, ()))
                continue
            if (
                maker
                and not is_observed
                and (makers_code is None or maker.declaration.site in self._plan.lines_above(task))
            ):
                yield keys
            code = self._names_in_code(task, named)
            # Code that both tasks run may hold the setting for the maker's sake. Then the order of the lines decides.
            if maker and makers_code and not (keys and maker.declaration.site.start <= site.start):
                code -= makers_code
            for setting in {name for names in code for name in names if name in by_setting}:
                if by_setting[setting].isdisjoint(task.makes):
                    yield by_setting[setting]

    def _vague_for(
        self, task: Task, named: References, listing: _Listing, is_observed: bool
    ) -> Iterator[tuple[str, str]]:
        """A script has to use the setting of a place, while a program may use any."""
        languages = {*map(self._disk.language, self._scripts(task, named))}
        has_script = bool(languages - {"shell"}) and not listing.is_table
        used = frozenset([ANY_SETTING]).union(*self._names_in_code(task, named))
        settings: Iterable[str] = listing.vague
        if listing.places and self._plan.count_of_line(task) > 1:  # each row's sample is the setting of its paths
            own = {*(task.wildcards or {}).values(), *re.split(r"[/.]", task.name)}
            settings, has_script = [*filter(listing.vague.__contains__, {*own, ANY_SETTING})], False
        own_folders = {folder for key in task.makes for folder in (key, *parents_of(key))}
        for setting in settings:
            for kind, key in listing.vague[setting]:
                if setting not in used and (is_observed or (has_script and kind == _PLACE)):
                    continue
                if kind != _PLACE or not (named.in_any_folder and os.path.isdir(key)):
                    yield kind, key
                    if kind == _PLACE and not is_label(setting, key):
                        yield _SURE, key
                elif key not in own_folders:
                    yield _HANDED, key
                    if not self._tasks.is_for_outputs(key):
                        yield from (in_folder(key, tail) for tail in named.in_any_folder)

    def _scripts(self, task: Task, named: References) -> list[str]:
        keys = (key for key in (*named.files, *task.reads[:LONG_LIST]) if key[0] != "/" and may_be_script(key))
        return [*filter(self._disk.language, keys)]

    def _names_in_code(self, task: Task, named: References) -> set[Keys]:
        """For its command or action and for each of its scripts, the words that may be names of settings."""
        scripts = self._scripts(task, named)
        self._texts.update((key, self._disk.text(key)) for key in scripts if key not in self._texts)
        return {*map(self._names_in, [self._tasks.code_of(task), *map(self._texts.get, scripts)])}

    @cached_property
    def _per_sample(self) -> Keys:
        """The inputs that some tasks of a rule declare and others do not. A sheet lists them for all samples."""
        first: dict[Declaration, set[str]] = {}
        varying: set[str] = set()
        for task in self._plan.tasks:
            if task.has_wildcards:
                reads = {*task.reads[:LONG_LIST]}
                varying |= reads ^ first.setdefault(task.declaration, reads)
        return frozenset(varying)

    def _that_list(self, keys: Sequence[str]) -> list[str]:
        self._in_long_lists.update(keys if len(keys) > LONG_LIST else ())
        return [*filter(self._listing, keys)]

    def _listing(self, key: str) -> _Listing | None:
        if key not in self._listings:
            files, entries, variables = [key], list[Entry](), set[str]()
            seen = {key}
            for file in files:  # the list grows meanwhile
                more, names = self._read(file)
                entries += more
                variables |= names
                for inner in {entry.key for entry in more if entry.kind == "path"} - seen:
                    seen.add(inner)
                    # What a task makes is a result, of which the reader may know nothing.
                    if (is_named_like_list(inner) or is_text_format(inner)) and not self._tasks.is_made(inner):
                        files.append(inner)
                        self._read_for[inner].add(key)
            self._listings[key] = self._sorted(entries, variables, {*files}) if entries or variables else None
        return self._listings[key]

    def _sorted(self, entries: list[Entry], variables: set[str], files: set[str]) -> _Listing:
        by_line: dict[CallSite | None, list[Entry]] = defaultdict(list)
        vague: dict[str, set[tuple[str, str]]] = defaultdict(set)
        plan, missing = self._plan, 0
        for entry in entries:
            kind, key, setting, _ = entry
            if kind == "path" and self._tasks.is_made(key):
                if not plan.registry.outputs_with_log(key) and (maker := plan.maker_of(key)):
                    by_line[maker.declaration.site].append(entry)
            elif kind != "path" or os.path.isdir(key) or plan.outputs_like(key + "/") or self._starts_names(key):
                if not (is_to_fill(setting) or _is_for_results(setting) or (kind != "path" and is_credential(setting))):
                    vague[setting].add((_PLACE if kind == "path" else kind, key))
            elif not self._tasks.may_be_made(key):
                is_there = os.path.exists(key)
                missing += not is_there
                if is_there or missing <= _MOST_MISSING:
                    self.missing.update(() if is_there else [key])
                    by_line[None].append(entry)
        sources = by_line.get(None, [])
        self.paths.update(entry.key for entry in sources)
        rows: dict[str, list[str]] = defaultdict(list)
        for entry in sources if len(sources) > LONG_LIST else ():
            for value in entry.row[:LONG_LIST]:
                rows[value].append(entry.key)
        groups = [self._group(some, files) for some in by_line.values()]
        short_rows = {value: keys for value, keys in rows.items() if len(keys) <= LONG_LIST}
        places = frozenset(key for some in vague.values() for _, key in some if len(vague) > _ENOUGH)
        return _Listing(groups, short_rows, vague, frozenset(variables), places, all(map(is_table, files)))

    def _group(self, entries: list[Entry], files: set[str]) -> _Group:
        by_setting: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            by_setting[entry.setting].add(entry.key)
        maker = self._plan.producers.get(entries[0].key)
        return _Group(
            maker,
            frozenset(entry.key for entry in entries if self._is_at_hand(entry.key)),
            {setting: frozenset(keys) for setting, keys in by_setting.items()},
            self._code_if_given(maker, files) if maker else None,
        )

    def _is_at_hand(self, key: str) -> bool:
        """False for a temp, and for an output that has never been made and that this run does not need."""
        maker = self._plan.producers.get(key)
        return not maker or (
            key not in maker.temps and (maker.status != UNLISTED or self._tasks.has_record(maker.name))
        )

    def _starts_names(self, key: str) -> bool:
        has_longer = "/" in key and (self._plan.outputs_like(key + ".") or self._disk.with_endings(key))
        return bool(has_longer) and not os.path.exists(key)

    def _code_if_given(self, maker: Task, files: set[str]) -> set[Keys] | None:
        named = self._tasks.in_own_text(maker)
        declared = [item for item in maker.parts.input + maker.parts.needs if type(item) is str] if maker.parts else ()
        return None if files.isdisjoint([*named.files, *maker.reads, *declared]) else self._names_in_code(maker, named)

    def _read(self, key: str) -> tuple[list[Entry], set[str]]:
        """A file whose name does not suggest a list is taken for data, unless its start names a file."""
        if is_named_like_list(key):
            return self._reader.read_all(key, False)
        kind = os.path.dirname(key).partition("/")[0], os.path.splitext(key)[1]
        is_likely_data = self._without_paths[kind] >= _ENOUGH
        # A task's report may mention its inputs in passing, as that of `wc` does.
        is_report = bool(self._plan.producers.get(key))
        if (is_report and not is_text_format(key)) or (is_likely_data and not self._may_name_files(key)):
            return [], set()
        if may_be_script(key) and key[0] != "/" and self._disk.language(key):
            return [], set()
        start, variables = self._reader.read(key, _START, is_report)
        if any(map(self._leads_to_files, {entry.key for entry in start})):
            return self._reader.read_all(key, is_report)
        self._without_paths[kind] += os.path.exists(key)
        # A short file may name only what its reader writes. That has to be watched from the first attempt on.
        is_short = start and not (is_likely_data or is_report) and os.path.getsize(key) <= _START
        return (start, variables) if is_short else ([], set())

    def _may_name_files(self, key: str) -> bool:
        """A quick test of a file's start, which passes whenever the slow one would."""
        words = self._reader.words_in(key, _START)
        return not words.isdisjoint(self._made_at_top) or bool(self._reader.names_among(key, words))

    @cached_property
    def _made_at_top(self) -> set[str]:
        return {key.partition("/")[0] for task in self._plan.tasks for key in task.makes}

    def _leads_to_files(self, key: str) -> bool:
        if "*" in key:
            return key[0] != "*" and os.path.isdir(os.path.dirname(key.partition("*")[0]))
        return os.path.exists(key) or self._tasks.is_made(key) or self._starts_names(key)
