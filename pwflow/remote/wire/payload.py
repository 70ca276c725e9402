"""Gets this package into another Python: a one-line first stage reads the *payload*, which is its compressed source."""

from __future__ import annotations

import os
import sys

MARKER = b"pwflow:send\n"
"""What the first stage prints. Anything before it is login noise. Open MPI 5 passes on only whole lines."""

# It passes through any login shell inside single quotes, so it holds no quote of that kind, backslash or `!`.
_FIRST_STAGE = (
    "import io,sys;sys.path=list(filter(None,sys.path));import zlib;"
    "link=io.FileIO({fd},closefd=False);{announce}PAYLOAD=io.BufferedReader(link,1).read({size});"
    "exec(zlib.decompress(PAYLOAD))"
)
_ANNOUNCE = 'io.FileIO(1,"w",closefd=False).write(b"pwflow"+b":send%c"%10);'


def received_payload() -> bytes | None:
    """The bytes that this process was started from, unless it was started from files."""
    payload: bytes | None = vars(sys.modules["pwflow"]).get("_payload")
    return payload


def build_payload() -> bytes:
    import zlib

    top = os.path.dirname(os.path.dirname(__file__))
    sources = {}
    for folder, _, names in sorted(os.walk(top)):
        package = "pwflow.remote" + folder[len(top) :].replace(os.sep, ".")
        for name in sorted(name for name in names if name.endswith(".py")):
            is_package = name == "__init__.py"
            with open(os.path.join(folder, name), encoding="utf-8") as file:
                sources[package if is_package else f"{package}.{name[:-3]}"] = is_package, file.read()
    del sources["pwflow.remote.wire.messages"]  # hosts need no types
    boot = sources.pop("pwflow.remote.wire.boot")[1]
    return zlib.compress(f"SOURCES = {sources!r}\n{boot}".encode())


def python_arguments(role: str, payload: bytes | None, fd: int = 0) -> list[str]:
    """What follows `python` to start a process in this role: from files, or from `payload` sent on `fd`."""
    if payload is None:
        source = [os.path.join(os.path.dirname(__file__), "boot.py")]
    else:
        source = ["-c", _FIRST_STAGE.format(fd=fd, size=len(payload), announce=_ANNOUNCE if fd == 0 else "")]
    # `site` can take most of Python's start, and only users' code needs it.
    return [*["-S"] * (role in ("worker", "gateway")), "-X", "utf8", *source, f"pwflow-{role}"]
