"""A shared folder whose files are spread over the hosts, as on Gfarm, with a provider that says where each one is.

A provider is any program that speaks the line protocol of `gfwhere_pipe.py`. It runs in processes of its own, where
libgfarm can hang or crash without harm to the master. If it fails or does not answer in time, that costs locality and
one warning, never the run.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from subprocess import PIPE, Popen, TimeoutExpired

from pwflow.data.storage import SharedStorage, StorageContext
from pwflow.model.frontend import TaskSpec
from pwflow.model.resources import Request
from pwflow.remote.wire.loop import Timer
from pwflow.remote.wire.protocol import to_json
from pwflow.state.journal import LOCATION

_TIMEOUT = 15.0
_LONGEST_SILENCE = 5.0
_BATCH = 500
_AT_A_TIME = 8  # paths written before their answers are read; they must fit in a pipe, or both sides could wait
_LONGEST_LINE = 1 << 16
_MOST_HOSTS = 1000
_MOST_NAMES = 10_000
_MOST_ALIASES = 8
_LONGEST_ALIAS = 255

_Batch = list[tuple[str, str]]  # paths to ask about, each with the host that wrote it in this run, or with ""


class LocatedStorage(SharedStorage):
    """A new file counts as being on the host that wrote it until the provider says otherwise."""

    def __init__(self, context: StorageContext) -> None:
        super().__init__(context, has_provider=True)
        self._loop = context.loop
        self._locality = context.cluster.locality
        gfwhere = [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "gfwhere_pipe.py")]
        self._provider = _ProviderPool(self._locality.command or gfwhere)
        self._unasked: _Batch = []
        self._deadlines: set[Timer] = set()  # one for each open question
        self._unanswered: set[str] = set()
        self._held: deque[tuple[list[str], Callable[[], object]]] = deque()  # each task's awaited paths and callback
        self._silence: Timer | None = None
        self._is_patient = True  # False once the provider has been silent for too long; no task waits for it then
        self._seen_names: set[str] = set()
        self._named_hosts: set[int] = set()
        self._look_ups = 0
        self._stored_on: dict[str, Sequence[str]] = {}  # the hosts of each file that this run wrote or asked about

    def hold_placement(self, task: TaskSpec, request: Request, then: Callable[[], object]) -> bool:
        self._take_written()
        paths = [path for path, _, _ in self._context.front.inputs(task)]
        new = [path for path in paths if path not in self._stored_on and path not in self._unanswered]
        if new and not self._provider.is_closed:
            if not self._unanswered:
                self._loop.post(self._ask)
            self._unanswered.update(new)
            self._unasked += [(path, "") for path in new]
        hold_for_partition = partial(super().hold_placement, task, request, then)
        if not (self._is_patient and (awaited := [path for path in paths if path in self._unanswered])):
            return hold_for_partition()
        self._held.append((awaited, lambda: hold_for_partition() or then()))
        self._silence = self._silence or self._loop.call_later(_LONGEST_SILENCE, self._lose_patience)
        return True

    def host_is_called(self, host: int, names: Sequence[str]) -> None:
        if host in self._named_hosts:
            return
        self._named_hosts.add(host)
        before = {name: self._names.match(name) for name in self._seen_names}
        self._name_new_hosts()
        for name in names[:_MOST_ALIASES]:
            self._names.add(host, name[:_LONGEST_ALIAS], is_listed=False)
        if any(self._names.match(name) != hosts for name, hosts in before.items()):
            self._files_moved(None)

    def flush(self) -> bool:
        super().flush()
        self._ask()
        return not (self._unasked or self._deadlines)

    def close(self) -> None:
        for deadline in self._deadlines:
            deadline.cancel()
        self._unasked, self._deadlines = [], set()
        self._provider.close()

    def _take_written(self) -> dict[str, str]:
        new = super()._take_written()
        self._stored_on.update({path: (host,) for path, host in new.items()})
        return new

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        names = self._stored_on.get(path)
        if not names and (recorded := self._context.journal.tables[LOCATION].get(path)):
            names = json.loads(recorded)
        if not names:
            return self._names.match(writer) if writer else None
        return {host for name in names for host in self._names.match(name)}

    # Questions to the provider: in batches, a few at a time, and off the loop.

    def _locate(self, writers: dict[str, str]) -> None:
        if not self._provider.is_closed:
            self._unasked += writers.items()

    def _ask(self) -> None:
        timeout = self._locality.timeout or _TIMEOUT
        while self._unasked and len(self._deadlines) < self._locality.processes:
            batch, self._unasked[:_BATCH] = self._unasked[:_BATCH], []
            deadline = self._loop.call_later(timeout, partial(self._give_up, f"no answer within {timeout:g} s"))
            self._deadlines.add(deadline)
            # Not on the loop's own threads: the checks need those, and a provider may hang.
            threading.Thread(target=self._question, args=(batch, deadline), daemon=True).start()

    def _question(self, batch: _Batch, deadline: Timer) -> None:
        try:
            places = self._provider.locate([path for path, _ in batch])
            self._loop.post(partial(self._answered, deadline, batch, places))
        except Exception as error:
            self._loop.post(partial(self._give_up, str(error) or type(error).__name__))

    def _answered(self, deadline: Timer, batch: _Batch, places: dict[str, list[str]]) -> None:
        if deadline not in self._deadlines:
            return
        deadline.cancel()
        self._deadlines.remove(deadline)
        self._take_written()
        for path, writer in batch:
            hosts = places[path]
            self._unanswered.discard(path)
            if hosts or path not in self._stored_on:
                self._stored_on[path] = hosts
            # A task's record names the host that wrote its outputs, so only another answer needs an entry.
            if writer and hosts in ([writer], []):
                self._context.journal.remove(LOCATION, path)
            elif writer:
                self._context.journal.put(LOCATION, path, to_json(hosts))
        self._emit({"event": "located", "files": places})
        self._look_up({name for hosts in places.values() for name in hosts} - self._seen_names)
        self._files_moved(list(places))
        self._release_tasks()
        if len(self._unasked) >= _BATCH or not self._deadlines:
            self._ask()

    def _give_up(self, cause: str) -> None:
        if not self._provider.is_closed:
            self.close()
            text = f"files will no longer be located, since the locality provider failed: {cause}"
            self._emit({"event": "warning", "text": text})
            self._lose_patience()

    def _look_up(self, names: set[str]) -> None:
        """Resolves names that match no host, since they may share an address with one that does."""

        def resolve() -> None:
            self._loop.post(partial(resolved, _addresses_of(unknown)))

        def resolved(addresses: dict[str, set[str]]) -> None:
            self._look_ups -= 1
            self._names.add_addresses(addresses)
            self._files_moved(None)
            self._release_tasks()

        if len(self._seen_names) < _MOST_NAMES:
            self._seen_names |= names
            self._name_new_hosts()
            if unknown := self._names.to_look_up(sorted(names)):
                self._look_ups += 1
                threading.Thread(target=resolve, daemon=True).start()

    def _release_tasks(self) -> None:
        while self._held and not (self._is_patient and self._look_ups):
            awaited, go_on = self._held[0]
            while awaited and not (self._is_patient and awaited[-1] in self._unanswered):
                awaited.pop()
            if awaited:
                break
            self._held.popleft()
            go_on()
        if self._silence:
            self._silence.cancel()
        self._silence = self._loop.call_later(_LONGEST_SILENCE, self._lose_patience) if self._held else None

    def _lose_patience(self) -> None:
        self._is_patient = False
        self._release_tasks()


class _ProviderPool:
    """The provider's lasting processes. Each thread that asks gets one to itself, so the caller bounds them."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self._lock = threading.Lock()
        self.is_closed = False
        self._all: list[_ProviderProcess] = []
        self._idle: list[_ProviderProcess] = []

    def locate(self, paths: Sequence[str]) -> dict[str, list[str]]:
        """Returns the hosts of each path. It may take long, and raises OSError or ValueError."""
        with self._lock:
            if self.is_closed:
                raise OSError("the run is over")
            if self._idle:
                process = self._idle.pop()
            else:
                self._all.append(process := _ProviderProcess(self._argv))
        lines = [os.fsencode(path) for path in paths if "\n" not in path and "\r" not in path]
        found = {}
        for start in range(0, len(lines), _AT_A_TIME):
            found.update(process.ask(lines[start : start + _AT_A_TIME]))
        with self._lock:
            self._idle.append(process)
        return {path: found.get(os.fsencode(path), []) for path in paths}

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            processes, self._all = self._all, []
        for process in processes:
            process.kill(is_idle=process in self._idle)


