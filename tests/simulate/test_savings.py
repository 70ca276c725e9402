"""The estimate of the time that copies saved, against the simulator's truth."""

import pytest

from benchmarks.savings import JITTER, PARETO, SLOW_HOST, judge


@pytest.mark.parametrize("policy", ["late", "small", "learned"])
def test_under_pareto_slowdowns_it_is_about_right(policy):
    results = [judge(policy, PARETO, 20, 24, seed) for seed in range(6)]
    estimate, truth = sum(saving.seconds for saving, _ in results), sum(truth for _, truth in results)
    assert estimate == pytest.approx(truth, rel=0.3)


def test_a_slow_host_is_measured_by_the_tasks_that_ended_there():
    saving, truth = judge("small", SLOW_HOST, 2, 24, seed=0)
    assert (saving.seconds, saving.unjudged) == (pytest.approx(truth), 0)
    assert truth > 100


def test_a_host_that_keeps_losing_is_taken_to_be_as_slow_as_it_was_seen_to_be():
    saving, truth = judge("late", SLOW_HOST, 4, 24, seed=0)
    assert (0.1 * truth < saving.seconds < truth, saving.unjudged) == (True, 0)


def test_with_nothing_to_compare_no_saving_is_claimed():
    saving, truth = judge("small", SLOW_HOST, 3, 8, seed=0)
    assert (saving.seconds, saving.unjudged > 0, truth > 100) == (0, True, True)


def test_tasks_that_differ_by_nature_are_not_taken_for_stragglers():
    claims = [judge("small", JITTER, 4, 24, seed)[0] for seed in range(40)]
    assert all(claim.margin > 1 for claim in claims)
    assert sum(claim.seconds > 0 for claim in claims) <= 3
