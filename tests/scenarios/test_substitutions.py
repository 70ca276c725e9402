"""A failure inside <(...) or >(...) counts as it would in a pipe."""

import sys

FAILING = [
    "wc -l <(exit 3)",
    "cat <(echo a) <(cd /no/such/folder && echo b || exit 3)",
    "while read line; do :; done < <(echo a; exit 3)",
    'n="$(wc -l < <(exit 3))"',
    "cat <(cat <(exit 3))",
    "seq 3 | tee >(cat > /dev/null; exit 3)",
    "seq 3 > >(case a in a) cat > /dev/null; sleep 0.2 ;; esac; exit 3)",
    "f() { cat <(exit 3); }; f",
    "cat <<-'E' # it's\n\t\"\n\tE\necho $((1<<2)) ${#HOME} $#; cat <(exit 3)",
    "exec cat <(exit 3)",
]
PASSING = {
    "head -1 <(yes)": "y",
    f"head -1 <({sys.executable} -c 'while 1: print(1)' 2> /dev/null)": "1",
    "head -1 <(while :; do echo a; done)": "a",
    "cat <(yes | head -1) <(\n yes n |\n head -1\n)": "y n",
    "cat <(false || echo a)": "a",
    "cat <(echo a; false) || true": "a",
    "if cat <(false); then echo a; fi": "a",
    "set +o pipefail; cat <(echo a; false)": "a",
    "set +e; cat <(echo a; false)": "a",
    "set -u; f() { cat <(echo a); }; export -f f; bash -ec f": "a",
    """echo '<(a)' "<(b) $(echo ">(c)")" \\<\\(d\\) $((1<(2))) $((2>(1))) # <(e)""": "<(a) <(b) >(c) <(d) 1 1",
    "cat <<E; cat <<'F'\n<(a)\nE\n>(b)\nF": "<(a) >(b)",
    "echo a > >(tr a b)": "b",
}


def declare(project, commands, name):
    lines = [f"file('{name}{n}', run={f'exec > {name}{n}; {command}'!r})" for n, command in enumerate(commands)]
    project.workflow("\n".join(lines))
    return [f"{name}{n}" for n in range(len(lines))]


def test_a_failure_fails_the_task_with_its_status(project):
    targets = declare(project, FAILING, "bad")
    run = project.run("-k", *targets, status=2)
    assert {event["task"]: event.get("status") for event in run.events("attempt_ended")} == dict.fromkeys(targets, 3)
    assert "<(...) or >(...)" in run.err
    assert not any((project / target).exists() for target in targets)


def test_a_failure_stops_the_script_and_so_does_a_sigpipe_that_cuts_commands_off(project):
    project.workflow("""
        task("stops", run="cat <(false); touch went-on")
        task("cut", run="cat <(yes | head -1; echo last)")
    """)
    assert len(project.run("-k", "stops", "cut", status=2).events("task_failed")) == 2
    assert not (project / "went-on").exists()


def test_what_is_no_failure_or_no_substitution_passes(project, tmp_path_factory):
    targets, temporary = declare(project, PASSING, "good"), tmp_path_factory.mktemp("temporary")
    project.run("-k", *targets, env={"TMPDIR": str(temporary)})
    assert [" ".join(project.read(target).split()) for target in targets] == list(PASSING.values())
    assert not list(temporary.iterdir())


def test_a_slow_reader_is_waited_for_but_not_what_would_never_end(project):
    project.workflow("""
        file("slow", run="seq 3 | tee >(lines=$(cat); sleep 3; echo $lines > {output}) >(cat) > /dev/null")
        file("daemon", run="sleep 600 > >(cat) & head -1 <(echo a; sleep 600) > {output}")
    """)
    project.run("-j2", "slow", "daemon")
    assert (project.read("slow"), project.read("daemon")) == ("1 2 3\n", "a\n")


def test_a_failure_in_the_setup_of_a_python_action_counts(project):
    project.workflow("""
        task("good", run=lambda: None, setup="source <(echo true)")
        task("bad", run=lambda: None, setup="source <(false)")
    """)
    assert project.run("-k", "good", "bad", status=2).ran == ["good"]
