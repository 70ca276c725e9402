"""METIS, and the `apart` fixture: a project on the head's own disk, with hosts that cannot see it."""

import shutil
import tempfile
from pathlib import Path

import pytest

from pwflow.data.partitioning import Metis
from pwflow.errors import PwflowError
from tests.project import Project
from tests.testbed.netns import HEAD, namespace_hosts, need_namespaces
from tests.testbed.roles import command_of
from tests.testbed.waiting import wait_for


class Apart(Project):
    """`scratch` is seen by all, so tasks use it to signal. `outside` is beside the project, on the head alone."""

    def __init__(self, hosts, scratch):
        self.hosts = hosts
        folder = Path(tempfile.mkdtemp(dir=hosts.disk(HEAD)))
        super().__init__(folder / "project", scratch)
        self.outside = hosts.scratch / folder.name
        self.workdir = self.outside.with_name(folder.name + "-work")
        self.env["SIGNALS"] = str(scratch)
        self.use(hosts.names)

    def use(self, entries, **defaults):
        defaults = {"workdir": self.workdir, "cores": 1} | defaults
        self.hosts.write_hosts(self.scratch, entries, storage="staged", **defaults)

    def start(self, *args, **options):
        prefix = [*self.hosts.prefix(HEAD), "env", "-C", str(self.outside / "project")]
        return super().start("-j", self.scratch / "hosts.yml", *args, prefix=prefix, **options)

    def on(self, host):
        """The host's `workdir`, as it is seen from here."""
        return self.hosts.disk(host) / self.workdir.name

    def leftovers(self):
        return [path for host in self.hosts.names for path in self.on(host).glob("*")]

    def signal(self, name):
        (self.scratch / name).touch()

    def await_signal(self, name):
        wait_for((self.scratch / name).exists, f"the signal {name}")

    def master(self):
        return next(each for each in self.hosts.processes(HEAD) if "/bin/pwflow" in " ".join(command_of(each)[:2]))

    def close(self):
        super().close()
        shutil.rmtree(self.path.parent)


@pytest.fixture(scope="module")
def metis():
    try:
        return Metis()
    except PwflowError:
        pytest.skip("needs METIS: apt-get install libmetis5")


@pytest.fixture(scope="module")
def lasting_hosts():
    need_namespaces()
    with namespace_hosts() as hosts:
        yield hosts


@pytest.fixture
def apart(lasting_hosts, tmp_path):
    project = Apart(lasting_hosts, tmp_path)
    yield project
    project.close()


@pytest.fixture
def apart_to_harm(netns_hosts, tmp_path):
    """With hosts of its own."""
    project = Apart(netns_hosts, tmp_path)
    yield project
    project.close()
