"""After an edit, a run gives what a build from scratch gives: in its project, and elsewhere through the cache."""

import os
import shutil

import pytest

from tests.project import Project
from tests.testbed.needs import need
from tests.testbed.waiting import wait_for

# Programs whose text pwflow does not read.
PROGRAMS = {
    "all_in": 'cat "$1"/*.fq',
    "index": 'echo $$ > "$2"',
    "both": 'cat "$1" "$2"',
    "by_config": 'find $(cut -d" " -f2 "$1") -type f 2> /dev/null | sort | xargs cat',
}
MATES = {"d/s_R1.fq": "1", "d/s_R2.fq": "1", "d/s_R1.json": "1", "d/meta.json": "1"}
FOLDS = {f"f/{number}.csv": "1" for number in range(3)}
FILTER = 'file("kept", "in", "grep PASS {input} > {output}; wc -l < {input} > kept.stats")\n'


def from_input(command, edited, script=""):
    return f'file("out", "d/s_R1.fq", "{command} > {{output}}")', MATES | {"s": script}, {edited: "2"}


def from_fold(interpreter, script):
    rule = f'rule("o{{k}}", [], "{interpreter} s {{k}} > {{output}}")\nfile("out", "o1", "cp {{input}} {{output}}")'
    return rule, FOLDS | {"s": script, "pairs.json": '{"1": "0"}'}, {"f/0.csv": "2"}


