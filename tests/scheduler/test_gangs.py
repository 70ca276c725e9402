"""Tasks that need several hosts at once."""

from pwflow.scheduler import messages as m
from pwflow.scheduler.messages import Prospect
from tests.scheduler.driver import GB, Driver, asks


def members(run, name):
    return [f"h{member.host}" for member in run.members(name)]


def test_gangs_that_each_want_most_hosts_take_turns():
    run = Driver(1, 1, 1)
    run.tasks("two", 3, request=asks(nodes=2))
    run.tasks("three", 3, request=asks(nodes=3))
    run.run()
    assert run.order == ["two0", "three0", "two1", "three1", "two2", "three2"]


def test_a_stream_of_single_tasks_cannot_starve_a_gang():
    run = Driver(2, 2, 2, queue="fifo")
    for index in range(100):
        run.task(f"s{index}", seconds=1 + index % 7 / 10)
    run.task("gang", 0, request=asks(2, nodes=3), seconds=0.1)
    run.run()
    assert run.order.index("gang") <= 7


def test_a_waiting_gang_holds_back_no_more_than_it_needs():
    run = Driver(4, 1)
    run.task("blocker", request=asks(allow=("h1",)), priority=1)
    run.task("gang", request=asks(nodes=2))
    run.tasks("s", 9)
    run.start()
    assert sorted(run.running) == ["blocker", "s0", "s1", "s2"]


def test_the_first_member_may_need_the_host_that_the_others_would_prefer():
    run = Driver((8, GB, 1), 1, 1)
    run.task("gang", request=asks(nodes=3, first=asks(4, gpus=1), uses=(("x", 1),)))
    run.start()
    assert members(run, "gang") == ["h0", "h1", "h2"]
    assert [member.gpus for member in run.members("gang")] == [("0",), (), ()]


def test_a_failure_stops_the_others_and_costs_one_retry_once_all_have_ended():
    run = Driver(1, 1, 1, retries=1)
    run.task("gang", request=asks(nodes=2))
    run.start()
    first, second = run.members("gang")
    assert run.feed(m.Ended(second.id, "failed", 1.0)) == [m.Cancel(first, False)]
    assert m.Reject(first, "failed", True, culprit=second) in run.feed(m.Ended(first.id, "cancelled", 1.0))
    assert f"h{second.host}" not in members(run, "gang")
    run.end_gang("gang", "failed", "cancelled")
    assert run.failed == ["gang"]


def test_a_lost_member_fences_the_gang_and_costs_no_retry():
    run = Driver(1, 1, 1)
    run.task("gang", request=asks(nodes=2))
    run.start()
    first, second = run.members("gang")
    run.feed(m.HostLost(second.host, 0, 50, for_good=True), m.Ended(first.id, "cancelled", 1.0))
    assert not run.running
    run.wait()
    assert (run.now, list(run.running)) == (50, ["gang"])


def test_hosts_of_a_pool_are_kept_for_a_gang_until_the_last_has_come():
    run = Driver()
    run.scheduler.handle(m.Expect(pool := Prospect("pool", cores=1, most=3)))
    run.task("gang", request=asks(nodes=3))
    run.start()
    for missing in (3, 2, 1):
        assert (run.demand(pool), run.idle_hosts()) == (missing, [])
        run.allocate(pool)
    assert members(run, "gang") == ["h0", "h1", "h2"]


def test_too_few_hosts_fail_with_what_keeps_the_others_out():
    run = Driver(4, 4, 1)
    run.task("gang", request=asks(2, nodes=3))
    run.start()
    assert run.of(m.Fail)[0].cause == (
        "it needs 3 hosts at once, and 2 hosts can take part: it asks for 2 cores, and the most on h2 is 1"
    )


def test_a_gang_whose_hosts_never_overlap_fails_instead_of_using_them_up():
    run = Driver()
    run.scheduler.handle(m.Expect(pool := Prospect("pool", lifetime=10)))
    run.task("gang", request=asks(nodes=2))
    run.start()
    for _ in range(11):
        assert not run.failed
        run.allocate(pool, lasts=10)
        run.wait()
    assert "11 have come and gone" in run.of(m.Fail)[0].cause
