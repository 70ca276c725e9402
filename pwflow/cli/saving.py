"""Writes a report, an export or a picture: whole or not at all, and never over a file that pwflow did not write."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress

from pwflow.errors import PwflowError

# Every format but CSV has room near its start to name its maker.
_OURS = rb'made by pwflow|"generator": ?"pwflow"|"runtimeSystem": ?\{\s*"name": ?"pwflow"|\Atask,rule,attempt,host,'


def ending_of(path: str, endings: Collection[str], flag: str) -> str:
    """Also refuses, before any work is done, a path that could not be written."""
    ending = next((ending for ending in endings if path.lower().endswith(ending)), None)
    if ending is None:
        raise PwflowError(f"{flag}: '{path}' must end in one of {', '.join(endings)}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise PwflowError(f"{flag}: {path} is there, and is not a plain file")
        with open(path, "rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        return ending
    except OSError as error:
        raise PwflowError(f"cannot write {path}: {error.strerror}") from None
    if start and not re.search(_OURS, start):
        raise PwflowError(f"{flag}: {path} is there, and pwflow did not write it; remove it, or choose another name")
    return ending


def save(path: str, content: str | bytes) -> None:
    folder, name = os.path.split(os.path.realpath(path))
    draft = os.path.join(folder, f".pwflow-{os.urandom(6).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        os.replace(draft, os.path.join(folder, name))
    except OSError as error:
        raise PwflowError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
