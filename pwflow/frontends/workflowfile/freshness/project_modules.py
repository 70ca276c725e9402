"""Which of the project's modules are behind each Python action, and whether any was edited after its fingerprint."""

from __future__ import annotations

from collections.abc import Iterable

from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.planning.sources import look_through_links, times_in
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of
from pwflow.remote.files.stamps import content_digest


class ProjectModules:
    def __init__(self, root: str, recipes: Recipes) -> None:
        self._root = root
        self._recipes = recipes
        self._by_action: dict[int, tuple[str, ...]] = {}
        self._seen: dict[str, tuple[str, str]] = {}
        """The token and the digest of each file."""

    def of(self, task: Task) -> tuple[str, ...]:
        """The modules of a task's Python action. The first call for an action notes the files as they are."""
        run = task.declaration.run
        assert callable(run)
        if id(run) not in self._by_action:
            files = self._recipes.fingerprinter.files(run)
            self._by_action[id(run)] = keys = tuple(key_of(path, self._root) for path in files)
            for key, token in look_through_links([key for key in keys if key not in self._seen]).items():
                self._seen[key] = token, _content(key, token)
        return self._by_action[id(run)]

    def edited(self, keys: Iterable[str] | None = None) -> list[str]:
        """The edited ones among `keys`, or among all modules seen so far."""
        now = look_through_links([*(self._seen if keys is None else filter(self._seen.__contains__, keys))])
        touched = [key for key, token in now.items() if token != self._seen[key][0]]
        return [key for key in touched if _content(key, now[key]) != self._seen[key][1]]


def _content(key: str, token: str) -> str:
    return content_digest(key, times_in(token)[0])
