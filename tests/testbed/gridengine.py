"""Real Grid Engine on the namespace hosts: sge_qmaster on the head, and sge_execd on each node.

The queue all.q has 4 slots on each node. The parallel environment `smp` keeps a job on one node, and `two` gives it
two slots of each. So does `loose`, but that lets no job start processes with qrsh.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from tests.checkout import CHECKOUT
from tests.testbed.batch_system import BatchSystem
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

_UNPACKED = (CHECKOUT / ".venv-gridengine/usr").resolve()
_SHARE = _UNPACKED / "share/gridengine"
_ENVIRONMENTS = (("smp", "$pe_slots", "TRUE"), ("two", "2", "TRUE"), ("loose", "2", "FALSE"))


class GridEngine(BatchSystem):
    cancel_command = "qdel"

    def __init__(self, hosts: NetnsHosts) -> None:
        self._root = hosts.folder / "sge"
        ports = {"SGE_QMASTER_PORT": "6444", "SGE_EXECD_PORT": "6445"}
        super().__init__(hosts, SGE_ROOT=self._root, SGE_CELL="default", **ports)

    def jobs(self, states: str = "prs") -> list[str]:
        return re.findall(r"(?m)^ *([0-9]+) ", self.run("qstat", "-s", states))

    def start(self) -> None:
        self._start_qmaster()
        nodes = self.hosts.names
        quick = {"schedule_interval": "0:0:1", "job_load_adjustments": "NONE"}
        self._configure("-Msconf", self.administer("qconf", "-ssconf"), **quick)
        for name, rule, is_tight in _ENVIRONMENTS:
            sample = (_SHARE / "util/resources/pe/mpi").read_text()
            self._configure("-Ap", sample, pe_name=name, allocation_rule=rule, control_slaves=is_tight)
        self.administer("sh", "-c", '{ qconf -as "$0,head"; qconf -ah "$0"; } 2>&1', ",".join(nodes))
        self._configure(
            "-Aq",
            self.administer("qconf", "-sq"),
            qname="all.q",
            hostlist=" ".join(nodes),
            slots=4,
            pe_list=" ".join(name for name, *_ in _ENVIRONMENTS),
            load_thresholds="NONE",
            tmpdir=self.hosts.scratch,
            notify="00:00:20",
        )
        for node in nodes:
            self.administer("sge_execd", host=node)
        wait_for(lambda: len(re.findall(r"(?m)^all.q@.*lx-\w+ *$", self.run("qstat", "-f"))) == 3, "the queue", 90)

    def _start_qmaster(self) -> None:
        root = self._root
        for host in (HEAD, *self.hosts.names):  # paths below /usr are compiled in
            self.hosts.run(host, "mount", "-t", "overlay", "-o", f"lowerdir={_UNPACKED}:/usr", "none", "/usr")
        for name in ("default/common", "spooldb", "qmaster/job_scripts", "execd", "bin", "lib", "utilbin"):
            (root / name).mkdir(parents=True)
        (root / "util").symlink_to("/usr/share/gridengine/util")
        architecture = self.administer(root / "util/arch").strip()
        for name in ("bin", "lib", "utilbin"):
            (root / name / architecture).symlink_to("/usr/lib/gridengine")
        bootstrap, settings = (
            (_SHARE / f"default-{name}").read_text().replace("/var/spool/gridengine", str(root))
            for name in ("bootstrap", "configuration")
        )
        (root / "default/common/bootstrap").write_text(_with(bootstrap, admin_user="none", binary_path=root / "bin"))
        (root / "default/common/act_qmaster").write_text(HEAD + "\n")
        changed = {"mailer": "/bin/true", "load_report_time": "00:00:05", "execd_params": "ENABLE_ADDGRP_KILL=TRUE"}
        (root / "global").write_text(_with(settings, **changed))
        self.administer("/usr/lib/gridengine/spoolinit", "berkeleydb", "libspoolb", root / "spooldb", "init")
        resources = root / "util/resources"
        for kind, value in (
            ("configuration", root / "global"),
            ("complexes", resources / "centry"),
            ("usersets", resources / "usersets"),
            ("managers", "root"),
        ):
            self.administer("/usr/lib/gridengine/spooldefaults", kind, value)
        self.administer("sge_qmaster")
        ask = [*self.hosts.prefix(), *self._environment, "qconf", "-sh"]
        wait_for(lambda: subprocess.run(ask, capture_output=True).returncode == 0, "sge_qmaster", 90)

    def _configure(self, option: str, sample: str, **values: object) -> None:
        (self._root / "change").write_text(_with(sample, **values))
        self.administer("sh", "-c", 'qconf "$@" 2>&1', "sh", option, self._root / "change")


def _with(settings: str, **values: object) -> str:
    for name, value in values.items():
        settings = re.sub(rf"(?m)^{name}\s.*", f"{name} {value}", settings)
    return settings


@contextmanager
def grid_engine_cluster() -> Iterator[GridEngine]:
    need_namespaces()
    if not _SHARE.exists():
        pytest.skip("needs Debian's Grid Engine unpacked in .venv-gridengine, which .ci/run does")
    with namespace_hosts(with_user=True) as hosts:
        cluster = GridEngine(hosts)
        cluster.start()
        yield cluster
