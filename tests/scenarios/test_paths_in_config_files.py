"""A task depends on the files that its config files, sample sheets and Makefiles name."""

import shutil

import pytest

from tests.testbed.needs import need

# It prints the file whose path follows `ref`, and writes the one whose path follows `stats`.
TOOL = """
import os, re, sys
found = dict(re.findall(r'(ref|stats)[":=, ]+([^"\\r\\n]+)', open(sys.argv[1]).read()))
print(open(found["ref"]).read(), end="", flush=True)
if "stats" in found:
    open(found["stats"], "w").write(str(os.getpid()))
"""


@pytest.fixture
def tool(project):
    project.write("tool.py", TOOL)
    project.write("data/ref.fa", "old")
    project.write("data/my ref.fa", "old")
    project.write("data/other.fa", "old")


@pytest.mark.parametrize(
    ("name", "text", "path"),
    [
        ("run.yml", "# once data/other.fa\nref: data/ref.fa\n", "data/ref.fa"),
        ("run.toml", 'ref = "data/my ref.fa"\n', "data/my ref.fa"),
        ("config.json", '{"ref": "data/ref.fa"}', "data/ref.fa"),
        ("run.json", '{"ref": "data/ref.fa"}', "data/ref.fa"),
        ("in.lj", "units lj\nref data/ref.fa\n", "data/ref.fa"),
        ("samples.csv", "id,path\r\nref,data/ref.fa\r\n", "data/ref.fa"),
    ],
)
def test_a_source_that_only_a_config_file_names_reruns_its_readers(project, tool, name, text, path):
    project.write(name, text)
    project.workflow(f"""
        import subprocess
        file("named", [], "python3 tool.py {name} > {{output}}")
        file("declared", "{name}", "python3 tool.py {{input}} > {{output}}")
        file("action", [], lambda t: subprocess.run(["python3", "tool.py", "{name}"], stdout=open(t.output, "w")))
        file("among", ["{name}"] + ["tool.py"] * 20, "python3 tool.py {{input}} > {{output}}")
        file("copy", "{name}", "cp {{input}} {{output}}")
        task("default", ["named", "declared", "action", "among", "copy"])
    """)
    project.run()
    project.write("data/other.fa", "new")
    assert project.run().ran == []
    project.write(path, "new")
    assert sorted(ran := project.run().ran) == ["action", "among", "declared", "named"]
    assert {*map(project.read, ran)} == {"new"}


@pytest.mark.parametrize("code", ["utf-8-sig", "utf-16"])
def test_a_list_saved_on_windows_counts_from_its_first_line(project, tool, code):
    (project / "files.txt").write_bytes("data/ref.fa\r\n".encode(code))
    project.write("run.py", f"import sys; print(open(open(sys.argv[1], encoding='{code}').read().strip()).read())")
    project.workflow('file("out", [], "python3 run.py files.txt > {output}")')
    project.run()
    project.write("data/ref.fa", "new")
    project.run()
    assert project.read("out") == "new\n"


def test_the_cache_tells_versions_of_such_a_source_apart(project, tool, tmp_path):
    project.write("run.yml", "ref: data/ref.fa\n")
    project.workflow('file("out", [], "python3 tool.py run.yml > {output}")')
    for text, ran in [("old", ["out"]), ("new", ["out"]), ("old", [])]:
        project.write("data/ref.fa", text)
        assert project.run("--cache", str(tmp_path / "cache")).started == ran
        assert project.read("out") == text


def test_a_config_file_may_name_another_and_a_script_from_its_own_folder(project, tool):
    project.write("conf/top.yml", "include: base.yml\n")
    project.write("conf/base.yml", "ref: data/ref.fa\nhook: hook.py\n")
    project.write("conf/hook.py", "import helper\n")
    project.write("conf/helper.py", "")
    project.write("run.py", "import sys; print(sys.argv)")
    project.workflow('file("out", [], "python3 run.py conf/top.yml > {output}")')
    project.run()
    for path in ("data/ref.fa", "conf/helper.py"):
        project.write(path, "# new")
        assert project.run().ran == ["out"]


