"""Makes that work in one folder at once: each recipe runs once, and nobody waits for ever."""

import os
import signal
import subprocess

import pytest

from tests.project import PWFLOW
from tests.testbed.needs import need
from tests.testbed.waiting import wait_for

GATED = """\
copy: out ; cat out >> $@
out: ; echo 1 >> $@; echo $$$$ > pid; until [ -e go ]; do sleep 0.02; done; test ! -e fail || ! rm fail; \
test $$? = 0 && echo 2 >> $@
other: ; touch $@
"""


@pytest.fixture
def gated(project):
    project.write("Makefile", GATED)
    project.write("hosts.yml", "hosts: [localhost 2]\n")
    return project


def start_waiting(project, *args, **options):
    run = project.start(*args, **options)
    wait_for(lambda: "waiting for" in run.err, "the make to wait")
    return run


def elsewhere():
    """Another login node, as far as processes can tell."""
    return [need("unshare"), "-rpf", "--mount-proc"]


@pytest.mark.parametrize("flags", [(), ("-j", "hosts.yml")])
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_second_run_waits_for_the_recipe_and_uses_its_result(gated, flags, is_elsewhere):
    first = gated.start(*flags)
    gated.await_file("pid")
    gated.run("other")
    second = start_waiting(gated, prefix=elsewhere() if is_elsewhere else ())
    gated.write("go")
    first.wait()
    second.wait()
    assert gated.read("copy") == "1\n2\n"
    assert not (gated / ".pwflow-running").exists()


def test_it_redoes_what_fails_in_the_first_run(gated):
    first = gated.start()
    gated.await_file("pid")
    second = start_waiting(gated)
    gated.write("fail")
    gated.write("go")
    first.wait(2)
    second.wait()
    assert gated.read("copy") == "1\n2\n"


def test_a_make_with_no_rule_for_the_file_waits_too(gated):
    gated.write("sub/Makefile", "mine: ../out ; cp $< $@\n")
    first = gated.start("out")
    gated.await_file("pid")
    second = start_waiting(gated, "-C", "sub")
    gated.write("go")
    first.wait()
    second.wait()
    assert gated.read("sub/mine") == "1\n2\n"


def test_a_wait_can_be_interrupted(gated):
    gated.start()
    gated.await_file("pid")
    second = start_waiting(gated)
    second.process.send_signal(signal.SIGINT)
    second.wait(130)
    assert gated.read("out") == "1\n"


def test_runs_that_start_together_make_each_target_once(project):
    project.write(
        "Makefile", "all: $(shell seq -f %g.b 30)\n.SECONDARY:\n%.b: %.a ; cat $< >> $@\n%.a: ; echo x >> $@\n"
    )
    for run in [project.start(jobs) for jobs in ("-j1", "-j2", "-j3")]:
        run.wait()
    assert {project.read(f"{number}.b") for number in range(1, 31)} == {"x\n"}


def test_a_killed_makes_recipe_is_ended_before_another_machine_redoes_it(gated):
    first = gated.start()
    gated.await_file("pid")
    second = start_waiting(gated, prefix=elsewhere())
    first.process.kill()
    wait_for(lambda: "echo 1" in second.out, "the redo")
    gated.write("go")
    second.wait()
    gated.await_no_processes()
    assert gated.read("copy") == "1\n2\n"


def test_a_local_run_waits_out_the_lease_of_a_killed_runs_host(gated, ssh_hosts):
    ssh_hosts.write_hosts(gated.path, ["node1 1"])
    first = gated.start("-j", "hosts.yml", "--heartbeat", "0.5")
    gated.await_file("pid")
    os.killpg(first.process.pid, signal.SIGKILL)
    first.wait(-signal.SIGKILL)
    second = start_waiting(gated)
    assert "may still be running on node1" in second.err
    gated.write("go")
    second.wait()
    assert gated.read("copy") == "1\n2\n"


@pytest.mark.parametrize("call", ["$(MAKE) -C sub", "+sh build $(notdir $@)", "env -i PATH=$$PATH sh build"])
def test_nested_makes_that_need_each_others_targets_go_on(project, call):
    meet = "touch $@.met; until [ -e sub/a.met -a -e sub/b.met ]; do sleep 0.02; done"
    project.write("Makefile", f"all: sub/a sub/b\nsub/a sub/b:\n\t{meet}\n\t{call}\n")
    project.write("build", "pwflow -C sub\n")
    project.write("sub/Makefile", "all: a b\na b: ; echo $@ >> $@\n")
    project.run("-j2", env={"PATH": f"{os.path.dirname(PWFLOW)}:{os.environ['PATH']}"})
    assert (project.read("sub/a"), project.read("sub/b")) == ("a\n", "b\n")


def test_a_job_that_waits_for_a_slot_holds_up_no_nested_make(project):
    project.write("Makefile", "all: x y out\nx y: ; $(MAKE) out\nout: ; echo 1 >> $@\n.PHONY: x y\n")
    project.run("-j2")
    assert project.read("out").startswith("1\n")


def test_a_colleague_can_redo_what_failed_in_a_group_folder(project):
    if os.geteuid():
        pytest.skip("needs root, to act as two users")
    folder = subprocess.check_output(["mktemp", "-d", "-p", "/tmp"], text=True).strip()
    script = f"""
        trap 'rm -r {folder}' EXIT; cd {folder}; chgrp 54320 .; chmod 775 .; umask 022
        echo 'out: ; echo 1 >> $@; $(END)' > Makefile
        as() {{ user=$1; shift; {need("setpriv")} --reuid $user --regid $user --groups 54320 {PWFLOW} -s "$@"; }}
        as 54321 END=false; as 54322 'END=kill -9 $$PPID'; as 54321 && as 54322 -q && cat out && ls -A
    """
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n.pwflow\nMakefile\nout\n", done.stderr
