"""Low limits on open files or processes make a worker run fewer tasks at a time."""

import pytest

from tests.project import UserProject
from tests.testbed.netns import namespace_hosts, need_namespaces

WORKFLOW = """
    rule("o/{n}", run="sleep 0.1 | cat; echo {n} > {output}")
    task("default", expand("o/{n}", n=range(60)))
"""


@pytest.mark.parametrize("limit", ["-n 128", "-Sn 128"])
def test_a_large_j_under_a_low_limit_on_open_files(project, limit):
    project.workflow(WORKFLOW)
    run = project.run("-j60", "--retry", "0", prefix=("bash", "-c", f'ulimit {limit}; exec "$@"', "bash"))
    assert len(run.ran) == len(run.started) == 60


def test_idle_runners_count_against_the_limit_on_open_files(project):
    project.workflow("""
        def touch(t):
            open(t.output[0], "w").close()

        task("default", [file(f"{n}", run=touch, env={"N": str(n)}) for n in range(30)])
    """)
    assert len(project.run("-j30", "--retry", "0", prefix=("prlimit", "--nofile=128")).ran) == 30


@pytest.fixture
def limited_project():
    """Of a user without privileges, since the limit on processes does not bind root."""
    need_namespaces()
    with namespace_hosts(with_user=True) as hosts:
        project = UserProject(hosts, "project", [*hosts.prefix(user=True), "prlimit", "--nproc=100"])
        yield project
        project.close()


@pytest.mark.parametrize("limit", [1, 4, 5])
def test_a_limit_that_leaves_no_room_for_a_thread_or_a_worker_is_named(limited_project, limit):
    limited_project.workflow(WORKFLOW)
    run = limited_project.run(prefix=[*limited_project._prefix, "prlimit", f"--nproc={limit}"], status=2)
    assert "see `ulimit -u`" in run.err and "BlockingIOError" not in run.err


def test_a_dry_run_fits_in_little_memory(project):
    project.workflow(WORKFLOW)
    assert "60 tasks would run" in project.run("-n", prefix=("prlimit", f"--as={200 << 20}")).err


def test_a_large_j_under_a_low_limit_on_processes(limited_project):
    limited_project.workflow(WORKFLOW)
    run = limited_project.run("-j60", "--retry", "0")
    assert len(run.ran) == 60 and "fork" not in run.err
