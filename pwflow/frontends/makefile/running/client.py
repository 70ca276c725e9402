"""A make's connection to the dispatcher, the one process that schedules the jobs of all makes on a cluster.

The outermost make forks the dispatcher. Each make, nested or not, then sends it one end of a new socket through the
*listener*, a socket that recursive commands inherit, so nothing has a name or a port. A job travels as one bash script,
since a host may have neither make nor pwflow.
"""

from __future__ import annotations

import binascii
import os
import re
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from shlex import join, quote
from typing import TYPE_CHECKING

from pwflow.frontends.makefile import DISPATCHER, SUBMAKE
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import Printer
from pwflow.frontends.makefile.rules.database import ORDER_ONLY, Target
from pwflow.frontends.makefile.text import from_system, to_system
from pwflow.remote.processes import MARK
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import Channel
from pwflow.state.unfinished import DISPATCHED

if TYPE_CHECKING:
    from typing import Literal, TypedDict

    from pwflow.state.claims import ClaimEnding, HeldMark

    class SetEnvironment(TypedDict):
        """The environment of the jobs that follow. `given` names what a makefile or the command line has set."""

        op: Literal["environment"]
        variables: dict[str, str]
        given: list[str]

    class SubmitMakeJob(TypedDict):
        """A job that is ready and out of date. Paths are relative to the dispatcher's folder."""

        op: Literal["submit"]
        id: int
        name: str
        label: str
        place: tuple[str, int]
        reason: str
        folder: str
        script: str
        by_hand: str
        makes: list[str]
        reads: list[str]
        order_only: list[str]
        needs: list[int]
        stops: bool  # its failure stops its make
        credentials: dict[str, str]
        marks: list[HeldMark]
        properties: list[str]

    class WithdrawJobs(TypedDict):
        op: Literal["withdraw"]
        kill: bool

    class ExpectJobs(TypedDict):
        op: Literal["expect"]
        total: int

    class OutputWritten(TypedDict):
        op: Literal["written"]

    class MakeDone(TypedDict):
        op: Literal["done"]
        outcome: str

    class JobOutput(TypedDict):
        op: Literal["output"]
        id: int
        stream: int
        data: str  # in base64

    class MakeJobEnded(TypedDict):
        op: Literal["ended"]
        id: int
        ending: ClaimEnding

    class JobsLinger(TypedDict):
        """From now on, the make's jobs may outlive the dispatcher."""

        op: Literal["linger"]

    ToDispatcher = SetEnvironment | SubmitMakeJob | WithdrawJobs | ExpectJobs | OutputWritten | MakeDone
    FromDispatcher = JobOutput | MakeJobEnded | JobsLinger

_LOCAL_FLAGS = re.compile(rb"(?<!\\) (-j\d*|--jobserver-auth=\S+)(?= |$)")
# On a host, whatever a recursive job starts shares the cores that the job was given.
_JOBSERVER = """\
exec 8<> <(:) 9>&8
printf '%*s' "$((${PWFLOW_CORES:-1} - 1))" '' | tr ' ' + >&9
flags="-j${PWFLOW_CORES:-1} --jobserver-auth=8,9"
before=${MAKEFLAGS%% -- *}
export MAKEFLAGS="$before $flags${MAKEFLAGS:${#before}}"\
"""


