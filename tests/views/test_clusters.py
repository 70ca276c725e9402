"""The views of real runs on several hosts, of staged storage, and of Makefiles."""

import json
import re
import subprocess

from tests.testbed.waiting import wait_for
from tests.views.formats import undocumented

HOLD = "until [ -e go ]; do sleep 0.05; done"


def test_a_task_on_several_hosts_is_seen_on_each(project, ssh_hosts):
    ssh_hosts.write_hosts(project.path, ["node3 2", "node2 2", "node1 2"])
    project.workflow(f"""
        task("default", [], "echo rank $RANK; {HOLD}; [ $RANK = 0 ] && sleep 600 || [ $RANK = 1 ]",
             nodes=3, replicas=True, cores=2, first={{"cores": 1}}, retry=0)
    """)
    run = project.start("-j", "hosts.yml", "--grace", "0.1")
    wait_for(lambda: len(run.events("output")) == 3, "every rank to print")
    first, second, third = run.events("attempt_started")[0]["hosts"]
    hosts = json.loads(project.run("--json").out)["hosts"]
    assert {host["name"]: host["busy_cores"] for host in hosts} == {first: 1, second: 2, third: 2}
    assert re.search("node1 .* node2 .* node3 ", project.run("--status").out)
    project.write("go")
    run.wait(status=2)

    text = project.run("--log", "default").out
    assert f"attempt 1 on {first}, {second}, {third}: failed on {third}: exit status 1" in text
    assert f"rank 0\n    [on {second}:]\n    rank 1\n    [on {third}:]\n    rank 2\n" in text
    project.run("--export", "trace.json")
    assert {event["pid"] for event in json.loads(project.read("trace.json"))["traceEvents"] if "dur" in event} == {
        1,
        2,
        3,
    }
    assert undocumented(run.events()) == set()


def test_a_staged_task_is_repeated_in_the_projects_folder(project, ssh_hosts):
    hosts = ssh_hosts.write_hosts(project.scratch, ["node1 1"], workdir=project.scratch / "work", storage="staged")
    project.write("source", "x" * 2048)
    project.workflow('task("default", file("copy", "source", "cp source copy"))')
    run = project.run("-j", hosts)
    assert re.search(r"^[\d.]+K copied between hosts$", project.run("--status").out, re.MULTILINE)
    (project / "copy").unlink()
    subprocess.run(["bash", "-c", json.loads(project.run("--log", "copy", "--json").out)["repeat"]], check=True)
    assert project.read("copy") == project.read("source")
    assert undocumented(run.events()) == set()


def test_a_makefile_is_given_no_false_total_while_it_runs_and_keeps_its_last_words(project, ssh_hosts):
    ssh_hosts.write_hosts(project.path, ["node1 2"])
    project.write("Makefile", f"c: b ; @echo no such header >&2; exit 4\nb: a ; @{HOLD}\na: ; @true\n")
    for flags in ([], ["-j", "hosts.yml"]):
        (project / "go").unlink(missing_ok=True)
        run = project.start(*flags)
        wait_for(lambda run=run: run.events("attempt_started", task="b"), "b to start")
        assert re.search(r"\n1(/3)? done, 1 running, \S+ so far\n", project.run("--status").out)
        project.write("go")
        assert undocumented(run.wait(status=2).events()) == set()
    assert "exit status 4\n  > no such header\n" in project.run("--status").out
