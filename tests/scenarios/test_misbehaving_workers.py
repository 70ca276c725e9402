"""Whatever a worker or a gateway sends, the master keeps its head, its memory and the user's files."""

import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.scenarios.misbehaving import stand_in, start
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for

ONE_TASK = REPORT_PEAK + 'file("out", [], "echo made > {output}")\n'


BREACHES = {
    "no JSON": ("begin(); write(b'\\x80\\x04\\x95 not text\\n')", "not a message"),
    "deep nesting": ("begin(); write(b'[' * 500_000 + b'\\n')", "not a message"),
    "endless line": ("begin()\nwhile True: write(b'x' * 65536)", "over the limit of 16,777,216 bytes"),
    "half a line": ("begin(); write(b'{\"op\"'); sys.exit()", "in the middle of a message"),
    "an order": ("begin(); send('run', command='touch intruder')", "unknown or incomplete"),
    "second greeting": ("begin(); hello()", "out of turn"),
    "no stamps": ("succeed(begin(), stamps=[])", "wrong number of outputs"),
    "bad stamp": ("succeed(begin(), stamps=[[-1, 0, '\\ud800', '']])", "a bad result"),
    "endless time": ("succeed(begin(), seconds=float('nan'))", "a bad 'seconds'"),
    "side file": ("succeed(begin(), side={'Workflowfile': stamp('Workflowfile')})", "not atomic"),
    "kept file": ("succeed(begin(), kept=['../other'])", "not beside the task's outputs"),
    "repeated ids": ("send('returned', ids=[begin()['attempt']['id']] * 1_000_000)", "back twice"),
    "never works": ("hello()\nfor order in orders(): send('returned', ids=[order['attempt']['id']])", "back"),
    "bad output": ("send('output', id=begin()['attempt']['id'], stream=1, data='é')", "cannot be decoded"),
}


@pytest.mark.parametrize("breach", BREACHES)
def test_a_breach_costs_the_connection_and_is_named(project, breach):
    script, cause = BREACHES[breach]
    project.workflow(ONE_TASK)
    run = start(project, script).wait()
    [lost] = run.events("host_lost")
    assert cause in lost["cause"]
    assert (run.ran, project.read("out")) == (["out"], "made\n")
    assert peak_mib(project) < 120
    project.run("--clean")
    assert (project / "Workflowfile").exists()


@pytest.mark.parametrize("script", ["hello(cores=10**9)", "hello(protocol=99)", "send('beat', at=0)"])
def test_a_bad_greeting_leaves_the_host_out(project, script):
    project.workflow(ONE_TASK)
    assert "greeting" in start(project, script).wait(2).err


def test_only_the_first_of_contradictory_results_counts(project):
    project.workflow(ONE_TASK)
    script = """
        order = begin()
        Path("out").write_text("made")
        good = line("ended", id=order["attempt"]["id"], cause="ok", seconds=0, stamps=[stamp("out")])
        bad = line("ended", id=order["attempt"]["id"], cause="exit", status=1, seconds=0)
        other = line("ended", id=order["attempt"]["id"] + 1, cause="ok", seconds=0, stamps=[STAMP])
        write(other + good + (bad + line("returned", ids=[order["attempt"]["id"]]) + good) * 1000)
    """
    run = start(project, script).wait()
    assert [event["cause"] for event in run.events("attempt_ended")] == ["ok"]
    assert project.run().started == []


@pytest.mark.parametrize("seed", range(4))
def test_well_formed_nonsense_never_crashes_the_master(project, seed):
    project.workflow("""
        rule("{n}.a", [], "touch {output}")
        rule("{n}.b", "{n}.a", "touch {output}")
        task("default", expand("{n}.b", n=range(150)))
    """)
    script = f"""
        import random, select
        random.seed({seed})
        hello()
        known, unread = [], b""
        for _ in range(600):
            if select.select([0], [], [], 0.001)[0]:
                *texts, unread = (unread + os.read(0, 1 << 16)).split(b"\\n")
                known += [order for order in map(json.loads, texts) if order["op"] == "run"]
            for order in random.choices(known[-12:], k=3) if known else ():
                kind = random.choice(["ok"] * 8 + ["returned", "exit", "memory", "cancelled", "timeout"])
                if kind == "returned":
                    send(kind, ids=[order["attempt"]["id"]])
                else:
                    succeed(order, cause=kind, advanced=True, status=random.choice([75, 1, -999, 10**40]))
        sys.exit()
    """
    run = start(project, script, "-k", "--retry", "1000", "--file-wait", "0", "-s").wait(None)
    assert run.status in (0, 2)
    assert len(run.ran) == len(set(run.ran))
    assert "Traceback" not in run.err
    project.run("-s")
    assert len(project.files()) >= 300


@pytest.mark.parametrize(
    "message",
    [
        "line('beat', at=1)",
        "line('output', id=1, stream=1, data='')",
        "line('returned', ids=[10**6, 10**7])",
        "line('ended', id=10**6, cause='ok', seconds=0)",
    ],
    ids=["beats", "output", "returned", "results"],
)
def test_a_flood_from_a_worker_that_reads_nothing_takes_no_memory(project, message):
    project.workflow(ONE_TASK)
    start(project, "succeed(begin())").wait()
    calm = peak_mib(project)
    run = start(project, f"order = begin()\nfor _ in range(200): write({message} * 1000)\nsucceed(order)", "-B").wait()
    assert run.ran == ["out"]
    assert peak_mib(project) < calm + 20
    assert len(run.events()) < 20


