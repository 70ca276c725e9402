"""YAML as people save it, and the limits on it."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pwflow.config.yamlfile import MAX_BYTES, load_yaml, parse_yaml
from pwflow.errors import PwflowError

TEXT = "# é\nhosts:\n  - name: a\n    cores: 4\n"


@pytest.fixture(params=["libyaml", "pure Python"])
def load(request, tmp_path, monkeypatch):
    if request.param == "pure Python":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)

    def load(content):
        (tmp_path / "f.yml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_yaml(str(tmp_path / "f.yml"))

    return load


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", " \t\n")),
        TEXT.replace("  ", "\t"),
        TEXT.replace("\n  ", "\n\t"),
        TEXT.replace(": ", ":\t"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("4", '"4"') + "\n\n---\n\x1a",
    ],
)
def test_ways_of_saving_give_the_same_values_and_lines(load, content):
    root = load(content)
    assert root.plain() == {"hosts": [{"name": "a", "cores": "4"}]}
    assert root.value["hosts"].value[0].value["cores"].place[1] == 4


def test_one_section_may_be_indented_with_tabs_and_another_with_spaces(load):
    assert load("a:\n    b: 1\nc:\n\t- d:\n\t\t- 2").plain() == {"a": {"b": "1"}, "c": [{"d": ["2"]}]}


def test_scalars_stay_as_written(load):
    assert load("[010, 1e3, no, 1:30, 2024-01-01, 'null', ~]").plain() == [
        *("010", "1e3", "no", "1:30", "2024-01-01", "null"),
        None,
    ]


def test_a_blank_that_is_part_of_a_value_is_kept(load):
    text = "sep:\t'\t'\nunit:\xa0\"5\xa0mg\"\nwho:\u3000山田\u3000太郎\nsaid:\tit's\t# it's so"
    assert load(text).plain() == {"sep": "\t", "unit": "5\xa0mg", "who": "山田\u3000太郎", "said": "it's"}


def test_typographic_quotes_are_not_taken_for_part_of_a_value(load):
    assert load("a: '\u201cx\u201d'\nb: the \u201cx\u201d").plain() == {"a": "\u201cx\u201d", "b": "the \u201cx\u201d"}
    with pytest.raises(PwflowError, match=r"f\.yml:2: this value is in typographic quotes"):
        load("a: 1\nref: \u201cx.fa\u201d")


def test_aliases_and_merges(load):
    assert load("- &a {x: 1, y: 2}\n- {y: 3, <<: *a}\n- *a").plain()[1:] == [{"x": "1", "y": "3"}, {"x": "1", "y": "2"}]


def test_keys_are_known_in_any_case_and_near_misses_are_suggested(load):
    assert list(load("Keep-Runs: 1").fields(["keep_runs"], "setting")) == ["keep_runs"]
    with pytest.raises(PwflowError, match=r"f.yml:2: unknown setting 'kep_runs' \(did you mean 'keep_runs'\?\)"):
        load("\nkep_runs:\n  1").fields(["keep_runs"], "setting")
    with pytest.raises(PwflowError, match=r":2: 'A' is given twice, here and on line 1"):
        load("a: 1\nA: 2").fields(["a"], "setting")


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
TOWER = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        pytest.param(*case, id=case[2])
        for case in [
            ("a: 1\nb: 2\na: 3", 3, "twice, here and on line 1"),
            ("a: 1\nb: 'open\nc: 2\n", 2, "not valid YAML"),
            ("a: 1\nb: [n[1-2]]", 2, "put quotes round"),
            ("a: 1\n---\nb: 2", 3, "second YAML document"),
            ("a: &a [*a]", 1, "no finished anchor"),
            ("[a]: 1", 1, "a key must be a single value"),
            ("a:\n    b:\n\tc: 1", 3, "how wide a tab is"),
            ("- a:\n\tb: 1", 2, "depends on how wide a tab is"),
            (b"a: 1\nb: caf\xe9", 2, "not UTF-8"),
            (b"\x7fELF\0\0", 1, "not a text file"),
            ("[" * 100_000, 1, "limit of 32 levels"),
            (TOWER, 33, "deeper than the limit"),
            (BOMB, 7, "aliases expand to more than the limit of 8 MiB"),
            ("#" * (MAX_BYTES + 1), 0, "larger than the limit of 8 MiB"),
        ]
    ],
)
def test_a_refusal_names_the_line_and_the_cause(load, content, line, cause):
    with pytest.raises(PwflowError, match=cause) as caught:
        load(content)
    assert caught.value.place[1] == line


WORDS = st.text("ab01 :#-'é", min_size=1)
VALUES = st.recursive(WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3))


@given(VALUES, st.booleans())
def test_what_pyyaml_writes_is_read_back(value, flow):
    assert parse_yaml(yaml.safe_dump(value, default_flow_style=flow), "f").plain() == value
