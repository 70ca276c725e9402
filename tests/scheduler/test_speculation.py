"""Which tasks are copied, and that only one attempt ever publishes."""

import random

import pytest

from pwflow.config.copy_table import CopyIfSmall, CopyTable
from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import DONE, RUNNING
from pwflow.scheduler.scheduler import OVER
from tests.scheduler.driver import Driver, asks


def speculating(*hosts, policy=None, **others):
    return Driver(*hosts, speculate=True, from_the_start=policy, **others)


def finish(run, attempt, succeeded=True):
    """As the workers would: each ends as its verdict says."""
    verdicts = [action for action in run.feed(m.Finished(attempt.id, succeeded)) if isinstance(action, m.Verdict)]
    for verdict in verdicts:
        outcome = "cancelled" if verdict.start is not attempt else "ok" if succeeded else "failed"
        run.feed(m.Ended(verdict.start.id, outcome, run.now - run.began_at[verdict.start.id]))


def test_a_task_is_copied_once_it_is_late_against_its_peers_and_only_if_it_may_be():
    run = speculating(1, 1, 1, 1)
    run.tasks("t", 2, may_copy=True)
    run.task("plain")
    run.start()
    assert run.scheduler.deadline() is None
    run.now = 10
    finish(run, run.attempts_of("t0")[0])
    run.wait()
    assert (run.now, len(run.attempts_of("t1")), len(run.attempts_of("plain"))) == (15, 2, 1)
    first, copy = run.attempts_of("t1")
    finish(run, copy)
    assert [action.start for action in run.of(m.Dismiss)] == [first]
    assert first.host != copy.host


def test_the_first_link_of_a_chain_gets_a_copy_to_compare_with_and_a_task_with_no_peers_gets_none():
    run = speculating(1, 1, 1, 1)
    run.task("second", run.task("first", may_copy=True), may_copy=True)
    run.task("single", may_copy=True, family="another")
    run.start()
    run.wait()
    assert (run.order, run.scheduler.deadline()) == (["first", "single", "first"], None)


@pytest.mark.parametrize("temp", [False, True])
def test_a_time_that_is_computed_from_the_inputs_says_when_a_task_is_late(temp):
    run = speculating(1, 1)
    task = run.task("t", may_copy=True, temp=temp, wanted=True)
    run.answers[task] = lambda: m.MustRun(task, asks(), seconds=20)
    run.start()
    assert run.scheduler.deadline() == 30


@pytest.mark.parametrize(("left", "attempts"), [(5, 1), (500, 2)])
def test_a_copy_goes_to_no_host_that_ends_too_soon_though_none_had_an_end_at_first(left, attempts):
    run = speculating(1, 1)
    run.task("t", request=asks(time=10), seconds=10.0, may_copy=True, is_timed=True)
    run.start()
    run.feed(m.Rescheduled(1, 15 + left))
    run.wait()
    assert (run.now, len(run.attempts_of("t"))) == (15, attempts)


def test_a_copy_takes_no_core_from_a_ready_task():
    run = speculating(1, 1)
    run.task("slow", may_copy=True, is_timed=True, priority=1)
    run.tasks("t", 2)
    run.start()
    run.wait()
    run.end("t0")
    assert run.order == ["slow", "t0", "t1"]
    run.end("t1")
    assert run.order[3:] == ["slow"]


def test_what_starts_on_a_host_that_was_late_is_copied_at_once():
    run = speculating(1, 1)
    first = run.task("first", may_copy=True, is_timed=True)
    run.near[run.task("second", first, may_copy=True)] = {0: 100}
    run.start()
    run.wait()
    finish(run, run.attempts_of("first")[1])
    assert run.hosts_of("second") == ["h0", "h1"]


@pytest.mark.parametrize(
    ("policy", "attempts"),
    [(CopyIfSmall(20), [2, 1, 1]), (CopyTable((0, 0.4), (0, 20), ((2, 3), (0, 0))), [3, 4, 1])],
)
def test_copies_from_the_start_go_by_demand_and_load(policy, attempts):
    run = speculating(*[4] * 5, policy=policy)
    for name, cores, seconds in ("a", 1, 19.0), ("b", 2, 10.0), ("c", 1, 30.0):
        run.task(name, request=asks(cores), seconds=seconds, may_copy=True, is_timed=True, priority=-ord(name))
    run.start()
    assert [len(set(run.hosts_of(name))) for name in "abc"] == attempts