def test_output_beyond_all_credit_is_refused_while_nobody_reads(project):
    project.workflow(ONE_TASK)
    script = "begin()\npiece = line('output', id=1, stream=1, data='AAAA' * 300_000)\nwhile True: write(piece)"
    run = start(project, script, stdout=subprocess.PIPE)
    [lost] = wait_for(lambda: run.events("host_lost"), "the worker to be dropped", 100)
    assert "far more output than it had credit for" in lost["cause"]
    run.process.stdout.close()
    assert run.wait().ran == ["out"]
    assert peak_mib(project) < 600


def test_a_worker_cannot_claim_the_files_that_lie_beside_an_atomic_output(project):
    project.workflow('file("out", [], "echo made > {output}", atomic=True)')
    notes = project.write("notes", "mine")
    wait_for(lambda: time.time() > notes.stat().st_ctime + 0.05, "the clock of file times to move on")
    script = """
        order = begin()
        Path("out.index").write_text("made")
        succeed(order, side={name: stamp(name) for name in ("notes", "Workflowfile", ".pwflow", "out.index")})
    """
    assert start(project, script).wait().ran == ["out"]
    project.run("--clean")
    assert project.files() == ["hosts.yml", "notes"]
    assert (project / "Workflowfile").exists()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("write(b'-1 {}\\n')", "not a message"),
        ("write(b'0 []\\n')", "not a message"),
        ("write(b'1 ' + line('ended', id=1, cause='ok', seconds=0))", "other than a greeting"),
        ("while True: write(b'1' * 65536)", "over the limit of 16,777,216 bytes"),
        (
            "write((b'99 junk\\n0 ' + line('closed', number=[1])) * 50_000)\n"
            "write(b'0 ' + line('closed', number=1, cause='gave up' + 'x' * 10**7))",
            "gave up",
        ),
    ],
    ids=["number", "own line", "worker's line", "endless line", "flood"],
)
def test_a_gateway_gets_no_more_trust_than_a_worker(project, ssh_hosts, script, cause):
    project.workflow(ONE_TASK)
    python = stand_in(project, "write(b'pwflow:send\\n')\n" + script)
    hosts = [{"name": "node2", "branch": "node1", "python": "python3"}]
    run = project.run("-j", ssh_hosts.write_hosts(project.path, hosts, python=python), status=2)
    assert cause in run.events("host_lost")[0]["cause"]
    assert len(run.err) < 10_000
    assert peak_mib(project) < 120


def test_the_master_loads_no_pickle(project, ssh_hosts):
    project.workflow("""
        import decimal, fractions, pickle, sys

        def note(event, details):
            if event == "pickle.find_class":
                print("unpickled", *details, flush=True)

        sys.addaudithook(note)
        pickle.loads(pickle.dumps(decimal.Decimal(1)))

        @task("returns")
        def returns(t):
            return fractions.Fraction(1, 3)

        @task("raises", "returns")
        def raises(t):
            raise LookupError(fractions.Fraction(2, 3))
    """)
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node1"]), "raises", status=2)
    assert "LookupError: 2/3" in run.err
    assert run.out == "unpickled decimal Decimal\n"


def flood_gateway(project, ssh_hosts, flood):
    """Starts a worker behind a gateway that runs `flood` once the file `flood` exists, and then does its task."""
    project.workflow(ONE_TASK)
    script = f"""
        import select, time
        os.chdir({str(project.path)!r})
        write(b"pwflow:send\\n")
        hello()

        def await_text(name):
            while not (Path(name).exists() and Path(name).read_text()): time.sleep(0.01)
            return Path(name).read_text()

        attempt = int(await_text("flood"))
        {flood}
        Path("sent").write_text("all")
        await_text("measured")
        succeed({{"attempt": {{"id": attempt}}, "outputs": {{"paths": ["out"]}}}})
    """
    hosts = [{"name": "node2", "branch": "node1", "python": stand_in(project, script)}]
    run = project.start("-j", ssh_hosts.write_hosts(project.path, hosts))
    return run, wait_for(lambda: run.events("attempt_started"), "the attempt")[0]["id"]


def gateway_peak(project, ssh_hosts):
    [gateway] = by_role(ssh_hosts.servers["node1"].processes())["branch"]
    project.write("gateway", Path(f"/proc/{gateway.pid}/status").read_text())
    return peak_mib(project, "gateway")


def test_a_gateway_makes_a_flooding_worker_wait_while_the_master_reads_nothing(project, ssh_hosts):
    """The worker sends 120 MB, or stops once it has been kept waiting for a second."""
    piece = "line('ended', id=0, cause='ok', seconds=0, tail='x' * 4000)"
    flood = f"all(select.select([], [1], [], 1)[1] and not write({piece}) for _ in range(30_000))"
    run, attempt = flood_gateway(project, ssh_hosts, flood)
    run.process.send_signal(signal.SIGSTOP)
    project.write("flood", str(attempt))
    project.await_file("sent", "all")
    assert gateway_peak(project, ssh_hosts) < 40
    run.process.send_signal(signal.SIGCONT)
    project.write("measured", "yes")
    assert (run.wait().ran, run.events("host_lost")) == (["out"], [])


def test_echoes_do_not_pile_up_on_a_gateway_for_a_worker_that_reads_nothing(project, ssh_hosts):
    flood = "[write(line('beat', at=-1.2345678901234567e-100) * 1000) for _ in range(400)]"
    run, attempt = flood_gateway(project, ssh_hosts, flood)
    calm = gateway_peak(project, ssh_hosts)
    project.write("flood", str(attempt))
    wait_for((project / "sent").exists, "400,000 beats", 100)
    assert gateway_peak(project, ssh_hosts) < calm + 6
    project.write("measured", "yes")
    assert run.wait().ran == ["out"]
