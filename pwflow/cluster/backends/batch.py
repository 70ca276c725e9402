"""The back end of `batch` pools, which runs the commands of a known `system`, or the user's own for any other.

Each job runs `pwflow --join`, so it ends by itself when the master is gone.
"""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from pwflow.cluster.backends import base
from pwflow.cluster.backends.base import (
    Backend,
    BackendBusy,
    BackendError,
    BatchJob,
    JobStatus,
    from_text,
    job_name,
    run_command,
)
from pwflow.cluster.backends.systems import SYSTEMS
from pwflow.cluster.spec import PoolSpec, child_command
from pwflow.config.yamlfile import Node
from pwflow.errors import PwflowError, suggest

TOKEN = "PWFLOW_JOIN_AS"  # this variable tells a joiner which of the run's jobs it is in, and that job's age
KEY_OF_PLACEHOLDER = {"cores": "cores", "mem_mb": "mem", "gpus": "gpus", "time": "time", "minutes": "time"}

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_NO_SUCH_JOB = r"(?i)(invalid|unknown|no such) job|not exist|job\b[^:]*not found|has (already )?finished"
_UNLISTED = JobStatus("unlisted", detail="the batch system does not list it")
# With proctrack/cgroup, Slurm warns only the script of the job's end. A trap cuts `wait` short, so that is repeated.
_JOIN = """\
#!/bin/bash
cd {workdir} || exit
exec >>{stem}.log 2>&1
trap 'echo $? >{stem}.ended' EXIT
trap : TERM INT USR1 USR2
export HOME=${{HOME:-~}}
set -e
{setup}
{token}="{stem} $SECONDS" {pwflow} --join {ticket} &
set +e
for signal in TERM USR1 USR2; do trap "kill -$signal $! 2>/dev/null; again=1" $signal; done
trap again=1 INT
again=1
while ((again)); do again=0; wait $!; status=$?; done
exit $status
"""


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _shell_lines(key: str, node: Node) -> str:
    value = node.plain()
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError("give shell lines, as one text or a list")
    return "\n".join(lines)


def _system(text: str) -> str:
    name = re.sub(r"^(ht|open)|(pro)$", "", text.lower())
    name = "sge" if re.fullmatch("grid.?engine|uge", name) else name
    if name not in SYSTEMS:
        hint = "; Slurm has a section of its own, 'slurm:'" if name == "slurm" else suggest(name[:80], SYSTEMS)
        raise ValueError(f"{text[:80]!r} is not one of {', '.join(SYSTEMS)}{hint}")
    return name


def _submit_options(system: str, value: object) -> tuple[str, ...]:
    """HTCondor's options are lines of a submit description."""
    if system != "condor":
        return base.option_words(value)
    lines = [f"{key} = {text}" for key, text in value.items()] if isinstance(value, dict) else value
    lines = lines.strip().splitlines() if isinstance(lines, str) else lines
    if not isinstance(lines, list) or not all(
        isinstance(line, str) and re.match(r"\+?[\w.]+ *=", line) for line in lines
    ):
        raise ValueError("give lines of a submit description, like ['request_disk = 10G']")
    return tuple(lines)


