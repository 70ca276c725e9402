"""A make leaves nothing in a project that GNU make would not."""

import json
import os
import subprocess
import tarfile
import time
import zipfile

import pytest

from pwflow.state.user_folder import make_project_logs
from tests.testbed.needs import need
from tests.testbed.waiting import wait_for


@pytest.fixture(autouse=True)
def own_state(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project.scratch))
    project.env["XDG_STATE_HOME"] = str(project.scratch)


@pytest.mark.parametrize("flags", [(), ("-j", "../hosts.yml")])
def test_a_recursive_build_leaves_only_its_products_and_can_be_looked_at(project, flags):
    project.write("../hosts.yml", "hosts: [localhost 2]\n")
    project.write("Makefile", "out: sub/inner ; touch $@\nsub/inner: ; $(MAKE) -C sub\n")
    project.write("sub/Makefile", "inner: ; touch $@\n")
    project.run(*flags)
    left = sorted(str(path.relative_to(project.path)) for path in project.path.rglob("*"))
    assert left == ["Makefile", "out", "sub", "sub/Makefile", "sub/inner"]
    assert json.loads(project.run("--status", "--json").out)["tasks"]["done"] == 2
    assert "touch out" in project.run("--log", "out").out


def test_a_run_on_hosts_is_watched_to_its_end_although_its_log_moves(project):
    project.write("../hosts.yml", "hosts: [localhost 2]\n")
    project.write("Makefile", "out: ; touch ../began; until test -e ../go; do sleep .02; done; touch $@\n")
    run = project.start("-j", "../hosts.yml")
    project.await_file("../began")
    waiter, watcher = project.start("--wait"), project.start("--watch")
    wait_for(lambda: watcher.out, "the watcher's first line")
    project.write("../go")
    for each in (run, waiter, watcher):
        each.wait()
    assert sorted(os.listdir(project.path)) == ["Makefile", "out"]


def test_a_make_on_hosts_leaves_the_records_of_a_workflowfile(project):
    project.write("../hosts.yml", "hosts: [localhost 2]\n")
    project.workflow('file("a", [], "echo 1 > a")')
    project.write("Makefile", "out: ; touch $@\n")
    project.run("-f", "Workflowfile")
    project.run("-f", "Makefile", "-j", "../hosts.yml")
    project.edit("echo 1", "echo 2")
    assert project.run("-f", "Workflowfile").ran == ["a"]


def test_a_nested_make_leaves_nothing_in_its_folder_even_when_it_fails(project):
    project.write("Makefile", ".PHONY: all\nall: ; $(MAKE) -C sub\n")
    project.write("sub/Makefile", "inner: ; LC_ALL=C ls -A > $@; $(END)\n")
    project.run("END=false", status=2)
    assert project.read("sub/inner").split() == sorted(os.listdir(project / "sub")) == ["Makefile", "inner"]
    project.run("-qC", "sub", status=1)


def test_marks_stay_out_of_an_archive_and_of_git(project):
    project.write("Makefile", "bad: ; touch $@; false\n../all.tar: ; tar cf $@ .; git status -s > ../seen\n")
    subprocess.run([need("git"), "init", "-q", project.path], check=True)
    project.run(status=2)
    project.run("../all.tar")
    with tarfile.open(project / "../all.tar") as archive:
        assert sorted(name for name in archive.getnames() if ".git/" not in name) == [
            ".",
            "./.git",
            "./Makefile",
            "./bad",
        ]
    assert project.read("../seen") == "?? Makefile\n?? bad\n"


@pytest.mark.parametrize("flags", [(), ("-j", "../hosts.yml")])
def test_any_recipe_packs_no_state_whatever_it_is_called(project, flags):
    project.write("../hosts.yml", "hosts: [localhost 2]\n")
    project.write("go", "tar cf ../a .\n")
    project.write("Makefile", "out: ; sh go; zip -qr ../b.zip .; touch $@\n")
    need("zip")
    project.run(*flags)
    with tarfile.open(project / "../a") as tar, zipfile.ZipFile(project / "../b.zip") as zipped:
        assert sorted(tar.getnames()) == [".", "./Makefile", "./go"]
        assert sorted(zipped.namelist()) == ["Makefile", "go"]


def test_zip_can_still_test_an_archive_and_be_a_filter(project):
    project.write("Makefile", f"a.zip: ; echo text | {need('zip')} > $@ && zip -qr $@ Makefile && zip -T $@\n")
    project.run()


@pytest.mark.parametrize(("given", "seen"), [({}, "-z"), ({"TAR_OPTIONS": "-v"}, "-v")])
def test_a_nested_makefile_does_not_see_what_tar_is_told(project, given, seen):
    project.write("Makefile", "TAR_OPTIONS ?= -z\ndist: ; @$(MAKE) -s inner\ninner: ; @echo $(TAR_OPTIONS)\n")
    assert project.run(env=given).out == seen + "\n"


