"""Runs the real `pwflow` command in a fork of this process, which has imported it already, and can hold its tasks up.

A task that finds the pipe `go` writes a line to the pipe `arrived`, and waits for a line from `go`. It fails
unless that line is empty.
"""

import atexit
import ctypes
import gc
import importlib
import os
import pkgutil
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import pwflow
from pwflow.cli.main import main

_PATIENCE = 60
_PR_SET_CHILD_SUBREAPER = 36
_USED_PACKAGES = ("cli", "cluster", "frontends", "master", "model", "remote", "scheduler", "state", "views")


def prepare() -> None:
    """For the process that will start runs. It inherits their orphans, so that it can wait for those too."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    for module in pkgutil.walk_packages(pwflow.__path__, "pwflow."):
        if module.name.split(".")[1] in _USED_PACKAGES:
            with suppress(ImportError):  # it needs an optional library
                importlib.import_module(module.name)
    gc.freeze()


class Run:
    def __init__(self, root: Path, arguments: list[str], variables: dict[str, str], pipes: Path, is_held: bool) -> None:
        self.place = ""  # where the task that is held says it is
        self._output = pipes / "output"
        self._pipes = [pipes / "arrived", pipes / "go"] if is_held else []
        for pipe in self._pipes:
            os.mkfifo(pipe)
        self._pid = os.fork()
        if not self._pid:
            self._become_command(root, arguments, variables)
        self._exit = os.pidfd_open(self._pid)
        self._ends = [os.open(pipe, os.O_RDWR) for pipe in self._pipes]

    def _become_command(self, root: Path, arguments: list[str], variables: dict[str, str]) -> None:
        try:
            atexit._clear()  # the command would run this process's handlers, which remove its temporary folders
            os.setsid()
            os.chdir(root)
            output = os.open(self._output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
            os.environ.update(variables, PWD=str(root))
            sys.argv = ["pwflow", *arguments]
            main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def hold_after(self, passes: int) -> bool:
        """Let tasks go on until one has arrived after so many others. False if the run ends first."""
        for _ in range(passes + 1):
            if self.place:
                self.place = ""
                os.write(self._ends[1], b"\n")
            ready = select.select([self._exit, *self._ends[:1]], [], [], _PATIENCE)[0]
            if not ready:
                self.stop(signal.SIGKILL)
                self.finish()
                raise TimeoutError(f"the run hung:\n{self._output.read_text()}")
            if self._exit in ready:
                return False
            self.place = os.read(self._ends[0], 1000).decode().strip()
        return True

    def fail_task(self) -> None:
        self.place = ""
        os.write(self._ends[1], b"fail\n")

    def stop(self, number: int) -> None:
        """Signal the master. The task that is held is never let go, so pwflow has to end it."""
        os.kill(self._pid, number)
        self.place = ""

    def finish(self) -> tuple[int, str]:
        """The exit status and the output, once the run and all that it started have ended."""
        while self.hold_after(0):
            pass
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.wait()
        for descriptor in (self._exit, *self._ends):
            os.close(descriptor)
        for pipe in self._pipes:
            pipe.unlink()
        return status, self._output.read_text()
