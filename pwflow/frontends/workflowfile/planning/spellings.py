"""Finds the other keys under which a task may make a file, where links give its folder several names.

Keys keep the user's spelling, so that records outlive a move of the project or of a linked folder. Most folders have
only one name that matters; these are called plain.
"""

from __future__ import annotations

from collections.abc import Sequence

from pwflow.frontends.workflowfile.declaring.registry import Registry, claimed_twice
from pwflow.model.paths import Locations, added_since, folder_of, folders_above, folders_of, parents_of
from pwflow.remote.patterns import Pattern


class Spellings:
    """The names of the folders that tasks write in. See model/paths.py for keys and locations."""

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
        """Take in what has been declared since the last call, and refuse two declarations of one file."""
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
        """True if some task's outputs may lie under this folder."""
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
