"""A task depends on the files and variables that it names, whether or not it declares them."""

import os
import shutil
import sys

import pytest

from tests.scenarios.rerunning import forget, set_time
from tests.testbed.needs import need

WORKFLOW = """
    import subprocess, sys
    TOOL = "global.sh"

    def helper(t):
        sh(f"cat /dev/null | bash helper.sh {t.output}")

    @file("action", params={"tool": "param.sh"})
    def action(t):
        sh(["bash", TOOL, t.output])
        sh(f"bash {t.params.tool} {t.output}")
        subprocess.run([sys.executable, "plain.py"] + t.output)
        helper(t)
        open(t.output, "w").write(open("opened" + ".txt").read())

    file("quoted", [], 'bash "{params.tool}" > {output}', params={"tool": "two words.sh"})
    file("list", [], "{params.run} {params.data} > {output}", params={"run": ["bash", "list.sh"], "data": "data.txt"})
    file("needed", {"tool": "declared.sh"}, "bash {input.tool} > {output}")
    rule("{n}.row", [], "bash {params.tool} > {output}", params=lambda w: {"tool": f"row{w.n}.sh"})
    rule("{n}.step", [], "bash step{n}.sh > {output}", setup="source env.sh")
    task("default", ["action", "quoted", "list", "needed", "1.row", "2.row", "1.step"])
"""
READERS = {
    "action": ["global.sh", "helper.sh", "param.sh", "plain.py", "opened.txt"],
    "quoted": ["two words.sh"],
    "list": ["list.sh", "data.txt"],
    "needed": ["sourced.sh"],
    "1.row": ["row1.sh"],
    "2.row": ["row2.sh"],
    "1.step": ["step1.sh", "env.sh"],
}


def test_each_file_that_a_task_names_reruns_just_that_task(project):
    project.workflow(WORKFLOW)
    project.write("declared.sh", ". ./sourced.sh")
    for names in READERS.values():
        for name in names:
            project.write(name)
    assert "warning" not in project.run().err
    for task, names in READERS.items():
        for name in names:
            project.write(name, "# edited\n")
            assert project.run("-n").reasons == {task: f"its input {name} changed"}
            project.write(name)
    assert project.run().ran == []


def test_a_module_that_a_script_imports_reruns_it_with_no_old_bytecode(project):
    project.workflow(f'file("out", run="{sys.executable} tool.py > {{output}}")')
    project.write("tool.py", "import helper; print(helper.WORD)")
    for word in ("one", "two"):
        project.write("helper.py", f"WORD = {word!r}")
        set_time(project, 1000, "helper.py")
        project.run()
        assert project.read("out") == word + "\n"


def test_a_file_that_appears_where_the_task_looks_reruns_it(project):
    project.workflow('file("out", run="(cat local.cfg || :; cat conf/*.cfg) > {output}")')
    project.write("conf/a.cfg", "a")
    project.run()
    project.write("conf/b.cfg", "b")
    project.run()
    assert project.read("out") == "ab"
    project.write("local.cfg", "local")
    project.run()
    assert project.read("out") == "localab"


@pytest.mark.parametrize(
    "task",
    [
        'run="(cat $WHERE || :) > {output}"',
        'run="(cat $X || :) > {output}", env={"X": os.environ["WHERE"]}',
        'run=lambda t: sh(f"(cat {t.params.x} || :) > out"), params={"x": os.environ["WHERE"]}',
        """run=lambda t: sh(f"(cat {os.environ['WHERE'].strip()} || :) > out")""",
    ],
    ids=["inherited", "env", "params", "computed"],
)
def test_a_value_that_names_no_file_is_not_stored_and_yet_that_file_is_awaited(project, task):
    project.workflow(f'import os\nfile("out", {task})')
    project.write("pwflow.yml", "cache: cache\n")
    project.env["WHERE"] = "wJalr/K7MDENG"
    project.run()
    assert project.run().started == []
    for path in filter(os.path.isfile, project.path.rglob("*")):
        assert b"K7MDENG" not in path.read_bytes(), path
    project.write("wJalr/K7MDENG", "here")
    project.run()
    assert project.read("out") == "here"


