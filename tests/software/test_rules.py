"""`container_rules`: which one a task gets, as `--why` tells, and what is said of a bad one."""

import re
import subprocess

import pytest

from pwflow.remote.software.engines import in_full
from pwflow.software.reading import read_spec

RULES = """
container_rules:
  - name: old torch
    requirements: {torch: "<2"}
    image: torch:1
  - requirements: ["Torch>=2,<3", scikit_learn]
    task: ^train/
    image: torch:2
    args: --shm-size=8g
  - {program: "^(samtools|bwa)$", image: "aligners"}
  - {branch: ^release/, remote: "example.org[:/]lab/", project: ^project$, image: frozen}
"""


def why(project, *targets):
    """Each target's container, with where that is from."""
    blocks = re.split(r"(?m)^(?=\S)", project.run(*(word for name in targets for word in ("--why", name))).out)[1:]
    return [next(iter(re.findall(r"container: (?!not by)(.*)", block)), None) for block in blocks]


@pytest.fixture
def ruled(project):
    project.write("pwflow.yml", RULES)
    project.write("old.txt", "torch==1.13.1\n")
    project.write("new.yml", "dependencies:\n  - conda-forge::scikit-learn\n  - pip:\n    - torch>=2.1\n")
    project.workflow("""
        rule("{kind}/old", run="touch {output}", software="old.txt")
        rule("{kind}/new", run="touch {output}", software="new.yml")
        file("piped", run="zcat x | time /opt/bin/bwa mem > {output}")
        file("mentioned", run="echo bwa > {output}")
        file("own", run="bwa > {output}", container="mine")
        file("none", run="bwa > {output}", container=False)
        file("half", run="bwa > {output}", container={"args": ["--net"]})
    """)
    return project


def test_the_first_rule_whose_conditions_all_hold_wins_unless_the_task_says(ruled):
    assert why(ruled, "train/old", "train/new", "test/new", "piped", "mentioned", "own", "none", "half") == [
        "torch:1, by rule 1 (old torch) of container_rules",
        "torch:2, by rule 2 of container_rules",
        None,
        "aligners, by rule 3 of container_rules",
        None,
        "mine, its own",
        None,
        "aligners, by rule 3 of container_rules",
    ]
    assert "not by rule 2, whose 'task' does not match" in ruled.run("--why", "test/new").out


def test_gits_branch_and_remote_choose_and_a_new_image_reruns(ruled):
    def git(*words):
        subprocess.run(["git", *words], cwd=ruled.path, check=True)

    git("init", "-q", "-b", "main")
    git("remote", "add", "origin", "git@example.org:lab/study.git")
    assert ruled.run("mentioned").ran == ["mentioned"]
    git("checkout", "-q", "-b", "release/1")
    assert why(ruled, "mentioned") == ["frozen, by rule 4 of container_rules"]
    assert ruled.run("-n", "mentioned").reasons == {"mentioned": "its container changed"}
    git("remote", "set-url", "origin", "https://example.org/other/study.git")
    assert ruled.run("-n", "mentioned").reasons == {}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{name: gpu, task: '(a', image: x}", "rule 2 (gpu): task: '(a' is not a regular expression"),
        ("{requirements: {torch: '=>2'}, image: x}", "rule 2: requirements: 'torch =>2' is not a name and a specifier"),
        ("{programm: a, image: x}", "rule 2: there is no key 'programm' (did you mean 'program'?)"),
        ("{task: a}", "rule 2: it has no image"),
        ("{task: , image: x}", "rule 2: task: give one regular expression"),
        ("{image: x, engine: lxc}", "rule 2: the engine 'lxc' is not one of"),
    ],
)
def test_a_bad_rule_is_named_with_its_line(project, rule, message):
    project.workflow('file("out", run="touch out")')
    project.write("pwflow.yml", f"container_rules:\n  - image: fine\n  - {rule}\n")
    assert f"pwflow.yml:3: container_rules: {message}" in project.run(status=2).err


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ("container='gone.sif'", "cannot read gone.sif"),
        ("container={'args': ['-x']}", "it names no image, and no rule gives this task one"),
        ("container={'image': 'oras://x', 'engine': 'docker'}", "docker cannot run the image oras://x"),
        ("container='x', nodes=2", "would not be in its container"),
        ("container='made.sif', after='made.sif'", "add needs='made.sif'"),
    ],
)
def test_a_container_that_cannot_work_is_refused_before_anything_runs(project, properties, message):
    project.workflow(f'file("out", run="touch out", {properties})\nfile("made.sif", run="touch made.sif")')
    assert re.search(f"Workflowfile:1: .*{re.escape(message)}", project.run(status=2).err)
    assert project.files() == []


@pytest.mark.parametrize(
    ("name", "text", "packages"),
    [
        (
            "r.txt",
            "A_b[x] >= 1.2, <2 ; os_name != 'nt'\nc==3.* \\\n --hash=sha256:0\nd\n",
            {"a-b": "1.2", "c": "3", "d": None},
        ),
        (
            "e.yml",
            "dependencies: [python=3.11.*, numpy 1.26 py311, r-base>=4.3, gcc<13]",
            {"python": "3.11", "numpy": "1.26", "r-base": "4.3", "gcc": None},
        ),
        ("x.lock", "@EXPLICIT\nhttps://h/c/linux-64/lib-z-1.3-h1_2.conda#ab\n", {"lib-z": "1.3"}),
        ("pylock.toml", '[[packages]]\nname = "six"\nversion = "1.16.0"\n', {"six": "1.16.0"}),
    ],
)
def test_the_versions_that_rules_see(tmp_path, name, text, packages):
    (tmp_path / name).write_text(text)
    assert read_spec(str(tmp_path / name), None).packages == packages


def test_a_name_with_no_registry_is_the_same_image_for_every_engine():
    for name in ("ubuntu:22.04", "lab/tool@sha256:ab"):
        assert in_full(name) == in_full("docker://" + name) == "docker.io/" + name
    for name in ("quay.io/lab/tool:1", "localhost/tool", "host:5000/tool", "oci-archive:tool.tar"):
        assert in_full(name) == name
