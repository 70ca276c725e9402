"""What each name in a Workflowfile means."""

import pytest


def test_the_first_declaration_is_the_default_unless_one_is_named_so(project):
    project.workflow("""
        rule("{x}.never", run="false")
        file("first", run="touch {output}")
        file("second", run="touch {output}")
    """)
    assert project.run().ran == ["first"]
    project.edit('file("first"', 'task("default", "second")\nfile("first"')
    assert project.run().ran == ["second"]


def test_inputs_and_outputs_may_be_paths_tasks_lists_and_dicts(project):
    project.write("in/a", "a")
    project.write("in/b", "b")
    project.workflow("""
        from pathlib import Path
        pair = file({"one": Path("deep/er/1"), "rest": ["2", "3"]}, {"first": Path("in/a"), "all": glob("in/*")},
                    "cat {input.first} > {output.one}; cat {input.all} | tee {output.rest} > /dev/null")
        joined = file("joined", [pair, (name for name in ["in/b"]), match("in/{x}")[:1]], "cat {input} > {output}")
        task("default", joined)
    """)
    project.run()
    assert project.read("joined") == "a" + "ab" + "ab" + "b" + "a"


def test_every_spelling_of_a_path_is_one_file(project):
    project.workflow("""
        import os
        file("./out//a", run="echo made >> log; touch {output}")
        file("b", ["out/a", os.path.abspath("out/a"), "out/../out/./a"], "echo {input[1]} > {output}")
    """)
    project.run("b", project / "out/a")
    assert project.read("log") == "made\n"
    assert project.read("b") == f"{project / 'out/a'}\n"


def test_rules_take_patterns_functions_and_params(project):
    project.write("reads/x_1.fq", "1")
    project.write("reads/x_2.fq", "2")
    project.workflow(r"""
        rule(r"{folder:.+}/{n:\d+}.txt", run="echo {folder} {n} > {output}")
        rule("{s}.both", lambda w: {"mates": glob(f"reads/{w.s}_*.fq")}, "cat {input.mates} > {output}")
        rule("{s}.upper", {"text": "{s}.both", "extra": lambda w: [f"a/b/{len(w.s)}.txt"]},
             "echo {params.name} $(cat {input.text} {input.extra}) > {output}", params=lambda w: {"name": w.s.upper()})
    """)
    project.run("x.upper")
    assert project.read("x.upper") == "X 12a/b 1\n"
    assert "no task can make it" in project.run("a/one.txt", status=2).err


def test_a_python_action_sees_its_task(project):
    project.write("a.in", "12345")
    project.workflow("""
        import os

        @rule("{name}.out", {"data": "{name}.in"}, params={"k": (1, 2)}, cores=1.5)
        def describe(t):
            facts = [t.name, t.input, t.input.data, t.wildcards.name, t.params.k, t.input_bytes, t.cores, t.host]
            with open(t.output, "w") as out:
                print(*facts, t.attempt, os.environ["PWFLOW_TASK"], sh(["cat", t.input], capture=True), file=out)
    """)
    project.run("-j2", "a.out")
    assert project.read("a.out") == "a.out a.in a.in a (1, 2) 5 2 localhost 1 a.out 12345\n"


def test_names_can_be_imported_in_a_workflowfile_and_in_its_modules(project):
    project.write(
        "steps.py",
        "from pwflow import file, sh\n"
        "def act(t):\n    sh(f'echo hello > {t.output}')\n"
        "def declare(name):\n    return file(name, run=act)\n",
    )
    project.workflow("""
        from pwflow import task
        import steps
        task("default", steps.declare("greeting"))
    """)
    project.run()
    assert project.read("greeting") == "hello\n"


def test_a_named_task_always_runs_and_declaring_it_again_adds_inputs(project):
    project.workflow("""
        task("all", file("a", run="touch a"))
        task("all", file("b", run="touch b"), "echo {input}")
        task("all", file("c", run="touch c"))
    """)
    assert project.run("all").out == "a b c\n"
    assert project.run("all").ran == ["all"]


def test_task_arguments_reach_commands_functions_and_inputs(project):
    project.workflow("""
        rule("{x}.txt", run="echo {x} > {output}")
        task("show", "{what}.txt", "echo {times} $(cat {input})", args=["what", "times"])
        task("add", run=lambda t: print(int(t.args.x) + int(t.args.y)), args=["x", "y"])
        task("default", "add[20, 22]")
    """)
    assert project.run("show[it; is,3]").out == "3 it; is\n"
    assert project.run().out == "42\n"
    assert "add[x,y]" in project.run("add[1]", status=2).err


def test_include_and_namespace_split_a_workflow(project):
    project.write("parts/one.py", 'task("build", "prepare", f"echo build {WORD}")\ninclude("two.py")')
    project.write("parts/two.py", 'task("prepare", "top", "echo prepare")\nDEFINED = "there"')
    project.workflow("""
        WORD = "shared"
        task("top", run="echo top")
        task("prepare", run="echo wrong one")
        with namespace("a"), namespace("b"):
            include("parts/one.py")
            include("parts/one.py")
        task("default", "a:b:build", f"echo {DEFINED}")
    """)
    run = project.run()
    assert run.out == "top\nprepare\nbuild shared\nthere\n"
    assert run.ran == ["a:b:build", "a:b:prepare", "default", "top"]


@pytest.mark.parametrize(
    ("default", "word", "value"),
    [(1, "7", 7), (0.5, "2", 2.0), ("x", "007", "007"), (True, "no", False), (True, "0", False), ([1], "3,4", [3, 4])],
)
def test_a_param_has_the_type_of_its_default(project, default, word, value):
    project.workflow(f'print(repr(param("p", {default!r})))')
    assert project.run(f"p={word}").out == f"{value!r}\n"
    assert project.run().out == f"{default!r}\n"


def test_env_and_setup_reach_commands_and_python_actions(project):
    project.workflow("""
        import os
        given = {"env": {"A": "1 2", "N": 3}, "setup": ["export B=from-setup", "greet() { echo hi; }"]}
        file("command", run='echo "$A" $N $B $OUTER $(greet) > {output}', **given)
        file("python", run=lambda t: sh(f'echo "{os.environ["A"]}" $N $B $OUTER > {t.output}'), **given)
        file("plain", run=lambda t: sh(f'echo "[$A$B]" > {t.output}'), after="python")
    """)
    project.run("command", "plain", env={"OUTER": "outer"})
    assert project.read("command") == "1 2 3 from-setup outer hi\n"
    assert project.read("python") == "1 2 3 from-setup outer\n"
    assert project.read("plain") == "[]\n"


@pytest.mark.parametrize("action", ['"touch {output}"', "lambda t: open(t.output, 'w').close()"])
def test_a_failing_setup_fails_the_task(project, action):
    project.workflow(f'file("a", run={action}, setup="no-such-module load x")')
    assert "no-such-module: command not found" in project.run(status=2).err
    assert project.files() == []