@pytest.mark.parametrize("run", ['"echo $GENOME $HOME $API_TOKEN > {output}"', "write"])
def test_a_variable_reruns_the_task_and_only_its_digest_is_stored(project, run):
    project.workflow(f"""
        import os
        def write(t):
            open(t.output, "w").write(os.environ["GENOME"] + os.environ["HOME"] + os.environ["API_TOKEN"])
        file("out", run={run})
    """)
    project.run(env={"GENOME": "release-19", "API_TOKEN": "a"})
    assert project.run(env={"GENOME": "release-19", "API_TOKEN": "b", "HOME": "/"}).ran == []
    assert project.run("-n", env={"GENOME": "release-38"}).reasons == {"out": "$GENOME changed"}
    assert "it also depends on $GENOME" in project.run("--why", "out").out
    assert "release-19" not in project.read(".pwflow/journal")


def test_untracked_leaves_files_and_variables_out_until_it_is_removed(project):
    project.workflow('file("out", run="cat notes/a.txt > {output}; echo $LOUD", untracked=["notes/", "$LOUD"])')
    project.write("notes/a.txt", "one")
    project.run()
    project.write("notes/a.txt", "two")
    assert project.run(env={"LOUD": "1"}).ran == []
    project.edit('"notes/", ', "")
    project.run()
    assert project.read("out") == "two"


@pytest.mark.parametrize(
    "name, command, exists",
    [
        ("history.txt", "echo {s} >> history.txt; wc -l history.txt", True),
        ("history.txt", "./append history.txt", False),
        ("run.log", "./append run.log", True),
    ],
)
def test_a_shared_log_reruns_nothing(project, name, command, exists):
    project.workflow(f"""
        rule("{{s}}.out", "{{s}}.in", "{command}; cp {{input}} {{output}}")
        file("count", "a.in", "wc -l < {name} > {{output}}", after="a.out")
        task("default", ["a.out", "b.out", "count"])
    """)
    project.write("append", '#!/bin/sh\neval "echo line >""> $1"\n').chmod(0o755)
    for source in ["a.in", "b.in"] + [name] * exists:
        project.write(source)
    project.run()
    project.write("b.in", "edited")
    assert project.run().ran == ["b.out"]
    assert len(project.read(name).splitlines()) == 3
    project.write(name, "rotated")
    assert project.run().ran == []


def test_a_file_that_a_task_keeps_rewriting_unseen_is_learned_to_be_its_own(project):
    project.workflow('file("out", "in", "./tool stats.txt; cp {input} {output}")')
    project.write("tool", '#!/bin/sh\neval "date +%N >"" $1"\n').chmod(0o755)
    project.write("stats.txt")
    project.write("in")
    project.run()
    assert project.run().ran == []
    project.write("in", "edited")
    assert "during the run" not in project.run().err


def test_an_output_that_a_command_names_is_made_first_and_followed(project):
    project.workflow("""
        file("out", run="bash made.sh > {output}")
        file("made.sh", "word", "echo echo $(cat {input}) > {output}; echo next comes out; ls out || :")
    """)
    for word in ("one", "two"):
        project.write("word", word)
        assert project.run().started == ["made.sh", "out"]
        assert project.read("out") == word + "\n"
        assert project.run().events("planned", to_check=0)


def test_an_output_with_no_record_is_not_adopted_over_a_newer_script(project):
    project.workflow('file("out", run="bash tool.sh > {output}")')
    project.write("tool.sh", "echo one")
    project.run()
    forget(project)
    assert project.run().ran == []
    forget(project)
    project.write("tool.sh", "echo two")
    assert project.run().ran == ["out"]


def test_a_checkpoint_is_set_aside_when_an_undeclared_script_changes(project):
    project.workflow('file("out", run="bash tool.sh >> {checkpoint}; false", checkpoint="state", retry=0)')
    for word in ("one", "one", "two"):
        project.write("tool.sh", f"echo {word}")
        project.run(status=2)
    assert (project.read("state._old_"), project.read("state")) == ("one\none\n", "two\n")


def test_a_copied_project_has_nothing_to_do(project):
    project.workflow('file("out", run="bash $DIR/tool.sh > {output}")')
    project.write("tool.sh", "echo one")
    project.run(env={"DIR": str(project.path)})
    project.path = shutil.copytree(project.path, project.scratch / "copy")
    assert project.run(env={"DIR": os.fspath(project.path)}).ran == []