class CommandBackend(Backend):
    own_keys = {  # noqa: RUF012
        "system": from_text(_system),
        "options": lambda _, node: node.plain(),  # `check` reads these, once the system is known
        **dict.fromkeys(("queue", "account", "submit", "cancel", "status"), from_text()),
        "id_pattern": from_text(_pattern),
        "setup": _shell_lines,
        "pwflow": from_text(),
    }
    workers_join = True

    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        system = pool.own.get("system")
        for key in ("submit", "cancel"):
            if key not in pool.own and not system:
                problem = f"a batch pool needs a '{key}' command, or a 'system' ({', '.join(SYSTEMS)})"
                raise PwflowError(problem, pool.shape.place)
        for key in sorted(pool.own.keys() & {"queue", "account", "options"}):
            if "submit" in pool.own:
                raise fields[key].error(f"{key}: a pool with its own 'submit' command has to say this there")
            if (system, key) == ("condor", "queue"):
                advice = "remove it, and choose machines as in options: ['requirements = Arch == \"X86_64\"']"
                raise fields[key].error(f"queue: HTCondor has no queues; {advice}")
        if system and "options" in pool.own:
            try:
                pool = pool._replace(own={**pool.own, "options": _submit_options(system, pool.own["options"])})
            except ValueError as error:
                raise fields["options"].error(f"options: {error}") from None
        values = pool.shape._asdict() | {"time": pool.time}
        for key in sorted(pool.own.keys() & {"submit", "cancel", "status"}):
            known = ("script", "name", *KEY_OF_PLACEHOLDER) if key == "submit" else ("id",)
            used = _PLACEHOLDER.findall(pool.own[key])
            for word in used:
                if word not in known:
                    hint = suggest(word, known) or f" (known: {', '.join(known)})"
                    raise fields[key].error(f"{key}: unknown placeholder {{{word}}}{hint}")
                if word in KEY_OF_PLACEHOLDER and values[KEY_OF_PLACEHOLDER[word]] is None:
                    raise fields[key].error(f"{key}: {{{word}}} needs the pool's '{KEY_OF_PLACEHOLDER[word]}'")
            if key != "submit" and not used:
                raise fields[key].error(f"{key}: the command must name the job, as {{id}}")
        return pool

    def may_ask_for_gpus(self, pool: PoolSpec) -> bool:
        return "gpu" in str([pool.own.get(key) for key in ("submit", "queue", "options")]).lower()

    def dry_run(self, pool: PoolSpec) -> str:
        for command in filter(None, map(pool.own.get, ("submit", "cancel", "status"))):
            program = next((word for word in command.split() if "=" not in word), "")
            if re.fullmatch(r"[\w./-]+", program):
                run_command(f"command -v {program} || {{ echo 'there is no command {program}' >&2; exit 1; }}")
        if "submit" not in pool.own:
            system = SYSTEMS[pool.own["system"]]
            if verdict := system.verify(pool):
                return verdict
            system.statuses(["1"])
            return "the batch system answers, but only a run tries a job"
        return "its commands exist, but only a run tries them"

    def submit(self, job: BatchJob) -> str:
        own = job.pool.own
        script = _JOIN.format(
            workdir=shlex.quote(job.workdir),
            stem=job.stem,
            setup=own.get("setup", ""),
            token=TOKEN,
            pwflow=own.get("pwflow") or _own_pwflow(),
            ticket=job.ticket,
        )
        if "submit" not in own:
            SYSTEMS[own["system"]].verify(job.pool)
            open(os.path.join(job.folder, own["system"]), "w").close()  # tells `cancel_run` whom to ask
        return base.submit_script(job, submit_command(job), script, own.get("id_pattern", base.ID_PATTERN))

    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        own = jobs[0].pool.own
        if "system" in own and "status" not in own:
            listed = SYSTEMS[own["system"]].statuses([job.id or "" for job in jobs])
            return [_ending(job) or listed.get(job.id or "", _UNLISTED) for job in jobs]
        return [_ending(job) or _by_status_command(job) for job in jobs]

    def cancel(self, job: BatchJob) -> None:
        own = job.pool.own
        try:
            base.run_cancel_command(_fill(own.get("cancel") or SYSTEMS[own["system"]].cancel + " {id}", id=job.id))
        except BackendError as error:
            if not (_ending(job) or re.search(_NO_SUCH_JOB, str(error))):
                raise

    def cancel_run(self, run: str) -> None:
        for name, system in SYSTEMS.items():
            if os.path.exists(os.path.join(base.folder_of_jobs(run), name)):
                try:
                    run_command(_fill(system.cancel_named, name=job_name(run)))
                except BackendError as error:
                    if isinstance(error, BackendBusy):  # these commands also fail if no job has the name
                        raise


def _own_pwflow() -> str:
    """Most batch systems pass no variables on to a job, and a Python from a module may need this one."""
    libraries = os.environ.get("LD_LIBRARY_PATH")
    return shlex.join(["env", f"LD_LIBRARY_PATH={libraries}"] * bool(libraries) + child_command("pwflow.cli.main"))


def submit_command(job: BatchJob) -> str | list[str]:
    if "submit" not in job.pool.own:
        return SYSTEMS[job.pool.own["system"]].submit_command(job.pool, job_name(job.run), job.stem + ".sh")
    shape, seconds = job.pool.shape, job.pool.time or 0
    return _fill(
        job.pool.own["submit"],
        script=os.path.abspath(job.stem + ".sh"),
        name=job_name(job.run),
        cores=shape.cores,
        mem_mb=base.megabytes(shape.mem or 0),
        gpus=shape.gpus,
        time=base.clock_time(seconds),
        minutes=math.ceil(seconds / 60),
    )


def _ending(job: BatchJob) -> JobStatus | None:
    with suppress(OSError), open(job.stem + ".ended", errors="replace") as file:
        if exit_status := file.read(10).strip():
            return JobStatus("ended", detail=f"exit status {exit_status}")
    return None


def _by_status_command(job: BatchJob) -> JobStatus:
    """The user's command tells only whether a job exists. Once a worker has joined, its connection tells that."""
    command = job.pool.own.get("status")
    if job.has_started or not command:
        return JobStatus("running" if job.has_started else "queued")
    try:
        printed, problem = run_command(_fill(command, id=job.id), harmless="^$")  # grep fails without a word
    except BackendError as error:
        printed, problem = "", str(error)
    if printed.strip():
        return JobStatus("queued")
    if problem.strip() and not re.search(_NO_SUCH_JOB, problem):
        return JobStatus("unknown", detail=base.last_words(problem))
    return _UNLISTED


def _fill(command: str, **values: object) -> str:
    return _PLACEHOLDER.sub(lambda found: shlex.quote(str(values[found[1]])), command)
