"""Templates: which braces are placeholders, what they stand for, and which mistakes are caught."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.remote.view import Paths, Values
from tests.checkout import CHECKOUT

VALUES = {
    "input": Paths(["ref.fa", "a 1.fq", "b.fq"], {"ref": [0], "reads": [1, 3]}),
    "output": Paths(["out"]),
    "params": Values(n=3, on=True, none=None, path=Path("p/q"), items=[1, [2.5]], empty=[], deep={"k": "v"}, nul="\0"),
    "cores": 4,
    "sample": "s1",
}


def template(text):
    return Template(text, ("sample", "n"))


@pytest.mark.parametrize(
    ("text", "rendered"),
    [
        ("touch out/1", ["touch", "out/1"]),
        ("\n  cp {input} {output}\n", ["cp", "ref.fa", "a 1.fq", "b.fq", "out"]),
        ("x {input.ref} {input.reads[0]} {input[-1]} {input.ref[0]}", ["x", "ref.fa", "a 1.fq", "b.fq", "ref.fa"]),
        ("x '{input.reads}' -I{input.reads}.z", ["x", "a 1.fq b.fq", "-Ia 1.fq", "b.fq.z"]),
        ("x -t{cores} {sample} {params.n} {params.on} {params.path}", ["x", "-t4", "s1", "3", "True", "p/q"]),
        ("x {params.none} {params.empty} {params.items} {params.deep.k}", ["x", "", "1", "2.5", "v"]),
        ("awk '{print $1} {{print}} {{input}} {{ouput}}'", ["awk", "{print $1} {{print}} {input} {ouput}"]),
        ("""x '{"a":{"b":{cores}}}'""", ["x", '{"a":{"b":4}}']),
        ("sort {input} > {output}", "sort ref.fa 'a 1.fq' b.fq > out"),
        ("echo ${input} ${{input}} ${x:-{ouput}} {a,b} {}", "echo ${input} ${input} ${x:-{ouput}} {a,b} {}"),
        ("echo {1..{cores}} \\{input} # {input}", "echo {1..4} \\{input} # {input}"),
    ],
)
def test_render(text, rendered):
    template(text).check(VALUES)
    assert template(text).render(VALUES) == rendered


@pytest.mark.parametrize(
    "text",
    [
        *["", "true", "'echo' a", "cd a", "time x", "X=1 x", "X={sample} x", "%1", "{params.empty}", "{params.none} a"],
        *["x ~", "x *", "x a\nx b", "x $a", 'x "$a"', "x \\a", "x #a", "x {a,b}", "x a;", "x 'a", "! x", "x [a]"],
    ],
)
def test_what_needs_a_shell(text):
    assert isinstance(template(text).render(VALUES), str)


def test_uses_leaves_out_what_is_not_filled_in():
    assert template("x {input.ref} '{sample}' ${cores} {{task}} # {output}").uses == {"input", "sample"}
    assert template("cat <<E\n{output}\nE").uses == {"output"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x {ouput}", "did you mean {output}?"),
        ("x {ouput[0]}", "did you mean {output[0]}?"),
        ("x '{inptu.ref}'", "did you mean {input.ref}?"),
        ("x ${a} {samples}", "write {{samples}}"),
        ("x {Input}", "did you mean {input}?"),
        ("cat <<{sample}\nx", "{sample} cannot be filled in safely"),
        ("echo ${a{sample}}", "variable's name"),
        ("""echo "${a:-'{sample}'}" """, "single quotes"),
        ("cat <<A\n$(cat <<B\n{sample}\nB\n)\nA", "inside another"),
        ("cat <<A\n${x#`y {sample}`}\nA", "in backticks"),
        ("echo it's {sample}", "never closed"),
        ("echo $(x {sample}", "never closed"),
        ("echo {sample} " + "$(" * 2000, "nested too deeply"),
        ("echo \0", "NUL"),
        ("sort a \\ \n  > b", "has spaces after its"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_mistakes_in_the_text(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        template(text)


def test_short_names_and_distant_words_are_no_near_misses():
    assert template("x '{m} {outputted} {in}'").render({}) == ["x", "{m} {outputted} {in}"]


@pytest.mark.parametrize("method", ["check", "render", "show"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x {input.raeds}", "did you mean 'reads'?"),
        ("x {output.nope} | y", "no named parts"),
        ("x {input[7]}", "the last is [2]"),
        ("x {params.pth}", "did you mean 'path'?"),
        ("x {params}", "as in {params.n}"),
        ("x {sample[0]}", "only a list"),
        ("x {params[0]}", "as in {params.n}"),
        ("x {sample:03d}", "'s1' does not fit the format"),
        ("x {params.nul}", "NUL"),
        ("x {checkpoint}", "no value"),
        ("x > {input}", "takes one file"),
        ("x < {params.empty}", "stands for 0"),
        *[
            (text.replace("@", "{sample}"), "must be an integer")
            for text in ("x $((@))", '(("@"))', "x $[@]", "x ${a:@}", "x ${a[@]}", "a[@]=1", "a=([@]=1)")
        ],
        ("[[ {sample} -gt 1 ]]", "must be an integer"),
        ("[[ 1 -eq '{sample}' ]]", "must be an integer"),
    ],
)
def test_mistakes_in_the_values(text, message, method):
    made = template(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(made, method)(VALUES)


def test_a_plain_command_imports_little():
    code = (
        "import sys; from pwflow.frontends.workflowfile.commands.command import Template;"
        "Template('cp {input} b').render({'input': 'a'}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=CHECKOUT, text=True).split()
    assert not {"shlex", "dataclasses", "difflib", "pwflow.frontends.workflowfile.commands.shell_syntax"} & set(loaded)


@pytest.mark.parametrize("value", [lambda w: w.s, [len]])
def test_a_function_is_no_value(value):
    with pytest.raises(ValueError, match="make `params` itself the function"):
        template("echo {params.x}").check({"params": {"x": value}})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x {wildcards.sample} {wildcards[sample]} {threads} {resources.mem_mb}", ["s1", "s1", "4", "100"]),
        ("x {output:q} {input.reads:q} {input[ref]} {params[n]}", ["out", "a 1.fq", "b.fq", "ref.fa", "3"]),
        (
            "x {n:03d} {n:04} {params.n:.2f} {sample:>4} {params.items:.1f}",
            ["007", "0007", "3.00", "  s1", "1.0", "2.5"],
        ),
        ("x '{{threads}} {{n:03d}} {{other}} {n:1} {n:x}'", ["{threads} {n:03d} {{other}} {n:1} {n:x}"]),
    ],
)
def test_snakemakes_spellings_and_formats_are_filled_in(text, words):
    assert template(text).render(VALUES | {"n": "7", "mem_mb": 100}) == ["x", *words]


def test_a_wildcard_keeps_a_name_that_snakemake_has_a_use_for():
    assert Template("x {threads}").render({"cores": 4}) == ["x", "4"]
    assert Template("x {threads}", ("threads",)).render({"cores": 4, "threads": "8"}) == ["x", "8"]


def refuse_unfilled(text):
    template(text).refuse_unfilled(("sample", "n"), lambda: {"batch", "d", "name"})


@pytest.mark.parametrize(
    "spelling",
    [
        *["{log}", "{log[0]}", "{config[x]}", "{rule}", "{resources.disk_mb}", "{wildcards}", "{wildcards.other}"],
        *["{batch}", "{batch:03d}", "{input!r}", "{input[0:2]}", "{cores*2}", "{sample.upper()}", "{ sample }"],
        r"{sample:\w+}",
    ],
)
@pytest.mark.parametrize("text", ["x a/@.txt", "x '@'", 'x "\\t@"', "cat <<E\n@\nE", "x '@' | awk 1", "awk -v a=@ 1"])
def test_what_is_meant_as_a_placeholder_but_is_none_is_refused(text, spelling):
    with pytest.raises(ValueError, match=re.escape(spelling + " is no placeholder")):
        refuse_unfilled(text.replace("@", spelling))


@pytest.mark.parametrize("text", ["x {other}", 'x "{other}"', "python -c 'print(\"{batch}\")'", "x 2> {log}"])
def test_the_place_decides_how_much_evidence_a_refusal_takes(text):
    with pytest.raises(ValueError, match="is no placeholder"):
        refuse_unfilled(text)


@pytest.mark.parametrize(
    "text",
    [
        "awk '{print} {next} {n++} {batch = $1} {sample[$1]++} { exit }' {input}; awk \"{print}\"",
        "sed '/a/{d}' | jq '{name} | {n:1} | {sample: .a}' | grep -E 'a{3}'",
        """echo '{"batch": {"n": 1}}' '{other}' ${batch} ${a:-${name}} {a,b} {1..3} {} \\{batch} {{batch}} # {log}""",
        "python -c \"for batch in 'ab': print(f'{batch} {len(batch)} {other}')\"",
        "python3 - <<E\nlog = 1\nprint(f'{log}')\nE",
        "perl -e 'print $h{name}, $r->{batch}, @{name}'",
        r"""echo "\begin{tabular}{ll} \mathrm{log}" """,
        "curl -w %{http_code}; git log HEAD^{commit} @{u}; exec {fd}>lock; { true; }",
        "ls | xargs -I{f} cp {f} b; find -exec x {} +; parallel x {1} {.} ::: a",
        "cutadapt -g file:a.fa -o {name}.fq {input}",
        "cat <<'E'\n{batch}\nE",
    ],
)
def test_the_braces_of_other_languages_stay(text):
    refuse_unfilled(text)
    assert template(text).uses <= {"input"}
