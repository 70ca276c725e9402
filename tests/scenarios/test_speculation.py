"""`--speculate` on real SSH hosts, of which node3 never gets to the end of a task."""

import signal
from statistics import fmean

import psutil
import pytest

from pwflow.config.units import show_duration
from tests.testbed.waiting import wait_for

# The others wait until all have begun and node3 is stuck, so that each host has one task, however late it is up.
WORKFLOW = """
STUCK = param("stuck", "sleep 1000")
WORK = f'''
echo half > {{output}}; echo side > {{output}}.index; touch "$NOTES/began-$PWFLOW_HOST"
if [ $PWFLOW_HOST = node3 ]; then touch "$NOTES/stuck"; {STUCK}; fi
until [[ -e $NOTES/stuck && -e $NOTES/began-node1 && -e $NOTES/began-node2 ]]; do sleep 0.02; done
{param("then", "true")}
echo whole $PWFLOW_HOST {param("version", 1)} >> {{output}}
'''
task("default", [file(f"out/{n}", run=WORK, atomic=param("atomic", True)) for n in range(3)])
"""
ALL_UP = 'UP = [task(host, run="true", allow=host) for host in ("node1", "node2", "node3")]\n'
WITH_PEERS = """
def make(name, after, pause, **others):
    work = f"[ $PWFLOW_HOST != node3 ] || sleep {pause}; touch {{output}}"
    return file(f"out/{name}", run=work, after=after, atomic=True, time=1, **others)
task("default", make("last", [make(n, UP, 1.5, allow="node3", cores=0.125) for n in range(8)], 1000))
"""
FILES = [f"out/{n}{ending}" for n in range(3) for ending in ("", ".index")]


@pytest.fixture
def flags(project, ssh_hosts):
    project.workflow(WORKFLOW)
    project.env["NOTES"] = str(project.scratch)
    return "-j", ssh_hosts.write_hosts(project.scratch, cores=1), "--speculate"


def is_whole(project, version=1):
    return all(project.read(f"out/{n}") in [f"half\nwhole node{h} {version}\n" for h in "12"] for n in range(3))


def test_the_copy_wins_and_the_straggler_leaves_nothing(project, flags):
    run = project.run(*flags)
    assert (project.files(), is_whole(project), project.processes()) == (FILES, True, [])
    assert [path.name for path in (project / "out").iterdir() if path.is_dir()] == []
    [loser] = run.events("attempt_ended", host="node3")
    assert (loser["dismissed"], loser["wasted"] > 0.4) == ("cancelled", True)
    assert "speculation: 1 of 1 copies won, which saved their tasks an estimated" in run.err
    assert ("3 tasks done" in run.err, "only one host" in run.err) == (True, False)
    assert project.run(*flags).started == []

    (project.scratch / "stuck").unlink()
    project.run(*flags, "version=2")
    assert (project.files(), is_whole(project, 2)) == (FILES, True)
    assert "3 of 3 tasks done" in project.run("--status").out
    project.run("--report", project.scratch / "report.html")


def test_a_loser_that_misses_its_files_before_it_is_killed_is_not_heard(project, flags):
    # Its worker hears of the verdict only once the task has failed.
    script = "kill -STOP $PPID; while [ -e {output} ]; do sleep 0.02; done; echo vanished >&2; kill -CONT $PPID; exit 1"
    run = project.run(*flags, "stuck=" + script)
    assert (is_whole(project), "vanished" in run.err, "failed" in run.err) == (True, False, False)


def test_it_works_with_no_shared_disk(project, flags, ssh_hosts):
    ssh_hosts.write_hosts(project.scratch, cores=1, workdir=project.scratch, storage="staged")
    project.run(*flags)
    assert (project.files(), is_whole(project)) == (FILES, True)


def test_a_task_that_is_not_atomic_is_never_copied(project, flags):
    run = project.run(*flags, "small:1h", "atomic=no", "stuck=sleep 1.5")
    assert sorted(run.started) == FILES[::2]
    assert "no task of this run is atomic" in run.err


def test_a_copy_that_fails_costs_nothing_and_the_last_failure_is_kept(project, flags):
    after_the_copy = 'stuck=until [ -e "$NOTES/go" ]; do sleep 0.02; done'
    once_each = 'then=mkdir "$NOTES/$PWFLOW_HOST"'
    run = project.start(*flags, "--retry", 0, after_the_copy, once_each)
    wait_for(lambda: run.events("attempt_ended", dismissed="failed"), "a copy to fail")
    task = run.events("attempt_ended", dismissed="failed")[0]["task"]
    (project.scratch / "go").touch()
    assert len(run.wait().ran) == 3
    assert project.files() == FILES
    assert "and goes on elsewhere: exit status 1" in run.err
    assert "(a copy): failed: exit status 1" in project.run("--log", task).out

    project.workflow(ALL_UP + 'file("bad", run="echo half > {output}; exit 3", after=UP, atomic=True, time=1)')
    failed = project.run(*flags, "small:5", "--retry", 0, "bad", status=2)
    assert failed.started.count("bad") == 2
    assert sorted(set(project.files()) - set(FILES)) == ["bad._fail_"]


