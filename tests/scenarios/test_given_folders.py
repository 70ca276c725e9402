"""A task depends on the sources and outputs behind a folder, a glob or a start of names that it gives to a program."""

import os
import subprocess

import pytest

from pwflow.state.journal import Journal
from pwflow.state.records import NEVER_FRESH, Records
from tests.testbed.needs import need

# It prints all that is behind its last argument, or with FILL set writes there.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    char line[999], *last = words[count - 1];
    if (getenv("FILL")) snprintf(line, 999, "mkdir -p %s; echo $$ > %s/%s", last, last, words[1]);
    else snprintf(line, 999, "cat %s/* %s.* 2> /dev/null; true", last, last);
    return system(line);
}
"""


@pytest.fixture
def env(project, tmp_path):
    """It has the compiled program `tool` on its path."""
    (tmp_path / "tool.c").write_text(SOURCE)
    subprocess.run([need("cc", apt="gcc"), "-o", tmp_path / "tool", tmp_path / "tool.c"], check=True)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("tool quant -i index", "index/"),
        ("nice tool --genome index/{id}", "index/a/"),
        ("tool -x index/hg", "index/hg."),
        ("tool --bfile geno", "geno."),
        ("tool --bfile geno/{id}", "geno/a."),
        ("python3 call.py --model index", "index/"),
    ],
)
def test_an_edit_there_reruns_the_task(project, env, command, folder):
    project.write("call.py", "import subprocess, sys; subprocess.run(['tool', *sys.argv[1:]])")
    project.workflow(f'rule("out/{{id}}", [], "{command} > {{output}}")')
    project.write(folder + "one", "1")
    for text in ("old", "new"):
        project.write(folder + "two", text)
        assert project.run("out/a", env=env).ran == ["out/a"]
        assert project.read("out/a") == "1" + text
        assert project.run("out/a", env=env).ran == []


def test_a_task_waits_for_the_outputs_there_and_notices_a_new_file(project, env):
    project.write("qc/0", "0")
    project.workflow("""
        rule("qc/{n}", [], "printf {n} > {output}")
        task("default", [file("report", [], "tool qc > {output}"), "qc/1", "qc/2"])
    """)
    project.run("-j1", env=env)
    assert project.read("report") == "012"
    project.write("qc/3.txt", "3")
    assert project.run(env=env).ran == ["report"]


def test_a_folder_that_the_program_fills_reruns_nothing(project, env):
    project.write("source", "old")
    project.workflow("""
        rule("out/{id}", "source", "FILL=1 tool {id} results; touch {output}")
        task("default", ["out/a", "out/b", file("c", "source", "FILL=1 tool c results; touch {output}")])
    """)
    for text in ("one", "two", "three"):
        project.write("source", text)
        run = project.run(env=env)
        assert len(run.ran) == 3 and "checked again" not in run.err
        (project / "source").touch()
        assert project.run(env=env).ran == []
        assert project.run("--force", "out/a", env=env).ran == ["out/a"]
        assert project.run(env=env).ran == []


@pytest.mark.parametrize(
    ("arguments", "files", "writes"),
    [
        ("--prefix tmp/{id}", {}, "tmp/$ID.a tmp/$ID.b"),
        ("{id}", {}, "$ID.stats $ID.hist"),
        ("figs", {"figs/README": ""}, "figs/$ID"),
        ("-x ref", {"ref/genome.fa": ""}, "ref/genome.fa.fai"),
        ("a.yml", {"a.yml": "prefix: tmp/run"}, "tmp/run.a tmp/run.b"),
        ("a.json", {"a.json": '{"plots": "tmp/all"}'}, "tmp/all/$ID"),
        ("a.json", {"a.json": '{"weights": "tmp/{id}.pt"}'}, "tmp/$ID.pt"),
    ],
)
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_what_a_program_leaves_there_reruns_nothing(project, tmp_path, arguments, files, writes, is_upgrade):
    tool = tmp_path / "tool"
    tool.write_text(f"#!/bin/sh\nfor f in {writes}; do mkdir -p $(dirname $f); echo $$ > $f; done")
    tool.chmod(0o755)
    for name, text in (files | {"in/a": "", "in/b": ""}).items():
        project.write(name, text)
    project.workflow(f"""
        rule("out/{{id}}", "in/{{id}}", "ID={{id}} {tool} {arguments}; touch {{output}}")
        task("default", ["out/a", "out/b"])
    """)
    project.run()
    if is_upgrade:  # format 1 says nothing of undeclared files
        records = Records(Journal(str(project / ".pwflow/journal")))
        records.journal.open()
        for name in list(records.done):
            records.put_success(NEVER_FRESH, records.success([name])._replace(written={}, undeclared=None))
        records.journal.close()
        assert project.run().ran == []
    for name in "ab":
        project.write(f"in/{name}", "new")
        assert (run := project.run()).ran == [f"out/{name}"]
        assert "checked again" not in run.err


@pytest.mark.parametrize(
    "reader",
    [
        '"tool qc > {output}"',
        '"cat qc/*.txt > {output}"',
        '"python3 gather.py > {output}"',
        '"python3 count.py > {output}"',
        'lambda t: open(t.output, "w").writelines(open(path).read() for path in sorted(glob("qc/*.txt")))',
    ],
    ids=["folder", "glob", "script", "computed", "action"],
)
def test_a_reader_of_outputs_that_it_does_not_declare_follows_a_new_sample(project, env, reader):
    project.write(
        "gather.py", "import glob; print(*(open(f).read() for f in sorted(glob.glob('qc/*'))), sep='', end='')"
    )
    project.write(
        "count.py", "import os\nn = 0\nwhile os.path.exists(f := f'qc/{n}.txt'): print(open(f).read(), end=''); n += 1"
    )
    project.workflow(f"""
        rule("qc/{{n}}.txt", [], "printf {{n}} > {{output}}")
        report = file("report", [], {reader})
        task("default", [report, [f"qc/{{n}}.txt" for n in range(param("size", 0))]])
    """)
    for size, text, ran in (2, "01", ["qc/0.txt", "qc/1.txt", "report"]), (3, "012", ["qc/2.txt", "report"]):
        assert sorted(project.run("-n", f"size={size}", env=env).reasons) == ran
        assert project.run("-j1", f"size={size}", env=env).ran == ran
        assert project.read("report") == text
        assert project.run(f"size={size}", env=env).ran == project.run("report", env=env).ran == []


def test_a_listed_output_counts_once_a_run_needs_it(project):
    project.write("sheet.csv", "a,parts/a.txt\nb,parts/b.txt\n")
    project.workflow("""
        rule("parts/{id}.txt", [], "printf {id} > {output}")
        file("out", "parts/a.txt", "cut -d, -f2 sheet.csv | xargs cat > {output} || true")
    """)
    project.run("out")
    project.run("out", "parts/b.txt")
    assert project.read("out") == "ab"
    assert project.run("out", "parts/b.txt").ran == []


@pytest.mark.parametrize("reader", ["tool qc", "cat qc/*.txt"])
def test_such_a_reader_follows_the_removal_of_a_sample(project, env, reader):
    for name in "ab":
        project.write(f"raw/{name}", name)
    project.workflow(f"""
        rule("qc/{{id}}.txt", "raw/{{id}}", "cp {{input}} {{output}}")
        report = file("report", [], "{reader} > {{output}}")
        task("default", [report, [f"qc/{{found.id}}.txt" for found in match("raw/{{id}}")]])
    """)
    project.run(env=env)
    for name in ("raw/b", "qc/b.txt"):
        (project / name).unlink()
    assert project.run(env=env).ran == ["report"]
    assert project.read("report") == "a"


def test_a_glob_in_a_directory_output_waits_for_it_and_reruns_only_with_it(project):
    project.write("other")
    project.workflow("""
        file("parts/", "source", "cp {input} {output}a.txt")
        task("default", [file("all", "other", "cat parts/*.txt > {output}"), "parts/"])
    """)
    for text in ("old", "new"):
        project.write("source", text)
        project.run("-j1")
        assert project.read("all") == text
        (project / "other").touch()
        assert project.run().ran == []
