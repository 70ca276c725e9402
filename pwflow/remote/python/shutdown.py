"""Ends an action's process as Python would, except that what goes wrong on the way fails the task.

Python's own shutdown would hide those errors, and would take longer than a short action.
"""

from __future__ import annotations

import atexit
import builtins
import gc
import io
import os
import sys
import weakref
from importlib import import_module

from pwflow.remote.python.isolation import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_File = import_module("_io")._IOBase
_plain_open = io.open
_failed_writes: list[OSError] = []
_inner_layers: set[Any] = set()
"""The buffers under open files, kept alive: the garbage collector could close one before the file is flushed."""


class _Open:
    """Replaces `open`. This is not a function, which would become a method in a class that stores it."""

    __module__, __name__, __wrapped__ = "io", "open", _plain_open

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        file = _plain_open(*arguments, **keywords)
        buffer = getattr(file, "buffer", file)
        raw = getattr(buffer, "raw", None)
        if type(raw) is io.FileIO and raw.writable():
            _watch(raw, raw if buffer is file else buffer)
        return file


def watch_writes() -> None:
    """Note every failed write from now on. Python says nothing if one fails as it flushes a dropped file."""
    builtins.open = io.open = _Open()


def _watch(raw: Any, held: Any) -> None:
    path = raw.name if isinstance(raw.name, int) else os.path.abspath(raw.name)

    def noting(method: Any, *arguments: Any) -> Any:
        try:
            return method(raw, *arguments)
        except (ConnectionError, BlockingIOError):
            raise
        except OSError as error:
            _failed_writes.append(OSError(error.errno, error.strerror, path))
            raise

    def close() -> None:
        _inner_layers.discard(held)
        vars(raw).pop("write", None)
        vars(raw).pop("close", None)
        noting(io.FileIO.close)

    _inner_layers.add(held)
    raw.write, raw.close = lambda data: noting(io.FileIO.write, data), close


def wait_for_threads() -> None:
    if threading := sys.modules.get("threading"):
        getattr(threading, "_shutdown", lambda: None)()


def run_exit_handlers() -> None:
    """Run the `atexit` handlers, and raise the first error of any."""
    errors: list[Any] = []
    hooks = sys.unraisablehook, sys.excepthook
    sys.unraisablehook = lambda unraisable: errors.append(unraisable.exc_value)
    sys.excepthook = lambda _, error, __: errors.append(error)  # `weakref.finalize` reports through this one
    try:
        atexit._run_exitfuncs()
    except SystemExit as error:
        errors.append(error)
    finally:
        sys.unraisablehook, sys.excepthook = hooks
    for each in errors:
        if not isinstance(each, SystemExit) or each.code:
            raise each


def close_files(remains: list[object], modules: list[str]) -> None:
    """Drop the objects in `remains` and the user's own among `modules`, then close the files that stay open.

    Raises OSError if a write to a file that still exists has failed, at any time.
    """
    files = [each for each in gc.get_objects() if issubclass(type(each), _File) and _is_written(each)]
    references = [weakref.ref(each) for each in files]
    remains.clear()
    for name in modules:
        if is_users(getattr(sys.modules.get(name), "__dict__", {})):
            del sys.modules[name]
    gc.collect()  # objects such as a ZipFile write their end now, to files that are still held
    _flush(files)
    files.clear()
    left = [file for file in (reference() for reference in references) if _is_written(file)]
    for file in sorted(left, key=_depth):
        _flush([file], "close")
    _flush([*_inner_layers, sys.stdout, sys.stderr])
    for error in _failed_writes:
        if isinstance(error.filename, int) or os.path.exists(error.filename):
            raise error


def _depth(file: Any) -> int:
    """A file's layer, outermost first: text, a compressor, a buffer, the file itself."""
    if isinstance(file, io.TextIOBase):
        return 0
    return 2 if isinstance(getattr(file, "raw", None), io.FileIO) else 3 if isinstance(file, io.FileIO) else 1


def _is_written(file: Any) -> bool:
    try:
        return bool(file.writable() and file.fileno() > 2)
    except Exception:
        return False


def _flush(files: list[Any], method: str = "flush") -> None:
    for file in files:
        try:
            getattr(file, method)()
        except (AttributeError, ValueError, BrokenPipeError):
            pass  # it is no file, or closed underneath, or nobody reads it any more


def leave(status: int, has_libraries: bool) -> None:
    """End the process. With libraries, go through C's `exit`, in which HDF5 and the like write out their buffers."""
    if has_libraries:
        try:
            import ctypes

            ctypes.PyDLL(None).exit(status)
        except (ImportError, OSError):
            pass  # this Python was built without ctypes
    os._exit(status)
