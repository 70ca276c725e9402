"""`--simulate`, on workloads whose answers can be worked out by hand."""

import json

import psutil
import pytest

from pwflow.config.copy_table import read_table
from pwflow.errors import PwflowError
from pwflow.remote.machine import usable_cores
from pwflow.simulate.workload import read_trace
from tests.checkout import FIXTURES
from tests.testbed.needs import need
from tests.testbed.waiting import wait_for
from tests.views.browser import chromium, complaints

FAN = """
parts = [file(f"part/{n}", run="false > {output}", time=10, atomic=True, cores=2) for n in range(8)]
task("default", file("sum", parts, "exit 1", time=5))
"""


def simulate(project, *flags):
    return json.loads(project.run("--simulate", "--json", *flags).out)


def write_trace(project, tasks):
    """Each task is its name, its seconds and its parents. It makes 100 bytes, and reads those of its parents."""
    specified = [{"id": name, "parents": needs, "inputFiles": needs, "outputFiles": [name]} for name, _, needs in tasks]
    files = [{"id": name, "sizeInBytes": 100} for name, _, _ in tasks]
    runs = [{"id": name, "runtimeInSeconds": seconds} for name, seconds, _ in tasks]
    workflow = {"specification": {"tasks": specified, "files": files}, "execution": {"tasks": runs}}
    return "--from-trace", project.write("trace.json", json.dumps({"schemaVersion": "1.5", "workflow": workflow}))


@pytest.mark.parametrize(
    ("version", "tasks", "seconds", "size"),
    [("1.0", "jobs", "runtime", {"size": 0.1}), ("1.4", "tasks", "runtimeInSeconds", {"sizeInBytes": 100})],
)
def test_an_older_trace_reads_like_a_new_one(project, version, tasks, seconds, size):
    steps = [("a", 1, []), ("b", 2, []), ("c", 3, ["a", "b"])]
    entries = []
    for name, time, needs in steps:
        files = [{"name": file, "link": "output" if file == name else "input", **size} for file in (name, *needs)]
        entries.append({"name": name, seconds: time, "parents": needs, "files": files})
    workflow = {tasks: entries, "machines": [{"nodeName": "n", "cpu": {"count": 4}}]}
    old = read_trace(str(project.write("old.json", json.dumps({"schemaVersion": version, "workflow": workflow}))))
    assert old.tasks == read_trace(str(write_trace(project, steps)[1])).tasks
    assert [host.cores for host in old.hosts] == [4]


def test_cluster_sizes_are_compared_and_nothing_is_run(project):
    project.workflow(FAN)
    small, large = simulate(project, "--cluster", "1x4,4x4")
    assert [(row["makespan"], row["bound"]) for row in (small, large)] == [(45, 165 / 4), (15, 15)]
    assert (small["use"], small["slowdown"]) == (pytest.approx(165 / 180), pytest.approx(21 / 9))
    assert list(project.path.iterdir()) == [project / "Workflowfile"]
    assert simulate(project, "-j4")[0]["makespan"] == 45
    table = project.run("--simulate", "--cluster", "1x4,4x4").out.splitlines()
    assert table[2].split() == ["4x4", "critical", "15s", "1.00", "69%", "1.00", "0.00", "####"]


def test_a_slow_host_is_beaten_by_copies_of_atomic_tasks_only(project):
    project.workflow(FAN)
    flags = "--cluster", "9x2", "--slowdown", "hosts:1,100", "--policy", "none,late,small:21,small:20"
    assert [row["makespan"] for row in simulate(project, *flags, "--no-affinity", "part/0")] == [1000, 25, 10, 1000]
    project.edit("atomic=True", "atomic=False")
    assert {row["makespan"] for row in simulate(project, *flags, "part/0")} == {1000}


