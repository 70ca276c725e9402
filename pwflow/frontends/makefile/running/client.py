"""A make's connection to the dispatcher, the one process that schedules all makes' jobs on the cluster.

The outermost make forks it. Each make, nested or not, then sends one end of a new socket through the *door*, a socket
that recursive commands inherit, so that nothing has a name or a port. See `pwflow.dispatching` for the messages.
"""

from __future__ import annotations

import binascii
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from shlex import join, quote
from typing import Any, Protocol

from pwflow.frontends.makefile import DISPATCHER, SUBMAKE
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import Printer
from pwflow.frontends.makefile.rules.database import Target
from pwflow.frontends.makefile.text import from_system, to_system
from pwflow.remote.processes import MARK
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import Channel

# A job as one bash script, for a host that has neither make nor pwflow. It echoes and complains as we would.


# Whatever the job starts shares the cores that it was given.
_JOBSERVER = """\
exec 8<> <(:) 9>&8
printf '%*s' "$((${PWFLOW_CORES:-1} - 1))" '' | tr ' ' + >&9
flags="-j${PWFLOW_CORES:-1} --jobserver-auth=8,9"
before=${MAKEFLAGS%% -- *}
export MAKEFLAGS="$before $flags${MAKEFLAGS:${#before}}"\
"""


def script_of(job: MakeJob, marks: str, speaker: str, is_silent: bool) -> str:
    lines = [f'export {MARK}="${MARK} "{quote(marks)}']
    if any(command.recursive for command in job.commands):
        lines.append(_JOBSERVER)
    for command in job.commands:
        if command.echo is not None:
            lines.append(f"printf '%s\\n' {quote(command.echo)}")
        if not command.argv:
            continue
        # With `exec`, a word is the program and never bash's own.
        run = f"({f'{SUBMAKE}=1 ' * (command.recursive and job.runs_make)}exec -- {join(command.argv)})"
        where = command.describe(job.target.name)
        if command.may_fail:
            lines.append(f"{run} || " + (":" if is_silent else _complaint(f"{speaker}: {where}", "$? (ignored)")))
        elif job.is_optional:
            lines.append(run)
        else:
            lines.append(f"{run} || {{ status=$?; {_complaint(f'{speaker}: *** {where}', '$status')}; exit $status; }}")
    return "\n".join(lines)


def _complaint(text: str, status: str) -> str:
    return f"""printf '%s Error %s\\n' {quote(text)} "{status}" >&2"""


_LOCAL_FLAGS = re.compile(rb"(?<!\\) (-j\d*|--jobserver-auth=\S+)(?= |$)")


class Ended(Protocol):
    def __call__(self, job: MakeJob, succeeded: bool | None, was_killed: bool = False) -> object: ...


class DispatcherClient:
    def __init__(
        self, printer: Printer, invitation: tuple[int, str] | None, dispatch: Callable[[int], int] | None
    ) -> None:
        self._printer = printer
        self._dispatcher = None
        if dispatch:
            self._dispatcher, self.door = _fork(dispatch)
            self._top = os.getcwd()
        else:
            assert invitation
            self.door, self._top = invitation
        self.invitation = {DISPATCHER.encode(): os.fsencode(f"{self.door} {os.fstat(self.door).st_ino} {self._top}")}
        self._folder = from_system(os.path.relpath(os.getcwd(), self._top))
        self._socket, theirs = socket.socketpair()
        with theirs, socket.socket(fileno=os.dup(self.door)) as door, suppress(OSError):
            socket.send_fds(door, [b"."], [theirs.fileno()])
        self._jobs: dict[int, MakeJob] = {}
        self._numbers: dict[Target, int] = {}
        self._count = 0
        self._environment: dict[bytes, bytes] = {}
        self._is_open = True

    def attach(self, loop: Loop, on_end: Ended) -> None:
        self._loop, self._on_end = loop, on_end
        fds = os.dup(self._socket.fileno()), os.dup(self._socket.fileno())
        self._channel = Channel(loop, *fds, protocol.DOWNWARD_LIMIT, self._heard, self._lost)

    def detach(self) -> None:
        if not self._channel.closed:
            self._channel.flush()
            self._channel.close()

    def _send(self, op: str, **details: Any) -> None:
        self._channel.send(protocol.encode({"op": op, **details}))

    def _path(self, target: Target) -> str:
        return to_system(os.path.normpath(os.path.join(self._folder, target.path)))

    def submit(self, job: MakeJob, marks: str, options: MakeOptions) -> None:
        self._count += 1
        self._jobs[self._count] = job
        if self._channel.closed:
            self._loop.post(lambda: self._lost(None))
            return
        if job.environment != self._environment:
            self._environment = job.environment
            self._send("environment", variables=_for_a_host(job.environment), given=list(map(to_system, job.given)))
        target = job.target
        needs = job.needs
        self._send(
            "submit",
            id=self._count,
            name=self._path(target),
            label=to_system(target.label or "") or self._path(target),
            place=[to_system(os.path.join(self._folder, job.place[0]).removeprefix("./")), job.place[1]],
            reason=to_system(job.reason),
            folder=to_system(self._folder),
            script=to_system(script_of(job, marks, self._printer.name, options.silent)),
            by_hand=job.by_hand,
            makes=[self._path(made) for made in job.files],
            reads=[self._path(need) for need in needs if not need.phony],
            needs=[self._numbers[need] for need in needs if need in self._numbers],
            stops=not (options.keep_going or job.is_optional),
            credentials=job.credentials,
            marks=job.claim.describe() if job.claim else [],
            properties=job.properties.words if job.properties else [],
        )
        self._numbers.update(dict.fromkeys(job.owners, self._count))

    def withdraw(self, kill: bool) -> None:
        self._send("withdraw", kill=kill)

    def _heard(self, line: bytes) -> None:
        message = protocol.decode(line)
        job = self._jobs.get(message["id"])
        if message["op"] == "output":
            streams = job.held.streams if job and job.held else (1, 2)
            self._printer.write(streams[message["stream"] - 1], binascii.a2b_base64(message["data"]))
            self._send("written")
        elif job:
            del self._jobs[message["id"]]
            self._on_end(job, message["succeeded"], message["was_killed"])

    def _lost(self, problem: str | None) -> None:
        """Its attempts may still be writing, so their files stay, as unfinished."""
        if self._is_open and self._jobs:
            self._is_open = False
            self._printer.complain("*** the run on the cluster has ended before its jobs did")
        while self._jobs:
            self._on_end(self._jobs.popitem()[1], False)

    def close(self, outcome: str) -> None:
        with suppress(OSError):
            self._socket.setblocking(True)
            self._socket.sendall(protocol.encode({"op": "done", "outcome": outcome}))
        self._socket.close()
        if self._dispatcher:
            with suppress(ChildProcessError):
                os.waitpid(self._dispatcher, 0)


def _fork(dispatch: Callable[[int], int]) -> tuple[int, int]:
    """Returns its pid, and our side of the door."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid:
        theirs.close()
        return pid, ours.detach()
    status = 2
    try:
        ours.close()
        status = dispatch(theirs.detach())
    except Exception:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(status)


def _for_a_host(environment: dict[bytes, bytes]) -> dict[str, str]:
    """This machine's jobserver means nothing there, and the worker has its own mark."""
    variables = {name: value for name, value in environment.items() if name != MARK.encode()}
    for name in (b"MAKEFLAGS", b"MFLAGS"):
        if name in variables:
            flags, dashes, assignments = variables[name].partition(b" -- ")
            variables[name] = _LOCAL_FLAGS.sub(b"", b" " + flags)[1:] + dashes + assignments
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
