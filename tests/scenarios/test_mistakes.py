"""A mistake shows the user's line and its cause, and suggests the likely name. Unless it is harmless, nothing runs."""

import pytest

MISTAKES = {
    'fille("b", run="touch b")': "did you mean 'file'?",
    'file("b", run="touch b", coers=2)': "did you mean 'cores'?",
    'file("b", inputs="a", run="touch b")': "did you mean 'input'?",
    'file("b", run="touch {ouput}")': "output",
    'file("b", {"reads": "a"}, "cp {input.raeds} {output}")': "reads",
    'file("b", "a", "cp {input[1]} {output}")': "input[1]",
    'file("b", "smaple.txt", "cp {input} {output}")': "did you mean 'sample.txt'?",
    'file("b", run="touch b", mem="8 gigs")': "mem: '8 gigs' is not a size",
    'file("b", run="touch b", timeout="soon")': "timeout: 'soon' is not a duration",
    'file("b", run="touch b", cores="many")': "cores: 'many' is not a number",
    'file("b", run="touch b", temp=True, keep=True)': "both 'temp' and 'keep'",
    'file("b", run="touch b", atomic=True)': "must write to {output}",
    'file("b", run="touch b", container=3)': "container: 3 is not the name or the path of an image",
    'file("b", run=["touch", "b"])': "run must be a command or a function",
    'file("b", 5, "touch b")': "5 is not a path",
    'file("b", [None], "touch b")': "None is not a path",
    'file("b", lambda w: "a", "touch b")': "only a rule's input may be a function",
    'file("", run="touch b")': "is not a path",
    'file("b", run="touch b", threads=2)': "did you mean 'cores'?",
    'file("b", run="touch b", mem=8000)': "give a unit, as in '8000M'",
    'file("b", "cp a b")': "pass it as run=",
    'file("b", ".", "ls > {output}")': "could never be up to date",
    "file()": "missing 1 required positional argument",
    'file("a", run="touch a")': "the one at Workflowfile:1",
    'task("a")': "two tasks claim 'a'",
    'file("b", "b", "touch b")': "depends on itself",
    'rule("{x}.b", "{y}.a", "true")': "{y}, which is not in the output",
    'rule("{input}.b", run="true")': "cannot be called 'input'",
    'rule("{x:[}.b", run="true")': "{x:[}",
    'rule(["{x}.b", "c"], run="true")': "the same wildcards",
    'rule("{x:b}", lambda w: {}[w.x], "true")': "KeyError: 'b'",
    'rule("{x:b}", lambda w: w.y, "true")': "no value is named 'y'",
    'file("b", run="touch b"': "SyntaxError",
    'include("Workflowfile")': "includes itself",
    'include("sample.text")': "did you mean 'sample.txt'?",
    "from pwflow import rulle": "did you mean 'rule'?",
    'param("needed")': "give it as needed=VALUE",
    'raise SystemExit("no samples")': "no samples",
    'lock = __import__("threading").Lock(); file("b", run=lambda: lock)': "uses lock",
}


@pytest.mark.parametrize(("line", "cause"), MISTAKES.items())
def test_a_mistake_in_a_workflowfile(project, line, cause):
    project.write("sample.txt")
    project.workflow(f'file("a", run="touch {{output}}")\n{line}\n')
    error = project.run("a", "b", status=2).err
    assert "pwflow: Workflowfile:2: " in error
    assert cause in error
    assert f"    {line}\n" in error
    assert "Traceback" not in error
    assert project.files() == ["sample.txt"]


def test_an_exception_in_a_helper_shows_both_of_the_users_lines(project):
    project.write("helper.py", "import json\ndef load():\n    return json.loads('{')\n")
    project.workflow("import helper\nhelper.load()")
    error = project.run(status=2).err
    assert error.startswith("pwflow: helper.py:3: JSONDecodeError")
    assert "called from Workflowfile:2" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reprot"], "did you mean 'report'?"),
        (["dept=3"], "did you mean 'depth'?"),
        (["depth=deep"], "depth=deep is not a whole number"),
        (["-f", "Workflowfle"], "did you mean 'Workflowfile'?"),
        (["-C", "nowhere"], "cannot change to nowhere"),
        (["--keepgoing"], "did you mean '--keep-going'?"),
        (["-j", "hosts.yml"], "hosts.yml:3: "),
        (["-j", "hosts.yml"], "did you mean 'cores'?"),
        ([""], "'' is not a path"),
    ],
)
def test_a_mistake_on_the_command_line(project, arguments, cause):
    project.write("hosts.yml", "hosts:\n  - name: localhost\n    coers: 2\n")
    project.workflow('param("depth", 1)\ntask("report", run="touch ran")')
    assert cause in project.run(*arguments, status=2).err
    assert project.files() == ["hosts.yml"]


def test_a_missing_workflow_is_named(project):
    assert "no Workflowfile in this folder" in project.run(status=2).err