def test_a_remote_read_takes_its_time(project):
    trace = write_trace(project, [("a", 1, []), ("b", 1, []), ("c", 1, ["a", "b"])])
    [row] = simulate(project, *trace, "--cluster", "2x1", "--bandwidth", "50")
    assert (row["makespan"], row["remote"]) == (4, 0.5)


def test_chance_has_the_distributions_that_were_asked_for_and_a_seed_fixes_it(project):
    trace = *write_trace(project, [(f"t{n}", 10, []) for n in range(1000)]), "--cluster", "10x100"
    [slowed] = simulate(project, *trace, "--slowdown", "pareto:1,3", "--seeds", 4)
    assert slowed["slowdown"] == pytest.approx(1.5, abs=0.05)
    assert len({seed["makespan"] for seed in slowed["seeds"]}) == 4
    [again] = simulate(project, *trace, "--slowdown", "Pareto(1, 3)", "--seeds", "3-3")
    assert again["seeds"] == slowed["seeds"][2:3]
    [failing] = simulate(project, *trace, "--failure-rate", "20%", "--seeds", 4)
    assert failing["wasted"] == pytest.approx(0.125 / 1.125, abs=0.015)  # a quarter more attempts, each half as long
    [arriving] = simulate(project, *trace[:2], "--cluster", "2x4", "--arrivals", "0.6", "--seeds", 4)
    assert arriving["use"] == pytest.approx(0.6, abs=0.04)


def test_named_tasks_that_only_gather_results_do_not_join_the_parts_that_arrive(project):
    project.workflow("""
        parts = [file(f"b{n}", task(f"t{n}", file(f"a{n}", run="false", time=1)), "false", time=2) for n in range(2)]
        task("default", task("all", parts))
    """)
    [row] = simulate(project, "--cluster", "1x2", "--arrivals", 0.01, "--seeds", 1)
    assert row["makespan"] == pytest.approx(row["bound"])


def test_an_earlier_run_its_export_and_its_records_give_the_same_graph(project):
    project.workflow("""
        parts = [file(f"part/{n}", run="sleep 0.2; echo 1 > {output}") for n in range(4)]
        task("default", file("sum", task("parts", parts), "sleep 0.1; cat {input} > {output}"))
    """)
    assert "no `time` and no earlier run tells the time of 5 tasks" in project.run("--simulate").err
    seconds = {event["task"]: event["seconds"] for event in project.run("-j2").events("attempt_ended")}
    project.run("--export", "run.wf.json")
    [exported] = simulate(project, "--from-trace", "run.wf.json", "--cluster", "1x4")
    assert exported["makespan"] == pytest.approx(seconds.pop("sum") + max(seconds.values()))
    [logged], [recorded] = simulate(project, "--run", 1, "--cluster", "1x4"), simulate(project, "-j4")
    assert logged["makespan"] == pytest.approx(recorded["makespan"])
    assert logged["makespan"] > exported["makespan"]  # by the time that went into no task
    assert simulate(project, "--run", 1)[0]["cluster"] == "1x2"


def test_training_finds_that_copies_pay_on_an_idle_cluster_and_not_on_a_full_one(project):
    trace = write_trace(project, [(f"t{n}", 10, []) for n in range(1000)])
    flags = *trace, "--cluster", "8x4", "--slowdown", "pareto:1,3"
    project.run("--simulate", *flags, "--arrivals", "0.1,0.9", "--seeds", 5, "--train", "speculation.yml")
    table = read_table(str(project / "speculation.yml"))
    assert table.copies(None, 10, 0.1) > table.copies(None, 10, 0.95)
    plain, learned = simulate(project, *flags, "--arrivals", "0.1", "--seeds", 2, "--policy", "none,learned")
    assert learned["slowdown"] < 1.25 < 1.4 < plain["slowdown"]


