"""What the search has found at each path so far: the task that makes it, or a source file with its stamp."""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISLNK

from pwflow.errors import cannot_look
from pwflow.workflow.declaring.declaration import COMMAND_LINE
from pwflow.workflow.planning.task import GROUP, Task, without_files
from pwflow.workflow.planning.tokens import look_at_files, token_of_status


class Known:
    def __init__(self) -> None:
        self.producers: dict[str, Task | None] = {}
        """For each key, the task that makes it or the directory that it lies in; None for a source."""
        self.tokens: dict[str, str] = {}
        """For each source file, its key, size and mtime as text. This is its one `stat` in a run."""
        self.directories: dict[str, Task] = {}
        """The sources that are directories, each with the group of its writers, which its readers wait for."""
        self.aliases: dict[str, str] = {}
        """For a link or another spelling of what a task makes, the key under which it is made."""
        self.ahead: dict[str, str] = {}
        """The tokens of files that the present search is likely to take for sources."""

    def add_source(self, key: str, follow: bool = False) -> bool:
        """Take the path for a source if it exists, and return whether it does. A link counts only with `follow`."""
        if self.ahead and key in self.ahead:
            self.tokens[key], self.producers[key] = self.ahead.pop(key), None
            return True
        try:
            status = os.stat(key) if follow else os.lstat(key)
            if S_ISLNK(status.st_mode):
                return False
            if S_ISDIR(status.st_mode):
                self.add_directory(key)
            else:
                self.tokens[key] = token_of_status(key, status)
        except PermissionError as error:
            raise cannot_look(error) from None
        except OSError:
            return False
        self.producers[key] = None
        return True

    def add_directory(self, key: str) -> None:
        self.producers[key] = None
        if key not in self.directories:
            self.directories[key] = without_files(key + "/", GROUP, COMMAND_LINE, [])

    def add_alias(self, key: str, other: str) -> None:
        self.aliases[key] = self.aliases.get(other, other)

    def add_sources(self, keys: list[str]) -> bool:
        """Add those that are files, and return whether all are."""
        found = {key: self.ahead.pop(key) for key in keys if key in self.ahead} if self.ahead else {}
        look_at_files([key for key in keys if key not in found] if found else keys, found)
        self.tokens.update(found)
        self.producers.update(dict.fromkeys(found))
        return len(found) == len(keys)

    def shrink_to(self, size: int) -> None:
        """Forget what was found last. Files need no second look."""
        while len(self.producers) > size:
            if (key := self.producers.popitem()[0]) in self.tokens:
                self.ahead[key] = self.tokens.pop(key)

    def forget_source(self, key: str) -> None:
        del self.producers[key]
        self.tokens.pop(key, None)
