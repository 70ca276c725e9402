"""Edits that size and mtime do not show, and edits that are made while a run goes on."""

import os
import shutil
import subprocess

import pytest

from tests.scenarios.rerunning import SMALL_LIMIT, until
from tests.testbed.waiting import wait_for

COPIES = """
    file("end", "mid", "cat {input} > {output}")
    file("mid", "src", "cat {input} > {output}")
"""
SIZES = pytest.mark.parametrize("size", [10, 200, 100_000], ids=["small", "read whole", "sampled"])


def build(project, size, workflow=COPIES):
    project.workflow(workflow)
    project.write("pwflow.yml", SMALL_LIMIT)
    project.write("src", "a" * size)
    project.run()


def edit_in_place(path, keep_mtime=True):
    """The third byte lies outside the sample of a large file."""
    before = path.stat()
    with path.open("r+") as file:
        file.seek(2)
        file.write("b")
    if keep_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@SIZES
def test_an_edit_to_a_source_that_keeps_size_and_mtime_is_found(project, size):
    build(project, size)
    edit_in_place(project / "src")
    project.run()
    assert project.read("end") == project.read("src")
    assert project.run().ran == []


@SIZES
def test_a_source_that_is_replaced_by_one_of_the_same_size_and_mtime_is_found(project, size):
    build(project, size)
    edit_in_place(shutil.copy2(project / "src", project / "other"))
    (project / "other").rename(project / "src")
    project.run()
    assert project.read("end") == project.read("src")


@SIZES
@pytest.mark.parametrize("keep_mtime", [True, False])
def test_an_output_that_is_altered_in_place_is_kept_aside_and_made_again(project, size, keep_mtime):
    build(project, size)
    edit_in_place(project / "mid", keep_mtime)
    assert "mid" in project.run().ran
    assert project.read("end") == project.read("mid") == "a" * size != project.read("mid._old_")


@SIZES
def test_an_edit_inside_a_directory_that_keeps_size_and_mtime_is_found(project, size):
    project.write("data/x", "a" * size)
    build(project, 1, 'file("end", "data/", "cat {input}/x > {output}")')
    edit_in_place(project / "data/x")
    project.run()
    assert project.read("end") == project.read("data/x")


@SIZES
@pytest.mark.parametrize(
    "command",
    [
        "chmod 600 src mid",
        "chmod -R u+r .",
        "ln src other",
        "mkdir new; mv * .pwflow new",
        "cp -a . ../new; mv ../new .",
    ],
)
def test_a_new_mode_link_or_place_reruns_nothing(project, size, command):
    build(project, size)
    subprocess.run(["sh", "-c", command + " 2> /dev/null"], cwd=project.path)
    if "new" in command:
        project.path /= "new"
    assert project.run().ran == []
    assert project.run().events("planned", to_check=0)


def test_large_outputs_that_are_copied_with_new_mtimes_rerun_nothing(project):
    build(project, 1, 'file("end", "mid", "cp {input} {output}"); file("mid", run="seq 10000 > {output}")')
    project.path = shutil.copytree(project.path, project.scratch / "copy", copy_function=shutil.copy)
    assert project.run().ran == []


@pytest.mark.parametrize("command", ["chmod +x src; cp src", "ln src link; rm link; cp src"])
def test_a_task_that_sets_the_mode_of_its_input_or_links_to_it_runs_once(project, command):
    build(project, 100_000, f'file("end", "src", "echo >> runs; {command} {{output}}")')
    project.run("-B")
    project.run()
    assert project.read("runs") == "\n\n"


def run_with_an_edit_put_back(project, name, copy=shutil.copy2):
    run = project.start()
    project.await_file("began")
    shutil.copy2(project / name, project.scratch / "saved")
    project.write(name, "evil")
    project.write("go")
    project.await_file("read")
    copy(project.scratch / "saved", project / name)
    project.write("on")
    run.wait()


@pytest.mark.parametrize("declared", ["[]", '"src/x"', '"src/"', 'glob("src/*")'])
@pytest.mark.parametrize("how", ["cp", "cp -p"])
def test_an_edit_that_is_put_back_while_the_task_runs_is_not_in_the_result(project, declared, how):
    project.workflow(
        f'file("end", {declared}, "touch began; {until("go")}; cat src/x > {{output}}; touch read; {until("on")}")'
    )
    for name in ["x", *map(str, range(20))]:
        project.write("src/" + name, "good")
    run_with_an_edit_put_back(project, "src/x", shutil.copy2 if how == "cp -p" else shutil.copy)
    assert project.read("end") == "good"
    assert project.run().ran == []


