"""What the real batch systems on the namespace hosts have in common."""

from __future__ import annotations

import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from tests.testbed.netns import HEAD, NetnsHosts
from tests.testbed.waiting import wait_for


class BatchSystem(ABC):
    """Its daemons end with their hosts."""

    cancel_command: str

    def __init__(self, hosts: NetnsHosts, **variables: str | Path) -> None:
        """Its commands need the `variables`."""
        self.hosts = hosts
        self._environment = ["env", *(f"{name}={value}" for name, value in variables.items())]

    @abstractmethod
    def jobs(self) -> list[str]: ...

    def prefix(self, host: str = HEAD) -> list[str]:
        """Words that run a command as the user, with the batch system's commands working."""
        return [*self.hosts.prefix(host, user=True), *self._environment]

    def run(self, *command: str | Path, cwd: Path | str = "/") -> str:
        """The output of a command of the user's on the head, which must succeed."""
        return subprocess.check_output([*self.prefix(), *command], stdin=subprocess.DEVNULL, text=True, cwd=cwd).strip()

    def administer(self, *command: str | Path, host: str = HEAD) -> str:
        return self.hosts.run(host, *self._environment, *command)

    def await_no_jobs(self) -> None:
        wait_for(lambda: not self.jobs(), "the queue to empty", timeout=90)

    def clear(self) -> None:
        if jobs := self.jobs():
            subprocess.run([*self.prefix(), self.cancel_command, *jobs], capture_output=True)  # some may have ended
            self.await_no_jobs()
