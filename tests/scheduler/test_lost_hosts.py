"""Fences, the budget for lost hosts, and logins."""

import pytest

from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, Scheduler
from tests.scheduler.driver import Driver, asks, begun


def test_no_host_is_reached_when_nothing_has_to_run():
    run = Driver(1, 1)
    task = run.task("t")
    run.answers[task] = lambda: m.UpToDate(task)
    assert run.start() == [m.Check(run.specs[task], 1, wanted=True)]
    assert run.scheduler.state == OVER


def test_a_lost_task_waits_out_the_lease_and_uses_up_no_retry():
    run = Driver(1, 1)
    run.task("t")
    run.start()
    lost = run.running["t"]
    run.unreachable.add(lost.host)
    run.lose(lost.host, lease=90)
    while not begun(run.wait()):
        assert run.now < 90
    assert (run.now, run.hosts_of("t")) == (90, ["h0", "h1"])
    assert run.feed(m.Ended(lost.id, "ok", 1.0)) == []
    run.end("t")
    assert (run.scheduler.state, run.failed) == (OVER, [])


def test_a_host_that_is_swept_ends_the_wait():
    run = Driver(1)
    run.task("t")
    run.start()
    run.lose(0, lease=90)
    assert (begun(run.wait()), run.now) == (["t"], 0.5)


@pytest.mark.parametrize(("hosts", "visited"), [(3, 2), (4, 3), (10, 3)])
def test_a_task_that_takes_its_host_down_does_not_visit_them_all(hosts, visited):
    run = Driver(*[1] * hosts, retries=9)
    run.task("t")
    run.start()
    while run.running:
        run.unreachable.add(host := run.running["t"].host)
        run.lose(host)
    assert len(set(run.hosts_of("t"))) == visited
    assert f"its host was lost {visited} times" in run.of(m.Fail)[0].cause


def test_a_task_survives_two_cuts_of_the_only_host():
    run = Driver(1)
    run.task("t")
    run.start()
    for _ in range(2):
        run.lose(0)
        run.wait()
    run.end("t")
    assert (run.order, run.failed) == (["t"] * 3, [])


def test_a_lost_host_is_tried_with_growing_pauses_and_rejoins():
    run = Driver(1, 1)
    run.tasks("t", 4)
    run.start()
    host = 0
    run.unreachable.add(host)
    run.lose(host)
    pauses = []
    for _ in range(12):
        before = run.now
        assert m.Connect(host) in run.wait()
        pauses.append(run.now - before)
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    run.unreachable.clear()
    (name,) = begun(run.wait())
    run.end(name)
    run.lose(host)
    assert run.scheduler.deadline() == run.now + 0.5


def test_a_login_that_was_turned_down_is_not_repeated():
    run = Driver(1, 1)
    run.tasks("t", 2)
    run.start()
    run.feed(m.HostLost(0, 0.0, 0.0, for_good=True))
    assert run.scheduler.deadline() is None


def test_the_run_gives_up_when_every_host_stays_lost():
    run = Driver(1, 1)
    run.tasks("t", 2)
    run.start()
    run.unreachable.update((0, 1))
    for host in 0, 1:
        run.lose(host, lease=90)
    while run.scheduler.state != OVER:
        run.wait()
    assert run.of(m.GiveUp) == [m.GiveUp()]
    assert run.now < 90


def test_a_local_task_that_waits_for_a_dead_masters_attempt_needs_no_other_host():
    run = Driver(1, 1)
    run.scheduler = Scheduler([m.HostShape("h0"), m.HostShape("h1", is_local=True, only_local_tasks=True)], m.Policy())
    task = run.task("t", request=asks(local=True))
    run.answers[task] = lambda: m.MustRun(task, asks(local=True), fence=(None, 10.0))
    run.start()
    run.feed(m.HostLost(0, 0.0, 0.0, for_good=True))
    assert not run.of(m.GiveUp)
    run.wait()
    assert "t" in run.running


def test_losing_every_host_after_the_last_attempt_is_no_failure():
    run = Driver(1)
    run.task("all", run.task("t"), group=True)
    run.start()
    run.feed(m.Ended(run.running["t"].id, "ok", 1.0), m.HostLost(0, 0.0, 0.0, for_good=True))
    assert (run.scheduler.state, run.of(m.GiveUp)) == (OVER, [])
