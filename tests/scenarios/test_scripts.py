"""`script`, with real interpreters."""

import pytest

from tests.testbed.needs import need

WORKFLOW = """
    rule({{"main": "out/{{id}}.txt", "more": ["out/{{id}}.1", "out/{{id}}.2"]}}, ["in 1", "in 2"], script("{}"),
         params={{"title": 'A "{{id}}" é\\\\', "sizes": [1, 2.5], "deep": {{"on": True}}}}, log="{{id}}.log", cores=1)
"""
EXPECTED = ["in 1", "in 2", 'A "x" é\\', "1", "2.5", "x", "x.log", "first"]
SCRIPTS = {
    "py": (
        """
import os
from helper import WORD
assert __name__ == "__main__" and t.params.deep["on"] and os.listdir(t.scratch) == []
print(*t.input, t.params.title, *t.params.sizes, t.wildcards.id, t.log, WORD, sep="\\n", file=open(t.output.main, "w"))
sh(["touch", t.output.more])
print("done")
""",
        'WORD = "first"',
    ),
    "R": (
        """
rm(list = ls())
source("code/helper.R")
stopifnot(t$params$deep$on, dir.exists(t$scratch), t$cores == 1, sys.nframe() == 0, dim(t(1:2)) == 1:2)
writeLines(c(t$input, t$params$title, t$params$sizes, t$wildcards$id, t$log, WORD), t$output$main)
invisible(file.create(t$output$more))
cat("done\\n")
""",
        'WORD <- "first"',
    ),
    "sh": (
        """#!/bin/sh
. "$(dirname "$0")/helper.sh"
test -d "$PWFLOW_SCRATCH" -a "$PWFLOW_PARAMS_DEEP_ON" = True
printf '%s\\n' "$PWFLOW_INPUT" "$PWFLOW_PARAMS_TITLE" $PWFLOW_PARAMS_SIZES $PWFLOW_WILDCARDS_ID $PWFLOW_LOG $WORD \\
    > $PWFLOW_OUTPUT_MAIN
touch $PWFLOW_OUTPUT_MORE
echo done
""",
        "WORD=first",
    ),
}


@pytest.mark.parametrize("ending", SCRIPTS)
def test_a_script_is_told_its_task_and_depends_on_what_it_imports(project, ending):
    need("Rscript", apt="r-base-core")
    project.workflow('include("code/rules.py")')
    project.write("code/rules.py", WORKFLOW.format(f"a b.{ending}").strip())
    for name, text in zip(("a b", "helper"), SCRIPTS[ending], strict=True):
        project.write(f"code/{name}.{ending}", text)
    for name in ("in 1", "in 2"):
        project.write(name)
    project.run("out/x.txt")
    assert project.read("out/x.txt").splitlines() == EXPECTED
    assert project.read("x.log") == "done\n"
    assert project.run("out/x.txt").started == []
    for name, old, new in [(f"helper.{ending}", "first", "second"), (f"a b.{ending}", "done", "over")]:
        project.edit(old, new, "code/" + name)
        assert project.run("out/x.txt").ran == ["out/x.txt"]
    project.edit("2.5", "3", "code/rules.py")
    project.run("out/x.txt")
    assert project.read("out/x.txt").split("\n")[4:8] == ["3", "x", "x.log", "second"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.py", "\n1 / 0", 'File "s.py", line 2'),
        ("s.R", 'stop("no good")', "Error: no good"),
        ("s.sh", "false | true\ntouch a", "exit status 1"),
        ("s", '#!/usr/bin/perl -w\ndie "no $ENV{PWFLOW_OUTPUT}"', "no a at s line 2"),
        ("other.sh", None, "other.sh"),
    ],
)
def test_a_script_that_fails_fails_its_task(project, name, text, message):
    need("Rscript", apt="r-base-core")
    project.workflow(f'file("a", run=script("{name}"))')
    if text:
        project.write(name, text)
    assert message in project.run(status=2).err


def test_r_still_reads_the_projects_profile(project):
    need("Rscript", apt="r-base-core")
    project.write(".Rprofile", 'WORD <- "mine"\n')
    project.write("s.R", "writeLines(WORD, t$output)")
    project.workflow('file("a", run=script("s.R"), atomic=True)')
    project.run()
    assert project.read("a") == "mine\n"


def test_a_script_may_take_more_inputs_than_a_variable_holds(project):
    names = [project.write(f"in/{'x' * 200}{number}").name for number in range(1000)]
    project.write("s.sh", 'wc -l < "$PWFLOW_INPUT_LIST" > "$PWFLOW_OUTPUT"')
    project.workflow('file("a", glob("in/*"), script("s.sh"))')
    project.run()
    assert int(project.read("a")) == len(names)


def test_a_script_gets_no_variable_of_a_script_that_has_started_the_run(project):
    project.workflow('file("out", run=script("s.sh"), params={"x": None})')
    project.write("s.sh", "echo ${PWFLOW_PARAMS_X-none} > $PWFLOW_OUTPUT")
    project.run(env={"PWFLOW_PARAMS_X": "outer"})
    assert project.read("out") == "none\n"


def test_two_params_that_would_share_a_variable_are_refused(project):
    project.workflow('file("out", run=script("s.sh"), params={"n": 5, "N": 100})')
    project.write("s.sh", "echo $PWFLOW_PARAMS_N > $PWFLOW_OUTPUT")
    assert "two values would reach the script as $PWFLOW_PARAMS_N" in project.run(status=2).err
