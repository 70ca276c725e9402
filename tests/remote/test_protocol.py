"""The wire format, fed with anything and in pieces of any size."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.remote.wire.protocol import LineSplitter, ProtocolError, decode, encode

texts = st.text() | st.binary().map(lambda data: data.decode("utf-8", "surrogateescape"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
messages = st.builds(lambda op, rest: rest | {"op": op}, texts, st.dictionaries(texts, values, max_size=3))
sizes = st.just(1) | st.integers(1, 200)


def split(data, size, limit=1 << 20):
    splitter = LineSplitter(limit)
    lines = [line for start in range(0, len(data), size) for line in splitter.feed(data[start : start + size])]
    splitter.finish()
    return lines


@given(st.lists(messages, max_size=3), sizes)
def test_messages_arrive_as_sent_in_pieces_of_any_size(sent, size):
    assert [decode(line) for line in split(b"".join(map(encode, sent)), size)] == sent


@given(st.lists(st.binary(max_size=12).map(lambda line: line.replace(b"\n", b""))), sizes)
def test_the_limit_holds_however_a_line_is_cut_up(lines, size):
    data = b"".join(line + b"\n" for line in lines)
    if any(len(line) > 8 for line in lines):
        with pytest.raises(ProtocolError, match="over the limit of 8 bytes"):
            split(data, size, 8)
    else:
        assert split(data, size, 8) == lines


@given(messages, st.integers(0), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_line_is_a_message_or_is_refused(message, position, dropped, added):
    line = encode(message)[:-1]
    position %= len(line)
    try:
        assert type(decode(line[:position] + added + line[position + dropped :])["op"]) is str
    except ProtocolError as error:
        assert len(str(error)) < 400


@pytest.mark.parametrize(
    "line",
    [b"", b"[]", b"null", b'{"op":1}', b'{"op":"a"}x', b"[" * 200_000, b"\xff"],
    ids=lambda line: repr(line[:12]),
)
def test_what_is_no_message_is_refused(line):
    with pytest.raises(ProtocolError, match="not a message"):
        decode(line)


def test_half_a_line_at_the_end_is_an_error():
    with pytest.raises(ProtocolError, match="middle of a message"):
        split(b'{"op":"beat"}\n{"op"', 1)
