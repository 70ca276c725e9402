"""Has hosts read large files for the result cache, since the master's machine may be a login node.

A file waits for a host that is up or on its way. It is read here only if there is none, or if its host sees another
file at that path. No batch job is submitted just for this.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from pwflow.master.context import MasterContext
from pwflow.remote.files.stamps import answer_digest
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.files.stamps import Times
    from pwflow.remote.wire.messages import DigestFile, FileDigested

_HERE = -1
_MOST_ON_A_HOST, _MOST_HERE = 4, 2
_LOOK_AGAIN = 0.1


class _Request(NamedTuple):
    request: DigestFile
    then: Callable[[str], object]


class HostDigests:
    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._ids = count()
        self._waiting: deque[_Request] = deque()
        self._only_here: deque[_Request] = deque()
        self._reading: dict[int, tuple[_Request, int, float]] = {}
        """By the request's id, each with its host and the time when it was sent."""
        self._is_due = self._has_asked_for_hosts = False
        context.registry.on_gone.append(self._host_gone)

    def ask(self, path: str, times: Times, then: Callable[[str], object]) -> None:
        """`then` gets the digest, or nothing if the file has changed, cannot be read, or the run is over."""
        self._waiting.append(_Request({"op": "digest", "id": next(self._ids), "path": path, "times": times}, then))
        if not self._has_asked_for_hosts:
            self._has_asked_for_hosts = True
            self._context.post(m.HostsWanted())
        self._hand_out_after(0)

    def has_work_left(self) -> bool:
        return bool(self._waiting or self._only_here or self._reading)

    def busy_hosts(self) -> set[int]:
        return {host for _, host, _ in self._reading.values()}

    def _hand_out_after(self, seconds: float) -> None:
        if not self._is_due:
            self._is_due = True
            self._context.loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._is_due = False
        self._hand_out()

    def _hand_out(self) -> None:
        scheduler, load = self._context.scheduler, Counter(host for _, host, _ in self._reading.values())
        hosts = scheduler.other_machines() if self._waiting else {}
        for turn in range(_MOST_ON_A_HOST):
            for host, cores in hosts.items():
                if self._waiting and load[host] == turn < cores:
                    load[host] += 1
                    self._send(self._waiting.popleft(), host)
        stays_here = self._waiting and not (hosts or scheduler.awaits_other_machines())
        for _ in range(_MOST_HERE - load[_HERE]):
            if files := self._only_here or (self._waiting if stays_here else None):
                self._send(files.popleft(), _HERE)
        if self._waiting:
            self._hand_out_after(_LOOK_AGAIN)

    def _send(self, file: _Request, host: int) -> None:
        context = self._context
        self._reading[file.request["id"]] = file, host, context.clock()
        if host == _HERE:
            answer_digest(context.loop, file.request, lambda answer: self.heard(_HERE, answer))
        elif context.connections.greeted_number_of(host) is None:  # the scheduler has yet to hear of its loss
            self._host_gone(host, "")
        else:
            context.connections.send(host, file.request)

    def heard(self, host: int, answer: FileDigested) -> None:
        context = self._context
        if answer["id"] not in self._reading or self._reading[answer["id"]][1] != host:
            return
        file, _, began = self._reading.pop(answer["id"])
        if answer["digest"]:
            name = "localhost" if host == _HERE else context.registry.specs[host].name
            path, seconds = file.request["path"], context.clock() - began
            context.emit({"event": "digested", "path": path, "host": name, "seconds": seconds})
        if answer["digest"] or host == _HERE:
            file.then(answer["digest"])
        else:
            self._only_here.append(file)
        self._hand_out()

    def _host_gone(self, host: int, _cause: str) -> None:
        for number in [number for number, (_, its_host, _) in self._reading.items() if its_host == host]:
            self._waiting.append(self._reading.pop(number)[0])
            self._hand_out_after(_LOOK_AGAIN)

    def close(self) -> None:
        for file in (*self._waiting, *self._only_here, *(file for file, _, _ in self._reading.values())):
            file.then("")
        for files in (self._waiting, self._only_here, self._reading):
            files.clear()
