"""Makes the readers of a source directory wait for the tasks that write into it, also through its links.

Each such directory has a group task, on which its readers depend. The group's dependencies are the writers: the `file`
tasks declared in the directory, the rules on record as having made a file there, and any other task of the run with an
output there.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from pwflow.errors import PwflowError, show_place
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.planning.refusals import Missing
from pwflow.frontends.workflowfile.planning.search import Search
from pwflow.frontends.workflowfile.planning.task import GROUP, LATER, OPTIONAL, UNLISTED, Task, upstream, without_files
from pwflow.model.paths import Locations, added_since, folder_of, folders_above, show_name
from pwflow.remote.finding import is_set_aside

T = TypeVar("T")


class _ByFolder(Generic[T]):
    """An index of items by their paths, which finds those under a folder at any depth."""

    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self._in: dict[str, list[T]] = {}
        self._under: dict[str, list[list[T]]] = {}

    def add(self, key: str, item: T) -> None:
        folder = folder_of(key)
        if folder not in self._in:
            self._in[folder] = []
            for above in folders_above(self._locations.of_folder(folder)):
                self._under.setdefault(above, []).append(self._in[folder])
        self._in[folder].append(item)

    def under(self, folders: Iterable[str]) -> list[T]:
        return [item for folder in folders for items in self._under.get(folder, ()) for item in items]


class DirectoryWriters:
    """Connects each source directory's group to its writers, as tasks enter the plan."""

    def __init__(self, registry: Registry, search: Search) -> None:
        self._registry = registry
        self._search = search
        self._locations = locations = search.spellings.locations
        self._declared: _ByFolder[str] = _ByFolder(locations)
        self._declared_count = 0
        self._listed: _ByFolder[Task] = _ByFolder(locations)
        self._seen: set[Task] = set()
        self._readers: dict[Task, list[Task]] = {}
        """For each group and each temp, the tasks that wait for it directly."""
        self._optional: dict[Task, Task] = {}  # the `optional` task that wraps a task
        self._keys: dict[Task, str] = {}  # each group's directory
        self._folders: dict[Task, list[str]] = {}
        """For each group, the location of its directory and of the folders that its links lead to."""
        self._groups_at: dict[str, list[Task]] = {}
        self._named: dict[Task, list[Task]] = {}
        """For each group, the writers that were found by the names of their outputs."""
        self._placed: dict[Task, set[Task]] = {}  # the writers that each group has been given

    def connect(self, earlier: list[Task], added: list[Task]) -> bool:
        """Give the groups among `added` their writers. Returns whether any task has gained a dependency."""
        self._note(added if self._seen else earlier + added)
        groups = [task for task in added if task in self._keys]
        for group in groups:
            if group not in self._named:
                self._named[group] = self._find_named(group)
        return sum(map(self._place_writers, groups)) > 0

    def check(self, added: list[Task], later: Task | None) -> None:
        """Refuse a missing directory with no writer, or a writer that the task `later` has added too late.

        Call this when `connect` has nothing more to add.
        """
        for task in added:
            if (key := self._keys.get(task)) and not self._placed[task] and not os.path.exists(key):
                for reader in self._readers.get(task, ()):
                    raise Missing(key).error(reader.name, reader.declaration, self._registry)
                raise Missing(key).error(None, None, self._registry)
        if later:
            self._check_not_too_late(added, later)

    def _note(self, tasks: list[Task]) -> None:
        directories = self._search.known.directories
        self._keys.update({directories[key]: key for key in added_since(directories, len(self._keys))})
        for task in tasks:
            if task not in self._seen:
                self._seen.add(task)
                for key in task.makes:
                    self._listed.add(key, task)
                for dep in task.deps:
                    if dep in self._keys or dep.declaration.properties.temp:
                        self._readers.setdefault(dep, []).append(task)
                    if task.role is OPTIONAL:
                        self._optional[dep] = task

    def _find_named(self, group: Task) -> list[Task]:
        """The writers that are declared in the group's directory, or that made a file which is there."""
        files, search = self._registry.files, self._search
        for key in added_since(files, self._declared_count):
            self._declared.add(key, key)
        self._declared_count = len(files)
        folders = self._folders[group] = []
        paths = list(self._walk(self._keys[group], folders))
        for folder in folders:
            self._groups_at.setdefault(folder, []).append(group)
        writers = []
        for key in self._declared.under(folders):
            writers.append(search.task_of(key))
        for key in paths:
            with suppress(PwflowError):  # an input function may fail for the sample of an old file
                task = search.task_of(key)
                writers += [task] * (task not in search.problems)
        return [task for task in writers if task and not task.is_temp]

    def _walk(self, key: str, folders: list[str]) -> Iterator[str]:
        """Yield the targets of the links under a directory, and what rules have made there. Fills `folders`."""
        search, rules = self._search, self._registry.rules
        folders.append(self._locations.of_folder(key + "/"))
        top = os.path.join(os.path.realpath(key), "")  # as in its stamp, a link to a folder above it is not followed
        pending, seen = folders[:], set()
        while pending:
            folder = pending.pop()
            if folder in seen:
                continue
            seen.add(folder)
            for entry in _entries(folder):
                path = folder + entry.name
                if entry.is_symlink():
                    if not os.path.isfile(path) and not top.startswith(os.path.join(os.path.realpath(path), "")):
                        folders.append(self._locations.of_folder(path + "/"))
                        pending.append(folders[-1])
                    yield from self._locations.chain(path)[1:]
                elif entry.is_dir():
                    pending.append(path + "/")
                for spelling in search.spellings.of(path) if rules.all else ():
                    if spelling not in search.known.producers and rules.matches(spelling):
                        yield from [spelling] * search.records.knows(spelling)

    def _place_writers(self, group: Task) -> bool:
        """Add the group's new writers. A writer that depends on a reader comes before the other readers only."""
        placed = self._placed.setdefault(group, set())
        listed = [task for task in self._listed.under(self._folders[group]) if task.status != UNLISTED]
        writers = [task for task in dict.fromkeys(listed + self._named[group]) if task not in placed]
        # A temp file that another task reads is an intermediate. Waiting for it would remake it in every run.
        writers = [task for task in writers if not (task.is_temp and self._is_read(task))]
        if not writers:
            return False
        placed.update(writers)
        writers = [self._optional.get(task, task) for task in writers]
        following = _following(group, writers)
        group.deps = group.deps + [task for task in writers if task not in following]
        if late := [task for task in writers if task in following]:
            rest = without_files(f"what is added to {group.name}", GROUP, group.declaration, late)
            for reader in self._readers.get(group, ()):
                if reader not in following:
                    reader.deps = [*reader.deps, rest]
        return True

    def _is_read(self, temp: Task) -> bool:
        return any(task.has_action or not task.parts for task in self._readers.get(temp, ()))

    def _check_not_too_late(self, added: list[Task], later: Task) -> None:
        """Refuse a new writer if a reader waits for no `later`, since that reader may already have started."""
        late: dict[Task, Task] = {}
        for task in added:
            for key in () if task.is_temp else task.makes:
                for above in folders_above(self._locations.of_folder(folder_of(key))):
                    for group in self._groups_at.get(above, ()):
                        if task not in self._placed[group]:
                            late.setdefault(group, task)
        for group, writer in late.items():
            following = _following(group, [later, writer])
            for reader in self._readers.get(group, ()):
                if reader.has_action and reader not in following and not _waits_for_later(reader):
                    raise PwflowError(
                        f"{show_name(reader.name)} reads {group.name}, and the `later` at {show_place(later.place)} "
                        f"adds {show_name(writer.name)} to that folder; give this task that `later` as `after`",
                        reader.place,
                    )


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder + ".") as entries:
            return sorted((entry for entry in entries if not is_set_aside(entry.name)), key=lambda entry: entry.name)
    except OSError:
        return []  # whatever stamps the directory reports one that cannot be read


def _following(group: Task, tasks: list[Task]) -> set[Task]:
    """Those of the tasks and their dependencies that depend on the group."""
    readers, found, pending = upstream(tasks), set(), [group]
    while pending:
        for task in readers.get(pending.pop(), ()):
            if task not in found:
                found.add(task)
                pending.append(task)
    return found


def _waits_for_later(task: Task) -> bool:
    return any(each.role is LATER for each in upstream([task]))