# Each has the workflow, the files at first, and the edits.
CASES = {
    "mate in bash": from_input("f={input}; both $f ${f/_R1/_R2}", "d/s_R2.fq"),
    "ending in bash": from_input("f={input}; both $f ${f%_R1.fq}_R2.fq", "d/s_R2.fq"),
    "folder in bash": from_input("cat $(dirname {input})/meta.json", "d/meta.json"),
    "cd in bash": from_input("(cd $(dirname {input}); cat meta.json)", "d/meta.json"),
    "mate in Python": from_input(
        "python3 s {input}", "d/s_R2.fq", "import sys; print(open(sys.argv[1].replace('R1', 'R2')).read())"
    ),
    "ending in Python": from_input(
        "python3 s {input}",
        "d/s_R1.json",
        "import pathlib, sys; print(pathlib.Path(sys.argv[1]).with_suffix('.json').read_text())",
    ),
    "folder in Python": from_input(
        "python3 s {input}",
        "d/meta.json",
        "import pathlib, sys; print((pathlib.Path(sys.argv[1]).parent / 'meta.json').read_text())",
    ),
    "mate in R": from_input(
        "Rscript s {input}", "d/s_R2.fq", "cat(scan(sub('_R1', '_R2', commandArgs(TRUE)[1]), quiet = TRUE))"
    ),
    "counted in Python": from_fold("python3", "print([open(f'f/{n}.csv').read() for n in range(3)])"),
    "summed in Python": from_fold("python3", "import sys; print(open(f'f/{int(sys.argv[1]) - 1}.csv').read())"),
    "looked up in Python": from_fold(
        "python3", "import json, sys; k = json.load(open('pairs.json'))[sys.argv[1]]; print(open(f'f/{k}.csv').read())"
    ),
    "counted in R": from_fold("Rscript", "for (n in 0:2) cat(scan(paste0('f/', n, '.csv'), quiet = TRUE))"),
    "new plugin": (
        'file("out", [], "python3 s.py > {output}")',
        {
            "steps/__init__.py": "",
            "s.py": "import importlib, pkgutil, steps\n"
            "for each in pkgutil.iter_modules(steps.__path__): importlib.import_module(f'steps.{each.name}')",
        },
        {"steps/new.py": "print(1)"},
    ),
    "module that shadows another": (
        'file("out", [], "python3 s.py > {output}")',
        {"lib/m.py": "print(1)", "s.py": "import sys; sys.path.append('lib'); import m"},
        {"m.py": "print(2)"},
    ),
    "Perl on one line": (
        'file("out", [], "perl s.pl > {output}")',
        {"lib/U.pm": "print 1;", "s.pl": 'use lib "lib"; use U;'},
        {"lib/U.pm": "print 2;"},
    ),
    "class behind a pickle": (
        'file("m.pkl", [], "python3 save.py > {output}")\nfile("out", "m.pkl", "python3 load.py {input} > {output}")',
        {
            "model.py": "class M: size = 1",
            "save.py": "import model, pickle, sys; pickle.dump(model.M(), sys.stdout.buffer)",
            "load.py": "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).size)",
        },
        {"model.py": "class M: size = 22"},
    ),
    "top folder to a program": ('file("out", [], "all_in . > {output}")', {"a.fq": "1"}, {"b.fq": "2"}),
    "top folder to a script": (
        'file("out", [], "python3 s.py . > {output}")',
        {"a.fq": "", "s.py": "import glob, sys; print(sorted(glob.glob(sys.argv[1] + '/*.fq')))"},
        {"b.fq": ""},
    ),
    "side file by name": (
        FILTER + 'file("out", "kept", "cat kept.stats > {output}")',
        {"in": "PASS\n"},
        {"in": "PASS\nFAIL\n"},
    ),
    "side file by a glob": (
        FILTER + 'file("out", "kept", "cat *.stats > {output}")',
        {"in": "PASS\n"},
        {"in": "PASS\nFAIL\n"},
    ),
    "side file that is no longer written": (
        'file("x", "in", "echo x > {output}; if grep -q 1 {input}; then touch {output}.warn; fi", atomic=True)\n'
        'file("out", "x", "ls x* > {output}")',
        {"in": "1"},
        {"in": "2"},
    ),
    "folder in a generated config": (
        'file("run.yml", [], "echo reads: data/ > {output}")\nfile("out", "run.yml", "by_config {input} > {output}")',
        {"data/a": "1"},
        {"data/b": "2"},
    ),
    "missing file in a generated config": (
        'file("run.yml", "in", "cp {input} {output}")\nfile("out", "run.yml", "by_config {input} > {output}")',
        {"data/a.fq": "1", "in": "reads: data/a.fq\nmask: data/mask.bed\n"},
        {"data/mask.bed": "2"},
    ),
    "folder in a generated script": (
        'file("job.sh", [], "echo all_in data > {output}")\nfile("out", "job.sh", "sh {input} > {output}")',
        {"data/a.fq": "1"},
        {"data/b.fq": "2"},
    ),
}


@pytest.fixture
def start(tmp_path):
    """Makes a project with this workflow and these files."""
    need("Rscript", apt="r-base-core")
    (tmp_path / "bin").mkdir()
    for name, text in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def make(name, workflow, files):
        project = Project(tmp_path / name, tmp_path / f"{name}-scratch")
        project.env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        project.workflow(workflow)
        for path, text in files.items():
            project.write(path, text)
        return project

    return make


def built(project, *flags):
    project.run("out", *flags)
    return project.read("out")


@pytest.mark.parametrize("case", CASES)
def test_an_edit_counts(start, tmp_path, case):
    workflow, files, edits = CASES[case]
    cache = "--cache", str(tmp_path / "cache")
    before = built(start("first", workflow, files), *cache)
    expected = built(start("fresh", workflow, files | edits))
    assert expected != before
    for name, flags in ("plain", ()), ("fetched", cache):
        project = start(name, workflow, files)
        assert built(project, *flags) == before
        if flags:
            assert built(start("other", workflow, files | edits), *cache) == expected
            shutil.rmtree(tmp_path / "cache")
        for path, text in edits.items():
            project.write(path, text)
        assert built(project, *flags) == expected
        assert project.run("out", *flags).ran == []