def test_wildcards_are_filled_into_params_env_and_setup(project):
    project.workflow("""
        rule("{s}.out", run="echo {params.group} {params.more} $TAG $FIRST > {output}", setup="FIRST={s}-setup",
             params={"group": "ID:{s}", "more": ["{wildcards.s}", "{{s}}", "{other}"]}, env={"TAG": "{s}:{cores}"})
    """)
    project.run("a b.out")
    assert project.read("a b.out") == "ID:a b a b {s} {other} a b:1 a b-setup\n"
    assert project.run("a b.out").ran == []


@pytest.mark.parametrize("given", ['params={"x": "{output}.tmp"}', 'env={"X": "{input}"}', 'setup="cd {params.x}"'])
def test_a_placeholder_that_nothing_would_fill_in_is_refused(project, given):
    project.workflow(f'file("out", run="touch {{output}}", {given})')
    assert "Workflowfile:1: " in (error := project.run(status=2).err) and "is not filled in there" in error


@pytest.mark.parametrize("word", ["made", "here/made", "link"])
def test_a_task_waits_for_an_output_that_it_names_in_any_spelling(project, word):
    project.workflow(f"""
        file("out", run="cat {word} > {{output}}")
        file("made", "source", "cp {{input}} {{output}}", temp=True)
    """)
    (project.path / "here").symlink_to(".")
    (project.path / "link").symlink_to("made")
    for text in ("old", "new"):
        project.write("source", text)
        project.run("out")
        assert project.read("out") == text
        assert project.run("out").ran == []


def test_a_link_to_an_output_that_is_pointed_elsewhere_reruns_its_reader(project):
    project.workflow("""
        file("out", run="cat current.txt > {output}")
        for name in "ab":
            file(name, run=f"echo {name} > {{output}}")
    """)
    for name in "ab":
        (project / "current.txt").unlink(missing_ok=True)
        (project / "current.txt").symlink_to(name)
        project.run()
        assert project.read("out") == name + "\n"


@pytest.mark.parametrize(
    "run, name",
    [
        ('"grep -rh . data > {output}"', "data/deep/new"),
        ('"tar cf {output} data"', "data/deep/.hidden"),
        ('"cat {input}.idx > {output}", needs=glob("many/*")', "in.idx"),
        ('"PYTHONPATH=data python3 {input} > {output}", needs=["tool.py", glob("many/*")]', "data/helper.py"),
        ('"cat $(cat list) > {output}"', "data/old"),
        ('"tar cf {output} -T list"', "data/old"),
        ('"python3 walk.py data sub > {output}"', "data/deep/new"),
        ('lambda t: open(t.output, "w").write(str(os.path.getsize("DATA/OLD".lower())))', "data/old"),
        ('"cat {input}.idx > {output}"', "in.idx"),
        ('"cd $(dirname {output}) && bash ../tool.sh > out"', "tool.sh"),
        ('lambda t: open(t.output, "w").write(str(os.listdir("data")))', "data/new"),
        ('lambda t: open(t.output, "w").write(open("own.txt").read() if os.path.exists("own.txt") else "")', "own.txt"),
    ],
)
def test_folders_listings_and_paths_made_from_placeholders_count(project, run, name):
    project.workflow(f'import os\nfile("sub/out", "in", {run})')
    for path in ("in", "in.idx", "tool.sh", "data/old"):
        project.write(path, "# old")
    project.write("list", "in\ndata/old\n")
    project.write("tool.py", "import helper")
    project.write("walk.py", "import os, sys; print(list(os.walk(sys.argv[1])))")
    for number in range(20):
        project.write(f"many/{number}")
    project.run()
    assert project.run().ran == []
    project.write(name, "# new")
    assert project.run().ran == ["sub/out"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("s.sh", 'cat "$PWFLOW_INPUT_REF.idx" data/$PWFLOW_WILDCARDS_ID.txt $PWFLOW_PARAMS_DIR/b > $PWFLOW_OUTPUT'),
        (
            "s.R",
            'paths <- c(paste0(t$input$ref, ".idx"), sprintf("data/%s.txt", t$wildcards$id))\n'
            'writeLines(unlist(lapply(c(paths, file.path(t$params$dir, "b")), readLines, warn = FALSE)), t$output)',
        ),
    ],
    ids=["shell", "R"],
)
def test_paths_that_a_script_makes_from_its_task_count(project, name, text):
    if name == "s.R":
        need("Rscript", apt="r-base-core")
    project.workflow(f"""
        rule("{{id}}.out", {{"ref": "in"}}, script("{name}"), params={{"dir": "data"}})
        task("default", ["x.out", "y.out"])
    """)
    project.write(name, text)
    for path in ("in", "in.idx", "data/x.txt", "data/y.txt", "data/b"):
        project.write(path, "old")
    project.run()
    for path, expected in {"in.idx": ["x.out", "y.out"], "data/y.txt": ["y.out"], "data/b": ["x.out", "y.out"]}.items():
        project.write(path, "new")
        assert sorted(project.run().ran) == expected
    assert project.run().ran == []


