"""`Workflow`, as a program uses it."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import pwflow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_returns_what_ran(capsys):
    wf = pwflow.Workflow({"word": "hello"})
    wf.rule("{x}.txt", run="echo {params.word} {x} | tee {output}", params={"word": wf.param("word", "")})

    @wf.file("all", wf.expand("{x}.txt", x=["a", "b"]))
    def gather(t):
        wf.sh(f"cat {t.input} > {t.output}")

    assert wf.run(gather, jobs=1) == pwflow.Result(ran=("a.txt", "b.txt", "all"), up_to_date=0)
    assert Path("all").read_text() == capsys.readouterr().out == "hello a\nhello b\n"
    assert wf.run(Path("all"), "c.txt", silent=True) == pwflow.Result(ran=("c.txt",), up_to_date=3)


def test_a_failure_raises_with_the_result():
    wf = pwflow.Workflow()
    wf.task("default", [wf.file("good", run="touch good"), wf.file("bad", run="false")])
    with pytest.raises(pwflow.RunFailed, match="1 task failed: bad") as caught:
        wf.run(on_failure="continue")
    assert (caught.value.result.ran, caught.value.result.failed) == (("good",), ("bad",))


def test_mistakes_raise_with_the_programs_line():
    wf = pwflow.Workflow()
    with pytest.raises(pwflow.PwflowError, match=r"test_api.py:\d+: there is no property 'core'"):
        wf.file("a", core=1)
    with pytest.raises(pwflow.PwflowError, match="did you mean 'jobs'"):
        wf.run(job=2)
    with pytest.raises(pwflow.PwflowError, match="use the methods of a"):
        pwflow.file("a")


def test_two_workflows_share_nothing():
    one, other = pwflow.Workflow(), pwflow.Workflow()
    one.task("default", one.file("a", run="touch a"))
    other.task("default", other.file("b", run="touch b"))
    assert one.run().ran == ("a",)
    assert other.run().ran == ("b",)
    Path("a").unlink()
    with pytest.raises(pwflow.PwflowError, match="no task can make it"):
        other.run("a")


def test_what_later_declared_is_gone_in_the_next_run():
    wf = pwflow.Workflow()
    version = ["one"]
    wf.task("default", wf.later([], lambda: wf.file("a", run=f"echo {version[0]} > a")))
    wf.run()
    version[0] = "two"
    assert wf.run().ran == ("a",)
    assert Path("a").read_text() == "two\n"


def test_a_workflow_runs_off_the_main_thread_and_leaves_no_descriptor_open():
    wf = pwflow.Workflow()
    wf.task("default", run="true")
    results = []
    before = len(list(Path("/proc/self/fd").iterdir()))
    thread = threading.Thread(target=lambda: results.append(wf.run()))
    thread.start()
    thread.join()
    assert results[0].ran == ("default",)
    assert len(list(Path("/proc/self/fd").iterdir())) == before


def test_a_program_can_run_a_workflowfile_and_its_own_functions_on_hosts(ssh_hosts, tmp_path):
    Path("Workflowfile").write_text('file("a", run="echo $PWFLOW_HOST > {output}")')
    program = """
        import pwflow
        wf = pwflow.Workflow()
        wf.include("Workflowfile")
        wf.file("b", "a", lambda t: wf.sh(f"(cat {t.input}; echo {t.host}) > {t.output}"))
        print(wf.run("b", jobs="hosts.yml").ran)
    """
    Path("program.py").write_text(textwrap.dedent(program))
    ssh_hosts.write_hosts(tmp_path, ["node2"])
    assert subprocess.check_output([sys.executable, "program.py"], text=True) == "('a', 'b')\n"
    assert Path("b").read_text() == "node2\nnode2\n"


def test_the_public_names_are_these():
    classes = "PwflowError Result RunFailed TaskView Workflow"
    functions = "expand file glob include later match namespace on optional param rule script sh table task url"
    assert sorted(name for name in pwflow.__all__ if getattr(pwflow, name)) == f"{classes} {functions}".split()