@pytest.mark.parametrize("declared", ['"mid"', "[]"])
@pytest.mark.parametrize(("make", "edited"), [("cp", "mid"), ("ln -s", "src")])
def test_an_output_that_is_edited_before_its_reader_starts_and_then_put_back(project, declared, make, edited):
    project.workflow(f"""
        file("end", {declared}, "cat mid > {{output}}; touch read; {until("on")}", after="gate")
        file("gate", [], "touch began; {until("go")}; touch {{output}}", after="mid")
        file("mid", "src", "{make} {{input}} {{output}}")
    """)
    project.write("src", "good")
    run_with_an_edit_put_back(project, edited)
    assert project.read("end") == "good"
    assert project.run().ran == []


@pytest.mark.parametrize("limit", ["1", "1000"])
@pytest.mark.parametrize("reader", ['"link", "cat {input}', '[], "cat mid'])
def test_an_output_that_keeps_its_size_and_mtime_through_an_edit_is_not_in_the_result(project, reader, limit):
    project.workflow(f"""
        file("end", {reader} > {{output}}", after="gate")
        file("link", "mid", "ln -s {{input}} {{output}}", temp=True, after="gate")
        file("gate", [], "touch began; {until("go")}; touch {{output}}", after="mid")
        file("mid", [], "printf good > {{output}}")
    """)
    run = project.start("--hash-limit", limit)
    project.await_file("began")
    made = (project / "mid").stat()
    wait_for(lambda: project.write("mid", "evil").stat().st_ctime_ns > made.st_ctime_ns)
    os.utime(project / "mid", ns=(made.st_atime_ns, made.st_mtime_ns))
    project.write("go")
    run.wait()
    assert project.read("end") == "good"
    assert project.run("--hash-limit", limit).ran == []


def test_an_output_in_a_long_list_that_is_edited_and_put_back_is_not_in_the_result(project):
    project.workflow(f"""
        rule("m/{{n}}", run="echo good > {{output}}")
        command = "touch began; {until("go")}; cat {{input[0]}} > {{output}}; touch read; {until("on")}"
        file("end", expand("m/{{n}}", n=range(20)), command)
    """)
    run_with_an_edit_put_back(project, "m/0")
    assert project.read("end") == "good\n"
    assert project.run().ran == []


def test_an_edit_of_a_directory_that_is_put_back_is_not_in_a_temp(project):
    project.workflow(f"""
        file("t", "src/", "touch began; {until("go")}; cat src/x > {{output}}; touch read; {until("on")}", temp=True)
        task("default", file("end", ["t", later("list", lambda: [])], "cp {{input}} {{output}}"))
    """)
    project.write("list")
    project.write("src/x", "good")
    run_with_an_edit_put_back(project, "src/x")
    assert project.read("end") == "good"


def test_a_module_that_is_edited_and_put_back_during_the_run_is_not_in_the_result(project):
    project.workflow(f"""
        file("first", run="touch began; {until("go")}; touch {{output}}")
        @file("second", "first")
        def second(t):
            import helper
            open(t.output, "w").write(helper.WORD)
        task("default", file("third", "second", "touch read; {until("on")}; cp {{input}} {{output}}"))
    """)
    project.write("helper.py", "WORD = 'good'")
    run = project.start()
    project.await_file("began")
    project.write("helper.py", "WORD = 'evil'")
    project.write("go")
    project.await_file("read")
    project.write("helper.py", "WORD = 'good'")
    project.write("on")
    run.wait()
    assert project.read("third") == "good"


EDITED_LATE = f"""
    task("setup", run="echo >> setups")
    file("early", "src", "cp {{input}} {{output}}", after="setup")
    task("default", file("late", "early", "touch began; {until("go")}; cp {{input}} {{output}}"))
"""


@pytest.mark.parametrize("ask_over, status, result", [("1h", 0, "two"), ("0", 2, "one")])
def test_a_source_that_is_edited_after_it_was_read_gets_another_pass_unless_that_is_costly(
    project, ask_over, status, result
):
    project.workflow(EDITED_LATE)
    project.write("pwflow.yml", f"ask_over: {ask_over}\n")
    project.write("src", "one")
    run = project.start()
    project.await_file("began")
    project.write("src", "two")
    project.write("go")
    assert "src changed during the run" in run.wait(status).err
    assert (project.read("late"), project.read("setups")) == (result, "\n")


