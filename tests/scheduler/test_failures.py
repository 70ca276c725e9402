"""Retries, bad hosts, and what a failure means for the rest of the run."""

import pytest

from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER
from tests.scheduler.driver import GB, Driver, asks, begun


def fails_on(*hosts: str):
    return lambda attempt: "failed" if f"h{attempt.host}" in hosts else "ok"


def always_fails(_) -> str:
    return "failed"


def test_a_retry_waits_for_another_host():
    run = Driver(1, 1, retries=1)
    run.tasks("t", 2)
    run.start()
    assert begun(run.end("t0", "failed")) == []
    assert begun(run.end("t1")) == ["t0"]
    assert run.hosts_of("t0") == ["h0", "h1"]


def test_a_retry_stays_on_the_only_host_that_fits():
    run = Driver(2, 1, retries=2)
    run.task("t", request=asks(2))
    run.run(always_fails)
    assert [(attempt.number, f"h{attempt.host}") for attempt in run.attempts_of("t")] == [(n, "h0") for n in (1, 2, 3)]
    assert [action.again for action in run.of(m.Reject)] == [True, True, False]
    assert run.failed == ["t"]


def test_a_checkpoint_that_has_advanced_uses_up_no_retry():
    run = Driver(1)
    run.task("t")
    run.run(lambda attempt: "advanced" if attempt.number < 5 else "ok")
    assert (run.order, run.failed) == (["t"] * 5, [])


@pytest.mark.parametrize(("outcome", "sizes"), [("memory", [3, 6, 12, 16, 16]), ("failed", [3] * 5)])
def test_only_a_kill_for_memory_doubles_it_up_to_the_largest_host(outcome, sizes):
    run = Driver((1, 8 * GB, 0), (1, 16 * GB, 0), retries=4)
    run.task("t", request=asks(mem=3 * GB))
    run.run(lambda _: outcome)
    assert [attempt.mem / GB for attempt in run.attempts_of("t")] == sizes


@pytest.mark.parametrize("queue", ["critical", "fifo", "lifo"])
@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize("bad", [["h0"], ["h2"], ["h0", "h1"], ["h1", "h3"]], ids="+".join)
def test_bad_hosts_are_retired_early_and_cost_no_task(bad, cores, queue):
    run = Driver(*[cores] * 4, retries=1, queue=queue)
    run.tasks("t", 100)
    run.run(fails_on(*bad))
    assert (run.retired, run.failed) == (bad, [])
    assert len(run.of(m.Reject)) <= len(bad) * (cores + 3)
    assert run.actions.index(run.of(m.Retire)[-1]) < len(run.actions) * 0.6


@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize("bad", [["h1"], ["h1", "h2"]], ids="+".join)
def test_with_no_retries_even_a_bad_hosts_tasks_run_once(bad, cores):
    run = Driver(*[cores] * 4, on_failure="continue")
    run.tasks("t", 100)
    run.run(fails_on(*bad))
    assert run.failed and not run.retired
    assert all(len(run.hosts_of(f"t{number}")) == 1 for number in range(100))


def test_with_no_retries_a_failure_is_final_at_once():
    run = Driver(2, 1, on_failure="continue")
    run.task("broken", priority=1)
    run.task("beside", request=asks(allow=("h1",)))
    run.start()
    run.end("broken", "failed")
    assert (run.hosts_of("broken"), run.failed) == (["h0"], ["broken"])


def test_with_no_retries_a_failure_that_stops_the_run_does_so_at_once():
    run = Driver(1, 1)
    run.tasks("t", 9)
    run.start()
    assert (begun(run.end("t0", "failed")), run.failed) == ([], ["t0"])


def test_attempts_on_a_retired_host_are_refunded():
    run = Driver(4, 1, 1, retries=1, host_failures=0)
    run.task("unlucky", request=asks(allow=("h0", "h1")), priority=1)
    run.task("proof", request=asks(allow=("h0", "h2")), priority=1)
    run.task("busy", request=asks(allow=("h1",)), priority=2)
    run.task("also_busy", request=asks(allow=("h2",)), priority=2)
    run.start()
    run.end("unlucky", "failed")
    run.end("proof", "failed")
    run.end("also_busy")
    run.end("proof")
    assert run.retired == ["h0"]
    run.end("busy")
    run.end("unlucky", "failed")
    run.end("unlucky")
    assert (run.hosts_of("unlucky"), run.failed) == (["h0", "h1", "h1"], [])


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_tasks_that_fail_everywhere_retire_no_host(retries):
    run = Driver(2, 2, 2, 2, retries=retries, on_failure="continue")
    broken = run.tasks("broken", 20, priority=1)
    run.tasks("sound", 20)
    run.run(lambda attempt: "failed" if attempt.task.id in broken else "ok")
    names = [run.specs[task].name for task in broken]
    assert (run.retired, sorted(run.failed)) == ([], sorted(names))
    assert max(len(run.hosts_of(name)) for name in names) <= retries + 2
    assert {run.hosts_of(f"sound{index}")[0] for index in range(20)} == {"h0", "h1", "h2", "h3"}