def test_what_a_config_file_tells_its_reader_to_write_reruns_nothing(project, tool):
    project.write("run.yml", "ref: data/ref.fa\nstats: stats.tsv\nresults: [first.txt, second.txt]\n")
    project.workflow("""
        file("first.txt", [], "python3 tool.py run.yml > {output}")
        file("second.txt", [], "python3 tool.py run.yml > {output}")
        task("default", ["first.txt", "second.txt"])
    """)
    for flags in ([], ["-B"]):
        assert sorted(project.run("-j1", *flags).ran) == ["first.txt", "second.txt"]
        assert project.run().ran == []
        (project / "run.yml").touch()
        assert project.run().ran == []


@pytest.mark.parametrize("untracked", [[], ["reads/"]])
def test_a_task_that_is_given_the_whole_sheet_may_read_other_samples(project, tool, untracked):
    project.write("samples.csv", "a,reads/a.fq\nb,reads/b.fq\nref,reads/b.fq\n")
    project.workflow(f"""
        rule("{{id}}.vcf", "reads/{{id}}.fq", "python3 tool.py samples.csv > {{output}}", untracked={untracked})
        task("default", ["a.vcf", "b.vcf"])
    """)
    for name in "ab":
        project.write(f"reads/{name}.fq", "old")
    project.run()
    project.write("reads/b.fq", "new")
    assert sorted(project.run().ran) == (["b.vcf"] if untracked else ["a.vcf", "b.vcf"])
    assert project.read("a.vcf") == ("old" if untracked else "new")
    assert project.run().ran == []


def test_another_samples_input_that_is_edited_and_put_back_during_the_run_counts(project):
    project.write("samples.csv", "a,reads/a.fq\nb,reads/b.fq\n")
    project.write("tool.sh", "test ! -e hold || { touch held; while test -e hold; do sleep 0.01; done; }")
    project.workflow("""
        rule("{id}.vcf", "reads/{id}.fq", "./tool.sh samples.csv > {output}", untracked=["hold", "held"])
        task("default", ["a.vcf", "b.vcf"])
    """)
    for name in ("reads/a.fq", "reads/b.fq", "hold"):
        project.write(name, "old")
    (project / "tool.sh").chmod(0o755)
    run = project.start("-j1")
    project.await_file("held")
    for text in ("new", "old"):
        project.write("reads/b.fq", text)
    (project / "hold").unlink()
    assert run.wait().err.count("] a.vcf") == 2


@pytest.mark.parametrize("maker", ["cp data/ref.fa {output}", "python3 copy.py run.yml"])
def test_an_output_that_only_a_config_file_names_is_made_first(project, tool, maker):
    project.write("run.yml", "ref: built/ref.fa\n")
    project.write("copy.py", "import shutil; shutil.copy('data/ref.fa', 'built/ref.fa')")
    project.workflow(f"""
        file("out", [], "python3 tool.py run.yml > {{output}}")
        file("built/ref.fa", "data/ref.fa", "{maker}")
    """)
    for text in ("old", "new"):
        project.write("data/ref.fa", text)
        assert project.run("out").ran == ["built/ref.fa", "out"]
        assert project.read("out") == text
        assert project.run("out").ran == []


def test_steps_that_share_a_config_file_wait_only_for_the_results_that_they_use(project):
    project.write("config.json", '{"clean": "clean.txt", "model": "model.txt", "plot": "plot.txt"}')
    start = "import json, shutil, sys; c = json.load(open(sys.argv[1])); "
    project.write("clean.py", start + "shutil.copy('raw', c['clean'])")
    project.write("model.py", start + "shutil.copy(c['clean'], c['model'])")
    project.write("plot.py", start + "shutil.copy(c['clean'], c['plot'])")
    project.workflow("""
        for step in ("clean", "model", "plot"):
            file(f"{step}.txt", [], f"python3 {step}.py config.json")
    """)
    for text in ("old", "new"):
        project.write("raw", text)
        assert project.run("plot.txt").ran == ["clean.txt", "plot.txt"]
        assert project.read("plot.txt") == text
    assert project.run("plot.txt", "model.txt").ran == ["model.txt"]
    assert project.run("plot.txt", "model.txt").ran == []


