"""The dispatcher's side of its connection to one make."""

from __future__ import annotations

import os
from binascii import b2a_base64
from collections import deque
from collections.abc import Callable
from shlex import quote
from typing import TYPE_CHECKING

from pwflow.dispatching.recipes import Recipe, Stamped
from pwflow.graph.paths import show_name
from pwflow.remote import protocol
from pwflow.remote.channel import Channel
from pwflow.remote.loop import Loop
from pwflow.remote.processes import MARK
from pwflow.remote.spawning import THREAD_COUNTS

if TYPE_CHECKING:
    from pwflow.dispatching.serving import Dispatcher

_SET_BY_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


class Client:
    def __init__(self, loop: Loop, fd: int, dispatcher: Dispatcher) -> None:
        self._loop = loop
        self._dispatcher = dispatcher
        self._channel = Channel(loop, fd, os.dup(fd), protocol.DOWNWARD_LIMIT, self._heard, self._gone)
        self._known: dict[int, Recipe] = {}
        self._open: dict[int, Recipe] = {}
        self._withdrawn: set[Recipe] = set()
        self._unwritten: deque[Callable[[], object]] = deque()
        self._unset: list[str] = []
        self.variables: dict[str, str] = {}
        """What its jobs get beside the environment that hosts inherit from us, or in place of a worker's own values."""
        self.is_killing = False
        self.outcome = "failed"

    def preamble(self, folder: str) -> str:
        unset = f"unset -v {' '.join(self._unset)}\n" if self._unset else ""
        return unset + (f"cd -P {quote('./' + folder)}\n" if folder != "." else "")

    def _heard(self, line: bytes) -> None:
        message = protocol.decode(line)
        op = message["op"]
        if op == "submit":
            recipe = Recipe(self, message, [self._known[number] for number in message["needs"]])
            self._known[recipe.number] = self._open[recipe.number] = recipe
            self._dispatcher.submit(recipe)
        elif op == "written":
            self._unwritten.popleft()()
        elif op == "environment":
            wanted, given = message["variables"], {*message["given"], *THREAD_COUNTS}
            self._unset = [name for name in os.environ if name not in wanted and name.isidentifier() and name != MARK]
            self.variables = {
                name: value
                for name, value in wanted.items()
                if (os.environ.get(name) != value or name in given) and name not in _SET_BY_THE_SHELL
            }
        elif op == "withdraw":
            self.withdraw(message["kill"])
        elif op == "done":
            self.outcome = message["outcome"]

    def withdraw(self, kill: bool) -> None:
        self.is_killing |= kill
        self._withdrawn.update(self._open.values())
        self._dispatcher.call_off(list(self._open.values()), kill)

    def _gone(self, problem: str | None) -> None:
        while self._unwritten:
            self._unwritten.popleft()()
        self.withdraw(kill=True)
        self._dispatcher.client_gone(self)

    def write(self, recipe: Recipe, stream: int, data: bytes, done: Callable[[], object]) -> None:
        if self._channel.closed:
            done()
        else:
            self._unwritten.append(done)
            text = b2a_base64(data, newline=False).decode()
            self._channel.send(protocol.encode({"op": "output", "id": recipe.number, "stream": stream, "data": text}))

    def sighted(self, recipe: Recipe, unseen: list[Stamped]) -> None:
        if unseen:
            self.say(recipe, f"failed: the master does not see {unseen[0][0]} as it was written")
        self.ended(recipe, not unseen)

    def say(self, recipe: Recipe, text: str) -> None:
        """After all that the job has printed."""
        self.write(recipe, 2, os.fsencode(f"pwflow: {show_name(recipe.name)} {text}\n"), lambda: None)

    def abandoned(self, recipe: Recipe) -> None:
        """The cause of a failure is told in the same turn, and is to reach the make before this."""
        has_failed = recipe.has_begun or recipe not in self._withdrawn
        if has_failed and recipe.stops_its_make and recipe not in self._withdrawn:
            self.withdraw(kill=False)  # at once, since the make may be busy
        self._loop.post(lambda: self.ended(recipe, False if has_failed else None))

    def ended(self, recipe: Recipe, succeeded: bool | None) -> None:
        if self._open.pop(recipe.number, None):
            message = {"op": "ended", "id": recipe.number, "succeeded": succeeded, "was_killed": recipe.was_killed}
            self._channel.send(protocol.encode(message))
        recipe.script, recipe.by_hand, recipe.reads = "", "", []

    def close(self) -> None:
        """The run is over, whatever it still waits for."""
        for recipe in list(self._open.values()):
            self.ended(recipe, False if recipe.has_begun else None)
        self._channel.flush()
        self._channel.close()
