"""With hosts that share the folder, they read the large files for the result cache."""

import os
from contextlib import suppress

import psutil
import pytest

from tests.data.test_result_cache import cache, cached, copy  # noqa: F401 (fixtures)
from tests.testbed.waiting import wait_for

pytestmark = pytest.mark.usefixtures("cache")
LONG_TO_READ = 1 << 29


def readers(run):
    return sorted((event["path"], event["host"]) for event in run.events("digested"))


def stop_the_reader(project, name):
    """Returns the process that has the file open, stopped."""

    def find():
        for process in project.processes():
            with suppress(psutil.Error):
                if "pwflow-worker" in process.cmdline() and has_it_open(process):
                    process.suspend()
                    return process
        return None

    def has_it_open(process):
        return any(file.path == str((project / name).resolve()) for file in process.open_files())

    return wait_for(find, f"a worker to read {name}")


def test_a_host_reads_each_large_file_once(project, copy, ssh_hosts):  # noqa: F811
    project.workflow("""
        task("default", ["a", "b", "named"])
        file("a", ["big", "in"], "cksum {input} > {output}")
        file("b", ["big", "folder/"], "cksum big folder/* > {output}")
        file("named", [], "cksum other > {output}")
    """)
    names = "big", "folder/part", "other"
    for name in names:
        project.write(name, name * 100)
    flags = "-j", ssh_hosts.write_hosts(project.scratch, ["node1"], cores=2), "--hash-limit", "64"
    on_the_host = [("big", "node1"), ("folder", "node1"), ("other", "node1")]
    assert readers(project.run(*flags)) == on_the_host
    assert readers(project.run(*flags, "-B")) == []

    other = copy(*names)
    assert "3 would come from the cache" in other.run(*flags, "-n").err
    run = other.run(*flags)
    assert (run.ran, readers(run)) == ([], on_the_host)
    assert cached(copy(*names).run("--hash-limit", "64")) == ["a", "b", "named"]


def test_the_master_reads_what_no_host_sees(project, copy, ssh_hosts):  # noqa: F811
    project.workflow("""file("out", "big", "cksum {input} > {output}")""")
    project.write("big", "x" * 100)
    project.run()
    elsewhere = copy()
    elsewhere.write("big", "y" * 100)
    for host in ({"name": "node1", "workdir": elsewhere.path}, {"name": "node1", "python": "/nowhere/python"}):
        hosts = ssh_hosts.write_hosts(project.scratch, [host])
        other = copy("big")
        run = other.run("-j", hosts, "--hash-limit", "64")
        assert (cached(run), readers(run)) == (["out"], [("big", "localhost")])


def test_another_host_reads_the_file_of_one_that_is_lost(project, ssh_hosts):
    project.workflow("""file("out", "big", "stat -c %s {input} > {output}")""")
    os.truncate(project.write("big"), LONG_TO_READ)
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1", "node2"], cores=1))
    stop_the_reader(project, "big").kill()
    run.wait()
    ((_, host),) = readers(run)
    assert host in ("node1", "node2") and run.events("host_lost") and run.ran == ["out"]
    (project / "out").unlink()
    again = project.run()
    assert (cached(again), project.read("out")) == (["out"], f"{LONG_TO_READ}\n")


def test_a_file_that_changes_while_it_is_read_gets_no_digest(project, ssh_hosts):
    project.workflow("""file("out", "big", "head -c 3 {input} > {output}")""")
    big = project.write("big", "old")
    os.truncate(big, LONG_TO_READ)
    times = big.stat()
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1"], cores=1))
    reader = stop_the_reader(project, "big")
    with big.open("r+") as file:
        file.write("new")
    os.utime(big, ns=(times.st_atime_ns, times.st_mtime_ns))
    reader.resume()
    run.wait()
    assert project.read("out") == "new" and readers(run) == []
    with big.open("r+") as file:
        file.write("old")
    assert project.run().ran == ["out"] and project.read("out") == "old"
