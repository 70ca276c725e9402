"""Staged storage on hosts that cannot see the master's folder, when nothing breaks."""

import os
import shutil
from collections import Counter

import pytest

from tests.checkout import CHECKOUT
from tests.project import PWFLOW
from tests.testbed.needs import need_variant_calling
from tests.testbed.waiting import wait_for

EXAMPLE = CHECKOUT / "examples/variant-calling"


def journeys(run):
    """How often each file went from where to where. The master is ''."""
    return Counter(
        (path, event["source"], event["target"]) for event in run.events("staged") for path in event["paths"]
    )


def test_the_variant_calling_example(apart):
    data = need_variant_calling()
    for folder in ("reads", "reference"):
        shutil.copytree(data / folder, apart.path.parent / "data" / folder)
    shutil.copy(EXAMPLE / "Workflowfile", apart.path)
    run = apart.run(f"data={apart.outside}/data")
    assert sum(not line.startswith("#") for line in apart.read("calls.vcf").splitlines()) == 88
    assert {event["host"] for event in run.events("attempt_ended")} == set(apart.hosts.names)
    assert not any(apart.hosts.run(host, "find", apart.hosts.scratch, "-type", "f") for host in apart.hosts.names)
    assert apart.run(f"data={apart.outside}/data").started == []


def test_inputs_go_once_to_each_host_and_only_temps_stay_away(apart, python38):
    apart.use(["node1", "node2"], cores=2, python=python38)
    apart.write("run.sh", '#!/bin/sh\ncat "$@"\n').chmod(0o750)
    odd = "odd ' $(x)\n\udcff"
    apart.write(odd, "source\n").chmod(0o440)
    apart.workflow(f"""
        file("t", {odd!r}, "stat -c %a {{input}} run.sh > {{output}}", needs="run.sh", temp=True, allow="node1")
        file("near", "t", "./run.sh {{input}} > {{output}}; chmod 604 {{output}}", needs="run.sh", allow="node1")
        rule("far/{{n}}", ["t", "near"], "./run.sh {{input}} > {{output}}", needs="run.sh", allow="node2")
        far = expand("far/{{n}}", n=range(4))
        file("last", far, "until ! [ -e t ]; do sleep 0.02; done; touch last", allow="node2")
        task("default", "last")
    """)
    run = apart.run()
    assert apart.read("far/3") == "440\n750\n" * 2
    assert (apart / "near").stat().st_mode & 0o777 == 0o604
    results = ["far/0", "far/1", "far/2", "far/3", "last"]
    assert journeys(run) == Counter(
        [(odd, "", "node1"), ("run.sh", "", "node1"), ("run.sh", "", "node2"), ("t", "node1", "node2")]
        + [("near", "node1", ""), ("near", "", "node2"), *((path, "node2", "") for path in results)]
    )
    assert apart.files() == [*results, "near", odd, "run.sh"]
    assert apart.leftovers() == []
    [near] = run.events("attempt_started", task="near")
    assert near["local_bytes"] == near["input_bytes"] > 0


def test_reruns_previews_and_cleaning_are_as_in_a_shared_folder(apart):
    apart.write("in", "1")
    apart.workflow("""
        task("default", "out")
        file("t", "in", "cat in in > t", temp=True)
        file("big", "t", "cat t > big; head -c 2000000 /dev/zero >> big")
        file("out", "big", "head -c 2 big > out")
    """)
    apart.write("out", "the user's")
    os.utime(apart / "out", (1, 1))
    assert apart.run().ran == ["big", "out", "t"]
    assert (apart.read("out"), apart.read("out._old_")) == ("11", "the user's")
    apart.run("-q")
    apart.write("in", "2")
    assert sorted(apart.run("-n").reasons) == apart.run().ran == ["big", "out", "t"]
    assert (apart.read("out"), apart.files()) == ("22", ["big", "in", "out", "out._old_"])
    assert apart.run("t").ran == ["t"]
    assert apart.read("t") == "22"
    apart.run("--clean")
    assert apart.files() == ["in", "out._old_"]


