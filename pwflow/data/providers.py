"""Providers answer one question: which hosts store these files?"""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from pwflow.remote.wire.loop import Loop, Timer


class Written(NamedTuple):
    path: str
    host: str
    """Empty for a file that this run has not written."""


class Provider(Protocol):
    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        """The hosts of each file, in order. It is called off the master's loop, so it may take its time."""

    def close(self) -> None:
        """Ends whatever it has started, so that no call of `locate` is left waiting."""


class WritingHost:
    """A file is where it was written: on that host's disk, or at least in its page cache."""

    def locate(self, files: Sequence[Written]) -> list[list[str]]:
        return [[file.host] for file in files]

    def close(self) -> None:
        pass


def choose_provider(command: Sequence[str], is_gfarm: bool) -> Provider:
    if not (command or is_gfarm):
        return WritingHost()

    # In a process of its own, libgfarm can hang or crash without harm to the master.
    return PipedProvider(command or [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "gfwhere_pipe.py")])


# A provider that asks lasting processes of any program that speaks the line protocol of `gfwhere-pipe`.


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


# Asks a provider where files are: in batches, a few questions at a time, and off the loop.


Answers = list[tuple[Written, list[str]]]

_GATHERING = 0.25
PATIENCE = 15.0
_BATCH = 500


class Inquiry:
    """A provider that fails, or does not answer in time, costs locality and one warning, never the run."""

    def __init__(
        self,
        loop: Loop,
        provider: Provider,
        record: Callable[[Answers], object],
        warn: Callable[[str], object],
        at_once: int = 1,
        patience: float | None = None,
    ) -> None:
        self._loop = loop
        self._provider = provider
        self._record = record
        self._warn = warn
        self._at_once = at_once
        self._patience = patience or PATIENCE
        self._waiting: list[Written] = []
        self._deadlines: set[Timer] = set()
        """One for each open question."""
        self.is_closed = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._deadlines)

    def add(self, path: str, host: str) -> None:
        if not self.is_closed:
            if not self._waiting:
                self._loop.call_later(_GATHERING, self.ask)
            self._waiting.append(Written(path, host))

    def ask(self) -> None:
        while self._waiting and len(self._deadlines) < self._at_once:
            import threading

            files = self._waiting[:_BATCH]
            del self._waiting[:_BATCH]
            deadline = self._loop.call_later(self._patience, self._time_out)
            self._deadlines.add(deadline)
            # Not on the loop's own threads: the checks need those, and a provider may hang.
            threading.Thread(target=self._question, args=(files, deadline), daemon=True).start()

    def _question(self, files: list[Written], deadline: Timer) -> None:
        try:
            places = self._provider.locate(files)
            if len(places) != len(files) or not all(type(host) is str for hosts in places for host in hosts):
                raise ValueError("its answer is not a list of hosts for each file")
            self._loop.post(partial(self._answered, deadline, list(zip(files, map(list, places), strict=True))))
        except Exception as error:
            self._loop.post(partial(self._give_up, str(error) or type(error).__name__))

    def _answered(self, deadline: Timer, answers: Answers) -> None:
        if deadline in self._deadlines:
            deadline.cancel()
            self._deadlines.remove(deadline)
            self._record(answers)
            if len(self._waiting) >= _BATCH or not self._deadlines:
                self.ask()

    def _time_out(self) -> None:
        self._give_up(f"no answer within {self._patience:g} s")

    def _give_up(self, cause: str) -> None:
        if not self.is_closed:
            self.close()
            self._warn(f"files will no longer be located, since the locality provider failed: {cause}")

    def close(self) -> None:
        for deadline in self._deadlines:
            deadline.cancel()
        self.is_closed, self._waiting, self._deadlines = True, [], set()
        self._provider.close()


# Tells which of a run's hosts a provider means, by whichever name or address it calls them.


_is_address = re.compile(r"[0-9.]+|.*:.*").fullmatch


class HostNames:
    """A name in the hosts file wins over one that a host gives itself; a whole name over a short one, and that over an
    address that two names share. A short name that would fit several hosts in different domains fits none."""

    def __init__(self) -> None:
        self._listed: dict[str, set[int]] = {}
        self._own: dict[str, set[int]] = {}
        self._by_short_name: dict[str, set[str]] = {}
        self._addresses: dict[str, set[str]] = {}
        self._matches: dict[str, frozenset[int]] = {}

    def add(self, host: int, name: str, is_listed: bool) -> None:
        name = _plain(name)
        (self._listed if is_listed else self._own).setdefault(name, set()).add(host)
        if not _is_address(name):
            self._by_short_name.setdefault(name.partition(".")[0], set()).add(name)
        self._matches.clear()

    def add_addresses(self, addresses: dict[str, set[str]]) -> None:
        self._addresses |= addresses
        self._matches.clear()

    def to_look_up(self, names: Iterable[str]) -> list[str]:
        """What has to be resolved to addresses before these names can be called unknown."""
        unknown = [name for name in map(_plain, names) if name not in self._addresses and not self.match(name)]
        others = [name for name in self._listed if name not in self._addresses] if unknown else []
        return list(dict.fromkeys(unknown + others))

    def match(self, name: str) -> frozenset[int]:
        if name not in self._matches:
            plain = _plain(name)
            self._matches[name] = frozenset(self._named(plain) or self._by_short(plain) or self._by_address(plain))
        return self._matches[name]

    def _named(self, name: str) -> set[int]:
        return self._listed.get(name) or self._own.get(name) or set()

    def _by_short(self, name: str) -> set[int]:
        short, dot, _ = name.partition(".")
        if _is_address(name):
            return set()
        if dot:
            return self._named(short)
        fitting = self._by_short_name.get(name, ())
        hosts = {frozenset(self._named(full)) for full in fitting}
        return set(hosts.pop()) if len(hosts) == 1 else set()

    def _by_address(self, name: str) -> set[int]:
        addresses = self._addresses.get(name, set()) | {name}
        known = (*self._listed, *self._own)
        same = [other for other in known if other in addresses or addresses & self._addresses.get(other, set())]
        return {host for other in same for host in self._named(other)}


def _plain(name: str) -> str:
    return name.lower().rstrip(".")


def look_up(names: Iterable[str]) -> dict[str, set[str]]:
    """Each name's addresses. It may take long."""
    import socket

    found: dict[str, set[str]] = {}
    for name in names:
        try:
            found[name] = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None, proto=socket.IPPROTO_TCP)}
        except (OSError, ValueError):
            found[name] = set()
    return found
