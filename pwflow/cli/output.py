"""What the command writes beside standard output: its remarks, and the files of reports, exports and pictures.

Such a file is written whole or not at all, and never over one that pwflow did not write.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError

if TYPE_CHECKING:
    from pwflow.views.graph import Vertex

_OURS = rb'made by pwflow|"generator": ?"pwflow"|"runtimeSystem": ?\{\s*"name": ?"pwflow"|\Atask,rule,attempt,host,'
"""How pwflow's own files start. Every format but CSV has room there to name its maker."""
_FOLD_OVER = 60


def say(text: str) -> None:
    sys.stdout.flush()  # so that the two keep their order in one file
    with suppress(OSError):  # the terminal has closed, and there may be tasks to hand back
        print("pwflow: " + text, file=sys.stderr)


def ending_of(path: str, endings: Collection[str], flag: str) -> str:
    """Which of `endings` the path has. A path that `save` must not write is refused here, before any work is done."""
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


def draw(path: str, vertices: Sequence[Vertex], fold_over: int | None = None) -> None:
    """Saves the picture of `--graph`, in the format that the path's ending names."""
    from pwflow.views.graph import FORMATS, build

    convert = FORMATS[ending_of(path, FORMATS, "--graph")]
    save(path, convert(build(vertices, _FOLD_OVER if fold_over is None else fold_over)))
