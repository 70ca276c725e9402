"""Real Slurm on the namespace hosts: munge everywhere, slurmctld on the head, slurmd on each node.

node1 and node2 have 4 CPUs, and node3 has 2 and two GPUs; each has 2000M. Jobs in the partition `urgent` pre-empt
those in `main`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tests.testbed import account, debian13
from tests.testbed.batch_system import BatchSystem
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
"""
_LAYOUT = """\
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


class Slurm(BatchSystem):
    cancel_command = "scancel"

    def __init__(self, hosts: NetnsHosts, layout: str) -> None:
        self._folder, self._layout = hosts.folder / "slurm", layout
        super().__init__(hosts, SLURM_CONF=self._folder / "slurm.conf")

    def jobs(self, states: str = "pending,running,suspended,configuring,completing") -> list[str]:
        return self.run("squeue", "--noheader", "--format=%i", "--sort=i", f"--states={states}").split()

    def start(self) -> None:
        folder = self._folder
        for name in ("state", *(f"spool-{node}" for node in self.hosts.names)):
            (folder / name).mkdir(parents=True)
        (folder / "slurm.conf").write_text(
            _SETTINGS.format(folder=folder, scratch=self.hosts.scratch, tracker=_TRACKER) + self._layout
        )
        if _TRACKER == "cgroup":
            (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\n")
        with_gpus = ",".join(re.findall(r"NodeName=(\S+).*Gres=gpu", self._layout))
        (folder / "gres.conf").write_text(f"NodeName={with_gpus} Name=gpu File={folder}/gpu[0-1]\n")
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
def slurm_cluster(layout: str = _LAYOUT) -> Iterator[Slurm]:
    """`layout` has the lines of slurm.conf for other nodes and partitions than the usual ones."""
    need_namespaces()
    for program, package in (("munged", "munge"), ("slurmctld", None), ("slurmd", None), ("srun", "slurm-client")):
        need(program, apt=package)
    assert _TRACKER != "cgroup" or (CGROUPS / "freezer/tasks").exists(), "proctrack/cgroup needs cgroups of version 1"
    with ExitStack() as last, namespace_hosts(with_user=True) as hosts:
        last.callback(remove_cgroups, hosts.folder.name)
        debian13.lay_over(hosts)
        slurm = Slurm(hosts, layout)
        slurm.start()
        yield slurm
