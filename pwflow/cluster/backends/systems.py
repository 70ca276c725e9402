"""The commands of the batch systems that a `batch` pool can name as its `system`, and how to read their answers.

Each job is one script on one node. It changes to the project's folder and opens its log by itself, since every system
gives some characters in a path a meaning.
"""

from __future__ import annotations

import math
import os
import pwd
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster.backends.base import BackendError, JobStatus, clock_time, megabytes, run_command
from pwflow.cluster.spec import PoolSpec

if TYPE_CHECKING:
    from pwflow.scheduler.provisioning_messages import JobPhase


class System(Protocol):
    cancel: str  # the program that takes a job's id
    cancel_named: str  # a shell command for all of the user's jobs that are called `{name}`

    @abstractmethod
    def submit_command(self, pool: PoolSpec, name: str, script: str) -> list[str]:
        """The command also gets the text of the file `script` as its input."""

    @abstractmethod
    def statuses(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """Asks once for all the jobs, and leaves out those that are gone."""

    def verify(self, pool: PoolSpec) -> str | None:
        """Raises BackendError if the system can tell that the pool's job would never run. None if it is not asked."""
        return None


def _options(*pairs: tuple[str, object]) -> list[str]:
    return [word for flag, value in pairs if value for word in (flag, str(value))]


class GridEngine(System):
    cancel = "qdel"
    cancel_named = "qdel {name}"

    def submit_command(self, pool: PoolSpec, name: str, script: str) -> list[str]:
        shape, own, cores = pool.shape, pool.own.get("options", ()), pool.shape.cores or 1
        options = _options(
            ("-q", pool.own.get("queue")),
            ("-A", pool.own.get("account")),
            ("-l", pool.time and f"h_rt={math.ceil(pool.time)}"),
            ("-l", shape.mem and f"mem_free={math.ceil(megabytes(shape.mem) / cores)}M"),  # for each slot
            ("-l", shape.gpus and "gpu" not in " ".join(own).lower() and f"gpu={shape.gpus}"),
        )
        if cores > 1 and "-pe" not in own:
            options += ["-pe", self._one_node_environment(pool.own.get("queue")), str(cores)]
        fixed = ["-N", name, "-S", "/bin/bash", "-r", "n", "-j", "y", "-o", os.devnull]
        return ["qsub", "-terse", *options, *own, *fixed]

    def _one_node_environment(self, queue: str | None) -> str:
        """Each site has its own name for the parallel environment that keeps a job's slots on one node."""
        listed = run_command(["qconf", "-spl"], harmless="no parallel environment")[0].split()
        for name in sorted(listed, key=lambda name: name != "smp"):
            if "$pe_slots" in run_command(["qconf", "-sp", name])[0]:
                if run_command(["qselect", "-pe", name, *_options(("-q", queue))], harmless="no queues")[0].strip():
                    return name
        where = f"queue {queue}" if queue else "any queue"
        raise BackendError(f"no parallel environment of {where} keeps a job on one node; set options: [-pe NAME CORES]")

    def verify(self, pool: PoolSpec) -> str | None:
        """The check refuses any request for what nodes measure, such as mem_free, and the user's may be one."""
        if "-l" in pool.own.get("options", ()):
            return None
        command = self.submit_command(pool._replace(shape=pool.shape._replace(mem=None)), "pwflow", "")
        run_command([*command, "-w", "v"], "true\n")
        return "Grid Engine would take one"

    def statuses(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        listing = run_command(["qstat", "-u", pwd.getpwuid(os.getuid()).pw_name, "-s", "prs"])[0]
        states = re.findall(r"(?m)^ *([0-9]+) +\S+ +\S+ +\S+ +([A-Za-z]+) ", listing)
        return {job: self._status(job, state) for job, state in states if job in jobs}

    def _status(self, job: str, state: str) -> JobStatus:
        if "E" in state:
            reason = re.search(r"error reason.*?: +(.*)", run_command(["qstat", "-j", job], harmless="not exist")[0])
            return JobStatus("stuck", state, f"job {job} is in error: {reason[1] if reason else state}")
        if "q" in state:
            return JobStatus("queued", state, "it is held" if "h" in state else f"`qalter -w p {job}` says why")
        return JobStatus("suspended" if {*state} & {*"sST"} else "running", state)


class Condor(System):
    cancel = "condor_rm"
    cancel_named = """condor_rm -constraint 'JobBatchName == "'{name}'"' """
    _HELD_BY_THE_USER = ("1", "15")

    def submit_command(self, pool: PoolSpec, name: str, script: str) -> list[str]:
        shape = pool.shape
        wanted = {
            "request_cpus": shape.cores,
            "request_memory": shape.mem and megabytes(shape.mem),
            "request_gpus": shape.gpus,
            "allowed_execute_duration": pool.time and math.ceil(pool.time),
            "accounting_group": pool.own.get("account"),
            "should_transfer_files": "NO",
        }
        lines = [*(f"{key}={value}" for key, value in wanted.items() if value), *pool.own.get("options", ())]
        lines += ["executable=/bin/bash", "transfer_executable=false", f"arguments={script}", f"batch_name={name}"]
        return ["condor_submit", "-terse", *_options(*(("-append", line) for line in lines)), os.devnull, "-queue", "1"]

    def statuses(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        query = ["condor_q", *jobs, "-af:jt", "JobStatus", "HoldReasonCode", "HoldReason", "LastRejMatchReason"]
        statuses = {}
        for job, state, code, held, unmatched in re.findall(
            r"(?m)^(\S+)\s(\d)\t(.*)\t(.*)\t(.*)", run_command(query)[0]
        ):
            if state == "1":
                reason = "" if unmatched == "undefined" else f"{unmatched.strip()}; "
                statuses[job] = JobStatus("queued", "idle", f"{reason}`condor_q -better-analyze {job}` says why")
            elif state == "5":
                phase: JobPhase = "queued" if code in self._HELD_BY_THE_USER else "stuck"
                statuses[job] = JobStatus(phase, "held", f"job {job} is held: {held}")
            elif state not in "34":  # removed, or completed
                statuses[job] = JobStatus("suspended" if state == "7" else "running")
        return statuses


class Pbs(System):
    """PBS Professional and OpenPBS."""

    cancel = "qdel"
    cancel_named = 'qselect -u "$(id -un)" -N {name} | xargs -r qdel'

    def submit_command(self, pool: PoolSpec, name: str, script: str) -> list[str]:
        shape, own = pool.shape, pool.own.get("options", ())
        sizes = {"ncpus": shape.cores, "mem": shape.mem and f"{megabytes(shape.mem)}mb", "ngpus": shape.gpus}
        chunk = "".join(f":{key}={value}" for key, value in sizes.items() if value)
        options = _options(
            ("-q", pool.own.get("queue")),
            ("-A", pool.own.get("account")),
            ("-l", not re.search("select=|nodes=", " ".join(own)) and f"select=1{chunk}"),
            ("-l", pool.time and f"walltime={clock_time(pool.time)}"),
        )
        return ["qsub", *options, *own, "-N", name, "-S", "/bin/bash", "-r", "n", "-j", "oe", "-o", os.devnull]

    def statuses(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        statuses = {}
        for job, fields in pbs_jobs(jobs).items():
            state = fields.get("job_state", "")
            if state not in ("F", "C", "X"):
                phase: JobPhase = "running" if state in ("R", "E") else "suspended" if state in ("S", "U") else "queued"
                comment = fields.get("comment", "")
                statuses[job] = JobStatus("stuck" if "Can Never Run" in comment else phase, state, comment)
        return statuses


def pbs_jobs(jobs: Sequence[str], timeout: float = 120) -> dict[str, dict[str, str]]:
    """The attributes of those jobs that PBS still knows. They are matched by number, since a server has many names."""
    listing = run_command(["qstat", "-f", *jobs], timeout=timeout, harmless="Unknown Job Id|has finished")[0]
    records = re.findall(r"(?m)^Job Id: *([^.\s]+).*((?:\n .*)*)", listing.replace("\n\t", ""))
    by_number = {number: dict(re.findall(r"(?m)^ +(\S+) = (.*)", text)) for number, text in records}
    return {job: by_number[number] for job in jobs if (number := job.partition(".")[0]) in by_number}


class Lsf(System):
    cancel = "bkill"
    cancel_named = "bkill -J {name} 0"

    def submit_command(self, pool: PoolSpec, name: str, script: str) -> list[str]:
        shape = pool.shape
        options = _options(
            ("-q", pool.own.get("queue")),
            ("-P", pool.own.get("account")),
            ("-n", shape.cores),
            ("-W", pool.time and math.ceil(pool.time / 60)),
            ("-R", "span[hosts=1]" + (f" rusage[mem={megabytes(shape.mem)}MB/host]" if shape.mem else "")),
            ("-gpu", shape.gpus and f"num={shape.gpus}"),
        )
        return ["bsub", *options, *pool.own.get("options", ()), "-J", name, "-rn", "-o", os.devnull]

    def statuses(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        listing = run_command(["bjobs", "-noheader", "-o", "jobid stat pend_reason", *jobs], harmless="is not found")[0]
        statuses = {}
        for job, state, reason in re.findall(r"(?m)^([0-9]+) +([A-Z]+) *(.*)", listing):
            if state not in ("DONE", "EXIT"):
                phase: JobPhase = (
                    "running" if state == "RUN" else "suspended" if state in ("USUSP", "SSUSP") else "queued"
                )
                statuses[job] = JobStatus(phase, state, reason.strip("- "))
        return statuses


SYSTEMS: dict[str, System] = {"sge": GridEngine(), "condor": Condor(), "pbs": Pbs(), "lsf": Lsf()}
