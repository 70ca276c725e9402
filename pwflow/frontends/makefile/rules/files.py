"""Finds files and their mtimes, along VPATH too. Each folder is listed only once, as under make."""

from __future__ import annotations

import os
import re
from stat import S_ISLNK

from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.names import members, split_member
from pwflow.frontends.makefile.rules.database import MISSING, NEWEST, OLDEST, RuleDatabase, Target
from pwflow.frontends.makefile.text import SPACE, fill, from_system, parse_pattern, stem_of

SECOND = 10**9


def parse_folders(text: str) -> list[str]:
    return [folder.rstrip("/") or "/" for folder in re.split(f"[{SPACE}:]+", text) if folder]


class FileFinder:
    def __init__(self, database: RuleDatabase, expander: Expander, symlink_times: bool) -> None:
        self._database = database
        self._expander = expander
        self._symlink_times = symlink_times
        self._listings: dict[str, set[str]] = {}
        self.recipes_run = 0
        self.links: set[str] = set()
        """The paths that were found to be symbolic links."""
        self._paths = list(database.search_paths)
        if general := parse_folders(expander.value("VPATH") if expander.lookup("VPATH") else ""):
            self._paths.append((("", ""), general))
        self._stay_in = parse_folders(expander.value("GPATH") if expander.lookup("GPATH") else "")
        self.search_folders = list(dict.fromkeys(folder for _, folders in self._paths for folder in folders))

    def listing(self, folder: str, keep: bool = True) -> set[str]:
        """The names in a folder, given as "" or with a final slash. Do not `keep` one that make has yet to read."""
        names = self._listings.get(folder)
        if names is None:
            try:
                names = {".", "..", *map(from_system, os.listdir(folder or "."))}
            except OSError:
                names = set()
            if keep or not folder:
                self._listings[folder] = names
        return names

    def exists(self, name: str) -> bool:
        if member := split_member(name):
            return self._member_mtime(*member) != MISSING
        cut = name.rfind("/") + 1
        return (name[cut:] or ".") in self.listing(name[:cut])

    def search(self, name: str) -> str | None:
        """Where a search path has the file, or has a rule for it."""
        return next((path for path, _ in self._places(name)), None)

    def _places(self, name: str) -> list[tuple[str, tuple[int, int]]]:
        """The file's first place on the search paths, if it has one, with that place's rank."""
        targets = self._database.targets
        must_be_target = name in targets and targets[name].is_target
        for number, (pattern, folders) in enumerate(self._paths if name[0] != "/" else ()):
            for index, folder in enumerate(folders if stem_of(name, pattern) is not None else ()):
                path = f"{folder.rstrip('/')}/{name}"
                known = targets.get(path.removeprefix("./"))
                if (known and (known.is_target or not must_be_target)) or (self.exists(path) and os.path.exists(path)):
                    return [(path, (number, index))]
        return []

    def mtime(self, target: Target) -> int:
        """Set and return the target's mtime. A file that is not here is looked for on the search paths."""
        mtime = MISSING if target.phony else self.mtime_at(target.path)
        if mtime == MISSING and not target.phony and target.path == target.name:
            found = self.search(target.name) if self._paths else None
            if found is None and target.name.startswith("-l"):
                found = self._library(target.name[2:])
            if found and found.removeprefix("./") != target.name:
                mtime = self._found_at(target, found)
        target.mtime = mtime
        return mtime

    def mtime_at(self, path: str) -> int:
        if path[-1] == ")" and (member := split_member(path)):
            return self._member_mtime(*member)
        try:
            status = os.lstat(path)
            if S_ISLNK(status.st_mode):
                self.links.add(path)
                status = os.stat(path)
            mtime = status.st_mtime_ns
        except (FileNotFoundError, NotADirectoryError, ValueError):
            mtime = MISSING
        except OSError as error:
            self._expander.printer.complain(f"stat: {path}: {error.strerror}")
            return MISSING
        seen = set()
        while self._symlink_times and os.path.islink(path) and path not in seen:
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
            if path.removesuffix("/" + target.name) in self._stay_in:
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
            say(f"Recipe for '{other.name}' will be ignored in favor of the one for '{target.name}'.", place)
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
        if places := [place for candidate in candidates for place in self._places(candidate)]:
            return min(places, key=lambda place: place[1])[0]
        import sysconfig

        system = ["/lib", "/usr/lib", f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/local/lib"]
        return next(filter(os.path.exists, (f"{folder}/{file}" for folder in system for file in candidates)), None)
