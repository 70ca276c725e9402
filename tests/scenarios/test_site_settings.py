"""One workflow at many sites: resources by rule, profiles, and params from files."""

import json
import re

import pytest

import pwflow

STEPS = """
rule("{n}.bam", run="echo {cores} {mem_mb} > {output}", name="align", mem="10M")
rule("{n}.tmp", "{n}.bam", "cp {input} {output}", temp=True)
task("default", file("all", "1.tmp", "cp {input} {output}"))
"""
SETTINGS = """\
jobs: 4
rules:
  align: {mem: 20M, cores: 2}
profiles:
  big:
    retry: 3
    rules:
      align:
        cores: [1, 3]
"""
PARAMS = """
import json
values = [param("n", 1), param("id", "x"), param("ids", ["x"]), param("free", None), param("opts", {"k": 1.5})]
file("out", run="printf %s {params.values} > {output}", params={"values": json.dumps(values)})
"""


def shown(project, *args, **options):
    rows = [re.split("  +", line) for line in project.run("--show-config", *args, **options).out.splitlines()]
    return {name: tuple(rest) for name, *rest in rows}


def test_each_layer_wins_over_the_one_before_and_reruns_nothing(project):
    project.workflow(STEPS)
    project.write("pwflow.yml", SETTINGS)
    flags = ["--profile", "big", "--set", "align.mem=30M", "--set={n}.tmp.retry=1", "--set", "all.priority=2"]
    for args, given in (([], "2 20\n"), (flags[:2], "3 20\n"), (flags, "3 30\n")):
        project.run("-B", *args)
        assert project.read("all") == given
        assert project.run().started == project.run(*flags).started == []
    rows = shown(project, *flags)
    assert rows["rules.align.mem"] == ("30M", "command line")
    assert rows["rules.align.cores"] == ("1,3", "pwflow.yml:9 (profile big)")
    assert (rows["retry"], rows["jobs"]) == (("3", "pwflow.yml:6 (profile big)"), ("4", "pwflow.yml:1"))


def test_a_profile_may_be_the_users_own(project):
    home = project.scratch / ".config/pwflow"
    home.mkdir(parents=True)
    (home / "pwflow.yml").write_text("profiles:\n  site: {hosts: site.yml}\n  big: {retry: 9}\n")
    (home / "site.yml").write_text("hosts: [localhost]")
    project.write("pwflow.yml", SETTINGS)
    env = {"HOME": str(project.scratch), "XDG_CONFIG_HOME": ""}
    assert shown(project, "--profile", "site", env=env)["hosts"][0] == f"{home}/site.yml"
    assert shown(project, "--profile", "big", env=env)["retry"][0] == "3"


def test_a_rule_that_later_declares_can_be_set(project):
    project.workflow("""
        found = later([], lambda: file("x", run="echo {cores} > x", name="found"))
        task("default", found)
    """)
    project.run("-j2", "--set", "found.cores=2")
    assert project.read("x") == "2\n"


def test_a_program_gives_rules_for_one_run(project, monkeypatch):
    monkeypatch.chdir(project.path)
    workflow = pwflow.Workflow()
    workflow.rule("{n}.txt", run="echo {cores} > {output}", name="step")
    workflow.run("1.txt", jobs=2, rules={"step": {"cores": (1, 8)}})
    workflow.run("2.txt", jobs=2)
    assert (project.read("1.txt"), project.read("2.txt")) == ("2\n", "1\n")


def test_params_come_from_files_in_the_types_of_their_defaults(project):
    project.workflow(PARAMS)
    project.write("pwflow.yml", "params: {n: 2.0, id: 007, free: [1, '2', 007, no, 1e-3, true]}")
    project.run()
    assert json.loads(project.read("out")) == [2, "007", ["x"], [1, "2", "007", "no", 0.001, True], {"k": 1.5}]
    project.write(
        "p.json", json.dumps({"n": 3, "id": "NA", "ids": [1, "a,b"], "free": None, "opts": {"k": 2}}, indent="\t")
    )
    project.run("--params", "p.json", "n=4")
    assert project.read("out") == json.dumps([4, "NA", ["1", "a,b"], None, {"k": 2.0}])
    rows = shown(project, "--params", "p.json", "n=4")
    assert (rows["params.n"], rows["params.id"]) == (("4", "command line"), ("NA", "p.json:3"))


@pytest.mark.parametrize(
    ("settings", "args", "message"),
    [
        ("", ["--set", "allign.mem=1G"], "--set: the workflow has no rule 'allign' (did you mean 'align'?)"),
        ("", ["--set", "align.threads=4"], "'threads' is not a property that can be set here (did you mean 'cores'?)"),
        ("", ["--set", "align=4"], "like align.mem=64G"),
        ("", ["--set", "align.cores=8-2"], "is not a range"),
        ("\nrules: {sort: {mem: 1G}}", [], "pwflow.yml:2: rules: the workflow has no rule 'sort'; its rules are align"),
        ("rules:\n  align:\n    mem: lots", [], "pwflow.yml:3: rules: for 'align', mem: "),
        ("rules: {align: 4}", [], "pwflow.yml:1: expected the resources of 'align'"),
        (SETTINGS, ["--profile", "bigg"], "(did you mean 'big'?)"),
        ("profiles: {a: {job: 2}}", ["--profile", "a"], "unknown setting 'job' (did you mean 'jobs'?)"),
        ("params: {dept: 2}", [], "pwflow.yml:1: the workflow reads no param 'dept' (did you mean 'depth'?)"),
        ("params: {depth: deep}", [], "pwflow.yml:1: depth=deep is not a whole number"),
        ("params: {depth: [1]}", [], "pwflow.yml:1: the param 'depth' must be of the same kind as its default"),
        ("params: {depth: }", [], "pwflow.yml:1: the param 'depth' has no value"),
        ("", ["--params", "none.yml"], "none.yml: cannot read this file"),
    ],
)
def test_a_mistake_is_refused(project, settings, args, message):
    project.workflow(STEPS + 'param("depth", 1)')
    project.write("pwflow.yml", settings)
    assert message in project.run(*args, status=2).err
    assert project.files() == ["pwflow.yml"]


def test_a_makefiles_targets_take_resources_too(project):
    project.write(
        "Makefile", "all: a.x b.x\n# pwflow: cores=1\n%.x:\n\ttest -e $@.tried || ! touch $@.tried\n\ttouch $@\n"
    )
    project.write("pwflow.yml", 'rules: {"%.x": {retry: 1, cores: [2, 3]}}')
    assert "did you mean 'all'" in project.run("--set", "alll.cores=2", status=2).err
    run = project.run("-j4", "--set", "b.x.cores=3")
    assert {event["task"]: event["cores"] for event in run.events("attempt_started")} == {"a.x": 2, "b.x": 3}
