"""The master's handle on hosts that come and go: pools, joiners, drain requests, and the end of its own batch job.

The autoscaler, the listener and the batch systems are loaded only by a run that has a use for them.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any, Protocol, get_args

from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.spec import HostSpec, stop_margin
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError, suggest
from pwflow.remote.files.aside import make_folders
from pwflow.remote.machine import own_job
from pwflow.scheduler import messages as m
from pwflow.state import FOLDER
from pwflow.state.folder import cannot_write
from pwflow.state.lock import is_any_alive, locked_runs

if TYPE_CHECKING:
    from pwflow.cluster.autoscaler import Autoscaler
    from pwflow.cluster.backends.base import JobStatus
    from pwflow.cluster.backends.submitter import SubmitterProcess
    from pwflow.cluster.launchers.join_protocol import Offer
    from pwflow.remote.wire.loop import Loop, Timer

_TICKET = os.path.join(FOLDER, "ticket")
_MOST_JOINS = 10_000
_MOST_LISTENER_RESTARTS = 10
_FIRST_POLL_TIMEOUT = 10
_AHEAD_OF_THE_HOSTS = 0.1  # the run stops this long before its hosts end, so that their tasks count as interrupted
_DRAIN_FOLDER = os.path.join(FOLDER, "drain")
_ASK, _TAKEN, _ANSWER = ".ask", ".taken", ".answer"
_DRAIN_INTERVAL = 0.5
_LOOKS_FOR_OTHERS = 6


class JobSignals(Protocol):
    """The master's handling of signals, as far as its own batch job is concerned."""

    def watch_job(self, job: str) -> None: ...

    def job_ends(self, why: str) -> None: ...


class Provisioning:
    def __init__(
        self,
        connections: Connections,
        registry: HostRegistry,
        signals: JobSignals,
        stop: Callable[[PwflowError], object],
        start_submitter: Callable[..., SubmitterProcess] | None = None,
    ) -> None:
        """It uses the loop, the clock and the settings of `connections`."""
        self._connections = connections
        self._registry = registry
        self._signals = signals
        self._stop = stop
        self._start_submitter = start_submitter
        self.busy_hosts: list[Callable[[], set[int]]] = []  # each returns hosts that have work other than tasks
        self.performers: dict[type, Callable[[Any], object]] = {}  # `open` adds the actions about batch jobs
        self._autoscaler: Autoscaler | None = None
        self._own_job: _OwnJob | None = None
        self._drains = _DrainRequests(connections.loop, registry)

    def open(self) -> None:
        """Must be called before the scheduler hears of any task, so that it waits for the hosts that may come."""
        connections, registry, cluster = self._connections, self._registry, self._registry.cluster
        if cluster.hint:
            registry.emit({"event": "note", "text": cluster.hint})
        if any(spec.job and spec.gpus for spec in cluster.hosts) and not connections.settings.silent:
            registry.emit(
                {"event": "note", "text": "a task sees only those of the job's GPUs that its `gpus` asks for"}
            )
        if job := own_job():
            from pwflow.scheduler.provisioning_messages import LeaveToNextJob

            own = self._own_job = _OwnJob(connections, registry, self._signals, job)
            self.performers[LeaveToNextJob] = lambda _: own.end("has too little time left for the remaining tasks")
        if cluster.pools:
            from pwflow.cluster.autoscaler import Autoscaler
            from pwflow.scheduler.provisioning_messages import ScalingAction

            autoscaler = Autoscaler(connections, registry, self._all_busy_hosts, self._stop, self._start_submitter)
            self._autoscaler = autoscaler
            self.performers |= dict.fromkeys(get_args(ScalingAction), autoscaler.perform)
        if cluster.listens:
            _Joiners(connections, registry, self._autoscaler, self._stop).listen()

    def pools_for(self, image: str) -> list[m.Event]:
        return self._autoscaler.pools_for(image) if self._autoscaler else []

    def _all_busy_hosts(self) -> set[int]:
        return {host for find in self.busy_hosts for host in find()}

    def host_leaving(self, index: int) -> None:
        """The host's worker was told to stop, as a batch system tells the processes of a job that ends."""
        if self._own_job and index < self._registry.listed and self._registry.specs[index].job == self._own_job.id:
            self._own_job.end("is ending")
        self._registry.drain(index, "its job is ending", evict=True)

    def drained(self, action: m.Drained) -> None:
        self._registry.release(action.host)
        self._connections.release(action.host)
        self._drains.answer(action.host)

    def close(self) -> None:
        """Returns once the run's jobs are cancelled."""
        self._drains.close()
        if self._autoscaler:
            self._autoscaler.close()


