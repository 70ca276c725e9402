"""Several runs in one folder: tasks go side by side or run once, and no run changes a file under another."""

import shutil
import signal

import pytest

from tests.scenarios.harm import QUICK, WHOLE, await_writer, kill_together, slow_workflow, stale_folders, writers
from tests.testbed.waiting import wait_for

GATED = """
def gated(name, then):
    return f"echo {name} >> trace; touch {name}.began; until [ -e {name}.go ]; do sleep 0.05; done; {then}"
"""


def workflow(project, text, *opened):
    project.workflow(text)
    project.write("Workflowfile", GATED + project.read("Workflowfile"))
    for name in opened:
        project.write(name + ".go")


def traced(project):
    return sorted(project.read("trace").split())


def await_wait(run, task):
    wait_for(lambda: f"{task} waits, since another pwflow" in run.err, f"{task} to wait", timeout=60)


DIAMOND = """
    file("base", [], gated("base", "echo %s > {output}" % param("word", "one")), temp=param("temp", False))
    for name in "ab":
        file(name, "base", gated(name, "cat {input} > {output}"))
"""


@pytest.mark.parametrize("where", ["one machine", "two machines"])
def test_a_shared_task_runs_once_and_the_others_side_by_side(project, request, where):
    prefixes = [(), ()]
    if where == "two machines":
        prefixes = list(map(request.getfixturevalue("netns_hosts").prefix, ("node1", "node2")))
    workflow(project, DIAMOND)
    first = project.start("a", prefix=prefixes[0])
    project.await_file("base.began")
    second = project.start("b", prefix=prefixes[1])
    await_wait(second, "base")
    assert project.logs()[0].stem in second.err
    project.write("base.go")
    project.await_file("a.began")
    project.await_file("b.began")
    project.write("b.go")
    second.wait()
    project.write("a.go")
    first.wait()
    assert (traced(project), project.read("a"), project.read("b")) == (["a", "b", "base"], "one\n", "one\n")
    assert project.run("a", "b").started == []
    assert stale_folders(project) == [] and not (project / ".pwflow/needs").exists()


def test_an_array_of_runs_makes_each_file_once(project):
    project.workflow("""
        rule("link/{n}", lambda w: [f"link/{int(w.n) - 1}"] if w.n != "0" else [],
             "echo link{n} >> trace; touch {output}")
        rule("part/{n}", "link/30", "echo part{n} >> trace; echo {n} > {output}", temp=True)
        rule("sum/{n}", lambda w: [f"part/{n}" for n in range(int(w.n), int(w.n) + 40)], "cat {input} > {output}")
    """)
    runs = [project.start("-j2", "--keep-runs", 2, f"sum/{5 * n}") for n in range(4)]
    for n, run in enumerate(runs):
        run.wait()
        assert project.read(f"sum/{5 * n}").split() == [str(part) for part in range(5 * n, 5 * n + 40)]
    links = [name for name in traced(project) if "link" in name]
    assert len(links) == len(set(links)) == 31
    assert not list(project.path.glob("part/*"))
    assert project.run(*(f"sum/{5 * n}" for n in range(4))).started == []


def test_a_run_that_would_make_an_output_in_another_way_is_refused_with_the_others_name(project):
    workflow(project, DIAMOND, "base")
    first = project.start("a")
    project.await_file("a.began")
    for flags in ((), ("--detach",)):
        refusal = project.run("b", "word=two", *flags, status=2).err
        assert "makes base with another action" in refusal and project.logs()[0].stem in refusal
    project.write("a.go")
    first.wait()
    assert project.read("a") == "one\n"


def test_a_run_that_finds_such_an_output_only_later_is_refused_then(project):
    workflow(project, DIAMOND, "base")
    late = 'task("late", later(file("list", run="touch {output}"), lambda: ["base"]))\n'
    project.write("Workflowfile", project.read("Workflowfile") + late)
    first = project.start("a")
    project.await_file("a.began")
    assert "makes base with another action" in project.run("late", "word=two", status=2).err
    project.write("a.go")
    first.wait()
    assert project.read("base") == project.read("a") == "one\n"


