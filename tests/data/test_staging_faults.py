"""Staged storage when hosts die, masters are killed, disks fill and links are slow."""

import signal

import pytest

from tests.checkout import CHECKOUT
from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.scenarios.misbehaving import stand_in
from tests.testbed.needs import need
from tests.testbed.netns import HEAD
from tests.testbed.waiting import wait_for

WAIT = "touch $SIGNALS/{0}; until [ -e $SIGNALS/go ]; do sleep 0.02; done"
SMALL_QUEUE = ("burst", "16k", "latency", "100ms")


def slow_down(project, host, rate):
    """What `host` sends."""
    tc = need("tc", apt="iproute2")
    project.hosts.run(host, tc, "qdisc", "replace", "dev", "eth0", "root", "tbf", "rate", rate, *SMALL_QUEUE)


def speed_up(project, host):
    project.hosts.run(host, need("tc"), "qdisc", "del", "dev", "eth0", "root")


def await_arriving(project):
    wait_for(lambda: list(project.path.glob(".pwflow/incoming/*/.pwflow-part-*")), "a transfer to the master")


def test_a_temp_that_is_lost_with_its_host_is_made_again(apart_to_harm):
    project = apart_to_harm
    project.workflow(f"""
        file("first", [], "echo 1 > first", temp=True, deny="node3")
        file("u", "first", "(cat first; hostname) > u", temp=True, deny="node3")
        file("gate", [], "{WAIT.format("waiting")}; touch gate", after="u", allow="node3")
        file("out", ["u", "gate"], "cat u > out", allow="node3")
        task("default", "out")
    """)
    run = project.start("--retry", 0)
    project.await_signal("waiting")
    [holder] = [host for host in ("node1", "node2") if list(project.on(host).glob("*/files/u"))]
    project.hosts.kill(holder)
    wait_for(lambda: run.events("host_lost"), "the loss")
    project.signal("go")
    run.wait()
    assert project.read("out") == f"1\n{'node2' if holder == 'node1' else 'node1'}\n"
    assert run.ran == ["first", "first", "gate", "out", "u", "u"]

    assert project.leftovers() == list(project.on(holder).iterdir()) != []
    project.hosts.boot(holder)
    project.run("--check-hosts")
    assert project.leftovers() == []
    assert project.run().started == []


@pytest.mark.parametrize("temp", [False, True], ids=["on its way home", "on its way to its reader"])
def test_a_host_dies_in_the_middle_of_a_transfer(apart_to_harm, temp):
    project = apart_to_harm
    project.use(["node1", "node2"])
    project.workflow(f"""
        file("seed", [], "echo 1 > seed", allow="node1")
        file("big", "seed", "(hostname; head -c 3000000 /dev/zero) > big", temp={temp}, steal=False)
        file("out", "big", "head -1 big > out", allow="node2")
        task("default", "out")
    """)
    slow_down(project, "node1", "1mbit")
    run = project.start("--retry", 0)
    if temp:
        wait_for(lambda: list(project.on("node2").glob("*/files/.pwflow-part-*")), "a transfer to the reader")
    else:
        await_arriving(project)
        wait_for(lambda: "out" in run.started, "the reader to wait")
    project.hosts.kill("node1")
    run.wait()
    assert (project.read("out"), run.ran) == ("node2\n", ["big", "big", "out", "seed"])
    assert project.files() == ["big"] * (not temp) + ["out", "seed"]
    assert project.run().started == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_the_master_is_stopped_while_an_output_is_on_its_way(apart_to_harm, number):
    """The old output has the size of the new one and is too large to be compared, so it could pass for it."""
    project = apart_to_harm
    project.use(["node1"])
    project.write("in", "1")
    project.workflow('file("big", "in", "(cat in; head -c 3000000 /dev/zero) > big")')
    project.run()
    project.write("in", "2")
    slow_down(project, "node1", "1mbit")
    run = project.start("--grace", 0)
    await_arriving(project)
    wait_for(lambda: run.ran, "its success to be recorded")
    project.master().send_signal(number)
    run.wait(128 + number)
    assert project.files() == ["big._old_", "in"]
    wait_for(lambda: not project.leftovers(), "the work folder to go")
    assert project.run("-n").reasons == {"big": "it is missing"}
    speed_up(project, "node1")
    assert project.run().ran == ["big"]
    assert project.read("big")[0] == "2"
    assert not (project / ".pwflow/incoming").exists()


def test_a_slow_link_delays_neither_heartbeats_nor_other_tasks(apart_to_harm):
    """The file takes longer than six beats to cross."""
    project = apart_to_harm
    project.use(["node1"])
    project.workflow("""
        file("big", [], "head -c 4000000 /dev/zero > big")
        file("size", "big", "wc -c < big > size")
        task("default", "size")
    """)
    slow_down(project, "node1", "6mbit")
    run = project.run("--heartbeat", 1)
    [transfer] = run.events("staged", paths=["big"])
    assert transfer["seconds"] > 6
    assert run.events("attempt_ended", task="size")[0]["time"] < transfer["time"]
    assert (run.events("host_lost"), (project / "big").stat().st_size) == ([], 4_000_000)


