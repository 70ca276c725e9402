"""A task depends on the sources and outputs behind a folder, a glob or a start of names that it gives to a program."""

import os
import subprocess
from textwrap import dedent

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
        ("tool --outgroup index", "index/"),
        ("tool --temperature-dir index", "index/"),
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


@pytest.fixture
def filler(tmp_path):
    """Makes a program outside the project, whose text pwflow therefore does not read."""

    def make(text):
        (tmp_path / "filler").write_text(f"#!/bin/sh\n{text}")
        (tmp_path / "filler").chmod(0o755)
        return tmp_path / "filler"

    return make


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("tool -i index", "index/1", "index/2"),
        ("tool -x index/hg", "index/hg.1", "index/hg.2"),
        ("tool -i index/{id}", "index/a/1", "index/a/2"),
        ("tool -i index", None, "index/2"),
        ("python3 count.py", "index/1.txt", "index/2.txt"),
    ],
)
def test_a_source_that_is_added_there_reruns_a_rule(project, env, command, first, second):
    loop = "while os.path.exists(f := f'index/{n}.txt'): print(open(f).read(), end=''); n += 1"
    project.write("count.py", f"import os\nn = 1\n{loop}")
    project.workflow(f'rule("out/{{id}}", [], "{command} > {{output}}"); task("default", ["out/a", "out/b"])')
    if first:
        project.write(first, "1")
    project.run(env=env)
    project.write(second, "2")
    assert "out/a" in project.run(env=env).ran
    assert project.read("out/a") == ("12" if first else "2")
    assert project.run(env=env).ran == []


def test_a_linked_folder_inside_counts(project, env, filler):
    project.workflow(f'file("out", [], "{filler("cat $2/*/*")} -i index > {{output}}")')
    project.write("real/1", "old")
    (project / "index").mkdir()
    (project / "index/link").symlink_to("../real")
    project.run("out")
    project.write("real/1", "new")
    project.run("out")
    assert project.read("out") == "new"


@pytest.mark.parametrize(("files", "tasks"), [(400, 300), (10_001, 2)])
def test_a_folder_of_many_files_counts_and_may_be_written_in(project, filler, files, tasks):
    for number in range(files):
        project.write(f"index/{number}", "old")
    tool = filler("cat index/7; cat index/new 2> /dev/null; echo $$ > index/own.$3")
    project.workflow(f"""
        rule("out/{{n}}", [], "{tool} -i index {{n}} > {{output}}")
        task("default", [f"out/{{n}}" for n in range({tasks})])
    """)
    for name, text in ("7", "old"), ("7", "new"), ("new", "newnew"):
        project.write(f"index/{name}", text[:3])
        run = project.run()
        assert len(run.ran) == tasks and "checked again" not in run.err
        assert project.read("out/1") == text
        assert project.run("--force", "out/0").ran == ["out/0"]
        assert project.run().ran == []


def test_sources_and_earlier_outputs_count_in_the_folder_of_the_tasks_outputs(project, filler):
    project.write("case/model", "1")
    project.write("points", "2")
    project.workflow(f"""
        file("case/mesh", "points", "cp {{input}} {{output}}")
        file("checked", "case/mesh", "echo ok > {{output}}")
        file("case/result", "checked", "{filler("cat case/m* > case/result")} case")
    """)
    project.run("case/result")
    for name, text in ("case/model", "23"), ("points", "33"), ("case/more", "333"):
        project.write(name, "3")
        project.run("case/result")
        assert project.read("case/result") == text
        assert project.run("case/result").ran == []


@pytest.mark.parametrize("arguments", ["qc -o qc", "-i qc -x {output}"])
def test_a_report_that_lies_among_what_it_reads_waits_for_that(project, filler, arguments):
    project.workflow(f"""
        rule("qc/{{n}}.txt", [], "printf {{n}} > {{output}}")
        report = file("qc/report", [], "{filler("cat qc/*.txt > qc/report")} {arguments}")
        task("default", [report, [f"qc/{{n}}.txt" for n in range(param("size", 0))]])
    """)
    for text in ("01", "012"):
        project.run("-j1", f"size={len(text)}")
        assert project.read("qc/report") == text