class _Joiners:
    """Keeps the listener running, and makes a host of each worker that joins."""

    def __init__(
        self,
        connections: Connections,
        registry: HostRegistry,
        autoscaler: Autoscaler | None,
        stop: Callable[[PwflowError], object],
    ) -> None:
        self._connections = connections
        self._settings = connections.settings
        self._registry = registry
        self._autoscaler = autoscaler
        self._stop = stop
        self._joins = self._starts = 0
        self._is_listening = False
        # A run that shares the folder must not take the ticket of another.
        self._ticket = f"{_TICKET}.{connections.run}" if len(locked_runs(FOLDER)) > 1 else _TICKET
        self._anyone = m.Prospect("joiners", is_open=True) if self._settings.listen else None
        if self._anyone:
            registry.post(m.Expect(self._anyone))

    def listen(self) -> None:
        from pwflow.cluster.launchers.joining import JoinLauncher

        launcher = self._connections.routes.launcher("joined")
        assert isinstance(launcher, JoinLauncher)
        launcher.listen(self._ticket, self._connections.witness, self)

    def on_listening(self, where: str) -> None:
        self._is_listening = True
        self._starts += 1
        self._registry.emit({"event": "listening", "where": where, "ticket": self._ticket})
        if self._anyone:
            text = f"listening on {where}; add a worker with: pwflow --join {self._ticket}"
            self._registry.emit({"event": "note", "text": text})
        if self._autoscaler:
            self._autoscaler.ticket = self._ticket

    def on_listener_end(self, cause: str) -> None:
        was_listening, self._is_listening = self._is_listening, False
        if self._connections.is_closing:
            return
        if was_listening and self._starts <= _MOST_LISTENER_RESTARTS:
            text = f"the listener ended, and starts again with a new ticket: {cause}"
            self._registry.emit({"event": "warning", "text": text})
            self.listen()
        else:
            self._stop(PwflowError(f"cannot listen on {self._settings.listen_on or 'this machine'}: {cause}"))

    def on_offer(self, offer: Offer) -> None:
        connections, registry = self._connections, self._registry
        if connections.is_closing:
            raise ValueError("the run is over")
        workdir = offer.workdir if registry.cluster.storage == "shared" else None
        host = HostSpec(offer.name, offer.cores, offer.mem, offer.gpus, workdir=workdir, launcher="joined")
        ends_at = inf if offer.seconds is None else connections.clock() + offer.seconds
        if offer.token is not None:
            if not self._autoscaler:
                raise ValueError("its job was submitted by an earlier run")
            self._autoscaler.admit(offer.token, host, ends_at, offer.age or 0)
            return
        if self._joins == _MOST_JOINS:
            raise ValueError(f"{_MOST_JOINS:,} workers have joined this run already")
        self._joins += 1
        host = registry.specs[registry.add(host, self._anyone, ends_at - stop_margin(self._settings.grace))]
        connections.add(host)
        registry.emit({"event": "note", "text": f"{host.name} joins the run"})

    def on_leave_request(self, number: int, evict: bool) -> None:
        if (index := self._connections.index_of(number)) is not None:
            self._registry.drain(index, "it was told to stop" if evict else "it was asked to", evict)


class _OwnJob:
    """The batch job that the master itself runs in. The run stops ahead of its end, while tasks can save their work.

    Where the time of the end cannot be learnt, only a signal announces it.
    """

    def __init__(self, connections: Connections, registry: HostRegistry, signals: JobSignals, job: str) -> None:
        from pwflow.cluster.backends.base import BackendError

        self._connections = connections
        self._registry = registry
        self._signals = signals
        self.id = job
        self._is_suspended = False
        self._alarm: Timer | None = None
        self._next_poll: Timer | None = None
        signals.watch_job(job)
        try:
            status = self._status(_FIRST_POLL_TIMEOUT)
        except BackendError:
            status = None
        if not (status and status.is_over):  # the variable may be left over from an old job, as in tmux
            self._on_status(status, None)
            registry.on_gone.append(lambda *_: self._poll())

    def end(self, how: str) -> None:
        self._signals.job_ends(f"job {self.id} {how}")

    def _status(self, timeout: float = 120) -> JobStatus | None:
        from pwflow.cluster.backends.allocation import own_status

        return own_status(self.id, timeout)

    def _poll(self) -> None:
        if self._next_poll:  # it is None while a poll is under way
            self._next_poll.cancel()
            self._next_poll = None
            self._connections.loop.in_thread(self._status, self._on_status)

    def _on_status(self, status: JobStatus | None, _: Exception | None) -> None:
        from pwflow.scheduler.provisioning_messages import OwnJobTimed

        loop, clock, settings = self._connections.loop, self._connections.clock, self._connections.settings
        if self._connections.is_closing:
            return
        if status and status.is_over:
            self.end(f"is over ({status.state})")
            return
        pause = 2 * settings.heartbeat
        if status:
            margin, is_suspended = stop_margin(settings.grace), status.phase == "suspended"
            tasks_end_at = status.ends_at - margin
            self._registry.post(OwnJobTimed(tasks_end_at, status.limit - margin))
            for index in range(self._registry.listed):
                self._registry.set_end(index, tasks_end_at)
                if is_suspended or self._is_suspended:  # salloc's master is outside the job
                    self._connections.excuse(index, is_suspended)
            self._is_suspended = is_suspended
            if self._alarm:
                self._alarm.cancel()
            if status.ends_at < inf:
                left = tasks_end_at - clock() - _AHEAD_OF_THE_HOSTS
                self._alarm = loop.call_later(left, lambda: self._on_time_limit(status.ends_at))
                pause = min(pause, max(left / 2, 1))  # the limit may be raised at the last minute
        self._next_poll = loop.call_later(pause, self._poll)

    def _on_time_limit(self, ends_at: float) -> None:
        self.end(f"reaches its time limit in {show_duration(max(0, ends_at - self._connections.clock()))}")


