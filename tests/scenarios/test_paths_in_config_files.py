"""A task depends on the sources that its config files, sample sheets and Makefiles name."""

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
        file("copy", "{name}", "cp {{input}} {{output}}")
        task("default", ["named", "declared", "action", "copy"])
    """)
    project.run()
    project.write("data/other.fa", "new")
    assert project.run().ran == []
    project.write(path, "new")
    assert sorted(ran := project.run().ran) == ["action", "declared", "named"]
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


def test_a_sample_does_not_depend_on_the_others_in_its_sheet(project, tool):
    project.write("samples.csv", "a,reads/a.fq\nb,reads/b.fq\nref,data/ref.fa\n")
    project.workflow("""
        rule("{id}.bam", ["reads/{id}.fq", "data/ref.fa"], "echo {id} > {output}")
        rule("{id}.vcf", "{id}.bam", "python3 tool.py samples.csv > {output}")
        task("default", ["a.vcf", "b.vcf"])
    """)
    for name in "ab":
        project.write(f"reads/{name}.fq", "old")
    project.run()
    project.write("reads/b.fq", "new")
    assert project.run().ran == ["b.bam"]
    project.write("data/ref.fa", "new")
    project.run()
    assert project.read("a.vcf") == project.read("b.vcf") == "new"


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