@pytest.mark.parametrize(
    ("folder", "arguments", "writes"),
    [
        ("out", "{input} out", "out/$ID"),
        ("in", "{input} in", "in/$ID"),
        ("out", "{input} figs; touch {output}", "figs/$ID"),
        ("out", "{input} --format out > {output}", "/dev/null"),
    ],
)
def test_what_the_user_saves_in_a_folder_for_results_reruns_nothing(project, filler, folder, arguments, writes):
    project.write("in/a.txt")
    tool = filler(f"mkdir -p figs; echo $$ > {writes}")
    project.workflow(f"""
        rule("{folder}/{{id:[a-z]}}", "in/{{id}}.txt", "ID={{id}} {tool} {arguments}")
        task("default", [f"{folder}/{{found.id}}" for found in match("in/{{id}}.txt")])
    """)
    project.run()
    for name in "bc":
        project.write(f"{folder}/notes.md", name)
        project.write("figs/notes.md", name)
        project.write(f"in/{name}.txt")
        assert project.run().ran == [f"{folder}/{name}"]


def test_a_word_that_is_also_a_later_steps_folder_orders_nothing(project, filler):
    project.workflow(f"""
        rule("raw/{{id}}", [], "{filler("echo $$")} --format sorted > {{output}}")
        rule("sorted/{{id}}", "raw/{{id}}", "cp {{input}} {{output}}")
        task("default", ["sorted/a", "sorted/b"])
    """)
    assert len(project.run().ran) == 4
    assert project.run("--force", "raw/a").ran == ["raw/a"]
    assert project.run().ran == ["sorted/a"]


def test_the_reader_of_a_folder_that_another_program_fills_follows_that(project, env, filler):
    project.workflow(f"""
        file("log", "genome", "{filler("mkdir -p index; cp genome index/1; echo done")} {{input}} index > {{output}}")
        file("out", "log", "tool -i index > {{output}}")
    """)
    for text in ("old", "new"):
        project.write("genome", text)
        assert project.run("out", env=env).ran == ["log", "out"]
        assert project.read("out") == text


def test_a_step_of_a_chain_follows_all_the_earlier_ones_behind_its_glob(project):
    project.workflow("""
        for n in range(3):
            command = ["cp source {output}", "ls steps/*.txt > {output}", "cat steps/*.txt > all; cp all {output}"][n]
            file(f"steps/{n}.txt", [f"steps/{n - 1}.txt"] if n else "source", command)
    """)
    for text in ("old", "new"):
        project.write("source", text)
        project.run("steps/2.txt")
        assert project.read("steps/2.txt").startswith(text)


@pytest.mark.parametrize("ending", ["exit 1", "kill -9 $(cat master); exit 1"])
def test_what_an_unfinished_attempt_leaves_there_reruns_no_other_task(project, filler, ending):
    project.write("work/model")
    tool = filler(f"echo $$ > work/$3; if [ $3 = b -a -e master ]; then {ending}; fi")
    project.workflow(f"""
        import os
        if param("fail", 0):
            open("master", "w").write(str(os.getpid()))
        rule("out/{{id}}", [], "{tool} -i work {{id}} > {{output}}")
    """)
    project.run("out/a")
    project.run("out/b", "fail=1", "--retry", "0", status=None)
    assert (project / "work/b").exists()
    (project / "master").unlink()
    assert project.run("out/a", "out/b").ran == ["out/b"]


