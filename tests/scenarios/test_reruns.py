"""When a file task runs, and the reason that is given."""

import os

import pytest

from tests.scenarios.rerunning import CHAIN, SMALL_LIMIT, chain, forget, set_time, snapshot, until

BRANCHES = """
    # Two branches that meet.
    file("all", ["a2", "b2"], "cat {input} > {output}")
    file("a1", ["x", "y"], "cat {input} > {output}; echo {params.k} >> {output}", params={"k": 1, "j": 1}, mem="1M")
    file("b1", "z", "cp {input} {output}", env={"MODE": "fast"}, setup="true")
    rule("{branch}2", "{branch}1", "cp {input} {output}")
"""


@pytest.fixture
def built(project):
    project.workflow(BRANCHES)
    for name in "xyz":
        project.write(name, name + "\n")
    assert project.run().ran == ["a1", "a2", "all", "b1", "b2"]
    return project


@pytest.mark.parametrize(
    "old, new, first, reason, ran",
    [
        ('"k": 1', '"k": 2', "a1", "params.k changed", ["a1", "a2", "all"]),
        ('["x", "y"]', '["x"]', "a1", "its input y was removed", ["a1", "a2", "all"]),
        ('["x", "y"]', '["x", "y", "z"]', "a1", "its input z was added", ["a1", "a2", "all"]),
        ('["x", "y"]', '["y", "x"]', "a1", "the order of its inputs changed", ["a1", "a2", "all"]),
        ('"z", "cp {input}', '"z", "rev {input} x >', "b1", "its command changed", ["all", "b1", "b2"]),
        ("fast", "slow", "b1", "env.MODE changed", ["b1"]),
        ('"true"', '":"', "b1", "its setup changed", ["b1"]),
    ],
)
def test_an_edit_reruns_what_depends_on_it_and_says_why(built, old, new, first, reason, ran):
    built.edit(old, new)
    middle = first[0] + "2"
    assert built.run("-n").reasons == {
        first: reason,
        middle: f"its input {first} will be remade",
        "all": f"its input {middle} will be remade",
    }
    run = built.run()
    assert run.ran == ran
    assert run.events("attempt_started")[0]["reason"] == reason
    assert built.run().ran == []


def test_an_older_file_swapped_in_reruns_its_readers(built):
    built.write("z", "Z\n")
    set_time(built, 1000, "z")
    assert built.run("-n").reasons["b1"] == "its input z changed"
    assert built.run().ran == ["all", "b1", "b2"]


@pytest.mark.parametrize("settings, ran", [("", ["b1"]), ("hash_limit: 1\n", ["all", "b1", "b2"])])
def test_a_deleted_middle_file_is_remade_and_its_readers_too_if_it_is_large(built, settings, ran):
    built.write("pwflow.yml", settings)
    (built / "b1").unlink()
    assert built.run("-n").reasons["b1"] == "it is missing"
    assert built.run().ran == ran


def test_comments_resources_hosts_and_a_touch_rerun_nothing(built):
    built.edit("# Two", "\n\n# Some")
    built.edit('mem="1M"', 'mem="2M", cores=2, retry=3, timeout="1h", priority=2')
    built.write("hosts.yml", "hosts: [localhost 2]\n")
    set_time(built, 2e9, "x", "a1")
    assert built.run("-n").reasons == {}
    assert built.run("-j", "hosts.yml").ran == []


def test_placeholders_for_resources_and_private_paths_are_compared_unexpanded(project):
    project.workflow('file("o", "i", "echo {cores} {mem_mb} {input_list} > {output}", cores=1, mem="1M", atomic=True)')
    project.write("i")
    project.run("-j2")
    project.edit('cores=1, mem="1M"', 'cores=2, mem="3M"')
    assert project.run("-j2").ran == []


def test_moving_the_project_reruns_nothing(project):
    project.workflow(f"""
        import os
        HERE = os.getcwd()
        file("end", HERE + "/mid", f"cat {{HERE}}/mid > {{{{output}}}} # {project.path}-refs", params={{"at": HERE}})
        file(HERE + "/mid", "src", lambda t: sh(["cp", HERE + "/src", t.output]), env={{"AT": HERE + "/bin"}})
    """)
    project.write("src", "text")
    assert project.run().ran == ["end", "mid"]
    project.path = project.path.rename(project.path.with_name("moved"))
    assert project.run().ran == []


def test_a_small_input_that_comes_out_the_same_ends_the_rebuild(project):
    chain(project)
    project.write("src", "one\nthree\n")
    assert project.run().ran == ["mid"]
    project.write("src", "four\n")
    assert project.run().ran == ["end", "mid"]


@pytest.mark.parametrize("touched", ["src", "mid"])
def test_a_large_file_counts_as_changed_once_its_mtime_differs(project, touched):
    ran = ["end", "mid"]
    project.write("pwflow.yml", "hash_limit: 0\n")
    chain(project)
    set_time(project, 1000, touched)
    assert sorted(project.run("-n").reasons) == ran
    assert project.run().ran == ran
    assert project.run().ran == []