def test_an_output_is_not_redone_while_another_run_counts_on_it(project):
    workflow(project, DIAMOND, "base")
    first = project.start("a")
    project.await_file("a.began")
    second = project.start("--force", "base")
    await_wait(second, "base")
    assert traced(project) == ["a", "base"]
    project.write("a.go")
    first.wait()
    second.wait()
    assert traced(project) == ["a", "base", "base"]


def test_runs_that_would_wait_for_each_other_do_not_hang(project):
    workflow(
        project,
        """
        for name in "xy":
            file("before-" + name, [], gated(name, "touch {output}"))
            file(name, "before-" + name, "echo $WORD > {output}")
        task("xy", ["x", "y"], run=gated("end", ":"))
        """,
    )
    one = project.start("-j4", "xy", env={"WORD": "one"})
    project.await_file("x.began")
    project.await_file("y.began")
    two = project.start("-j4", "xy", env={"WORD": "two"})
    await_wait(two, "before-y")
    for name in ("x", "y", "end"):
        project.write(name + ".go")
    statuses = sorted(run.wait(None).status for run in (one, two))
    assert statuses in ([0, 0], [0, 2])
    assert project.read("x") == project.read("y")


def test_the_last_run_that_needs_a_temp_deletes_it_and_clean_is_refused(project):
    workflow(project, DIAMOND, "base", "b")
    first = project.start("a", "temp=1")
    project.await_file("a.began")
    project.run("b", "temp=1")
    assert "another pwflow is running" in project.run("--clean", "b", "temp=1", status=2).err
    assert (project / "base").exists()
    project.write("a.go")
    first.wait()
    assert (traced(project), project.read("a")) == (["a", "b", "base"], "one\n")
    assert not (project / "base").exists()


def test_no_temp_is_left_for_a_run_that_has_died_on_another_machine(project, netns_hosts):
    workflow(project, DIAMOND, "base", "b")
    first = project.start("a", "temp=1", "--heartbeat", 2, prefix=netns_hosts.prefix("node1"))
    project.await_file("a.began")
    project.run("b", "temp=1")
    assert (project / "base").exists()
    netns_hosts.kill("node1")
    first.wait(None)
    project.run("b", "temp=1")
    assert not (project / "base").exists()


def test_a_temp_stays_if_an_output_of_another_run_links_to_it(project):
    workflow(
        project,
        """
        file("early", [], "echo early > {output}", temp=True)
        file("base", "early", "echo one > {output}", temp=True)
        file("a", "base", gated("a", "cp {input} {output}"))
        file("b", "base", "ln -s {input} {output}")
        """,
    )
    first = project.start("a")
    project.await_file("a.began")
    project.run("b")
    project.write("a.go")
    first.wait()
    assert project.read("b") == "one\n"
    assert "b links to it" in first.err


def test_a_result_that_one_run_left_in_the_cache_and_another_fetched_serves_both(project):
    workflow(
        project,
        """
        file("base", [], "echo one > {output}")
        file("top", "base", "cat {input} {input} > {output}")
        file("slow", [], gated("slow", "touch {output}"), cache=False)
        file("a", ["base", "slow"], "cat {input} > {output}", cache=False)
        file("b", "base", gated("b", "cat {input} > {output}"), cache=False)
        """,
    )
    cache = ("--cache", project.scratch / "cache")
    project.run("top", *cache)
    (project / "base").unlink()
    (project / "top").unlink()
    shutil.rmtree(project / ".pwflow")
    project.run("top", *cache)
    assert not (project / "base").exists()
    first = project.start("-j2", "a", *cache)
    project.await_file("slow.began")
    second = project.start("b", *cache)
    project.await_file("b.began")
    project.write("slow.go")
    first.wait()
    project.write("b.go")
    second.wait()
    assert project.read("a") == project.read("b") == "one\n"


