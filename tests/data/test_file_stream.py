"""The stream that files travel in."""

import os

import pytest

from pwflow.remote.files.stamps import stamp
from pwflow.remote.files.transfer import Unpacker, _entry, pack


def unpack(stream, paths, size=1 << 20, limit=None):
    unpacker = Unpacker([*map(str, paths)], "1", limit)
    try:
        for start in range(0, len(stream), size):
            unpacker.feed(stream[start : start + size])
        unpacker.finish()
    finally:
        unpacker.close()


@pytest.fixture
def tree(tmp_path):
    tree = tmp_path / "tree"
    (tree / "a/empty").mkdir(parents=True)
    (tree / "a/x\n\udcff").write_bytes(bytes(range(256)))
    (tree / "b").touch(0o640)
    (tree / "inner").symlink_to("b")
    (tree / "dangling").symlink_to("../nothing")
    return tree


def test_a_directory_arrives_with_its_stamp_a_byte_at_a_time(tree, tmp_path):
    made = stamp(str(tree), 1 << 20)
    unpack(b"".join(pack([str(tree)], [made[:2]])), [tmp_path / "new/copy"], size=1, limit=made[0])
    assert stamp(str(tmp_path / "new/copy"), 1 << 20) == made
    assert (tmp_path / "new/copy/b").stat().st_mode & 0o777 == 0o640


def test_no_damage_and_no_cut_goes_unnoticed_or_leaves_a_file(tmp_path):
    (tmp_path / "in").write_text("content")
    stream = b"".join(pack([str(tmp_path / "in")], [None]))
    for at in range(len(stream)):
        for bad in (stream[:at], stream[:at] + bytes([stream[at] ^ 1]) + stream[at + 1 :]):
            with pytest.raises(ValueError, match=r"damaged|ended early|not asked for|holds the name"):
                unpack(bad, [tmp_path / "out"])
    assert os.listdir(tmp_path) == ["in"]


def test_a_file_that_has_changed_is_not_sent(tmp_path):
    path = tmp_path / "in"
    path.write_text("one")
    with pytest.raises(OSError, match="was changed after"):
        list(pack([str(path)], [[2, 1]]))
    pieces = pack([str(path)], [None])
    next(pieces)
    path.write_text("another")
    with pytest.raises(OSError, match="changed while"):
        list(pieces)


ROOT = [0, "directory", "", 0o755, 1, 0]
LINK_UP = [1, "link", "up", 0o777, 1, ".."]


@pytest.mark.parametrize(
    "headers",
    [
        [[0, "link", "", 0o777, 1, ".."]],
        [[0, "file", "", 0o4755, 1, 0]],
        [ROOT, [1, "directory", "..", 0o755, 1, 0], [2, "file", "mine", 0o644, 1, 0]],
        [ROOT, [1, "file", "../mine", 0o644, 1, 0]],
        [ROOT, LINK_UP, [2, "file", "mine", 0o644, 1, 0]],
        [ROOT, LINK_UP, [1, "directory", "up", 0o755, 1, 0], [2, "file", "mine", 0o644, 1, 0]],
        [ROOT, [1, "link", ".pwflow-part-1", 0o777, 1, "../mine"], [1, "file", "x", 0o644, 1, 0]],
        [ROOT, ROOT],
    ],
)
def test_a_stream_cannot_reach_outside_its_paths(tmp_path, headers):
    (tmp_path / "mine").write_text("the user's")
    with pytest.raises((ValueError, FileExistsError)):
        unpack(b"".join(piece for header in headers for piece in _entry(header)), [tmp_path / "out"])
    assert (tmp_path / "mine").read_text() == "the user's"
    assert set(os.listdir(tmp_path)) <= {"mine", "out"}