def test_a_task_that_edits_its_own_input_runs_once(project):
    project.workflow('file("out", "src", "echo more >> {input}; cp {input} {output}")')
    project.write("src")
    assert [project.run().ran for _ in range(2)] == [["out"], []]
    assert project.files() == ["out", "src"]


def test_a_task_that_keeps_changing_what_another_has_read_is_an_error(project):
    project.workflow("""
        file("early", "src", "cp {input} {output}")
        task("default", file("late", "early", "date +%N > src; cp {input} {output}"))
    """)
    project.write("src")
    assert "src changed again during the run" in project.run(status=2).err


@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.parametrize("source, reruns", [("urandom", 2), ("zero", 1)])
def test_a_temp_that_is_remade_with_other_content_reruns_its_other_readers(project, size, source, reruns):
    project.write("pwflow.yml", SMALL_LIMIT)
    project.workflow(f"""
        file("shuffled", run="head -c {size} /dev/{source} > {{output}}", temp=True)
        rule("{{part}}.set", "shuffled", "echo >> {{part}}.runs; cp {{input}} {{output}}")
    """)
    project.run("train.set")
    project.run("train.set", "test.set")
    assert (project / "train.set").read_bytes() == (project / "test.set").read_bytes()
    assert project.read("train.runs") == "\n" * reruns and not (project / "shuffled").exists()
    assert project.run("train.set", "test.set").ran == []


def test_a_directory_is_followed_through_links_and_its_bytecode_and_copies_are_left_out(project):
    project.workflow('file("out", "data/", "cat data/batch/a > {output}")')
    project.write("store/a", "one")
    project.write("data/notes")
    for name, target in {"batch": "../store", "up": "..", "self": "self", "batch/back": "../data"}.items():
        (project / "data" / name).symlink_to(target)
    project.run()
    for name in ("__pycache__/x.pyc", "x._old_", "x._fail_2"):
        project.write("data/" + name)
    assert project.run().ran == []
    project.write("store/b", "two")
    assert project.run().ran == ["out"]


@pytest.mark.parametrize("removes", [False, True])
def test_a_source_that_only_later_reads_is_looked_at_again_after_the_run(project, removes):
    project.workflow(f"""
        file("out", later("pick", lambda: [open("pick").read()]),
             "cat {{input}} > {{output}}; touch began; {until("go")}")
    """)
    for name, text in {"pick": "a", "a": "first", "b": "second"}.items():
        project.write(name, text)
    run = project.start()
    project.await_file("began")
    (project / "pick").unlink() if removes else project.write("pick", "b")
    project.write("go")
    run.wait(2 if removes else 0)
    assert project.read("out") == ("first" if removes else "second")


def test_a_reader_of_a_link_to_an_altered_output_runs_again(project):
    project.workflow(f"""
        file("end", "link", "cat {{input}} > {{output}}", after="gate")
        file("gate", "link", "touch began; {until("go")}; touch {{output}}")
        file("link", "mid", "ln -s {{input}} {{output}}")
        file("mid", run="echo aaaa > {{output}}")
    """)
    run = project.start()
    project.await_file("began")
    edit_in_place(project / "mid")
    project.write("go")
    run.wait()
    assert project.read("end") == "aaaa\n"


@pytest.mark.parametrize("path", ["parts/a", "here/parts/a"])
def test_a_reader_of_a_file_that_was_altered_in_a_temp_directory_runs_again(project, path):
    (project / "here").symlink_to(".")
    project.workflow(f"""
        file("parts/", [], "echo old > {{output}}a", temp=True)
        file("gate", [], "touch began; {until("go")}; touch {{output}}", after="parts/")
        task("default", file("out", ["{path}", "gate"], "cat {{input[0]}} > {{output}}"))
    """)
    run = project.start()
    project.await_file("began")
    before = (project / "parts/a").stat()
    os.utime(project.write("parts/a", "new\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    project.write("go")
    run.wait()
    assert project.read("out") == "old\n"


def test_a_folder_whose_times_a_copy_has_set_excuses_no_later_edit(project):
    project.write("pwflow.yml", SMALL_LIMIT)
    project.workflow('file("out", "data/big", "cp {input} {output}")')
    big = project.write("data/big", "a" * 100_000)
    while (project / "data").stat().st_ctime_ns <= big.stat().st_ctime_ns:
        os.utime(project / "data", (1, 1))  # as `cp -a` does, after the files
    project.run()
    before = big.stat()
    os.utime(project.write("data/big", "a" * 3000 + "b" + "a" * 96_999), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run().ran == ["out"]
