"""The scheduler's events and actions about batch jobs and software builds.

They are declared apart from `messages.py`, so that a run with no pool and no software does not load them.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

# Batch jobs: see `autoscaling.py`

JobPhase = Literal["queued", "stuck", "running", "suspended", "unknown", "unlisted", "cancelled", "ended"]
"""A stuck job is queued but will never start. If the batch system does not answer, the phase is unknown."""


class ReviewPools(NamedTuple):
    """Asks for a review at the next tick, when every task that can be placed has been."""

    busy_hosts: Collection[int]  # hosts that have work other than tasks, such as building software
    blocked_pools: Collection[str]  # pools that cannot submit yet


class JobQueued(NamedTuple):
    job: int


class JobPolled(NamedTuple):
    """The state of a job that has not started."""

    job: int
    phase: JobPhase
    failure: str  # what to tell the user, if this state turns out to be a failure
    now: float


class JobFailed(NamedTuple):
    """The job was refused, or it started with too little time for any task."""

    job: int
    cause: str
    now: float
    is_busy: bool = False  # the batch system could not take it just now, which says nothing against the pool


class JobStarted(NamedTuple):
    job: int
    hosts: tuple[int, ...]


class JobHostUp(NamedTuple):
    job: int


class JobHostGone(NamedTuple):
    job: int
    host: int
    cause: str
    failure: str  # what to tell the user, if the job ends without ever having had a worker
    now: float


class OwnJobTimed(NamedTuple):
    """The time that tasks have in the batch job that the master itself runs in."""

    ends_at: float
    limit: float  # how long a task could run in a new job like it


ScalingEvent = ReviewPools | OwnJobTimed | JobQueued | JobPolled | JobFailed | JobStarted | JobHostUp | JobHostGone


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


class LeaveToNextJob(NamedTuple):
    """Comes in place of Fail. The run is to stop as if the master's job had ended, so that it is submitted again."""


ScalingAction = SubmitJob | CancelJob | GiveBackHost | PoolPaused | PoolGivenUp

# Software builds: see `builds.py`

Builder = tuple[int, str]  # a builder process: the id of its host, and the id of the software that it is to provide
Instruction = Literal["look", "build", "restore", "fail"]


class Artifact(NamedTuple):
    """An environment, an image or a cache folder: anything that can travel as a bundle."""

    key: str
    name: str
    is_folder: bool  # a cache folder starts empty, is never built or copied between hosts, and is stored at the end
    has_cache: bool


class ArtifactWanted(NamedTuple):
    builder: Builder
    artifact: Artifact
    store: str  # the same for all hosts that share a store
    number: int  # of the attempt that needs it; failures count only against that number, so a retry builds anew


class ArtifactFound(NamedTuple):
    builder: Builder
    artifact: Artifact
    store: str


class BuilderFailed(NamedTuple):
    builder: Builder
    problem: str


class BundleDamaged(NamedTuple):
    builder: Builder
    problem: str


class BuilderHostLost(NamedTuple):
    host: int


class CacheSearched(NamedTuple):
    key: str
    listing: str | None  # the listing in the cached bundle's header, or None if there is no such bundle


class BundleFetched(NamedTuple):
    key: str
    bundle: str | None


class CacheFailed(NamedTuple):
    """The cache has failed for this key. If it was being searched or fetched from, that event follows."""

    key: str


class BundlePacked(NamedTuple):
    key: str
    bundle: str | None  # None if a cache folder is unchanged, or if packing has failed
    has_failed: bool = False


class FolderReleased(NamedTuple):
    """No task will use this cache folder again, so the copy of the host that used it last may be stored."""

    key: str
    host: int


class InstructBuilder(NamedTuple):
    builder: Builder
    do: Instruction
    detail: str  # the bundle to restore, or the problem to fail with


class SearchCache(NamedTuple):
    artifact: Artifact


class FetchBundle(NamedTuple):
    artifact: Artifact


class PackBundle(NamedTuple):
    artifact: Artifact
    holder: Builder
    unless: str  # a cache folder with this listing is in the cache already


class CancelPacking(NamedTuple):
    """The host that was packing it is lost. No BundlePacked is to follow."""

    artifact: Artifact


class StoreBundle(NamedTuple):
    artifact: Artifact
    bundle: str
    host: int


class DiscardBundle(NamedTuple):
    artifact: Artifact
    was_cached: bool
    problem: str


class SkipFolder(NamedTuple):
    """A cache folder cannot be stored, since the host that used it last has left."""

    artifact: Artifact
    host: int


BuilderEvent = ArtifactWanted | ArtifactFound | BuilderFailed | BundleDamaged | BuilderHostLost
BuildEvent = BuilderEvent | CacheSearched | BundleFetched | CacheFailed | BundlePacked | FolderReleased
BuildAction = (
    InstructBuilder | SearchCache | FetchBundle | PackBundle | CancelPacking | StoreBundle | DiscardBundle | SkipFolder
)