class _DrainRequests:
    """The master's side of `--drain`. A file asks and a file answers, so it works wherever the folder is seen."""

    def __init__(self, loop: Loop, registry: HostRegistry) -> None:
        self._loop = loop
        self._registry = registry
        self._waiting: dict[str, int] = {}  # the host of each request that has been taken
        self._looks: Counter[str] = Counter()
        registry.on_gone.append(lambda index, _: self.answer(index))
        loop.call_later(_DRAIN_INTERVAL, self._poll)

    def _poll(self) -> None:
        with suppress(OSError):
            for name in os.listdir(_DRAIN_FOLDER):
                if name.endswith(_ASK):
                    self._take(os.path.join(_DRAIN_FOLDER, name.removesuffix(_ASK)))
        self._loop.call_later(_DRAIN_INTERVAL, self._poll)

    def _take(self, stem: str) -> None:
        with open(stem + _ASK, errors="replace") as file:
            name = file.read(300)
        present = self._registry.present
        self._looks[stem] += 1
        if name not in present and self._looks[stem] < _LOOKS_FOR_OTHERS and len(locked_runs(FOLDER)) > 1:
            return  # the host may be another run's
        os.rename(stem + _ASK, stem + _TAKEN)
        if name in present:
            self._waiting[stem] = present[name]
            self._registry.drain(present[name], "it was asked to")
        else:
            _write_atomically(stem + _ANSWER, f"no host {name!r} is working for this run{suggest(name, present)}")

    def answer(self, index: int) -> None:
        for stem in [stem for stem, host in self._waiting.items() if host == index]:
            del self._waiting[stem]
            with suppress(OSError):
                if os.path.exists(stem + _TAKEN):  # the asker removes this file when it stops waiting
                    _write_atomically(stem + _ANSWER, "")

    def close(self) -> None:
        for index in set(self._waiting.values()):
            self.answer(index)


def ask_to_drain(host: str, patience: float, say: Callable[[str], object]) -> None:
    """The asking side. Returns when the host has left. The master has `patience` seconds to take the request."""
    if not is_any_alive(FOLDER):
        raise PwflowError("no run is going in this folder")
    stem = os.path.join(_DRAIN_FOLDER, os.urandom(8).hex())
    deadline = time.monotonic() + patience
    has_said = False
    try:
        make_folders(_DRAIN_FOLDER)
        _write_atomically(stem + _ASK, host)
        while is_any_alive(FOLDER):
            files = {f"{_DRAIN_FOLDER}/{name}" for name in os.listdir(_DRAIN_FOLDER)}  # NFS caches a failed look-up
            if stem + _ANSWER in files:
                with open(stem + _ANSWER, errors="replace") as file:
                    if refusal := file.read():
                        raise PwflowError(refusal)
                break
            if stem + _ASK in files and time.monotonic() > deadline:
                raise PwflowError("the master does not answer; it may have been killed")
            if stem + _TAKEN in files and not has_said:
                has_said = True
                say(f"waiting for the tasks on {host} to end")
            time.sleep(0.1)
    except OSError as error:
        raise cannot_write(error) from None
    finally:
        for suffix in (_ASK, _TAKEN, _ANSWER):
            with suppress(OSError):
                os.unlink(stem + suffix)
    say(f"{host} has left the run")


def _write_atomically(path: str, text: str) -> None:
    with open(path + ".new", "w", errors="replace") as file:
        file.write(text)
    os.rename(path + ".new", path)
