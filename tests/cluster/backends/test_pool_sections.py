"""The `slurm`, `batch` and `launcher` sections of a hosts file, and the commands that come of them."""

import re
from pathlib import Path

import pytest

from pwflow.cluster.backends.base import BackendError, BatchJob, backend_named
from pwflow.cluster.backends.batch import submit_command
from pwflow.cluster.backends.slurm import sbatch_command
from pwflow.cluster.backends.submitter import SubmitRequest, Submitter
from pwflow.cluster.choice import cluster_for
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from tests.checkout import CHECKOUT

BATCH = "batch:\n  cancel: qdel {id}\n  submit: "


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text):
        monkeypatch.chdir(tmp_path)
        Path("hosts.yml").write_text(text)
        return cluster_for(Settings(hosts="hosts.yml"))

    return read


def job_of(pool):
    return BatchJob(pool, "jobs/run", 1, heartbeat=1, lock=None, ticket="ticket")


def test_every_key_reaches_sbatch(read):
    text = "slurm: {Partition: p, account: a, time: 1-00:00:30, cores: 8, mem: 1.5G, gpus: 2, nodes: 3, options: -q x}"
    assert " ".join(sbatch_command(read(text).pools[0])) == (
        "sbatch --nodes=3 --ntasks-per-node=1 --no-requeue --partition=p --account=a --time=1441 --cpus-per-task=8 "
        "--mem=1536M --gres=gpu:2 -q x"
    )


def test_hosts_may_stand_beside_pools_or_be_named_like_them(read):
    cluster = read("defaults: {python: py, user: me}\nhosts: [a]\nslurm: [{}, {python: other}]\nbatch:")
    assert [(pool.shape.name, pool.shape.python) for pool in cluster.pools] == [("slurm-1", "py"), ("slurm-2", "other")]
    assert [spec.name for spec in cluster.hosts] == ["a"] and not cluster.listens
    assert [spec.name for spec in read("slurm: 4\nbatch: 8").hosts] == ["slurm", "batch"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("slurm:\n  partiton: a", 2, "did you mean 'partition'"),
        ("slurm:\n  time: 30", 2, "has no unit"),
        ("slurm:\n  time: 30:00", 2, "has no unit"),
        ("slurm:\n  mem: 4000", 2, "give a unit"),
        ("slurm:\n  max_jobs: 0", 2, "1 or more"),
        ("slurm:\n  options: [--job-name=x]", 2, "cannot be used"),
        ("slurm:\n  options: [qos]", 2, "not an option"),
        ("slurm: gpu", 1, "expected 'key: value' pairs"),
        ("slurm:\n- name: a\n- name: a", 3, "two pools are named 'a'"),
        ("batch:\n  submit: qsub", 1, "needs a 'cancel' command"),
        ("batch:\n  system: slurm", 2, "a section of its own"),
        ("batch:\n  system: condr", 2, "did you mean 'condor'"),
        ("batch:\n  system: condor\n  queue: long", 3, "HTCondor has no queues"),
        ("batch:\n  system: condor\n  options: [-x]", 3, "lines of a submit description"),
        ("batch:\n  system: sge\n  options: [x]", 3, "not an option"),
        (BATCH + "qsub\n  queue: long", 4, "its own 'submit' command"),
        (BATCH + "qsub {scirpt}", 3, "did you mean 'script'"),
        (BATCH + "qsub -l ncpus={cores}", 3, "needs the pool's 'cores'"),
        (BATCH + "qsub\n  status: qstat", 4, "must name the job"),
        (BATCH + "qsub\n  id_pattern: (", 4, "not a regular expression"),
        (BATCH + "qsub\n  time: 10s", 1, "leaves none for tasks"),
        ("hosts: [a]\nlauncher: srnu", 2, "did you mean 'srun'"),
    ],
)
def test_a_mistake_names_its_line_and_cause(read, text, line, cause):
    with pytest.raises(PwflowError, match=re.escape(cause)) as caught:
        read(text)
    assert caught.value.place == ("hosts.yml", line)


