"""A pseudo-terminal, with an emulator that says what a person would see on it."""

import fcntl
import os
import pty
import select
import struct
import termios

import pyte

from tests.testbed.waiting import wait_for


class Terminal:
    def __init__(self, columns=80, lines=24):
        self._ours, self.fd = pty.openpty()
        self.screen = pyte.HistoryScreen(columns, lines, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self.received = b""
        self.resize(columns, lines)

    def resize(self, columns, lines):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen.resize(lines, columns)

    def options(self, **env):
        """For `Popen`: a process of its own session, with this as its terminal."""
        return {
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.fd),
            "env": {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "NO_COLOR": ""} | env,
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        }

    def type(self, text):
        os.write(self._ours, text.encode())

    def _take_in(self):
        while select.select([self._ours], [], [], 0.01)[0]:
            data = os.read(self._ours, 65536)
            self.received += data
            self._stream.feed(data)

    @property
    def text(self):
        """The screen, after what has scrolled off it."""
        self._take_in()
        gone = ["".join(line[x].data for x in range(self.screen.columns)) for line in self.screen.history.top]
        return "\n".join(line.rstrip() for line in gone + self.screen.display).rstrip()

    def await_text(self, *pieces):
        seen = []
        try:
            wait_for(lambda: seen.append(self.text) or all(piece in seen[-1] for piece in pieces), f"{pieces}")
        except BaseException:
            print(seen[-1])
            raise
        return seen[-1]

    def await_end(self, run, status=0):
        wait_for(lambda: self._take_in() or run.process.poll() is not None, "pwflow to end")
        run.wait(status)
        return self.text

    def colours(self):
        return {cell.fg for line in self.screen.buffer.values() for cell in line.values()} - {"default"}

    def close(self):
        os.close(self._ours)
        os.close(self.fd)
