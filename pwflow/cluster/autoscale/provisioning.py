"""The master's one handle on hosts that come and go. Each part is loaded only by a run that has a use for it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.backends.pools import margin
from pwflow.cluster.backends.slurm import JobState, Refused, job_states
from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.config.settings import Settings
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError, suggest
from pwflow.master.interrupts import Interrupts
from pwflow.remote.files.aside import make_folders
from pwflow.remote.machine import own_job
from pwflow.remote.wire.loop import Loop, Timer
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import Scheduler
from pwflow.state.folder import FOLDER, cannot_write
from pwflow.state.lock import is_any_alive

if TYPE_CHECKING:
    from pwflow.cluster.autoscale.autoscaler import Autoscaler


# `pwflow --drain HOST`, from any terminal that sees the folder: a file asks, and a file answers.


_REQUESTS = os.path.join(FOLDER, "drain")
_ASK, _TAKEN, _ANSWER = ".ask", ".taken", ".answer"
_INTERVAL = 0.5


class DrainRequests:
    def __init__(self, loop: Loop, host_registry: HostRegistry) -> None:
        self._loop = loop
        self._host_registry = host_registry
        self._waiting: dict[str, int] = {}
        host_registry.on_gone.append(lambda index, _: self.answer(index))
        loop.call_later(_INTERVAL, self._look)

    def _look(self) -> None:
        with suppress(OSError):
            for name in os.listdir(_REQUESTS):
                if name.endswith(_ASK):
                    self._take(os.path.join(_REQUESTS, name.removesuffix(_ASK)))
        self._loop.call_later(_INTERVAL, self._look)

    def _take(self, stem: str) -> None:
        os.rename(stem + _ASK, stem + _TAKEN)
        with open(stem + _TAKEN, errors="replace") as file:
            name = file.read(300)
        present = self._host_registry.present
        if name in present:
            self._waiting[stem] = present[name]
            self._host_registry.drain(present[name], "it was asked to")
        else:
            _put(stem + _ANSWER, f"no host {name!r} is working for this run{suggest(name, present)}")

    def answer(self, index: int) -> None:
        for stem in [stem for stem, host in self._waiting.items() if host == index]:
            del self._waiting[stem]
            with suppress(OSError):
                if os.path.exists(stem + _TAKEN):  # else no one is waiting any more
                    _put(stem + _ANSWER, "")

    def close(self) -> None:
        for index in set(self._waiting.values()):
            self.answer(index)


def ask_to_drain(host: str, patience: float, say: Callable[[str], object]) -> None:
    """Returns when the host has left the run. The master has `patience` seconds to take the request."""
    if not is_any_alive(FOLDER):
        raise PwflowError("no run is going in this folder")
    stem = os.path.join(_REQUESTS, os.urandom(8).hex())
    deadline = time.monotonic() + patience
    has_said = False
    try:
        make_folders(_REQUESTS)
        _put(stem + _ASK, host)
        while is_any_alive(FOLDER):
            files = {os.path.join(_REQUESTS, name) for name in os.listdir(_REQUESTS)}  # NFS caches a failed look-up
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


def _put(path: str, text: str) -> None:
    with open(path + ".new", "w", errors="replace") as file:
        file.write(text)
    os.rename(path + ".new", path)


class Provisioning:
    def __init__(
        self,
        loop: Loop,
        host_registry: HostRegistry,
        connections: Connections,
        core: Scheduler,
        settings: Settings,
        interrupts: Interrupts,
        stop: Callable[[PwflowError], object],
    ) -> None:
        self.loop = loop
        self.host_registry = host_registry
        self.connections = connections
        self.core = core
        self.settings = settings
        self.interrupts = interrupts
        self.stop = stop
        self.autoscaler: Autoscaler | None = None
        self.busy_hosts: Callable[[], set[int]] = set
        """Those that have work other than tasks."""
        self._own_job: OwnJob | None = None
        self._drains = DrainRequests(loop, host_registry)

    def open(self) -> None:
        """Before the core hears of any task, so that it waits for the hosts that may come."""
        cluster = self.host_registry.cluster
        if cluster.hint:
            self.note(cluster.hint)
        if job := own_job():
            self._own_job = OwnJob(self, job)
        if cluster.pools:
            from pwflow.cluster.autoscale.autoscaler import Autoscaler

            self.autoscaler = Autoscaler(self)
        if cluster.listens:
            from pwflow.cluster.autoscale.joining import Reception

            Reception(self)

    def note(self, text: str) -> None:
        self.host_registry.emit({"event": "note", "text": text})

    def warn(self, text: str) -> None:
        self.host_registry.emit({"event": "warning", "text": text})

    def host_leaving(self, index: int) -> None:
        """Its worker was told to stop, as a scheduler tells the processes of a job that ends."""
        if (
            self._own_job
            and self.host_registry.specs[index].job == self._own_job.job
            and index < self.host_registry.listed
        ):
            self._own_job.end("is ending")
        self.host_registry.drain(index, "its job is ending", evict=True)

    def leaves_to_next_job(self, action: m.Fail, has_progressed: bool) -> bool:
        """If all that remains is too long for the rest of the master's job, the run stops and no task has failed.

        Without progress the next job would do no better, and a script that submits itself again would never end.
        """
        job, seconds = self._own_job, action.node.request.time
        if not (job and action.cause and seconds and has_progressed) or self.core.accounting.attempts:
            return False
        if is_too_late := job.needs_a_new_job(seconds):
            job.end("has too little time left for the remaining tasks")
        return is_too_late

    def drained(self, action: m.Drained) -> None:
        self.host_registry.release(action.host.id)
        self.connections.release(action.host.id)
        self._drains.answer(action.host.id)

    def close(self) -> None:
        """Returns once the run's jobs are cancelled."""
        self._drains.close()
        if self.autoscaler:
            self.autoscaler.close()


