"""Patterns: what fits, what is refused, and `expand`."""

import pickle
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pwflow.remote.patterns import Pattern, escape, expand
from pwflow.remote.view import Paths


@pytest.mark.parametrize(
    ("text", "path", "wildcards"),
    [
        ("bam/{sample}.bam", "bam/a.b.bam", {"sample": "a.b"}),
        ("bam/{sample}.bam", "bam/a\n\udcff.bam", {"sample": "a\n\udcff"}),
        ("bam/{sample}.bam", "bam/a/b.bam", None),
        ("bam/{sample}.bam", "bam/.bam", None),
        ("bam/{sample}.bam", "bam/a.bam\n", None),
        ("bam/{sample}.bam", "bam/aXbam", None),
        ("{a}/x", "../x", None),
        ("x/{a}", "x/.", None),
        ("x/.{a}", "x/..", None),
        ("{a}{b}/x", "../x", None),
        ("{a}.x/{a}", "...x/..", None),
        ("{a}/x", ".../x", {"a": "..."}),
        ("{a}/x", ".git/x", {"a": ".git"}),
        (r"t{n:\d{3}}", "t007", {"n": "007"}),
        (r"t{n:\d{3}}", "t07", None),
        ("x.{kind:fa|fq}.gz", "x.fq.gz", {"kind": "fq"}),
        ("x.{kind:fa|fq}.gz", "x.fa", None),
        ("{a:(x|y)+}-{b}", "xy-z", {"a": "xy", "b": "z"}),
        ("{a:(?P<c>.)(?P=c)}-{b}", "xx-z", {"a": "xx", "b": "z"}),
        ("{a}-{b}-{c}", "1-2-3", {"a": "1", "b": "2", "c": "3"}),
        (r"{a:[}]\{}", "}{", {"a": "}{"}),
        (r"x/{n:^\d+$}.txt", "x/12.txt", {"n": "12"}),
        ("X{a:(?i)b}", "XB", {"a": "B"}),
        ("X{a:(?i)b}", "xB", None),
        ("{p:.+}.gz", "a/b\nc.gz", {"p": "a/b\nc"}),
        ("{s}/{s}.txt", "a/a.txt", {"s": "a"}),
        ("{s}/{s}.txt", "a/b.txt", None),
        (r"{s}/{s:\d}", "a/a", None),
        ("{{{s}}}100%", "{a}100%", {"s": "a"}),
        ("plain%s", "plain%s", {}),
    ],
)
def test_match_and_fill(text, path, wildcards):
    pattern = Pattern(text)
    assert pattern.match(path) == wildcards
    assert pickle.loads(pickle.dumps(pattern)).match(path) == wildcards
    if wildcards is not None:
        assert pattern.fill(wildcards) == path
    [found] = Pattern(text).match_all([path])
    assert (found is None) == (wildcards is None)
    if found:
        assert (Pattern(text).fill(found), Pattern(text).wildcards_of(path)) == (path, wildcards)


def test_attributes():
    pattern = Pattern(r"{{a/{s}-{n:\d+}/{s}.bam")
    assert (pattern.names, pattern.prefix, pattern.suffix, pattern.literal_count) == (("s", "n"), "{a/", ".bam", 9)
    with pytest.raises(KeyError, match="n"):
        pattern.fill({"s": "x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(text, "not part of a wildcard") for text in ("a{", "a}", "{}", "{0}", "{a b}", "{a,b}")],
        ("{a:x", "never closed"),
        ("{a:}", "empty regex"),
        ("{a:(}", "bad regex"),
        ("{a:x)(y}", "bad regex"),
        ("{a:x{99999999999999999999}}", "bad regex"),
        ("{a:x}{a:y}", "two different regexes"),
        (r"{a:(.)\1}", "by number"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(ValueError, match=message):
        Pattern(text)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"{}:ab/.\\[]()|*?^$%-1\n", "{a}", "{b:", "(?i)", "(?P<a>"]), max_size=12))
def test_any_text_is_a_pattern_or_a_value_error(pieces):
    text = "".join(pieces)
    assert Pattern(escape(text)).match(text) == {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            pattern = Pattern(text)
        except ValueError:
            return
        assert all(pattern.may_hold_slash(name) in (True, False) for name in pattern.names)
        for path in ("a", "a/b", "1.a", text):
            wildcards = pattern.match(path)
            assert wildcards is None or pattern.fill(wildcards) == path


def test_expand_gives_every_combination_in_order():
    assert expand("{a}{b}", a="xy", b=range(2)) == ["xy0", "xy1"]
    assert expand("{a}{b}", b=[1, 2], a=(letter for letter in "xy")) == ["x1", "y1", "x2", "y2"]
    assert expand([Path("{a}.1"), "{a}{b}", "c"], a={"y", "x"}, b=2.5) == ["x.1", "y.1", "x2.5", "y2.5", "c"]
    assert expand("{pattern}", pattern=Paths(["p", "q"])) == ["p", "q"]
    assert expand("{{x}}{a}", a=Path("{d}")) == ["{x}{d}"]
    assert expand("{a}", a=[]) == expand([], a=[1]) == []


def test_expand_leaves_a_valid_pattern():
    (text,) = expand(r"{{x}}/{a}/{n:\d{3}}", a="{odd}")
    assert text == r"{{x}}/{{odd}}/{n:\d{3}}"
    assert Pattern(text).match("{x}/{odd}/123") == {"n": "123"}


def test_expand_suggests_the_wildcard():
    with pytest.raises(ValueError, match=r"'samples'.*did you mean 'sample'"):
        expand("{sample}.bam", samples=["a"])


def test_expand_refuses_a_value_that_its_regex_does_not_match():
    assert expand(r"{n:\d{3}}.txt", n=["001"]) == ["001.txt"]
    with pytest.raises(ValueError, match=r"got '1' for {n:03d}.*format the values first"):
        expand("{n:03d}.txt", n=[1])
