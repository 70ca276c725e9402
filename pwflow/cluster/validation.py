"""Checks what workers send, so that nothing past this point has to distrust it."""

from __future__ import annotations

import os
import re
from typing import Any

from pwflow.remote.files.stamps import same_time
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.state.folder import FOLDER

Message = dict[str, Any]

_NUMBER = (int, float)
_STAMP = (int, int, str, str)
_USAGE = (int,) * 5
_LARGEST = 1e30
_MOST_CORES = 1 << 20
_MOST_GPUS = 1024
_LONGEST_PATH = 4096
_LONGEST_TEXT = 20_000
_LONGEST_PUBLISHING = 60 * 10**9
_REQUIRED: dict[str, dict[str, Any]] = {
    "hello": {
        "protocol": int,
        "python": str,
        "cores": int,
        "mem": int,
        "gpus": [str],
        "workdir": str,
        "shared": bool,
        "clock": _NUMBER,
    },
    "refuse": {"cause": str},
    "beat": {"at": _NUMBER},
    "output": {"id": int, "stream": int, "data": str},
    "returned": {"ids": [int]},
    "piece": {"id": int, "data": str, "last": bool, "problem": str},
    "names": {"names": [str]},
    "mounts": {"cleared": [str], "stuck": [str]},
    "ended": {"id": int, "cause": str, "seconds": _NUMBER},
    "finished": {"id": int, "succeeded": bool},
    "leaving": {},
    "swept": {},
    "synced": {"id": int, "ok": bool},
    "visible": {"id": int},
    "software": dict.fromkeys(("build_request", "say", "text", "key", "store"), str),
    "member": {"id": int, "stage": str},
}
_OPTIONAL: dict[str, Any] = {
    "status": int,
    "detail": str,
    "tail": str,
    "kept": [str],
    "stragglers": int,
    "cleared": bool,
    "advanced": bool,
    "confirmed": bool,
    "stamps": list,
    "side": dict,
    "watched": dict,
    **dict.fromkeys(("machine", "mark", "job", "address", "prefix"), str),
    "port": int,
    "usage": list,
    "evidence": [str],
    "failed_copies": [str],
    "took_source": bool,
    **{name: [str] for name in ("opened", "wrote", "variables")},
    "commands": list,
}
_KINDS = {op: _OPTIONAL | required | {"op": str} for op, required in _REQUIRED.items()}
_CAUSES = ("ok", "exit", "memory", "timeout", "output", "cancelled", "too_long", "error", "late")
_is_digest = re.compile("[0-9a-f]{0,64}").fullmatch


def check(message: Message) -> None:
    """Raises ProtocolError."""
    op = message["op"]
    required = _REQUIRED.get(op)
    if required is None or not required.keys() <= message.keys():
        raise ProtocolError(f"an unknown or incomplete message: {op[:40]!r}")
    kinds = _KINDS[op]
    for key, value in message.items():
        if type(value) is not kinds.get(key) and not _is(value, kinds.get(key)):
            raise ProtocolError(f"a bad {key[:40]!r} in a message {op!r}")
    if op == "ended":
        _check_result(message)
    elif op == "output" and message["stream"] not in (1, 2):
        raise ProtocolError("output on an unknown stream")
    elif op == "returned" and len(set(message["ids"])) != len(message["ids"]):
        raise ProtocolError("the same attempt back twice")
    elif op == "hello" and not _is_possible(message):
        raise ProtocolError("a greeting with impossible resources")


def _check_result(result: Message) -> None:
    stamps = list(result.get("stamps", ()))
    if "side" in result:
        stamps += result["side"].values()
    if "watched" in result:
        stamps += [[*stamp, ""] if type(stamp) is list else stamp for stamp in result["watched"].values() if stamp]
    if result["cause"] not in _CAUSES or result["seconds"] < 0 or not all(map(_is_stamp, stamps)):
        raise ProtocolError("a bad result")
    if (usage := result.get("usage")) is not None and not (
        tuple(map(type, usage)) == _USAGE and min(usage) >= -1 and max(usage) < _LARGEST
    ):
        raise ProtocolError("impossible figures of usage")
    if "opened" in result or "wrote" in result or "variables" in result or "commands" in result:
        _check_accesses(result)
    for key in ("tail", "detail"):
        if key in result and len(result[key]) > _LONGEST_TEXT:
            result[key] = "..." + result[key][-_LONGEST_TEXT:]


