"""Records the files and variables that a task depends on without declaring them, and compares them with the present.

A success refers to a shared value, `{"files": [...], "links": {...}, "globs": {...}, "variables": {...}}`, since most
tasks of a rule have the same. That value has the key "made" first if another task makes one of the files, and the
reader then waits for that task. Its "absent" has, as digests, the missing files whose names may be secrets, and with a
final slash the missing starts of such globs. Its "listed" has likewise the missing files that a config file names.

Its "places" has the stamp of each of `References.gathered`, and "unseen" has the missing ones in the manner of
"absent". Its "lists" refers to more such values, one for each of `References.lists`. They are stored, and compared with
the disk, once in a pass for all their readers.
"""

from __future__ import annotations

import fnmatch
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

from pwflow.config.settings import SETTINGS_FILES
from pwflow.frontends.workflowfile.commands.filling import filled_env
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import affects_result, is_incidental, lists_top_folder
from pwflow.frontends.workflowfile.discovery.programs import is_settings_file
from pwflow.frontends.workflowfile.discovery.scanner import Keys, References
from pwflow.frontends.workflowfile.freshness.completions import is_in
from pwflow.frontends.workflowfile.freshness.mentions import Mentions
from pwflow.frontends.workflowfile.freshness.places import CLOCK_TICK, start_of, stems_of
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.stat_cache import ABSENT, TO_BE_MADE, StatCache
from pwflow.frontends.workflowfile.freshness.task_text import strings_in
from pwflow.frontends.workflowfile.freshness.writes import LOG, NAMED_LIKE_LOG, left_state
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import NAMED, UNLISTED, Task, upstream
from pwflow.model.paths import key_of, parents_of
from pwflow.remote.files.stamps import digest, last_written, times_of
from pwflow.remote.finding import Listings, fits, is_set_aside
from pwflow.state.records import Input, Records, Success


class Recorded(NamedTuple):
    """The shared value. Globs and variables each have a digest of their matches or their value."""

    files: list[Input]
    globs: dict[str, str]
    variables: dict[str, str]
    links: dict[str, str]
    """The paths by which the task named other tasks' outputs through links, each with the output."""
    absent: list[str]
    """Missing files, as `concealed` spells them. One that has appeared is among `files` instead."""
    listed: list[str]
    """The same for those that a config file names. One that a task has made since is left to `_new_files`."""
    places: dict[str, str]
    unseen: list[str]
    lists: list[str]


NOT_RECORDED = Recorded([], {}, {}, {}, [], [], {}, [], [])
_ends_like_log = re.compile(r"(?i)(?:^|/)[^/.]*$|\.(?:log|txt|out|err|\d+)$").search  # log_returns.csv is data
_SLACK = 2  # seconds, for file systems with coarse times
_SHORTEST_VALUE = 4  # a shorter one is a part of many a path by chance


def concealed(key: str) -> str:
    """A path with a digest for each name, by which the file can be found only once it exists."""
    return "/".join(map(digest, key.split("/")))


def _names_by_digest(folder: str) -> dict[str, str]:
    try:
        return {digest(name): name for name in ("..", *os.listdir(folder or "."))}
    except OSError:
        return {}


def _came_after(key: str, output: str) -> bool:
    return (times_of(key) or (0, 0, 0))[2] >= (times_of(output) or (0, 0, 0))[2]