class DispatcherClient:
    def __init__(self, printer: Printer, dispatcher: Callable[[int], int] | tuple[int, str], is_limited: bool) -> None:
        """`dispatcher` is the function to fork, or the listener and folder of one that is running."""
        self._printer = printer
        self._pid = 0
        if isinstance(dispatcher, tuple):
            self.listener, top = dispatcher
        else:
            (self._pid, self.listener), top = _fork(dispatcher), os.getcwd()
        address = f"{is_limited:d} {self.listener} {os.fstat(self.listener).st_ino} {top}"
        self.variables = {DISPATCHER.encode(): os.fsencode(address)}
        """What a nested make needs in its environment to reach the same dispatcher."""
        self._folder = from_system(os.path.relpath(os.getcwd(), top))
        self._socket, theirs = socket.socketpair()
        with theirs, socket.socket(fileno=os.dup(self.listener)) as listener, suppress(OSError):
            socket.send_fds(listener, [b"."], [theirs.fileno()])
        self._jobs: dict[int, MakeJob] = {}
        self._ids: dict[Target, int] = {}
        self.task_count = 0
        self._environment: dict[bytes, bytes] = {}
        self._has_reported_loss = self._jobs_linger = False

    def attach(self, loop: Loop, on_end: Callable[[MakeJob, ClaimEnding], object]) -> None:
        """Each walk has a loop of its own, and the connection outlasts them."""
        self._loop, self._on_end = loop, on_end
        fds = os.dup(self._socket.fileno()), os.dup(self._socket.fileno())
        self._channel = Channel(loop, *fds, protocol.DOWNWARD_LIMIT, self._received, self._lost)

    def detach(self) -> None:
        self._channel.flush()
        self._channel.close()

    def submit(self, job: MakeJob, tags: str, options: MakeOptions) -> None:
        self.task_count += 1
        self._jobs[self.task_count] = job
        if self._channel.closed:
            self._loop.post(lambda: self._lost(None))
            return
        if job.environment != self._environment:
            self._environment = job.environment
            given = list(map(to_system, job.given))
            self._send({"op": "environment", "variables": _for_a_host(job.environment), "given": given})
        target, needs = job.target, job.needs
        message: SubmitMakeJob = {
            "op": "submit",
            "id": self.task_count,
            "name": self._path(target),
            "label": to_system(target.label or "") or self._path(target),
            "place": (to_system(os.path.join(self._folder, job.place[0]).removeprefix("./")), job.place[1]),
            "reason": to_system(job.reason),
            "folder": to_system(self._folder),
            "script": to_system(_script_of(job, tags, self._printer.name, options.silent)),
            "by_hand": job.by_hand,
            "makes": [self._path(made) for made in job.files],
            "reads": [self._path(need) for need in needs if not need.phony],
            "order_only": [self._path(need) for need, kind in target.edges if kind == ORDER_ONLY],
            "needs": [self._ids[need] for need in needs if need in self._ids],
            "stops": not (options.keep_going or job.is_optional),
            "credentials": job.credentials,
            "marks": job.claim.held_marks if job.claim else [],
            "properties": job.properties.words if job.properties else [],
        }
        self._send(message)
        self._ids.update(dict.fromkeys(job.owners, self.task_count))

    def expect(self, total: int) -> None:
        self._send({"op": "expect", "total": total})

    def withdraw(self, kill: bool) -> None:
        """Call off the jobs that have not begun, and with `kill` the others too."""
        self._send({"op": "withdraw", "kill": kill})

    def close(self, outcome: str) -> None:
        done: MakeDone = {"op": "done", "outcome": outcome}
        with suppress(OSError):
            self._socket.setblocking(True)
            self._socket.sendall(protocol.encode(done))
        self._socket.close()
        if self._pid:
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _send(self, message: ToDispatcher) -> None:
        self._channel.send(protocol.encode(message))

    def _path(self, target: Target) -> str:
        return to_system(os.path.normpath(os.path.join(self._folder, target.path)))

    def _received(self, line: bytes) -> None:
        message: FromDispatcher = protocol.decode(line)
        if message["op"] == "linger":
            self._jobs_linger = True
            return
        job = self._jobs.get(message["id"])
        if message["op"] == "output":
            streams = job.held.streams if job and job.held else (1, 2)
            self._printer.write(streams[message["stream"] - 1], binascii.a2b_base64(message["data"]))
            self._send({"op": "written"})
        elif job:
            del self._jobs[message["id"]]
            self._on_end(job, message["ending"])

    def _lost(self, problem: str | None) -> None:
        """The jobs do not count as killed: they may still be writing, so their files stay, marked as unfinished."""
        if self._jobs and not self._has_reported_loss:
            self._has_reported_loss = True
            self._printer.complain("*** the run on the cluster has ended before its jobs did")
            if self._jobs_linger:  # a make that failed would delete files which they are writing
                signal.raise_signal(signal.SIGKILL)
        self._jobs_linger = False
        while self._jobs:
            self._on_end(self._jobs.popitem()[1], "failed")


def _fork(dispatch: Callable[[int], int]) -> tuple[int, int]:
    """Start the dispatcher. Returns its pid, and our end of the listener."""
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
    """The environment without this machine's jobserver, and without PWFLOW_MARK, which the worker sets."""
    variables = {name: value for name, value in environment.items() if name != MARK.encode()}
    for name in (b"MAKEFLAGS", b"MFLAGS"):
        if name in variables:
            flags, dashes, assignments = variables[name].partition(b" -- ")
            variables[name] = _LOCAL_FLAGS.sub(b"", b" " + flags)[1:] + dashes + assignments
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _script_of(job: MakeJob, tags: str, speaker: str, is_silent: bool) -> str:
    """The job as a bash script that echoes its commands and reports their failures as this make would."""
    tags = re.sub(r"(?<!\S)(?=make\S+ )", DISPATCHED, tags)
    lines = [f'export {MARK}="${MARK} "{quote(tags)}']
    if any(command.recursive for command in job.commands):
        lines.append(_JOBSERVER)
    for command in job.commands:
        if command.echo is not None:
            lines.append(f"printf '%s\\n' {quote(command.echo)}")
        if not command.argv:
            continue
        # With `exec`, a word is the program and never bash's own.
        words = ["--"] * command.argv[0].startswith("-") + command.argv  # the sh of an image may not know `--`
        run = f"({f'{SUBMAKE}=1 ' * (command.recursive and job.runs_make)}exec {join(words)})"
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
