"""An environment is built once and never used half built, whoever wants it and whatever dies."""

import shutil
import signal

import pytest

from tests.software.workflows import ONE, did
from tests.testbed.waiting import wait_for

MANY = """
rule("out/{n}", run="tool > {output}; echo $PWFLOW_SOFTWARE >> {output}", software="kit")
task("default", [f"out/{n}" for n in range(12)])
"""
ONE_ON_EACH = """
for host in ("node1", "node2", "node3"):
    task("default", file(host, run="tool > {output}; echo $PWFLOW_SOFTWARE >> {output}", software="kit", allow=host))
"""


def built(project):
    return list(project.path.glob(".pwflow/software/*/*.ready"))


@pytest.fixture
def hold(project):
    (path := project.scratch / "hold").touch()
    return path


def test_other_tasks_have_the_only_core_while_it_is_built(project, kit, hold):
    project.workflow(MANY + 'task("default", file("other", run="touch {output}", priority=-1))')
    run = project.start("-j1")
    project.await_file("other")
    wait_for(lambda: "building 1 environment" in project.run("--status").out, "the status to show the build")
    hold.unlink()
    assert len(run.wait().ran) == len(run.started) == 13
    assert run.started[0] == "other"
    assert kit() == ["localhost"]


def test_the_tasks_that_wait_for_a_build_are_not_each_sent_to_the_host_first(project, kit, hold):
    project.workflow(MANY.replace("12", "500") + 'task("default", file("other", run="touch {output}", priority=-1))')
    run = project.start("-j1")
    [other] = wait_for(lambda: run.events("attempt_started"), "a task to start")
    assert other["task"] == "other"
    assert other["id"] < 10  # each attempt that is sent takes a number


def test_a_host_that_is_still_building_keeps_no_tasks_from_one_that_is_ready(project, kit, hold, ssh_hosts):
    slow = 'while [ $PWFLOW_HOST = node2 -a -e "$NOTES/hold" ]; do sleep 0.05; done'
    project.write("kit/setup.sh", "")
    project.workflow(f"""
        until = "until [ -e other ]; do sleep 0.05; done; touch {{output}}"
        task("default", [file(f"out/{{n}}", run=until, software="kit", setup={slow!r}) for n in range(6)])
        task("default", file("other", run="touch {{output}}", priority=-1, allow="node2"))
    """)
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1", "node2"], cores=1))
    wait_for(lambda: len(run.ran) >= 6, "all but the task that node2 was given")
    hold.unlink()
    assert len(run.wait().ran) == 7


@pytest.mark.parametrize("storage", ["shared", "own folders", "staged"])
def test_three_hosts_build_it_once(project, kit, ssh_hosts, storage):
    project.workflow(ONE_ON_EACH)
    keys = {"storage": "staged", "workdir": project.scratch} if storage == "staged" else {}
    hosts = ssh_hosts.write_hosts(project.scratch, cores=1, **keys)
    flags = ["--software-dir", "$NOTES/$PWFLOW_HOST"] * (storage == "own folders")
    run = project.run("-j", hosts, *flags)
    words, prefixes = zip(*(project.read(name).split() for name in ssh_hosts.names), strict=True)
    assert (len(kit()), set(words)) == (1, {"first"})
    assert len(set(prefixes)) == (1 if storage == "shared" else 3)
    assert sorted(did(run)) == ["building", "built", *["restored"] * (len(set(prefixes)) - 1)]
    assert list(project.scratch.glob("**/.pwflow-bundle-*")) == []


def test_another_host_takes_over_from_a_builder_that_is_lost(project, kit, hold, ssh_hosts):
    project.workflow(MANY)
    with ssh_hosts.extra() as one, ssh_hosts.extra() as other:
        hosts = ssh_hosts.write_hosts(project.scratch, [one.name, other.name], cores=1)
        run = project.start("-j", hosts, "--heartbeat", 0.5)
        [builder] = wait_for(kit, "a build to begin")
        (one if builder == one.name else other).stop()
        wait_for(lambda: len(kit()) == 2, "the other host to build")
        hold.unlink()
        assert len(run.wait().ran) == 12
    assert len(built(project)) == 1


def test_one_that_a_kill_left_half_built_is_replaced(project, kit, hold):
    project.workflow(ONE)
    run = project.start()
    [tool] = wait_for(lambda: list(project.path.glob(".pwflow/software/*/*/bin/tool")), "half of the build")
    run.process.kill()
    project.await_no_processes()
    hold.unlink()
    project.run()
    assert (project.read("out"), len(kit())) == ("first\n", 2)
    assert not tool.exists()


def test_ctrl_c_ends_a_build(project, kit, hold):
    project.workflow(ONE)
    run = project.start()
    wait_for(kit, "the build to begin")
    run.process.send_signal(signal.SIGINT)
    run.wait(130)
    project.await_no_processes()
    assert built(project) == []


def test_a_retry_builds_again(project, kit):
    project.edit("mkdir", '[ $(wc -l < "$NOTES/builds") = 2 ]\nmkdir', "kit/setup.sh")
    project.workflow(ONE)
    assert project.run("--retry", 1).ran == ["out"]


def test_a_project_that_was_moved_does_not_use_what_was_built_at_its_old_path(project, kit):
    project.workflow(ONE)
    project.run()
    project.path = project.path.rename(project.path.with_name("moved"))
    assert project.run().started == []
    project.run("-B")
    assert (project.read("out"), len(kit())) == ("first\n", 2)
    project.run("--clean-software")
    assert len(built(project)) == 1


def test_building_ahead_fills_the_cache_and_each_host_and_runs_no_task(project, kit, ssh_hosts):
    project.workflow(ONE_ON_EACH)
    flags = "-j", ssh_hosts.write_hosts(project.scratch), "--software-dir", "$NOTES/$PWFLOW_HOST"
    ahead = project.run("--build-software", *flags, "--software-cache", project.scratch / "cache")
    assert "restored kit on node3" in ahead.err
    assert len(list(project.scratch.glob("cache/*.bundle"))) == 1
    assert not (project / "node1").exists()
    assert did(project.run(*flags)) == []
    assert kit() == ["localhost"]

    project.write("kit/setup.sh", "echo no such compiler >&2; exit 3")
    assert "no such compiler" in project.run("--build-software", status=2).err


def test_cleaning_removes_only_what_no_workflow_names(project, kit):
    shutil.copytree(project / "kit", project / "spare")
    project.write("spare/word", "spare\n")
    project.workflow(ONE + '\nfile("rare", run="tool > {output}", software="spare")')
    store = "--software-dir", project.scratch / "store"
    project.run("out", "rare", *store)
    shutil.copytree(project.path, project.scratch / "twin", ignore=shutil.ignore_patterns(".pwflow"))
    project.run("-C", project.scratch / "twin", "-B", *store)
    for word in ("second\n", "third\n"):
        project.write("kit/word", word)
        project.run(*store)
    (mine := project.scratch / "store/notes.txt").touch()

    def words():
        return sorted(path.read_text().strip() for path in project.scratch.glob("store/*/*/share/word"))

    assert project.run("--clean-software", "-n", *store).out.count("would remove") == 1
    assert words() == ["first", "second", "spare", "third"]
    assert "twin has used it too" in project.run("--clean-software", *store).err
    assert words() == ["first", "spare", "third"]
    project.run("-C", project.scratch / "twin", "--clean-software", *store)
    assert words() == ["first", "spare", "third"]
    assert mine.exists()