@pytest.mark.parametrize(
    ("writes", "reads"),
    [
        ("mkdir -p qc; cp -r data qc/", "cat qc/data/a"),
        ("mkdir -p qc; cp data/a qc/$(hostname).txt", "cat qc/*.txt"),
        ("cat data/a >> table.tsv", "cat table.tsv"),
    ],
)
def test_the_cache_loses_no_file_that_a_task_writes_for_another(start, tmp_path, writes, reads):
    workflow = (
        f'file("r/m", [], "{writes}; echo m > {{output}}")\nfile("out", "r/m", "{reads} > {{output}}", cache=False)'
    )
    for name in ("first", "second"):
        assert built(start(name, workflow, {"data/a": "1"}), "--cache", str(tmp_path / "cache")) == "1"


def test_a_side_file_is_remade_once_another_task_has_replaced_it(project):
    project.workflow("""
        k = param("k", 1)
        file(f"model{k}", [], f"echo {k} > scaler.txt; echo {k} > {{output}}")
        file("out", f"model{k}", "cat {input} scaler.txt > {output}")
    """)
    for k in "121":
        assert built(project, f"k={k}").split() == [k, k]
    assert project.run("out").ran == []


def test_a_reader_follows_the_file_that_a_named_task_prepares(project):
    project.workflow('file("out", task("prepare", [], "cp raw middle.txt"), "cat middle.txt > {output}")')
    for text in ("old", "new"):
        project.write("raw", text)
        assert built(project) == text
        assert project.run("out").ran == ["prepare"]


@pytest.mark.parametrize(
    ("first", "second", "path"),
    [
        ('file("a", [], "echo old | tee a > b")', 'file("b", [], "echo new > b")', "b"),
        ('file("d/a", [], "echo old > {output}")', 'file("d/", [], "echo new > d/a")', "d/a"),
        ('file("d/", [], "echo old > d/a")', 'file("d/a", [], "echo new > {output}")', "d/a"),
    ],
)
def test_what_pwflow_made_for_another_task_is_not_adopted(project, first, second, path):
    for workflow in (first, second):
        project.workflow(f'task("default", {workflow})')
        project.run()
    assert project.read(path) == "new\n"


def test_an_output_that_the_task_before_has_written_is_adopted(project):
    project.workflow('file("a", [], "echo 1 | tee a > b"); file("b", "a", "touch {output}")')
    project.run("a")
    project.run("b")
    assert project.read("b") == "1\n"


@pytest.mark.parametrize("reader", ["cat res/*.n", "all_in res"])
def test_a_glob_may_not_read_the_output_of_a_dropped_sample(start, reader):
    ending = "n" if "*" in reader else "fq"
    workflow = f"""
        rule("res/{{s}}.{ending}", [], "printf {{s}} > {{output}}")
        file("out", expand("res/{{s}}.{ending}", s=list(param("samples", "ab"))), "{reader} > {{output}}")
    """
    project = start("project", workflow, {})
    assert built(project) == "ab"
    assert f"res/b.{ending} is no longer its input" in project.run("out", "samples=a", status=2).err
    assert project.read("out") == "ab"
    (project / f"res/b.{ending}").unlink()
    assert built(project, "samples=a") == "a"


def test_a_dropped_input_that_the_run_needs_anyway_may_be_read_by_a_glob(project):
    project.workflow("""
        rule("res/{s}.n", [], "printf {s} > {output}")
        out = file("out", expand("res/{s}.n", s=list(param("samples", "ab"))), "cat res/*.n > {output}")
        task("default", [out, "res/b.n"])
    """)
    for samples in ("ab", "a"):
        project.run(f"samples={samples}")
        assert project.read("out") == "ab"


def test_an_outdated_former_output_is_a_source_only_once_it_is_accepted(project):
    project.write("raw", "old")
    project.workflow('file("middle", "raw", "cp {input} {output}")\nfile("out", "middle", "cp {input} {output}")')
    project.run("out")
    project.edit('file("middle"', 'file("renamed"')
    assert project.run("out").ran == []
    project.write("raw", "new")
    assert "middle was made from raw, which has changed" in project.run("out", status=2).err
    project.run("-t", "middle")
    assert built(project) == "old"