def test_a_result_that_the_config_file_names_and_that_is_made_from_its_reader_reruns_nothing(project, tool):
    project.write("run.yml", "ref: data/ref.fa\nreport: report.txt\nlate: late.txt\n")
    project.workflow("""
        file("out", [], "python3 tool.py run.yml > {output}")
        file("report.txt", "out", "cp {input} {output}")
        task("default", ["report.txt", later("out", lambda: file("late.txt", "out", "cp {input} {output}"))])
    """)
    assert project.run("out").ran == ["out"]
    assert sorted(project.run().ran) == ["late.txt", "report.txt"]
    project.write("data/ref.fa", "new")
    assert (run := project.run()).ran == ["late.txt", "out", "report.txt"]
    assert "checked again" not in run.err
    assert project.run().ran == []


def test_a_listed_file_that_appears_reruns_its_reader_and_its_name_is_not_stored(project):
    project.write("run.yml", "extra: hunter2.pw\n")
    project.write("run.py", "import os, sys; print(os.path.exists(open(sys.argv[1]).read().split()[1]))")
    project.workflow('file("out", [], "python3 run.py run.yml > {output}")')
    project.run()
    assert not any(b"hunter2" in path.read_bytes() for path in (project / ".pwflow").rglob("*") if path.is_file())
    project.write("hunter2.pw", "")
    project.run()
    assert project.read("out") == "True\n"


def test_a_list_that_a_task_makes_counts_but_a_report_that_mentions_a_file_does_not(project, tool):
    project.write("each.py", "import sys; print(*(open(name).read() for name in open(sys.argv[1]).read().split()))")
    project.write("first.py", "import sys; print(open(sys.argv[1]).read().split()[0])")
    project.workflow("""
        file("found.txt", [], "ls data/r*.fa > {output}")
        file("size.txt", [], "wc -c data/ref.fa > {output}")
        task("default", [file("all", "found.txt", "python3 each.py {input} > {output}"),
                         file("size", "size.txt", "python3 first.py {input} > {output}")])
    """)
    project.run()
    project.write("data/ref.fa", "new")
    assert sorted(project.run().ran) == ["all", "found.txt", "size.txt"]
    assert project.read("all") == "new\n"


@pytest.mark.parametrize("folder", ["data", "data/"])
def test_a_folder_that_only_a_config_file_names_counts_for_a_script_that_lists_it(project, tool, folder):
    project.write("run.json", f'{{"raw": "{folder}", "depth": 3}}')
    project.write("run.py", "import json, os, sys; print(len(os.listdir(json.load(open(sys.argv[1]))['raw'])))")
    project.workflow('file("out", [], "python3 run.py run.json > {output}")')
    project.run()
    project.write("data/more.fa", "")
    project.run()
    assert project.read("out") == "4\n"


@pytest.mark.parametrize("settings", ["CONFIG", 'json.load(open("run.json"))'])
def test_an_action_depends_on_the_setting_that_it_gives_to_compiled_code(project, tool, settings):
    project.write("run.json", '{"paths": {"ref": "data/ref.fa", "other": "data/other.fa"}}')
    project.workflow(f"""
        import ctypes, json, os
        CONFIG = json.load(open("run.json"))
        @file("out")
        def read(t):
            descriptor = ctypes.CDLL(None).open({settings}["paths"]["ref"].encode(), 0)
            open(t.output, "wb").write(os.read(descriptor, 10))
    """)
    project.run()
    project.write("data/other.fa", "new")
    assert project.run().ran == []
    project.write("data/ref.fa", "new")
    project.run()
    assert project.read("out") == "new"