def test_bytecode_and_swap_files_in_a_packed_folder_are_no_change(project):
    project.workflow('file("code.tar", run="tar cf {output} src")')
    project.write("src/m.py")
    project.run()
    project.write("src/__pycache__/m.pyc")
    project.write("src/.m.py.swp")
    assert project.run().ran == []


def test_what_an_action_names_is_followed_from_the_moment_that_its_output_is_accepted(project):
    project.workflow("""
        SETTINGS = "settings.txt"
        file("out", run=lambda t: open(t.output, "w").write(open(SETTINGS).read()))
    """)
    project.write("settings.txt", "one")
    project.write("out", "one")
    assert project.run().ran == []
    project.write("settings.txt", "two")
    assert project.run().ran == ["out"]


def test_a_misspelt_wildcard_in_params_is_refused(project):
    project.workflow('rule("{sample}.out", run="echo {params.group} > {output}", params={"group": "ID:{smaple}"})')
    assert "did you mean 'sample'" in project.run("a.out", status=2).err


def test_a_docstring_counts_for_an_action_that_reads_it(project):
    project.workflow("""
        def helper():
            "Old words."
        task("default", ["reads", "calls"])
        file("reads", run=lambda t: open(t.output, "w").write(helper.__doc__))
        file("calls", run=lambda t: open(t.output, "w").write(str(helper())))
    """)
    project.run()
    project.edit("Old words", "New words")
    assert project.run().ran == ["reads"]
    assert project.read("reads") == "New words."


def test_a_tilde_in_params_and_env_is_the_home_folder(project):
    project.workflow("""
        rule("{n}.out", run='mkdir {params.made} "$MADE"; echo {params.text} > {output}',
             params={"made": "~/p{n}", "text": "~ x"}, env={"MADE": "~/e{n}"})
    """)
    project.run("1.out", env={"HOME": str(project.scratch)})
    assert (project.scratch / "p1").is_dir() and (project.scratch / "e1").is_dir()
    assert (project.files(), project.read("1.out")) == (["1.out"], "~ x\n")
    assert project.run("1.out").ran == []


@pytest.mark.parametrize("run", ["python3 s.py data res {n}", "python3 s.py {n} data notes > {output}"])
def test_a_script_follows_the_folder_that_it_reads_and_not_the_one_that_it_fills(project, run):
    project.workflow(f"""
        rule("res/{{n}}.txt", run="{run}")
        task("default", expand("res/{{n}}.txt", n=range(4)))
    """)
    names = "source, target, n" if run.endswith("{n}") else "n, source, target"
    project.write("s.py", f"import glob, sys\n{names} = sys.argv[1:]\n" + _GATHER)
    project.write("notes/readme")
    for name in ("a", "b"):
        project.write(f"data/{name}.txt", name)
        assert len(project.run().started) == 4
        assert project.run().ran == []
    assert project.read("res/0.txt").strip() == "ab"


_GATHER = """
text = "".join(open(path).read() for path in sorted(glob.glob(source + "/*.txt")))
open(f"{target}/{n}.txt", "w").write(text)
open(f"{target}/{n}.side.txt", "w").write(text)
print(text)
"""