def test_the_logs_of_a_project_that_is_long_gone_are_deleted(tmp_path, monkeypatch):
    logs = {}
    for name in ("gone", "kept", "new"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        if name == "new":
            (tmp_path / "gone").rmdir()
        logs[name] = make_project_logs()
        os.mkdir(f"{logs[name]}/runs")
        os.utime(f"{logs[name]}/runs", (0, time.time() - 8 * 86400))
    assert [name for name, folder in logs.items() if os.path.exists(folder)] == ["kept", "new"]


@pytest.mark.parametrize("phony", ["", ".PHONY: dist"])
@pytest.mark.parametrize(
    "copy", ["cp -r . ../copy", "cp -a $(CURDIR)/ ../copy", "find -type f | xargs cp --parents -t ../copy"]
)
def test_a_recipe_that_reads_the_whole_folder_finds_no_marks(project, copy, phony):
    project.write("Makefile", f"dist: a ; {'mkdir ../copy; ' * ('find' in copy)}{copy}\na: ; touch $@\n{phony}\n")
    project.run("-j2")
    assert sorted(os.listdir(project / "../copy")) == ["Makefile", "a"]
    assert not list(project.path.parent.glob(".pwflow*"))


@pytest.mark.parametrize(
    "rule", [".PHONY: dist\ndist: a b", "../list: a b", ".PHONY: dist\ndist: a ; $(MAKE) ../list\n../list: b"]
)
def test_a_recipe_that_makes_no_file_in_the_folder_finds_nothing_of_ours(project, rule):
    project.write("pack", "LC_ALL=C ls -A > ../list\n")
    project.write("Makefile", f"{rule} ; sh pack\na b: ; touch $@\n")
    project.run("-j2")
    assert project.read("../list").split() == ["Makefile", "a", "b", "pack"]


@pytest.mark.parametrize("goal", ["dist", "project.tar.gz"])
def test_a_packer_of_the_projects_own_finds_nothing_of_earlier_failures(project, goal):
    project.write("pack.py", "import shutil; shutil.make_archive('../packed', 'tar', '.')")
    project.write("Makefile", f"{goal}: ; python3 pack.py\nout: ; echo half >> $@; false\n")
    project.write("out", "old\n")
    for _ in range(2):
        project.run("-B", "out", status=2)
    state = sorted(project.path.glob(".pwflow*/**/*"))
    assert {"set-aside", "unfinished-2"} <= {path.name for path in state}
    project.run(goal)
    with tarfile.open(project.path.parent / "packed.tar") as archive:
        assert sorted(archive.getnames()) == [".", "./Makefile", "./out", "./pack.py"]
    assert sorted(project.path.glob(".pwflow*/**/*")) == state
    assert not list(project.path.parent.glob(".pwflow*"))
    project.run("-q", "out", status=1)


def test_an_old_set_aside_copy_comes_back_although_a_new_one_has_its_name(project):
    project.write("Makefile", "dist: ; touch ../began; until test -e ../go; do sleep .02; done\n")
    project.write(".pwflow/set-aside/out._fail_", "old")
    run = project.start()
    project.await_file("../began")
    project.write(".pwflow/set-aside/out._fail_", "new")
    project.write("../go")
    run.wait(0)
    assert sorted(path.read_text() for path in (project / ".pwflow/set-aside").iterdir()) == ["new", "old"]
    assert not list(project.path.parent.glob(".pwflow*"))


def test_a_failure_of_such_a_recipe_is_kept_in_the_project(project):
    project.write("Makefile", "list: ; find . -type f >> $@; $(END)\n")
    project.run("END=false", status=2)
    assert not list(project.path.parent.glob(".pwflow*"))
    project.run()
    assert sorted(project.read("list").split()) == ["./Makefile", "./list"]


def test_such_a_recipe_is_redone_after_a_kill(project):
    project.write("Makefile", "list: ; find . -name Makefile >> $@; $(END)\n")
    run = project.start("END=exec sleep 60")
    project.await_file("list", "\n")
    run.process.kill()
    assert "may be half written" in project.run().err
    assert project.read("list") == "./Makefile\n"


def test_cleaning_up_after_a_failure_leaves_nothing(project):
    project.write("Makefile", "a+é: ; touch $@; false\n.PHONY: clean\nclean: ; rm a+é\n")
    project.run(status=2)
    project.run("clean")
    assert os.listdir(project.path) == ["Makefile"]


def test_a_make_goes_on_after_a_recipe_has_deleted_its_folder(project):
    project.write("build/Makefile", "clean: ; @rm -r $(CURDIR)\nafter: ; @echo $@\n")
    assert project.run("-sC", "build", "clean", "after").out == "after\n"


@pytest.mark.parametrize("flags", [(), ("--detach",)])
@pytest.mark.parametrize("status", [0, 2])
def test_a_cluster_run_never_has_its_commands_in_the_project(project, flags, status):
    project.write("../hosts.yml", "hosts: [localhost 2]\n")
    project.write("pack.py", "import shutil; shutil.copytree('.', '../copy')")
    project.write("Makefile", f".PHONY: dist\ndist: a ; python3 pack.py; exit {status}\na: ; echo $$((6*7))q > $@\n")
    project.run("-j", "../hosts.yml", *flags, status=0 if flags else status)
    project.run("--wait", status=status)
    state = [path for path in (project / "../copy").glob(".pwflow*/**/*") if path.is_file()]
    assert not [path for path in state if b"echo" in path.read_bytes()]
    wait_for(lambda: sorted(os.listdir(project.path)) == ["Makefile", "a", "pack.py"], "the state to go")
