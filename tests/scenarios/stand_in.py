"""A worker or gateway that misbehaves as a test tells it to. From its second start on, it is the real thing.

Usage: stand_in.py SCRIPT PYTHON-ARGUMENTS...; SCRIPT is run with the names of this module.
"""

import json
import os
import sys
from pathlib import Path

HELLO = {"protocol": 1, "python": "3.8.0", "cores": 2, "mem": 1 << 30, "gpus": [], "workdir": "/", "shared": True}
STAMP = [0, 1, "", ""]


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def line(op, **fields):
    return json.dumps({"op": op, **fields}).encode() + b"\n"


def send(op, **fields):
    write(line(op, **fields))


def hello(**changes):
    send("hello", **HELLO | {"clock": 0} | changes)


def orders():
    for text in sys.stdin.buffer:
        message = json.loads(text)
        if message["op"] == "bye":
            sys.exit()
        if message["op"] == "run":
            yield message


def begin():
    hello()
    return next(orders())


def stamp(path):
    return [os.stat(path).st_size, os.stat(path).st_mtime_ns, "", ""]


def succeed(order, **changes):
    paths = order["outputs"]["paths"]
    for path in paths:
        Path(path).write_text("made\n")
    send(
        "ended", **{"id": order["attempt"]["id"], "cause": "ok", "seconds": 0, "stamps": [*map(stamp, paths)]} | changes
    )


if __name__ == "__main__":
    script = Path(sys.argv[1])
    if not script.exists():
        os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
    source = script.read_text()
    script.unlink()
    exec(source)
    for text in sys.stdin.buffer:
        if b'"op":"bye"' in text:
            break