@pytest.mark.parametrize("is_made", [False, True], ids=["sources", "outputs"])
@pytest.mark.parametrize("reader", ["./any.sh sheet.csv", "./computed.sh"])
def test_many_tasks_that_may_read_many_files_share_one_record_of_them(project, reader, is_made):
    project.write("any.sh", 'cat "$(tail -1 "$1")"')
    project.write("computed.sh", 'cat "parts/$(expr 1000 - 1).txt"')
    for name in ("any.sh", "computed.sh"):
        (project / name).chmod(0o755)
    project.write("sheet.csv", "".join(f"parts/{n}.txt\n" for n in range(1000)))
    folder = "raw" if is_made else "parts"
    for n in range(1000):
        project.write(f"{folder}/{n}.txt", "old")
    project.workflow(f"""
        parts = [file(f"parts/{{n}}.txt", f"raw/{{n}}.txt", "cp {{input}} {{output}}") for n in range({is_made} * 1000)]
        rule("out/{{id}}", [], "{reader} > {{output}}")
        task("default", [f"out/s{{n}}" for n in range(110)] + parts)
    """)
    project.run()
    assert (project / ".pwflow/journal").stat().st_size < 1_500_000  # a list for each task would take 7 MB
    for text in ("new", "newer"):
        assert project.run().ran == []
        project.write(f"{folder}/999.txt", text)
        assert len((run := project.run()).ran) == 110 + is_made
        assert "checked again" not in run.err
        assert project.read("out/s0") == project.read("out/s109") == text
    assert "parts/999.txt" in project.run("--how", "out/s0", "--json").out


@pytest.mark.parametrize("build", ["make -s -C src", "make -s --directory=src", "(cd src && make -s)"])
def test_a_task_that_runs_make_depends_on_the_sources_behind_it(project, build):
    need("make")
    need("cc", apt="gcc")
    project.write("src/Makefile", "prog: $(patsubst %.c,%.o,$(wildcard *.c)) name.txt\n\t$(CC) -o $@ *.o\n")
    project.write("src/name.txt", "old")
    project.write("src/README.md", "old")
    project.workflow(f'file("out", [], "{build} && src/prog > {{output}}")')
    for word in ("old", "new"):
        project.write("src/main.c", f'#include <stdio.h>\nint main() {{ printf("{word}"); }}')
        assert project.run().ran == ["out"]
        assert project.read("out") == word
        project.write("src/README.md", word + "er")
        assert project.run().ran == []
    project.write("src/name.txt", "new")
    assert project.run().ran == ["out"]


@pytest.mark.parametrize(
    "command", ["cat $(cat {input})", "while read -r f; do cat $f; done < {input}", "xargs cat < {input}"]
)
@pytest.mark.parametrize("sheet", ["names.txt", "../outside.txt"])
def test_a_list_that_only_the_shell_reads_counts(project, tool, command, sheet):
    project.write(sheet, "data/ref.fa\ngenome\n")
    project.workflow(f'file("out", "{project.path / sheet}", "{command} > {{output}}")')
    for text in ("old", "new"):
        project.write("genome", text)
        project.run()
        assert project.read("out") == "old" + text


def test_a_result_from_the_cache_depends_on_the_files_in_a_list_that_was_never_fetched(project, tool, tmp_path):
    project.workflow("""
        file("found.txt", [], "echo data/ref.fa > {output}")
        task("default", file("all", "found.txt", "xargs cat < {input} > {output}"))
    """)
    cache = "--cache", str(tmp_path / "cache")
    project.run(*cache)
    for name in ("found.txt", "all"):
        (project / name).unlink()
    shutil.rmtree(project / ".pwflow")
    assert project.run(*cache).started == []
    for text in ("new", "newer"):
        project.write("data/ref.fa", text)
        project.run(*cache)
        assert project.read("all") == text


def test_the_files_in_a_list_still_count_once_that_has_gone_as_a_temp(project, tool):
    project.workflow("""
        file("found.txt", [], "echo data/ref.fa > {output}", temp=True)
        task("default", file("all", "found.txt", "xargs cat < {input} > {output}"))
    """)
    project.run()
    (project / "data/ref.fa").touch()
    assert project.run().ran == []
    project.write("data/ref.fa", "new")
    project.run()
    assert project.read("all") == "new"


# It opens what it is told by a way that no reader of its text could follow.
OPAQUE = "import os; os.system(bytes.fromhex('{}').decode())".format(b"cat data/ref.fa; echo $DEPTH".hex())
ARGUMENTS = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--raw-dir', default='data')\n"
HYDRA = f"main = dict; main(config_path='conf', config_name='top')\n{OPAQUE}"
READER = "open('data/ref.fa')"


