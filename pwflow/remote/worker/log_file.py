"""A task's `log`. Its processes write to the file themselves, so a slow disk holds up no other task."""

from __future__ import annotations

import os
from contextlib import suppress
from zlib import crc32

from pwflow.remote.files.aside import make_folders, share
from pwflow.remote.wire.protocol import OUTPUT_WINDOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.wire.loop import Stepper, Steps
    from pwflow.remote.wire.messages import LogTarget
    from pwflow.remote.worker.spawning import Relay

_TAIL = 4096
_PIECE = 64 << 10
_PAUSE = 0.5


class LogFile:
    """Empties the log before an attempt. Under staged storage, it also sends the master what is written to it."""

    def __init__(self, log: LogTarget, attempt: int, relay: Relay, stepper: Stepper) -> None:
        self._log = log
        self._attempt = attempt
        self._relay = relay
        self._stepper = stepper
        self._sent = self._checksum = 0
        self._is_following = False

    def begin(self) -> Steps:
        yield from self._stepper.do(self._create)
        if "on_master" in self._log:
            self._is_following = True
            self._start_over()
            self._follow()

    def _create(self) -> None:
        path = self._log["path"]
        try:
            make_folders(os.path.dirname(path))
            emptying = 0 if "shared" in self._log else os.O_TRUNC
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | emptying, 0o666))
        except OSError as error:
            raise OSError(f"cannot write its log {path}: {error.strerror}") from None
        if os.path.isfile(path):
            share(path)

    def end(self) -> Steps:
        """Returns the end of the log, once the master has all of it."""
        if self._is_following:
            self._is_following = False
            if (yield from self._stepper.do(self._checksum_on_disk)) != self._checksum:  # as after `> {log}`
                self._start_over()
            while self._send_news():
                yield from self._stepper.sleep(0.005)
        return (yield from self._stepper.do(self._tail))

    def _follow(self) -> None:
        if self._is_following:
            self._stepper.after(0.005 if self._send_news() else _PAUSE, self._follow)

    def _start_over(self) -> None:
        self._sent = self._checksum = 0
        self._relay.forward(self._attempt, 1, b"", 0)

    def _send_news(self) -> bool:
        """Returns whether more is left to send."""
        with suppress(OSError), open(self._log["path"], "rb") as file:
            if file.seek(0, os.SEEK_END) < self._sent:
                self._start_over()
            file.seek(self._sent)
            while self._relay.uncredited < OUTPUT_WINDOW:
                if not (data := file.read(_PIECE)):
                    return False
                self._relay.forward(self._attempt, 1, data, self._sent)
                self._sent, self._checksum = self._sent + len(data), crc32(data, self._checksum)
            return True
        return False

    def _checksum_on_disk(self) -> int:
        checksum = 0
        with suppress(OSError), open(self._log["path"], "rb") as file:
            for start in range(0, self._sent, _PIECE):
                checksum = crc32(file.read(min(_PIECE, self._sent - start)), checksum)
        return checksum

    def _tail(self) -> str:
        with suppress(OSError), open(self._log["path"], "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            return file.read(_TAIL).decode("utf-8", "replace")
        return ""
