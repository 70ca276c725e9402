"""Lists of paths and named values, as a user's function sees them."""

from pathlib import Path

import pytest

from pwflow.remote.view import Paths, Values


def test_a_list_of_one_path_can_be_used_as_that_path():
    one = Paths(["d/a.fq"])
    assert Path(one) == Path("d/a.fq")
    assert (one + ".gz", "cat " + one, f"{one:>7}") == ("d/a.fq.gz", "cat d/a.fq", " d/a.fq")
    assert one == "d/a.fq" != Paths(["d/a.fq", "b"])
    assert ({"d/a.fq": 1}[one], one / "x") == (1, Path("d/a.fq/x"))
    assert one.replace(".fq", ".bam") == "d/a.bam"
    assert ["cat"] + one + ["-"] == ["cat", "d/a.fq", "-"]


def test_a_longer_list_is_not_taken_for_its_first_path():
    two = Paths(["a", "b"])
    for use in (open, lambda paths: paths + ".gz"):
        with pytest.raises(TypeError, match="2 paths"):
            use(two)
    assert not hasattr(two, "replace")


def test_names_win_over_methods():
    paths = Paths(["a.bai", "x", "y"], {"index": [0], "reads": [1, 3]})
    assert (paths.index, paths.reads, paths["index"]) == ("a.bai", ["x", "y"], "a.bai")
    with pytest.raises(AttributeError, match="the names are index, reads"):
        _ = paths.raeds
    assert Values(items=3).items == 3
