"""What tasks ask for, on real workers."""

import pytest

from tests.scenarios.meeting import moments, most_at_once, workflow


def local_host(project, **keys):
    project.write("hosts.yml", f"hosts: [{ {'name': 'localhost', **keys} }]")
    return "-j", "hosts.yml"


def test_a_dry_run_names_what_no_host_or_pool_can_run(project):
    project.workflow("""
        rule("wide/{n}", run="true", cores=16)
        task("default", [*expand("wide/{n}", n=[*"abc"]), file("fits", run="true", cores=8, labels="big")])
    """)
    project.write("hosts.yml", "hosts: [localhost 4]\nslurm: {cores: 8, max_jobs: 2, labels: [big]}")
    warning, summary = project.run("-n", "-j", "hosts.yml").err.splitlines()
    assert "wide/a and 2 other tasks would fail: no host can run it: it asks for 16 cores" in warning
    assert "4 tasks would run" in summary


def test_a_makefiles_dry_run_names_what_no_host_or_pool_can_run(project):
    rules = "all: a.x b.x fits big\n# pwflow: cores=16\n%.x:\n\ttouch $@\n# pwflow: cores=8\nfits big:\n\ttouch $@\n"
    project.write("Makefile", rules)
    project.write("pwflow.yml", "rules: {big: {gpus: 1}}")
    project.write("hosts.yml", "hosts: [localhost 4 gpus=0]\nslurm: {cores: 8}")
    run = project.run("-n", "-j", "hosts.yml")
    wide, big = run.err.splitlines()
    assert run.out == "touch a.x\ntouch b.x\ntouch fits\ntouch big\n"
    assert "a.x and 1 other task would fail: no host can run it: it asks for 16 cores" in wide
    assert "big would fail: no host can run it" in big and "GPU" in big
    assert project.run("-n", "-j2").err == ""  # on one machine, such a recipe runs alone


def test_a_dry_run_warns_once_for_all_nested_makes(project):
    wide = "# pwflow: cores=16\nwide:\n\ttouch $@\n"
    calls = "all: wide on_a_host\n\t$(MAKE) -C a\n\tcd a && $(MAKE) -j2 -C b | cat\n"
    project.write("Makefile", f"{calls}# pwflow: cores=2\non_a_host:\n\t$(MAKE) -C c\n{wide}")
    for folder in ("a", "c"):
        project.write(f"{folder}/Makefile", wide)
    project.write("a/b/Makefile", f"all: wide big\n# pwflow: gpus=1\nbig:\n\ttouch $@\n{wide}")
    project.write("hosts.yml", "hosts: [localhost 4 gpus=0]")
    run = project.run("-n", "-j", "hosts.yml", env={"TMPDIR": str(project.scratch)})
    wide, big = run.err.splitlines()
    assert "wide and 2 other tasks would fail: no host can run it: it asks for 16 cores" in wide
    assert "warning: a/b/big would fail: no host can run it" in big
    assert not list(project.scratch.glob("pwflow-requests-*"))


@pytest.mark.parametrize(
    ("properties", "at_once"),
    [
        ("", 4),
        ("cores=2", 2),
        ("cores=0.5", 8),
        ("cores=1/3", 12),
        ("cores=-2", 2),
        ("cores=0", 1),
        ("mem='3G'", 3),
        ("mem=lambda t: f'{t.input_bytes}G'", 2),
        ("uses={'licence': 2}", 2),
        ("exclusive=True", 1),
    ],
)
def test_a_host_is_filled_and_never_overfilled(project, properties, at_once):
    project.write("input", "12345")
    workflow(project, f'task("default", [file(f"{{i}}", "input", meet({at_once}), {properties}) for i in range(14)])')
    project.run(*local_host(project, cores=4, mem="10G"), "--limit", "licence=5")
    assert most_at_once(project) == at_once


def test_cores_are_told_to_the_task_and_its_libraries(project):
    project.workflow("""
        show = "echo {cores} $PWFLOW_CORES $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS > {output}"
        file("half", run=show, cores=0.5)
        file("most", run=show, cores=-1)
        file("own", run=show, cores=2, env={"OMP_NUM_THREADS": "7"})
        file("python", run=lambda t: sh(f"echo {t.cores} $OMP_NUM_THREADS > python"), cores=lambda t: 2.5)
        file("mem", run="echo {mem_mb} > {output}", mem="1.5G")
    """)
    names = ["half", "most", "own", "python", "mem"]
    project.run("-j4", *names, env={"OMP_NUM_THREADS": "64"})
    assert [project.read(name).strip() for name in names] == ["1 1 1 1 1", "3 3 3 3 3", "2 2 7 2 2", "3 3", "1536"]


