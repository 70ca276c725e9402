"""Ranges in host names."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pwflow.cluster.host_entries import expand_names


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("n[08-10].lab", "n08.lab n09.lab n10.lab"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[[01-02]]", "n01 n02"),
        ("n[1-2,007]", "n1 n2 n007"),
        ("r[a-b]n[1-2]", "ran1 ran2 rbn1 rbn2"),
        ("n[1,3],gpu", "n1 n3 gpu"),
        ("fd00::[1-2]", "fd00::1 fd00::2"),
    ],
)
def test_expansion(pattern, names):
    assert expand_names(pattern) == names.split()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("n[3-1]", "backwards"),
        ("n[1-3", "do not pair up"),
        ("n[]", "not a range"),
        ("n[1..3]", "not a range"),
        ("n[0-99999999999999999999]", "limit of 100,000 hosts"),
        ("n" + "[0-9]" * 50, "limit of 100,000 hosts"),
        ("n" * 254, "limit of 253"),
        ("n1,4", "a host or a number of cores"),
        ("-oProxyCommand=x", "not a host name"),
    ],
)
def test_refusals(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        expand_names(pattern)


@given(st.integers(0, 2000), st.integers(0, 30), st.integers(1, 5))
def test_a_range_has_each_number_at_the_width_of_its_first(first, more, width):
    expected = [f"n{number:0{width}}" for number in range(first, first + more + 1)]
    assert expand_names(f"n[{first:0{width}}-{first + more}]") == expected


@given(st.text("an019[],-.:@ $;`'%\n"))
def test_any_text_gives_safe_names_or_a_cause(pattern):
    try:
        names = expand_names(pattern)
    except ValueError as error:
        assert re.search("host|range", str(error))
    else:
        assert names
        assert all(re.fullmatch(r"[\w:][\w.:%-]*", name) for name in names)
