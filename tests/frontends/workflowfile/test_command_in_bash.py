"""The safety rule, against real bash: a value arrives as exactly its text, and nothing in it is executed."""

import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pwflow.frontends.workflowfile.commands.command import Template

# `p` prints each of its arguments and a NUL, so that the number of words shows.
PRELUDE = "p() { for a; do printf '%s\\0' \"$a\"; done; }; x=X; unset u\n"

# In a command § is the placeholder, and in what it should print, the value.
CONTEXTS = [
    ("p §", "§\0"),
    ("p a§b --k=§ §§ $x§ §#", "a§b\0--k=§\0§§\0X§\0§#\0"),
    ('p \'§\' \'a\\§\' "§" "$x§" "\\§" "it\'s §" $"§"', "§\0a\\§\0§\0X§\0\\§\0it's §\0§\0"),
    ("p $'§\\t' $'\\'§' $'\\x9§' $'\\§'", "§\t\0'§\0\t§\0\\§\0"),
    ('v=§; export w=a:§; p "$v" "$w"', "§\0a:§\0"),
    ('a=(§ # it\'s\n"§"); p "${a[@]}"', "§\0§\0"),
    ("p §>&1 {a,§}. ~§.", "§\0a.\0§.\0~§.\0"),
    ("""p "$(printf %s § '§' "§" .)" """, "§§§.\0"),
    ("""p "$(printf %s "$(printf %s "§.")")" """, "§.\0"),
    ('v=`printf %s § \'§\' "§" .`; p "$v" "`printf %s \\"§\\" .`"', "§§§.\0§.\0"),
    ('v=`w=\\`printf %s §.\\`; printf %s "$w" # it\'s`; p "$v"', "§.\0"),
    ('p "`printf %s §\\\\`"', "§\\\0"),
    ("cat <(p § '§')", "§\0§\0"),
    ('p ${u:-§} "${u:-§}" "${u:-"a§"}" ${u:-\'§\'} "${x/X/§}" "${x:+${u:-§}}"', "§\0§\0a§\0§\0§\0§\0"),
    ('v=a§; p "${v%§}"', "a\0"),
    ("p $((1 << 2)) $(($(printf %s § | wc -c) * 0)) §", "4\0000\0§\0"),
    ("((p §); p '§')", "§\0§\0"),
    ("cat <<< §", "§\n"),
    ('cat <<EOF\n§\nit\'s "§" $x§ \\§\nEOF\np §', '§\nit\'s "§" X§ \\§\n§\0'),
    ("cat <<'EOF'\n§\n$x \\\nE§F\nEOF\np §", "§\n$x \\\nE§F\n§\0"),
    ("cat <<-EOF; cat <<-\\B\n\t§\\\n\ta\n\tEOF\n\t§\n\tB\np '§'", "§\ta\n§\n§\0"),
    ("cat <<EOF\n$(printf %s § \"§\" .) `printf %s '§.'` ${u:-§}\nEOF", "§§. §. §\n"),
    ('p "$(cat <<\'EOF\'\n§)\n.\nEOF\n)" "$(cat <<EOF\n§.\nEOF\n)" §', "§)\n.\0§.\0§\0"),
    ("cat <<EOF\nit's\nEOF\np §", "it's\n§\0"),
    ("# it's §\np § # \"§\np a#'§' $# ${#x} §", "§\0a#§\0000\0001\0§\0"),
    ("""p "$(case § in a) ;; (b|esac) ;; §) printf %s § .;; esac)" §""", "§.\0§\0"),
    ("""p "$(f() { case a in a) printf %s §.; esac; }; f)" "$(echo case) §" """, "§.\0case §\0"),
    ("[[ § == § && a§ =~ ^(#|a)§$ ]] && p §", "§\0"),
    ('for v in § "§"; do p "$v"; done', "§\0§\0"),
    ("p \\\n § \\' §", "§\0'\0§\0"),
]
HOSTILE = [
    *" \t\n\r'\"$`\\{}()[]*?!~#&|;<>=,-%/2é\x01\x7f\udcff\udcc3",
    *["$(touch hit)", "`touch hit`", "; touch hit", "\nEOF\n", "EOF", "EOF)", "O", "\nB\n", "\\\n", "if", "$x", "{n}"],
]
hostile = st.lists(st.sampled_from(HOSTILE), max_size=6).map("".join)


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bash")
    (folder / "for-globs").touch()

    def run(script, locale="C.UTF-8"):
        command = ["bash", "-e", "-o", "pipefail", "-c", PRELUDE + script]
        env = {"PATH": os.environ["PATH"], "LC_ALL": locale}
        done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        assert os.listdir(folder) == ["for-globs"], script
        assert (done.returncode, done.stderr) == (0, b""), script
        return os.fsdecode(done.stdout)

    return run


def script(text, value):
    return Template(text.replace("§", "{params.v}"), ()).script({"params": {"v": value}})


@pytest.mark.parametrize(("text", "printed"), CONTEXTS, ids=range(len(CONTEXTS)))
def test_each_context(bash, text, printed):
    for value in ("", "plain", "2", "EOF", "\ta,b", "".join(HOSTILE), "".join(reversed(HOSTILE))):
        assert bash(script(text, value)) == printed.replace("§", value)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(CONTEXTS), min_size=1, max_size=3), hostile, st.sampled_from(["C", "C.UTF-8"]))
