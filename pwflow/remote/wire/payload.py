"""Gets this package into another Python: a one-line first stage reads the *payload*, and runs `boot.py` from it.

A payload starts with the size of its *common part*, in 4 bytes. That part goes on with two zlib streams: the text of
`boot.py`, and each other module's path and text, separated by NULs. What follows is sent only to a Python that can use
it: a line that names the kind of bytecode, and a zlib stream with the modules that every worker imports, compiled.
"""

from __future__ import annotations

import os
import sys

MARKER = b"pwflow:send\n"
"""What the first stage prints. Anything before it is login noise. Open MPI 5 passes on only whole lines."""
_WITH_BYTECODE = b"pwflow:all,"  # comes just before the marker

# It passes through any login shell inside single quotes, so it holds no quote of that kind, backslash or `!`.
_FIRST_STAGE = (
    "import io,sys;sys.path=list(filter(None,sys.path));import zlib;more={more};"
    "link=io.BufferedReader(io.FileIO({fd},closefd=False),1);{announce}"
    "PAYLOAD=link.read({common})+link.read(more*{rest});exec(zlib.decompress(PAYLOAD[4:]))"
)
_ANNOUNCE = 'io.FileIO(1,"w",closefd=False).write(more*b"pwflow:all,"+b"pwflow"+b":send%c"%10);'


def received_payload() -> bytes | None:
    """The bytes that this process was started from, unless it was started from files."""
    payload: bytes | None = vars(sys.modules["pwflow"]).get("_payload")
    return payload


def build_payload() -> bytes:
    import marshal
    import zlib
    from importlib.machinery import SourceFileLoader
    from importlib.util import MAGIC_NUMBER

    top = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    sources = {}
    for folder, _, names in sorted(os.walk(os.path.join(top, "pwflow/remote"))):
        for path in sorted(os.path.join(folder, name) for name in names if name.endswith(".py")):
            with open(path, encoding="utf-8") as file:
                sources[path[len(top) :].lstrip("/")] = without_remarks(file.read())
    del sources["pwflow/remote/wire/messages.py"]  # hosts need no types
    boot = sources.pop("pwflow/remote/wire/boot.py")
    texts = "\0".join(word for pair in sources.items() for word in pair)
    common = zlib.compress(boot.encode()) + zlib.compress(texts.encode())
    code = {path: SourceFileLoader("", os.path.join(top, path)).get_code("") for path in _of_every_worker(sources)}
    kind = f"{sys.implementation.cache_tag} {MAGIC_NUMBER.hex()}\n"
    return (4 + len(common)).to_bytes(4, "big") + common + kind.encode() + zlib.compress(marshal.dumps(code))


def without_remarks(source: str) -> str:
    """Empties docstrings and lines of comment. Each line keeps its number."""
    import re

    remark = r'(?m)^ *#.*|^(?<![(,]\n)( *)"""[^"]*(?:"(?!"")[^"]*)*"""$'
    return re.sub(
        remark, lambda found: "" if found[1] is None else found[1] + '""' + "\n" * found[0].count("\n"), source
    )


def _of_every_worker(sources: dict[str, str]) -> list[str]:
    """The worker's main module, what that imports at once at any depth, and their packages."""
    import re

    paths = ["pwflow/remote/worker/main.py"]
    for path in paths:
        wanted = [os.path.dirname(path) + "/__init__.py"]
        for module, names in re.findall(r"(?m)^from (pwflow\S+) import (.*)", sources[path]):
            stem = module.replace(".", "/")
            wanted += [stem + ".py", *(f"{stem}/{name}.py" for name in names.split(", "))]
        paths += [each for each in wanted if each in sources and each not in paths]
    return paths


def _common_size(payload: bytes) -> int:
    return int.from_bytes(payload[:4], "big")


def part_asked_for(payload: bytes, before_marker: bytes) -> bytes:
    return payload if before_marker.endswith(_WITH_BYTECODE) else payload[: _common_size(payload)]


def python_arguments(role: str, payload: bytes | None, fd: int = 0) -> list[str]:
    """What follows `python` to start a process in this role: from files, or from `payload` sent on `fd`."""
    if payload is None:
        source = [os.path.join(os.path.dirname(__file__), "boot.py")]
    else:
        common = _common_size(payload)
        tag = payload[common : common + 100].partition(b" ")[0].decode()
        # A gateway passes the bytecode on, and the other roles are given all that their worker has.
        more = f'sys.implementation.cache_tag=="{tag}"' if role == "worker" else "1"
        sizes = {"common": common, "rest": len(payload) - common}
        source = ["-c", _FIRST_STAGE.format(fd=fd, more=more, announce=_ANNOUNCE if fd == 0 else "", **sizes)]
    # `site` can take most of Python's start, and only users' code needs it.
    return [*["-S"] * (role in ("worker", "gateway")), "-X", "utf8", *source, f"pwflow-{role}"]