# The batch job that the master itself runs in. The run stops ahead of its end, while tasks can save their work.


_FIRST_PATIENCE = 10
_AHEAD_OF_THE_HOSTS = 0.1


class OwnJob:
    """Only Slurm is asked for the time of the end. Other schedulers announce it with a signal."""

    def __init__(self, provisioning: Provisioning, job: str) -> None:
        self._provisioning = provisioning
        self.job = job
        self._state = JobState("RUNNING")
        self._alarm: Timer | None = None
        self._next_look: Timer | None = None
        provisioning.interrupts.watch_job(job)
        if os.environ.get("SLURM_JOB_ID"):
            try:
                state = job_states([job], _FIRST_PATIENCE)[job]
            except Refused:
                state = None
            if not (state and state.is_over):  # else the variable is left over, as in an old tmux
                self._seen(state, None)
                provisioning.host_registry.on_gone.append(lambda *_: self._look())

    def end(self, how: str) -> None:
        self._provisioning.interrupts.job_ends(f"job {self.job} {how}")

    def needs_a_new_job(self, seconds: float) -> bool:
        """Whether a task of this length would fit in a job like this one, but not in the rest of it."""
        return self._state.ends_at - monotonic() < seconds + margin(self._provisioning.settings) < self._state.limit

    def _look(self) -> None:
        if self._next_look:  # else a question is on its way
            self._next_look.cancel()
            self._next_look = None
            self._provisioning.loop.in_thread(lambda: job_states([self.job])[self.job], self._seen)

    def _seen(self, state: JobState | None, _: Exception | None) -> None:
        provisioning = self._provisioning
        if provisioning.connections.is_closing:
            return
        if state and state.is_over:
            self.end(f"is over ({state.state})")
            return
        pause = 2 * provisioning.settings.heartbeat
        if state:
            self._state = state
            ahead = margin(provisioning.settings)
            for index in range(provisioning.host_registry.listed):
                provisioning.host_registry.set_end(index, state.ends_at - ahead)
            if self._alarm:
                self._alarm.cancel()
            if state.ends_at < inf:
                left = state.ends_at - ahead - monotonic() - _AHEAD_OF_THE_HOSTS
                self._alarm = provisioning.loop.call_later(left, lambda: self._run_out(state.ends_at))
                pause = min(pause, max(left / 2, 1))  # the limit may be raised at the last minute
        self._next_look = provisioning.loop.call_later(pause, self._look)

    def _run_out(self, ends_at: float) -> None:
        self.end(f"reaches its time limit in {show_duration(max(0, ends_at - monotonic()))}")
