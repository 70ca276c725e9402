"""What fits where, and that a wide task never starves behind narrow ones."""

import pytest

from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER
from tests.scheduler.driver import GB, Driver, asks, begun

LIMITS = (("licence", 4),)
NARROW_AND_WIDE = {
    "cores": (asks(), asks(8)),
    "all cores": (asks(), asks(0)),
    "mem": (asks(mem=2 * GB), asks(mem=15 * GB)),
    "gpus": (asks(gpus=1), asks(gpus=4)),
    "limit": (asks(uses=(("licence", 1),)), asks(uses=(("licence", 4),))),
    "limit and cores": (asks(2, uses=(("licence", 1),)), asks(8, uses=(("licence", 4),))),
    "exclusive": (asks(), asks(exclusive=True)),
    "reserve": (asks(), asks(8, reserve=True)),
}


@pytest.mark.parametrize(
    ("hosts", "ranged", "plain", "others", "given"),
    [
        ([8], 1, 0, {}, [6]),
        ([4], 1, 0, {}, [4]),
        ([8], 2, 0, {}, [4, 4]),
        ([8], 3, 0, {}, [2, 3, 3]),
        ([8], 9, 0, {}, [2, 2, 2, 2]),
        ([8], 1, 5, {}, [3]),
        ([6, 6], 2, 0, {}, [6, 6]),
        ([8], 9, 0, {"mem": 30 * GB}, [4, 4]),
        ([8], 9, 0, {"uses": (("licence", 4),)}, [6]),
        ([8], 2, 0, {"exclusive": True}, [6]),
    ],
)
def test_a_range_of_cores_takes_what_holds_no_other_task_up(hosts, ranged, plain, others, given):
    run = Driver(*hosts, limits=LIMITS)
    run.tasks("ranged", ranged, request=asks(2, most_cores=6 * CORE, **others), priority=1)
    run.tasks("plain", plain)
    run.start()
    assert sorted(start.cores // CORE for name, start in run.running.items() if "ranged" in name) == given
    assert len(run.running) == len(given) + plain
    while run.running:
        run.end(next(iter(run.running)))
    assert run.scheduler.state == OVER


def stream(run: Driver, request: Request, number: int = 1500, prefix: str = "narrow") -> None:
    """Their lengths differ, so that they never happen to end together."""
    for index in range(number):
        run.task(f"{prefix}{index}", request=request, seconds=1 + index * 0.618 % 1)


def wide_task(run: Driver, request: Request, seconds: float = 1.0, name: str = "wide") -> None:
    """It becomes ready when the hosts are already busy."""
    run.task(name, run.task(f"before_{name}", priority=1, seconds=0.5), request=request, seconds=seconds)


@pytest.mark.parametrize("queue", ["critical", "lifo", "fifo", "lifo-hrf"])
@pytest.mark.parametrize("kind", NARROW_AND_WIDE)
def test_a_wide_task_never_starves(kind, queue):
    narrow, wide = NARROW_AND_WIDE[kind]
    run = Driver((8, 16 * GB, 4), (8, 16 * GB, 4), queue=queue, limits=LIMITS)
    stream(run, narrow, 400)
    wide_task(run, wide)
    run.run()
    assert run.order.index("wide") < 200


@pytest.mark.parametrize("queue", ["critical", "lifo", "fifo"])
def test_a_wide_task_does_not_starve_among_tasks_that_each_ask_for_something_else(queue):
    run = Driver(8, queue=queue)
    for index in range(300):
        run.task(f"narrow{index}", request=asks(uses=((f"sample{index}", 1),)), seconds=1 + index * 0.618 % 1)
    wide_task(run, asks(8), seconds=3)
    run.run()
    assert run.order.index("wide") < 200


def test_tasks_that_each_ask_for_something_else_go_by_priority_and_keep_their_limits():
    run = Driver(2, limits=tuple((f"db{index}", 1) for index in range(50)))
    for index in range(100):
        run.task(f"t{index}", request=asks(uses=((f"db{index // 2}", 1),)), priority=index)
    run.run()
    assert run.order == [f"t{top - below}" for top in range(99, 0, -4) for below in (0, 2, 1, 3)]


def test_a_wide_task_that_ranks_first_waits_for_about_one_round():
    run = Driver(8)
    stream(run, asks(), 100)
    wide_task(run, asks(8), seconds=100.0)
    run.run()
    assert run.order.index("wide") <= 2 * 8 + 1


def test_a_wide_task_gets_past_backlogs_of_short_tasks():
    run = Driver(2)
    run.tasks("short", 3000, seconds=0.002)
    run.task("wide", run.task("before", seconds=0.1), request=asks(2))
    run.run()
    assert any(action.ahead for action in run.of(m.Start))
    assert run.order.index("wide") < 500


def test_the_widest_task_does_not_starve_behind_others_that_reserve():
    run = Driver(8, 4, 4)
    stream(run, asks())
    stream(run, asks(3, reserve=True), 500, "middle")
    wide_task(run, asks(8))
    run.run()
    assert run.order.index("wide") < 400


def test_reserve_holds_a_host_back_at_once():
    run = Driver(4)
    run.tasks("narrow", 10, seconds=2.0)
    wide_task(run, asks(4, reserve=True))
    run.run()
    assert run.order.index("wide") == 4


def test_a_reservation_leaves_what_the_wide_task_does_not_need():
    run = Driver((4, 8 * GB, 0))
    run.task("holder", request=asks(mem=4 * GB), priority=1, seconds=100.0)
    run.tasks("hungry", 3, request=asks(mem=GB), seconds=2.0)
    run.task("wide", request=asks(mem=8 * GB, reserve=True), seconds=3.0)
    run.tasks("modest", 5)
    assert begun(run.start()) == ["holder", "modest0", "modest1"]


def test_a_higher_priority_overrides_a_reservation():
    run = Driver(3)
    narrow = run.tasks("narrow", 10, seconds=2.0)
    wide_task(run, asks(3, reserve=True))
    run.task("urgent", narrow[0], priority=1)
    run.start()
    assert begun(run.end("before_wide")) == []
    assert begun(run.end("narrow0")) == ["urgent"]


def test_a_reservation_ends_with_its_host():
    run = Driver(2, 2)
    run.tasks("narrow", 40)
    wide_task(run, asks(2, reserve=True))
    run.start()
    assert begun(run.end("before_wide")) == []
    assert run.hosts_of("before_wide") == ["h0"]
    run.unreachable.add(0)
    run.lose(0)
    first, second = (name for name, attempt in run.running.items() if attempt.host == 1)
    assert begun(run.end(first)) == []
    assert begun(run.end(second)) == ["wide"]


def test_a_reservation_outlasts_the_comings_and_goings_of_other_hosts():
    run = Driver(4, 1)
    run.unreachable.add(1)
    run.tasks("narrow", 100)
    wide_task(run, asks(4), seconds=100.0)
    run.start()
    for _ in range(12):
        run.end(next(iter(run.running)))
        assert m.Connect(1) in run.wait()
    assert "wide" in run.order


def test_narrow_tasks_fill_the_room_that_a_wide_one_cannot_use():
    run = Driver(4)
    run.tasks("wide", 2, request=asks(3), seconds=9.0)
    run.tasks("narrow", 2)
    assert begun(run.start()) == ["wide0", "narrow0"]


@pytest.mark.parametrize(("cores", "at_once"), [(0.25, 8), (0.1, 20), (0.3, 6), (1.5, 1)])
def test_fractions_share_cores_exactly(cores, at_once):
    run = Driver(2)
    run.tasks("t", 30, request=asks(cores))
    assert len(begun(run.start())) == at_once


@pytest.mark.parametrize(("cores", "given"), [(0, [2, 8]), (-1, [1, 7]), (-6, [1, 2])])
def test_zero_or_fewer_cores_count_back_from_each_hosts_total(cores, given):
    run = Driver(2, 8)
    run.tasks("t", 2, request=asks(cores))
    run.start()
    assert [attempt.cores / CORE for attempt in run.running.values()] == given


def test_an_exclusive_task_is_alone_on_its_host():
    run = Driver(4)
    run.task("alone", request=asks(exclusive=True), priority=1)
    run.tasks("other", 2, request=asks(0.1))
    assert begun(run.start()) == ["alone"]
    assert begun(run.end("alone")) == ["other0", "other1"]


def test_gpus_are_leased_by_id():
    run = Driver((8, GB, 3))
    run.task("pair", request=asks(gpus=2), priority=1)
    run.tasks("single", 2, request=asks(gpus=1))
    run.start()
    assert {name: attempt.gpus for name, attempt in run.running.items()} == {"pair": ("0", "1"), "single0": ("2",)}
    run.end("single0")
    assert run.running["single1"].gpus == ("2",)


def test_a_named_limit_spans_the_hosts():
    run = Driver(4, 4, limits=(("licence", 3),))
    run.tasks("t", 6, request=asks(uses=(("licence", 1),)))
    assert len(begun(run.start())) == 3
    assert begun(run.end("t1")) == ["t3"]


def test_a_host_takes_the_smaller_of_two_similar_sizes_that_is_all_it_can_hold():
    run = Driver((1, 1000, 0), (1, 2000, 0))
    run.task("large", request=asks(mem=1010), seconds=2.0)
    run.task("small", request=asks(mem=990))
    assert sorted(begun(run.start())) == ["large", "small"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (asks(9), "it asks for 9 cores, and the most on h0, h1 is 8"),
        (asks(mem=100 * GB), "of memory, and the most on h0, h1 is 64"),
        (asks(gpus=1), "it asks for 1 GPU, and the most on h0, h1 is 0"),
        (asks(allow=("gpu*",)), "allow=['gpu*'] does not name h0, h1"),
        (asks(deny=("H?",)), "deny=['H?'] names h0, h1"),
        (asks(labels=frozenset({"a100"})), "labels=['a100']"),
        (asks(uses=(("licence", 5),)), "it uses 5 of 'licence', and the limit is 4"),
    ],
)
def test_a_request_that_fits_no_host_fails_at_once_and_says_why(request_, cause):
    run = Driver(4, 8, limits=LIMITS)
    run.task("t", request=request_)
    run.start()
    assert run.scheduler.state == OVER
    assert [cause in action.cause for action in run.of(m.Fail)] == [True]


def test_a_task_fails_once_the_only_host_that_fits_it_is_gone():
    run = Driver(1, 8, on_failure="continue")
    run.unreachable.add(1)
    run.task("wide", request=asks(8))
    run.task("narrow")
    run.run()
    assert [action.cause for action in run.of(m.Fail)] == ["no host that can run it is left: h1 (lost)"]
    assert run.order == ["narrow"]
