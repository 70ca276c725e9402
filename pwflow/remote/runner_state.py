"""Makes the end of a call look like the end of a process: settings are put back, and open files are written out."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import weakref
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The wrappers in `signal` convert to enums, which over all signals costs more than the rest of a call.
_signal = import_module("_signal")
_SIGNALS = sorted(_signal.valid_signals())
_File = import_module("_io")._IOBase


class ProcessState:
    """The folder, environment, umask, signal handlers and standard streams that each call starts with."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._umask = os.umask(0o077)
        self._environ = os.environb
        self._variables = dict(self._environ)
        self._handlers = list(map(_signal.getsignal, _SIGNALS))
        self._descriptors = [os.dup(number) for number in range(3)]
        self._streams: list[Any] = [None, None, None]
        self.restore()

    def restore(self) -> None:
        self.restore_streams()
        os.umask(self._umask)
        signal.setitimer(signal.ITIMER_REAL, 0)
        handlers = list(map(_signal.getsignal, _SIGNALS))
        if handlers != self._handlers:
            for number, now, before in zip(_SIGNALS, handlers, self._handlers):
                if now != before and before is not None:
                    _signal.signal(number, before)
        # Going through the mapping would decode every variable.
        variables = self._environ._data  # type: ignore[attr-defined]
        for name in variables.keys() - self._variables.keys():
            del self._environ[name]
        if variables != self._variables:
            self._environ.update(self._variables.items() - variables.items())
        os.chdir(self._folder)

    def restore_streams(self) -> None:
        self.flush()
        for number, saved in enumerate(self._descriptors):
            os.dup2(saved, number)
            if not _is_open(self._streams[number]):
                errors = "backslashreplace" if number == 2 else "surrogateescape"
                self._streams[number] = open(number, "w" if number else "r", 1, "utf-8", errors, closefd=False)
        sys.stdin, sys.stdout, sys.stderr = self._streams

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, *self._streams[1:]):
            try:
                stream.flush()
            except Exception:
                pass  # the action closed it, or put something else in its place


class OpenFiles:
    """Finds the files that actions leave open. It searches the heap only when the open descriptors have changed."""

    def __init__(self) -> None:
        self._listing = next(filter(os.path.isdir, ("/proc/self/fd", "/dev/fd")), None)
        self._descriptors = self._list()
        self._lasting: list[weakref.ref[io.IOBase]] = []

    def write_out(self, remains: list[object]) -> None:
        """Flush all files, and close those that only the call's `remains` hold. Raises OSError if writing fails."""
        lasting = [reference() for reference in self._lasting]
        if self._listing and self._list() == self._descriptors and all(map(_is_open, lasting)):
            _flush(lasting)
            return
        del lasting
        files = [each for each in gc.get_objects() if issubclass(type(each), _File) and _is_written(each)]
        references = [weakref.ref(each) for each in files]
        try:
            _flush(files)
        finally:
            # The collector may close a raw file before the layers over it. Held until it is done, they go in order.
            remains.clear()
            gc.collect()
            files.clear()
            self._lasting = [reference for reference in references if _is_open(reference())]
            self._descriptors = self._list()

    def _list(self) -> list[str]:
        return os.listdir(self._listing) if self._listing else []


def _is_open(file: Any) -> bool:
    try:
        return not file.closed
    except (AttributeError, ValueError):  # gone, or detached from its buffer
        return False


def _is_written(file: Any) -> bool:
    try:
        return bool(file.writable() and file.fileno() > 2)
    except Exception:
        return False


def _flush(files: list[Any]) -> None:
    for file in files:
        try:
            file.flush()
        except (ValueError, BrokenPipeError):
            pass  # closed underneath, or nobody reads it any more
