"""Reading allocations from samples, for the schedulers and the shapes of job that the test bed does not have."""

import os
from math import inf

import pytest

from pwflow.cluster.backends.slurm import expand_counts, job_statuses, read_grant, seconds_in
from pwflow.cluster.choice import cluster_for
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from tests.project import PWFLOW

PBS = {"PBS_JOBID": "7.server", "PBS_NODEFILE": "nodes"}
LSF = {"LSB_JOBID": "7"}
SGE = {"JOB_ID": "7", "SGE_ROOT": "/sge"}
SLURM = {"SLURM_JOB_ID": "7", "PATH": "/nowhere"}


@pytest.fixture
def allocation(tmp_path, monkeypatch):
    def read(variables, file="", launcher="ssh"):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "nodes").write_text(file)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return cluster_for(Settings(launcher=launcher)).hosts

    return read


@pytest.mark.parametrize(
    ("variables", "file", "cores"),
    [
        (PBS, "a\na\nb\na\n", {"a": 3, "b": 1}),
        (PBS | {"NCPUS": "2"}, "a\r\na\r\nb\r\nb\r\n", {"a": 2, "b": 2}),
        (PBS | {"NCPUS": "16"}, "a.example.org\nb.example.org\n", {"a.example.org": 16, "b.example.org": 16}),
        (LSF | {"LSB_MCPU_HOSTS": "a 4 b 2 a 1 "}, "", {"a": 5, "b": 2}),
        (LSF | {"LSB_DJOB_HOSTFILE": "nodes"}, "a\na\nb\n", {"a": 2, "b": 1}),
        (LSF | {"LSB_HOSTS": "a a b"}, "", {"a": 2, "b": 1}),
        (SGE | {"PE_HOSTFILE": "nodes"}, "a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,1\na 1 x.q@a <NULL>", {"a": 5, "b": 2}),
        (SGE | {"NSLOTS": "3"}, "", {"localhost": 3}),
        ({"JOB_ID": "7"}, "", {"localhost": None}),
        (
            SLURM | {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_CPUS_PER_NODE": "32(x2),8"},
            "",
            {"n1": 32, "n2": 32, "n3": 8},
        ),
    ],
)
def test_hosts_and_cores(allocation, variables, file, cores):
    assert {spec.name: spec.cores for spec in allocation(variables, file)} == cores


@pytest.mark.parametrize(
    ("variables", "file", "message"),
    [
        (PBS, "", "PBS lists no hosts for job 7.server"),
        (PBS, "a\n-oProxyCommand=x\n", "nodes:2: .* is not a host name"),
        (PBS | {"PBS_NODEFILE": "gone"}, "", "gone: cannot read"),
        (LSF | {"LSB_MCPU_HOSTS": "a 4 b"}, "", "LSB_MCPU_HOSTS: expected pairs"),
        (SGE | {"PE_HOSTFILE": "nodes"}, "a 4\nb many q", "nodes:2: 'many' is not a whole number"),
        (
            SLURM | {"SLURM_JOB_NODELIST": "n[1-3", "SLURM_JOB_CPUS_PER_NODE": "1"},
            "",
            "SLURM_JOB_NODELIST: the brackets",
        ),
        (SLURM | {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_CPUS_PER_NODE": "1,2"}, "", "2 counts for 3 nodes"),
    ],
)
def test_a_mistake_names_its_source(allocation, variables, file, message):
    with pytest.raises(PwflowError, match=message):
        allocation(variables, file)


def test_a_pbs_job_uses_its_own_node_directly_and_logs_in_to_the_others(project, ssh_hosts):
    here = os.uname().nodename
    project.write("nodes", f"{here}\n{here}\nnode1\n")
    project.write("hosts.yml", f"ssh: {{options: [-F, {ssh_hosts.config}]}}")
    project.workflow("""
        rule("{host}.out", [], "echo $PWFLOW_HOST > {output}", allow="node1")
        task("default", ["node1.out", file("own", [], "echo $PWFLOW_HOST > {output}", cores=2)])
    """)
    project.run("-j", "hosts.yml", env=PBS)
    assert (project.read("own"), project.read("node1.out")) == (f"{here}\n", "node1\n")


def test_a_pwflow_in_a_task_that_ssh_has_started_does_not_take_the_grid_engine_job(project, ssh_hosts):
    project.write("nodes", f"{os.uname().nodename} 2 all.q UNDEFINED\nnode1 2 all.q UNDEFINED\n")
    project.write("hosts.yml", f"ssh: {{options: [-F, {ssh_hosts.config}]}}")
    inner = f"(echo job=$JOB_ID$NSLOTS$PE_HOSTFILE; {PWFLOW} --check-hosts) > {{output}}"
    project.workflow(f'file("out", [], "{inner}", allow="node1")')
    project.run("-j", "hosts.yml", "--launcher", "ssh", env=SGE | {"PE_HOSTFILE": "nodes", "NSLOTS": "4"})
    said = project.read("out")
    assert said.startswith("job=\n") and "localhost" in said and "node1" not in said and "Grid Engine" not in said


def test_pbs_pro_is_asked_for_chunks_that_its_node_file_hides(allocation, tmp_path):
    (tmp_path / "qstat").write_text("""#!/bin/sh
printf 'Job Id: 7.server.example.org\\n    job_state = R\\n    exec_host = a/0*8+a/1*8+b/0*4\\n'
printf '    exec_vnode = (a:ncpus=8:mem=1048576kb:ngpus=1)+(a:ncpus=8:mem=1gb)+(b[0]:nc\\n\\tpus=2+b[1]:ncpus=2)\\n'
""")
    (tmp_path / "qstat").chmod(0o755)
    hosts = allocation(PBS | {"NCPUS": "1", "PATH": str(tmp_path)}, "a.org\na.org\nb.org\n", launcher=None)
    assert [spec[:4] for spec in hosts] == [("a.org", 16, 2 << 30, 1), ("b.org", 4, None, 0)]


@pytest.mark.parametrize(("chunk", "ncpus"), [("ncpus=8", "8"), ("ncpus=8:ompthreads=1", "1")])
def test_a_task_may_use_all_the_chunks_that_pbs_pro_has_put_on_one_node(project, chunk, ncpus):
    here = os.uname().nodename
    attributes = {
        "job_state": "R",
        "exec_host": "+".join(f"{here}/{number}*8" for number in range(4)),
        "exec_vnode": "+\n\t".join([f"({here}:ncpus=8)"] * 4),
        "Resource_List.select": f"4:{chunk}",
    }
    project.write("listing", "Job Id: 7.server\n" + "".join(f"    {k} = {v}\n" for k, v in attributes.items()))
    project.write("../scratch/qstat", '#!/bin/sh\n[ "$*" = "-f 7.server" ] && cat listing').chmod(0o755)
    project.write("nodes", f"{here}\n" * 4)
    project.workflow('file("out", run="echo $PWFLOW_CORES > {output}", cores=32)')
    project.run(env=PBS | {"NCPUS": ncpus, "PATH": f"{project.scratch}:{project.env['PATH']}"})
    assert project.read("out") == "32\n"


def test_an_htcondor_job_has_its_slot(allocation):
    job = {"_CONDOR_JOB_AD": "nodes", "_CONDOR_MACHINE_AD": "nodes"}
    [spec] = allocation(job, "ClusterId = 7\nProcId = 2\nTotalCpus = 64\nCpus = 2\nMemory = 512\n")
    assert (spec.is_local, spec.job, spec.cores, spec.mem, spec.gpus) == (True, "7.2", 2, 512 << 20, 0)


@pytest.mark.parametrize(("launcher", "cause"), [("qrsh", "only inside a Grid Engine job"), ("srun", "inside a Slurm")])
def test_a_launcher_that_cannot_work_is_refused(allocation, launcher, cause):
    with pytest.raises(PwflowError, match=cause):
        allocation(LSF | {"LSB_HOSTS": "a b"}, launcher=launcher)


def test_without_srun_only_the_own_node_of_a_slurm_job_is_used(allocation):
    assert [(spec.is_local, spec.cores) for spec in allocation(SLURM, launcher=None)] == [(True, None)]
    job = SLURM | {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_CPUS_PER_NODE": "8,4", "SLURMD_NODENAME": "n2"}
    assert [(spec.is_local, spec.cores) for spec in allocation(job, launcher=None)] == [(True, 4)]


def test_counts():
    assert expand_counts("32(x2),8,1(x3)") == [32, 32, 8, 1, 1, 1]
    for text in ("", "0", "4(x)", "4(x999999)"):
        with pytest.raises(ValueError):
            expand_counts(text)


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("GRES=", 0),
        ("GRES=gpu:2(IDX:0-1)", 2),
        ("GRES=gpu:a100:3(IDX:0,2-3)", 3),
        ("GRES=gpu:2080:1(IDX:0),gpu:1g.5gb:2(IDX:1-2),nvme:100", 3),
        ("GRES=gpu(CNT:4)", 4),
        ("GRES=gpu:a100(CNT:4),mps:50", 4),
    ],
)
def test_what_scontrol_says_of_one_task_of_an_array(gres, gpus):
    record = "JobId={} ArrayJobId=7 JobName=x\n   JobState={} Reason=None\n     Nodes={} CPU_IDs=0-3,8 Mem=0 {}\n\n"
    text = record.format(70, "COMPLETED", "other", "") + record.format(7, "RUNNING", "n[1-2]", gres)
    assert [spec[:4] for spec in read_grant(text, "7")] == [("n1", 5, None, gpus), ("n2", 5, None, gpus)]


@pytest.mark.parametrize(
    ("reason", "phase"),
    [
        ("InvalidAccount", "stuck"),
        ("InvalidQOS", "stuck"),
        ("MaxMemPerLimit", "stuck"),
        ("Reservation nightly was deleted", "stuck"),
        ("Job's QOS not permitted to use this partition (main allows high not normal)", "stuck"),
        ("uid 2000 not in group permitted to use this partition (main). groups allowed: root", "stuck"),
        ("QOSMaxJobsPerUserLimit", "queued"),
        ("Reservation", "queued"),
        ("ReqNodeNotAvail, Reserved for maintenance", "queued"),
    ],
)
def test_squeue_is_asked_only_for_the_users_jobs_and_its_reasons_are_judged(tmp_path, monkeypatch, reason, phase):
    (tmp_path / "squeue").write_text(f'#!/bin/sh\necho "$@" > $0.asked; echo "7|PENDING|1:00|1:00|main|{reason}"')
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    waiting, gone = job_statuses(["7", "8"]).values()
    assert (waiting.phase, gone.phase) == (phase, "ended") and reason in waiting.detail
    assert f"--user={os.getuid()}" in (tmp_path / "squeue.asked").read_text().split()


def test_time_left():
    texts = ("0:59", "1:02:03", "2-00:00:01", "UNLIMITED", "NOT_SET", "INVALID")
    assert [seconds_in(text) for text in texts] == [59, 3723, 172801, inf, inf, inf]