def test_a_failure_or_a_loss_counts_only_for_the_last_that_is_left():
    run = speculating(1, 1, 1, policy=CopyTable((0,), (0,), ((2,),)))
    run.task("t", may_copy=True, is_timed=True)
    run.start()
    one, two, three = run.attempts_of("t")
    finish(run, one, succeeded=False)
    run.lose(two.host, lease=100)
    assert (run.failed, run.state_of(0)) == ([], RUNNING)
    finish(run, three, succeeded=False)
    assert run.failed == ["t"]


@pytest.mark.parametrize("first_seed", range(0, 600, 150))
def test_whatever_happens_one_attempt_at_most_may_publish_and_the_run_ends(first_seed):
    """The driver checks the scheduler's invariants after each event."""
    copies = 0
    for seed in range(first_seed, first_seed + 150):
        copies += _play(random.Random(seed), seed)
    assert copies > 300


def _play(chance, seed):
    policy = chance.choice([None, None, CopyIfSmall(100), CopyTable((0,), (0,), ((3,),))])
    hosts = [(chance.randint(1, 3), 8, 1) for _ in range(chance.randint(2, 4))]
    run = speculating(*hosts, policy=policy, retries=2, on_failure="continue", limits=(("x", 2),))
    requests = [asks(), asks(), asks(mem=5), asks(gpus=1), asks(uses=(("x", 1),)), asks(exclusive=True)]
    for number in range(chance.randint(2, 30)):
        deps, request = chance.sample(range(number)[-3:], min(number, chance.randint(0, 2))), chance.choice(requests)
        fields = {"may_copy": chance.random() < 0.8, "is_timed": chance.random() < 0.5}
        run.task(f"t{number}", *deps, request=request, sure_request=request if len(deps) == 1 else None, **fields)
    run.start()
    verdicts, publishers, seen = {}, {}, 0
    for _ in range(5000):
        for action in run.actions[seen:]:
            if isinstance(action, m.Verdict):
                verdicts[action.start] = action.may_publish
                if action.may_publish:
                    assert publishers.setdefault(action.start.task, action.start) is action.start, seed
            elif isinstance(action, m.Accept):
                assert not action.start.may_copy or publishers[action.start.task] is action.start, seed
            elif isinstance(action, m.Reject | m.Withdraw) and publishers.get(action.start.task) is action.start:
                del publishers[action.start.task]
        seen = len(run.actions)
        if run.scheduler.state == OVER:
            break
        _step(run, chance, verdicts)
    assert run.scheduler.state == OVER, seed
    done = [spec.id for spec in run.specs if run.state_of(spec.id) == DONE]
    assert sorted(action.start.task.id for action in run.of(m.Accept)) == done
    assert run.scheduler.accounting.busy_cores == 0
    return sum(action.copy_of is not None for action in run.of(m.Start))


def _step(run, chance, verdicts):
    running = [attempt.start for attempt in run.scheduler.accounting.attempts.values() if attempt.task.state == RUNNING]
    roll = chance.random()
    if not running or roll < 0.3:
        run.now += chance.choice([0.01, 0.3, 3])
        run.feed()
        return
    attempt = chance.choice(running)
    if roll < 0.33:
        run.lose(attempt.host, lease=1)
    elif roll < 0.335:
        run.feed(chance.choice([m.Stop("kill"), m.Drain(attempt.host, evict=True), m.Drain(attempt.host)]))
    elif roll < 0.37 and attempt not in verdicts:
        run.feed(*chance.choice([[m.Returned(attempt.id)], [m.Ended(attempt.id, "late", 0), m.Visible(attempt.id)]]))
    elif attempt.may_copy and attempt not in verdicts:
        run.feed(m.Finished(attempt.id, chance.random() < 0.85))
    else:
        outcome = "cancelled" if verdicts.get(attempt) is False else "ok" if chance.random() < 0.9 else "failed"
        run.feed(m.Ended(attempt.id, outcome, chance.choice([0.01, 1])))