@pytest.mark.parametrize(
    ("system", "command", "program", "listing", "complaint"),
    [
        (
            "pbs",
            "qsub -q q -A a -l select=1:ncpus=8:mem=1024mb:ngpus=2 -l walltime=01:30:00 -x y -N pwflow-run",
            "qstat",
            "Job Id: 1.s\n    job_state = Q\n    comment = No\n\t room\n\nJob Id: 2.s\n    job_state = S\n",
            "qstat: Unknown Job Id 3.s",
        ),
        (
            "lsf",
            "bsub -q q -P a -n 8 -W 90 -R span[hosts=1] rusage[mem=1024MB/host] -gpu num=2 -x y -J pwflow-run",
            "bjobs",
            "1 PEND No room\n2 SSUSP -\n",
            "Job <3> is not found",
        ),
    ],
)
def test_the_systems_that_are_known_only_from_samples(read, monkeypatch, system, command, program, listing, complaint):
    keys = "queue: q, account: a, cores: 8, mem: 1G, gpus: 2, time: 90m, options: -x y"
    [pool] = read(f"batch: {{system: {system}, {keys}}}").pools
    assert " ".join(submit_command(job_of(pool))).startswith(command)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:/usr/bin:/bin")
    Path("listing").write_text(listing)
    Path(program).write_text(f"#!/bin/sh\ncat listing; echo '{complaint}' >&2; exit 1")
    Path(program).chmod(0o755)
    jobs = [job_of(pool)._replace(id=number) for number in "123"]
    statuses = backend_named("batch").poll(jobs)
    assert [each.phase for each in statuses] == ["queued", "suspended", "unlisted"] and statuses[0].detail == "No room"
    Path(program).write_text("#!/bin/sh\necho no answer >&2; exit 1")
    with pytest.raises(BackendError, match="no answer"):
        backend_named("batch").poll(jobs)


def test_the_manuals_pools_are_valid(read):
    blocks = re.findall(
        r"```yaml\n# hosts.yml\n((?:slurm|batch):.*?)```", (CHECKOUT / "docs/clusters.md").read_text(), re.DOTALL
    )
    pools = {pool.shape.name: pool for block in blocks for pool in read(block).pools}
    assert pools.keys() == {"cpu", "gpu", "batch"}
    assert "-c 16 -t 120 -o /dev/null /" in submit_command(job_of(pools["batch"]))


@pytest.mark.parametrize(
    ("printed", "job"),
    [
        ("Submitted batch job 12", "12"),
        ("12;cluster", "12"),
        ("You have 500 hours left\n12.pbs-01.example.org", "12.pbs-01.example.org"),
        ("Job <12> is submitted to queue <q1>.", "12"),
        ('Your job 12 ("pwflow-20260101") has been submitted', "12"),
    ],
)
def test_the_id_that_submit_prints_is_the_one_cancelled(read, printed, job):
    [pool] = read("batch: {submit: cat printed, cancel: 'echo {id} > cancelled'}").pools
    Path("printed").write_text(printed + "\n")
    submitter = Submitter("jobs/run")
    submitter.handle(SubmitRequest(job_of(pool)))
    submitter.finish()
    assert Path("cancelled").read_text() == job + "\n"


def test_a_cancel_that_fails_is_reported_only_for_a_job_that_may_still_be_queued(read, capfd):
    [pool] = read("batch: {submit: echo 12, cancel: 'false {id}'}").pools
    Submitter("jobs/run", [job_of(pool)._replace(id="7", has_started=True)]).finish()
    assert capfd.readouterr().err == ""
    Submitter("jobs/run", [job_of(pool)._replace(id="7")]).finish()
    assert "warning: `false 7` failed, so that job may still be queued" in capfd.readouterr().err