def test_after_a_kill_a_new_file_there_is_a_source_unless_the_redo_writes_it(project, filler):
    project.write("index/1", "1")
    project.write("work/model")
    tool = filler("cat index/*; [ $2 = index ] || echo $$ > work/part; [ ! -e master ] || kill -9 $(cat master)")
    project.workflow(f"""
        import os
        if param("kill", 0):
            open("master", "w").write(str(os.getpid()))
        rule("out/{{id}}", [], "{tool} -i index > {{output}}")
        file("model", [], "{tool} -i work > {{output}}")
    """)
    project.run("out/a")
    for target in ("out/b", "model"):
        project.run(target, "kill=1", status=None)
        project.await_no_processes()
    (project / "master").unlink()
    project.write("index/2", "2")
    assert sorted(project.run("out/a", "model").ran) == ["model", "out/a"]
    assert project.read("out/a") == "12"


def test_a_source_that_is_added_during_a_run_counts_once_the_program_is_seen_not_to_write_there(project, env):
    project.write("index/1", "1")
    project.workflow("""
        rule("out/{id}", [], "tool -i index > {output}")
        task("default", task("wait", "out/a", "echo > waiting; until [ -e go ]; do sleep 0.02; done"))
    """)
    run = project.start(env=env)
    project.await_file("waiting")
    project.write("index/2", "2")
    project.write("go")
    run.wait(0)
    assert project.read("out/a") == "12"


@pytest.mark.parametrize("cell", ["reads/{0}", "reads/{0}/*.fq"])
def test_the_other_rows_of_a_long_sheet_count(project, filler, cell):
    for number in range(120):
        project.write(f"reads/s{number}/1.fq", "old")
    project.write("samples.csv", "".join(f"s{n},{cell.format(f's{n}')}\n" for n in range(120)))
    project.workflow(f"""
        rule("out/{{id}}", [], "{filler("cat reads/s7/*")} samples.csv > {{output}}")
        task("default", ["out/s0", "out/s1"])
    """)
    for name, text in ("1", "old"), ("1", "new"), ("2", "newnew"):
        project.write(f"reads/s7/{name}.fq", text[:3])
        project.run()
        assert project.read("out/s0") == text
        assert project.run().ran == []


def test_a_path_past_the_parsed_part_of_a_huge_list_counts(project, filler):
    project.write("first/1")
    project.write("files.list", "first/1\n" + ("#" * 2**20 + "\n") * 33 + "last/1\n")
    project.workflow(f'file("out", [], "{filler("cat last/1")} files.list > {{output}}")')
    for text in ("old", "new"):
        project.write("last/1", text)
        project.run("out")
        assert project.read("out") == text


def test_a_table_counts_although_its_first_hundred_siblings_name_no_file(project, filler):
    for number in range(120):
        project.write(f"tables/{number}.tsv", "1\t2\n" if number < 119 else "extra/1\n")
    project.workflow(f"""
        file("out", [f"tables/{{n}}.tsv" for n in range(120)], "{filler("cat extra/1")} {{input}} > {{output}}")
    """)
    for text in ("old", "new"):
        project.write("extra/1", text)
        project.run("out")
        assert project.read("out") == text


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ('"TOOL db {input} > {output}"', ""),
        ('"TOOL --fastqs more,db > {output}"', ""),
        ('"TOOL -Idb > {output}"', ""),
        ('"DATA=db TOOL > {output}"', ""),
        ('"TOOL > {output}", env={"DATA": "db"}', ""),
        ('"(cd db && TOOL) > {output}"', ""),
        ('lambda t: sh(f"TOOL --db {t.params.db} > {t.output}"), params={"db": "db"}', ""),
        ('"TOOL run.inp > {output}"', "&run datadir='db/' /"),
        ('"TOOL run.inp > {output}"', "READ_DIR db"),
    ],
)
def test_each_way_to_give_a_folder_counts(project, filler, run, config):
    project.write("run.inp", config)
    project.write("reads")
    project.workflow(f'file("out", "reads", {run.replace("TOOL", str(filler(f"cat {project.path}/db/*")))})')
    for name, text in ("1", "old"), ("1", "new"), ("2", "newnew"):
        project.write(f"db/{name}", text[:3])
        project.run("out")
        assert project.read("out") == text
        assert project.run("out").ran == []


