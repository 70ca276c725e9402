"""What tasks write without declaring it is told apart from what the user edits."""

import shutil
import sys

import pytest

from tests.scenarios.rerunning import until

SCRIPTS = {
    "append.py": "import sys; open(sys.argv[1], 'a').write('row\\n')",
    "write.py": "import sys; open(sys.argv[1], 'w').write('x')",
    "dated.py": "import glob, os, time; os.makedirs(d := f'runs/{time.time_ns()}'); open(d + '/best.pt', 'w')\n"
    "print(glob.glob('runs/*/best.pt'))",
}


@pytest.mark.parametrize(
    "command",
    [
        "seq 4 | split -l 2 - {s}_part_; cat {s}_part_*",
        "PYTHON dated.py",
        "mkdir -p tmp; date > tmp/$RANDOM.txt; cat tmp/*.txt",
        "rm -rf {s}; mkdir {s}; cp write.py {s}/$(date +%N).txt; cat {s}/*",
        "mkdir -p tmp; date > $(mktemp -p tmp); cat tmp/*",
        "PYTHON append.py metrics.csv",
        "PYTHON write.py scratch_{s}.txt; cat scratch_{s}.txt",
        "echo {s} > shared.txt; cat shared.txt",
    ],
)
def test_what_a_task_writes_reruns_nothing(project, command):
    command = command.replace("PYTHON", sys.executable)
    project.workflow(f'rule("{{s}}.done", run="echo {{s}} >> ran; {command}; touch {{output}}")')
    for name, text in (SCRIPTS | {"metrics.csv": "header\n"}).items():
        project.write(name, text)
    for targets in (["a.done"], ["b.done"], ["a.done", "b.done"]):
        project.run(*targets)
    assert project.read("ran") == "a\nb\n"


@pytest.mark.parametrize("prepare", ["touch settings.txt", "[ -e settings.txt ] || echo default > settings.txt"])
def test_a_hand_edit_to_a_file_that_the_command_may_write_reruns_it(project, prepare):
    project.workflow(f'file("out", run="{prepare}; cat settings.txt > {{output}}")')
    project.run()
    project.write("settings.txt", "edited")
    project.run()
    assert project.read("out") == "edited"
    assert project.run().ran == []


def test_an_input_named_like_a_log_is_followed_after_an_edit_during_the_run(project):
    project.workflow(f'file("out", run="cat training_log.csv > {{output}}; touch began; {until("go")}")')
    project.write("training_log.csv", "1")
    run = project.start()
    project.await_file("began")
    project.write("training_log.csv", "12")
    project.write("go")
    run.wait()
    assert project.read("out") == "12"
    project.write("training_log.csv", "3")
    assert project.run().ran == ["out"]


def test_a_side_file_of_an_input_is_followed_and_may_be_cleaned_up(project):
    project.workflow("""
        file("out", "mid", "cat mid.stats > {output}")
        file("mid", "in", "echo same > {output}; cp {input} mid.stats")
    """)
    for text in ("one", "two"):
        project.write("in", text)
        project.run()
        assert project.read("out") == text
    (project / "mid.stats").unlink()
    assert project.run().ran == []


def test_an_index_that_a_reader_leaves_in_a_directory_adds_no_pass(project):
    project.workflow("""
        file("out", "ref/a.fa", "touch {input}.fai; cp {input} {output}")
        file("ref/", run="echo A > {output}/a.fa")
    """)
    assert "during the run" not in project.run().err


def test_an_action_that_moves_an_undeclared_source_into_a_temp_does_not_lose_it(project):
    project.workflow("""
        import os
        file("out", "moved", "wc -l < {input} > {output}")
        file("moved", run=lambda t: os.rename("source", t.output), temp=True)
    """)
    project.write("source", "precious")
    project.run()
    assert project.read("moved") == "precious"


@pytest.mark.parametrize("index", ["cp {output} {output}.bai", "sort -o {output}.bai {output}", "cp in x.bam.bai"])
@pytest.mark.parametrize("name", ["{input}.bai", "x.bam.bai"])
def test_a_deleted_side_file_is_made_again_for_its_reader(project, index, name):
    project.write("in", "text\n")
    project.workflow(f"""
        file("out", "x.bam", "cat {name} > {{output}}")
        file("x.bam", "in", "cp {{input}} {{output}}; {index}")
    """)
    project.run()
    (project / "x.bam.bai").unlink()
    project.run()
    (project / "out").unlink()
    project.run()
    assert project.read("out") == "text\n"
    assert project.run().ran == []


def test_a_shared_log_is_still_known_after_the_outputs_were_adopted(project):
    project.write("source")
    project.workflow("""
        first = file("a", "source", "touch {output}; awk -v to=notes.txt 'BEGIN { print 1 >> to }'")
        task("default", file("b", [], "touch {output}; echo 2 >> notes.txt", after=first))
    """)
    project.run()
    shutil.rmtree(project / ".pwflow")
    assert project.run().ran == []
    project.write("notes.txt", "more")
    (project / "source").touch()
    assert project.run("a").ran == []
