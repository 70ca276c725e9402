"""Stands in for ssh. For a gateway it starts the real branch, and otherwise it is a worker that runs nothing.

It also understands version 0.1, so that a checkout of that can be the benchmark's peer.
"""

import os
import re
import signal
import sys
import time

_RESULT = b'{"op":"ended","id":%s,"cause":"ok","seconds":0.001,"stamps":[[0,1,"",""]]}\n'
_RUN = re.compile(rb'"op":"run",(?:"attempt":\{)?"id":(\d+)')
_SYNC = re.compile(rb'"op":"sync","id":(\d+)')
_HELLO = (
    b'{"op":"hello","protocol":1,"python":"3","cores":8,"mem":0,"gpus":[],"workdir":"/","shared":false,"clock":0}\n'
)


def work(first_stage: str) -> None:
    os.write(1, b"pwflow:send" + b"\n" * (":send%c" in first_stage))
    sys.stdin.buffer.read(int(re.search(r"\.read\((\d+)\)", first_stage)[1]))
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
        answers = [_RESULT % number for number in _RUN.findall(lines)]
        answers += [b'{"op":"synced","id":%s,"ok":true}\n' % number for number in _SYNC.findall(lines)]
        os.write(1, b"".join(answers))


if __name__ == "__main__":
    if "pwflow-gateway" in sys.argv[-1]:
        os.execlp("sh", "sh", "-c", sys.argv[-1])
    if sys.argv[1] != "-G":  # which asks for a host's settings, of which there are none
        work(sys.argv[-1])