def test_directories_links_and_python_actions(apart):
    apart.write("helpers/__init__.py")
    apart.write("helpers/maths.py", "def twice(text): return text * 2\n")
    apart.write("source/deep/x", "x")
    apart.workflow("""
        import os
        task("default", ["one", "all", "linked", "from_temp"])

        @file("d/", "source/", allow="node1")
        def make(t):
            from helpers.maths import twice
            os.makedirs("d/sub/empty")
            with open("d/sub/a", "w") as out:
                out.write(twice(open("source/deep/x").read()))
            os.symlink("sub/a", "d/inner")
            os.symlink(os.path.abspath("source/deep/x"), "d/outer")
            os.chmod("d/sub", 0o550)

        file("one", "d/sub/a", "cat {input} > {output}; ! [ -e d/inner ]", allow="node2")
        file("all", "d/", "cat d/inner d/outer > {output}; test -d d/sub/empty", allow="node3")
        file("linked", "one", "ln -s $PWD/one {output}", allow="node3")
        file("t/", [], "echo 1 > t/1; echo 2 > t/2", temp=True, allow="node1")
        file("from_temp", "t/2", "cat t/* > {output}", allow="node2")
    """)
    apart.run()
    assert [apart.read(name) for name in ("one", "all", "linked", "from_temp")] == ["xx", "xxx", "xx", "2\n"]
    assert [os.readlink(apart / "d/inner"), (apart / "d/outer").is_symlink()] == ["sub/a", False]
    assert (apart / "d/sub").stat().st_mode & 0o777 == 0o550
    assert apart.run().started == []
    apart.edit("* 2", "* 3", "helpers/maths.py")
    assert apart.run().ran == ["all", "d", "linked", "one"]
    assert apart.read("linked") == "xxx"
    assert not list(apart.path.glob("*._old_*"))


def test_what_the_master_reads_is_fetched_first(apart):
    (apart / "gathered").mkdir()
    apart.workflow("""
        file("names", [], "echo a b > names", temp=True, allow="node1")
        rule("part/{x}", [], "echo {x} > {output}", temp=True, allow="node2")
        parts = later("names", lambda: expand("part/{x}", x=open("names").read().split()))
        file("here", parts, "(hostname; cat {input}) > {output}", local=True)
        file("gathered/big", "here", "head -c 5000000 /dev/zero > {output}", allow="node1")
        file("count", "gathered", "ls gathered > {output}", after="gathered/big", allow="node3")
        task("default", "count")
    """)
    apart.run()
    assert (apart.read("here"), apart.read("count")) == ("head\na\nb\n", "big\n")
    assert not (apart / "part/a").exists()
    assert apart.run().started == []


def test_paths_outside_the_project(apart):
    (apart.path.parent / "above").write_text("above\n")
    apart.write("inside", "inside\n")
    apart.workflow(f"""
        inputs = ["../above", "{apart.outside}/project/inside"]
        file("{apart.outside}/results/r", inputs, "xargs cat < {{input_list}} > {{output}}", atomic=True, allow="node1")
        file("copy", "{apart.outside}/results/r", lambda t: __import__("shutil").copy(t.input, t.output), allow="node2")
        task("default", "copy")
    """)
    apart.run()
    assert (apart.path.parent / "results/r").read_text() == apart.read("copy") == "above\ninside\n"
    assert apart.run().started == []


@pytest.mark.parametrize("atomic", [True, False])
def test_side_files_come_back_and_go_with_their_output(apart, atomic):
    apart.write("out/mine", "the user's")
    apart.workflow(f"""
        task("default", ["b", "{apart.outside}/far/c"])
        write = "echo {{params.n}} | tee {{output}} {{output}}.index $(dirname {{output}})/mine; echo x >> run.log"
        given = dict(params={{"n": param("n", 1)}}, atomic={atomic}, allow="node1")
        file("out/a", [], write, temp=param("temp", False), **given)
        file("{apart.outside}/far/c", [], write, **given)
        file("b", "out/a", "perl -pe 1 $(echo {{input}}).ind'e'x > {{output}}", allow="node2")
    """)
    for number in ("1", "2"):
        apart.run("n=" + number)
        assert apart.files() == ["b", "out/a", "out/a.index", "out/mine", "out/mine._old_"]
        assert apart.read("b") == apart.read("out/mine") == apart.read("../far/c.index") == number + "\n"
    assert apart.read("out/mine._old_") == "the user's" and apart.run("n=2").started == []
    apart.run("n=3", "temp=true")
    assert apart.read("b") == "3\n" and not (apart / "out/a").exists()


