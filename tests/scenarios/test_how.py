"""--how tells what was run, from the journal alone."""

import json
import shutil

import pytest

from tests.checkout import FIXTURES
from tests.scenarios.test_stored_formats import restore

CHAIN = """
DEPTH = param("depth", 10)
rule("mid/{s}", "{s}.in", "sh tool.sh {input} {params.tag} $REF > {output}", name="first", params={"tag": "t-{s}"})
file("copy", "mid/a", "cp {input} {output}", temp=True)

@file("end", "copy", cores=2)
def finish(t):
    open(t.output[0], "w").write(str(DEPTH))

task("default", "end")
"""


def how(project, path):
    return json.loads(project.run("--how", path, "--json").out)


@pytest.fixture
def built(project):
    project.workflow(CHAIN)
    project.write("tool.sh", 'cat "$1"')
    project.write("a.in", "a")
    project.run("-j2", "depth=30", env={"REF": "hg38"})
    return project


def test_it_outlasts_the_logs_and_the_workflowfile(built):
    shutil.rmtree(built / ".pwflow/runs")
    built.workflow("not Python")
    told = how(built, "./end")
    assert (told["state"], told["changed"]) == ("unchanged", False)
    end, copy, mid = told["tasks"]
    assert (end["rule"], end["cores"], end["parameters"], end["host"]) == ("finish", 2, {"depth": 30}, "localhost")
    assert "write(str(DEPTH))" in end["source"]
    assert (copy["command"], copy["outputs"][0]["state"]) == ("cp mid/a copy", "missing")
    assert (mid["command"], mid["params"]) == ("sh tool.sh a.in t-a $REF > mid/a", {"tag": "t-a"})
    assert (mid["variables"], [file["path"] for file in mid["discovered"]]) == (["REF"], ["tool.sh"])
    assert mid["inputs"][0]["digest"] == mid["outputs"][0]["digest"]
    text = built.run("--how", "end").out
    for part in ("end is still as it was made", "mid/a (first, Workflowfile:2)", "tag=t-a", "; a source", "$REF"):
        assert part in text


def test_it_tells_what_has_changed_since(built):
    built.write("end", "31")
    built.write("a.in", "b")
    told = how(built, "end")
    assert told["changed"]
    assert told["tasks"][2]["inputs"][0]["state"] == "changed"
    built.run("first")
    told = how(built, "end")
    assert [task["task"] for task in told["tasks"]] == ["end", "copy"]
    assert told["tasks"][1]["inputs"][0]["remade"]


def test_what_was_accepted_is_still_told_as_it_ran(built):
    before = how(built, "mid/a")["tasks"][0]
    built.edit("sh tool.sh", "bash tool.sh")
    built.write("a.in", "b")
    built.run("-t", "mid/a")
    built.run("mid/a")
    after = how(built, "mid/a")["tasks"][0]
    assert (after["command"], after["inputs"][0]["digest"]) == (before["command"], before["inputs"][0]["digest"])
    assert "-t has since accepted it" in after["notes"][0]


def test_the_journal_holds_no_secret(project):
    project.workflow("""
        import os
        key, outer = param("api_key"), os.environ["OUTER"]
        file("a", run=f"sh tool.sh {key} {outer}; cat {key} {os.environ['A_TOKEN']} || :")
        file("b", run="echo {params.db.password} own-secret https://me:in-url@x.org > b", env={"X": "own-secret"},
             params={"db": {"password": "in-params"}, "same": outer}, setup=f"Y={outer}; export DB_PASS='in-setup'")
        task("default", ["a", "b"])
    """)
    project.write("tool.sh", "touch a")
    project.run("api_key=from-line/x", env={"OUTER": "from-shell", "A_TOKEN": "from-shell.y"})
    stored = project.read(".pwflow/journal")
    assert not [word for word in ("from-line", "from-shell", "own-secret", "in-url", "in-params") if word in stored]
    assert "in-setup" not in stored + project.logs()[0].read_text()
    assert how(project, "a")["tasks"][0]["command"] == "sh tool.sh ${api_key} ${OUTER}; cat ${api_key} ${A_TOKEN} || :"


