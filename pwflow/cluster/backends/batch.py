"""The back end of `batch` pools, which works with any batch system through the user's own shell commands.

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
from pwflow.cluster.backends.base import Backend, BackendError, BatchJob, JobStatus, from_text, job_name, run_command
from pwflow.cluster.spec import PoolSpec, child_command
from pwflow.config.yamlfile import Node
from pwflow.errors import PwflowError, suggest

TOKEN = "PWFLOW_JOIN_AS"  # this variable tells a joiner which of the run's jobs it is in, and that job's age
KEY_OF_PLACEHOLDER = {"cores": "cores", "mem_mb": "mem", "gpus": "gpus", "time": "time", "minutes": "time"}

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
# With proctrack/cgroup, Slurm warns only the script of the job's end. A trap cuts `wait` short, so that is repeated.
_JOIN = """\
#!/bin/bash
cd {workdir} || exit
exec >>{stem}.log 2>&1
trap 'echo $? >{stem}.ended' EXIT
trap : TERM INT USR1 USR2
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


class CommandBackend(Backend):
    own_keys = {  # noqa: RUF012
        **dict.fromkeys(("submit", "cancel", "status"), from_text()),
        "id_pattern": from_text(_pattern),
        "setup": _shell_lines,
        "pwflow": from_text(),
    }
    workers_join = True

    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        for key in ("submit", "cancel"):
            if key not in pool.own:
                raise PwflowError(f"a batch pool needs a '{key}' command", pool.shape.place)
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
        return "gpu" in pool.own["submit"].lower()

    def dry_run(self, pool: PoolSpec) -> str:
        for command in filter(None, map(pool.own.get, ("submit", "cancel", "status"))):
            program = next((word for word in command.split() if "=" not in word), "")
            if re.fullmatch(r"[\w./-]+", program):
                run_command(f"command -v {program} || {{ echo 'there is no command {program}' >&2; exit 1; }}")
        return "its commands exist, but only a run tries them"

    def submit(self, job: BatchJob) -> str:
        own = job.pool.own
        script = _JOIN.format(
            workdir=shlex.quote(job.workdir),
            stem=job.stem,
            setup=own.get("setup", ""),
            token=TOKEN,
            pwflow=own.get("pwflow") or shlex.join(child_command("pwflow.cli.main")),
            ticket=job.ticket,
        )
        return base.submit_script(job, submit_command(job), script, own.get("id_pattern", base.ID_PATTERN))

    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        return [_status(job) for job in jobs]

    def cancel(self, job: BatchJob) -> None:
        try:
            base.run_cancel_command(_fill(job.pool.own["cancel"], id=job.id))
        except BackendError:
            if not os.path.exists(job.stem + ".ended"):
                raise


def submit_command(job: BatchJob) -> str:
    shape, seconds = job.pool.shape, math.ceil(job.pool.time or 0)
    return _fill(
        job.pool.own["submit"],
        script=os.path.abspath(job.stem + ".sh"),
        name=job_name(job.run),
        cores=shape.cores,
        mem_mb=base.megabytes(shape.mem or 0),
        gpus=shape.gpus,
        time=f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        minutes=math.ceil(seconds / 60),
    )


def _status(job: BatchJob) -> JobStatus:
    """A job counts as queued until its worker joins, its script ends, or the status command stops listing it."""
    with suppress(OSError), open(job.stem + ".ended", errors="replace") as file:
        if exit_status := file.read(10).strip():
            return JobStatus("ended", detail=f"exit status {exit_status}")
    command = job.pool.own.get("status")
    try:
        if command and not run_command(_fill(command, id=job.id))[0].strip():
            return JobStatus("unlisted", detail="the status command does not list it")
    except BackendError as error:
        return JobStatus("unlisted", detail=str(error))
    return JobStatus("queued")


def _fill(command: str, **values: object) -> str:
    return _PLACEHOLDER.sub(lambda found: shlex.quote(str(values[found[1]])), command)
