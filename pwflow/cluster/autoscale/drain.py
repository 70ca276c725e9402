"""`pwflow --drain HOST`, on both sides. A file asks and a file answers, so it works wherever the folder is seen."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from pwflow.cluster.registry import HostRegistry
from pwflow.errors import PwflowError, suggest
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire.loop import Loop
from pwflow.state.folder import FOLDER, cannot_write
from pwflow.state.lock import is_any_alive

_REQUESTS = os.path.join(FOLDER, "drain")
_ASK, _TAKEN, _ANSWER = ".ask", ".taken", ".answer"
_INTERVAL = 0.5


class DrainRequests:
    """The master's side: takes each request, and answers it when the host has left."""

    def __init__(self, loop: Loop, registry: HostRegistry) -> None:
        self._loop = loop
        self._registry = registry
        self._waiting: dict[str, int] = {}
        registry.on_gone.append(lambda index, _: self.answer(index))
        loop.call_later(_INTERVAL, self._poll)

    def _poll(self) -> None:
        with suppress(OSError):
            for name in os.listdir(_REQUESTS):
                if name.endswith(_ASK):
                    self._take(os.path.join(_REQUESTS, name.removesuffix(_ASK)))
        self._loop.call_later(_INTERVAL, self._poll)

    def _take(self, stem: str) -> None:
        os.rename(stem + _ASK, stem + _TAKEN)
        with open(stem + _TAKEN, errors="replace") as file:
            name = file.read(300)
        present = self._registry.present
        if name in present:
            self._waiting[stem] = present[name]
            self._registry.drain(present[name], "it was asked to")
        else:
            _write_atomically(stem + _ANSWER, f"no host {name!r} is working for this run{suggest(name, present)}")

    def answer(self, index: int) -> None:
        for stem in [stem for stem, host in self._waiting.items() if host == index]:
            del self._waiting[stem]
            with suppress(OSError):
                if os.path.exists(stem + _TAKEN):  # the asker removes this file when it stops waiting
                    _write_atomically(stem + _ANSWER, "")

    def close(self) -> None:
        for index in set(self._waiting.values()):
            self.answer(index)


def ask_to_drain(host: str, patience: float, say: Callable[[str], object]) -> None:
    """Returns when the host has left the run. The master has `patience` seconds to take the request."""
    if not is_any_alive(FOLDER):
        raise PwflowError("no run is going in this folder")
    stem = os.path.join(_REQUESTS, os.urandom(8).hex())
    deadline = time.monotonic() + patience
    has_said = False
    try:
        make_folders(_REQUESTS)
        _write_atomically(stem + _ASK, host)
        while is_any_alive(FOLDER):
            files = {os.path.join(_REQUESTS, name) for name in os.listdir(_REQUESTS)}  # NFS caches a failed look-up
            if stem + _ANSWER in files:
                with open(stem + _ANSWER, errors="replace") as file:
                    if refusal := file.read():
                        raise PwflowError(refusal)
                break
            if stem + _ASK in files and time.monotonic() > deadline:
                raise PwflowError("the master does not answer; it may have been killed")
            if stem + _TAKEN in files and not has_said:
                has_said = True
                say(f"waiting for the tasks on {host} to end")
            time.sleep(0.1)
    except OSError as error:
        raise cannot_write(error) from None
    finally:
        for suffix in (_ASK, _TAKEN, _ANSWER):
            with suppress(OSError):
                os.unlink(stem + suffix)
    say(f"{host} has left the run")


def _write_atomically(path: str, text: str) -> None:
    with open(path + ".new", "w", errors="replace") as file:
        file.write(text)
    os.rename(path + ".new", path)
