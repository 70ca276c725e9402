"""The default order frees temps early, and a temp stays for as long as it may be read."""

import pytest

from pwflow.scheduler import messages as m
from tests.scheduler.driver import Driver, asks

CHAINS = 1000


def most_temps(run: Driver) -> int:
    """At once, counting each from when it is sent."""
    run.run()
    there = most = 0
    for action in run.actions:
        there += (isinstance(action, m.Start) and action.task.temp) - isinstance(action, m.Delete)
        most = max(most, there)
    assert there == 0
    return most


@pytest.mark.parametrize("seconds", [1.0, 0.001], ids=["long", "short"])
def test_a_thousand_chains_on_four_cores_keep_four_temps(seconds):
    run = Driver(4)
    results = [
        run.task(f"result{index}", run.task(f"temp{index}", temp=True, seconds=seconds), seconds=seconds)
        for index in range(CHAINS)
    ]
    run.task("gather", *results)
    assert most_temps(run) == 4


def test_chains_of_uneven_length_keep_four_temps():
    run = Driver(4)
    for index in range(CHAINS):
        temp = run.task(f"temp{index}", temp=True, seconds=1.0 + index % 7)
        run.task(f"result{index}", temp, seconds=1.0 + index % 5)
    assert most_temps(run) == 4


def test_backlogs_of_other_short_tasks_do_not_pile_up_temps():
    run = Driver(4)
    run.tasks("other", 500, seconds=0.004)
    for index in range(CHAINS):
        run.task(f"result{index}", run.task(f"temp{index}", temp=True, seconds=0.001), seconds=0.001)
    assert most_temps(run) <= 5
    assert any(action.ahead for action in run.of(m.Start))


def test_joins_of_two_temps():
    run = Driver(4)
    for index in range(CHAINS):
        left, right = run.task(f"left{index}", temp=True), run.task(f"right{index}", temp=True, seconds=3.0)
        run.task(f"join{index}", left, right)
    assert most_temps(run) <= 8


def test_chains_of_several_temps():
    run = Driver(4)
    for index in range(CHAINS):
        link = run.task(f"first{index}", temp=True)
        for name in "second", "third":
            link = run.task(f"{name}{index}", link, temp=True)
        run.task(f"result{index}", link)
    assert most_temps(run) <= 8  # each core has the one that it reads and the one that it writes


def test_a_second_reader_that_is_declared_much_later():
    run = Driver(4)
    temps = []
    for index in range(CHAINS):
        temps.append(run.task(f"temp{index}", temp=True))
        run.task(f"calls{index}", temps[-1], seconds=2.0)
    for index, temp in enumerate(temps):
        run.task(f"statistics{index}", temp)
    assert most_temps(run) <= 8


def test_a_reader_that_also_needs_files_made_from_the_temp():
    run = Driver(4)
    for index in range(CHAINS):
        temp = run.task(f"temp{index}", temp=True)
        run.task(f"result{index}", temp, run.task(f"table{index}", run.task(f"index{index}", temp)))
    assert most_temps(run) <= 8


def test_a_reader_whose_computed_time_is_less_than_expected():
    run = Driver(4)
    for index in range(CHAINS):
        reader = run.task(f"result{index}", run.task(f"temp{index}", temp=True))
        run.answers[reader] = lambda reader=reader: m.MustRun(reader, asks(), seconds=0.5)
    assert most_temps(run) == 4


def test_a_temp_is_held_for_the_reader_that_a_later_adds():
    run = Driver(1)
    temp = run.task("temp", temp=True)
    later = run.task("later", run.task("listing", temp), group=True, awaits_expansion=True)
    run.expands(later, "late", temp)
    run.start()
    run.end("temp")
    run.end("listing")
    assert not run.of(m.Delete)
    assert m.Delete(run.specs[temp]) in run.end("late")
    assert run.order == ["temp", "listing", "late"]


def test_a_temp_that_a_later_names_as_a_target_is_not_deleted_and_remade_in_each_run():
    run = Driver(1)
    temp = run.task("temp", temp=True)
    reader = run.task("reader", temp)
    later = run.task("later", run.task("listing"), group=True, awaits_expansion=True)
    run.answers = {
        temp: lambda: m.UpToDate(temp),
        reader: lambda: m.UpToDate(reader),
        later: lambda: m.Grew(later, [], [temp]),
    }
    run.run()
    assert (run.order, run.of(m.Delete)) == (["listing"], [])


def test_a_deleted_temp_is_remade_only_for_a_reader_that_must_run():
    for must_run, expected in (False, []), (True, ["temp", "reader"]):
        run = Driver(1)
        temp = run.task("temp", temp=True)
        reader = run.task("reader", temp)
        run.answers[temp] = lambda temp=temp: m.UpToDate(temp, present=False)
        if not must_run:
            run.answers[reader] = lambda reader=reader: m.UpToDate(reader)
        run.run()
        assert run.order == expected


def test_a_temp_stays_when_its_reader_fails():
    run = Driver(1)
    run.task("reader", run.task("temp", temp=True))
    run.run(lambda attempt: "ok" if attempt.task.temp else "failed")
    assert (run.failed, run.of(m.Delete)) == (["reader"], [])