def test_an_empty_output_counts_as_changed_whenever_its_task_ran(project):
    chain(project, CHAIN.replace("head -n1 {input} >", "touch -d 2001-01-01"))
    project.write("src", "other")
    assert project.run().ran == ["end", "mid"]
    assert project.run().ran == []


def test_an_altered_output_is_remade_and_the_edit_is_kept(project):
    chain(project)
    project.write("mid", "ONE\n")
    assert project.run("-n").reasons["mid"] == "its output mid was altered"
    run = project.run()
    assert run.ran == ["mid"]
    assert (project.read("mid"), project.read("mid._old_")) == ("one\n", "ONE\n")
    assert "kept as mid._old_" in run.err


def test_a_failed_attempt_is_redone_even_if_its_cause_is_taken_back(project):
    chain(project)
    project.edit("head -n1 {input} > {output}", "head -n1 {input} > {output}; false")
    project.run("--failed-target", "leave", status=2)
    project.edit("; false", "")
    assert project.run("-n").reasons["mid"] == "its last attempt did not finish"
    assert project.run().ran == ["mid"]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "ssh"])
def test_outputs_dated_by_any_clock_are_up_to_date(project, request, remote):
    """A host whose clock is wrong shows only in the mtimes that it writes."""
    hosts = ["-j", request.getfixturevalue("ssh_hosts").write_hosts(project.scratch)] if remote else []
    project.write("pwflow.yml", SMALL_LIMIT)
    project.write("src", "text")
    project.workflow(f"""
        def on(host):
            return dict(allow=host) if {remote} else dict()
        file("behind", "ahead", "seq 100 > {{output}}; touch -d 1999-01-01 {{output}}", **on("node1"))
        file("ahead", "old", "seq 100 > {{output}}; touch -d '+10 years' {{output}}", **on("node2"))
        file("old", "src", "seq 100 > {{output}}; touch -d @0 {{output}}", **on("node3"))
    """)
    assert project.run(*hosts).ran == ["ahead", "behind", "old"]
    assert project.run(*hosts).ran == []
    project.write("src", "other")
    assert project.run(*hosts).ran == ["ahead", "behind", "old"]


@pytest.mark.parametrize("edited", ["src", "mid"])
@pytest.mark.parametrize("output", ["end", "end/"])
def test_an_input_edited_while_its_task_runs_reruns_it_in_the_same_run(project, edited, output):
    written = "end/file" if output == "end/" else "end"
    project.workflow(f"""
        file({output!r}, ["src", "mid"], "touch began; {until("go")}; cat {{input}} > {written}")
        file("mid", run="echo made > {{output}}")
    """)
    project.write("src", "before\n")
    run = project.start()
    project.await_file("began")
    project.write(edited, "edited\n")
    edit_time = (project / edited).stat().st_mtime_ns
    while project.write("clock").stat().st_mtime_ns == edit_time:
        project.write("clock", "tick")
    project.write("go")
    assert f"{edited} changed during the run" in run.wait().err
    assert project.read(written) == project.read("src") + "made\n"
    assert project.run().ran == []


@pytest.mark.parametrize("declare, outputs", [("file", '["x.a", "x.b"]'), ("rule", '["{n}.a", "{n}.b"]')])
def test_a_command_with_two_outputs_runs_once(project, declare, outputs):
    project.workflow(f"""
        task("default", [file(f"from-{{e}}", f"x.{{e}}", "cp {{input}} {{output}}") for e in "ba"])
        {declare}({outputs}, run="echo ran >> log; echo a > {{output[0]}}; echo b > {{output[1]}}")
    """)
    assert project.run("-j4").ran == ["from-a", "from-b", "x.a"]
    (project / "x.b").unlink()
    assert project.run("-n").reasons["x.a"] == "its output x.b is missing"
    assert project.run("-j4").ran == ["x.a"]
    assert project.read("log") == "ran\nran\n"
    assert project.files() == ["from-a", "from-b", "log", "x.a", "x.b"]


def test_a_new_row_of_a_sample_sheet_runs_that_sample_and_the_gather(project):
    project.workflow("""
        import csv
        ROWS = {row["id"]: row for row in csv.DictReader(open("sheet.csv"))}
        file("all", expand("{id}.py.out", id=ROWS), "cat {input} > {output}")
        rule("{id}.sh.out", run="echo {params.dose} > {output}", params=lambda w: ROWS[w.id])

        @rule("{id}.py.out", "{id}.sh.out", params=lambda w: {"dose": int(ROWS[w.id]["dose"])})
        def double(t):
            open(t.output, "w").write(f"{t.params.dose * 2} ")
    """)
    project.write("sheet.csv", "id,dose\na,1\nc,3\n")
    project.run()
    project.edit("c,3", "b,2\nc,3", "sheet.csv")
    assert project.run().ran == ["all", "b.py.out", "b.sh.out"]
    project.edit("c,3", "c,4", "sheet.csv")
    assert project.run().ran == ["all", "c.py.out", "c.sh.out"]
    assert project.read("all") == "2 4 8 "


