"""Runs on real Gfarm, through the installed command."""

import json
import re
import signal
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from tests.checkout import CHECKOUT
from tests.project import Project
from tests.testbed import account
from tests.testbed.gfarm import gfarm_cluster
from tests.testbed.netns import HEAD
from tests.testbed.roles import command_of, send
from tests.testbed.waiting import wait_for

GFWHERE_PIPE = CHECKOUT / "bin/gfwhere-pipe"
NODES = ("node1", "node2", "node3")
_numbers = count()


@pytest.fixture(scope="module")
def gfarm():
    """Sixty inputs lie evenly on the nodes, in no order that a scheduler could follow by chance."""
    with gfarm_cluster() as gfarm:
        gfarm.shell(HEAD, "mkdir in", gfarm.point)
        for node in NODES:
            numbers = " ".join(str(number) for number in range(60) if home_of(number) == node)
            gfarm.mount(node)
            gfarm.shell(node, f"for n in {numbers}; do head -c 100000 /dev/zero > in/$n; done", gfarm.point)
            gfarm.unmount(node)
        yield gfarm


def home_of(number):
    return NODES[number * 7 % 60 // 20]


class InGfarm:
    """A project whose folder is in Gfarm, and so cannot be seen from here."""

    def __init__(self, gfarm):
        self._gfarm = gfarm
        outside = gfarm.hosts.user_folder()
        self.driver = Project(outside / "driver", outside / "scratch")
        self.hosts = gfarm.hosts.write_hosts(outside, cores=1)
        account.hand_over(outside)
        self.path = gfarm.point / f"project {next(_numbers)}"
        gfarm.shell(HEAD, f"mkdir '{self.path}'")

    def shell(self, script, feed=""):
        return self._gfarm.shell(HEAD, script, self.path, feed)

    def start(self, *args):
        return self.driver.start("-j", self.hosts, *args, prefix=self._gfarm.prefix(HEAD, self.path))

    def events(self, kind):
        lines = self.shell('cat "$(ls .pwflow/runs/*.jsonl | tail -1)"').splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]


@pytest.fixture
def project(gfarm):
    project = InGfarm(gfarm)
    yield project
    project.driver.close()


def private_mounts(gfarm):
    return {node: [path for path in gfarm.mounts(node) if path != str(gfarm.point)] for node in NODES}


def test_tasks_run_where_their_inputs_are(gfarm, project):
    workflow = 'rule("out/{n}", "../in/{n}", "cksum < {input} > {output}; sleep {params.pause}", params=params)\n'
    workflow = 'params = {"pause": param("pause", 0.2)}\n' + workflow
    project.shell("cat > Workflowfile", workflow + 'task("default", expand("out/{n}", n=range(60)))')
    stored = gfarm.shell(HEAD, "for n in $(seq 0 59); do gfwhere /in/$n; done").split()
    assert stored == [home_of(number) for number in range(60)]
    assert Counter(stored) == dict.fromkeys(NODES, 20)
    shares = []
    for flags in ([], ["--no-affinity", "pause=0"]):
        run = project.start("-B", *flags).wait()
        started = project.events("attempt_started")
        at_home = sum(event["host"] == home_of(int(event["task"][4:])) for event in started)
        assert len(started) == 60
        assert sum(event["local_bytes"] for event in started) == at_home * 100_000
        assert abs(int(re.search(r"(\d+)% of .* read locally", run.err)[1]) - at_home / 0.6) < 1
        shares.append(at_home / 60)
    print("read locally, with and without affinity:", shares)
    assert shares[0] >= 0.9
    assert shares[1] < 0.6
    located = {path: hosts for event in project.events("located") for path, hosts in event["files"].items()}
    assert all(located[event["task"]] == [event["host"]] for event in started)


def test_workers_unmount_what_they_mounted_and_nothing_else(gfarm, project):
    workflow = 'for n in "123": file(n, [], "pwd > {output}", allow="node" + n)\ntask("default", list("123"))'
    project.shell("cat > Workflowfile", workflow)
    gfarm.mount("node2")
    try:
        project.start().wait()
        folders = project.shell("cat 1 2 3").splitlines()
        assert ["/pwflow-gfarm-" in folder for folder in folders] == [True, False, True]
        assert [gfarm.mounts(node) for node in NODES] == [[], [str(gfarm.point)], []]
        assert not Path(folders[0]).parents[1].exists()
    finally:
        gfarm.unmount("node2")


def start_a_long_task(gfarm, project):
    began = project.driver.scratch / "began"
    project.shell("cat > Workflowfile", f'file("a", [], "touch {began}; sleep 600", allow="node1")')
    run = project.start()
    wait_for(lambda: began.exists() and all(private_mounts(gfarm).values()), "the task and the mounts")
    return run


def kill(gfarm, host, word):
    assert send([each for each in gfarm.hosts.processes(host) if word in " ".join(command_of(each))], signal.SIGKILL)


def test_a_command_clears_the_mounts_of_a_crash_but_not_of_a_live_run(gfarm, project):
    """On node2 and node3, where only the master's death is felt, they go by themselves."""
    run = start_a_long_task(gfarm, project)
    mounted = private_mounts(gfarm)
    assert project.start("--clear-mounts").wait().out == "".join(f"{node}: nothing to clear\n" for node in NODES)
    assert private_mounts(gfarm) == mounted

    kill(gfarm, "node1", "pwflow-janitor")
    kill(gfarm, "node1", f"gfarm2fs {mounted['node1'][0]}")
    kill(gfarm, HEAD, "bin/pwflow")
    run.wait(None)
    wait_for(lambda: private_mounts(gfarm) == {"node1": mounted["node1"], "node2": [], "node3": []}, "a stale mount")
    project.driver.await_no_processes()
    assert f"node1: cleared {mounted['node1'][0]}\n" in project.start("--clear-mounts").wait().out
    assert not any(private_mounts(gfarm).values())
    assert len(gfarm.shell(HEAD, "gfls /in").split()) == 60


def test_gfwhere_pipe(gfarm, project):
    project.shell("cp ../in/0 'g[1] x'; cp ../in/0 copied; ln -s ../in/1 link; mkdir folder; gfrep -q -N 3 copied")
    paths = ["../in/0", "link", "g[1] x", "copied", "nope", "folder", "/etc/passwd"]
    lines = project.shell(f"exec {GFWHERE_PIPE}", "".join(path + "\n" for path in paths)).splitlines()
    url = f"gfarm://{HEAD}:10601"
    assert lines[:6] == ["../in/0", f"{url}/in/0:", home_of(0), "link", f"{url}/in/1:", home_of(1)]
    assert lines[6:9] == ["g[1] x", f"{url}/{project.path.name}/g[1] x:", project.shell("gfwhere g?1*").strip()]
    assert sorted(lines[11].split()) == list(NODES)
    assert lines[12:] == [line for path in paths[4:] for line in (path, f"Error: {path}")]
