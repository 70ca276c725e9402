"""Random makefiles under both programs. PWFLOW_TEST_SEEDS=3000 tries more, and some meet known differences."""

import os
from random import Random

import pytest

from tests.frontends.makefile.comparing import compare
from tests.frontends.makefile.random_makefiles import expressions, project, rule_set

SEEDS = int(os.environ.get("PWFLOW_TEST_SEEDS", "40"))

# pwflow redoes a target whose recipe has failed, and make does not.
FORGET = "status=$?; rm -rf .pwflow; exit $status"


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_expressions_expand_as_under_make(tmp_path, seed):
    random = Random(seed)
    [seen] = compare(tmp_path, expressions(random).encode(), [random.choice(["make", "make C=x.c", "B=y make -e"])])
    assert seen["out"]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rules_are_followed_as_under_make(tmp_path, seed):
    makefile, files, runs = rule_set(Random(seed))
    compare(tmp_path, makefile.encode(), [f"make -r {arguments}; {FORGET}" for arguments in runs], files)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_projects_are_built_as_under_make(tmp_path, seed):
    makefile, files, runs = project(Random(seed))
    compare(tmp_path, makefile.encode(), [f"make {arguments}" for arguments in runs], files)
