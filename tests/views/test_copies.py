"""What the views make of speculative attempts."""

from unittest.mock import Mock

import pytest

from pwflow.views.history import History
from pwflow.views.progress import SpeculationSummary
from pwflow.views.report import Figures, pack_run
from pwflow.views.tally import TimeLeft

ATTEMPT = {"task": "t", "attempt": 1, "node": 0, "cores": 1}
FIRST, COPY = ATTEMPT | {"id": 1, "host": "slow"}, ATTEMPT | {"id": 2, "host": "quick"}
BEATEN = FIRST | {"cause": "cancelled", "dismissed": "cancelled", "again": False, "seconds": 100, "wasted": 100}
WON = COPY | {"cause": "ok", "saved": 0.0, "seconds": 10}


def saved(*ends, **estimate):
    copies = SpeculationSummary()
    copies.started.add(COPY["id"])
    for event in ends:
        copies.ended(event)
    copies.estimate = {"seconds": 0.0, "margin": 0.001, "unjudged": 0} | estimate
    return copies.summary().partition("which saved ")[2].partition(";")[0]


def test_the_summary_tells_an_estimate_from_chance_and_from_ignorance():
    assert saved(BEATEN | COPY) == "no time"
    assert saved(BEATEN, WON, seconds=30, margin=4) == "their tasks an estimated 30s (+-4s)"
    assert saved(BEATEN, WON, margin=4) == "no more time than chance could (+-4s)"
    assert saved(BEATEN, WON, unjudged=1).startswith("an unknown time")
    assert saved(WON, WON | {"task": "u"}, seconds=30, margin=None, unjudged=1) == (
        "their tasks an estimated 30s, not counting 1 win with nothing to compare"
    )


@pytest.mark.parametrize(
    ("winners_cpu", "loser", "expected"),
    [
        (10, {"cpu_us": 1e6}, "their tasks at least 6s"),
        (40, {"cpu_us": 4e6}, "their tasks at least 6s"),  # on four cores
        (10, {"cpu_us": 8e6}, "an unknown time"),  # close behind
        (0.5, {"cpu_us": 0}, "an unknown time"),  # they mostly wait
        (10, {}, "an unknown time"),
        (10, {"cpu_us": 0, "dismissed": "failed"}, "an unknown time"),
        (10, {"cpu_us": 0, "id": COPY["id"]}, "an unknown time"),  # only the first attempt would have run
    ],
)
def test_the_cpu_time_that_the_loser_lacked_is_a_lower_bound(winners_cpu, loser, expected):
    ends = BEATEN | loser, WON | {"cpu_us": winners_cpu * 1e6}
    assert saved(*ends, unjudged=1).startswith(expected)
    assert saved(*ends[::-1], unjudged=1).startswith(expected)


def history_of(*last_events):
    history = History()
    for event in (
        {"event": "rule", "rule": 0, "label": "x", "place": ""},
        {"event": "tasks", "first": 0, "rules": [0, 0], "needs": [[], [0]]},
        *({"event": "host_up", "host": name, "cores": 1, "mem": 0, "time": 1} for name in ("slow", "quick")),
        FIRST | {"event": "attempt_started", "time": 1},
        COPY | {"event": "attempt_started", "time": 91, "copy": True},
        BEATEN | {"event": "attempt_ended", "time": 101},
        *last_events,
    ):
        history.take(event)
    return history


def test_a_beaten_attempt_counts_for_its_host_and_not_for_its_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = history_of(WON | {"event": "attempt_ended", "time": 101})
    assert TimeLeft(history).seconds_left(101) == 10
    history.finish(None)
    run = Figures(history, Mock())
    [rule] = run.rules.values()
    assert (rule.core_seconds, rule.median, rule.longest, run.path_seconds) == (10, 10, 10, 10)
    assert (run.hosts["slow"].seconds, run.all.core_seconds) == (100, 110)


def test_a_rule_with_only_a_beaten_attempt_does_not_break_the_report():
    history = history_of(COPY | {"event": "attempt_withdrawn"})
    history.finish(None)
    run = Figures(history, Mock())
    assert (run.rules, bool(pack_run(run, 10_000))) == ({}, True)
