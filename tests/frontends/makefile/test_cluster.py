"""Makefiles on SSH hosts."""

import os
import signal

import psutil
import pytest

from tests.frontends.makefile.comparing import gnu_make, link_named_make
from tests.frontends.makefile.crowd import CROWD, most_at_once
from tests.frontends.makefile.halves import HALVES, start_and_hold

HOSTS = ("-j", "hosts.yml")


@pytest.fixture
def cluster(project, ssh_hosts):
    ssh_hosts.write_hosts(project.path, ["node1 2", "node2 2"])
    return project


def test_recipes_spread_and_are_echoed_as_make_echoes_them(cluster):
    cluster.write(
        "Makefile",
        "export GIVEN = it's $@\nunexport HIDDEN\n"
        "all: a b\n\tcat $^ \\\n\t  > $@\n\t-@exit 3\n\t@echo 'x\\ty'\n"
        '# pwflow: allow=node1\na: ; @echo $$PWFLOW_HOST "$$GIVEN" $${HIDDEN-unset} > $@\n'
        "# pwflow: deny=node1 cores=2\nb: ; @echo $$PWFLOW_HOST $$PWFLOW_CORES > $@\n",
    )
    run = cluster.run(*HOSTS, env={"HIDDEN": "seen"})
    assert cluster.read("all") == "node1 it's a unset\nnode2 2\n"
    assert run.out == "cat a b \\\n  > all\nx\\ty\n"
    assert run.err == "pwflow: [Makefile:5: all] Error 3 (ignored)\n"
    assert run.ran == ["a", "all", "b"]
    assert cluster.run(*HOSTS).out == "pwflow: 'all' is up to date.\n"


def test_nested_makes_spread_too_and_share_the_cores(cluster):
    cluster.write("Makefile", "export TOP = $(CURDIR)\nall: x y\nx y: ; @$(MAKE) -sC $@ > $@/said\n.PHONY: x y\n")
    for folder in "xy":
        cluster.write(f"{folder}/Makefile", f"all: a b c\na b c: ; {CROWD}; echo $@; touch $@\n")
    run = cluster.start(*HOSTS)
    assert most_at_once(cluster, run, 4) == 4
    assert run.ran == [f"{folder}/{name}" for folder in "xy" for name in "abc"]
    assert {event["host"] for event in run.events("attempt_started")} == {"node1", "node2"}
    assert sorted(cluster.read("y/said").split()) == ["a", "b", "c"]
    assert (cluster / "x/a").exists() and run.out == ""


def test_a_nested_make_with_its_own_limit_stays_on_the_cluster(cluster):
    cluster.write("Makefile", "all: ; @$(MAKE) -j2 -f inner.mk\n")
    cluster.write("inner.mk", f"TOP = .\nall: a b c d\na b c d: ; {CROWD}\n")
    run = cluster.start(*HOSTS)
    assert most_at_once(cluster, run, 2) == 2
    assert run.ran == ["a", "b", "c", "d"]


@pytest.mark.parametrize("inner", ["$(MAKE)", "gnu"])
def test_a_make_on_a_host_keeps_to_its_tasks_cores(cluster, inner):
    command = f"+{gnu_make()}" if inner == "gnu" else inner
    cluster.write("Makefile", f"# pwflow: cores=2\nall: ; {command} -f inner.mk\n")
    cluster.write("inner.mk", f"TOP = .\nall: a b c d\na b c d: ; {CROWD}$(X)\n")
    run = cluster.start(*HOSTS, "X=; echo given")
    assert most_at_once(cluster, run, 2) == 2
    assert run.ran == ["all"] and run.out.count("given\n") == 4 and run.err == ""


def test_a_failure_stops_the_run_unless_it_is_to_keep_going(cluster):
    waiting = f"until grep -qs 'task_faile[d]' {cluster.make_logs}/*; do sleep 0.01; done"
    text = f"all: bad $(shell seq 30)\nbad: ; @exit 3\n$(shell seq 30): ; @{waiting}; touch $@\n"
    cluster.write("Makefile", text)
    run = cluster.run(*HOSTS, status=2)
    assert "pwflow: *** [Makefile:2: bad] Error 3\n" in run.err and "bad failed on node" in run.err
    assert run.started.count("bad") == 1 and len(run.ran) <= 4
    assert "Target 'all' not remade" in cluster.run(*HOSTS, "-k", status=2).err
    assert len(cluster.files()) == 32