def test_other_ways_to_a_file(project):
    project.workflow("""
        file("d/", run="echo x > d/x")
        file("real/y", "d/x", "cp {input} {output}; touch {output}.idx", atomic=True)
        task("default", "real/y")
    """)
    project.run()
    (project / "link").symlink_to("real")
    for path in ("link/y", "real/y.idx", project / "real/y"):
        assert [task["task"] for task in how(project, path)["tasks"]] == ["real/y", "d"]
    assert how(project, "real/y")["tasks"][0]["command"] == "cp d/x real/y; touch real/y.idx"
    assert how(project, "d/x")["file"] == "d"
    assert how(project, "Workflowfile")["state"] == "source"
    assert "did you mean 'real/y'" in project.run("--how", "real/z", status=2).err


def test_a_stored_journal_still_tells(project):
    shutil.copytree(FIXTURES / "provenance-1", project / ".pwflow")
    end, _, mid = how(project, "end")["tasks"]
    assert (end["function"], end["parameters"], mid["params"]) == ("finish", {"depth": 30}, {"tag": "t-a"})
    assert (mid["command"], "accepted" in mid) == ("sh tool.sh a.in t-a $REF > mid/a", True)


@pytest.mark.parametrize("sample", ["state-1", "state-2"])
def test_an_older_record_tells_what_is_known(project, sample):
    restore(project, FIXTURES / sample)
    task = how(project, "gathered")["tasks"][0]
    assert (len(task["inputs"]), task["host"]) == (70, "localhost")
    assert "an earlier version of pwflow" in task["notes"][0]
    assert ("command" in task) == (sample == "state-2")  # the first logs held no commands
    shutil.rmtree(project / ".pwflow/runs")
    assert "command" not in how(project, "gathered")["tasks"][0]
    assert "adopted it" in project.run("--how", "adopted").out


def test_a_result_from_the_cache_says_so(built):
    built.run("--cache", built.scratch / "cache", "-B", "mid/a")
    built.run("--clean", "mid/a")
    built.run("--cache", built.scratch / "cache", "mid/a")
    task = how(built, "mid/a")["tasks"][0]
    assert (task["cached"], task["command"]) == (True, "sh tool.sh a.in t-a $REF > mid/a")


def test_each_part_has_its_own_params_and_no_secret_one_is_stored(project):
    project.write("part.py", "rule(\"{n}.txt\", run=f\"echo {param('depth', 1)} {param('api_key')} > {{output}}\")")
    project.write("values.yml", "api_key: from-file")
    project.workflow("""
        include("part.py", prefix="a/", params={"depth": 30, "api_key": "from-include"})
        include("part.py", prefix="b/")
    """)
    project.run("--params", "values.yml", "a/1.txt", "b/1.txt")
    assert project.read("a/1.txt") + project.read("b/1.txt") == "30 from-include\n1 from-file\n"
    tasks = [how(project, f"{part}/1.txt")["tasks"][0] for part in "ab"]
    assert [(task["rule"], task["parameters"]["depth"]) for task in tasks] == [("a/{n}.txt", 30), ("b/{n}.txt", 1)]
    assert "from-" not in project.read(".pwflow/journal") + project.logs()[0].read_text()


def test_show_config_masks_params_named_like_credentials(project):
    project.write("values.yml", "api_key: hidden-1\ndb: {password: hidden-2, host: shown-1}")
    project.workflow('task("default")')
    out = project.run("--show-config", "--params", "values.yml", "token=hidden-3", "depth=shown-2").out
    assert (out.count("hidden"), out.count("(secret)"), out.count("shown-")) == (0, 3, 2)