@pytest.mark.parametrize(("in_a_row", "retired"), [(2, []), (3, ["h0"])])
def test_a_success_resets_the_count(in_a_row, retired):
    run = Driver(1, 4, retries=1)
    run.tasks("t", 60)
    turns: dict[int, int] = {}

    def outcome(attempt) -> str:
        if attempt.host != 0:
            return "ok"
        return "ok" if turns.setdefault(attempt.id, len(turns)) % (in_a_row + 1) == in_a_row else "failed"

    run.run(outcome)
    assert (run.retired, run.failed) == (retired, [])


def test_the_last_host_is_never_retired():
    run = Driver(1, 2, 1, retries=1, host_failures=0)
    run.task("a", request=asks(deny=("h2",)))
    run.task("b", request=asks(deny=("h0",)))
    run.start()
    run.end("a", "failed")
    run.end("b", "failed")
    run.end("b")
    run.lose(2)
    run.end("a")
    assert (run.hosts_of("a"), run.hosts_of("b"), run.retired) == (["h0", "h1"], ["h1", "h2"], ["h1"])


def test_a_lone_host_that_fails_everything_still_tries_each_task():
    run = Driver(2, retries=1, on_failure="continue")
    run.tasks("t", 10)
    run.run(always_fails)
    assert (run.retired, len(run.failed), len(run.order)) == ([], 10, 20)


@pytest.mark.parametrize(
    ("on_failure", "started", "cancelled"), [("wait", [], []), ("kill", [], ["slow"]), ("continue", ["later"], [])]
)
def test_what_a_failure_does_to_the_other_tasks(on_failure, started, cancelled):
    run = Driver(2, on_failure=on_failure)
    run.task("reader", run.task("bad"))
    run.task("slow", seconds=9.0)
    run.task("later")
    run.start()
    assert begun(run.end("bad", "failed")) == started
    assert [action.start.task.name for action in run.of(m.Cancel)] == cancelled
    assert run.scheduler.state != OVER
    run.run(lambda _: "cancelled" if cancelled else "ok")
    assert (run.failed, "reader" in run.order) == (["bad"], False)


def test_only_the_failure_of_an_optional_input_is_excused():
    run = Driver(3, on_failure="continue")
    needed = run.tasks("needed", 2)
    run.task("gather", *needed, run.task("optional", run.task("spare"), group=True, tolerant=True))
    run.run(always_fails)
    excused = {action.task.name: action.excused for action in run.of(m.Fail)}
    assert excused == {"needed0": False, "needed1": False, "spare": True}


def test_a_gather_runs_without_its_failed_optional_input():
    run = Driver(1)
    run.task("gather", run.task("optional", run.task("spare"), group=True, tolerant=True))
    run.run(lambda attempt: "failed" if attempt.task.name == "spare" else "ok")
    assert (run.order, run.scheduler.target_lost) == (["spare", "gather"], False)


@pytest.mark.parametrize("fields", [{}, {"temp": True}], ids=["files", "temps"])
def test_a_chain_of_100000_whose_first_fails(fields):
    run = Driver(1)
    link = run.task("first")
    for _ in range(100_000):
        link = run.task("link", link, **fields)
    run.run(always_fails)
    assert (run.order, run.failed, len(run.of(m.Abandon))) == (["first"], ["first"], 100_001)


def test_cycles_that_laters_close_are_named_however_many_they_are():
    run = Driver(1, on_failure="continue")
    for index in range(1200):
        later = run.task(f"later{index}", group=True, awaits_expansion=True)
        reader = run.task(f"reader{index}", later)
        run.answers[later] = lambda later=later, reader=reader: m.Grew(later, [], [reader])
    run.start()
    assert (run.scheduler.state, len(run.failed)) == (OVER, 1200)
    assert run.of(m.Fail)[0].cause == "it depends on itself: later0 <- reader0 <- later0"
