"""The faults that `chaos` deals out. Each counts only if it found something of the run to hit."""

import random
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

import psutil

from tests.testbed.netns import HEAD, NetnsHosts
from tests.testbed.roles import by_role, send

HEARTBEAT = 0.5


class Faults:
    def __init__(self, hosts: NetnsHosts, seed: int) -> None:
        self._hosts = hosts
        self._random = random.Random(seed)
        self._repairs: dict[str, tuple[float, Callable[[], None]]] = {}
        self.hits: Counter[str] = Counter()
        self.misses = 0
        self._kinds: dict[str, tuple[int, Callable[[], bool]]] = {
            "task": (4, self._kill_task),
            "worker": (2, partial(self._signal, "worker")),
            "watchdog": (2, partial(self._signal, "watchdog")),
            "worker and watchdog": (1, self._kill_worker_and_watchdog),
            "worker stopped": (1, partial(self._signal, "worker", signal.SIGSTOP)),
            "ssh client": (2, partial(self._signal, "login")),
            "branch": (2, partial(self._signal, "branch")),
            "master": (2, partial(self._signal, "master")),
            "all but the tasks": (1, self._kill_all_but_tasks),
            "host": (1, partial(self._kill_host, silently=False)),
            "host, silently": (1, partial(self._kill_host, silently=True)),
            "network cut": (3, self._cut),
        }

    def deal(self) -> None:
        [kind] = self._random.choices(list(self._kinds), [weight for weight, _ in self._kinds.values()])
        if self._kinds[kind][1]():
            self.hits[kind] += 1
        else:
            self.misses += 1

    def repair(self, everything: bool = False) -> None:
        for host, (when, repair) in list(self._repairs.items()):
            if everything or when < monotonic():
                del self._repairs[host]
                repair()

    def _find(self, *roles: str) -> list[psutil.Process]:
        found = by_role(process for host in (HEAD, *self._hosts.names) for process in self._hosts.processes(host))
        return [process for role in roles for process in found[role]]

    def _one_of(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        """Not a stopped one: the run has given that up already, or soon will."""
        self._random.shuffle(processes)
        for process in processes:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_STOPPED:
                    return [process]
        return []

    def _signal(self, role: str, number: int = signal.SIGKILL) -> bool:
        return send(self._one_of(self._find(role)), number) > 0

    def _kill_task(self) -> bool:
        return send(self._one_of([task for task in self._find("task") if _is_at_work(task)]), signal.SIGKILL) > 0

    def _kill_worker_and_watchdog(self) -> bool:
        with suppress(psutil.Error):
            for worker in self._one_of(self._find("worker")):
                return _kill_together([worker, psutil.Process(worker.ppid())])
        return False

    def _kill_all_but_tasks(self) -> bool:
        return bool(self._find("worker")) and _kill_together(
            self._find("master", "login", "branch", "watchdog", "worker")
        )

    def _busy_host(self) -> str | None:
        sound = [host for host in self._hosts.names if host not in self._repairs]
        busy = [host for host in sound if by_role(self._hosts.processes(host))["task"]]
        return self._random.choice(busy) if busy else None

    def _repair_later(self, host: str, repair: Callable[[], None]) -> None:
        """Some faults end within the lease, some after it, and some after the host was given up."""
        self._repairs[host] = monotonic() + self._random.uniform(1, 10) * HEARTBEAT, repair

    def _cut(self) -> bool:
        if host := self._busy_host():
            self._hosts.cut(host)
            self._repair_later(host, partial(self._hosts.restore, host))
        return host is not None

    def _kill_host(self, silently: bool) -> bool:
        if (host := self._busy_host()) is None:
            return False
        if silently:  # as a power failure, which closes no connection
            self._hosts.cut(host)
        self._hosts.kill(host)

        def repair() -> None:
            self._hosts.boot(host)
            self._hosts.restore(host)

        self._repair_later(host, repair)
        return True


def _is_at_work(process: psutil.Process) -> bool:
    """A runner of Python actions may be idle. One at work is in `time.sleep` nearly all the time."""
    with suppress(OSError, psutil.Error), open(f"/proc/{process.pid}/wchan") as wchan:
        return "pwflow-runner" not in process.cmdline() or "sleep" in wchan.read()
    return False


def _kill_together(processes: list[psutil.Process]) -> bool:
    send(processes, signal.SIGSTOP)
    return send(processes, signal.SIGKILL) > 0
