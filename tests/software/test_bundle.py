"""The format of bundles, and that unpacking stays in its folder."""

import hashlib
import json
import os
import shutil
import zlib
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.remote.files.aside import remove
from pwflow.remote.software.bundle import Bundle, listing, relocate, write_bundle
from pwflow.remote.software.store import Store
from tests.checkout import FIXTURES

ABOUT = {"key": "k", "prefix": "/p", "listing": ""}
SAMPLE = FIXTURES / "software-1/sample.bundle"


def forged(*entries):
    """With every digest right."""
    stream = b""
    for depth, kind, name, detail in entries:
        content = detail if kind == "file" else b""
        line = json.dumps([depth, kind, name, 0o755, 0, len(content) if kind != "link" else detail]).encode() + b"\n"
        stream += line + content + hashlib.blake2b(line + content, digest_size=16).digest()
    data = b"pwflow bundle 1\n" + json.dumps(ABOUT).encode() + b"\n" + zlib.compress(stream)
    return Bundle(BytesIO(data + hashlib.sha256(data).digest()))


def test_a_large_folder_comes_back_the_same_at_another_path(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    (old / "lib").mkdir(parents=True)
    noise = os.urandom(700_000)
    (old / "lib/binary").write_bytes(noise + bytes(old) + b"/lib\0" + bytes(3_000_000) + bytes(old))
    (old / "lib/binary").chmod(0o555)
    (old / "own").symlink_to(old / "lib")
    (old / "system").symlink_to("/bin/sh")
    write_bundle(file := BytesIO(), str(old), ABOUT)
    Bundle(BytesIO(file.getvalue())).unpack(str(new))
    assert listing(str(new)) == listing(str(old))
    relocate(str(new), str(old))
    assert (new / "lib/binary").read_bytes() == noise + bytes(new) + b"/lib\0" + bytes(3_000_000) + bytes(new)
    assert (new / "lib/binary").stat()[::8] == (old / "lib/binary").stat()[::8]  # mode and mtime
    assert [os.readlink(new / name) for name in ("own", "system")] == [str(new / "lib"), "/bin/sh"]


def test_a_stored_sample_opens(tmp_path):
    Bundle(BytesIO(SAMPLE.read_bytes())).unpack(str(tmp_path / "it"))
    assert (tmp_path / "it/share/word").read_text() == "first\n"


@pytest.mark.parametrize(
    "entries",
    [
        [(1, "file", "../escaped", b"x")],
        [(1, "directory", "..", 0), (2, "file", "escaped", b"x")],
        [(1, "link", "door", ".."), (2, "file", "escaped", b"x")],
        [(1, "link", "door", ".."), (1, "directory", "door", 0), (2, "file", "escaped", b"x")],
        [(0, "file", "escaped", b"x")],
    ],
)
def test_a_forged_one_cannot_write_outside(tmp_path, entries):
    with pytest.raises(ValueError):
        forged((0, "directory", "", 0), *entries).unpack(str(tmp_path / "it"))
    assert os.listdir(tmp_path) == ["it"]


def test_neither_a_file_nor_its_relocation_goes_through_a_link(tmp_path):
    (victim := tmp_path / "victim").write_text(before := str(tmp_path / "xx"))
    links = [(1, "link", name, str(victim)) for name in ("a", "b")]
    forged((0, "directory", "", 0), *links, (1, "file", "a", b"new")).unpack(str(tmp_path / "it"))
    relocate(str(tmp_path / "it"), before)
    assert (victim.read_text(), (tmp_path / "it/a").read_text()) == (before, "new")


@given(st.data())
def test_any_changed_byte_is_noticed(tmp_path, data):
    whole = bytearray(SAMPLE.read_bytes())
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    remove(str(tmp_path / "it"))
    with pytest.raises(ValueError):
        Bundle(BytesIO(whole)).unpack(str(tmp_path / "it"))


def test_a_stored_mark_of_an_environment_is_read(tmp_path):
    [mark] = SAMPLE.parent.glob("*.ready")
    (folder := tmp_path / ("0" * 16 + "-" + "0" * 8)).mkdir()
    shutil.copy(mark, folder)
    found = Store({"folder": str(tmp_path), "project": ""}, "run").clean([], dry=True)
    assert list(found) == [(str(folder / mark.stem), "kit", "")]


def test_a_bundle_that_a_killed_run_left_on_its_way_is_removed(tmp_path):
    def spool(project, run):
        folder = os.path.dirname(Store({"folder": str(tmp_path), "project": project}, run).new_spool())
        os.mkdir(folder)
        return os.path.basename(folder)

    spool("ours", "killed")
    kept = {spool("theirs", "other"), spool("ours", "now"), spool("ours", "now")}
    assert set(os.listdir(tmp_path)) == kept
