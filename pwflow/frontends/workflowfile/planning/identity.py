"""The other keys under which a task may make a file, because links give its folder several names.

Keys keep the user's spelling, so records outlive a move of the project or of a linked folder. Most folders have one
name that matters, and their files take the search's fast paths.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property

from pwflow.errors import PwflowError, show_place
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, Declaration
from pwflow.frontends.workflowfile.declaring.registry import Registry, claimed_twice
from pwflow.frontends.workflowfile.planning.sources import Known
from pwflow.frontends.workflowfile.planning.task import UNLISTED, Task
from pwflow.model.paths import Locations, added_since, folder_of, folders_above, folders_of, key_of, parents_of
from pwflow.remote.patterns import Pattern


class Spellings:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.locations = Locations(registry.root)
        self.plain: set[str] = set()
        """The folders that were found to have no other name under which a task could write."""
        self._others: dict[str, list[str]] = {}
        self._declared: set[str] = set()
        """The folders of declared files."""
        self._above_outputs: set[str] = set()
        """The locations of the folders that declared files and the literal starts of rules lie in, at any depth."""
        self._linked: dict[str, list[str]] = {}
        """For a location, the other names by which tasks write there."""
        self._file_count = self._rule_count = 0

    def update(self) -> None:
        """Take in what has been declared since the last call. Two declarations of one file are refused here."""
        files, rules = self._registry.files, self._registry.rules.all
        self.locations.forget_listings()
        keys = added_since(files, self._file_count)
        folders = [folder for folder in folders_of(keys) if folder not in self._declared]
        self._declared.update(folders)
        patterns = [pattern for rule in rules[self._rule_count :] for pattern in rule.keys]
        folders += [folder_of(pattern.prefix) for pattern in patterns]
        for start in dict.fromkeys(folder_of(pattern.prefix) for pattern in patterns if _has_wild_folder(pattern)):
            for folder in self.locations.linked_folders_in(start):
                self._note_name(folder, self.locations.of_folder(folder))
        self._file_count, self._rule_count = len(files), len(rules)
        for folder in folders:
            location = self.locations.of_folder(folder)
            self._note_name(folder, location)
            for above in folders_above(location):
                if above in self._above_outputs:
                    break
                self._above_outputs.add(above)
        if folders or (keys and self._registry.directories):
            self.plain.clear()
            self._others.clear()
        if self._linked and not self.are_plain(keys):
            for key in reversed(keys):
                for other in self.of(key)[1:]:
                    if other in files:
                        raise claimed_twice(f"{key}', which is also '{other}", files[key], files[other])

    def of(self, key: str) -> list[str]:
        """The key itself, and then its other spellings."""
        folder = folder_of(key)
        if folder in self.plain:
            return [key]
        return [key, *[other + key[len(folder) :] for other in self._other_names(folder)]]

    def are_plain(self, keys: Sequence[str]) -> bool:
        return all(folder in self.plain or not self._other_names(folder) for folder in folders_of(keys))

    def holds_outputs(self, key: str) -> bool:
        return self.locations.of_folder(key + "/") in self._above_outputs

    def _other_names(self, folder: str) -> list[str]:
        if folder in self._others:
            return self._others[folder]
        location = self.locations.of_folder(folder)
        others = []
        if self._linked or location != folder:
            if location != folder and self._may_be_written(folder):
                self._note_name(folder, location)
            names = [location]
            for above in folders_above(location):
                names += [name + location[len(above) :] for name in self._linked.get(above, ())]
            others = [name for name in dict.fromkeys(names) if name != folder and self._may_be_written(name)]
        if others:
            self._others[folder] = others
        else:
            self.plain.add(folder)
        return others

    def _note_name(self, folder: str, location: str) -> None:
        if folder != location and folder not in (names := self._linked.setdefault(location, [])):
            for name in (location, *names):
                self.plain.discard(name)
                self._others.pop(name, None)
            names.append(folder)

    def _may_be_written(self, folder: str) -> bool:
        registry = self._registry
        if folder in self._declared or not registry.directories.keys().isdisjoint(parents_of(folder)):
            return True
        return any(rule.may_write_in(folder) for rule in registry.rules.all)


def _has_wild_folder(pattern: Pattern) -> bool:
    return "/" in "".join(pattern.literals[1:]) or any(map(pattern.may_hold_slash, pattern.names))


# Refuses tasks whose outputs are in each other's way, or in the way of their own inputs.


class Claims:
    def __init__(self, registry: Registry, known: Known, locations: Locations) -> None:
        self._registry = registry
        self._locations = locations
        self._producers = known.producers
        self._source_directories = known.directories
        self._directories: dict[str, Task] = {}
        self._folders_of_outputs: dict[str, Task] = {}
        self._last_list: tuple[object, tuple[str, ...]] = None, ()

    def check(self, tasks: list[Task]) -> None:
        has_directories = self._registry.has_directories
        for task in tasks:
            if len(task.makes) > 1:
                self._check_side_outputs(task)
            if has_directories:
                self._check_directories(task)
            if self._source_directories and task.deps:
                self._check_own_inputs(task)

    def _check_own_inputs(self, task: Task) -> None:
        reads = task.reads if len(task.reads) <= LONG_LIST else self._long_list(task.reads)
        for folder in filter(self._source_directories.__contains__, reads):
            location = self._locations.of_folder(folder + "/")
            for key in task.makes:
                if folder in parents_of(key) or location in folders_above(self._locations.of_folder(folder_of(key))):
                    raise PwflowError(
                        f"the output {key} lies in the input {folder}/, so the task could never be up to date; "
                        "list the files that it reads, with `glob`",
                        task.place,
                    )

    def _long_list(self, reads: tuple[str, ...]) -> tuple[str, ...]:
        """Only its directories. Many tasks may share the list, so the last one is remembered."""
        if reads is not self._last_list[0]:
            self._last_list = reads, tuple(filter(self._source_directories.__contains__, reads))
        return self._last_list[1]

    def _parents(self, key: str) -> list[str]:
        """The folders above a key, both as it is spelled and where it really lies."""
        location = self._locations.of(key)
        return parents_of(key) + parents_of(location) * (location != key)

    def _check_side_outputs(self, task: Task) -> None:
        """A rule that was chosen for one of its outputs may have another that is some other task's."""
        for key in task.makes:
            other = self._producers.get(key)
            if other is task or other is None or other.status == UNLISTED:
                self._producers[key] = task
                rival = self._registry.files.get(key, task.declaration)
            else:
                rival = other.declaration
            if rival is not task.declaration or self._producers[key] is not task:
                raise claimed_twice(key, task.declaration, rival)

    @cached_property
    def _declared_folders(self) -> dict[str, str]:
        return {parent: key for key in self._registry.files for parent in self._parents(key)}

    def _check_directories(self, task: Task) -> None:
        """A directory output is moved aside as a whole, so it must hold nothing that is not its own."""
        for path, key in zip(task.output, task.makes, strict=True):
            for parent in self._parents(key):
                holder = self._directories.get(parent)
                outer = holder.declaration if holder else self._registry.directories.get(parent)
                if outer:
                    raise _holds(parent, outer, f"{key}, the output of the task at {show_place(task.place)}")
                self._folders_of_outputs.setdefault(parent, task)
            if path[-1] != "/":
                continue
            location = self._locations.of(key)
            self._directories[key] = self._directories[location] = task
            if inner := self._folders_of_outputs.get(key) or self._folders_of_outputs.get(location):
                raise _holds(key, task.declaration, f"the output of the task at {show_place(inner.place)}")
            if declared := self._declared_folders.get(key) or self._declared_folders.get(location):
                place = show_place(self._registry.files[declared].site.place)
                raise _holds(key, task.declaration, f"{declared}, the output of the task at {place}")
            real = os.path.realpath(key).rstrip("/") + "/"
            for precious in [*self._registry.sources, ".pwflow"]:
                if (os.path.realpath(precious) + "/").startswith(real):
                    raise _holds(key, task.declaration, key_of(precious, self._registry.root))


def _holds(key: str, declaration: Declaration, what: str) -> PwflowError:
    return PwflowError(f"the directory output {key}/ would hold {what}", declaration.site.place)
