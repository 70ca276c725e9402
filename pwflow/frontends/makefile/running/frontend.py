"""The front end through which a master runs the jobs of one or more makes. `client.py` is each make's side of this.

A make submits a job only when it is ready and out of date, and looks after the job's files itself. So this front end
keeps no record of successes. It records each start in the job's marks, and in the journal to fence a dead master or
to take over from it.
"""

from __future__ import annotations

import os
import re
import signal
import socket
from binascii import b2a_base64
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import cached_property, partial
from shlex import quote
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.frontends.makefile.properties import properties_from
from pwflow.master.master import Master
from pwflow.model.frontend import (
    CheckRequest,
    CheckResult,
    Deferred,
    Ending,
    ExpectedFile,
    Fresh,
    Read,
    ResourceGrant,
    RuleSpec,
    Stale,
    TaskBatch,
    TaskSpec,
)
from pwflow.model.paths import folders_of, show_name
from pwflow.model.resources import Request
from pwflow.remote.files.stamps import digest, is_visible
from pwflow.remote.processes import MARK
from pwflow.remote.wire import protocol
from pwflow.remote.wire.protocol import Channel
from pwflow.remote.worker.spawning import THREAD_COUNTS
from pwflow.state import RECEIPT
from pwflow.state.claims import ClaimEnding, HeldMark
from pwflow.state.folder import StateFolder
from pwflow.state.records import Unfinished, lasting_id

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.client import FromDispatcher, SetEnvironment, SubmitMakeJob, ToDispatcher
    from pwflow.frontends.makefile.running.software import JobSoftware
    from pwflow.remote.wire.messages import Attachment, AttemptResult, TaskWork
    from pwflow.software.spec import SoftwareEnv
    from pwflow.state.unfinished import MarkFields

_RECORD_PREFIX = "make:"  # keeps a Makefile's records in the journal apart from a Workflowfile's
_FORGET_THE_STEP = 'for _name in ${{!SLURM_@}}; do [[ $_name =~ ^({})$ ]] || unset "$_name"; done\n'
# These change how a recipe runs, not what it does.
_OF_ONE_MAKE = ("MAKEFLAGS", "MFLAGS", "MAKE_TERMOUT", "MAKE_TERMERR")
_LOOK_EVERY = 0.2
_SET_BY_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


class SubmittedJob:
    """A make's job, as a task of the master."""

    attempts = 0  # the attempts that have been started and not withdrawn
    was_killed = had_orphan = False
    software: SoftwareEnv | None = None
    adopted: tuple[ResourceGrant, AttemptResult] | None = None
    """The success of a dead master's attempt, until it has been checked."""

    def __init__(self, make: _Make, task_id: int, message: SubmitMakeJob, deps: list[int], preamble: str) -> None:
        self.make = make
        self.id_in_make = message["id"]
        self.reason = message["reason"]
        self.folder = message["folder"]
        self.reads, self.order_only = message["reads"], message["order_only"]
        self.credentials = message["credentials"]
        self.marks = [HeldMark(*mark) for mark in message["marks"]]
        self.stops_its_make = message["stops"]
        self.script = preamble + message["script"]
        self.by_hand = preamble + message["by_hand"]
        self.commands = message["by_hand"]
        self.variables, self.environment = make.variables, make.environment
        self.properties = own = properties_from(message["properties"])
        self.record = _RECORD_PREFIX + message["name"]
        place, is_timed = (message["place"][0], message["place"][1]), own.time is not None
        rule = RuleSpec(
            place, place, message["label"], priority=own.priority, retries=own.retry, steal=own.steal, is_timed=is_timed
        )
        self.spec = TaskSpec(task_id, message["name"], rule, deps, message["makes"], own.time or 1.0)

    def basis(self) -> str:
        """A digest of the commands, the variables that they name or the makefiles set, and the prerequisites."""
        values, given = self.environment["variables"], self.environment["given"]
        names = {*given, *re.findall(r"\$\{?(\w+)", self.commands)}.difference(_OF_ONE_MAKE, _SET_BY_THE_SHELL)
        variables = [(name, values.get(name)) for name in sorted(names)]
        inputs = [
            (path, _signature(path)) for path in self.reads if not (path in self.order_only and os.path.isdir(path))
        ]
        software = self.software and self.software.attachment["id"]
        return digest(str((self.folder, self.commands, self.spec.outputs, software, variables, inputs)))