def test_a_side_file_that_is_now_written_in_place_stays(project):
    project.workflow('file("x", [], "echo 1 > {output}; echo 2 > {output}.bai", atomic=True)')
    project.run("x")
    project.edit("{output}.bai", "x.bai")
    assert project.run("x").ran == ["x"]
    assert project.read("x.bai") == "2\n"


@pytest.mark.parametrize(
    "command",
    [
        "both {input} . 2> /dev/null || true",
        "all_in . < {input} || true",
        "python3 mates.py {s}",
        "f={input}; index $f ${f%.bam}.bai",
        "cat {input} versions.yml",
    ],
)
def test_a_task_that_plainly_reads_its_own_sample_runs_once_and_alone(start, tmp_path, command):
    workflow = f"""
        rule("bam/{{s}}.bam", "raw/{{s}}_1", "cp {{input}} {{output}}; echo 1 > versions.yml")
        rule("first/{{s}}", "bam/{{s}}.bam", "({command}) > {{output}}")
        rule("second/{{s}}", "bam/{{s}}.bam", "({command}) > {{output}}")
        task("default", [[f"first/{{found.s}}", f"second/{{found.s}}"] for found in match("raw/{{s}}_1")])
    """
    script = "import sys; print([open(f'raw/{sys.argv[1]}_{n}').read() for n in range(1, 3)])"
    project = start("project", workflow, {"mates.py": script})
    for sample in ("sa", "sb"):
        project.write(f"raw/{sample}_1", sample)
        project.write(f"raw/{sample}_2")
        run = project.run("-j1")
        assert run.ran == [f"bam/{sample}.bam", f"first/{sample}", f"second/{sample}"]
        assert "checked again" not in run.err
    shutil.copytree(project.path, tmp_path / "copy")
    assert "nothing to do" in project.run("-C", str(tmp_path / "copy")).err


def test_the_cache_tells_apart_the_orders_of_a_dict_from_a_listing(start, tmp_path):
    workflow = """
        import os
        FILES = {name: 0 for name in sorted(os.listdir("data"), key=lambda name: os.path.getsize("data/" + name))}
        file("out", [], lambda t: open(t.output, "w").write("".join(FILES)))
    """
    for order in ("ab", "ba"):
        project = start(order, workflow, {f"data/{order[0]}": "1", f"data/{order[1]}": "22"})
        assert built(project, "--cache", str(tmp_path / "cache")) == order


@pytest.mark.parametrize("size", [1, 20_000_000])
def test_a_link_is_pointed_at_a_file_with_the_same_size_and_times(project, size):
    project.workflow('file("out", "current", "head -c 700002 {input} | tail -c 1 > {output}")')
    for name in "ab":
        with open(project / name, "wb") as file:
            file.truncate(size)
            file.seek(min(size - 1, 700_001))
            file.write(name.encode())

    def have_same_times():
        for name in "ab" * 2:
            os.utime(project / name, (1, 1))
        return (project / "a").stat().st_ctime_ns == (project / "b").stat().st_ctime_ns

    wait_for(have_same_times, "two changes within one tick of the clock")
    for name in "aba":
        (project / "current").unlink(missing_ok=True)
        (project / "current").symlink_to(name)
        assert built(project) == name
        assert project.run("out").ran == []


def test_a_name_that_is_only_guessed_inside_a_temporary_directory_reruns_nothing(project):
    project.write("s.py", "import os, sys; print(os.path.exists(os.path.dirname(sys.argv[1]) + '/missing'))")
    project.workflow("""
        file("d/", [], "echo 1 > d/part", temp=True)
        file("out", "d/part", "python3 s.py {input} > {output}")
    """)
    project.run("out")
    assert project.run("out").ran == []
