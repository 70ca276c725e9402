"""Checks what workers send, so that nothing past this point has to distrust it."""

from __future__ import annotations

from typing import Any

from pwflow.remote.protocol import ProtocolError

Message = dict[str, Any]

_NUMBER = (int, float)
_STAMP = (int, int, str, str)
_LARGEST = 1e30
_MOST_CORES = 1 << 20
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
    "ended": {"id": int, "cause": str, "seconds": _NUMBER},
    "swept": {},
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
}
_CAUSES = ("ok", "exit", "memory", "timeout", "output", "cancelled", "too_long", "error")


def check(message: Message) -> None:
    """Raises ProtocolError."""
    op = message["op"]
    required = _REQUIRED.get(op)
    if required is None or not required.keys() <= message.keys():
        raise ProtocolError(f"an unknown or incomplete message: {op[:40]!r}")
    for key, value in message.items():
        kind = required.get(key) or _OPTIONAL.get(key)
        if type(value) is not kind and key != "op" and not _is(value, kind):
            raise ProtocolError(f"a bad {key[:40]!r} in a message {op!r}")
    if op == "ended":
        stamps = [*message.get("stamps", ()), *message.get("side", {}).values()]
        if message["cause"] not in _CAUSES or message["seconds"] < 0 or not all(map(_is_stamp, stamps)):
            raise ProtocolError("a bad result")
    elif op == "hello" and not (0 < message["cores"] < _MOST_CORES and 0 <= message["mem"] < _LARGEST):
        raise ProtocolError("a greeting with impossible resources")
    elif op == "output" and message["stream"] not in (1, 2):
        raise ProtocolError("output on an unknown stream")


def _is(value: Any, kind: Any) -> bool:
    if kind is _NUMBER:
        return type(value) in _NUMBER and -_LARGEST < value < _LARGEST
    return type(kind) is list and type(value) is list and all(type(item) is kind[0] for item in value)


def _is_stamp(stamp: Any) -> bool:
    return type(stamp) is list and tuple(map(type, stamp)) == _STAMP and len(stamp[2]) < 100 and len(stamp[3]) < 5000
