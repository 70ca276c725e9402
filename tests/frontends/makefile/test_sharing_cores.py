"""How many recipes run at once on one machine: the jobserver, and the properties of rules."""

import os

import pytest

from tests.frontends.makefile.comparing import gnu_make
from tests.frontends.makefile.crowd import CROWD, most_at_once
from tests.project import PWFLOW


@pytest.mark.parametrize("inner", ["$(MAKE)", "+make"])
@pytest.mark.parametrize("outer", ["pwflow", "make"])
def test_nested_makes_of_either_kind_share_the_cores(project, outer, inner):
    recipe = inner if outer == "pwflow" else f"+{PWFLOW if inner == '$(MAKE)' else gnu_make()}"
    project.write("Makefile", f"export TOP = $(CURDIR)\nall: x y\nx y: ; {recipe} -f inner.mk\n")
    project.write("inner.mk", f"all: a b c d\na b c d: ; {CROWD}\n")
    prefix = ["sh", "-c", f'shift; exec {gnu_make()} "$@"', "sh"] if outer == "make" else []
    run = project.start("-j3", prefix=prefix)
    assert most_at_once(project, run, 3) == 3
    assert "jobserver" not in run.err


def test_a_jobserver_by_name_is_joined_and_left_whole(project):
    project.write("Makefile", f"TOP = .\nall: a b c d\na b c d: ; {CROWD}\n")
    os.mkfifo(project / "tokens")
    with open(os.open(project / "tokens", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as tokens:
        tokens.write(b"xy")
        run = project.start(env={"MAKEFLAGS": f"-j3 --jobserver-auth=fifo:{project / 'tokens'}"})
        assert most_at_once(project, run, 3) == 3
        assert sorted(tokens.read(10)) == sorted(b"xy")


@pytest.mark.parametrize(
    ("comment", "cores", "arguments", "expected"),
    [("cores=2 mem=1M", 2, [], 4), ("exclusive", 1, [], 1), ("uses=licence:2", 1, ["--limit", "licence=5"], 2)],
)
def test_a_comment_gives_a_rule_properties(project, comment, cores, arguments, expected):
    text = f"TOP = .\nCORES = {cores}\nall: a.x b.x c.x d.x\n# pwflow: {comment}\n# and more\n%.x: ; {CROWD}\n"
    project.write("Makefile", text)
    assert most_at_once(project, project.start("-j5", *arguments), expected) == expected
