"""A provider that asks lasting processes of any program that speaks the line protocol of `gfwhere-pipe`."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from pwflow.locality.providers import Written

_LONGEST_LINE = 1 << 16
_MOST_HOSTS = 1000
_AT_A_TIME = 8
"""Paths that are written before their answers are read. They must fit in a pipe, or both sides could wait."""


class PipedProvider:
    """Each thread that asks gets a process to itself, so the caller bounds their number."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = list(argv)
        self._lock = threading.Lock()
        self._is_closed = False
        self._all: list[_Process] = []
        self._idle: list[_Process] = []

    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        process = self._take()
        paths = [os.fsencode(file.path) for file in files]
        sayable = [path for path in paths if b"\n" not in path and b"\r" not in path]
        found = {}
        for start in range(0, len(sayable), _AT_A_TIME):
            found.update(process.ask(sayable[start : start + _AT_A_TIME]))
        with self._lock:
            self._idle.append(process)
        return [found.get(path, []) for path in paths]

    def _take(self) -> _Process:
        with self._lock:
            if self._is_closed:
                raise OSError("the run is over")
            if not self._idle:
                self._all.append(_Process(self._argv))
                return self._all[-1]
            return self._idle.pop()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            processes, self._all = self._all, []
        for process in processes:
            process.kill(is_idle=process in self._idle)


class _Process:
    def __init__(self, argv: list[str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise OSError(f"cannot run {argv[0]}: {error.strerror}") from None
        assert process.stdin and process.stdout and process.stderr
        self._questions, self._answers, self._errors = process.stdin, process.stdout, process.stderr
        self._last_words = b""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with self._errors:
            while data := os.read(self._errors.fileno(), 4096):
                self._last_words = (self._last_words + data)[-300:]

    def ask(self, paths: list[bytes]) -> dict[bytes, list[str]]:
        with suppress(BrokenPipeError):  # reading tells why
            self._questions.write(b"".join(path + b"\n" for path in paths))
            self._questions.flush()
        return {path: self._read_answer(path) for path in paths}

    def _read_answer(self, path: bytes) -> list[str]:
        if (echo := self._read_line()) != path.strip():
            raise ValueError(f"asked about {_show(path)}, it echoed {_show(echo)}")
        header = self._read_line()
        if header.startswith(b"Error:"):
            return []
        hosts = self._read_line() if header.endswith(b":") else None
        names = (hosts or b"").decode(errors="replace").split()
        if (
            hosts is None
            or len(names) > _MOST_HOSTS
            or not all(name.isprintable() and name.isascii() for name in names)
        ):
            raise ValueError(f"asked about {_show(path)}, it answered {_show(hosts or header)}")
        return list(dict.fromkeys(names))

    def _read_line(self) -> bytes:
        line = self._answers.readline(_LONGEST_LINE)
        if line.endswith(b"\n"):
            return line.strip()
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"it printed a line of over {_LONGEST_LINE:,} bytes")
        self._listener.join(1)
        said = self._last_words.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError("it ended" + f" ({''.join(filter(str.isprintable, said))})" * bool(said))

    def kill(self, is_idle: bool) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        if is_idle:  # else a thread may be inside them
            self._questions.close()
            self._answers.close()


def _show(data: bytes) -> str:
    return repr(os.fsdecode(data[:80]))
