"""Workflows of unusual size, and names that hold anything."""

import json
import os
import sys

import pytest

from tests.project import Project

AWKWARD = ["a b", "it's", 'say "x"', "$(touch ran)", "`touch ran`", "{input} {x}", "new\nline", "\udcff\udcfe", "*;&"]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "ssh"])
def test_awkward_characters_in_paths_folder_and_environment_are_only_text(tmp_path, request, remote):
    text = "".join(AWKWARD)
    project = Project(tmp_path / text, tmp_path / "scratch")
    request.addfinalizer(project.close)
    hosts = ["-j", request.getfixturevalue("ssh_hosts").write_hosts(project.scratch)] if remote else []
    project.env["INHERITED"] = text
    project.workflow(f"""
        NAMES = [m.name for m in match("in/{{name}}")]
        rule("one/{{name}}", "in/{{name}}", "cp {{input}} {{output}}", temp=True)
        rule("two/{{name}}", "one/{{name}}", '''(cat "{{input}}"; printf %s '{{name}}') > {{output}}''', atomic=True)
        rule("three/{{name}}", "two/{{name}}", lambda t: sh(["cp", t.input, t.output]))
        file("env", run='printf %s "$INHERITED" "$OWN" "$PWD" > {{output}}', env={{"OWN": {text!a}}})
        task("default", ["env", expand("three/{{name}}", name=NAMES)])
    """)
    for name in AWKWARD:
        project.write(f"in/{name}", "from ")
    sources = project.files()
    assert len(project.run("-n", "-s").out.splitlines()) == 1 + 3 * len(AWKWARD)
    assert len(project.run(*hosts).ran) == 1 + 3 * len(AWKWARD)
    assert (project / "env").read_bytes() == os.fsencode(text * 2 + str(project.path))
    for name in AWKWARD:
        assert (project / f"three/{name}").read_bytes() == os.fsencode("from " + name)
    assert project.run(*hosts).ran == []
    project.run("--clean")
    assert project.files() == sources
    assert not list(tmp_path.rglob("ran"))


def test_a_gather_over_100000_files_runs_or_points_to_input_list(project):
    project.workflow("""
        FILES = [f"a-folder-with-a-rather-long-name-as-data-sets-have/{i // 1000}/{i % 1000}" for i in range(100_000)]
        file("listed", FILES, "wc -l < {input_list} > {output}")
        file("spelled", FILES, "ls {input} > {output}")
    """)
    folder = project / "a-folder-with-a-rather-long-name-as-data-sets-have"
    for i in range(1000):
        project.write(f"{folder.name}/0/{i}")
    for i in range(1, 100):
        (folder / str(i)).symlink_to("0")
    run = project.run("-k", "listed", "spelled", status=2)
    assert project.read("listed") == "100000\n"
    assert "{input_list}" in run.err and "limit" in run.err and len(run.err) < 20_000
    assert project.run("listed").ran == []


def test_a_command_of_3_megabytes_runs(project):
    project.workflow("""file("out", run="printf %s " + "x" * 3_000_000 + " > {output}")""")
    project.run()
    assert (project / "out").stat().st_size == 3_000_000


def test_a_chain_of_100000_tasks_whose_first_fails_needs_no_recursion(project):
    project.workflow("""
        for i in reversed(range(100_000)):
            file(f"out/{i}", f"out/{i - 1}" if i else (), "touch {output}" if i else "false")
    """)
    run = project.run(status=2)
    assert "99,999 not run; 1 failed: out/0" in run.err
    project.edit("100_000", "5000")
    assert "and 4,969 more" in project.run("--why", "out/4999").out


COUNTING_STATS = """
import atexit, collections, functools, json, os
counts = collections.Counter()
def counting(stat, path, **keywords):
    counts[str(path)] += 1
    return stat(path, **keywords)
os.stat, os.lstat = functools.partial(counting, os.stat), functools.partial(counting, os.lstat)
atexit.register(lambda: open("../stats.json", "w").write(json.dumps(counts)))
import runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("inputs", ["SHARED", '"group"', '"own/{i}", needs=SHARED', '["own/{i}", *SHARED]'])
@pytest.mark.parametrize("made", [False, True], ids=["sources", "made"])
def test_tasks_that_read_the_same_files_share_one_stat_and_one_list_in_the_journal(project, inputs, made):
    readers, files = 40, 256
    project.workflow(f"""
        SHARED = [f"in/{{i}}" for i in range({files})]
        task("group", SHARED)
        if {made}:
            rule("in/{{i}}", run="touch {{output}}")
        rule("out/{{i}}", {inputs}, run="touch {{output}}")
        task("default", expand("out/{{i}}", i=range({readers})))
    """)
    for name in [f"in/{i}" for i in range(files * (not made))] + [f"own/{i}" for i in range(readers)]:
        project.write(name)

    def most_stats():
        project.run("-s", prefix=[sys.executable, "-c", COUNTING_STATS])
        counts = json.loads(project.read("../stats.json"))
        return max(number for path, number in counts.items() if path.startswith("in/"))

    assert most_stats() <= (4 if made else 2)  # a run that did work looks at each file once more at its end
    assert most_stats() == 1
    mentions = (project / ".pwflow/journal").read_bytes().count(b'"in/')
    assert mentions < (readers * files / 2 if "own" in inputs else 4 * files)


def test_a_preview_tells_the_missing_outputs_from_those_that_are_there(project):
    """With this many, it works from a listing of their folder, and prints in batches."""
    project.workflow("""
        rule("{folder}/{name}.txt", [], "touch {output}")
        rule("{name}.copy", "out/{name}.txt", "cp {input} {output}")
        names = [*range(600), "Upper", "é", "link"]
        task("default", [expand("{name}.copy", name=names), expand("absent/{name}.txt", name=names)])
    """)
    for name in (3, 500, "Upper", "é"):
        project.write(f"out/{name}.txt")
        project.write(f"{name}.copy")
    project.write("501.copy")
    (project / "out/link.txt").symlink_to("nothing")
    lines = project.run("-n", "-s").out.splitlines()
    reasons = dict(line.split(": ", 1) for line in lines)
    assert len(lines) == len(reasons) == 3 * 603 - 8
    assert not {"out/500.txt", "out/Upper.txt", "out/é.txt", "500.copy"} & reasons.keys()
    assert reasons["out/link.txt"] == reasons["absent/599.txt"] == "it is missing"
    assert reasons["501.copy"] == "it has no record, and its input out/501.txt is made anew"


@pytest.mark.parametrize(
    ("start", "flags"), [('"99"', []), ('later([], lambda: "99")', []), ('later([], lambda: "99")', ["-n"])]
)
def test_only_the_ends_of_a_long_circle_are_shown(project, start, flags):
    project.workflow(f'file("0", {start}, "true")\nfor n in range(99): file(f"{{n + 1}}", f"{{n}}", "true")')
    [line] = [line for line in project.run(*flags, status=2).err.splitlines() if "depends on itself" in line]
    assert (line.count(" <- "), " <- ... <- " in line) == (10, True)