def test_resource_functions_are_asked_for_each_attempt(project):
    project.workflow("""
        file("a", run="echo {cores} {mem_mb} >> log; [ $PWFLOW_ATTEMPT = 3 ]; touch a", retry=2,
             cores=lambda t: t.attempt, mem=lambda t: f"{100 * t.attempt}M", timeout=lambda t: "1h", time=lambda t: 5)
    """)
    project.run("-j4")
    assert project.read("log") == "1 100\n2 200\n3 300\n"


@pytest.mark.parametrize("source", ["inherited", "detected", "declared"])
def test_two_tasks_never_share_a_gpu(project, source):
    workflow(
        project,
        """
        task("default", [file(f"one{i}", run=meet(3), gpus=1, priority=1) for i in range(6)])
        task("default", [file(f"two{i}", run=meet(3), gpus=2) for i in range(3)])
        task("default", file("none", run='echo "[${CUDA_VISIBLE_DEVICES-unset}]" > none'))
        """,
    )
    project.env.pop("CUDA_VISIBLE_DEVICES", None)
    keys, ids = {}, {"0", "1", "2"}
    if source == "inherited":
        project.env["CUDA_VISIBLE_DEVICES"], ids = "2,5,7,-1,3", {"2", "5", "7"}
    else:
        listing = "".join(f"echo 'GPU {n}: Model (UUID: GPU-{n})'\n" for n in range(3 * (source == "detected")))
        project.write("bin/nvidia-smi", "#!/bin/sh\n" + listing).chmod(0o755)
        project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
        keys = {"gpus": 3} if source == "declared" else {}
    project.run(*local_host(project, cores=8, **keys))
    leased = [[gpu for _, _, gpus in running for gpu in gpus] for running in moments(project)]
    assert all(len(gpus) == len(set(gpus)) for gpus in leased)
    assert ids in map(set, leased) and ids == set().union(*leased)
    assert {(task[:3], len(gpus)) for running in moments(project) for _, task, gpus in running} == {
        ("one", 1),
        ("two", 2),
    }
    assert project.read("none") == "[]\n"


def test_a_wide_task_does_not_starve_behind_narrow_ones(project):
    project.workflow("""
        narrow = [file(f"narrow{i}", run=f"sleep 0.0{i % 7 + 1}; touch {{output}}") for i in range(120)]
        wide = file("wide", "narrow0", "touch {output}", cores=4, time="1h")
        task("default", [narrow, wide])
    """)
    assert project.run("-j4").started.index("wide") < 40


def test_allow_deny_labels_and_local_choose_the_host(project, ssh_hosts):
    project.workflow("""
        for name, properties in {
            "allow": {"allow": "node[1]"},
            "deny": {"deny": ["node1", "*3"]},
            "labels": {"labels": ["big", "fast"]},
            "local": {"local": True},
        }.items():
            task("default", [file(f"{name}/{i}", run="echo $PWFLOW_HOST > {output}", **properties) for i in range(4)])
        task("default", [file(f"any/{i}", run="echo $PWFLOW_HOST > {output}") for i in range(8)])
    """)
    hosts = ["node1", {"name": "node2", "labels": ["big"]}, {"name": "node3", "labels": ["big", "fast"]}]
    project.run("-j", ssh_hosts.write_hosts(project.scratch, hosts))
    used = {
        folder: {path.read_text().strip() for path in (project / folder).iterdir()}
        for folder in ("allow", "deny", "labels", "local", "any")
    }
    assert "localhost" not in used.pop("any")
    assert used == {"allow": {"node1"}, "deny": {"node2"}, "labels": {"node3"}, "local": {"localhost"}}


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ("cores=5", "it asks for 5 cores, and the most on localhost is 4"),
        ("mem='2G'", "it asks for 2G of memory, and the most on localhost is 1G"),
        ("gpus=1", "it asks for 1 GPU"),
        ("labels='a100'", "a100"),
        ("allow='node*'", "does not name localhost"),
        ("uses={'licence': 2}", "the limit is 1"),
        ("cores=lambda t: 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(project, properties, cause):
    project.workflow(f'file("a", run="touch a", {properties})')
    run = project.run(*local_host(project, cores=4, mem="1G", gpus=0), "--limit=licence=1", status=2)
    assert cause in run.err
    assert run.started == []


def test_a_limit_that_is_not_set_is_warned_of(project):
    project.workflow('file("a", run="touch a", uses={"licence": 1})')
    assert "set --limit licence=N" in project.run().err
