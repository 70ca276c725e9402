"""No half-written output is trusted: without .pwflow/, after a signal that a task took well, or after a power cut."""

import os
import shutil
import signal

import psutil
import pytest

from pwflow.state.journal import Journal
from pwflow.state.records import Records
from tests.scenarios.harm import WHOLE, await_writer, kill_together, slow_workflow, stale_folders, writers
from tests.testbed.waiting import wait_for


def test_deleting_the_state_after_a_kill_does_not_make_a_result_of_half_an_output(project):
    slow_workflow(project)
    project.append('file("done", run="touch {output}")\ntask("default", ["done", "out"])')
    project.run("done")
    project.start()
    await_writer(project)
    kill_together(project.processes())
    for args in (["-n"], ["done"]):  # a run for other targets must pass the evidence on
        shutil.rmtree(project / ".pwflow", ignore_errors=True)
        assert project.run("-n").reasons == {"out": "its last attempt did not finish"}
        project.run(*args)
    shutil.rmtree(project / ".pwflow")
    project.write("go")
    assert project.run().ran == ["out"]
    assert (project.read("out"), stale_folders(project)) == (WHOLE, [])
    shutil.rmtree(project / ".pwflow")
    assert project.run().ran == []


def test_nor_does_it_after_a_failure_that_left_its_output(project):
    project.workflow('file("out", run="echo half > {output}; [ -e fixed ]; echo whole > {output}")')
    project.run("--failed-target", "leave", status=2)
    shutil.rmtree(project / ".pwflow")
    project.write("fixed")
    project.run()
    assert (project.read("out"), stale_folders(project)) == ("whole\n", [])


def test_deleting_the_lock_of_a_living_master_gives_the_output_one_writer(project):
    slow_workflow(project)
    first = project.start()
    await_writer(project)
    first.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(project / ".pwflow")
    second = project.start()
    await_writer(project, 2)
    project.write("go")
    second.wait()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2)


@pytest.fixture
def in_job(project):
    return {"PBS_JOBID": "1.test", "PBS_NODEFILE": str(project.write("nodes", "localhost\n"))}


SAVES = """trap 'exit 0' TERM; echo half > out; sleep 0.3; echo $$ > pid
if [ ! -e go ]; then sleep 600 & wait; fi; echo whole > out"""


@pytest.mark.parametrize("action", ["SAVES", "lambda t: sh(SAVES)"], ids=["command", "python"])
def test_a_task_that_exits_with_0_just_before_its_jobs_notice_is_redone(project, in_job, action):
    project.workflow(f"SAVES = {SAVES!r}\nfile('out', run={action})")
    run = project.start("-j1", env=in_job)
    project.await_file("pid", "\n")
    task = psutil.Process(int(project.read("pid")))
    sleepers = wait_for(lambda: [each for each in task.children(recursive=True) if each.name() == "sleep"])
    for process in (task, *sleepers):
        process.terminate()
    wait_for(lambda: not task.is_running(), "the task to exit")
    run.process.terminate()
    assert run.wait(143).ran == []
    project.write("go")
    assert project.run().ran == ["out"]
    assert project.read("out") == "whole\n"


def zero(path):
    """What a power cut leaves of a file that was sized first and filled later."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_outputs_that_were_not_yet_synced_are_checked_by_their_content(project):
    slow_workflow(project, properties='after=["lost", "sound"]')
    project.append('for name in ("lost", "sound"): file(name, run="echo text > {output}")')
    project.start()
    await_writer(project)
    kill_together(project.processes())
    journal = str(project / ".pwflow/journal")
    assert sorted(Journal(journal).unsynced) == ["lost", "sound"]
    zero(project / "lost")
    assert project.run("-n", "lost", "sound").reasons == {"lost": "its last attempt did not finish"}
    project.write("go")
    assert project.run().ran == ["lost", "out"]
    assert (project.read("lost"), Journal(journal).unsynced) == ("text\n", [])


def test_a_start_record_names_its_attempt_in_the_run_logs(project):
    project.workflow('file("out", run="exit 1")')
    for _ in range(2):
        [started] = project.run(status=2).events("attempt_started")
        [record] = Records(Journal(str(project / ".pwflow/journal"))).all_unfinished()
        assert record.attempts == [f"{max(project.path.glob('.pwflow/runs/*.jsonl')).stem}.{started['id']}"]
