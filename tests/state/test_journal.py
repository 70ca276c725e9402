"""The journal under cuts, damage and arbitrary content."""

import os
from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.errors import PwflowError
from pwflow.state import journal as module
from pwflow.state.journal import ALIAS, DONE, KINDS, MARKS, RUN, SHARED, STARTED, Journal
from pwflow.state.records import Records

HEADER = b"pwflow journal %d\n" % module.VERSION
CHANGES = [
    (RUN, "run", "{}"),
    (STARTED, "a b", "[1]"),
    (STARTED, "tab\tline\nslash\\n", "[2]"),
    (DONE, "a b", "made\twith a tab"),
    (ALIAS, "é\udcff", '"a b"'),
    (STARTED, "tab\tline\nslash\\n", None),
    (SHARED, "0f", ""),
    (RUN, "run", None),
]
keys = st.binary(max_size=6).map(os.fsdecode) | st.text("\\\t\n\rnt", max_size=4)
values = st.text(st.characters(codec="ascii", exclude_characters="\n"), max_size=8)
changes = st.lists(st.tuples(st.sampled_from(KINDS), keys, st.none() | values), max_size=20)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_sync_folder", lambda path: None)
    return tmp_path / "journal"


def write(path, changes):
    """Returns the size of the file and a copy of the tables, at the start and after each change."""
    journal = Journal(str(path))
    journal.open()
    states = []
    for change in [None, *changes]:
        if change:
            journal.remove(*change[:2]) if change[2] is None else journal.put(*change)
        journal.flush()
        states.append((path.stat().st_size, {kind: dict(table) for kind, table in journal.tables.items()}))
    journal.close()
    return states


@pytest.mark.parametrize("padding", [b"", b"\0" * 100], ids=["bare", "zeros"])
def test_a_cut_at_any_byte_keeps_the_whole_records_and_can_be_added_to(path, padding):
    states = write(path, CHANGES)
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut] + padding)
        expected = [states[0][1], *(tables for size, tables in states if size <= cut)][-1]
        assert Journal(str(path)).tables == expected, cut
        assert path.read_bytes() == whole[:cut] + padding, "looking must not write"
        write(path, [(DONE, "new", "value")])
        assert Journal(str(path)).tables == expected | {DONE: expected[DONE] | {"new": "value"}}, cut


def test_a_changed_byte_anywhere_costs_only_its_lines_and_the_file_is_kept(path):
    records = {f"key{n}": "value" for n in range(4)}
    write(path, [(DONE, key, value) for key, value in records.items()])
    whole = path.read_bytes()
    for position in range(len(whole) - 1):  # without its last newline, the file has only been cut
        damaged = whole[:position] + bytes([whole[position] ^ 0x40]) + whole[position + 1 :]
        path.write_bytes(damaged)
        journal = Journal(str(path))
        assert journal.is_damaged and path.read_bytes() == damaged
        assert journal.tables[DONE].items() <= records.items() and len(journal.tables[DONE]) >= 2
        write(path, [])
        repaired, copy = Journal(str(path)), path.with_suffix(".damaged")
        assert (repaired.is_damaged, repaired.tables[DONE]) == (False, journal.tables[DONE])
        assert copy.read_bytes() == damaged
        copy.unlink()


def test_zeros_before_a_good_record_are_damage(path):
    write(path, CHANGES)
    whole = path.read_bytes()
    path.write_bytes(whole[:30] + b"\0" * 20 + whole[50:])
    assert Journal(str(path)).is_damaged


def test_successes_count_as_unsynced_until_a_mark_also_in_a_rewritten_file(path):
    journal = Journal(str(path))
    journal.open()
    for key in "ab":
        journal.put(DONE, key, "")
    journal.mark_synced(but=["b"])
    for _ in range(2000):
        journal.put(STARTED, "c", "")
    journal.put(DONE, "c", "")
    journal.flush()
    assert Journal(str(path)).unsynced == ["b", "c"]
    journal.close()
    assert (Journal(str(path)).unsynced, path.stat().st_size < 200) == (["b", "c"], True)


def test_format_1_is_read_as_it_is_and_raised_before_anything_is_added(path):
    *_, (_, tables) = write(path, CHANGES)
    records = path.read_bytes().removeprefix(HEADER)
    path.write_bytes(b"pwflow journal 1\n" + records)
    assert Journal(str(path)).tables == tables
    assert path.read_bytes().startswith(b"pwflow journal 1\n")
    write(path, [])
    assert path.read_bytes().startswith(HEADER + records)
    assert Journal(str(path)).unsynced == []


def test_a_journal_that_cannot_be_read_is_named(path):
    path.mkdir()
    with pytest.raises(PwflowError, match="journal: cannot read this file: Is a directory"):
        Journal(str(path))


def test_dead_records_are_dropped_once_they_are_many(path):
    *_, (size, tables) = write(path, [(DONE, "a", "1"), *[(STARTED, "a", str(n)) for n in range(2000)]])
    assert path.stat().st_size < size / 100
    assert Journal(str(path)).tables | {MARKS: {}} == tables
    assert os.listdir(path.parent) == ["journal"]


@given(changes)
def test_any_changes_are_read_back(path, changes):
    path.unlink(missing_ok=True)
    expected = {kind: {} for kind in KINDS}
    for kind, key, value in changes:
        if value is None:
            expected[kind].pop(key, None)
        else:
            expected[kind][key] = value
            if kind == DONE:
                expected[STARTED].pop(key, None)
    write(path, changes)
    assert Journal(str(path)).tables == expected


bodies = st.lists(st.sampled_from([b"\t", b"\tD\t", b"\tx\t", b"\\", b"\0", b"\n"]) | st.binary(max_size=3)).map(
    b"".join
)
checked = bodies.map(lambda body: b"%08x%s\n" % (crc32(body + b"\n"), body))


@given(st.sampled_from([HEADER, b""]), st.lists(checked | bodies | st.just(b"00000000"), max_size=4))
def test_any_content_is_refused_or_can_be_added_to(path, header, lines):
    path.write_bytes(header + b"".join(lines))
    try:
        before = Journal(str(path)).tables
    except PwflowError as error:
        assert error.place[0] == str(path)
    else:
        write(path, [(RUN, "new", "{}")])
        assert Journal(str(path)).tables | {MARKS: {}} == before | {RUN: before[RUN] | {"new": "{}"}, MARKS: {}}


def test_a_rewrite_keeps_the_lists_that_a_value_in_use_refers_to(path):
    journal = Journal(str(path))
    journal.open()
    records = Records(journal)
    inner, unused = records.share({"files": ["used"]}), records.share({"files": ["unused"]})
    outer = records.share({"made": True, "lists": [inner]})
    for n in range(2000):
        journal.put(DONE, "a", f'[{n},"{outer}"]')
    journal.close()
    records = Records(Journal(str(path)))
    assert (records.shared(inner), records.shared(unused)) == ({"files": ["used"]}, None)