@pytest.mark.parametrize(
    ("script", "arguments", "files"),
    [
        (OPAQUE, "a.ini", {"a.ini": "[paths]\nroot = data\nref = %(root)s/ref.fa\n"}),
        (OPAQUE, "a.yml", {"a.yml": "paths:\n  root: data\nref: ${paths.root}/ref.fa\n"}),
        (OPAQUE, "a.yml", {"a.yml": "ref: ${oc.env:RAW}/ref.fa\n"}),
        (OPAQUE, "a.json", {"a.json": '{"genomes": "data/r*.fa"}'}),
        (OPAQUE, "a.json ref", {"a.json": '{"genome": "data/{name}.fa"}'}),
        (f"'index'; {OPAQUE}", "a.yml", {"a.yml": "index: data/ref\n"}),
        (OPAQUE, "a.yml", {"a.yml": "_target_: models.net.Net\n", "models/net.py": READER}),
        (OPAQUE, "models.net", {"models/net.py": READER}),
        (f"import sys; __import__(sys.argv[1]); {OPAQUE}", "net", {"net.py": READER}),
        (HYDRA, "", {"conf/top.yaml": "defaults:\n  - model: a\n", "conf/model/a.yaml": "w: data/ref.fa"}),
        (HYDRA, "model=b", {"conf/top.yaml": "a: data/other.fa", "conf/model/b.yaml": "w: data/ref.fa"}),
        (f"load_dotenv = dict; load_dotenv(); {OPAQUE}", "", {".env": "REF=data/ref.fa"}),
        (ARGUMENTS + "print(open(parser.parse_args().raw_dir + '/ref.fa').read())", "", {}),
        ("import lib; lib.show('data')", "", {"lib.py": "def show(folder): print(open(folder + '/ref.fa').read())"}),
        (f"lambda row: open(row['dir'] + '/ref.fa'); {OPAQUE}", "m.csv", {"m.csv": "id,dir\na,data\n"}),
        (OPAQUE, "a.json", {"a.json": '{"title": "run #1", "ref": "data\\/r\\u0065f.fa"}'}),
        (OPAQUE, "a.yml", {"a.yml": "ref: file://data/ref.fa"}),
        (OPAQUE, "a.md", {"a.md": "See ![this](data/ref.fa)."}),
    ],
    ids="""ini yaml variable glob template start class module import defaults override dotenv option library table
    escaped url markdown""".split(),
)
def test_a_path_that_is_put_together_counts(project, tool, script, arguments, files):
    for name, text in (files | {"run.py": script}).items():
        project.write(name, text)
    project.workflow(f'file("out", [], "python3 run.py {arguments} > {{output}}")')
    for text in ("old", "new"):
        project.write("data/ref.fa", text)
        project.run(env={"RAW": "data"})
        assert project.read("out").strip() == text
        assert project.run(env={"RAW": "data"}).ran == []


def test_a_variable_that_only_a_config_file_names_counts(project, tool):
    project.write("run.py", OPAQUE)
    project.write("a.yml", "depth: ${DEPTH}\n")
    project.workflow('file("out", [], "python3 run.py a.yml > {output}")')
    for depth in "12":
        project.run(env={"DEPTH": depth})
        assert project.read("out") == f"old{depth}\n"


def test_a_script_that_opens_its_samples_file_in_a_folder_does_not_depend_on_the_others(project):
    project.write("run.py", "import sys; print(open(f'{sys.argv[1]}/{sys.argv[2]}.fq').read())")
    project.workflow('rule("{id}.out", [], "python3 run.py reads {id} > {output}")')
    for name in "ab":
        project.write(f"reads/{name}.fq", "old")
    project.run("a.out", "b.out")
    for name in "bc":
        project.write(f"reads/{name}.fq", "new")
    assert project.run("a.out", "b.out", "c.out").ran == ["b.out", "c.out"]


def test_no_secret_that_looks_like_a_path_is_stored(project):
    for number in range(300):  # in a folder this large, every word is noted as a start of names
        project.write(f"{number}.dat")
    project.write("run.yml", "password: hunter*2.pw\nphrase: hunter3.pw\n")
    project.workflow('file("out", [], "/bin/true run.yml --key $LICENCE > {output}")')
    project.run(env={"LICENCE": "hunter4"})
    assert not any(b"hunter" in path.read_bytes() for path in (project / ".pwflow").rglob("*") if path.is_file())
