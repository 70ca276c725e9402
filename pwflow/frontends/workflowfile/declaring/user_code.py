"""Turns an exception from the user's code into an error that shows their lines and none of ours."""

from __future__ import annotations

import os
import sys

from pwflow.errors import Place, PwflowError, show_place, suggest

_PACKAGE = os.path.abspath(os.path.join(__file__, "../../../..")) + os.sep


def explain(error: BaseException, doing: str = "", fallback: Place | None = None) -> PwflowError:
    """`doing` says what the code was called for."""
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
    if isinstance(error, AttributeError):
        return (error.name, dir(error.obj)) if error.name else None
    wanted = str(error).removeprefix("cannot import name '").partition("'")[0]
    return (wanted, dir(sys.modules[error.name])) if error.name in sys.modules else None


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
