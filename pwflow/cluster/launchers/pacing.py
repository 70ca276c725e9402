"""Paces what is sent through qrsh and mpirun, which hang, abort or drop bytes if their input comes too fast.

`send WINDOW ARGV` runs a launcher, and `receive COMMAND` is what that launcher runs. The receiver reports on stderr
how much it has passed on, and the sender never gets more than WINDOW bytes ahead. Output is not touched.

Both run as `python -c`, so this keeps to Python 3.8 and the standard library.
"""

import os
import select
import signal
import sys

_REPORT = b"pwflow:got "


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _send(room: int, argv: "list[str]") -> None:
    (its_input, to_launcher), (reports, its_errors) = os.pipe(), os.pipe()
    streams = [(os.POSIX_SPAWN_DUP2, its_input, 0), (os.POSIX_SPAWN_DUP2, its_errors, 2)]
    launcher = os.posix_spawnp(argv[0], argv, os.environ, file_actions=streams)
    os.close(its_errors)  # `its_input` stays open, so that no write fails before the launcher's errors are read
    unended, is_open = b"", True
    while True:
        if reports in select.select([reports, 0] if room and is_open else [reports], [], [])[0]:
            if not (data := os.read(reports, 65536)):
                break
            *lines, unended = (unended + data).split(b"\n")
            for line in lines:
                text, is_report, size = line.partition(_REPORT)
                room += int(size or 0)
                _write(2, text if is_report else text + b"\n")
        elif data := os.read(0, room):
            room -= len(data)
            _write(to_launcher, data)
        else:
            os.close(to_launcher)
            is_open = False
    _write(2, unended)
    status = os.waitpid(launcher, 0)[1]
    sys.exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))


def _receive(command: str) -> None:
    its_input, to_command = os.pipe()
    if os.fork():  # the parent becomes the command, so that the launcher watches and signals the right process
        os.dup2(its_input, 0)
        os.execlp("bash", "bash", "--norc", "-c", command)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # a worker outlives its job's notice
        signal.signal(number, signal.SIG_IGN)
    os.close(its_input)
    os.close(1)
    # The writing end of a pipe turns readable when its reader is gone.
    while select.select([0, to_command], [], [])[0] == [0] and (data := os.read(0, 65536)):
        _write(to_command, data)
        _write(2, b"%s%d\n" % (_REPORT, len(data)))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.argv[1] == "send":
        _send(int(sys.argv[2]), sys.argv[3:])
    else:
        _receive(sys.argv[2])