class Undeclared:
    """The undeclared inputs of tasks, as one stat cache sees them."""

    def __init__(
        self, plan: Plan, records: Records, stat_cache: StatCache, mentions: Mentions, recipes: Recipes
    ) -> None:
        self._plan = plan
        self._records = records
        self._stat_cache = stat_cache
        self._mentions = mentions
        self._recipes = recipes
        self._recorded: dict[str, Recorded] = {}
        self._listings = Listings()
        self._names_in = cache(_names_by_digest)
        self._tokens: dict[str, tuple[int, str]] = {}
        """By reference, each with the generation of the stat cache for which it holds."""
        self._stored_lists: dict[Keys, str] = {}
        self._list_tokens: dict[str, str] = {}
        self.keys_in = cache(lambda reference: frozenset(entry[0] for entry in self.load(reference).files))
        self._changes_in = cache(self._compare_list)
        self._planned = cache(lambda pattern: digest(str(sorted(chain(*mentions.outputs_fitting(None, [pattern]))))))
        self._beyond = cache(lambda keys, references: keys.difference(*map(self.keys_in, references)))
        self._above = cache(lambda task: upstream([task]).keys())
        self._without_untracked = cache(self._drop_untracked)
        self._by_age = cache(lambda keys: sorted((last_written(key), key) for key in keys if os.path.isfile(key)))
        self._newest_in = cache(lambda keys: max(filter(self._is_plain_source, keys), key=last_written, default=""))
        self.lists_of: dict[Task, list[Keys]] = {}
        """The lists with which tasks have been recorded in this pass."""

    def recorded(self, record: Success | None) -> Recorded:
        return self.load(record.undeclared) if record and record.undeclared else NOT_RECORDED

    def load(self, reference: str) -> Recorded:
        if reference not in self._recorded:
            value = self._records.shared(reference) or {}
            files, globs, absent = value.get("files", []), value.get("globs", {}), []
            for path in value.get("absent", ()):
                if not (key := self.find(path.rstrip("/"))):
                    absent.append(path)
                elif path.endswith("/"):
                    globs[key] = digest(str([]))
                else:
                    files.append([key, *ABSENT])
            found = {path: self.find(path) for path in value.get("listed", ())}
            files += [[key, *ABSENT] for key in found.values() if key and not self._records.knows(key)]
            listed = [path for path, key in found.items() if not key]
            variables, links, lists = value.get("variables", {}), value.get("links", {}), value.get("lists", [])
            starts = {path: self.find(path.rstrip("/")) for path in value.get("unseen", ())}
            places = value.get("places", {})
            places |= {key + "/**" * path.endswith("/"): "" for path, key in starts.items() if key}
            places |= dict.fromkeys(filter(os.path.isdir, filter(None, found.values())), "")
            unseen = [path for path, key in starts.items() if not key]
            self._recorded[reference] = Recorded(files, globs, variables, links, absent, listed, places, unseen, lists)
        return self._recorded[reference]

    def find(self, concealed_path: str) -> str | None:
        """The key of the file that `concealed` spells so, if it exists."""
        key = ""
        for part in concealed_path.split("/"):
            if not (name := self._names_in(key).get(part)):
                return None
            key = os.path.join(key, name)
        return key

    def token(self, reference: str) -> str:
        """Text that changes whenever anything that the reference lists may have."""
        generation, token = self._tokens.get(reference, (-1, ""))
        if generation != self._stat_cache.generation:
            files, globs, variables, links, _, listed, places, _, lists = self.load(reference)
            parts = [self._stat_cache.token_if_any(entry[0]) for entry in files]
            parts += [self._plan.locations.chain(link)[-1] for link in links]
            parts += [self._list_tokens.get(to) or self._list_tokens.setdefault(to, self.token(to)) for to in lists]
            parts += [str(len(listed)), *map(self._planned, globs)]
            parts += [self._mentions.places.contents(place).token for place in places]
            token = digest(str([reference, parts, [*map(self._matches, globs)], [*map(self.value, variables)]]))
            self._tokens[reference] = self._stat_cache.generation, token
        return token

    def value(self, variable: str) -> str:
        """A digest of a variable's value or, for a pattern such as `APP_*`, of the names that fit."""
        if "*" in variable:
            return digest(str(sorted(filter(affects_result, fnmatch.filter(os.environ, variable)))))
        value = os.environ.get(variable)
        return "" if value is None else digest(self._recipes.portable(value))

    def sources_matching(self, pattern: str) -> list[str]:
        """The matches of a glob, without the outputs of tasks, which come and go during a build."""
        paths = [*filter(self._is_source, self._listings.glob(pattern))]
        return [*filter(self._is_data, paths)] if lists_top_folder(pattern) else paths

    def _is_source(self, key: str) -> bool:
        is_output = self._records.knows(key) or self._mentions.is_made(key)
        return not (is_output or is_incidental(key) or self.is_written(key))

    def _is_data(self, key: str) -> bool:
        """False for what the top folder holds for pwflow's sake: the workflow, logs, and folders for outputs."""
        if os.path.isdir(key):
            inside = (f"{folder}/{name}" for folder, _, names in os.walk(key) for name in names)
            return key != ".git" and any(self._is_source(path) and self._is_data(path) for path in inside)
        if key in self._own_files or is_set_aside(key) or (re.search(NAMED_LIKE_LOG, key) and _ends_like_log(key)):
            return False
        try:
            return not any(os.path.samestat(os.stat(key), os.fstat(stream)) for stream in (1, 2))
        except OSError:
            return True

    @cached_property
    def _own_files(self) -> set[str]:
        paths = [*self._plan.registry.sources, *SETTINGS_FILES, self._recipes.hosts_file]
        return {key_of(path, self._plan.root) for path in paths if path}

    def _matches(self, pattern: str) -> str:
        return digest(str(self.sources_matching(pattern)))

    def is_written(self, key: str) -> bool:
        """Whether tasks write this file without declaring it, and nobody has edited it since."""
        return self._mentions.writes.explains(key)

    def last_writer(self, key: str) -> str | None:
        return self._mentions.writes.last_writer(key)

    def counts(self, task: Task, key: str) -> bool:
        producer = self._plan.producers.get(key)
        if producer is task or self._mentions.is_untracked(task, key):
            return False
        return not (producer and task.name in self._mentions.comes_before.get(producer.name, ()))

    def files(self, task: Task, named: References, opened: Iterable[str] = ()) -> list[str]:
        """The undeclared files that a flattened task reads, or would read if they were there."""
        keys = {*named.files, *(self._mentions.output_at(key) or key for key in opened)}
        for pattern in named.globs:
            keys.update(self.sources_matching(pattern))
        if keys:
            keys.difference_update(task.reads, task.makes, named.appended)
            keys.difference_update([key for key in named.written if self._mentions.is_made(key)])
            if callable(task.declaration.run):  # its fingerprint covers these, and passes over comments
                keys.difference_update(self._mentions.modules.of(task))
            if len(task.reads) <= LONG_LIST:  # a declared directory covers the files in it
                inside = tuple(key + "/" for key in (*task.reads, *task.makes))
                keys = {key for key in keys if not key.startswith(inside)}
        return [key for key in sorted(keys) if self.counts(task, key)]

    def all_files(self, task: Task, named: References, opened: Iterable[str] = ()) -> list[str]:
        """`files`, with those in the task's lists."""
        return self.files(task, named, chain(opened, *self.tracked(task, named.lists)))

    def tracked(self, task: Task, lists: Iterable[Keys]) -> list[Keys]:
        """The lists without what the task leaves out, and without those of outputs that are made after it."""
        untracked, comes_before = task.declaration.properties.untracked, self._mentions.comes_before
        lists = [self._without_untracked(keys, untracked) for keys in lists] if untracked else lists
        return [keys for keys in lists if keys and task.name not in comes_before.get(keys, ())]

    def _drop_untracked(self, keys: Keys, untracked: Iterable[str]) -> Keys:
        """Entries with a wildcard differ from task to task, and are left to `counts`."""
        patterns = [key_of(entry, self._plan.root) for entry in untracked if entry and "{" not in entry]
        rest = frozenset(
            key for key in keys if not any(fnmatch.filter([key, ".", *parents_of(key)], each) for each in patterns)
        )
        if places := self._mentions.places_of.get(keys):
            self._mentions.places_of[rest] = places
        return rest

    def store_lists(self, task: Task, lists: Iterable[Keys]) -> list[str]:
        """Returns their references. Each list is stored as it is at the first call, so call before the task starts."""
        lists = self.tracked(task, lists)
        for keys in lists:
            if keys not in self._stored_lists:
                missing = self._missing_listed(keys)
                value: dict[str, Any] = {"made": True} if any(map(self._mentions.is_made, keys)) else {}
                value["files"] = [[key, *self._stat_cache.state_if_any(key)] for key in sorted(keys - missing)]
                value["listed"] = sorted(map(concealed, missing))
                value |= self._stored_places(self._mentions.places_of.get(keys, ()))
                self._stored_lists[keys] = reference = self._records.share(value)
                self._list_tokens[reference] = self.token(reference)
        if lists:
            self.lists_of[task] = lists
        return sorted({self._stored_lists[keys] for keys in lists})

    def _stored_places(self, places: Iterable[str], unseen: Iterable[str] = ()) -> dict[str, Any]:
        stamps, missing = {}, {*unseen}
        for place in sorted(places):
            if self._mentions.places.exists(place):
                stamps[place] = self._mentions.places.contents(place).stamp
            elif not os.path.lexists(start_of(place)):
                missing.add(concealed(start_of(place)) + "/" * ("*" in place))
        return {name: value for name, value in (("places", stamps), ("unseen", sorted(missing))) if value}

    def _missing_listed(self, keys: Iterable[str]) -> set[str]:
        return set(filter(self._names_no_file, self._mentions.listed.paths.intersection(keys)))

    def _names_no_file(self, key: str) -> bool:
        is_known = os.path.lexists(key) or self._mentions.is_made(key) or self._records.knows(key)
        return not is_known and self._is_absent(key)

    def only_values(self, task: Task, keys: Collection[str], variables: Iterable[str]) -> set[str]:
        """The keys that name no file and come from a variable, a param or a config file. They must not be stored."""
        properties = task.declaration.properties
        values = [*filter(None, map(os.environ.get, variables)), *self._recipes.credentials(task)]
        values += filled_env(task).values() if properties.env else ()
        values += strings_in(self._recipes.params(task)) if properties.params else ()
        return self._missing_listed(keys) | {
            key
            for key in (keys if values else ())
            if any(os.path.basename(key) in text or (len(text) >= _SHORTEST_VALUE and text in key) for text in values)
            if self._names_no_file(key)
        }

    def store(
        self,
        task: Task,
        files: list[str],
        globs: Iterable[str],
        variables: Collection[str],
        named: References,
        before: Recorded,
    ) -> str:
        """Returns the reference for the task's record, which is empty if there is nothing to store."""
        writes = self._mentions.writes
        files = [
            key
            for key in files
            if not (writes.is_log(key) or (key in writes.expected and self._is_absent(key)))
            or self._is_prepared(task, key)
        ]
        if files and (secrets := self._recipes.credentials(task)):  # a key with a slash or a dot looks like a path
            files = [key for key in files if not (any(value in key for value in secrets) and self._is_absent(key))]
        inside = tuple(key + "/" for key in (*task.reads[:LONG_LIST], *task.makes))
        globs = [pattern for pattern in globs if not pattern.startswith(inside)]
        value: dict[str, Any] = {"made": True} if any(map(self._mentions.is_made, files)) else {}
        if named.lists and (references := self.store_lists(task, named.lists)):
            value["lists"] = references
        if named.gathered or before.places or before.unseen:
            value |= self._stored_places({*named.gathered, *before.places}, before.unseen)
        values = self.only_values(task, files, variables) if files else set()
        listed = values & self._mentions.listed.paths
        # A glob matches nothing while its start is missing, and that start may be as secret as a file's name.
        starts = {pattern: start_of(pattern) for pattern in globs}
        hidden = self.only_values(task, [*filter(None, starts.values())], variables) if globs else set()
        globs = [pattern for pattern in globs if starts[pattern] not in hidden]
        if absent := {*before.absent, *map(concealed, values - listed), *(concealed(start) + "/" for start in hidden)}:
            value["absent"] = sorted(absent)
        if listed or before.listed:
            value["listed"] = sorted({*before.listed, *map(concealed, listed)})
        if files := [key for key in files if key not in values]:
            value["files"] = [[key, *self._stat_cache.state_if_any(key)] for key in files]
            if links := {link: key for key in files for link in sorted(self._mentions.links.get(key, ()))}:
                value["links"] = links
        if patterns := [pattern for pattern in sorted(globs) if not self._mentions.is_untracked(task, pattern)]:
            value["globs"] = {pattern: self._matches(pattern) for pattern in patterns}
        if names := [name for name in sorted(variables) if self.counts_variable(task, name)]:
            value["variables"] = {name: self.value(name) for name in names}
        return self._records.share(value) if value else ""

    def _is_absent(self, key: str) -> bool:
        return not self._stat_cache.token_if_any(key)

    def counts_variable(self, task: Task, name: str) -> bool:
        return name not in (task.declaration.properties.env or ()) and not self._mentions.is_untracked(task, "$" + name)

    def store_again(self, task: Task, record: Success | None) -> str:
        """`store`, for a task that is taken as up to date. What its action was seen to read stays on record.

        So does what a list or script has named that is not here now, as a temp is not.
        """
        named, is_all_here = self._mentions.of(task), all(map(os.path.lexists, task.reads[:LONG_LIST]))
        before = self.recorded(record) if callable(task.declaration.run) or not is_all_here else NOT_RECORDED
        files = self.files(task, named, [entry[0] for entry in before.files])
        variables = {*named.variables, *before.variables}
        named = named._replace(lists=named.lists.union(map(self.keys_in, before.lists)))
        return self.store(task, files, {*named.globs, *before.globs}, variables, named, before)

    def written_again(self, task: Task, record: Success | None) -> dict[str, str]:
        """`Success.written`, for a task that is taken as up to date.

        With no record its text tells of its logs. Format 1 tells by which files date from the task's attempt.
        """
        if record is None:
            is_made = self._mentions.is_made
            return {key: LOG for key in self._mentions.of(task).appended if left_state(key) and not is_made(key)}
        if record.undeclared is not None:
            return record.written
        named, seconds, made = self._mentions.of(task), record.seconds, record.outputs[0].mtime / 1e9
        if not (seconds and named.is_opaque):
            return {}
        start, end = int((made - seconds) * 1e9) - CLOCK_TICK, int((made + min(seconds, _SLACK)) * 1e9) + CLOCK_TICK
        keys, written = self.files(task, named), {}
        for by_age in map(self._by_age, named.lists if named.given else ()):
            keys += [key for _, key in by_age[bisect_left(by_age, (start,)) : bisect_left(by_age, (end,))]]
        for key in keys:
            if (state := left_state(key)) and not (self._mentions.is_made(key) or is_settings_file(key)):
                if start < int(state.split()[1]) < end:
                    if any(is_in(place, key) for place in named.given):
                        self._mentions.places.claim(key)
                    else:
                        written[key] = state
        self._mentions.writes.note(task, written)
        return written

    def basis(self, task: Task) -> str:
        """A digest of the undeclared files and variables that the task's text names. Empty if it names none."""
        named = self._mentions.of(task)
        keys = self.all_files(task, named)
        files = [(key, self._stat_cache.state_if_any(key)[2]) for key in keys if not self.is_written(key)]
        values = [(name, self.value(name)) for name in sorted(named.variables) if self.counts_variable(task, name)]
        found = [pair for pair in files if pair[1]] + values + self._mentions.stamps(named)
        return digest(str(found)) if found else ""

    def differences(self, task: Task, record: Success) -> tuple[list[str], list[str], list[str]]:
        """The files that have changed, those that will be remade, and the variables that have changed."""
        files, globs, variables, links, *_, lists = self.recorded(record)
        changed, to_be_made = self._compare([e for e in files if self.counts(task, e[0]) and e[0] not in task.reads])
        changed = [key for key in changed if self._change_counts(task, key)]
        changed += [place for place in self._changed_large_places(self.recorded(record)) if self.counts(task, place)]
        properties = task.declaration.properties
        for reference in lists:
            if task.name not in self._mentions.comes_before.get(self.keys_in(reference), ()):
                for keys, more in zip((changed, to_be_made), self._changes_in(reference), strict=True):
                    is_filtered = properties.untracked or properties.after or properties.checkpoint
                    keys += [key for key in more if self.counts(task, key)] if is_filtered else more
        for key in () if changed else self._new_files(task, self.recorded(record)):
            (to_be_made if self._stat_cache.state_if_any(key) is TO_BE_MADE else changed).append(key)
        changed += [link for link, output in links.items() if output not in self._plan.locations.chain(link)]
        for pattern, matches in globs.items():
            if matches != self._matches(pattern) and not self._mentions.is_untracked(task, pattern):
                changed.append(pattern)
        names = [name for name, value in variables.items() if value != self.value(name)]
        to_be_made = [key for key in dict.fromkeys(to_be_made) if key not in task.reads[:LONG_LIST]]
        return [*dict.fromkeys(changed)], to_be_made, [name for name in names if self.counts_variable(task, name)]

    def _changed_large_places(self, recorded: Recorded) -> list[str]:
        """The places with too many files to list, of which any has changed."""
        contents = self._mentions.places.contents
        return [place for place, stamp in recorded.places.items() if stamp != contents(place).stamp]

    def _new_files(self, task: Task, recorded: Recorded) -> Iterator[str]:
        """The files that the task would read now, and did not: those of a new sample, or of a wider target."""
        named = self._mentions.of(task)
        known = [{entry[0] for entry in recorded.files}, *map(self.keys_in, recorded.lists)]
        beyond = [self._beyond(keys, tuple(recorded.lists)) for keys in self.tracked(task, named.lists)]
        # Only an action's attempt, or a script that is not here now, may have told of these places.
        is_action = callable(task.declaration.run)
        for place in recorded.places.keys() - (() if is_action else named.gathered):
            if "*" not in place and (keys := self._mentions.places.contents(place).by_line.get(None)):
                new = self._beyond(keys, tuple(recorded.lists))
                beyond.append(new if is_action else frozenset(key for key in new if _came_after(key, task.name)))
        for key in self.files(task, named, chain(*beyond)):
            maker = self._plan.producers.get(key)
            paths = [key, *(folder for folder in parents_of(key) if maker and folder in maker.makes)]
            if maker and maker.status != UNLISTED and all(keys.isdisjoint(paths) for keys in known):
                if not (self.is_written(key) or self._is_absent(key) or task in self._above(maker)):
                    if maker in self._stat_cache.to_be_made or not self._mentions.places.was_there(key, task):
                        yield key
            elif not maker and all(key not in keys for keys in known) and self._is_new_source(task, recorded, key):
                yield key

    def _is_new_source(self, task: Task, recorded: Recorded, key: str) -> bool:
        places = self._mentions.places
        watched = chain(recorded.places, *(self.load(reference).places for reference in recorded.lists))
        is_watched = any(key in places.contents(place).sources for place in watched)
        return is_watched and not (self.is_written(key) or places.was_there(key, task))

    def _compare(self, files: list[Input]) -> tuple[list[str], list[str]]:
        changed, to_be_made = [], []
        for entry in files:
            key = entry[0]
            state = self._stat_cache.state_if_any(key, entry)
            if state is TO_BE_MADE:
                to_be_made.append(key)
            elif state is ABSENT and any(map(self._can_come_back, [key, *parents_of(key)])):
                continue  # a temp, or the output of a task that this run does not need
            elif state is ABSENT and entry[2] > self._mentions.writes.began:
                continue  # it has come and gone within this run, so tasks made and removed it
            elif self._stat_cache.has_changed(entry, state):
                changed.append(key)
        return changed, to_be_made

    def _can_come_back(self, key: str) -> bool:
        return self._records.knows(key) and bool(self._plan.producers.get(key) or self._plan.unexpanded)

    def _compare_list(self, reference: str) -> tuple[list[str], list[str]]:
        changed, to_be_made = self._compare(self.load(reference).files)
        return [key for key in changed if not self.is_written(key)] + self._changed_large_places(
            self.load(reference)
        ), to_be_made

    def _change_counts(self, task: Task, key: str) -> bool:
        """An edit by hand counts. So does a new version of a side file that one of the task's own inputs came with."""
        writes = self._mentions.writes
        if not writes.explains(key) or self._is_prepared(task, key):
            return True
        writers = writes.writers_of(key)
        if self._is_absent(key) or len(writers) != 1 or writes.is_log(key):
            return False
        return any(dep.name in writers for dep in task.file_deps())

    def _is_prepared(self, task: Task, key: str) -> bool:
        """Whether a named task that this one waits for writes the file, other than by appending."""
        texts = (self._mentions.of(dep) for dep in task.deps[:LONG_LIST] if dep.role is NAMED)
        return any(key in named.written - named.appended for named in texts) and not self._is_absent(key)

    def lost_side_files(self, task: Task) -> list[tuple[str, Task]]:
        """The missing files that a task names and that came with one of its inputs, each with that input's task.

        Where no record says who wrote one, its name and the time at which it was written have to tell.
        """
        named, record = self._mentions.of(task), self._records.success(task.makes) if task.makes else None
        seen = {entry[0]: entry[2] for entry in self.recorded(record).files if entry[1] >= 0}
        keys = [key for key in {*named.files, *seen} if not (os.path.lexists(key) or self._mentions.is_made(key))]
        lost = self._replaced_side_files(task, {*named.files, *seen})
        for key in (key for key in keys if not self._mentions.is_untracked(task, key)):
            from pwflow.remote.files.side_files import starts_of

            writers = self._mentions.writes.writers_of(key)
            makers = {*map(self._plan.producers.get, [*writers, *stems_of(key), *task.reads[:LONG_LIST]])}
            for maker in filter(None, makers):
                # A missing output is made or fetched anyway, and its side files with it.
                comes_when_needed = maker.temps or not all(map(os.path.lexists, maker.makes))
                if maker is task or comes_when_needed or not (made := self._records.success(maker.makes)):
                    continue
                if writers or key in made.side_files:
                    is_its = key in made.side_files or (writers.keys() == {maker.name} and LOG not in writers.values())
                else:
                    age = abs(seen.get(key, 0) - made.outputs[0].mtime) / 1e9
                    is_its = key.startswith(starts_of(maker.makes)) and age <= (made.seconds or 0) + _SLACK
                if is_its:
                    lost.append((key, maker))
        return lost

    def _replaced_side_files(self, task: Task, keys: set[str]) -> list[tuple[str, Task]]:
        """Those that came with an input and have since been written by another task, as with other params."""
        writes, found = self._mentions.writes, []
        for key in keys:
            # If this run has both tasks, a fresh build has no better answer.
            if (last := writes.last_writer(key)) and not self._is_planned(last):
                writers = writes.writers_of(key)
                makers = [dep for dep in task.file_deps() if dep.name in writers]
                if len(makers) == 1 and not (writes.is_log(key) or self._mentions.is_untracked(task, key)):
                    found.append((key, makers[0]))
        return found

    def _is_planned(self, output: str) -> bool:
        maker = self._plan.producers.get(output)
        return maker is not None and maker.status != UNLISTED

    def unrecorded(self, task: Task, record: Success | None) -> list[str]:
        """The sources that the task names, and of which its record says nothing."""
        named, recorded = self._mentions.of(task), self.recorded(record)
        known = [{entry[0] for entry in recorded.files}, *map(self.keys_in, recorded.lists)]
        files = self.files(task, named, filter(None, map(self._newest_in, self.tracked(task, named.lists))))
        given = tuple(f"{folder}/" for folder in named.given)
        files = [key for key in files if not key.startswith(given)]  # it may have written those
        return [key for key in files if not any(key in keys for keys in known) and self._is_plain_source(key)]

    def _is_plain_source(self, key: str) -> bool:
        return os.path.isfile(key) and not self.is_written(key)

    def still_matched(self, task: Task, record: Success, keys: Iterable[str]) -> list[tuple[str, str]]:
        """Those of the files that a glob or a folder of the task's covers, each with that."""
        named = self._mentions.of(task)
        # A program that is given its inputs as well has another use for the folder.
        is_told = re.search(r"[{.]input", self._mentions.code_of(task))
        places = [at for at in named.given & named.sure_places if not (is_told or is_in(at, task.name))]
        keys = [key for key in keys if self.counts(task, key)]
        found = [
            (key, each) for each in {*named.globs, *self.recorded(record).globs} for key in keys if fits(key, each)
        ]
        return found + [(key, at) for at in places for key in keys if is_in(at, key)]

    def expected(self, task: Task, record: Success | None, named: References | None = None) -> list[str]:
        """The files that a task names, and those that its Python action opened last time, existing or not.

        Given what it has `named`, the files in its lists are left out.
        """
        opened = [entry[0] for entry in self.recorded(record).files] if callable(task.declaration.run) else []
        if named is None:
            return self.all_files(task, self._mentions.of(task), opened)
        return self.files(task, named, opened) if named.files or named.globs or opened else []

    def names(self, task: Task) -> list[str]:
        """For `--why`: the undeclared files that a task depends on, and then the variables with their `$`."""
        record = self._records.success(task.makes)
        files = [key for key in self.expected(task, record) if not (self._is_absent(key) or self.is_written(key))]
        variables = sorted({*self._mentions.of(task).variables, *self.recorded(record).variables})
        return files + ["$" + name for name in variables if self.counts_variable(task, name)]