@pytest.mark.parametrize("command", ["python3 train.py data checkpoints {lr}", "TOOL settings.yml {lr}"])
def test_a_sweep_that_leaves_checkpoints_runs_once_for_each_edit(project, filler, command):
    project.write("settings.yml", "data: data\nweights: checkpoints\n")
    project.write(
        "train.py",
        dedent("""
        import os, pathlib, sys
        data, folder, lr = sys.argv[1:]
        text = "".join(file.read_text() for file in pathlib.Path(data).rglob("*"))
        os.makedirs(os.path.join(folder, lr), exist_ok=True)
        pathlib.Path(folder, lr, "best").write_text(text)
        """),
    )
    tool = filler("mkdir -p checkpoints/$2; cat data/* > checkpoints/$2/best")
    project.workflow(f"""
        rule("models/{{lr}}", [], "{command.replace("TOOL", str(tool))} > {{output}}")
        task("default", expand("models/{{lr}}", lr=[1, 2, 3]))
    """)
    for text in ("one", "two", "three"):
        project.write("data/x", text)
        run = project.run("-j4")
        assert len(run.ran) == 3 and "checked again" not in run.err
        assert project.read("checkpoints/2/best") == text


@pytest.mark.parametrize("declared", ['"reads/{id}.fq"', "[]"])
@pytest.mark.parametrize("arguments", ["--dir reads/ {id}", "--normals reads {id}", "reads {id}", "{id} reads"])
def test_a_new_sample_in_a_folder_of_samples_reruns_the_others(project, filler, declared, arguments):
    project.workflow(f"""
        rule("out/{{id}}", {declared}, "{filler("cat reads/*")} {arguments} > {{output}}")
        task("default", [f"out/{{found.id}}" for found in match("reads/{{id}}.fq")])
    """)
    for name, text, result in ("s1", "1", "1"), ("s2", "2", "12"), ("s2", "x", "1x"):
        project.write(f"reads/{name}.fq", text)
        project.run()
        assert project.read("out/s1") == result
    assert project.run().ran == []


def test_a_rule_that_reads_only_its_own_sample_there_can_say_so(project, filler):
    tool = filler("cat reads/$3*")
    project.workflow(f"""
        rule("out/{{id}}", "reads/{{id}}.fq", "{tool} --fastqs reads {{id}} > {{output}}", untracked="reads/")
        task("default", [f"out/{{found.id}}" for found in match("reads/{{id}}.fq")])
    """)
    for name, text in ("s1", "old"), ("s2", "old"), ("s1", "new"):
        project.write(f"reads/{name}.fq", text)
        assert project.run().ran == [f"out/{name}"]


def test_a_costly_redo_for_a_new_file_there_is_announced(project, env):
    project.write("pwflow.yml", "ask_over: 0")
    project.write("reads/1")
    project.workflow('rule("out/{id}", [], "tool --dir reads > {output}")')
    project.run("out/a", env=env)
    project.write("reads/2")
    assert "an undeclared file changed (out/a: its input reads/2 changed)" in project.run("out/a", env=env).err


def test_the_cache_does_not_serve_the_reader_of_what_a_program_has_left(project, env, filler, tmp_path):
    project.workflow(f"""
        file("log", "data", "{filler("mkdir -p weights; cp data weights/1; echo done")} {{input}} weights > {{output}}")
        file("score", "log", "tool -i weights > {{output}}")
    """)
    for text in ("old", "new"):
        subprocess.run(["rm", "-rf", ".pwflow", "log", "score", "weights"], cwd=project.path, check=True)
        project.write("data", text)
        project.run("score", "--cache", str(tmp_path / "cache"), env=env)
        assert project.read("score") == text


