"""A task depends on what it asks about: whether a file is there, what the top folder holds, which variables are set."""

import shutil

import pytest

from tests.testbed.needs import need

WRITE = 'lambda t: open(t.output, "w").write(str({}))'


def declare(project, runs):
    """One task for each action, with the outputs out/0, out/1 and so on."""
    lines = [f'file("out/{number}", "in", {run})' for number, run in enumerate(runs)]
    outputs = [f"out/{number}" for number in range(len(runs))]
    project.workflow("\n".join(["import os, pathlib", *lines, f'task("default", {outputs})']))
    project.write("in")
    return outputs


def results(project, outputs):
    return [project.read(output).strip() for output in outputs]


def test_a_test_for_a_file_is_made_again_when_the_file_comes_or_goes(project):
    need("Rscript", apt="r-base-core")
    project.write("ask.py", 'import os; print(os.path.isfile("in.flag"))')
    project.write("ask.pl", 'print -e "in.flag" ? "True" : "False"')
    project.write("ask.R", 'cat(if (file.exists("in.flag")) "True" else "False")')
    outputs = declare(
        project,
        [
            '"if [ -f in.flag ]; then echo True; else echo False; fi > {output}"',
            '"(test -e {input}.flag && echo True || echo False) > {output}"',
            '"python3 ask.py > {output}"',
            '"perl ask.pl > {output}"',
            '"Rscript ask.R > {output}"',
            WRITE.format('os.path.exists("IN.FLAG".lower())'),
            WRITE.format('pathlib.Path("IN.FLAG".lower()).is_file()'),
        ],
    )
    flag = project / "in.flag"
    for change, answer in [(lambda: None, "False"), (flag.touch, "True"), (flag.unlink, "False")]:
        change()
        project.run()
        assert results(project, outputs) == [answer] * len(outputs)
        assert project.run().ran == []


@pytest.mark.parametrize(
    "run",
    [
        '"if [ -d extra/{id} ]; then echo yes; fi > {output}"',
        '"ls extra/{id} > {output} || true"',
        '"(cd extra/{id} && cat yes) > {output} || true"',
        WRITE.format(r'"yes\n" * os.path.isdir("extra/" + t.wildcards.id)'),
    ],
    ids=["test", "ls", "cd", "action"],
)
def test_a_folder_that_a_wildcard_names_counts_for_its_own_task_once_it_appears(project, run):
    project.workflow(f"""
        import os
        rule("{{id}}.txt", [], {run})
        task("default", ["a.txt", "b.txt"])
    """)
    project.run()
    project.write("extra/b/yes", "yes\n")
    assert project.run().ran == ["b.txt"]
    assert project.read("b.txt") == "yes\n"


@pytest.mark.parametrize("path", ["{id}.in.extra", "{input}.extra"])
def test_a_file_that_a_rule_tried_to_read_counts_once_it_appears(project, path):
    project.workflow(f"""
        rule("{{id}}.txt", "{{id}}.in", "cat {path} > {{output}} 2>/dev/null || true")
        task("default", ["a.txt", "b.txt"])
    """)
    project.write("a.in")
    project.write("b.in")
    project.run()
    project.write("b.in.extra", "more")
    assert project.run().ran == ["b.txt"]
    assert project.read("b.txt") == "more"


def test_a_test_before_making_something_or_while_waiting_for_it_does_not_count(project):
    project.write("ready")
    project.write("prepare.py", 'import os\nif not os.path.isdir("cache/x"): os.makedirs("cache/x")')
    declare(
        project,
        [
            '"[ -d work ] || mkdir work; touch {output}"',
            '"[ -e stamp ] || touch stamp; touch {output}"',
            '"python3 prepare.py; touch {output}"',
            '"until [ -e ready ]; do sleep 1; done; touch {output}"',
        ],
    )
    project.run()
    for name in ("work", "cache"):
        shutil.rmtree(project / name)
    for name in ("stamp", "ready"):
        (project / name).unlink()
    assert project.run("-n").reasons == {}


def test_the_name_of_a_missing_path_that_comes_from_a_variable_is_not_stored(project):
    project.env["WHICH"] = "sesame-street"
    outputs = declare(project, ['"if [ -e $WHICH ]; then echo yes; fi > {output}"', '"ls $WHICH > {output} || true"'])
    project.run()
    assert "sesame" not in project.read(".pwflow/journal")
    project.write("sesame-street/yes")
    project.run()
    assert results(project, outputs) == ["yes", "yes"]


def test_a_name_that_a_script_computes_from_its_task_reruns_only_that_task(project):
    need("Rscript", apt="r-base-core")
    project.write("s.py", "import sys; print(open(f'meta/{sys.argv[1]}.txt').read())")
    project.write("s.R", "cat(readLines(paste0('meta/', commandArgs(TRUE)[1], '.txt')))")
    project.write("s.sh", "while getopts n: flag; do name=$OPTARG; done; cat meta/$name.txt")
    project.workflow("""
        rule("{id}.python", [], "python3 s.py {id} > {output}")
        rule("{id}.r", [], "Rscript s.R {id} > {output}")
        for id in "ab":
            file(f"{id}.shell", [], f"bash s.sh -n {id} > {{output}}")
        task("default", expand("{id}.{kind}", id=["a", "b"], kind=["python", "r", "shell"]))
    """)
    for name in "ab":
        project.write(f"meta/{name}.txt", "old\n")
    project.run()
    for name in "bc":
        project.write(f"meta/{name}.txt", "new\n")
    assert sorted(ran := project.run().ran) == ["b.python", "b.r", "b.shell"]
    assert results(project, ran) == ["new"] * 3


