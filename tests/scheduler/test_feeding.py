"""Tasks that are handed over while the run goes on, taken back, or turned back for want of an input."""

from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, WORKING
from tests.scheduler.driver import Driver


def test_the_run_stays_open_while_more_is_to_come():
    run = Driver(1)
    task = run.task("a")
    run.feed(m.Planned(run.specs, [task], more=True))
    run.end("a")
    assert run.scheduler.state == WORKING
    run.feed(m.Planned([], []))
    assert run.scheduler.state == OVER


def test_unwanted_tasks_are_abandoned_without_a_failure_or_a_retry():
    run = Driver(2, retries=3, on_failure="continue")
    left, killed, ready, kept = run.tasks("t", 4)
    run.start()
    actions = run.feed(m.Unwanted(ready, False), m.Unwanted(left, False), m.Unwanted(killed, True))
    assert actions == [m.Abandon(run.specs[ready]), m.Cancel(run.running["t1"], False)]
    run.end("t1", "cancelled")
    run.end("t0", "failed")
    run.run()
    assert (run.order, run.failed, run.state_of(kept)) == (["t0", "t1", "t3"], [], "done")
    assert len(run.of(m.Abandon)) == 3


def test_a_reader_of_a_late_file_leaves_its_core_until_its_host_sees_the_file_or_is_lost():
    run = Driver(1)
    run.task("reader", priority=1)
    run.task("other")
    run.start()
    late = run.running["reader"]
    run.end("reader", "late")
    run.end("other")
    assert (run.running, run.scheduler.state) == ({}, WORKING)
    run.feed(m.Visible(late.id))
    assert run.running["reader"].number == 1
    run.end("reader", "late")
    run.lose(0)
    run.wait()
    assert list(run.running) == ["reader"]