@pytest.mark.parametrize("mid_time, ran", [(100, []), (200, []), (50, ["end", "mid"]), (400, ["end"])])
def test_with_no_record_outputs_no_older_than_their_inputs_are_adopted(project, mid_time, ran):
    project.workflow(CHAIN)
    for name, seconds in {"src": 100, "mid": mid_time, "end": 300}.items():
        project.write(name, "by hand\n")
        set_time(project, seconds, name)
    assert sorted(project.run("-n").reasons) == ran
    assert project.run().ran == ran
    project.edit("cat", "tac")
    assert project.run().ran == ["end"]


def test_losing_the_state_folder_costs_no_work(built):
    forget(built)
    assert built.run().ran == []


PYTHON = """
    import helper
    FACTOR = 2
    UNUSED = 1

    def scale(n):
        return n * FACTOR

    @file("out")
    def make(t):
        # Scale it.
        open(t.output, "w").write(str(scale(helper.base())))
"""


@pytest.mark.parametrize(
    "name, old, new, part",
    [
        ("Workflowfile", "str(", "repr(", "its code"),
        ("Workflowfile", "FACTOR = 2", "FACTOR = 3", "FACTOR"),
        ("Workflowfile", "n * FACTOR", "n + FACTOR", "scale"),
        ("helper.py", "21", "210", "helper"),
        ("Workflowfile", "# Scale it.", "# Other words,\n\n    # on more lines.", None),
        ("Workflowfile", "UNUSED = 1", "\n\nUNUSED = 2", None),
        ("helper.py", "def base", "# A comment.\ndef base", None),
    ],
)
def test_a_python_action_changes_with_its_code_and_what_it_uses(project, name, old, new, part):
    project.workflow(PYTHON)
    project.write("helper.py", "def base():\n    return 21\n")
    project.run()
    project.edit(old, new, name)
    reasons = project.run("-n").reasons
    assert part in reasons["out"] if part else reasons == {}
    assert project.run().ran == ["out"] * bool(part)


def test_a_value_that_cannot_be_compared_is_refused(project):
    project.workflow("""
        TABLE = open("Workflowfile")
        file("out", run=lambda t: print(TABLE, file=open(t.output, "w")))
    """)
    err = project.run(status=2).err  # nor can an open file be sent to a host
    assert "Workflowfile:2: this action uses TABLE, which cannot be compared" in err and "inside the action" in err


def test_a_param_that_cannot_be_compared_is_refused(project):
    project.workflow('file("out", run="touch {output}", params={"rows": (row for row in [1])})')
    assert "params.rows cannot be compared between runs" in project.run(status=2).err


def test_after_orders_tasks_and_tracks_nothing(project):
    project.workflow("""
        file("out", run="cat first log > {output}; echo {input} >> {output}", after=["first", "note"])
        file("first", run="echo 1 > {output}")
        task("note", run="echo noted > log")
    """)
    project.run("-j4")
    assert project.read("out") == "1\nnoted\n\n"
    project.edit("echo 1", "echo 2")
    assert sorted(project.run("-n").reasons) == ["first", "note"]
    assert project.run().ran == ["first", "note"]


def test_a_named_task_as_the_input_of_a_file_stands_for_its_own_inputs(project):
    project.workflow("""
        file("out", "checked", "cat {input} > {output}")
        task("checked", ["a", "b"], "test -s a")
    """)
    project.write("a", "a"), project.write("b", "b")
    assert project.run().started == ["checked", "out"]
    assert project.read("out") == "ab"
    assert project.run().ran == ["checked"]
    project.write("b", "B")
    assert project.run("-n").reasons == {"checked": "it is a named task", "out": "its input b changed"}
    assert project.run().ran == ["checked", "out"]


def test_a_directory_as_input_covers_every_file_under_it(project):
    project.workflow('file("out", "data", "ls -R {input} > {output}")')
    project.write("data/deep/a", "1")
    project.run()
    set_time(project, 5, "data/deep/a")
    assert project.run().ran == []
    for change in (
        lambda: project.write("data/deep/a", "2"),
        lambda: project.write("data/b"),
        lambda: os.rename(project / "data/b", project / "data/c"),
        (project / "data/c").unlink,
    ):
        change()
        assert project.run().ran == ["out"]
    assert project.run("-n", "-W", "data/deep/a").reasons == {"out": "its input data is taken as changed"}


def test_a_dry_run_lists_what_the_run_then_does_and_changes_nothing(project):
    project.workflow(BRANCHES.replace('"all"', '"deep/all"').replace('mem="1M"', "temp=True"))
    for name in "xyz":
        project.write(name, name)
    for _ in range(2):
        before = snapshot(project)
        dry = project.run("-n")
        project.run("-q", status=1), project.run("--why", "a2"), project.run("-n", "--clean"), project.run("-nt")
        assert snapshot(project) == before
        assert "    cp a1 a2\n" in dry.out
        assert sorted(dry.reasons) == project.run().ran != []
        project.write("x", "other")
