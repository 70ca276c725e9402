"""Errors that are the user's to fix. They are shown as a message, never as a traceback of pwflow's own code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable

Place = tuple[str, int]
"""A file and a line in it; line 0 means the file as a whole."""
Warn = Callable[[str, Place | None], object]


_PACKAGE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "")


class PwflowError(Exception):
    """pwflow refused to start or to go on. The message names the cause, and the file and line where there is one."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.place = place

    def __str__(self) -> str:
        return f"{show_place(self.place)}: {self.message}" if self.place else self.message


class LostOutput(PwflowError):
    """Standard output could not be written, as on a full disk."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"cannot write to standard output: {error.strerror}")


class Interrupted(KeyboardInterrupt):
    """A signal has stopped pwflow."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def cannot_look(error: OSError, place: Place | None = None) -> PwflowError:
    return PwflowError(f"cannot look at {error.filename}: {error.strerror}", place)


def show_place(place: Place) -> str:
    file, line = place
    return f"{file}:{line}" if line else file


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " (did you mean 'x'?)" for the known name nearest to `word`, or nothing."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return f" (did you mean '{by_lower[close[0]]}'?)" if close else ""


def from_user_code(error: BaseException, doing: str = "", fallback: Place | None = None) -> PwflowError:
    """Turn an exception from the user's code into an error that shows their lines and none of pwflow's.

    `doing` says what the code was called for. `fallback` is the place to show if no line is the user's.
    """
    import sysconfig
    import traceback

    if isinstance(error, PwflowError) and error.place:
        return error
    ours = (_PACKAGE, "<frozen ")
    libraries = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    stack = traceback.walk_tb(error.__traceback__)
    frames = [(frame, line) for frame, line in stack if not frame.f_code.co_filename.startswith(ours + libraries)]
    places = [(_short(frame.f_code.co_filename), line or 0) for frame, line in frames]
    if isinstance(error, PwflowError):
        message = error.message
    elif isinstance(error, SyntaxError) and error.filename:
        message = f"{type(error).__name__}: {error.msg}"
        places.append((_short(error.filename), error.lineno or 0))
    elif isinstance(error, SystemExit):
        message = error.code if isinstance(error.code, str) else f"exit({error.code or 0}) was called"
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, NameError) and error.name and frames:
        frame = frames[-1][0]
        message += suggest(error.name, [*frame.f_builtins, *frame.f_globals, *frame.f_locals])
    elif isinstance(error, AttributeError | ImportError) and (wrong := _misspelt(error)):
        message += suggest(*wrong)
    if doing:
        message += f"\n  {doing}"
    message += "".join(f"\n  called from {show_place(place)}" for place in list(dict.fromkeys(places[-2::-1]))[:5])
    return PwflowError(message, places[-1] if places else fallback)


def _misspelt(error: AttributeError | ImportError) -> tuple[str, list[str]] | None:
    """The name that was not found, and the names that exist there."""
    if isinstance(error, AttributeError):
        return (error.name, dir(error.obj)) if error.name else None
    wanted = str(error).removeprefix("cannot import name '").partition("'")[0]
    return (wanted, dir(sys.modules[error.name])) if error.name in sys.modules else None


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
