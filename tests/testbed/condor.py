"""Real HTCondor from Debian 13 on the namespace hosts: the central daemons on the head, and 4 cores on each node."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from tests.testbed import account, debian13
from tests.testbed.batch_system import BatchSystem
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts
from tests.testbed.waiting import wait_for

_SETTINGS = """\
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = {folder}/$(HOSTNAME)
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/run
CONDOR_HOST = head
UID_DOMAIN = testbed
FILESYSTEM_DOMAIN = testbed
TRUST_UID_DOMAIN = true
NETWORK_INTERFACE = {network}
ENABLE_IPV6 = false
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
SEC_DEFAULT_ENCRYPTION = OPTIONAL
SEC_DEFAULT_INTEGRITY = OPTIONAL
ALLOW_READ = {network}
ALLOW_WRITE = {network}
ALLOW_DAEMON = {network}
ALLOW_NEGOTIATOR = {network}
ALLOW_ADMINISTRATOR = {network}
NUM_CPUS = 4
MEMORY = 2000
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
UPDATE_INTERVAL = 5
SCHEDD_MIN_INTERVAL = 1
"""


class Condor(BatchSystem):
    cancel_command = "condor_rm"

    def __init__(self, hosts: NetnsHosts) -> None:
        self._folder = hosts.folder / "condor"
        super().__init__(hosts, CONDOR_CONFIG=self._folder / "config")

    def jobs(self) -> list[str]:
        return self.run("condor_q", "-af:j", "").split()

    def start(self) -> None:
        folder, hosts = self._folder, (HEAD, *self.hosts.names)
        for host in hosts:
            for name in ("log", "spool", "execute", "lock", "run"):
                (folder / host / name).mkdir(parents=True)
        network = self.hosts.addresses[HEAD].rpartition(".")[0] + ".*"
        (folder / "config").write_text(_SETTINGS.format(folder=folder, network=network))
        account.hand_over(folder)
        for host in hosts:
            daemons = "COLLECTOR,NEGOTIATOR,SCHEDD" if host == HEAD else "STARTD"
            start = ["env", f"_CONDOR_DAEMON_LIST=MASTER,{daemons}", "/usr/sbin/condor_master"]
            subprocess.run([*self.prefix(host), *start], check=True, cwd="/")
        ask = [*self.prefix(), "sh", "-c", "condor_q >&2 && condor_status -af Machine"]
        wait_for(lambda: len({*subprocess.run(ask, capture_output=True).stdout.split()}) == 3, "the nodes", 120)


@contextmanager
def condor_cluster() -> Iterator[Condor]:
    with namespace_hosts(with_user=True) as hosts:
        debian13.lay_over(hosts)
        cluster = Condor(hosts)
        cluster.start()
        yield cluster