def test_results_from_hosts_are_cached_and_cached_ones_sent_to_hosts(apart):
    apart.workflow("""
        file("b", "a", "cat a a.index > b; echo {params.n} >> b", params={"n": param("n", 1)}, allow="node2")
        file("a", [], "head -c 2000000 /dev/zero > a; echo index > {output}.index", allow="node1")
    """)
    cache = "--cache", apart.scratch / "cache"
    apart.run(*cache)
    apart.run("--clean")
    (apart / "a.index").unlink()
    assert apart.run(*cache).ran == [] and apart.files() == ["b"]
    assert apart.run(*cache, "n=2").ran == ["b"] and apart.read("b").endswith("index\n2\n")


def test_a_failure_leaves_its_output_and_its_checkpoint_moves_to_the_next_host(apart):
    apart.workflow("""
        file("a", [], "echo $PWFLOW_HOST >> {checkpoint}; cp {checkpoint} a; test $(wc -l < a) = 2", checkpoint="c/p")
    """)
    apart.write("a", "the user's")
    apart.use(["node1"])
    apart.run("-B", status=2)
    assert {name: apart.read(name) for name in apart.files()} == {
        "a._fail_": "node1\n",
        "a._old_": "the user's",
        "c/p": "node1\n",
    }
    apart.use([{"name": "node2", "branch": "node3"}])
    apart.run()
    assert apart.read("a") == "node1\nnode2\n"


@pytest.mark.parametrize(("policy", "files"), [("leave", ["a"]), ("delete", [])])
def test_other_choices_for_what_failed(apart, policy, files):
    apart.use(["node1"])
    apart.workflow('file("a", [], "echo half > a; false")')
    apart.run("--failed-target", policy, status=2)
    assert apart.files() == files
    assert "did not finish" in apart.run("-n").reasons["a"]


def test_the_next_input_is_sent_while_a_task_computes(apart):
    apart.use(["node1"])
    for number in range(4):
        apart.write(f"in/{number}", "x")
    apart.workflow("""
        rule("out/{n}", "in/{n}", "touch $SIGNALS/began; until [ -e $SIGNALS/go ]; do sleep 0.02; done; touch {output}")
        task("default", expand("out/{n}", n=range(4)))
    """)
    run = apart.start()
    apart.await_signal("began")
    wait_for(lambda: len(list(apart.on("node1").glob("*/files/in/?"))) == 2, "a second input")
    apart.signal("go")
    assert len(run.wait().ran) == 4


def slow_removal(project):
    """A setting for `env`."""
    (slow := project.scratch / "find").write_text(f'#!/bin/sh\nsleep 1; exec {shutil.which("find")} "$@"')
    slow.chmod(0o755)
    return f"PATH={project.scratch}:/usr/bin:/bin"


def test_an_interrupted_run_waits_for_its_work_folders_to_go(apart):
    apart.use(["node1"], python=f"env {slow_removal(apart)} python3")
    apart.workflow('file("a", [], "touch $SIGNALS/begun; sleep 600")')
    run = apart.start()
    apart.await_signal("begun")
    assert apart.leftovers()
    apart.master().terminate()
    run.wait(143)
    assert apart.leftovers() == []


def test_a_worker_that_joins_needs_only_the_ticket(apart, metis):
    apart.write("in", "1")
    apart.workflow('file("a", "in", "(cat in; hostname) > a")')
    (apart.scratch / "hosts.yml").write_text("hosts: []\nstorage: staged")
    run = apart.start("--listen", "--partition")
    wait_for((apart / ".pwflow/ticket").exists, "the ticket")
    ticket = shutil.copy(apart / ".pwflow/ticket", apart.scratch)
    # A scheduler kills what a job leaves behind, so the command has to outlast the removal of its work folder.
    variables = f"TMPDIR={apart.workdir}", slow_removal(apart)
    apart.hosts.run("node1", "env", *variables, PWFLOW, "--join", ticket, "-j1")
    assert (apart.on("node1").exists(), apart.leftovers()) == (True, [])
    assert "no host is known before the run starts" in run.wait().err
    assert apart.read("a") == "1node1\n"


def test_a_task_on_several_nodes_is_refused(apart):
    apart.workflow('file("a", [], "touch a", nodes=2)')
    assert "needs a shared file system" in apart.run(status=2).err
