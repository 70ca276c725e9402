"""Errors that are the user's to fix. They are shown as a message, never as a traceback of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable

Place = tuple[str, int]
"""A file and a line in it; line 0 means the file as a whole."""
Warn = Callable[[str, Place | None], object]


class PwflowError(Exception):
    """pwflow refused to start or to go on. The message names the cause, and the file and line where there is one."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.place = place

    def __str__(self) -> str:
        return f"{show_place(self.place)}: {self.message}" if self.place else self.message


class LostOutput(PwflowError):
    def __init__(self, error: OSError) -> None:
        super().__init__(f"cannot write to standard output: {error.strerror}")


class Interrupted(KeyboardInterrupt):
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