def test_any_value_in_any_contexts(bash, contexts, value, locale):
    text = "\n".join(text for text, _ in contexts)
    assert bash(script(text, value), locale) == "".join(printed for _, printed in contexts).replace("§", value)


@pytest.mark.parametrize(
    ("text", "value", "words"),
    [
        ("p § a§z '§' \"§\" ${u:-§}", ["1 2", "3"], ["1 2", "3", "a1 2", "3z", "1 2 3", "1 2 3", "1 2", "3"]),
        ('v=§; declare w=§; a=(§); p "$v" "$w" ${#a[@]}', ["a", "touch"], ["a touch", "a touch", "2"]),
        ('p "$(cat <<< §)"', ["a", "b"], ["a b"]),
        ('p § "§" §#a 2§>&1', [], ["", "#a", "2"]),
        ("p $((1-§)) $((§*2)) ${x:§} {§..0}", -1, ["2", "-2", "X", "-1", "0"]),
        ("a[§]=b; for ((i = 0; i < §; i++)); do [[ § -gt $i ]]; p ${a[§]}; done", 2, ["b", "b"]),
        ("§ 2>/dev/null || p $?", "if", ["127"]),
        ("§ 2>/dev/null || p $?", "v=1", ["127"]),
    ],
)
def test_lists_numbers_and_first_words(bash, text, value, words):
    assert bash(script(text, value)).split("\0")[:-1] == words


def test_values_go_along_with_an_exported_function(bash):
    assert bash(script('f() { p § "§"; }; export -f f p; bash -c f', "it's $x\n")) == "it's $x\n\0" * 2


PIECES = [*"a=%:,+@^-é\xa0 \t", "''", "'a \"$x\\\n'", '"\' *!#"', "{n}", "{input}", "'{input}'", '"{n}"', "{input}{n}"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=8), hostile, st.lists(hostile, max_size=3))
def test_a_simple_command_has_the_arguments_that_bash_would_pass(bash, pieces, word, words):
    template, values = Template("p " + "".join(pieces), ("n",)), {"n": word, "input": words}
    argv = template.render(values)
    assert isinstance(argv, list)
    assert argv[1:] == bash(template.show(values)).split("\0")[:-1]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(PIECES), max_size=6), hostile, st.lists(hostile, max_size=3))
def test_a_redirected_command_has_the_arguments_and_the_file_that_bash_would_use(bash, pieces, word, words):
    text, values = "p " + "".join(pieces), {"n": word, "input": words}
    argv, path = Template(text + " > 'a b'{n}", ("n",)).redirected(values) or (None, "a b" + word)
    assert path == "a b" + word
    if argv:
        assert argv[1:] == bash(Template(text, ("n",)).show(values)).split("\0")[:-1]


@pytest.mark.parametrize(
    "text",
    ["p 2> f", "p >> f", "p >& f", "p >| f", "p > f a", "p > f > g", "p 'a > b'", "p\n> f", "p >\nf", "> f", "p > ~/f"]
    + ["p > *", "p | q > f", "v=1 p > f", "cd a > f", "echo a > f", "p # > f", "p > {input}"],
)
def test_any_other_redirection_is_left_to_bash(text):
    assert Template(text).redirected({"input": ["a", "b"]}) is None


def test_nothing_that_bash_runs_by_itself_is_simple(bash):
    for name in bash("compgen -b -k").split():
        assert isinstance(Template(f"{name} a", ()).render({}), str), name


SYNTAX = [
    *" \n\t'\"`\\$(){}[]#;|&<>=!aE",
    *["{n}", "{input[0]}", "$(", "$((", "))", "${", "${a:-", "$'"],
    *["<<E", "<<-'E'", "\nE\n", "case ", " in ", ";;", "[[ "],
]


paths = st.lists(st.sampled_from(["a", "b/c", "2", "-", "a b", "é"]), max_size=2).map(tuple)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*SYNTAX, *[" {n} ", " {input} ", " > {output} "] * 8]), max_size=6), paths, paths)
@example([" {input} ", " > {output} ", "{", "\n"], ("a", "b/c"), ("2",))
def test_the_quick_way_to_show_a_command_agrees_with_the_full_one(pieces, input, output):
    try:
        template = Template("p " + "".join(pieces), ("n",))
    except ValueError:
        return
    if shown := template.show_plain(input, output, {"n": "x"}):
        values = {"n": "x", "input": input, "output": output}
        template.check(values)
        assert shown == template.show(values)


def test_a_rules_usual_command_is_shown_the_quick_way():
    assert Template("p {input} > {output} {\n").show_plain(("a", "b/c"), ("2",), {}) == "p a b/c > 2 {"


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(SYNTAX), max_size=16))
def test_any_text_is_a_template_or_a_value_error(pieces):
    values = {"n": "1", "input": ["2"]}
    try:
        template = Template("".join(pieces), ("n",))
    except ValueError:
        return
    values = {name: values[name] for name in template.uses}
    template.check(values)
    assert "\0" not in "".join([*template.render(values), template.show(values), *template.programs()])
