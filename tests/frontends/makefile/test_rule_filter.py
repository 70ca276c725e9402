"""Ruling out pattern rules for whole folders must never change which rule is found."""

import os
from random import Random

import pytest

from pwflow.frontends.makefile.expansion import Expander, GlobalVariables
from pwflow.frontends.makefile.output import Printer
from pwflow.frontends.makefile.reader import MakefileReader
from pwflow.frontends.makefile.rules.database import RuleDatabase
from pwflow.frontends.makefile.rules.scopes import TargetScopes
from pwflow.frontends.makefile.rules.search import FileFinder, ImplicitSearch, RuleFilter

_FOLDERS = ["", "", "d/", "e/", "f/", "g/", "d/e/", "d/f/", "xa/", "a/"]
_HEADS = ["", "", "", "", "", "x", "a", "d/", "d/x", "e/", "xa/", "d/e/"]
_TAILS = [".p", ".q", ".r", ".p", ".q", ".r", "", "p", ".p.q", "a.p", "/a.q"]


def _name(random):
    return random.choice(_FOLDERS) + random.choice(["a", "b", "xa"]) + random.choice(_TAILS[:6] + _TAILS[7:9])


def _makefile(random):
    def patterns(*counts):
        return " ".join(random.choice(_HEADS) + "%" + random.choice(_TAILS) for _ in range(random.choice(counts)))

    rules = [f"{patterns(1, 1, 1, 2)}{random.choice([':', ':', '::'])} {patterns(1, 1, 2)} ; {n}" for n in range(7)]
    return "\n".join([*rules, f"other: {_name(random)}", "VPATH = e d/f" * (random.random() < 0.3)])


def _found(makefile, names):
    database, expander = RuleDatabase(), Expander(GlobalVariables(False), {}, Printer("make", 0))
    MakefileReader(database, expander).evaluate(makefile)
    search = ImplicitSearch(FileFinder(database, expander, False), TargetScopes(database, expander))
    targets = [database.enter(name) for name in names]
    for target in targets:
        if not target.recipe:
            search.find_recipe(target)
    return {
        target.name: (target.recipe.lines, [(needed.name, kind) for needed, kind in target.edges])
        for target in targets
        if target.recipe
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("PWFLOW_TEST_SEEDS", "40")) // 10))
def test_the_plain_search_finds_no_more(tmp_path, monkeypatch, seed):
    random, matches = Random(seed), 0
    monkeypatch.chdir(tmp_path)
    for name in [_name(random) for _ in range(25)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for _ in range(50):
        makefile, names = _makefile(random), [_name(random) for _ in range(random.choice([3, 10, 30]))]
        with monkeypatch.context() as patch:
            patch.setattr(RuleFilter, "for_name", lambda self, _: (self.candidates, self.candidates))
            expected = _found(makefile, names)
        assert _found(makefile, names) == expected, makefile
        matches += len(expected)
    assert matches
