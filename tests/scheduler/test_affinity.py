"""Placement by where inputs lie, stealing, and files that are lost."""

from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, WORKING
from tests.scheduler.driver import GB, Driver, asks


def lying_on(run, hosts, **fields):
    tasks = run.tasks("t", len(hosts), **fields)
    run.near = {task: {host: 100, (host + 1) % len(run.sizes): 10} for task, host in zip(tasks, hosts, strict=True)}
    return tasks


def places(run, tasks):
    return [run.attempts_of(run.specs[task].name)[-1].host for task in tasks]


def test_each_task_runs_with_most_of_its_bytes_unless_affinity_is_off():
    hosts = [2, 2, 2, 1, 1, 1, 0, 0, 0]
    for affinity in (True, False):
        run = Driver(1, 1, 1, affinity=affinity)
        tasks = lying_on(run, hosts)
        run.run()
        assert (places(run, tasks) == hosts) == affinity


def test_a_partition_goes_before_the_bytes():
    run = Driver(1, 1)
    [task] = lying_on(run, [0])
    run.start(m.Partitioned({task: 1}, {}))
    run.run()
    assert places(run, [task]) == [1]


def test_a_first_task_leaves_its_home_only_for_sources_that_outweigh_its_stake():
    run = Driver(3, 3)
    light, heavy, _ = tasks = run.tasks("t", 3)
    run.near = {task: {1: 100} for task in tasks}
    run.start(m.Partitioned(dict.fromkeys(tasks, 0), {light: 99, heavy: 101}))
    assert places(run, tasks) == [1, 0, 0]


def test_the_readers_of_a_task_that_ran_away_from_its_home_follow_it():
    run = Driver(2, 2)
    strayed, kept = run.tasks("t", 2, request=asks(allow=("h1",)))
    readers = [run.task("after_strayed", strayed), run.task("after_kept", kept)]
    run.near = {reader: {1: 100} for reader in readers}
    run.start(m.Partitioned({strayed: 0, kept: 1, **dict.fromkeys(readers, 0)}, {}))
    run.run()
    assert places(run, readers) == [1, 0]


def test_an_idle_host_steals_from_a_long_queue_and_leaves_the_last_task_for_a_moment():
    run = Driver(1, 1)
    lying_on(run, [0, 0, 0], seconds=100)
    run.start()
    assert run.hosts_of("t1") == ["h1"]
    run.end("t1")
    assert "t2" not in run.running and run.idle_hosts() == []
    run.wait()
    assert (run.hosts_of("t2"), run.now) == (["h1"], 3)


def test_a_task_that_may_not_be_stolen_waits_until_its_host_is_gone():
    for policy, fields in (({"steal": False}, {}), ({}, {"steal": False})):
        run = Driver(1, 1, **policy)
        lying_on(run, [0] * 4, **fields)
        run.start()
        assert (list(run.running), run.scheduler.deadline()) == (["t0"], None)
        run.feed(m.HostLost(0, 0, 0, for_good=True))
        run.run()
        assert len(run.of(m.Accept)) == 4


def test_a_late_answer_moves_a_waiting_task():
    run = Driver(1, 1, steal=False)
    tasks = lying_on(run, [0, 0])
    run.start()
    run.feed(m.Moved(tasks[1], ((1, 5),)))
    assert run.hosts_of("t1") == ["h1"]


def test_a_fresh_input_is_read_next_while_the_host_has_plenty_and_has_not_written_over_it():
    for written, is_next in ((0, True), (40 * GB, False)):
        run = Driver(2)
        makers = run.tasks("make", 20)
        readers = [run.task(f"read{index}", maker) for index, maker in enumerate(makers)]
        run.near = {task: {0: 100} for task in makers + readers}
        run.start()
        first, second = run.running["make0"], run.running["make1"]
        run.scheduler.handle(m.Ended(first.id, "ok", 1.0))
        run.scheduler.handle(m.MustRun(readers[0], asks(), near=((0, 100),), fresh=True))
        run.feed(m.Ended(second.id, "ok", 1.0, written))
        assert ("read0" in run.running) == is_next


def test_a_lost_file_is_made_again_with_the_temps_that_it_needs_before_its_reader_starts():
    run = Driver(1)
    made = run.task("made", run.task("temp", temp=True))
    run.task("busy", made, priority=1)
    run.task("reader", made)
    run.start()
    for name in ("temp", "made"):
        run.end(name)
    run.feed(m.FilesLost([made]))
    run.run()
    assert run.order == ["temp", "made", "busy", "temp", "made", "reader"]


def test_a_host_on_probation_remakes_the_input_that_the_deciding_retry_waits_for():
    run = Driver(1, 1, retries=1, host_failures=0)
    made = run.task("made", request=asks(allow=("h0",)))
    run.near[run.task("reader", made)] = {0: 100}
    run.start()
    run.end("made")
    run.end("reader", "failed")
    assert run.scheduler.hosts.by_id[0].on_probation
    run.feed(m.FilesLost([made]))
    run.end("reader", "unfed")
    run.run()
    assert run.order == ["made", "reader", "reader", "made", "reader"]


def test_a_loss_after_the_end_reopens_the_run_but_not_for_ever():
    run = Driver(1)
    task = run.task("a")
    run.run()
    for _ in range(3):
        run.feed(m.FilesLost([task]))
        assert run.scheduler.state == WORKING
        run.run()
    run.feed(m.FilesLost([task]))
    assert (run.scheduler.state, run.of(m.Fail)[0].excused) == (OVER, False)


def test_with_lookahead_one_long_task_waits_in_each_slot_group():
    run = Driver(1, lookahead=True)
    run.tasks("t", 5)
    run.start()
    assert [action.ahead for action in run.of(m.Start)] == [False, True]
