"""Outputs that a caching mount shows late, to the next host or to the master."""

import pytest

pytestmark = pytest.mark.usefixtures("sshfs")


def run_on(machine, project, hosts, *args, status=0):
    return project.run("-j", "hosts.yml", *args, prefix=hosts.prefix(machine), status=status)


READERS = """
    task("look", [], "ls -l new changed folder/inner || true", allow="node2")
    file("new", [], "echo new > {output}", allow="node1", after="look")
    file("changed", [], "echo changed > {output}", allow="node1", after="look")
    file("folder/", [], "echo inner > {output}/inner", allow="node1", after="look")
    rule("{name}.copy", "{name}", "cat {input} > {output}", allow="node2")
    file("inner.copy", "folder/inner", "cat {input} > {output}", allow="node2")
    file("never looked for", ["new", "changed", "folder/"], "touch {output}", allow="node1")
    task("other", "never looked for", "true", allow="node2")
    task("default", ["new.copy", "changed.copy", "inner.copy", "other"])
"""


@pytest.fixture
def readers(project, netns_hosts):
    project.workflow(READERS)
    project.write("changed", "a longer, older text")
    (project / "folder").mkdir()
    netns_hosts.write_hosts(project.path, ["node1 2", "node2 4"])


def test_a_reader_waits_until_it_sees_what_was_written(project, netns_hosts, readers):
    with netns_hosts.cached_mount("node2", project.path):
        run = run_on("head", project, netns_hosts, "-B", "--retry", "0")
        assert [project.read(f"{name}.copy") for name in ("new", "changed", "inner")] == [
            "new\n",
            "changed\n",
            "inner\n",
        ]
        assert {event["attempt"] for event in run.events("attempt_started")} == {1}
        assert len(run.started) <= len(run.ran) + 3, "a reader is sent again once its input shows, and no sooner"
        assert sorted(run_on("head", project, netns_hosts).started) == ["look", "other"]


def test_the_wait_is_bounded_and_holds_up_nobody_else(project, netns_hosts, readers):
    netns_hosts.write_hosts(project.path, ["node1 2", "node2 1"])
    project.edit('"true", allow="node2")', '"true", allow="node2", priority=-1)')
    with netns_hosts.cached_mount("node2", project.path, seconds=600):
        run = run_on("head", project, netns_hosts, "-B", "--retry", "0", "--file-wait", "4", "-k", status=2)
    assert "after 4 s this host still does not see new as it was written" in run.err
    ended = [event["task"] for event in run.events("attempt_ended")]
    assert "other" in run.ran
    assert ended.index("other") < min(ended.index(f"{name}.copy") for name in ("new", "changed", "inner"))
    assert not (project / "new.copy").exists()


def test_an_earlier_version_with_a_later_mtime_does_not_pass_for_an_edit(project, netns_hosts):
    project.workflow("""
        task("look", [], "ls -l made || true", allow="node2")
        file("made", "in", "cp {input} {output}; [ -e again ] || touch -d tomorrow {output}",
             allow="node1", after="look")
        file("copy", "made", "cp {input} {output}", allow="node2")
    """)
    netns_hosts.write_hosts(project.path, ["node1 1", "node2 1"])
    project.write("in", "old")
    run_on("head", project, netns_hosts, "made")
    project.write("in", "newer")
    project.write("again")
    with netns_hosts.cached_mount("node2", project.path, seconds=600):
        run = run_on("head", project, netns_hosts, "copy", "--retry", "0", "--file-wait", "1", status=2)
    assert "still does not see made as it was written" in run.err


def test_checking_hosts_finds_a_slow_mount_and_one_that_cannot_be_written(project, netns_hosts):
    netns_hosts.write_hosts(project.path, ["node2"])
    with netns_hosts.cached_mount("node2", project.path, seconds=600):
        out = run_on("head", project, netns_hosts, "--check-hosts", "--file-wait", "1", status=2).out
        assert "FAILED: a file that the master wrote did not show there within 1s; raise file_wait" in out
    with netns_hosts.cached_mount("node2", project.path, seconds=1):
        assert "its clock counts whole seconds" in run_on("head", project, netns_hosts, "--check-hosts").err
    netns_hosts.run("node2", "mount", "--bind", "-o", "ro", project.path, project.path)
    out = run_on("head", project, netns_hosts, "--check-hosts", status=2).out
    assert "FAILED: it cannot write in the working folder: Read-only file system" in out
    assert project.files() == ["hosts.yml"]


def test_an_output_that_a_task_has_another_machine_write_is_waited_for(project, netns_hosts):
    project.workflow(f"""file("out", [], "ssh -F {netns_hosts.config} head touch $PWD/out")""")
    netns_hosts.write_hosts(project.path, ["node2"])
    with netns_hosts.cached_mount("node2", project.path):
        assert run_on("head", project, netns_hosts, "--retry", "0").ran == ["out"]


MASTER = """
    file("list", [], "echo one two > {output}")
    file("parts/", "list", "for name in $(cat {input}); do echo $name > {output}/$name; done")
    rule("{name}.up", "parts/{name}", "tr a-z A-Z < {input} > {output}")
    by_list = later("list", lambda: [name + ".up" for name in open("list").read().split()])
    by_folder = later("parts/", lambda: glob("parts/*"))
    file("all", [by_list, by_folder, "parts/one"], "cat {input} > {output}")
    task("default", "all")
"""


def test_the_writing_host_vouches_for_what_the_master_cannot_see_yet(project, netns_hosts):
    project.workflow(MASTER)
    netns_hosts.write_hosts(project.path, ["node1", "node2"])
    with netns_hosts.cached_mount("node3", project.path, seconds=2):
        run = run_on("node3", project, netns_hosts, "--retry", "0")
        assert project.read("all").split() == ["ONE", "TWO", "one", "two", "one"]
        assert len(run.started) == len(run.ran) == 5
        assert run_on("node3", project, netns_hosts).started == []

        project.edit("echo one two", "echo one three  ")
        netns_hosts.run("node3", "sh", "-c", f"until grep -q three {project / 'Workflowfile'}; do sleep 0.1; done")
        run_on("node3", project, netns_hosts, "--retry", "0")
        assert project.read("all").split() == ["ONE", "THREE", "one", "three", "one"]
        # A run waits only for its last results, and this mount may still take a file before them for missing.
        netns_hosts.run("node3", "sh", "-c", f"until test -e {project / 'three.up'}; do sleep 0.1; done")
        assert run_on("node3", project, netns_hosts).started == []
    assert run_on("head", project, netns_hosts).started == [], "this mount shows fractions of seconds, the other not"


def test_a_master_that_never_sees_a_file_says_so_only_where_it_has_to_read_it(project, netns_hosts):
    project.workflow(MASTER + '    file("plain", "list", "cp {input} {output}")\n')
    netns_hosts.write_hosts(project.path, ["node1"])
    with netns_hosts.cached_mount("node3", project.path, seconds=600):
        run = run_on("node3", project, netns_hosts, "-k", "--file-wait", "1", "plain", "all", status=2)
    assert "plain" in run.ran
    assert "the master still does not see list as it was written" in run.err
    assert not (project / "all").exists()
