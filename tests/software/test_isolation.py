"""A task gets the environment that it asks for: nothing inherited comes first, and no file of it is missing."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.software.packages import write_wheel
from tests.software.workflows import did

GREETERS = """
def report(t):
    import greeter
    with open(t.output[0], "w") as file:
        print(greeter.VERSION, file=file)

file("command", run="greeter > {output}", software="requirements.txt")
file("action", run=report, software="requirements.txt")
file("given", run="greeter > {output}", software="requirements.txt", env={"PYTHONPATH": "../scratch/site"})
file("set-up", run=report, software="requirements.txt", setup="export PYTHONPATH=$PWD/../scratch/site")
"""
TOOL = 'rule("{n}.out", run="tool > {output}", software="kit")'


@pytest.mark.parametrize("where", ["here", "over ssh"])
def test_an_inherited_pythonpath_does_not_come_before_it_but_the_tasks_own_does(project, with_uv, where, request):
    project.write("../scratch/site/greeter.py", "VERSION = 'other'\ndef main():\n    print(VERSION)")
    project.workflow(GREETERS)
    flags = (
        [] if where == "here" else ["-j", request.getfixturevalue("ssh_hosts").write_hosts(project.scratch, ["node1"])]
    )
    names = "command", "action", "given", "set-up"
    project.run(*flags, *names, env={"PYTHONPATH": str(project.scratch / "site")})
    assert [project.read(name) for name in names] == ["1.0\n", "1.0\n", "other\n", "other\n"]


def test_only_the_languages_that_it_may_bring_lose_their_search_paths(project, with_uv, kit):
    project.edit("mkdir", 'echo "${PERL5LIB-none}" > seen\nmkdir', "kit/setup.sh")
    project.workflow("""
        SHOW = "env | grep -E '^(R_LIBS|PERL5LIB|PYTHONPATH)=' | sort > {output} || true"
        file("script", run=SHOW + "; cp $PWFLOW_SOFTWARE/seen .", software="kit", env={"R_LIBS": "mine"})
        file("python", run=SHOW, software="requirements.txt")
    """)
    project.run("script", "python", env={"R_LIBS": "/r", "PERL5LIB": "/perl", "PYTHONPATH": "/python"})
    assert (project.read("script"), project.read("seen")) == ("R_LIBS=mine\n", "none\n")
    assert project.read("python") == "PERL5LIB=/perl\nR_LIBS=/r\n"


def test_a_python_that_a_script_installs_does_not_see_the_users_packages(project):
    project.write("kit/setup.sh", f"mkdir bin; ln -s {sys._base_executable} bin/python3")
    project.workflow(
        """file("out", run="python3 -c 'import site; print(site.ENABLE_USER_SITE)' > out", software="kit")"""
    )
    project.run()
    assert project.read("out") == "False\n"


def forget_the_names(project):
    """Leaves the marker as pwflow 0.1 wrote it."""
    [marker] = project.path.glob(".pwflow/software/*/*.ready")
    about = json.loads(marker.read_text())
    del about["names"]
    marker.write_text(json.dumps(about))
    (project / ".pwflow/versions.json").unlink()


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("purged", ["*", "tool"])
def test_one_that_was_purged_is_built_again_and_is_not_stored(project, kit, purged, has_names):
    project.workflow(TOOL)
    project.run("a.out")
    if not has_names:
        forget_the_names(project)
    [prefix] = project.path.glob(".pwflow/software/*/*_")
    (prefix / "share/added-by-a-task").touch()
    assert did(project.run("a.out", "b.out")) == []

    subprocess.run(["find", prefix, "-type", "f", "-name", purged, "-delete"], check=True)
    cache = "--software-cache", project.scratch / "cache"
    run = project.run("a.out", "c.out", *cache)
    assert (run.ran, did(run)) == (["c.out"], ["building", "built", "stored"])
    project.run("--clean-software", "a.out")
    assert not prefix.exists()

    shutil.rmtree(project / ".pwflow/software")
    assert did(project.run("d.out", *cache)) == ["restored"]
    assert project.read("c.out") == project.read("d.out") == "first\n"


def test_a_purge_between_two_tasks_of_a_run_is_seen(project, kit):
    project.workflow("""
        file("purge", run="rm $PWFLOW_SOFTWARE/bin/tool; touch purge", software="kit")
        file("out", "purge", "tool > {output}", software="kit")
    """)
    project.run("out")
    assert (project.read("out"), len(kit())) == ("first\n", 2)


@pytest.fixture
def indexes(project, with_uv):
    """The URLs of two package indexes, whose greeters are 1.0 and 2.0."""
    del project.env["PIP_NO_INDEX"]
    project.env |= {"HOME": str(project.scratch), "XDG_CONFIG_HOME": ""}
    for version in ("1.0", "2.0"):
        wheel = write_wheel(project.scratch / version / "greeter", version=version)
        wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    project.write("requirements.txt", "greeter")
    project.workflow('file("out", run="greeter > {output}", software="requirements.txt")')
    return {"one": (project.scratch / "1.0").as_uri(), "two": (project.scratch / "2.0").as_uri()}


@pytest.mark.parametrize(
    ("variables", "conf", "line", "version"),
    [
        ({"PIP_INDEX_URL": "{one}"}, "[global]\nindex-url = {two}", "", "1.0"),
        ({}, "[global]\nindex-url = {two}\n[install]\nindex_url = {one}", "", "1.0"),
        ({}, "[global]\nindex-url = {two}\nextra-index-url =\n  {one}", "", "2.0"),
        (
            {"PIP_NO_INDEX": "yes", "PIP_FIND_LINKS": "/absent {one}/greeter/index.html"},
            "[global]\nindex-url = {two}",
            "",
            "1.0",
        ),
        ({"PIP_INDEX_URL": "{two}"}, "", "--index-url {one}", "1.0"),
        ({"PIP_INDEX_URL": "{two}", "UV_DEFAULT_INDEX": "{one}"}, "", "", "1.0"),
    ],
    ids=["a variable", "pip.conf", "the best of two", "no index", "the requirements' own", "uv's own"],
)
def test_pips_index_settings_hold_under_uv(project, indexes, variables, conf, line, version):
    project.write("../scratch/.config/pip/pip.conf", conf.format(**indexes))
    project.write("requirements.txt", line.format(**indexes) + "\ngreeter")
    project.run(env={name: value.format(**indexes) for name, value in variables.items()})
    assert project.read("out") == version + "\n"
    assert [path.read_text() for path in project.path.glob(".pwflow/software/**/greeter-*/INSTALLER")] == ["uv"]