@pytest.mark.parametrize(
    "arguments",
    ["stats {input}", "sort -O bam {input}", "--aligner bam {input}", "--title reads {input}", "c.yml {input}"],
)
def test_a_word_that_is_a_folders_name_by_chance_ties_no_samples_together(project, filler, arguments):
    project.write("c.yml", "format: bam\n")
    project.workflow(f"""
        rule("bam/{{id}}", "reads/{{id}}", "cp {{input}} {{output}}")
        rule("stats/{{id}}", "bam/{{id}}", "cp {{input}} {{output}}")
        rule("qc/{{id}}", "bam/{{id}}", "{filler("true")} {arguments} > {{output}}")
        task("default", [[f"qc/{{found.id}}", f"stats/{{found.id}}"] for found in match("reads/{{id}}")])
    """)
    for name, text in ("s1", "old"), ("s2", "old"), ("s1", "new"):
        project.write(f"reads/{name}", text)
        assert project.run(f"qc/{name}").ran == [f"bam/{name}", f"qc/{name}"]
        assert project.run().ran == [f"stats/{name}"]


@pytest.mark.parametrize(
    "command", ["samtools fastq {input}", "nice samtools fastq {input}", "cd work; samtools view {id}.bam"]
)
def test_a_known_subcommand_or_a_working_folder_ties_no_samples_together(project, env, tmp_path, command):
    (tmp_path / "samtools").symlink_to("tool")
    project.workflow(f"""
        rule("work/{{id}}.bam", "fastq/{{id}}", "cp {{input}} {{output}}")
        rule("out/{{id}}", "work/{{id}}.bam", "({command}) > {{output}}")
        task("default", [f"out/{{found.id}}" for found in match("fastq/{{id}}")])
    """)
    for name, text in ("s1", "old"), ("s2", "old"), ("s1", "new"):
        project.write(f"fastq/{name}", text)
        assert project.run(env=env).ran == [f"out/{name}", f"work/{name}.bam"]


@pytest.mark.parametrize("arguments", ["--normals bam", "-O bam/", "c.yml", "bam {input}", "{input} bam"])
@pytest.mark.parametrize("wrapper", ["", "nice"])
def test_the_other_samples_count_where_nothing_shows_that_a_word_is_no_folder(project, filler, arguments, wrapper):
    project.write("c.yml", "normals: bam\n")
    project.workflow(f"""
        rule("bam/{{id}}", "reads/{{id}}", "cp {{input}} {{output}}")
        rule("out/{{id}}", "bam/{{id}}", "{wrapper} {filler("cat bam/*")} {arguments} > {{output}}")
        task("default", [f"out/{{found.id}}" for found in match("reads/{{id}}")])
    """)
    project.write("reads/s1", "1")
    for name, text, result in ("s2", "2", "12"), ("s2", "x", "1x"), ("s3", "3", "1x3"):
        project.write(f"reads/{name}", text)
        project.run()
        assert project.read("out/s1") == result


def test_a_folder_counts_that_is_filled_by_way_of_later(project, filler):
    project.workflow(f"""
        rule("first/{{id}}", [], "touch {{output}}")
        rule("calls/{{id}}", [], "printf {{id}} > {{output}}")
        calls = later("first/{{id}}", lambda wildcards: f"calls/{{wildcards.id}}")
        rule("out/{{id}}", calls, "{filler("cat calls/*")} --dir calls > {{output}}")
    """)
    for names in ("a", "ab"):
        project.run(*(f"out/{name}" for name in names))
        assert project.read("out/a") == names
    assert project.run("out/a", "out/b").ran == []


def test_a_folder_that_a_config_file_names_counts_once_it_appears(project, filler):
    project.write("c.json", '{"extras": "plugins"}')
    project.workflow(f'file("out", [], "{filler("cat plugins/* || true")} c.json > {{output}}")')
    project.run("out")
    project.write("plugins/1", "1")
    project.run("out")
    assert project.read("out") == "1"


def test_an_edit_during_the_run_counts_in_a_file_that_a_word_fits_by_chance(project, filler):
    tool = filler(f"cat $3; echo > {project.scratch}/read; until [ -e {project.scratch}/go ]; do sleep 0.02; done")
    project.write("model.txt", "old")
    project.workflow(f'file("out", [], "{tool} --mode model model.txt > {{output}}")')
    run = project.start("out")
    project.await_file(project.scratch / "read")
    project.write("model.txt", "new")
    (project.scratch / "go").touch()
    run.wait(0)
    assert project.read("out") == "new"