def test_wait_reports_the_run_that_ended_last(project):
    workflow(project, 'file("a", [], gated("a", "exit 3"))\nfile("b", [], "touch {output}")')
    project.run("--detach", "a")
    project.await_file("a.began")
    project.run("b")
    project.write("a.go")
    project.await_no_processes()
    assert "exit status 3" in project.run("--wait", status=2).err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_waiting_run_does_the_task_itself_if_the_other_is_stopped(project, number):
    slow_workflow(project)
    first = project.start(*QUICK)
    await_writer(project)
    second = project.start(*QUICK)
    await_wait(second, "out")
    first.process.send_signal(number)
    await_writer(project, 2)
    project.write("go")
    second.wait()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2)


def test_a_waiting_run_does_the_task_itself_if_the_other_has_lost_it_for_good(project, netns_hosts):
    slow_workflow(project, properties="deny='node3'")
    project.append("file('other', [], 'until [ -e end ]; do sleep 0.05; done; touch {output}', allow='node3')")
    hosts_file = netns_hosts.write_hosts(project.scratch, ["node1 1", "node2 1", "node3 1"])
    first = project.start("-j", hosts_file, "-k", *QUICK, "out", "other", prefix=netns_hosts.prefix())
    netns_hosts.kill(await_writer(project))
    host = await_writer(project, 2)
    second = project.start(*QUICK, "out")
    await_wait(second, "out")
    netns_hosts.kill(host)
    await_writer(project, 3)
    project.write("go")
    second.wait()
    project.write("end")
    assert "it may be what brings them down" in first.wait(2).err
    assert (project.read("out"), len(writers(project))) == (WHOLE, 3)


def test_a_suspended_run_that_shares_the_folder_can_be_killed_and_taken_over(project):
    workflow(project, DIAMOND, "base", "b")
    first = project.start("a")
    project.await_file("a.began")
    first.process.send_signal(signal.SIGSTOP)
    second = project.start("b")
    wait_for(lambda: f"pid {first.process.pid}" in second.err, "it to name whom it waits for")
    kill_together([process for process in project.processes() if process.pid == first.process.pid])
    first.wait(None)
    second.wait()
    assert project.read("b") == "one\n"


def test_a_task_that_asks_pwflow_for_its_own_output_fails_instead_of_hanging(project):
    project.workflow("import sys\nfile('out', [], sys.argv[0] + ' out')")
    assert "is making it, and waits for this run" in project.run(status=2).err


def test_a_make_keeps_an_intermediate_file_that_another_may_need(project):
    gate = "touch $@.began; until [ -e $@.go ]; do sleep 0.05; done"
    project.write("Makefile", f".INTERMEDIATE: base\na b: base\n\t{gate}; cp base $@\nbase:\n\techo one > $@\n")
    runs = []
    for name in "ab":
        runs.append(project.start(name))
        project.await_file(name + ".began")
    for name, run in zip("ab", runs, strict=True):
        project.write(name + ".go")
        run.wait()
    assert project.read("b") == "one\n"


def test_makes_on_a_cluster_share_a_folder(project):
    gate = "echo $@ >> trace; touch $@.began; until [ -e $@.go ]; do sleep 0.05; done; touch $@"
    project.write("Makefile", f"a b: base\n\t@{gate}\nbase:\n\t@{gate}\n")
    project.write("hosts.yml", "hosts:\n  - {name: localhost, cores: 2}\n")
    runs = [project.start("-j", "hosts.yml", "a")]
    project.await_file("base.began")
    runs.append(project.start("-j", "hosts.yml", "b"))
    wait_for(lambda: "waiting" in runs[1].err.lower(), "the second make to wait")
    project.write("base.go")
    for name in "ab":
        project.await_file(name + ".began")
    for name, run in zip("ab", runs, strict=True):
        project.write(name + ".go")
        run.wait()
    assert traced(project) == ["a", "b", "base"]
