"""Multi-node tasks with real Open MPI 5 and MPICH, which are set up in other ways than Open MPI 4."""

import os

import pytest

from tests.project import UserProject


@pytest.fixture(params=["OPENMPI5", "MPICH"])
def mpi(request):
    """Its folder of programs."""
    variable = f"PWFLOW_TEST_{request.param}"
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}, the folder of a conda environment with that MPI")
    return os.environ[variable] + "/bin"


@pytest.fixture
def project(slurm):
    project = UserProject(slurm.hosts, "a project: mine", slurm.hosts.prefix(user=True))
    yield project
    project.close()
    slurm.clear()


@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_its_mpirun_carries_workers(project, slurm, mpi, way):
    project.workflow("""
        import os
        big = "x" * 1_000_000  # more than MPICH takes at once
        print_size = lambda t: print(len(big), os.environ['PWFLOW_HOST'])
        task("default", [task(host, [], print_size, allow=host) for host in ("node1", "node2")])
    """)
    hosts = ["-j", slurm.hosts.write_hosts(project.path, ["node1", "node2"])] if way == "ssh" else []
    prefix = None if hosts else [*slurm.prefix(), "salloc", "-w", "node1,node2"]
    run = project.run("--launcher", "mpirun", *hosts, prefix=prefix, env={"PATH": f"{mpi}:{project.env['PATH']}"})
    assert sorted(run.out.splitlines()) == ["1000000 node1", "1000000 node2"] and not run.events("host_lost")


@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_a_task_with_two_nodes_has_ranks_on_both(project, slurm, mpi, way):
    project.write("rank", 'echo $(hostname) $PWFLOW_HOST $MINE $(env -u OMP_NUM_THREADS nproc) "$PWFLOW_MARK"')
    project.workflow(f"""
        TWO = dict(nodes=2, cores=2, env={{"MINE": "mine"}})
        SETUP = "PATH={mpi}:$PATH"
        file("placeholder", [], "{{mpirun}} sh rank > {{output}}", setup=SETUP, **TWO)
        file("by-path", [], "{mpi}/mpiexec -hostfile {{hostfile}} -n 4 sh rank > {{output}}", **TWO)
        file("bare", [], lambda t: sh("mpirun sh rank > bare"), setup=SETUP, **TWO)
        task("default", ["placeholder", "by-path", "bare"])
    """)
    if way == "ssh":
        project.run("--retry", "0", "-j", slurm.hosts.write_hosts(project.path, ["node1 2", "node2 2"]))
    else:
        project.run("--retry", "0", prefix=[*slurm.prefix(), "salloc", "-w", "node1,node2", "--ntasks-per-node=2"])
    for name in ("placeholder", "by-path", "bare"):
        ranks = sorted(line.split(maxsplit=4) for line in project.read(name).splitlines())
        assert [rank[:3] for rank in ranks] == [[node, node, "mine"] for node in ("node1", "node1", "node2", "node2")]
        assert len({rank[4] for rank in ranks}) == 2  # each worker finds the ranks on its host by its own mark
        if way == "ssh":
            assert {int(rank[3]) for rank in ranks} == {len(os.sched_getaffinity(0))}