def test_a_retry_can_save_the_run(cluster):
    cluster.write("Makefile", "out: ; @test $$PWFLOW_ATTEMPT = 2 && touch $@\n")
    assert cluster.run(*HOSTS, "--retry", "1").started == ["out", "out"]


def test_a_task_that_fits_no_host_says_so(cluster):
    cluster.write("Makefile", "# pwflow: cores=64\nout: ; touch $@\n")
    assert "64 cores" in cluster.run(*HOSTS, status=2).err


@pytest.mark.parametrize("victim", ["make", "dispatcher", "both"])
def test_a_half_written_target_is_redone_after_a_kill(cluster, victim):
    cluster.write("Makefile", HALVES)
    cluster.write("source")
    run = start_and_hold(cluster, *HOSTS)
    [dispatcher] = psutil.Process(run.process.pid).children()
    os.kill({"make": run.process.pid, "dispatcher": dispatcher.pid, "both": -run.process.pid}[victim], signal.SIGKILL)
    run.wait(2 if victim == "dispatcher" else -signal.SIGKILL)
    cluster.await_no_processes()
    cluster.run(*HOSTS)
    assert cluster.read("whole") == "first\nsecond\n"


@pytest.mark.parametrize("whole_group", [True, False])
def test_an_interrupt_reaches_the_hosts(cluster, whole_group):
    cluster.write("Makefile", HALVES)
    cluster.write("source")
    run = start_and_hold(cluster, *HOSTS)
    (os.killpg if whole_group else os.kill)(run.process.pid, signal.SIGINT)
    assert "Deleting file 'half'" in run.wait(130).err
    cluster.await_no_processes()


def test_a_make_that_ignores_ctrl_c_goes_on_and_so_do_its_hosts(cluster):
    """A script starts its background commands that way."""
    cluster.write("Makefile", "out: ; touch begun; until [ -e go ]; do sleep 0.02; done; touch out\n")
    run = cluster.start(*HOSTS, prefix=["sh", "-c", 'trap "" INT; exec "$@"', "sh"])
    cluster.await_file("begun")
    os.killpg(run.process.pid, signal.SIGINT)
    cluster.write("go")
    assert (run.wait().ran, run.events("interrupted")) == (["out"], [])


def test_makefiles_are_remade_on_the_hosts(cluster):
    cluster.write("Makefile", "all: ; @echo $(WHERE)\ninclude made.mk\nmade.mk: ; @echo WHERE = $$PWFLOW_HOST > $@\n")
    assert cluster.run(*HOSTS).out in ("node1\n", "node2\n")


def test_a_link_named_make_takes_a_hosts_file(cluster):
    cluster.write("Makefile", "out: ; false\n")
    env = link_named_make(cluster.scratch / "bin")
    run = cluster.run(*HOSTS, prefix=["sh", "-c", 'shift; exec make "$@"', "sh"], env=env, status=2)
    assert run.out == "false\n" and run.err.startswith("make: *** [Makefile:1: out] Error 1\n")


def test_staged_storage_is_refused(project):
    project.write("Makefile", "out: ; touch out\n")
    project.write("hosts.yml", "storage: staged\nhosts: [localhost 1]\n")
    assert "staged storage needs a Workflowfile" in project.run(*HOSTS, status=2).err
    assert project.files() == ["Makefile", "hosts.yml"]


@pytest.mark.usefixtures("sshfs")
@pytest.mark.parametrize("late", ["node3", "node2"])
def test_a_file_that_shows_late_is_waited_for(project, netns_hosts, late):
    project.write(
        "Makefile",
        "# pwflow: allow=node2\ncopy: new ; cat new > copy; echo $(file <new) >> copy\n"
        "# pwflow: allow=node1\nnew: | look ; echo new > new\n"
        "# pwflow: allow=node2\nlook: ; -ls new\n",
    )
    netns_hosts.write_hosts(project.path, ["node1 1", "node2 1"])
    with netns_hosts.cached_mount(late, project.path):
        project.run("-C", project.path, *HOSTS, prefix=netns_hosts.prefix("node3"))
    assert project.read("copy") == "new\nnew\n"


def test_no_recipe_runs_in_a_folder_that_is_not_the_masters(project, ssh_hosts):
    project.write("Makefile", "check: ; touch ran\n")
    (elsewhere := project.scratch / "elsewhere").mkdir()
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node1 1"], workdir=elsewhere), status=2)
    assert f"node1: {elsewhere} there is not the master's working folder" in run.err
    assert list(elsewhere.iterdir()) == []