def _check_accesses(result: Message) -> None:
    """Checks what a Python action is said to have used. The limit on a message's size bounds these lists."""
    for path in (*result.get("opened", ()), *result.get("wrote", ())):
        if not _is_path(path) or path != os.path.normpath(path) or path.partition("/")[0] in ("", ".", ".."):
            raise ProtocolError(f"a path that is not in the project: {path[:80]!r}")
    if not all(map(_is_path, result.get("variables", ()))):
        raise ProtocolError("an impossible name of a variable")
    for command in result.get("commands", ()):
        if not (type(command) is str or _is(command, [str])) or not _is_for_the_system("".join(command)):
            raise ProtocolError("an impossible command")


def check_against(order: Message, result: Message) -> None:
    """Holds a result to the order that it answers, and takes out claims that cannot be true. Raises ProtocolError.

    Side files are the only paths that a worker can add to the records, and `--clean` and `temp` delete what is there.
    """
    if result["cause"] == "ok" and len(result.get("stamps", ())) != len(order["out"]):
        raise ProtocolError("a result with the wrong number of outputs")
    if result["cause"] == "ok" and "evidence" in result:
        if len(result["evidence"]) != len(order["out"]) or any(len(item) > 200 for item in result["evidence"]):
            raise ProtocolError("a result with bad evidence of its outputs")
    if result["cause"] == "late" and "may_leave" not in order:
        raise ProtocolError("a task back that it had to wait for")
    if "advanced" in result and "checkpoint" not in order:
        del result["advanced"]  # it would earn free attempts without end
    if "side" not in result and "kept" not in result:
        return
    side = result.get("side", {})
    if side and "private" not in order:
        raise ProtocolError("side files for a task that is not atomic")
    folders = {os.path.dirname(path.rstrip("/")) for path in order["out"]}
    for path in (*side, *result.get("kept", ())):
        if not _lies_in(folders, path):
            raise ProtocolError(f"a file that is not beside the task's outputs: {path[:80]!r}")
    ours = order.get("ours", ())
    result["side"] = {path: made for path, made in side.items() if path in ours or _may_be_new(path, order["out"][0])}


def _lies_in(folders: set[str], path: str) -> bool:
    folder, name = os.path.split(path)
    return _is_path(path) and folder in folders and name not in ("", ".", "..") and os.path.join(folder, name) == path


def _may_be_new(path: str, output: str) -> bool:
    """Moving a file into place sets its ctime. The run began when its log was made."""
    if os.path.basename(path).startswith(FOLDER):
        return False
    try:
        changed, began = os.lstat(path).st_ctime_ns, os.stat(os.path.join(FOLDER, "runs")).st_mtime_ns
        published = os.lstat(output.rstrip("/")).st_ctime_ns
    except OSError:
        return True  # not yet visible here
    if published < began and not same_time(published, began):  # each host stamps files by its own clock here
        began = published - _LONGEST_PUBLISHING
    return changed >= began or same_time(changed, began)


def _is(value: Any, kind: Any) -> bool:
    if kind is _NUMBER:
        return type(value) in _NUMBER and -_LARGEST < value < _LARGEST
    return type(kind) is list and type(value) is list and all(type(item) is kind[0] for item in value)


def _is_stamp(stamp: Any) -> bool:
    if type(stamp) is not list or tuple(map(type, stamp)) != _STAMP:
        return False
    size, mtime, content, link = stamp
    return 0 <= size < _LARGEST and abs(mtime) < _LARGEST and bool(_is_digest(content)) and (not link or _is_path(link))


def _is_path(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and _is_for_the_system(text)


def _is_for_the_system(text: str) -> bool:
    # Of the surrogates, only those that stand for a byte can be in a file's name or an argument.
    return not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)


def _is_possible(hello: Message) -> bool:
    words = [hello["python"], *hello["gpus"]]
    return (
        0 < hello["cores"] < _MOST_CORES
        and 0 <= hello["mem"] < _LARGEST
        and len(hello["gpus"]) <= _MOST_GPUS
        and len(set(hello["gpus"])) == len(hello["gpus"])
        and all(len(word) < 200 and word.isprintable() for word in words)
        and _is_path(hello["workdir"])
    )
