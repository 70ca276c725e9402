"""Settings given by a program."""

from pathlib import Path

import pytest

from pwflow.config.settings import Settings, make_settings
from pwflow.errors import PwflowError


def test_values_are_converted():
    given = {"jobs": "4", "heartbeat": "2m", "hash_limit": "4K", "queue": "LIFO_HRF", "silent": "Yes", "grace": None}
    assert make_settings(**given, limit={"b": "2", "A": 1}, pass_env="PATH, OMP_*") == Settings(
        jobs=4,
        heartbeat=120,
        hash_limit=4096,
        queue="lifo-hrf",
        silent=True,
        limit=(("A", 1), ("b", 2)),
        pass_env=("PATH", "OMP_*"),
    )


def test_settings_pass_through_again_unchanged():
    for settings in (Settings(), make_settings(limit="a=1", pass_env=[], hosts="h", retry=0)):
        values = {name: value for name, value in settings._asdict().items() if name not in ("profile", "params")}
        assert make_settings(**values) == settings


@pytest.mark.parametrize("jobs", ["cluster.yml", Path("cluster.yml")])
def test_jobs_may_name_a_hosts_file(jobs):
    assert make_settings(jobs=jobs) == Settings(hosts="cluster.yml")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"job": 1}, "did you mean 'jobs'"),
        ({"jobs": 0}, "jobs: 0 is not a whole number of 1 or more"),
        ({"jobs": True}, "not a whole number"),
        ({"jobs": 2.5}, "not a whole number"),
        ({"jobs": 2, "hosts": "h"}, "not both"),
        ({"heartbeat": 0}, "longer than 0"),
        ({"heartbeat": "0.000001"}, "the least is 0.05 seconds"),
        ({"grace": "soon"}, "not a duration"),
        ({"on_failure": "contnue"}, "did you mean 'continue'"),
        ({"limit": {"a": -1}}, "for 'a'"),
        ({"limit": 4}, "limit: 4 is not"),
        ({"hosts": ["a"]}, "not the path"),
        ({"yes": "maybe"}, "neither true nor false"),
        ({"pass_env": ["KEY=secret"]}, "the name 'KEY' alone"),
    ],
)
def test_bad_values(values, cause):
    with pytest.raises(PwflowError, match=cause):
        make_settings(**values)
