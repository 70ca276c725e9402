"""Finds the files that a config file, a sample sheet or a Makefile names, since its reader may open them.

Such a file names results as often as inputs. So another task's output counts only if something shows that it is read:
its maker is not given the file, or is waited for anyway, or the reader's code uses the setting that holds the path.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, CallSite, Declaration
from pwflow.frontends.workflowfile.discovery.process import ProjectFiles, looks_like_path, may_be_script
from pwflow.frontends.workflowfile.discovery.programs import FOLDER_TO_FILL, SETTINGS_ENDINGS
from pwflow.frontends.workflowfile.discovery.scanner import Keys, References
from pwflow.frontends.workflowfile.planning.lists import PerList, pieces_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import UNLISTED, Task, upstream
from pwflow.model.paths import parents_of
from pwflow.state.records import Records

_is_named_like_list = re.compile(
    rf"(?i)(?:\.(?:{SETTINGS_ENDINGS}|config|nml|fofn|list|mk)|makefile"
    r"|(?:conf|param|setting|option|inputs|samples|sheet|manifest|files|list)[^/]*\.(?:json|xml|[ct]sv|txt))$"
).search
_is_text_format = re.compile(r"(?i)\.(?:jsonl?|xml|[ct]sv|tab|txt|lst|inp?)$").search
_OF_SETTINGS = ".json", ".xml"  # unlike tables, these often hold settings
_may_hold_path = re.compile(r"\.[A-Za-z]|/").search
_COMMENT_OR_URL = re.compile(r"""(?m)(?:^|\s)#.*|://[^\s"',<]*""")
_BETWEEN_VALUES = re.compile(r"""[\t,;:="'\[\]{}<>]|- """)
_NAME_IN_CODE = re.compile(r"""(?<=["'.${])[A-Za-z_][\w-]*""")
_GLANCE, _START, _LONGEST = 2**10, 2**15, 2**25
_ENOUGH = 100
"""If this many files with one ending under one top folder name no file, the others get at most a glance."""


class _Group(NamedTuple):
    """The listed files that one line of the workflow makes, or the sources."""

    maker: Task | None
    keys: Keys  # without the outputs that are temporary, or neither made nor needed by this run
    by_setting: dict[str, Keys]
    makers_code: set[Keys] | None  # as `_names_in_code` gives it, if the maker is given the file too


class _Listing(NamedTuple):
    """What one file names, at any depth."""

    groups: list[_Group]
    rows: dict[str, list[str]]  # for each value, the sources on its lines
    folders: dict[str, set[str]]  # by setting


class _Entry(NamedTuple):
    key: str
    setting: str  # the last word before it
    row: list[str]  # the values on its line