def test_a_name_that_a_script_computes_by_itself_may_be_any_that_fits(project):
    project.write("s.py", "print(sum(int(open(f'part{n}.txt').read()) for n in range(2)))")
    project.write("part0.txt", "1")
    project.write("part1.txt", "1")
    declare(project, ['"python3 s.py > {output}"'])
    project.run()
    project.write("part9.txt", "9")
    assert project.run().ran == ["out/0"]
    project.write("part1.txt", "2")
    project.run()
    assert project.read("out/0") == "3\n"


def test_files_that_tasks_write_and_then_read_by_computed_names_rerun_nothing(project):
    project.write("s.py", "import os, sys\nos.system(sys.argv[1])\nprint(open(f'work/{os.getpid()}.txt').read())")
    (project / "work").mkdir()
    outputs = declare(project, ["\"python3 s.py 'date > work/$PPID.txt' > {output}\""] * 3)
    for flags in ([], ["-B"]):
        assert sorted(project.run("-j3", *flags).ran) == outputs
        assert project.run().ran == []


def test_a_listing_of_the_top_folder_counts_but_not_for_the_workflow_logs_or_outputs(project):
    need("Rscript", apt="r-base-core")
    project.write("sum.py", 'import os; print(sum(int(open(f).read()) for f in os.listdir() if f.endswith(".csv")))')
    project.write("sum.R", 'cat(sum(sapply(list.files(pattern = "csv$"), scan, quiet = TRUE)))')
    add = "| xargs cat | awk '{{n += $1}} END {{print n}}' > {output}"
    outputs = declare(
        project,
        [
            f'"ls | grep csv {add}"',
            f"\"find . -name '*.csv' {add}\"",
            '"python3 sum.py > {output}"',
            '"Rscript sum.R > {output}"',
            WRITE.format('sum(int(open(f).read()) for f in os.listdir(os.getcwd()) if f[-3:] == "csv")'),
        ],
    )
    for name, value, total in [("a.csv", "1", "1"), ("b.csv", "2", "3"), ("a.csv", "5", "7")]:
        project.write(name, value + "\n")
        assert "during the run" not in project.run().err
        assert results(project, outputs) == [total] * len(outputs)
    project.write("Workflowfile", project.read("Workflowfile") + "\n# a remark\n")
    project.write("pwflow.yml", "jobs: 2\n")
    project.write("slurm-7.out", "text")
    assert project.run().ran == []


def test_a_copy_of_the_whole_project_depends_on_its_sources(project):
    project.write("data/deep/x", "old")
    declare(project, ['"tar cf - --exclude=out . | tar xOf - ./data/deep/x > {output}"'])
    project.run()
    assert project.run().ran == []
    project.write("data/deep/x", "new")
    project.run()
    assert project.read("out/0") == "new"


SEARCHES = [
    '"env | sort | grep ^APP_ | cut -d= -f2 | xargs > {output}"',
    '"for name in ${!APP_@}; do echo ${!name}; done | xargs > {output}"',
    '"python3 pick.py > {output}"',
    '"Rscript pick.R > {output}"',
    WRITE.format('__import__("pick").picked()'),
]


@pytest.fixture
def searching(project):
    need("Rscript", apt="r-base-core")
    project.write(
        "pick.py",
        "import os\ndef picked():\n"
        '    return " ".join(v for k, v in sorted(os.environ.items()) if k.startswith("APP_"))\n'
        'if __name__ == "__main__":\n    print(picked())\n',
    )
    project.write("pick.R", 'all <- Sys.getenv()\ncat(all[grepl("^APP_", names(all))])')
    project.env["APP_A"] = "1"


def test_variables_that_a_loop_picks_from_the_environment_count(project, searching):
    outputs = declare(project, SEARCHES)
    for name, value, picked in [("APP_A", "1", "1"), ("APP_A", "2", "2"), ("APP_B", "3", "2 3")]:
        project.env[name] = value
        project.run()
        assert results(project, outputs) == [picked] * len(outputs)
    project.env["WINDOWID"] = "77"
    assert project.run().ran == []


def test_untracked_leaves_out_the_variables_of_a_loop(project, searching):
    declare(project, [run + ', untracked=["$APP_*"]' for run in SEARCHES])
    project.run()
    project.env["APP_A"] = "2"
    project.env["APP_B"] = "3"
    assert project.run().ran == []


def test_any_number_of_files_may_fit_a_computed_name(project):
    project.write("s.py", "print(sum(int(open(f'parts/{n}.txt').read()) for n in range(300)))")
    for number in range(300):
        project.write(f"parts/{number}.txt", "1")
    declare(project, ['"python3 s.py > {output}"'])
    project.run()
    project.write("parts/299.txt", "2")
    project.run()
    assert project.read("out/0") == "301\n"


def test_a_table_in_the_top_folder_is_data_although_its_name_has_log_in_it(project):
    declare(project, ['"ls | grep csv | xargs cat > {output}"'])
    for text in ("old", "new"):
        project.write("log_returns.csv", text)
        project.run()
        assert project.read("out/0") == text
