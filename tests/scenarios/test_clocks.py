"""Hosts whose clocks are hours apart, and that stamp files by them, as the clients of Lustre do."""

import os
import re
import shlex
import sys
import time
from pathlib import Path

import pytest

from tests.scenarios.harm import QUICK, WHOLE, await_writer, finish, kill_together, slow_workflow, writers
from tests.scenarios.rerunning import SMALL_LIMIT, forget, until
from tests.testbed.needs import need
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for

HOURS = {"node1": 5, "node2": -7}


def shifted(hours):
    """A command prefix. Every host sees the same times on a file, and `touch` sets them by its own clock."""
    faketime = os.path.realpath(need("faketime"))
    [library] = Path(faketime).parents[1].glob("lib*/**/faketime/libfaketimeMT.so.1")
    return ["env", f"LD_PRELOAD={library}", f"FAKETIME={hours:+}h", "NO_FAKE_STAT=1"]


@pytest.fixture
def hosts(project, ssh_hosts):
    """node1 is ahead, and node2 is behind and reached through a branch on node1."""
    pythons = {name: shlex.join([*shifted(hours), sys.executable]) for name, hours in HOURS.items()}
    entries = [{"name": name, "python": python, "cores": 2} for name, python in pythons.items()]
    entries[1]["branch"] = "node1"
    project.write("pwflow.yml", SMALL_LIMIT)
    return "-j", ssh_hosts.write_hosts(project.path, entries)


def hours_off(project, name):
    return round(((project / name).stat().st_mtime - time.time()) / 3600)


def chain(project, first, second, gate="true"):
    project.write("src", "one\n")
    project.workflow(f"""
        COPY = "cat {{input}} > {{output}}; seq 100 >> {{output}}; touch {{output}}"
        file("end", "mid", "touch begun; {gate}; " + COPY, allow="{second}")
        file("mid", "src", COPY, allow="{first}")
    """)


@pytest.mark.parametrize(("first", "second"), [("node1", "node2"), ("node2", "node1")])
def test_a_build_succeeds_and_reruns_stay_exact(project, hosts, first, second):
    chain(project, first, second)
    assert project.run(*hosts).ran == ["end", "mid"]
    assert (hours_off(project, "mid"), hours_off(project, "end")) == (HOURS[first], HOURS[second])
    assert project.run(*hosts).started == []
    project.write("src", "two\n")
    assert project.run(*hosts).ran == ["end", "mid"]
    assert project.read("end").startswith("two\n")
    project.run("--clean")
    assert project.files() == ["begun", "hosts.yml", "pwflow.yml", "src"]


def test_leases_and_timeouts_hold(project, hosts):
    rows = project.run("--check-hosts", *hosts).out.splitlines()[1:3]
    assert [round(float(re.search(r"([-+][\d.]+)s", row)[1]) / 3600) for row in rows] == [5, -7]
    project.workflow("""
        rule("{host}.long", [], "sleep 3.5; touch {output}", timeout="1h", allow="node1")
        rule("{host}.too", [], "sleep 3.5; touch {output}", timeout="1h", allow="node2")
        endless = [task(name, [], "sleep 1000", timeout=1, allow=name) for name in ("node1", "node2")]
        task("default", ["a.long", "a.too", endless])
    """)
    run = project.run(*hosts, "--heartbeat", "0.5", "--retry", "0", "-k", status=2)
    assert run.ran == ["a.long", "a.too"]
    assert sorted(event["host"] for event in run.events("attempt_ended", cause="timeout")) == ["node1", "node2"]
    assert not run.events("host_lost")


def test_with_no_record_a_time_in_the_future_does_not_hide_an_edit(project, hosts):
    chain(project, "node1", "node1")
    project.run(*hosts)
    forget(project)
    project.run("-q")
    project.write("src", "two\n")
    assert project.run("-n").reasons["mid"] == "it has no record, and its input src is newer"


@pytest.mark.parametrize(("first", "second"), [("node1", "node2"), ("node2", "node1")])
def test_a_reader_is_redone_just_if_it_may_have_seen_an_altered_input(project, hosts, first, second):
    chain(project, first, second, gate=until("go"))
    project.write("pwflow.yml")  # mid is small again, so remaking it as it was is no change
    run = project.start(*hosts)
    project.await_file("begun")
    edited = project.write("mid", "spoilt\n").stat().st_ctime
    wait_for(lambda: time.time() > edited + 0.05, "the clock of file times to move on")
    project.write("go")
    assert "mid changed during the run" in run.wait().err
    assert project.run(*hosts).ran == []
    assert project.read("end").startswith("one\n")
    project.write("mid", "spoilt afterwards\n")
    assert project.run(*hosts).ran == ["mid"]


def test_side_files_are_cleaned_though_their_host_is_behind_the_master(project, hosts):
    """No process can set a ctime, so the master's own stamp on its folder of logs is moved ahead instead."""
    command = "touch {output} {output}.index; touch -d '+14 hours' .pwflow/runs"
    project.workflow(f'file("out", [], "{command}", atomic=True, allow="node2")')
    project.run(*hosts)
    project.run("--clean")
    assert project.files() == ["hosts.yml", "pwflow.yml"]


@pytest.mark.parametrize("hours", [5, -7])
def test_a_master_on_such_a_host_leaves_a_live_owner_its_lock_and_takes_a_dead_one(project, netns_hosts, hours):
    slow_workflow(project)
    owner = project.start(*QUICK, prefix=netns_hosts.prefix("node1"))
    await_writer(project)
    elsewhere = [*netns_hosts.prefix("node2"), *shifted(hours)]
    assert "another pwflow is running" in project.start("--clean", *QUICK, prefix=elsewhere).wait(2, timeout=30).err
    kill_together(by_role(netns_hosts.processes("node1"))["master"])
    owner.wait(None)
    heir = project.start(*QUICK, prefix=elsewhere)
    await_writer(project, 2)
    finish(project, heir)
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2)