def test_large_files_pass_in_bounded_memory(apart):
    apart.workflow(REPORT_PEAK + (
        'file("t", [], "head -c 64M /dev/zero > t", temp=True, allow="node1")\n'
        'file("worker", "t", "test $(wc -c < t) = 67108864; cat /proc/$PPID/status > worker", allow="node2")\n'
        'task("default", "worker")'
    ))  # fmt: skip
    apart.run()
    assert max(peak_mib(apart), peak_mib(apart, "worker")) < 60


def test_a_full_disk_on_a_host_fails_only_the_task_that_does_not_fit(apart_to_harm):
    project = apart_to_harm
    project.use(["node1"])
    project.hosts.run("node1", "sh", "-ec", f"mkdir {project.workdir}; mount -t tmpfs -o size=1m x {project.workdir}")
    project.write("large", "x" * 2_000_000)
    project.write("small", "x")
    project.workflow("""
        file("a", ["small", "large"], "touch a", priority=1)
        file("b", "small", "cp small b")
        task("default", ["a", "b"])
    """)
    run = project.run("-k", status=2)
    assert "its input large cannot be stored on node1: No space left on device" in run.err
    assert run.ran == ["b"]
    assert project.hosts.run("node1", "ls", "-A", project.workdir) == ""


def test_a_full_disk_on_the_master_stops_the_run(apart_to_harm):
    project = apart_to_harm
    results = project.outside / "project/results"
    project.hosts.run(HEAD, "sh", "-ec", f"mkdir {results}; mount -t tmpfs -o size=1m x {results}")
    project.workflow('file("results/big", [], "head -c 2000000 /dev/zero > {output}")')
    run = project.run(status=2)
    assert "results/big was made, but cannot be written on the master: No space left on device" in run.err
    assert project.hosts.run(HEAD, "ls", "-A", results) == ""
    project.hosts.run(HEAD, "mount", "-o", "remount,size=4m", results)
    assert project.run().ran == ["results/big"]
    assert project.hosts.run(HEAD, "ls", "-A", results) == "big\n"
    project.hosts.run(HEAD, "umount", results)


def test_a_drained_host_hands_over_its_files(apart):
    apart.use(["node1", "node2"])
    apart.workflow(f"""
        file("t", [], "hostname > t", temp=True, allow="node1")
        file("gate", [], "{WAIT.format("waiting")}; touch gate", after="t", allow="node2")
        file("out", ["t", "gate"], "cp t out", allow="node2")
        task("default", "out")
    """)
    run = apart.start()
    apart.await_signal("waiting")
    apart.run("--drain", "node1")
    apart.signal("go")
    assert (run.wait().ran, apart.files()) == (["gate", "out", "t"], ["gate", "out"])


FOLDER = [0, "directory", "", 0o755, 1, 0]
BAD_WORKER = """
import base64
sys.path.insert(0, {root!r})
from pwflow.remote.files.transfer import _entry
write(b"pwflow:send\\n")
sys.stdin.buffer.read(int(" ".join(sys.argv).partition(".read(")[2].partition(")")[0]))
message = begin()
send("ended", id=message["attempt"]["id"], cause="ok", seconds=0, stamps=[[100, 1, "", ""]])
request = next(message for message in map(json.loads, sys.stdin.buffer) if message.get("do") == "read")
stream = b"".join(piece for header in {headers!r} for piece in _entry(header))
send("piece", id=request["id"], data=base64.b64encode(stream).decode(), last=True, problem="")
"""


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ([FOLDER, [1, "file", "../../../../mine", 0o644, 1, 0]], "which no file in a directory can have"),
        ([FOLDER, [0, "file", "mine", 0o644, 1, 0]], "a file that was not asked for"),
        ([FOLDER, [1, "file", "x", 0o644, 1, 10**12]], "larger than expected"),
        ([[0, "file", "", 0o644, 1, 0]], "something other than what the task had made"),
    ],
    ids=["a name that climbs", "one file more", "more bytes than its result has", "fewer"],
)
def test_the_master_takes_from_a_worker_only_what_its_result_declared(project, ssh_hosts, headers, cause):
    project.write("mine", "the user's")
    project.workflow('file("d/", [], "true")')
    python = stand_in(project, BAD_WORKER.format(root=str(CHECKOUT), headers=headers))
    hosts = ssh_hosts.write_hosts(project.scratch, ["node1"], python=python, storage="staged")
    assert cause in project.run("-j", hosts, status=2).err
    assert (project.files(), project.read("mine")) == (["mine"], "the user's")
