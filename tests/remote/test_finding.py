"""`glob` and `match` on real folders."""

import os
import pickle
import random
from pathlib import Path

import pytest

from pwflow.remote import finding
from pwflow.remote.finding import Listings, glob, match

KEPT = ["a/1.txt", "a/2.txt", "a/deep/3.txt", "b/b.txt", "b/odd\n\udcff.txt", "c._old_x/4.txt", "top.txt"]
SET_ASIDE = ["a/1.txt._old_", "a/2.txt._fail_", "b._old_2/5.txt", ".pwflow/6.txt", "a/.pwflow-x1/7.txt"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, KEPT + SET_ASIDE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def paths(pattern):
    return [found.path for found in match(pattern)]


def test_glob():
    assert glob("**/*.txt") == glob("**/**/*.txt") == KEPT
    assert glob(Path("a/*")) == ["a/1.txt", "a/2.txt", "a/deep"]
    assert glob(".*/*") == glob(".pwflow/*") == glob("a/.*/*") == glob("nothing") == []


def test_match():
    assert [(m.folder, m.n) for m in match(r"{folder}/{n:\d}.txt")] == [("a", "1"), ("a", "2"), ("c._old_x", "4")]
    assert paths("{p:.+}.txt") == KEPT
    assert paths("{x}/{x}.txt") == ["b/b.txt"]
    assert paths("a/{name}") == ["a/1.txt", "a/2.txt", "a/deep"]
    assert paths("a/{name}/") == paths("a/d{name:.+}/") == ["a/deep/"]
    assert paths("{x}/deep/3.txt") == paths(r"a/{x:\S+}3.txt") == paths("a/{x:[^1]+}3.txt") == ["a/deep/3.txt"]
    assert paths(Path.cwd() / "{x}.txt") == [os.path.abspath("top.txt")]
    assert paths("top.txt") == ["top.txt"]
    assert paths("nothing/{x}") == paths("top.txt/{x:.*}") == paths("nothing") == []


def test_an_atomic_task_can_look_into_its_own_folder():
    assert glob("a/.pwflow-x1/*") == paths("a/.pwflow-x1/{name}") == ["a/.pwflow-x1/7.txt"]


def test_match_reads_only_folders_that_can_fit(monkeypatch):
    read, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: read.append(folder) or listdir(folder))
    assert paths(r"{x:a|z}/{n:\d+}.txt") == ["a/1.txt", "a/2.txt"]
    assert read == [".", "a/"]


def test_match_follows_links_but_not_in_circles():
    os.symlink("..", "a/up")
    os.symlink("../b", "a/beside")
    assert paths("{p:.+}/b.txt") == ["a/beside/b.txt", "b/b.txt"]


def test_what_match_returns():
    (found,) = match("{name}.txt")
    assert pickle.loads(pickle.dumps(found)) == found
    assert Path(found) == Path("top.txt")
    with pytest.raises(AttributeError, match="the names are name, path"):
        _ = found.nmae
    with pytest.raises(ValueError, match="rename the wildcard 'path'"):
        match("{path}.txt")


def test_kept_listings_give_what_glob_gives_and_are_renewed(monkeypatch):
    chance, listings, listed, listdir = random.Random(1), Listings(), [], os.listdir
    for _ in range(100):
        Path("a", "".join(chance.choices("ab_.]", k=4))).touch()
    patterns = [
        "a/" + "".join(chance.choices([*"ab_.*?]", "[ab]", "[!a]"], k=chance.randint(1, 4))) for _ in range(500)
    ]
    patterns += ["*/*.txt", "**/3*", "a/.*"]
    expected = [*map(glob, patterns)]
    for name, value in ("_TICK", 0), ("_COARSE_TICK", 0), ("_LISTING_LASTS", 1e9):
        monkeypatch.setattr(finding, name, value)
    assert [*map(listings.glob, patterns)] == expected
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    assert (listings.glob("a/1*"), listed) == (["a/1.txt"], [])
    Path("a/10.txt").touch()
    os.utime("a", (1, 1))
    assert listings.glob("a/1*") == ["a/1.txt", "a/10.txt"]


def test_a_listing_is_not_kept_while_the_folder_could_change_unseen(monkeypatch):
    status = os.stat("a")
    monkeypatch.setattr(finding, "current_stat", lambda _: status)
    monkeypatch.setattr(finding, "monotonic", lambda: 5.0)
    listings = Listings()
    assert listings.glob("a/1*") == ["a/1.txt"]
    Path("a/10.txt").touch()
    assert listings.glob("a/1*") == ["a/1.txt", "a/10.txt"]
