"""On the kernel's NFS, a task runs once although its master is killed three times and a rival needs it too.

python -m benchmarks.nfs_takeover

It needs root and User-mode Linux, whose two guests are both the login nodes and the hosts.
"""

import json
import tempfile
from pathlib import Path

from tests.project import Project
from tests.scenarios.harm import WHOLE, slow_workflow, writers
from tests.testbed.nfs import NfsHosts, nfs_cluster
from tests.testbed.waiting import wait_for

_FLAGS = ("-j", "hosts.yml", "--heartbeat", 8)
_PATIENCE = 600


def _has_taken_over(run) -> bool:
    return any("taken_from" in event for event in run.events("attempt_started"))


def play(nfs: NfsHosts, project: Project) -> None:
    def start(host: str, *words: object):
        return project.start(*words, prefix=nfs.prefix(host))

    slow_workflow(project)
    project.append("for name in 'ab':\n    file(name, 'out', 'cp {input} {output}')")
    nfs.write_hosts(project.path, ["node1 2", "node2 2"])
    start("node1", "--detach", "a", *_FLAGS).wait(0, _PATIENCE)
    wait_for(lambda: writers(project), "the task to start", _PATIENCE)
    for host in ("node1", "node2", "node2"):
        [lock] = project.path.glob(".pwflow/lock.*")
        master = json.loads(lock.read_text())
        nfs.shell(master["host"], f"kill -9 {master['pid']}")
        heir = start(host, "--detach", "a", *_FLAGS).wait(0, _PATIENCE)
        wait_for(lambda heir=heir: _has_taken_over(heir), "the takeover", _PATIENCE)
        print(f"the master on {master['host']} was killed, and one on {host} has taken over", flush=True)
    rival = start("node1", "b", *_FLAGS)
    wait_for(lambda: _has_taken_over(rival), "the rival to wait for the task too", _PATIENCE)
    project.write("go")
    rival.wait(0, _PATIENCE)
    start("node1", "--wait").wait(0, _PATIENCE)
    start("node2", "-q", "a", "b").wait(0, _PATIENCE)
    print(f"attempts that wrote: {len(writers(project))}")
    if (project.read("a"), project.read("b"), len(writers(project))) != (WHOLE, WHOLE, 1):
        raise SystemExit("FAILED")


if __name__ == "__main__":
    with nfs_cluster() as hosts, tempfile.TemporaryDirectory() as scratch:
        play(hosts, Project(Path(tempfile.mkdtemp(dir=hosts.shared)), Path(scratch)))
