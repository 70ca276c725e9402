"""Turns the master's loop on a second thread while the first is held up in the front end, as by a slow `later`.

So heartbeats are answered and tasks' output is shown. Events only queue up: the core stays with the first thread.
"""

from __future__ import annotations

import _thread

from pwflow.remote.loop import Loop

_TURN = 0.05


class BackgroundLoop:
    """A context manager, to be entered for each call of the front end that may run the user's code."""

    def __init__(self, loop: Loop, heartbeat: float) -> None:
        self._loop = loop
        self._patience = min(heartbeat / 4, 1.0)
        self._calls = 0
        self._is_in_call = False
        self._error: BaseException | None = None
        self._owner = _thread.allocate_lock()
        """Held by the thread that may touch the loop."""
        self._stopped = _thread.allocate_lock()

    def start(self) -> None:
        self._owner.acquire()
        self._stopped.acquire()
        _thread.start_new_thread(self._serve, ())

    def stop(self) -> None:
        self._stopped.release()

    def __enter__(self) -> None:
        self._calls += 1
        self._is_in_call = True
        self._owner.release()

    def __exit__(self, *_: object) -> None:
        self._is_in_call = False
        self._owner.acquire()
        if self._error:
            raise self._error

    def _serve(self) -> None:
        seen = self._calls
        while not self._stopped.acquire(timeout=self._patience):
            while self._is_in_call and self._calls == seen and self._owner.acquire(blocking=False):
                try:
                    self._loop.turn(_TURN)
                except BaseException as error:
                    self._error = error
                    return
                finally:
                    self._owner.release()
            seen = self._calls
