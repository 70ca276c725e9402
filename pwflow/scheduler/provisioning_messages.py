"""The scheduler's events and actions about batch jobs and software builds.

They are declared apart from `messages.py`, so that a run with no pool and no software does not load them.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

from pwflow.scheduler.messages import Prospect

# Batch jobs: see `autoscaling.py`

JobPhase = Literal["queued", "stuck", "running", "suspended", "unlisted", "cancelled", "ended"]
"""A stuck job is queued but will never start. An unlisted one is unknown to the status command, or that has failed."""


class AddPool(NamedTuple):
    """Pools are added in the order of preference: a task asks the first pool that fits it."""

    prospect: Prospect
    max_jobs: int
    nodes: int
    idle: float
    has_gpus: bool
    first_pause: float
    """The wait after a first failure. It doubles with each further failure."""


class ReviewPools(NamedTuple):
    """Asks for a review at the next tick, when every task that can be placed has been."""

    busy_hosts: Collection[int]
    """Hosts that have work other than tasks, such as building software."""
    blocked_pools: Collection[str]
    """Pools that cannot submit yet."""


class JobQueued(NamedTuple):
    job: int


class JobPolled(NamedTuple):
    """The state of a job that has not started."""

    job: int
    phase: JobPhase
    failure: str
    """What to tell the user, if this state turns out to be a failure."""
    now: float


class JobFailed(NamedTuple):
    """The job was refused, or it started with too little time for any task."""

    job: int
    cause: str
    now: float


class JobStarted(NamedTuple):
    job: int
    hosts: tuple[int, ...]


class JobHostUp(NamedTuple):
    job: int


class JobHostGone(NamedTuple):
    job: int
    host: int
    cause: str
    failure: str
    """What to tell the user, if the job ends without ever having had a worker."""
    now: float


ScalingEvent = AddPool | ReviewPools | JobQueued | JobPolled | JobFailed | JobStarted | JobHostUp | JobHostGone


class SubmitJob(NamedTuple):
    """Is answered with JobQueued or JobFailed."""

    job: int
    pool: str


class CancelJob(NamedTuple):
    job: int
    cause: str


class GiveBackHost(NamedTuple):
    """The host is to be drained. Its job is cancelled when the last of the job's hosts is gone."""

    host: int
    cause: str


class PoolPaused(NamedTuple):
    pool: str
    seconds: float
    cause: str


class PoolGivenUp(NamedTuple):
    pool: str
    failures: int
    cause: str


ScalingAction = SubmitJob | CancelJob | GiveBackHost | PoolPaused | PoolGivenUp
