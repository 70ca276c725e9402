"""Environment values in text that is stored."""

import shlex

import pytest

from pwflow.state.runlog import Mask

MASK = Mask(
    {"DB": "hunter2-hunter3", "PEM": "first line\nsecond line", "ODD": "before'after\\it", "N": "1", "PIN": "4711"}
)


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("a hunter2-hunter3 b hunter2-hunter3", "a ${DB} b ${DB}"),
        ("exit 1, pin 4711", "exit 1, pin ${PIN}"),
        ("first line\nsecond line\n", "${PEM}\n"),
        (repr("first line\nsecond line"), "'${PEM}\\n${PEM}'"),
        (shlex.quote("before'after\\it"), "'${ODD}'\"'\"'after\\it'"),
        ("er2-hunter3 was cut", "${DB} was cut"),
        ("...er2-hunter3 was cut", "...${DB} was cut"),
        ("cut in hunter2-hu ...", "cut in ${DB} ..."),
        ("the hunter", "the hunter"),
    ],
)
def test_values_give_way_to_their_names(text, stored):
    assert MASK.apply(text) == stored


def test_values_that_overlap_are_both_taken_out():
    assert Mask({"A": "abcdefgh", "B": "efghijkl"}).apply("<abcdefghijkl>") == "<${A}${B}>"