class ListedFiles:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        disk: ProjectFiles,
        is_made: Callable[[str], bool],
        named_by: Callable[[Task], References],
        code_of: Callable[[Task], str],
    ) -> None:
        """`named_by` gives what a task's own text names, and `code_of` its command or the text of its action."""
        self._plan = plan
        self._records = records
        self._disk = disk
        self._is_made = is_made
        self._named_by = named_by
        self._code_of = code_of
        self._listings: dict[str, _Listing | None] = {}
        self.looked_at = self._listings.keys()
        self._in_long_lists: set[str] = set()
        self._read_for: dict[str, set[str]] = defaultdict(set)
        """For a file that another one names, the files whose listings cover it."""
        self._long_lists: PerList[list[str]] = PerList()
        self._parts: PerList[tuple[Keys, Keys]] = PerList()
        self._without_paths: Counter[tuple[str, str]] = Counter()
        self._lines_above: dict[CallSite, set[CallSite]] = {}
        self._names_in = cache(lambda code: frozenset(_NAME_IN_CODE.findall(code)))
        self._texts: dict[str, str] = {}
        self.paths: set[str] = set()
        """All the sources that were found so far, whether or not they exist."""

    def of(self, task: Task, named: References, is_observed: bool) -> tuple[set[Keys], set[Keys], set[str]]:
        """The files that the task may read, those of them that are other samples' inputs, and globs for folders.

        A task that `is_observed` reports what Python opens, so only the settings that its code uses are guessed at.
        """
        given = [key for piece in pieces_of(task.reads) for key in self._long_lists.get(piece, self._that_list)]
        found: set[Keys] = set()
        globs: set[str] = set()
        for key in (*given, *named.files):
            if listing := self._listing(key):
                found.update(self._read_by(task, named, listing, is_observed))
                globs.update(self._globs(task, named, listing) if named.in_any_folder else ())
        if not (found and task.has_wildcards):
            return found, set(), globs
        parts = [
            self._parts.get(keys, lambda keys: (keys - self._per_sample, keys & self._per_sample)) for keys in found
        ]
        return {common for common, _ in parts}, {others for _, others in parts if others}, globs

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
            if maker and not is_observed and (makers_code is None or maker.declaration.site in self._above(task)):
                yield keys
            code = self._names_in_code(task, named)
            # Code that both tasks run may hold the setting for the maker's sake. Then the order of the lines decides.
            if maker and makers_code and not (keys and maker.declaration.site.start <= site.start):
                code -= makers_code
            for setting in {name for names in code for name in names if name in by_setting}:
                if by_setting[setting].isdisjoint(task.makes):
                    yield by_setting[setting]

    def _globs(self, task: Task, named: References, listing: _Listing) -> Iterator[str]:
        """A script that reads in a folder which it does not name may do so in those of the settings that it uses."""
        own = {folder for key in task.makes for folder in (key, *parents_of(key))}
        for setting in listing.folders.keys() & frozenset().union(*self._names_in_code(task, named)):
            for folder in () if re.fullmatch(FOLDER_TO_FILL, "-" + setting) else listing.folders[setting] - own:
                yield from (glob.escape(folder) + tail for tail in named.in_any_folder)

    def _names_in_code(self, task: Task, named: References) -> set[Keys]:
        """For its command or action and for each of its scripts, the words that may be names of settings."""
        keys = [key for key in (*named.files, *task.reads[:LONG_LIST]) if key[0] != "/" and may_be_script(key)]
        scripts = [*filter(self._disk.language, keys)]
        self._texts.update((key, self._disk.text(key)) for key in scripts if key not in self._texts)
        return {*map(self._names_in, [self._code_of(task), *map(self._texts.get, scripts)])}

    def _above(self, task: Task) -> set[CallSite]:
        """The other lines of the workflow that the tasks of this one wait for."""
        site = task.declaration.site
        if site not in self._lines_above:
            self._lines_above[site] = {dep.declaration.site for dep in upstream([task])} - {site}
        return self._lines_above[site]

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
            files, entries = [key], []
            seen = {key}
            for file in files:  # the list grows meanwhile
                for entry in self._entries(file):
                    entries.append(entry)
                    if entry.key not in seen and (_is_named_like_list(entry.key) or _is_text_format(entry.key)):
                        seen.add(entry.key)
                        if not self._is_made(entry.key):  # a result, of which the reader may know nothing
                            files.append(entry.key)
                            self._read_for[entry.key].add(key)
            self._listings[key] = self._sorted(entries, {*files}) if entries else None
        return self._listings[key]

    def _sorted(self, entries: list[_Entry], files: set[str]) -> _Listing:
        plan, records = self._plan, self._records
        makers: dict[CallSite | None, Task | None] = {}
        keys: dict[CallSite | None, set[str]] = defaultdict(set)
        by_setting: dict[CallSite | None, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        rows: dict[str, list[str]] = defaultdict(list)
        folders: dict[str, set[str]] = defaultdict(set)
        for key, setting, row in entries:
            if plan.registry.outputs_with_log(key):
                continue
            maker = plan.maker_of(key) if self._is_made(key) else None
            if maker is None and os.path.isdir(key):
                folders[setting].add(key)
            elif maker or not (plan.unexpanded and records.knows(key)):  # a `later` may yet declare that
                site = maker.declaration.site if maker else None
                makers.setdefault(site, maker)
                by_setting[site][setting].add(key)
                if not maker or not (
                    key in maker.temps or (maker.status == UNLISTED and not records.knows(maker.name))
                ):
                    keys[site].add(key)
                for value in () if maker else row:
                    rows[value].append(key)
        self.paths |= keys[None]
        groups = [
            _Group(
                maker,
                frozenset(keys[site]),
                {setting: frozenset(some) for setting, some in by_setting[site].items()},
                self._code_if_given(maker, files) if maker else None,
            )
            for site, maker in makers.items()
        ]
        short_rows = {value: some for value, some in rows.items() if len(some) <= LONG_LIST < len(keys[None])}
        return _Listing(groups, short_rows, folders)

    def _code_if_given(self, maker: Task, files: set[str]) -> set[Keys] | None:
        named = self._named_by(maker)
        declared = [item for item in maker.parts.input + maker.parts.needs if type(item) is str] if maker.parts else ()
        return None if files.isdisjoint([*named.files, *maker.reads, *declared]) else self._names_in_code(maker, named)

    def _entries(self, key: str) -> list[_Entry]:
        """A file whose name does not suggest a list is taken for data, unless its start names a file."""
        if _is_named_like_list(key):
            return [*self._parse(key, _LONGEST)]
        kind = os.path.dirname(key).partition("/")[0], os.path.splitext(key)[1]
        is_likely_data = self._without_paths[kind] >= _ENOUGH
        if (is_likely_data and kind[1] not in _OF_SETTINGS) or (
            self._plan.producers.get(key) and not _is_text_format(key)
        ):
            return []
        if may_be_script(key) and key[0] != "/" and self._disk.language(key):
            return []
        start = {entry.key for entry in self._parse(key, _GLANCE if is_likely_data else _START)}
        if any(os.path.exists(path) or self._is_made(path) for path in start):
            return [*self._parse(key, _LONGEST)]
        self._without_paths[kind] += os.path.exists(key)
        return []

    def _parse(self, key: str, limit: int) -> Iterator[_Entry]:
        """A relative path may start at the project's folder or at the file's own."""
        data = _start_of(key, limit)
        text = data.decode(json.detect_encoding(data), "replace")
        if "\0" in text or not (_is_named_like_list(key) or key.endswith(_OF_SETTINGS) or _may_hold_path(text)):
            return
        disk, setting = self._disk, ""
        folders = {disk.root, disk.parent(key if key[0] == "/" else disk.path(key))}

        @cache
        def keys_of(word: str, is_bare: bool) -> list[str]:
            is_path = is_bare or looks_like_path(word.replace(" ", "_").rstrip("/"))
            return [*filter(None, {disk.key(word, folder) for folder in folders} - {key})] if is_path else []

        # A task's report may mention its inputs in passing, as that of `wc` does.
        is_report = self._plan.producers.get(key) and not _is_named_like_list(key)
        for line in _COMMENT_OR_URL.sub("", text).splitlines():
            row = [*filter(None, map(str.strip, _BETWEEN_VALUES.split(line)))]
            for at, value in enumerate(row):
                is_bare = (row[at - 1] == setting if at else line.strip() == value) and value.rstrip(
                    "/"
                ) in self._top_names
                for word in [value] if is_report or " " not in value else [value, *value.split()]:
                    if is_bare or _may_hold_path(word):
                        yield from (_Entry(each, setting, row) for each in keys_of(word, is_bare))
                    if word.replace("-", "_").isidentifier():
                        setting = word

    @cached_property
    def _top_names(self) -> set[str]:
        """A word with no slash and no ending is a path only if it is one of these, and is a whole value."""
        return set(glob.glob("*"))


def _start_of(key: str, limit: int) -> bytes:
    """The scanner's view is not asked, since it would scan everything anew whenever a task remakes this file."""
    try:
        if os.path.isfile(key):  # opening a named pipe would wait for a writer
            with open(key, "rb") as stream:
                return stream.read(limit)
    except OSError:
        pass  # the task itself will report it
    return b""
