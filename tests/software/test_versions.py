"""Results of two versions of one environment never mix unnoticed, and no login is stored with software."""

import re
import shutil

import pytest

from tests.software.packages import write_wheel
from tests.software.workflows import did

BOTH = "a.out", "b.out"


@pytest.fixture
def unpinned(project, with_uv):
    """One result was made with greeter 2.0. Since then the environment has been purged, and 3.0 has come out."""
    project.write("requirements.txt", "--find-links wheels\ngreeter\n")
    project.workflow('rule("{n}.out", run="greeter > {output}", software="requirements.txt")')
    project.run("a.out")
    shutil.rmtree(project / ".pwflow/software")
    write_wheel(project / "wheels", version="3.0")


def test_it_is_built_again_with_the_same_versions_until_its_file_changes(project, unpinned):
    assert project.run(*BOTH).ran == ["b.out"]
    assert project.read("b.out") == "2.0\n"
    assert re.search(r"(?s)environment: requirements.txt.*packages: greeter\W+2.0", project.run("--how", "a.out").out)
    project.edit("greeter", "greeter>=1", "requirements.txt")
    project.run(*BOTH)
    assert [project.read(name) for name in BOTH] == ["3.0\n"] * 2


def test_if_those_are_gone_no_task_runs_until_all_are_made_again(project, unpinned):
    (project / "wheels/greeter-2.0-py3-none-any.whl").unlink()
    assert "(greeter 3.0 for 2.0); repeat the command" in project.run(*BOTH, status=2).err
    assert not (project / "b.out").exists()
    assert project.run("-n", *BOTH).reasons["a.out"] == "the versions of its packages changed"
    project.run(*BOTH)
    assert [project.read(name) for name in BOTH] == ["3.0\n"] * 2
    assert project.run(*BOTH).started == []


@pytest.fixture
def two_pythons(project, with_uv, python38):
    """Two tasks of one run, with Pythons for which an unpinned greeter is 2.0 and 3.0."""
    (project / "py38").mkdir()
    (project / "py38/python3").symlink_to(python38)
    write_wheel(project / "newer", version="3.0")
    project.write("requirements.txt", "greeter\n")
    project.workflow("""
        both = {"run": "greeter > {output}", "software": "requirements.txt"}
        file("a.out", setup=f"export PIP_FIND_LINKS={__file__[:-12]}wheels", **both)
        file("b.out", after="a.out", **both,
             setup=f"export PIP_FIND_LINKS={__file__[:-12]}newer PATH={__file__[:-12]}py38:$PATH")
    """)


def test_another_platform_is_built_with_the_versions_of_the_first(project, two_pythons):
    write_wheel(project / "newer", version="2.0")
    project.run(*BOTH)
    assert [project.read(name) for name in BOTH] == ["2.0\n"] * 2
    (project / "b.out").unlink()
    assert (did(project.run(*BOTH)), project.read("b.out")) == ([], "2.0\n")


def test_a_platform_that_cannot_have_them_runs_no_task(project, two_pythons):
    assert "whose system or Python differs (greeter 3.0 for 2.0); pin" in project.run(*BOTH, status=2).err
    assert not (project / "b.out").exists()


def test_after_a_move_to_such_a_platform_all_is_made_again(project, two_pythons):
    project.run("a.out")
    assert "(greeter 3.0 for 2.0); repeat the command" in project.run(*BOTH, status=2).err
    assert project.run("-n", *BOTH).reasons["a.out"] == "the versions of its packages changed"
    write_wheel(project / "wheels", version="3.0")
    project.run(*BOTH)
    assert [project.read(name) for name in BOTH] == ["3.0\n"] * 2


def test_a_variable_in_a_requirement_is_a_part_of_it_and_one_in_a_login_is_not(project, with_pip):
    project.edit("1.0", "${WANTED}\n--extra-index-url https://me:${LOGIN}@example.invalid/simple", "requirements.txt")
    project.workflow('file("out", run="greeter > {output}", software="requirements.txt")')
    project.run(env={"WANTED": "1.0", "LOGIN": "first"})
    assert project.run(env={"WANTED": "1.0", "LOGIN": "second"}).started == []
    assert project.run("-n", env={"WANTED": "2.0", "LOGIN": "second"}).reasons == {"out": "its software changed"}


def test_all_of_an_image_files_content_counts_and_its_times_do_not(project):
    def write(name, middle):
        (project / name).write_bytes(bytes(1 << 20) + middle + bytes(1 << 20))

    project.workflow('file("out", run="touch out", container=param("image", "box.sif"))')
    project.write("out")
    write("box.sif", b"old")
    project.run("-t", "out")
    write("other.sif", b"new")
    assert project.run("-n", "image=other.sif").reasons == {"out": "its image changed"}
    (project / ".pwflow/versions.json").unlink()  # pwflow 0.1 kept none
    assert project.run().started == []
    write("box.sif", b"old")
    assert project.run().started == []
    write("box.sif", b"new")
    assert project.run("-n").reasons == {"out": "its image changed"}
    project.run("-t", "out")
    assert project.run().started == []


def test_a_damaged_list_of_versions_is_named(project, unpinned):
    project.write(".pwflow/versions.json", "[1")
    assert ".pwflow/versions.json: this file is damaged; remove it" in project.run(*BOTH, status=2).err


def test_the_login_in_a_packages_url_is_neither_kept_nor_shown(project):
    """micromamba notes the URLs of an explicit list in this way."""
    url = "https://me:$WORD@example.invalid/t/$WORD/channel/a.conda"
    project.write("kit/setup.sh", f'mkdir conda-meta; echo "{url}" > conda-meta/a-1-0.json')
    project.workflow('file("out", run="cp $PWFLOW_SOFTWARE/conda-meta/* out", software="kit")')
    project.run(env={"WORD": "hunter2"})
    assert project.read("out") == "https://example.invalid/channel/a.conda\n"
    project.write("kit/setup.sh", f'WORD=hunter2; echo "cannot get {url}"; exit 1')
    assert "cannot get https://example.invalid/channel/a.conda" in project.run(status=2).err


def test_a_token_in_a_cache_folder_stays_on_its_host(project):
    for path in ("token", "a/b/c/.netrc"):
        project.write("models/" + path, "hunter2")
    project.workflow('file("out", run="touch models/weights; find models -type f > out", caches={"models": "models"})')
    cache = "--software-cache", project.scratch / "cache"
    assert did(project.run(*cache)) == ["stored"]
    shutil.rmtree(project / "models")
    project.edit("touch models/weights; ", "")
    assert did(project.run(*cache)) == ["restored"]
    assert project.read("out") == "models/weights\n"
