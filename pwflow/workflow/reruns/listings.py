"""Tells from one listing of a folder that many outputs are missing. A listing goes stale, so only previews use it."""

from __future__ import annotations

import os

_ASKED_BEFORE_LISTING = 64
_MOST_COUNTED = 10_000


class Listings:
    def __init__(self) -> None:
        self._asked: dict[str, int] = {}
        self._names: dict[str, set[str]] = {}

    def surely_lack(self, key: str) -> bool:
        """Some file systems ignore case or normalise accents, so a name that could match in that way is not sure."""
        folder, slash, name = key.rpartition("/")
        names = self._names.get(folder + slash)
        if names is None:
            self._count(folder + slash)
            return False
        return name.isascii() and name.lower() not in names

    def _count(self, folder: str) -> None:
        if len(self._asked) > _MOST_COUNTED:
            self._asked.clear()
        self._asked[folder] = asked = self._asked.get(folder, 0) + 1
        if asked == _ASKED_BEFORE_LISTING:
            try:
                self._names[folder] = set(map(str.casefold, os.listdir(folder + ".")))
            except FileNotFoundError:
                self._names[folder] = set()
            except OSError:
                pass  # each file is looked at, and any error is told for it
