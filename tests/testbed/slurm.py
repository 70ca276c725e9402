"""Real Slurm on the namespace hosts: munge everywhere, slurmctld on the head, slurmd on each node.

node1 and node2 have 4 CPUs, and node3 has 2 and two GPUs; each has 2000M. Jobs in the partition `urgent` pre-empt
those in `main`. The daemons end with their hosts.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.testbed import account
from tests.testbed.cgroups import CGROUPS, remove_cgroups
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

_SETTINGS = """\
ClusterName=testbed
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldLogFile={folder}/head.log
SlurmdLogFile={folder}/%n.log
TmpFS={scratch}
ProctrackType=proctrack/{tracker}
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node[1-2] CPUs=4 RealMemory=2000
NodeName=node3 CPUs=2 RealMemory=2000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
_TRACKER = os.environ.get("PWFLOW_TEST_PROCTRACK", "linuxproc")
# Each node has a freezer tree of its own, below the group that it is given.
_IN_A_CGROUP = """
mkdir -p "$0" /run/cgroup/freezer
echo $$ > "$0/cgroup.procs"
exec unshare --cgroup sh -ec 'mount -t cgroup -o freezer cgroup /run/cgroup/freezer; "$0"' "$1"
"""


class Slurm:
    def __init__(self, hosts: NetnsHosts) -> None:
        self.hosts = hosts
        self._folder = hosts.folder / "slurm"
        self._environment = ["env", f"SLURM_CONF={self._folder}/slurm.conf"]

    def prefix(self, host: str = HEAD) -> list[str]:
        """Words that run a command as the user, with Slurm's commands working."""
        return [*self.hosts.prefix(host, user=True), *self._environment]

    def run(self, *command: str | Path, cwd: Path | str = "/") -> str:
        """The output of a command of the user's on the head, which must succeed."""
        return subprocess.check_output([*self.prefix(), *command], stdin=subprocess.DEVNULL, text=True, cwd=cwd).strip()

    def administer(self, *command: str, host: str = HEAD) -> str:
        return self.hosts.run(host, *self._environment, *command)

    def jobs(self, states: str = "pending,running,suspended,configuring,completing") -> list[str]:
        return self.run("squeue", "--noheader", "--format=%i", "--sort=i", f"--states={states}").split()

    def await_no_jobs(self) -> None:
        wait_for(lambda: not self.jobs(), "Slurm's queue to empty")

    def clear(self) -> None:
        if jobs := self.jobs():
            self.administer("scancel", *jobs)
            self.await_no_jobs()

    def start(self) -> None:
        folder = self._folder
        for name in ("state", *(f"spool-{node}" for node in self.hosts.names)):
            (folder / name).mkdir(parents=True)
        (folder / "slurm.conf").write_text(
            _SETTINGS.format(folder=folder, scratch=self.hosts.scratch, tracker=_TRACKER)
        )
        if _TRACKER == "cgroup":
            (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\n")
        (folder / "gres.conf").write_text(f"NodeName=node3 Name=gpu File={folder}/gpu[0-1]\n")
        for number, minor in enumerate((3, 5)):  # Slurm wants devices, and these are null and zero
            os.mknod(folder / f"gpu{number}", 0o20666, os.makedev(1, minor))
        key = folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        munged = [need("munged", apt="munge"), "--force", f"--key-file={key}", "--seed-file=/run/munge/seed"]
        for host in (HEAD, *self.hosts.names):
            self.hosts.keep_apart(host, f"/tmp/ompi.{host}.{account.UID}")  # Open MPI goes by process ids there
            self.hosts.run(host, "mkdir", "/run/munge")
            self.hosts.run(host, *munged, f"--log-file={folder}/munge-{host}.log")
        self.administer(need("slurmctld"))
        wait_for(lambda: "Running as primary" in (folder / "head.log").read_text(), "slurmctld")
        for node in self.hosts.names:
            wrapper = ["sh", "-ec", _IN_A_CGROUP, str(CGROUPS / "freezer" / self.hosts.folder.name / node)]
            self.administer(*wrapper * (_TRACKER == "cgroup"), need("slurmd"), host=node)
        wait_for(lambda: self.run("sinfo", "-h", "-p", "main", "-o", "%D:%t") == "3:idle", "the nodes to be idle")


@contextmanager
def slurm_cluster() -> Iterator[Slurm]:
    need_namespaces()
    for program, package in (("munged", "munge"), ("slurmctld", None), ("slurmd", None), ("srun", "slurm-client")):
        need(program, apt=package)
    assert _TRACKER != "cgroup" or (CGROUPS / "freezer/tasks").exists(), "proctrack/cgroup needs cgroups of version 1"
    with ExitStack() as last, namespace_hosts(with_user=True) as hosts:
        last.callback(remove_cgroups, hosts.folder.name)
        slurm = Slurm(hosts)
        slurm.start()
        yield slurm
