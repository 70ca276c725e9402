"""Attempts that are sent ahead of their turn, and getting them back."""

from pwflow.scheduler import messages as m
from pwflow.scheduler import placement
from tests.scheduler.driver import Driver, asks, begun

SHORT = 0.001


def sent_ahead(actions: list) -> list:
    return [action for action in actions if isinstance(action, m.Start) and action.ahead]


def with_backlog() -> tuple[Driver, list]:
    """h0 holds a backlog. h1 has been running a long task, and now has taken all the others."""
    run = Driver(1, 1)
    run.task("long", request=asks(allow=("h1",)), priority=1)
    run.tasks("t", 30, seconds=SHORT, family="short")
    run.start()
    backlog = sent_ahead(run.end("t0"))
    run.end("long")
    while names := [name for name, attempt in run.running.items() if attempt.host == 1]:
        run.end(names[0])
    return run, backlog


def test_long_tasks_are_never_sent_ahead():
    run = Driver(2)
    run.tasks("t", 100)
    run.run()
    assert sent_ahead(run.actions) == []


def test_the_backlogs_of_all_hosts_together_are_bounded(monkeypatch):
    monkeypatch.setattr(placement, "_ALL_BACKLOGS", 40)
    run = Driver(*[2] * 10)
    run.tasks("t", 1000, seconds=SHORT, family="short")
    run.start()
    for name in list(run.running):
        run.end(name)
    waiting = len(run.of(m.Start)) - len(run.of(m.Began))
    assert 20 <= waiting <= 40 + 20
    run.run()
    assert len(run.order) == 1000


def test_an_idle_host_gets_half_a_backlog_but_only_once_it_is_returned():
    run, backlog = with_backlog()
    (recall,) = run.of(m.Recall)
    assert recall.attempts == [attempt.id for attempt in backlog[len(backlog) // 2 :]]
    assert len(run.running) == 1
    assert begun(run.feed(m.Returned(backlog[-1].id))) == [backlog[-1].task.name]
    assert run.running[backlog[-1].task.name].number == 1


def test_a_recalled_attempt_that_has_started_is_accepted():
    run, backlog = with_backlog()
    run.run()
    assert {action.start for action in run.of(m.Accept)} >= set(backlog)
    assert len(run.order) == 31


def test_a_backlog_on_a_lost_host_waits_out_the_lease_and_is_not_sent_ahead_again():
    run = Driver(1)
    run.tasks("t", 120, seconds=SHORT)
    run.start()
    stranded = {attempt.task.id for attempt in sent_ahead(run.end("t0"))}
    run.lose(0, lease=90)
    assert {run.state_of(task) for task in stranded} == {"fenced"}
    known = len(run.actions)
    run.wait()
    run.run()
    assert stranded.isdisjoint(attempt.task.id for attempt in sent_ahead(run.actions[known:]))


def chain_sent_ahead() -> Driver:
    run = Driver(1)
    link = run.task("t0", seconds=SHORT)
    for index in range(1, 5):
        link = run.task(f"t{index}", link, seconds=SHORT, sure_request=asks())
    run.start()
    assert [attempt.task.name for attempt in sent_ahead(run.end("t0"))] == ["t2", "t3", "t4"]
    return run


def test_a_chain_is_sent_ahead_although_another_task_reads_every_link():
    run = Driver(1)
    links = [run.task("t0", seconds=SHORT)]
    for index in range(1, 5):
        links.append(run.task(f"t{index}", links[-1], seconds=SHORT, sure_request=asks()))
    run.task("all", *links, seconds=SHORT, sure_request=asks())
    run.start()
    assert [attempt.task.name for attempt in sent_ahead(run.end("t0"))] == ["t2", "t3", "t4"]
    run.run()
    assert run.order == ["t0", "t1", "t2", "t3", "t4", "all"]


def test_no_chain_is_sent_ahead_when_its_inputs_would_have_to_be_staged():
    run = Driver(1, lookahead=True)
    link = run.task("t0", seconds=SHORT)
    for index in range(1, 5):
        link = run.task(f"t{index}", link, seconds=SHORT, sure_request=asks())
    run.run()
    assert (len(run.order), sent_ahead(run.actions)) == (5, [])


def test_an_attempt_ends_before_its_follower_begins():
    assert [type(action) for action in chain_sent_ahead().end("t1")] == [m.Accept, m.Began]


def test_followers_of_a_failed_attempt_never_begin():
    run = chain_sent_ahead()
    run.end("t1", "failed")
    assert [action.start.task.name for action in run.of(m.Withdraw)] == ["t2", "t3", "t4"]
    assert run.order == ["t0", "t1"]
