"""The project's modules behind each Python action, and whether any has been edited since its fingerprint was taken."""

from __future__ import annotations

from collections.abc import Iterable

from pwflow.graph.paths import key_of
from pwflow.workflow.planning.task import Task
from pwflow.workflow.planning.tokens import look_through_links, times_in
from pwflow.workflow.reruns.recipes import Recipes


class Modules:
    def __init__(self, root: str, recipes: Recipes) -> None:
        self._root = root
        self._recipes = recipes
        self._by_action: dict[int, tuple[str, ...]] = {}
        self._tokens: dict[str, str] = {}

    def of(self, task: Task) -> tuple[str, ...]:
        """For a task with a Python action. The first call for an action notes the files as they are."""
        run = task.declaration.run
        assert callable(run)
        if id(run) not in self._by_action:
            files = self._recipes.fingerprinter.files(run)
            self._by_action[id(run)] = keys = tuple(key_of(path, self._root) for path in files)
            self._tokens |= look_through_links([key for key in keys if key not in self._tokens])
        return self._by_action[id(run)]

    def edited(self, keys: Iterable[str] | None = None) -> list[str]:
        """Of `keys`, or of all modules seen so far."""
        now = look_through_links(self._tokens if keys is None else keys)
        return [key for key, token in now.items() if times_in(token)[:2] != times_in(self._tokens.get(key, token))[:2]]
