"""Which ready task goes first."""

import pytest

from pwflow.scheduler import messages as m
from tests.scheduler.driver import Driver, asks

QUEUES = ["critical", "lifo", "fifo", "lifo-hrf"]


def two_stages(queue: str, cores: int, chains: int) -> Driver:
    run = Driver(cores, queue=queue)
    for index in range(chains):
        run.task(f"b{index}", run.task(f"a{index}"))
    run.run()
    return run


def test_the_default_starts_the_longest_remaining_path():
    run = Driver(1)
    run.task("alone", seconds=5.0)
    run.task("long", run.task("before_long", seconds=1.0), seconds=10.0)
    run.task("brief", seconds=2.0)
    run.run()
    assert run.order == ["before_long", "long", "alone", "brief"]


def test_the_default_keeps_a_chain_moving_beside_a_crowd():
    run = Driver(2)
    run.tasks("crowd", 10)
    link = run.task("link0")
    for index in range(1, 10):
        link = run.task(f"link{index}", link)
    run.run()
    assert run.now == 10


def test_a_duration_that_is_computed_late_still_counts():
    run = Driver(1)
    run.task("first")
    late = run.task("late")
    run.answers[late] = lambda: m.MustRun(late, asks(), seconds=60.0)
    run.run()
    assert run.order == ["late", "first"]


def test_fifo_finishes_a_stage_before_the_next():
    assert two_stages("fifo", 1, 3).order == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_fifo_takes_tasks_as_declared_whatever_their_durations():
    run = Driver(1, queue="fifo")
    for name, seconds in ("x", 1.0), ("y", 9.0), ("z", 5.0):
        run.task(name, seconds=seconds)
    run.run()
    assert run.order == ["x", "y", "z"]


def test_lifo_reads_what_was_just_written():
    assert two_stages("lifo", 1, 3).order == ["a2", "b2", "a1", "b1", "a0", "b0"]


def test_lifo_turns_to_the_highest_rank_near_the_end_of_a_stage():
    lifo, turning = two_stages("lifo", 2, 5), two_stages("lifo-hrf", 2, 5)
    assert turning.order[:4] == lifo.order[:4] == ["a4", "a3", "b4", "b3"]
    assert turning.order[4:7] == ["a2", "a1", "a0"]
    assert (turning.now, lifo.now) == (5, 6)


@pytest.mark.parametrize("queue", QUEUES)
def test_priority_overrides_the_queue(queue):
    run = Driver(1, queue=queue)
    run.task("low", seconds=100.0, priority=-1)
    run.task("plain")
    run.task("high", seconds=0.1, priority=2, request=asks(mem=100))
    run.task("raised", priority=1)
    run.run()
    assert run.order == ["high", "raised", "plain", "low"]


@pytest.mark.parametrize("queue", QUEUES)
def test_what_an_urgent_task_waits_for_is_urgent(queue):
    run = Driver(1, queue=queue)
    run.tasks("before", 3, seconds=9.0)
    run.task("urgent", run.task("input"), priority=1)
    run.tasks("after", 3, seconds=9.0)
    run.run()
    assert run.order[:2] == ["input", "urgent"]


def test_what_a_later_adds_for_an_urgent_task_is_urgent():
    run = Driver(1)
    run.tasks("other", 3, seconds=9.0)
    later = run.task("later", run.task("listing"), group=True, awaits_expansion=True)
    run.task("urgent", later, priority=1)
    run.expands(later, "added")
    run.run()
    assert run.order[:3] == ["listing", "added", "urgent"]


def test_work_is_spread_over_the_hosts():
    run = Driver(4, 4, 4)
    run.tasks("t", 3, run.task("first"))
    run.run()
    assert sorted(run.hosts_of(f"t{index}")[0] for index in range(3)) == ["h0", "h1", "h2"]
