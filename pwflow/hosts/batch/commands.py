"""Running a batch system's commands, and keeping what they say when they fail."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class Refused(Exception):
    """A command failed. The text is its own."""


def job_variables() -> list[str]:
    """Those that describe our own job or step. Slurm's commands would take them as options for the next one."""
    of_slurm = (name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_")))
    return [name for name in of_slurm if name not in _KEPT_VARIABLES]


def run(command: str | Sequence[str], feed: str = "", timeout: float = 120) -> tuple[str, str]:
    """Standard output and error. A string is a shell command. Raises Refused."""
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    program = command.split()[0] if isinstance(command, str) else command[0]
    dropped = set(job_variables())
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True)
    except OSError as error:
        raise Refused(f"cannot run {program}: {error.strerror}") from None
    with process:
        try:
            out, err = map(os.fsdecode, process.communicate(os.fsencode(feed), timeout))
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise Refused(f"{program} did not answer within {timeout:g} s") from None
    if process.returncode:
        raise Refused(last_words(err or out) or f"{program} ended with status {process.returncode}")
    return out, err


def last_words(text: str) -> str:
    """The end of what a program printed, fit for one line of a message."""
    lines = ["".join(filter(str.isprintable, line)).strip()[-300:] for line in text[-4000:].splitlines()]
    return "; ".join([line for line in lines if line][-3:])
