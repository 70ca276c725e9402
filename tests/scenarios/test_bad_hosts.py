"""Telling a host that fails everything from tasks that fail everywhere, on four real hosts."""

from collections import Counter

import pytest

# Good hosts hold their first task until the bad one has had its turn, however late it logs in.
WORKFLOW = """
    rule("{n}.out", [], "touch seen.$PWFLOW_HOST; bash judge {n}; touch {output}")
    task("default", expand("{n}.out", n=range(param("count", 20))))
"""
ALL_ARE_IN = "until [ $(ls seen.* | wc -l) = 4 ]; do sleep 0.02; done\n"


@pytest.fixture
def fourth(project, ssh_hosts):
    """The name of the last of four hosts, each with one core."""
    project.workflow(WORKFLOW)
    with ssh_hosts.extra() as server:
        ssh_hosts.write_hosts(project.path, [*ssh_hosts.names, server.name], cores=1)
        yield server.name


def failures(run):
    return [event for event in run.events("attempt_ended") if event["cause"] != "ok"]


def test_with_no_retries_no_failed_task_runs_again(project, fourth):
    project.write("judge", ALL_ARE_IN + "exit 1")
    run = project.run("-j", "hosts.yml", "-k", "--retry", "0", "count=12", status=2)
    assert sorted(run.started) == sorted(f"{n}.out" for n in range(12))


def test_a_host_that_fails_everything_is_retired(project, fourth):
    wait = "until [ $(wc -l < failed) -ge 3 ]; do sleep 0.02; done"
    project.write("failed")
    project.write("judge", f"[ $PWFLOW_HOST != {fourth} ] || {{ echo >> failed; exit 1; }}\n{wait}")
    run = project.run("-j", "hosts.yml", "count=60")
    assert len(run.ran) == 60
    assert [event["host"] for event in run.events("host_retired")] == [fourth]
    assert f"{fourth} is retired" in run.err
    assert {event["host"] for event in failures(run)} == {fourth}
    assert 3 <= len(failures(run)) <= 10, "it must not run through the queue"
    events = run.events()
    later = events[events.index(run.events("host_retired")[0]) :]
    assert not [event for event in later if event["event"] == "attempt_started" and event["host"] == fourth]


def test_failures_on_a_bad_host_use_up_no_retry(project, fourth):
    """A task that the bad host failed fails once more elsewhere, and with one retry still gets a third attempt."""
    project.write("failed")
    project.write(
        "judge",
        f"""
        [ $PWFLOW_HOST != {fourth} ] || {{ echo $1 >> failed; exit 1; }}
        until [ $(wc -l < failed) -ge 3 ]; do sleep 0.02; done
        if [ $PWFLOW_ATTEMPT = 2 ] && [ $1 = $(sed -n 2p failed) ]; then exit 1; fi
        """,
    )
    run = project.run("-j", "hosts.yml", "--retry", "1", "count=40")
    twice = project.read("failed").split()[1] + ".out"
    assert run.started.count(twice) == 3
    assert len(run.ran) == 40


def test_tasks_that_fail_everywhere_retire_no_host(project, fourth):
    project.write("judge", ALL_ARE_IN + "exit 1")
    run = project.run("-j", "hosts.yml", "-k", status=2)
    assert len(run.events("task_failed")) == 20
    assert not run.events("host_retired")
    assert len({event["host"] for event in failures(run)}) == 4
    assert set(Counter(run.started).values()) <= {2, 3}


def test_a_success_resets_the_count(project, fourth):
    """The fourth host fails two tasks of every three. The others wait until it has had nine."""
    project.write("turns")
    project.write(
        "judge",
        f"""
        if [ $PWFLOW_HOST = {fourth} ]; then echo >> turns; exit $(( $(wc -l < turns) % 3 != 0 )); fi
        until [ $PWFLOW_ATTEMPT != 1 ] || [ $(wc -l < turns) -ge 9 ]; do sleep 0.02; done
        """,
    )
    run = project.run("-j", "hosts.yml", "count=30")
    assert len(failures(run)) >= 6
    assert not run.events("host_retired")
    assert len(run.ran) == 30