@pytest.mark.skipif(usable_cores() < 2, reason="one core simulates in one process")
@pytest.mark.parametrize("victim", ["child", "parent"])
def test_a_killed_process_ends_the_whole_simulation(project, victim):
    project.workflow(FAN)
    run = project.start("--simulate", "--cluster", "2x2", "--failure-rate", "10%", "--seeds", 100_000)
    parent = psutil.Process(run.process.pid)
    wait_for(lambda: len(parent.children()) > 1, "the simulation to begin")
    (parent.children()[0] if victim == "child" else parent).kill()
    run.wait(2 if victim == "child" else -9, timeout=30)
    project.await_no_processes()
    assert ("has died" in run.err, "Traceback" in run.err) == (victim == "child", False)


def test_a_stored_table_is_read():
    table = read_table(str(FIXTURES / "speculation-1/speculation.yml"))
    assert (len(table.rows), table.copies(None, 11, 0.1)) == (6, 3)


def test_the_plot_opens_offline_with_a_line_for_each_policy(project):
    project.workflow(FAN)
    project.run("--simulate", "--cluster", "1x4,2x4", "--policy", "fifo,lifo+late", "--plot", "plot.html")
    with chromium(need("chromium"), need("chromedriver", apt="chromium-driver")) as browser:
        browser.get((project / "plot.html").as_uri())
        assert [item.text for item in browser.find_elements("css selector", ".legendtext")] == ["fifo", "lifo+late"]
        assert complaints(browser) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cluster 4", "--cluster: '4' is not HOSTSxCORES"),
        ("--cluster 4x2,4x1", "4x1: part/0 could not run on that cluster"),
        ("--slowdown pareto:1", "is not one of pareto:MIN,SHAPE"),
        ("--slowdown pareto:1,1", "no mean"),
        ("--failure-rate 1", "--failure-rate: '1' is not a number from 0"),
        ("--policy quick", "--policy: 'quick' is not one of"),
        ("--arrivals 0.5", "--arrivals needs parts that are independent"),
        ("--plot Workflowfile", "must end in"),
        ("--train t.yml --json", "neither --plot nor --json"),
        ("--train t.yml --slowdown pareto:1,3", "a copy needs a second host"),
        ("--train t.yml --cluster 4x4", "give --slowdown or --failure-rate"),
        ("--run 1", "there is no run '1'"),
        ("--from-trace Workflowfile", "Workflowfile:1: this is not JSON"),
    ],
)
def test_a_mistake_is_named(project, flags, message):
    project.workflow(FAN)
    assert message in project.run("--simulate", "-j2", *flags.split(), status=2).err


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([("a", 1, ["b"]), ("b", 1, ["a"])], "depends on itself"),
        ([("a", 1, ["z"])], "the task z is not among those specified"),
        ([("a", -1, [])], "the runtimeInSeconds of a is -1"),
        ([("a", None, [])], "the runtimeInSeconds of a is missing"),
        ([("a", 1, [])], "it is not known how many cores"),
    ],
)
def test_a_bad_trace_is_named(project, tasks, message):
    assert message in project.run("--simulate", *write_trace(project, tasks), status=2).err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"parents": ["a"]', '"parents": "a"', "the parents of b is 'a'"),
        ('"id": "b", "parents"', '"parents"', "the id of entry 2 in the tasks of the specification is missing"),
        ('"id": "b", "runtime', '"id": "a", "runtime', "two tasks of the execution have the id a"),
        (": 2}", ': 2, "command": {"program": ["x"]}}', r"the program of the command of b is \['x'\]"),
        (": 2}", ': 2, "coreCount": 1e308}', "the coreCount of b is 1e"),
        ('"execution": {', '"execution": {"machines": [8], ', "entry 1 in the machines of the execution is 8"),
        ('"execution"', '"other"', "has no 'execution', so the times of its tasks are not known"),
    ],
)
def test_a_bad_field_of_a_trace_is_named_with_its_owner(project, old, new, message):
    _, path = write_trace(project, [("a", 1, []), ("b", 2, ["a"])])
    project.edit(old, new, path.name)
    with pytest.raises(PwflowError, match=message):
        read_trace(str(path))
