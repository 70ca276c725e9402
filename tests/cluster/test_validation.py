"""What the master lets through of a worker's messages."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.cluster.validation import check, check_against
from pwflow.remote.wire.protocol import ProtocolError, decode, encode
from pwflow.views.failures import cause_of

STAMP = [1, 2, "0f", ""]
RESULT = {"op": "ended", "id": 1, "cause": "ok", "seconds": 0.5, "stamps": [STAMP]}
HELLO = {"protocol": 1, "python": "3.8", "cores": 1, "mem": 1, "gpus": [], "workdir": "/", "shared": True, "clock": 0}
GOOD = [
    RESULT | {"side": {"d/b": STAMP}, "kept": ["d/a._old_"], "stragglers": 1},
    RESULT | {"cause": "exit", "status": 1, "detail": "", "tail": "x", "cleared": True},
    RESULT | {"usage": [1, 2, 3, -1, -1], "watched": {"a": [1, 2, ""], "b": None}, "commands": ["ls", ["ls", "-l"]]},
    HELLO | {"op": "hello"},
    {"op": "beat", "at": 1.0},
    {"op": "output", "id": 1, "stream": 1, "data": ""},
    {"op": "returned", "ids": [1, 2]},
]
ATOMIC = {"slot": {}, "outputs": {"paths": ["d/a"], "private": ".pwflow-1"}}
texts = st.text(st.sampled_from("ad/.\0\ud800\udcff"), max_size=5)
scalars = st.none() | st.booleans() | st.integers() | st.sampled_from([10**400, -1, 0]) | st.floats() | texts
stamps = st.tuples(st.integers(), st.integers(), texts, texts).map(list)
anything = scalars | st.lists(scalars | stamps, max_size=2) | st.dictionaries(texts, stamps | scalars, max_size=2)


@pytest.mark.parametrize("message", GOOD, ids=lambda message: message["op"])
@given(data=st.data())
def test_a_message_with_one_field_changed_is_refused_or_safe_to_use(message, data):
    check(message)
    key = data.draw(st.sampled_from(sorted(message)))
    try:
        changed = decode(encode(message | {key: data.draw(anything)})[:-1])
        check(changed)
        if changed["op"] == "ended":
            check_against(ATOMIC, changed)
    except ProtocolError:
        return
    assert type(changed[key]) is type(message[key]) or {type(changed[key]), type(message[key])} == {int, float}
    if changed["op"] == "ended":
        assert cause_of(changed | {"mem": 0, "timeout": None})
        for path in changed.get("side", ()):
            assert os.path.dirname(os.path.normpath(os.fsencode(path))) == b"d"


@pytest.mark.parametrize(
    "path", ["a", "/d/b", "d/../b", "d/..", "d/.", "d/", "d//b", "d/e/b", "d/\0", "d/\ud800"], ids=ascii
)
def test_files_must_lie_beside_the_outputs(path):
    for claim in ({"side": {path: STAMP}}, {"kept": [path]}):
        with pytest.raises(ProtocolError, match="not beside"):
            check_against(ATOMIC, RESULT | claim)


def test_only_a_task_with_a_checkpoint_can_have_advanced():
    plain, resumable = RESULT | {"advanced": True}, RESULT | {"advanced": True}
    check_against({"outputs": {"paths": ["a"]}}, plain)
    check_against({"outputs": {"paths": ["a"], "checkpoint": "c"}}, resumable)
    assert ("advanced" in plain, "advanced" in resumable) == (False, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"port": 1},
        {"id": True},
        {"cause": "lost"},
        {"seconds": float("inf")},
        {"stamps": [STAMP[:3]]},
        {"side": {"d/b": None}},
        {"usage": [0, 0, 0, 0, 0.5]},
        {"commands": [["ls", 1]]},
        {"watched": {"a": STAMP}},
    ],
    ids=str,
)
def test_a_field_that_is_not_as_declared_is_named(fields):
    with pytest.raises(ProtocolError, match=f"a bad {next(iter(fields))!r}"):
        check(RESULT | fields)


@pytest.mark.parametrize("missing", ["id", "cause", "seconds"])
def test_a_required_field_cannot_be_left_out(missing):
    with pytest.raises(ProtocolError, match="incomplete"):
        check({key: value for key, value in RESULT.items() if key != missing})