class _ProviderProcess:
    def __init__(self, argv: Sequence[str]) -> None:
        try:
            self._process = process = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
        except OSError as error:
            raise OSError(f"cannot run {argv[0]}: {error.strerror}") from None
        assert process.stdin and process.stdout and process.stderr
        self._questions, self._answers, self._errors = process.stdin, process.stdout, process.stderr
        self._last_error = b""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with self._errors:
            while data := os.read(self._errors.fileno(), 4096):
                self._last_error = (self._last_error + data)[-300:]

    def ask(self, paths: list[bytes]) -> dict[bytes, list[str]]:
        with suppress(BrokenPipeError):  # reading the answer will tell why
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
        are_plain = all(name.isprintable() and name.isascii() for name in names)
        if hosts is None or len(names) > _MOST_HOSTS or not are_plain:
            raise ValueError(f"asked about {_show(path)}, it answered {_show(hosts or header)}")
        return list(dict.fromkeys(names))

    def _read_line(self) -> bytes:
        line = self._answers.readline(_LONGEST_LINE)
        if line.endswith(b"\n"):
            return line.strip()
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"it printed a line of over {_LONGEST_LINE:,} bytes")
        self._listener.join(1)
        said = self._last_error.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError("it ended" + f" ({''.join(filter(str.isprintable, said))})" * bool(said))

    def kill(self, is_idle: bool) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(TimeoutExpired):
            self._process.wait(1)
        if is_idle:  # otherwise a thread may still be using the pipes
            self._questions.close()
            self._answers.close()


def _show(data: bytes) -> str:
    return repr(os.fsdecode(data[:80]))


def _addresses_of(names: Iterable[str]) -> dict[str, set[str]]:
    """Resolves host names, which may take long."""
    import socket

    found: dict[str, set[str]] = {}
    for name in names:
        try:
            found[name] = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None, proto=socket.IPPROTO_TCP)}
        except (OSError, ValueError):
            found[name] = set()
    return found
