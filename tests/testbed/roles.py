"""Telling a run's processes apart, in order to harm them one by one."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil


def by_role(processes: Iterable[psutil.Process]) -> dict[str, list[psutil.Process]]:
    """Under master, login (an ssh client), branch, watchdog, worker and task. A runner of Python actions is a task."""
    found = defaultdict(list)
    for process in processes:
        with suppress(psutil.Error, OSError):
            if role := _role(process):
                found[role].append(process)
    return found


def _role(process: psutil.Process) -> str | None:
    words = process.cmdline()
    if not words:
        return None
    if words[-2:-1] == ["pwflow-worker"]:
        parent = process.parent()
        if not parent or parent.cmdline() != words:
            return "watchdog"
        return "worker" if os.getsid(process.pid) == process.pid else None  # else a task that is being spawned
    if words[-1] == "pwflow-gateway":
        return "branch"
    if "PWFLOW_MARK" in process.environ():
        return "task"
    if words[0] == "ssh":
        return "login"
    return "master" if process.name() == "pwflow" else None


def command_of(process: psutil.Process) -> list[str]:
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def send(processes: Iterable[psutil.Process], number: int) -> int:
    """Returns how many were there to get the signal."""
    hits = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                hits += 1
    return hits


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
