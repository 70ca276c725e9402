"""Hosts that are only expected, that come during a run, and that end or are drained."""

import pytest

from pwflow.scheduler import messages as m
from pwflow.scheduler.messages import Prospect
from pwflow.scheduler.scheduler import OVER, WORKING
from tests.scheduler.driver import GB, Driver, asks


def expecting(pool, *hosts, **policy):
    run = Driver(*hosts, **policy)
    run.scheduler.handle(m.Expect(pool))
    return run


def expire(run, host, advanced=False):
    run.now = run.scheduler.hosts.by_id[host].ends_at
    cancels = [action for action in run.feed() if isinstance(action, m.Cancel)]
    run.feed(*(m.Ended(cancel.start.id, "failed", 1.0, advanced=advanced) for cancel in cancels))


def test_work_waits_for_a_pool_and_tells_how_many_hosts_it_would_fill():
    small, large = Prospect("small", cores=4, mem=8 * GB), Prospect("large", cores=16)
    run = expecting(small)
    run.scheduler.handle(m.Expect(large))
    run.tasks("one", 9)
    run.tasks("heavy", 2, request=asks(mem=6 * GB))
    run.task("wide", request=asks(8))
    run.start()
    assert run.demand(small) == 5
    assert run.demand(large, unless=[small]) == 1
    run.allocate(large, cores=32)
    assert (len(run.running), run.demand(small), run.failed) == (12, 0, [])


def test_the_run_gives_up_once_the_last_prospect_has_gone():
    run = expecting(pool := Prospect("pool"))
    run.task("a")
    run.start()
    assert run.scheduler.state == WORKING
    assert m.GiveUp() in run.feed(m.Unexpect(pool))


def test_a_pool_whose_hosts_keep_falling_short_is_not_asked_without_end():
    run = expecting(pool := Prospect("pool"))
    run.task("wide", request=asks(8))
    run.start()
    while not run.failed:
        assert run.idle_hosts() == [] and len(run.sizes) < 5
        run.feed(m.Drain(run.allocate(pool, cores=2)))
    assert "it asks for 8 cores, and the most on" in run.of(m.Fail)[0].cause


def test_a_drained_host_finishes_its_work_and_takes_no_more():
    run = Driver(1, 1)
    run.tasks("t", 4)
    run.start()
    host = run.running["t0"].host
    assert run.feed(m.Drain(host)) == []
    assert m.Drained(host) in run.end("t0")
    run.run()
    assert [name for name in run.order if run.hosts_of(name) == [f"h{host}"]] == ["t0"]
    assert (len(run.order), run.scheduler.deadline()) == (4, None)


def test_a_host_takes_only_what_fits_its_time_or_has_a_checkpoint():
    run = expecting(pool := Prospect("pool", lifetime=100))
    run.task("long", request=asks(time=60))
    run.task("resumes", request=asks(time=500, resumes=True))
    run.task("short", request=asks(time=20))
    run.start()
    run.allocate(pool, cores=4, lasts=30)
    assert sorted(run.running) == ["resumes", "short"]
    run.allocate(pool, cores=4, lasts=95)
    assert run.hosts_of("long") == ["h1"]


def test_a_time_beyond_every_allocation_fails_at_once():
    run = expecting(Prospect("pool", lifetime=3600))
    run.task("a", request=asks(time=7200))
    run.start()
    assert "has no checkpoint, and an allocation of pool gives" in run.of(m.Fail)[0].cause


def test_in_a_fixed_allocation_what_is_too_long_fails_only_after_all_else():
    run = Driver(1)
    run.task("first", priority=1)
    run.task("long", request=asks(time=60))
    run.tasks("short", 2)
    run.start()
    run.feed(m.Rescheduled(0, 30))
    run.run()
    assert (run.order, run.failed) == (["first", "short0", "short1"], ["long"])
    assert "the most time left on h0 is" in run.of(m.Fail)[0].cause


def test_a_task_that_is_cut_short_gets_a_whole_allocation_and_fails_only_if_that_is_too_little():
    run = expecting(pool := Prospect("pool", lifetime=100))
    run.task("endless", run.task("before"))
    run.start()
    host = run.allocate(pool, lasts=100)
    run.now = 70
    run.end("before")
    expire(run, host)
    assert not run.failed and m.Drained(host) in run.actions
    expire(run, run.allocate(pool, lasts=100))
    assert run.of(m.Fail)[0].cause.startswith("it can never finish: it had a whole allocation")


def test_a_checkpoint_that_moves_on_may_use_any_number_of_allocations():
    run = expecting(pool := Prospect("pool", lifetime=100))
    run.task("a", request=asks(resumes=True))
    run.start()
    for _ in range(15):
        expire(run, run.allocate(pool, lasts=100), advanced=True)
    run.allocate(pool, lasts=100)
    run.end("a")
    assert (run.failed, run.scheduler.state, len(run.scheduler.hosts.present)) == ([], OVER, 1)


@pytest.mark.parametrize(("times", "failed"), [(9, []), (10, ["a"])])
def test_pre_emption_is_free_but_not_for_ever(times, failed):
    run = expecting(pool := Prospect("pool"))
    run.task("a")
    run.start()
    for _ in range(times):
        run.feed(m.HostLost(run.allocate(pool), 0, 0, for_good=True, evicted=True))
    assert run.failed == failed
