"""Tasks that are handed over while the run goes on, taken back, or turned back for want of an input."""

from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, WORKING
from tests.scheduler.driver import Driver, asks


def test_the_run_stays_open_while_more_is_to_come():
    run = Driver(1)
    task = run.task("a")
    run.feed(m.Planned(run.specs, [task], more=True))
    run.end("a")
    assert run.scheduler.state == WORKING
    run.feed(m.Planned([], []))
    assert run.scheduler.state == OVER


def test_a_batch_of_events_leads_to_the_same_actions_as_one_at_a_time():
    actions = []
    for is_batched in False, True:
        run = Driver(3, on_failure="kill")
        run.task("reader", *run.tasks("t", 3))
        run.start()
        ends = [m.Ended(run.running[name].id, how, 1.0) for name, how in (("t0", "failed"), ("t1", "cancelled"))]
        batches = [ends] if is_batched else [[end] for end in ends]
        actions.append([action for batch in batches for action in run.scheduler.handle(*batch)])
    assert actions[0] == actions[1]
    assert [action.start.task.name for action in actions[1] if isinstance(action, m.Cancel)] == ["t2", "t1"]


def test_no_action_holds_an_object_of_the_schedulers():
    def leaves(value):
        return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [value]

    run = Driver((2, 8, 1), 2, retries=1)
    run.task("gang", run.task("temp", temp=True, request=asks(gpus=1)), request=asks(nodes=2))
    run.run(lambda start: "failed" if start.number == 1 and not start.gang else "ok")
    assert {type(action) for action in run.actions} >= {m.Check, m.Start, m.Reject, m.Accept, m.Delete, m.Connect}
    assert {type(leaf) for leaf in leaves(tuple(run.actions))} <= {int, float, bool, str, type(None)}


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