def _signature(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class _JobAction(NamedTuple):
    job: SubmittedJob
    grant: ResourceGrant
    work: TaskWork
    attachments: Sequence[Attachment]
    is_adopted: bool = False

    def show(self) -> str:
        return self.job.by_hand


class MakeFrontEnd:
    """Accepts makes at the listener, and is done when the first of them, the outermost, has gone."""

    master: Master
    asked: object = None  # the makefiles, goals and variables of the outermost make's command line

    def __init__(self, folder: StateFolder, settings: Settings, slurm_hosts: Container[str]) -> None:
        """`slurm_hosts` are those of the Slurm job that the makes themselves run in."""
        self._folder = folder
        self._settings = settings
        self._slurm_hosts = slurm_hosts
        self.may_linger = bool(folder.is_detached and settings.linger)
        self._receipt = os.path.abspath(RECEIPT.format(folder.run))
        self._makes: list[_Make] = []
        self._outermost: _Make | None = None
        self._expects_more = True
        self._planned = 0
        self.on_total: Callable[[int], object] = lambda _: None  # is told how many jobs are expected in all
        self._written: dict[str, tuple[ExpectedFile, str, set[str]]] = {}
        """Each file that this run has made, with the host that wrote it and those that have seen it."""
        self.jobs: list[SubmittedJob] = []  # by their task ids
        self.running: dict[int, SubmittedJob] = {}  # by the ids of their attempts

    def plan(self) -> TaskBatch:
        new, self._planned = [job.spec for job in self.jobs[self._planned :]], len(self.jobs)
        return TaskBatch(new, [task.id for task in new], self._expects_more)

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        return [self._check(self.jobs[task.id]) for task, _, _ in requests]

    def _check(self, job: SubmittedJob) -> CheckResult:
        folder, adopted, job.adopted = self._folder, job.adopted, None
        if adopted and all(
            is_visible(path, *stamp[:2]) if stamp else os.path.lexists(path)
            for path, stamp in adopted[1].get("watched", {}).items()
        ):
            for mark in job.marks:
                mark.end_attempt()
            self._succeeded(job, *adopted)
            return Fresh(True)
        is_left = any(mark.is_left for mark in job.marks)
        earlier = folder.records.unfinished([job.record]) if folder.dead_runs or is_left else None
        if is_left and earlier and earlier.state == "started" and earlier.run in folder.lock.rivals:
            # Its make is dead, but its master is not yet known to be.
            return Deferred(partial(self._check, job), wait=partial(self.master.loop.call_later, _LOOK_EVERY))
        job.had_orphan |= bool(earlier)
        try:
            return Stale(job.reason, self._request(job), job.properties.time, earlier and folder.orphan_of(earlier))
        except PwflowError as error:
            return error

    def _request(self, job: SubmittedJob) -> Request:
        own, settings = job.properties, self._settings
        if own.software or own.container or settings.software or settings.container_rules:
            job.software = self._software.of(job)
        if job.software is None:
            return own.request
        return own.request._replace(software_env=job.software.kind, image=job.software.image)

    @cached_property
    def _software(self) -> JobSoftware:
        from pwflow.frontends.makefile.running.software import JobSoftware

        return JobSoftware(self._settings)

    def inputs(self, task: TaskSpec) -> list[Read]:
        return list(map(self._describe_input, self.jobs[task.id].reads))

    def _describe_input(self, path: str) -> Read:
        if path in self._written:
            (_, size, _), host, _ = self._written[path]
            return path, size, host
        return path, os.path.getsize(path) if os.path.isfile(path) else 0, None

    def action(self, task: TaskSpec, grant: ResourceGrant) -> _JobAction:
        job = self.running[grant.attempt_id] = self.jobs[task.id]
        variables = job.variables | ({"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if grant.gpus else {})
        script = job.script
        if grant.host in self._slurm_hosts and not (job.properties.words or (job.software and job.software.container)):
            # An srun or mpirun in a script has to see the whole job, as under make, and not the step of the worker.
            of_job = {name: value for name, value in os.environ.items() if re.fullmatch(r"(SLURM|SRUN)_\w+", name)}
            variables = of_job | variables
            script = _FORGET_THE_STEP.format("|".join(name for name in variables if name.startswith("SLURM_"))) + script
        work: TaskWork = {
            "action": {"command": script, "env": variables},
            "outputs": {"paths": (), "watched": task.outputs},
        }
        if job.software:
            work["software"] = {"id": job.software.attachment["id"]}
            if job.software.container:
                work["software"]["mounts"] = [job.folder, *job.reads, *task.outputs]
        if job.properties.timeout:
            work["action"]["timeout"] = job.properties.timeout
        written = [self._written[path] for path in job.reads if path in self._written]
        # A later recipe may have changed or moved a file, and then there is nothing to wait for.
        if awaited := [file for file, _, seen_on in written if grant.host not in seen_on and is_visible(*file)]:
            work["awaited"] = awaited
        if grant.remote_host and (folders := [*filter(None, folders_of(job.reads))]):
            work["folders"] = folders
        run, attempt = self._folder.run, lasting_id(self._folder.run, grant.attempt_id)
        for mark in job.marks:
            where: MarkFields = {"host": grant.remote_host, "receipt": self._receipt}
            where["lingers"] = attempt if self.may_linger else None
            mark.start_attempt(bool(job.attempts) or job.had_orphan, where)
        start = Unfinished(run, grant.remote_host, [job.record], {}, [], "started", (), [attempt])
        self._folder.records.put_unfinished(start)
        job.attempts += 1
        return _JobAction(job, grant, work, [job.software.attachment] if job.software else ())

    def finished(self, action: _JobAction, ending: Ending, result: AttemptResult | None) -> None:
        if action.is_adopted and result:
            self._folder.records.withdraw(action.job.record)
            action.job.adopted = action.grant, result
            return
        job = self.running.pop(action.grant.attempt_id)
        job.attempts -= ending == "withdrawn"
        job.was_killed = ending != "lost" and job.make.is_killing
        if ending != "lost":
            self._folder.records.withdraw(job.record)
            for mark in job.marks:
                mark.end_attempt()
        if result:
            self._succeeded(job, action.grant, result)

    def _succeeded(self, job: SubmittedJob, grant: ResourceGrant, result: AttemptResult) -> None:
        """The make is told only once this machine sees the files, since it will go by their mtimes."""
        for path in job.reads:
            if path in self._written:
                self._written[path][2].add(grant.host)
        watched = result.get("watched", {})
        files = [(path, stamp[0], stamp[1]) for path in job.spec.outputs if (stamp := watched.get(path))]
        self._written.update({file[0]: (file, grant.host, {grant.host}) for file in files})
        if grant.remote_host and files:
            self.master.await_files(files, partial(self._files_awaited, job))
        else:
            job.make.end(job, "succeeded")

    def _files_awaited(self, job: SubmittedJob, unseen: Sequence[ExpectedFile]) -> None:
        if unseen:
            job.make.say(job, f"failed: the master does not see {unseen[0][0]} as it was written")
        job.make.end(job, "failed" if unseen else "succeeded")

    def abandoned(self, task: TaskSpec) -> None:
        job = self.jobs[task.id]
        is_withdrawn, earlier = job in job.make.withdrawn, self._folder.records.unfinished([job.record])
        if job.had_orphan and earlier and earlier.state == "ended":  # the orphan has failed, or was stopped
            job.was_killed = job.make.is_killing
            for mark in job.marks:
                mark.end_attempt()
        if job.stops_its_make and not is_withdrawn:
            job.make.withdraw(kill=False)  # at once, since the make may be busy
        # The cause of a failure is logged later in this turn, and has to reach the make before the job's end.
        self.master.loop.post(partial(job.make.end, job, "failed" if job.attempts or not is_withdrawn else "withdrawn"))

    def record_keys(self, task: TaskSpec) -> Sequence[str]:
        return [self.jobs[task.id].record]

    def may_want_more(self) -> bool:
        """A make that has failed may not have come to all its jobs."""
        return self._expects_more or not self._outermost or self._outermost.outcome in ("", "failed")

    def command(self) -> str:
        return digest(f"make {self.asked}")

    def basis_of(self, action: _JobAction) -> list[Any]:
        return [action.job.basis()]

    def adopt(self, task: TaskSpec, grant: ResourceGrant, record: Unfinished) -> _JobAction | None:
        job = self.jobs[task.id]
        if not record.handover or record.handover["basis"] != [job.basis()]:
            return None
        job.attempts += 1
        job.make.note_lingering()
        work: TaskWork = {"action": {"command": job.script}, "outputs": {"paths": (), "watched": task.outputs}}
        return _JobAction(job, grant, work, (), is_adopted=True)

    def accepts(self, action: _JobAction, result: AttemptResult, record: Unfinished) -> bool:
        """A recipe that leaves no file counts only for the command that began it."""
        return bool(result.get("watched")) or self._folder.command_of(record.run) == self.command()

    def write(self, stream: int, data: bytes, source: Any, done: Callable[[], object] | None = None) -> None:
        """Pass a job's output to its own make, which may have been redirected."""
        job = self.running.get(source[0])
        if job:
            job.make.write(job, stream, data, done or (lambda: None))
        elif done:
            done()

    def listen(self, fd: int) -> None:
        self.master.loop.on_readable(fd, partial(self._accept, socket.socket(fileno=fd)))

    def _accept(self, listener: socket.socket) -> None:
        data, fds, _, _ = socket.recv_fds(listener, 1, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
            self._makes.append(_Make(self, fd))
            self._outermost = self._outermost or self._makes[0]
        if not data:
            self.master.loop.on_readable(listener.fileno(), None)
            self._expects_more &= self._outermost is not None

    def make_gone(self, make: _Make) -> None:
        self._makes.remove(make)
        if make is self._outermost:
            if self.may_linger and not make.outcome:  # it was killed, and the next master takes over its jobs
                signal.raise_signal(signal.SIGKILL)
            for nested in self._makes:
                nested.withdraw(kill=True)
            self._expects_more = False

    @property
    def has_outermost_make(self) -> bool:
        return self._outermost in self._makes

    def close(self) -> str:
        """End every job that a make still waits for. Returns the outcome that the outermost make has reported."""
        for make in self._makes:
            make.close()
        return (self._outermost and self._outermost.outcome) or "failed"


class _Make:
    """The connection to one make."""

    def __init__(self, front: MakeFrontEnd, fd: int) -> None:
        self._front = front
        self._channel = Channel(front.master.loop, fd, os.dup(fd), protocol.DOWNWARD_LIMIT, self._received, self._gone)
        self._task_ids: dict[int, int] = {}
        self._open: dict[int, SubmittedJob] = {}  # the jobs whose end the make has not been told, by its ids
        self._unwritten: deque[Callable[[], object]] = deque()  # what to call as the make writes each piece of output
        self._unset = ""  # a line of shell that removes what hosts inherit from us and the make's jobs lack
        self.variables: dict[str, str] = {}
        """What the jobs get beside the environment that hosts inherit from us, or in place of a worker's own values."""
        self.withdrawn: set[SubmittedJob] = set()
        self.is_killing = False
        self.outcome = ""  # until it has reported one
        self.environment: SetEnvironment = {"op": "environment", "variables": {}, "given": []}
        if front.may_linger:
            self.note_lingering()

    def note_lingering(self) -> None:
        self._send({"op": "linger"})

    def _received(self, line: bytes) -> None:
        message: ToDispatcher = protocol.decode(line)
        if message["op"] == "submit":
            preamble = self._unset + (f"cd -P {quote('./' + message['folder'])}\n" if message["folder"] != "." else "")
            deps = [self._task_ids[need] for need in message["needs"]]
            job = SubmittedJob(self, len(self._front.jobs), message, deps, preamble)
            self._front.jobs.append(job)
            self._task_ids[job.id_in_make], self._open[job.id_in_make] = job.spec.id, job
        elif message["op"] == "written":
            self._unwritten.popleft()()
        elif message["op"] == "environment":
            self.environment = message
            wanted, given = message["variables"], {*message["given"], *THREAD_COUNTS}
            unset = [name for name in os.environ if name not in wanted and name.isidentifier() and name != MARK]
            self._unset = f"unset -v {' '.join(unset)}\n" if unset else ""
            self.variables = {
                name: value
                for name, value in wanted.items()
                if (os.environ.get(name) != value or name in given) and name not in _SET_BY_THE_SHELL
            }
        elif message["op"] == "expect":
            self._front.on_total(message["total"])
        elif message["op"] == "withdraw":
            self.withdraw(message["kill"])
        else:
            self.outcome = message["outcome"]

    def _gone(self, problem: str | None) -> None:
        while self._unwritten:
            self._unwritten.popleft()()
        self.withdraw(kill=True)
        self._front.make_gone(self)

    def _send(self, message: FromDispatcher) -> None:
        self._channel.send(protocol.encode(message))

    def withdraw(self, kill: bool) -> None:
        self.is_killing |= kill
        self.withdrawn.update(self._open.values())
        self._front.master.call_off([job.spec.id for job in self._open.values()], kill)

    def write(self, job: SubmittedJob, stream: int, data: bytes, done: Callable[[], object]) -> None:
        if self._channel.closed:
            done()
        else:
            self._unwritten.append(done)
            text = b2a_base64(data, newline=False).decode()
            self._send({"op": "output", "id": job.id_in_make, "stream": stream, "data": text})

    def say(self, job: SubmittedJob, text: str) -> None:
        """Print a remark of ours after all that the job has printed."""
        self.write(job, 2, os.fsencode(f"pwflow: {show_name(job.spec.name)} {text}\n"), lambda: None)

    def end(self, job: SubmittedJob, ending: ClaimEnding) -> None:
        if self._open.pop(job.id_in_make, None):
            ending = "killed" if ending == "failed" and job.was_killed else ending
            self._send({"op": "ended", "id": job.id_in_make, "ending": ending})
        job.script, job.by_hand, job.commands, job.reads = "", "", "", []  # the job is kept until the end of the run

    def close(self) -> None:
        for job in list(self._open.values()):
            self.end(job, "failed" if job.attempts else "withdrawn")
        self._channel.flush()
        self._channel.close()
