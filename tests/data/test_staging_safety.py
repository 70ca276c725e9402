"""Staged storage never trusts a wrong file, and touches nothing on a host but its own work folder."""

import shutil
import tempfile
from pathlib import Path

from tests.testbed.needs import need
from tests.testbed.netns import HEAD
from tests.testbed.waiting import wait_for

UNTIL = "until [ -e $SIGNALS/{} ]; do sleep 0.02; done"


def test_a_hosts_copy_that_a_task_has_changed_serves_no_other(apart):
    apart.use(["node1"])
    apart.write("in", "good\n")
    apart.workflow("""
        task("default", ["reader", "moved"])
        file("vandal", "in", "sed -i s/good/bad/ in; touch vandal")
        file("reader", "in", "cp in reader", after="vandal")
        file("t", [], "echo 1 > t", temp=True)
        file("moved", "t", "mv t moved")
    """)
    run = apart.run("-k", status=2)
    assert "an earlier task has changed this host's copy of in" in run.err
    assert apart.files() == ["in", "moved", "vandal"]


def test_nor_does_a_directory_in_which_a_task_has_changed_a_file(apart):
    apart.use(["node1"])
    apart.write("data/in", "good\n")
    apart.workflow("""
        file("vandal", "data/", "sed -i s/good/bad/ data/in; touch vandal")
        file("reader", "data/", "cp data/in reader", after="vandal")
    """)
    assert "an earlier task has changed this host's copy of data/in" in apart.run("reader", status=2).err


def test_a_directory_that_arrives_does_not_replace_what_a_task_has_made_in_it(apart):
    apart.use(["node1"], cores=2)
    apart.write("data/made", "old\n")
    apart.write("data/folder/stale", "old\n")
    apart.workflow("""
        task("default", ["data/made", "listing"])
        file(["data/made", "data/folder/"], [], "echo new > data/made")
        file("listing", "data/", "cat data/made > listing; ls data/folder >> listing")
    """)
    apart.run("-B")
    assert apart.read("listing") == "new\n"
    assert (apart.read("data/made"), list((apart / "data/folder").iterdir())) == ("new\n", [])


def test_a_source_that_changes_after_its_directory_was_sent_is_sent_again(apart):
    apart.use(["node1"])
    apart.write("data/x", "old\n")
    apart.write("data/y", "same\n")
    apart.workflow("""
        task("default", "copy")
        file("listing", "data/", "ls data > listing")
        file("edit", "listing", "echo newer > data/x; touch edit", local=True)
        file("copy", later("edit", lambda: ["data/x", "data/y"]), "cat {input} > copy")
    """)
    run = apart.run()
    assert apart.read("copy") == "newer\nsame\n"
    assert [event["paths"] for event in run.events("staged", target="node1")] == [["data"], ["data/x"]]


def test_links_and_absolute_paths_lead_to_none_of_a_hosts_own_files(apart):
    apart.use(["node1"])
    (apart.path.parent / "batch").mkdir()
    (apart.path.parent / "batch/x").write_text("master's\n")
    (apart.path.parent / "batch/loop").symlink_to(apart.outside / "project/data")
    (apart / "data").mkdir()
    (apart / "data/batch").symlink_to(apart.outside / "batch")
    theirs = apart.hosts.disk("node1") / apart.outside.name / "batch"
    theirs.mkdir(parents=True)
    (theirs / "x").write_text("host's\n")
    apart.write("side/x", "master's\n")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        Path(memory, "in").touch()
        apart.workflow(f"""
            task("default", ["all", "names", "through", "../stray"])
            file("../stray", [], "touch ../stray")
            file("all", "data/", "cat data/*/x > all; ln -s {apart.outside}/batch side")
            file("names", "{memory}/in", "echo {{input}} > names")
            file("through", "side/x", "cp side/x through", after="all")
        """)
        run = apart.run("-k", status=2)
    assert (apart.read("all"), apart.read("names")) == ("master's\n", f".pwflow/outside{memory}/in\n")
    assert "side/x cannot be stored on node1: a link leads out of the work folder" in run.err
    assert "write {output} for a path outside the project" in run.err
    assert [path.read_text() for path in theirs.iterdir()] == ["host's\n"]
    assert apart.leftovers() == []


def test_a_work_folder_inside_the_project_is_hidden_from_it(project, ssh_hosts):
    project.write("in")
    project.workflow("""
        task("default", "found")
        file("a", "in", "cp in a")
        file("found", later("a", lambda: glob("**/in")), "echo {input} > found")
    """)
    hosts = ssh_hosts.write_hosts(project.scratch, ["node1"], workdir=project.path, storage="staged")
    project.run("-j", hosts)
    assert (project.read("found"), project.files()) == ("in\n", ["a", "found", "in"])


def test_a_workdir_that_hosts_share_and_that_holds_other_files(apart):
    """sshfs, like many network file systems, shows no host another's locks. A task has mounted data in its folder."""
    sshfs = need("sshfs")
    workdir = apart.scratch / "work"
    mine = [workdir / "notes", workdir / ".pwflow-work-mine/files/notes", apart.scratch / "mounted/notes"]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    mount = f"mkdir m; {sshfs} -F {apart.hosts.config} {HEAD}:{apart.scratch}/mounted m"
    apart.use(["node1"], workdir=workdir)
    apart.workflow(f'file("a", [], "echo 1 > a; touch $SIGNALS/began; {UNTIL.format("go")}")')
    run = apart.start()
    apart.await_signal("began")
    apart.use(["node2"], workdir=workdir)
    with apart.hosts.cached_mount("node2", workdir, seconds=0):
        apart.run("--check-hosts")
    [folder] = workdir.glob("*/files/a")
    apart.hosts.run("node1", "sh", "-ec", f"cd {folder.parent}; {mount}")
    try:
        apart.signal("go")
        run.wait()
        wait_for(lambda: not folder.exists(), "the work folder to be cleared")
        assert apart.read("a") == "1\n"
        assert all(path.exists() for path in mine)
    finally:
        apart.hosts.run("node1", "umount", "--lazy", folder.parent / "m")
        shutil.rmtree(workdir)