def rewrite(path, text):
    """An edit that keeps the file's size and mtime."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fill(folder, size=3):
    """Makes a folder with too many files to list one by one."""
    folder.mkdir(parents=True)
    for number in range(10_001):
        (folder / str(number)).write_text("old".ljust(size))


@pytest.mark.parametrize("size", [3, 2000], ids=["read whole", "sampled"])
def test_a_folder_of_many_files_shows_a_hidden_edit_but_not_a_copy_or_a_new_mode(project, filler, size):
    fill(project / "data/index", size)
    project.workflow(f'file("out", [], "{filler("cat data/index/7")} -i data/index > {{output}}")')
    project.run("out")
    for command in ("chmod -R g+w data", "mv data was; cp -a was data; rm -r was"):
        subprocess.run(command, shell=True, cwd=project.path, check=True)
        assert project.run("out").ran == []
    rewrite(project / "data/index/7", "new".ljust(size))
    assert project.run("out").ran == ["out"]
    assert project.read("out").strip() == "new"
    assert project.run("out").ran == []


@pytest.mark.parametrize("is_put_back", [False, True])
def test_an_edit_among_many_files_while_the_task_runs_is_neither_kept_nor_cached(project, filler, is_put_back):
    fill(project / "index")
    steps = [f"echo > {project.scratch}/at{n}; until [ -e {project.scratch}/go{n} ]; do sleep 0.02; done" for n in "12"]
    project.workflow(f'file("out", [], "{filler(f"{steps[0]}; cat index/7; {steps[1]}")} -i index > {{output}}")')
    cache = "--cache", str(project.scratch / "cache")
    run = project.start("out", *cache)
    for step, text in ("1", "new"), ("2", "old" if is_put_back else "3rd"):
        project.await_file(project.scratch / f"at{step}")
        rewrite(project / "index/7", text)
        (project.scratch / f"go{step}").touch()
    run.wait(0)
    assert project.read("out") == text
    rewrite(project / "index/7", "old")
    project.run("out", *cache)
    assert project.read("out") == "old"


def test_the_cache_knows_a_folder_of_many_files_by_its_content(project, filler):
    tool = filler(f"cat index/7; echo >> {project.scratch}/runs")
    project.workflow(f'file("out", [], "{tool} -i index > {{output}}")')
    cache = "--cache", str(project.scratch / "cache")
    fill(project / "index")
    for text, runs in ("old", 1), ("new", 2), ("old", 2):
        rewrite(project / "index/7", text)
        project.run("out", *cache)
        assert (project.read("out"), len((project.scratch / "runs").read_text())) == (text, runs)
    subprocess.run(f"cp -r . {project.scratch}/copy", shell=True, cwd=project.path, check=True)
    subprocess.run("rm -r out .pwflow", shell=True, cwd=project.scratch / "copy", check=True)
    project.run("-C", str(project.scratch / "copy"), "out", *cache)
    assert (project.scratch / "copy/out").read_text() == "old"
    assert len((project.scratch / "runs").read_text()) == 2


@pytest.mark.parametrize("start", ["missing", "few", "many"])
def test_the_cache_follows_a_folder_that_only_an_actions_command_gives(project, filler, start):
    tool = filler("cat $2/7 $2/extra 2> /dev/null; echo")
    project.workflow(f'file("out", [], lambda t: sh(f"{tool} -i {{bytes([100, 98]).decode()}} > {{t.output}}"))')
    cache = "--cache", str(project.scratch / "cache")
    if start == "many":
        fill(project / "db")
    elif start == "few":
        project.write("db/7", "old")
    project.run("out", *cache)
    for name, text in ("7", "new"), ("extra", "newnew"):
        (project / "out").unlink()
        assert "from the cache" in project.run("out", *cache).err
        project.write(f"db/{name}", "new")
        project.run("out", *cache)
        assert project.read("out").strip() == text
