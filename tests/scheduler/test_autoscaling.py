"""When pools submit jobs, give them back and give up, and which failures are left to the master's next job."""

import pytest

from pwflow.scheduler import messages as m
from pwflow.scheduler import provisioning_messages as p
from tests.scheduler.driver import Driver, asks

CPU, SPARE, GPU = m.Prospect("cpu", 1, gpus=0), m.Prospect("spare", 1, gpus=0), m.Prospect("gpu", 1, gpus=1)
IDLE = 30


def with_pools(*pools, tasks=1, max_jobs=4):
    run = Driver()
    run.tasks("t", tasks)
    run.feed(m.Planned([], [], more=True), *map(m.Expect, pools))
    run.feed(*(m.AddPool(pool, max_jobs, 1, IDLE, bool(pool.gpus), first_pause=5) for pool in pools))
    run.feed(m.Planned(run.specs, range(tasks), more=True))
    return run


def review(run, after=0, busy=(), blocked=()):
    run.now += after
    return run.feed(p.ReviewPools(busy, blocked))


def queue_jobs(run):
    """Accepts each job until no more is submitted, and returns their pools."""
    pools = []
    while actions := review(run):
        pools += [action.pool for action in actions]
        run.feed(*(p.JobQueued(action.job) for action in actions))
    return pools


def start_job(run, job):
    host = run.allocate(CPU)
    run.feed(p.JobStarted(job, (host,)), p.JobHostUp(job))
    return host


def test_jobs_are_submitted_one_at_a_time_once_the_pool_can_submit():
    run = with_pools(CPU, tasks=2)
    assert review(run, blocked=["cpu"]) == []
    assert review(run) == [p.SubmitJob(1, "cpu")]
    assert review(run) == []
    run.feed(p.JobQueued(1))
    assert queue_jobs(run) == ["cpu"]


@pytest.mark.parametrize(("second", "pools"), [(SPARE, {"cpu", "spare"}), (GPU, {"cpu"})])
def test_a_full_pool_passes_tasks_on_but_not_to_gpus(second, pools):
    submitted = queue_jobs(with_pools(CPU, second, tasks=9, max_jobs=2))
    assert sorted(submitted) == sorted([*pools] * 2)


def test_a_queued_job_keeps_its_place_through_a_lull_and_an_idle_one_goes_back():
    run = with_pools(CPU, tasks=2)
    queue_jobs(run)
    host = start_job(run, 1)
    run.end("t0")
    run.end("t1")
    assert review(run) == review(run, IDLE - 1) == []
    assert review(run, 1) == [p.CancelJob(2, "no longer needed"), p.GiveBackHost(host, "it is idle")]
    assert run.feed(p.JobHostGone(1, host, "it is idle", "", run.now)) == [p.CancelJob(1, "it is idle")]


def test_pools_for_two_images_share_their_jobs_and_an_idle_one_makes_way():
    plain, other = (m.Prospect(image or "plain", 1, gpus=0, images=frozenset({image})) for image in ("", "other"))
    run = Driver()
    run.task("b", run.task("a"), request=asks(image="other"))
    run.feed(m.Planned([], [], more=True), m.Expect(plain), m.Expect(other))
    run.feed(m.AddPool(plain, 1, 1, IDLE, False, 5), m.AddPool(other, 1, 1, IDLE, False, 5, sibling="plain"))
    run.feed(m.Planned(run.specs, [1], more=True))
    assert queue_jobs(run) == ["plain"]
    host = run.allocate(plain)
    run.feed(p.JobStarted(1, (host,)), p.JobHostUp(1))
    run.end("a")
    assert review(run) + review(run) == [p.GiveBackHost(host, "it is idle")]
    run.feed(p.JobHostGone(1, host, "it is idle", "", run.now))
    assert queue_jobs(run) == ["other"]


def test_a_host_that_builds_software_is_not_idle():
    run = with_pools(CPU)
    queue_jobs(run)
    host = start_job(run, 1)
    run.end("t0")
    assert review(run, busy=[host]) == review(run, 10 * IDLE, busy=[host]) == []


def test_a_failing_pool_pauses_for_twice_as_long_each_time_and_is_then_given_up():
    run = with_pools(CPU)
    assert review(run) == [p.SubmitJob(1, "cpu")]
    for job, pause in enumerate([5, 10, 20, 40], 1):
        assert run.feed(p.JobFailed(job, "no", run.now)) == [p.CancelJob(job, "no"), p.PoolPaused("cpu", pause, "no")]
        assert review(run, pause - 1) == []
        assert review(run, 1) == [p.SubmitJob(job + 1, "cpu")]
    assert run.feed(p.JobFailed(5, "no", run.now)) == [p.CancelJob(5, "no"), p.PoolGivenUp("cpu", 5, "no")]
    assert review(run, 1000) == []


def test_a_busy_batch_system_is_tried_for_an_hour():
    run = with_pools(CPU)
    began = run.now
    while isinstance(last := run.feed(p.JobFailed(review(run, 300)[0].job, "busy", run.now, True))[-1], p.PoolPaused):
        pass
    assert isinstance(last, p.PoolGivenUp) and 3600 <= run.now - began <= 3900


def test_jobs_that_are_cancelled_together_are_one_failure():
    run = with_pools(CPU, tasks=2)
    queue_jobs(run)
    assert run.feed(p.JobPolled(1, "cancelled", "gone", 1), p.JobPolled(2, "cancelled", "gone", 1)) == [
        p.CancelJob(1, "gone"),
        p.PoolPaused("cpu", 5, "gone"),
        p.CancelJob(2, "it was cancelled"),
    ]


def test_a_job_fails_only_when_it_is_unlisted_three_times_in_a_row():
    run = with_pools(CPU)
    queue_jobs(run)
    for phase in ("unlisted", "unlisted", "queued", "unlisted", "unlisted"):
        assert run.feed(p.JobPolled(1, phase, "lost", 0)) == []
    assert run.feed(p.JobPolled(1, "unlisted", "lost", 0))[0] == p.CancelJob(1, "lost")
    assert run.feed(p.JobPolled(1, "ended", "late news", 0), p.JobStarted(1, ())) == []


@pytest.mark.parametrize(
    ("seconds", "has_progressed", "verdict"), [(200, True, p.LeaveToNextJob), (200, False, m.Fail), (900, True, m.Fail)]
)
def test_a_task_too_long_for_the_masters_job_is_left_to_the_next_if_that_can_help(seconds, has_progressed, verdict):
    run = Driver()
    run.feed(m.Planned([], [], more=True), m.Expect(CPU), p.OwnJobTimed(ends_at=100, limit=600))
    run.allocate(CPU, lasts=100)
    run.feed(m.Unexpect(CPU))
    run.task("long", *run.tasks("short", int(has_progressed)), request=asks(time=seconds))
    run.start()
    if has_progressed:
        run.end("short0")
    assert [type(action) for action in run.actions if isinstance(action, m.Fail | p.LeaveToNextJob)] == [verdict]
