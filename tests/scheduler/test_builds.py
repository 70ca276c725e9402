"""Who builds an environment, and who waits for it or restores it."""

import pytest

from pwflow.scheduler import provisioning_messages as b
from pwflow.scheduler.messages import Policy
from pwflow.scheduler.scheduler import Scheduler

ENV = b.Artifact("key", "kit", is_folder=False, has_cache=False)
CACHED = ENV._replace(has_cache=True)
FOLDER = b.Artifact("folder-models", "the cache folder models", is_folder=True, has_cache=True)
ONE, TWO, THREE = ((host, "software") for host in (1, 2, 3))


@pytest.fixture
def handle():
    scheduler = Scheduler((), Policy())

    def handle(*events):
        """Returns the actions for these events, each as its type and its fields."""
        return [(type(action), *action) for action in scheduler.handle(*events)]

    return handle


def wants(builder, store, artifact=ENV, number=1):
    return b.ArtifactWanted(builder, artifact, store, number)


def told(builder, do, detail=""):
    return b.InstructBuilder, builder, do, detail


def test_one_host_builds_one_that_shares_its_store_looks_and_another_restores(handle):
    assert handle(wants(ONE, "a"), wants(TWO, "a"), wants(THREE, "b")) == [told(ONE, "build")]
    assert handle(b.ArtifactFound(ONE, ENV, "a")) == [told(TWO, "look"), (b.PackBundle, ENV, ONE, "")]
    assert handle(b.BundlePacked("key", "path")) == [told(THREE, "restore", "path")]


def test_after_two_failed_builds_the_others_fail_and_a_retry_builds_anew(handle):
    handle(wants(ONE, "a"), wants(TWO, "b"), wants(THREE, "c"))
    assert handle(b.BuilderFailed(ONE, "first")) == [told(TWO, "build")]
    assert handle(b.BuilderFailed(TWO, "second")) == [told(THREE, "fail", "first")]
    assert handle(wants(ONE, "a", number=2)) == [told(ONE, "build")]


def test_another_host_takes_over_from_one_that_is_lost_while_it_builds_or_packs(handle):
    handle(wants(ONE, "a"), wants(TWO, "b"), wants(THREE, "c"))
    assert handle(b.BuilderHostLost(1)) == [told(TWO, "build")]
    handle(b.ArtifactFound(TWO, ENV, "b"))
    assert handle(b.BuilderHostLost(2)) == [(b.CancelPacking, ENV), told(THREE, "build")]


def test_if_no_bundle_can_be_made_each_store_builds_its_own(handle):
    handle(b.ArtifactFound(ONE, ENV, "a"), wants(TWO, "b"), wants(THREE, "c"))
    assert handle(b.BundlePacked("key", None, has_failed=True)) == [told(TWO, "build"), told(THREE, "build")]


def test_a_damaged_bundle_from_the_cache_is_built_anew_and_replaced(handle):
    assert handle(wants(ONE, "a", CACHED)) == [(b.SearchCache, CACHED)]
    assert handle(b.CacheSearched("key", "")) == [(b.FetchBundle, CACHED)]
    assert handle(b.BundleFetched("key", "old")) == [told(ONE, "restore", "old")]
    assert handle(b.BundleDamaged(ONE, "cut")) == [(b.DiscardBundle, CACHED, True, "cut")]
    assert handle(wants(ONE, "a", CACHED)) == [told(ONE, "build")]
    assert handle(b.ArtifactFound(ONE, CACHED, "a")) == [(b.PackBundle, CACHED, ONE, "")]
    assert handle(b.BundlePacked("key", "new")) == [(b.StoreBundle, CACHED, "new", 1)]


def test_nothing_is_packed_for_a_cache_that_has_failed(handle):
    handle(wants(ONE, "a", CACHED))
    assert handle(b.CacheFailed("key"), b.CacheSearched("key", None)) == [told(ONE, "build")]
    assert handle(b.ArtifactFound(ONE, CACHED, "a")) == []


def test_a_cache_folder_is_stored_from_its_last_user_unless_that_has_left(handle):
    found = b.ArtifactFound(ONE, FOLDER, "a"), b.ArtifactFound(TWO, FOLDER, "b"), b.CacheSearched(FOLDER.key, "files")
    assert handle(*found) == [(b.SearchCache, FOLDER)]
    assert handle(b.BuilderHostLost(1), b.FolderReleased(FOLDER.key, 1)) == [(b.SkipFolder, FOLDER, 1)]
    assert handle(b.FolderReleased(FOLDER.key, 2)) == [(b.PackBundle, FOLDER, TWO, "files")]
