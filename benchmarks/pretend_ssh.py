"""Stands in for ssh. For a gateway it starts the real branch, and otherwise it is a worker that runs nothing."""

import os
import re
import signal
import sys
import time

_RESULT = b'{"op":"ended","id":%s,"cause":"ok","seconds":0.001,"stamps":[[0,1,"",""]]}\n'
_HELLO = (
    b'{"op":"hello","protocol":1,"python":"3","cores":8,"mem":0,"gpus":[],"workdir":"/","shared":false,"clock":0}\n'
)


def work(payload_size: int) -> None:
    os.write(1, b"pwflow:send")
    sys.stdin.buffer.read(payload_size)
    sys.stdin.buffer.readline()
    os.write(1, _HELLO)
    signal.signal(signal.SIGALRM, lambda *_: os.write(1, b'{"op":"beat","at":0}\n'))
    signal.setitimer(signal.ITIMER_REAL, 15, 15)
    unfinished = b""
    while data := sys.stdin.buffer.read1(1 << 16):
        lines, _, unfinished = (unfinished + data).rpartition(b"\n")
        if b'"op":"bye"' in lines:
            return
        time.sleep(0.05)  # as a worker with plenty to do holds its results
        os.write(1, b"".join(_RESULT % number for number in re.findall(rb'"op":"run","id":(\d+)', lines)))


if __name__ == "__main__":
    if "pwflow-gateway" in sys.argv[-1]:
        os.execlp("sh", "sh", "-c", sys.argv[-1])
    work(int(re.search(r"\.read\((\d+)\)", sys.argv[-1])[1]))
