"""The declarations of the run log's events."""

import pytest

from pwflow.state.events import declared_fields, impossible_field
from tests.views.formats import documented


def test_the_docs_list_exactly_the_declared_events_and_fields():
    assert documented() == {kind: {"event", "time", *fields} for kind, fields in declared_fields().items()}


@pytest.mark.parametrize(
    ("kind", "field", "possible", "impossible"),
    [
        ("attempt_ended", "status", [-9, 3, None], ["3", True]),
        ("attempt_ended", "seconds", [0, 1.5], [-1, 1e12, None, float("nan")]),
        ("attempt_ended", "cpu_us", [10**15], [-1, 1e300]),
        ("attempt_ended", "failure", [{"cause": "exit", "status": 1}], [[], {"cause": 5}]),
        ("attempt_started", "run", ["ls", ["ls"]], [[1], {}]),
        ("attempt_started", "env", [{"A": "b"}], [{"A": 1}, []]),
        ("attempt_started", "input_list", [["path", ["a"]]], [["path"], ["path", "a"]]),
        ("tasks", "rules", [[0, None]], [None, ["x"]]),
        ("of_a_later_version", "time", [5], ["x"]),
        ("note", "of_a_later_version", [None, {}], []),
    ],
)
def test_values_are_checked_against_their_declarations(kind, field, possible, impossible):
    found = [impossible_field({"event": kind, field: value}) for value in possible + impossible]
    assert found == [None] * len(possible) + [field] * len(impossible)
