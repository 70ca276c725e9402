"""Real Slurm for all these tests, and a project that its unprivileged user runs on the login node."""

import pytest

from tests.project import PWFLOW, UserProject
from tests.testbed import account
from tests.testbed.roles import by_role
from tests.testbed.slurm import slurm_cluster
from tests.testbed.waiting import wait_for


class SlurmProject(UserProject):
    def __init__(self, slurm):
        super().__init__(slurm.hosts, "a project", slurm.prefix())
        self._slurm = slurm

    def start(self, *args, on="head", within=(), **options):
        """`within` is a command that runs pwflow, such as salloc."""
        return super().start(*args, prefix=[*self._slurm.prefix(on), *within], **options)

    def submit(self, *options, command=""):
        """Queues a job that runs pwflow, and returns its id. It leaves its output and exit status in `job.out`."""
        account.hand_over(self._folder)
        script = f"trap : TERM; {PWFLOW} {command}; echo status $?"
        return self._slurm.run("sbatch", "--parsable", "-o", "job.out", *options, "--wrap", script, cwd=self.path)

    def pwflow_on(self, host):
        return wait_for(lambda: by_role(self._slurm.hosts.processes(host))["master"], f"pwflow on {host}")[0]


@pytest.fixture(scope="session")
def slurm():
    with slurm_cluster() as slurm:
        yield slurm


@pytest.fixture
def project(slurm):
    project = SlurmProject(slurm)
    yield project
    project.close()
    slurm.clear()