def test_after_a_kill_in_the_middle_of_a_race_the_next_run_clears_up(project, flags):
    hangs = 'then=mkdir "$NOTES/$PWFLOW_HOST" || { touch "$NOTES/racing"; sleep 1000; }'
    run = project.start(*flags, "--heartbeat", 600, hangs)  # a lease that the next run cannot wait out
    wait_for((project.scratch / "racing").exists, "a copy to begin")
    wait_for(lambda: run.events("attempt_started", copy=True), "the log to tell of it")
    run.process.kill()
    project.await_no_processes()
    assert len(list(project.path.glob("out/.pwflow-*"))) >= 2
    assert "1 task did not finish" in project.run("--status").out
    project.run(*flags[:2], "stuck=true")
    assert sorted(f"out/{path.name}" for path in (project / "out").iterdir()) == FILES


def test_a_lost_losers_folder_is_remembered_when_the_copy_is_handed_back(project, flags, ssh_hosts):
    ssh_hosts.write_hosts(project.scratch, ("node3", "node1"), cores=1)
    project.workflow("""
        ups = [task(host, run=f'echo $PPID > "$NOTES/{host}"', allow=host) for host in ("node3", "node1")]
        gate = task("gate", ups, 'until [ -e "$NOTES/go" ]; do sleep 0.02; done', local=True)
        work = "touch {output}; " + param("then", "kill -9 $PPID")
        task("default", file("out/a", run=work, after=gate, atomic=True, time=1))
    """)
    run = project.start(*flags, "small:1h")
    wait_for(lambda: run.events("attempt_started", task="gate"), "both hosts to be up")
    worker = psutil.Process(int((project.scratch / "node1").read_text()))
    worker.suspend()  # so that it reads the copy's order only together with its cancellation
    try:
        (project.scratch / "go").touch()
        wait_for(lambda: run.events("attempt_ended", dismissed="lost"), "node3 to be lost")
        run.process.send_signal(signal.SIGINT)
        wait_for(lambda: run.events("interrupted"), "the interrupt")
    finally:
        worker.resume()
    run.wait(None)
    project.run(*flags[:2], "then=true")
    assert [path.name for path in (project / "out").iterdir() if path.is_dir()] == []


def test_a_task_that_cannot_be_prepared_is_named_though_it_was_to_have_a_copy(project, flags):
    breaks_the_folder = 'import os\ndef time(t):\n    os.path.lexists("d") or os.symlink("d", "d")\n    return 1\n'
    project.workflow(ALL_UP + breaks_the_folder + 'file("d/x", run="touch {output}", after=UP, atomic=True, time=time)')
    assert "cannot prepare d/x" in project.run(*flags, "small:1h", "d/x", status=2).err


def test_a_table_is_loaded_and_a_bad_one_is_named(project, flags):
    project.workflow(ALL_UP + 'task("default", file("out", run="touch {output}", after=UP, atomic=True, time=30))')
    assert "there is no table speculation.yml" in project.run(*flags, "learned", status=2).err
    project.write("speculation.yml", "format: 1\ndemand_from: [0, 20]\nload_from:\n  0: [0, 9]\n")
    assert "speculation.yml:4: expected 2 numbers of copies" in project.run(*flags, "learned", status=2).err
    project.edit("9", "2", "speculation.yml")
    assert project.run(*flags, "learned").started.count("out") == 3


def test_copies_from_the_start_are_measured_against_the_tasks_that_had_none(project, flags, ssh_hosts):
    ssh_hosts.write_hosts(project.scratch, ("node3", "node1", "node2"), cores=1)  # of idle hosts, the first is taken
    project.workflow(ALL_UP + WITH_PEERS)
    run = project.run(*flags, "small:1h")
    *peers, winner = [event for event in run.events("attempt_ended", cause="ok") if event["task"].startswith("out/")]
    [estimate] = run.events("savings")
    assert estimate["seconds"] == pytest.approx(fmean(peer["seconds"] for peer in peers) - winner["seconds"])
    assert f"1 of 1 copies won, which saved their tasks an estimated {show_duration(estimate['seconds'])}" in run.err


def test_one_host_gets_a_warning_unless_more_may_come(project):
    project.workflow('task("default", [file(name, run="touch {output}", atomic=True) for name in "ab"])')
    assert project.run("--speculate").err.count("only one host, so --speculate can start no copy") == 1
    assert "only one host" not in project.run("-B", "--speculate", "-j1", "--listen", "--listen-on", "127.0.0.1").err
