"""Each Python action has its own process, random streams and loop values, and its project's modules as they are now."""

import os
import py_compile
import subprocess
import sys

import pytest

from pwflow.remote.python.isolation import remove_outdated

SAVE = "import pathlib\ndef save(t, value): pathlib.Path(t.output).write_text(str(value))\n"
OUTPUTS = ("a.out", "b.out", "c.out")


def results(project, *flags, **options):
    project.run("-j1", *flags, *OUTPUTS, **options)
    return [project.read(name) for name in OUTPUTS]


def library(project, text):
    """Returns the environment in which `import tool` finds an installed package."""
    project.write("env/site-packages/tool.py", text)
    return {"PYTHONPATH": str(project.path / "env/site-packages")}


def test_nothing_passes_through_modules_or_logging(project):
    project.write("helper.py", "SEEN = []")
    project.workflow("""
        import helper, logging, string
        @rule("{s}.out")
        def note(t):
            helper.SEEN.append(t.wildcards.s)
            string.digits += t.wildcards.s
            logging.basicConfig(filename=t.output, format="%(message)s")
            logging.error("%s %s", helper.SEEN, string.digits[10:])
    """)
    assert results(project) == ["['a'] a\n", "['b'] b\n", "['c'] c\n"]


@pytest.mark.parametrize(
    ("text", "before", "imports"),
    [
        ("import multiprocessing", "pass", 2),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", "pass", 3),
        ("DEVICE = open('/dev/zero')", "pass", 3),
        ("open('Workflowfile').close()", "pass", 3),
        ("assert os.environ['THREADS'] == '1'", "os.environ['THREADS'] = '1'", 3),
    ],
)
def test_a_library_is_imported_before_the_fork_only_where_that_changes_nothing(project, text, before, imports):
    env = library(project, f"import os, random, threading\nPID, RNG = os.getpid(), random.Random()\n{text}")
    action = f"@rule('{{s}}.out')\ndef a(t):\n {before}\n import tool\n save(t, f'{{tool.PID}} {{tool.RNG.random()}}')"
    project.workflow(SAVE + "import os\n" + action)
    pids, numbers = zip(*map(str.split, results(project, env=env)), strict=True)
    assert (len(set(pids)), len(set(numbers))) == (imports, 3)


def test_an_action_gets_no_library_that_only_another_imports(project):
    project.workflow("""
        import pathlib, sys
        rule("{s}.out", run=lambda t: __import__("tool") and pathlib.Path(t.output).touch())
        rule("{s}.all", ["a.out", "b.out"], lambda t: pathlib.Path(t.output).write_text(str("tool" in sys.modules)))
    """)
    project.run("-j1", "x.all", env=library(project, ""))
    assert project.read("x.all") == "False"


@pytest.mark.parametrize(
    ("made", "distinct"),
    [
        ("RNG = random", 3),
        ("RNG = random.Random(); RNG.random()", 3),
        ("class Own(random.Random): pass\nRNG = Own()", 3),
        ("RNG = random.Random(1)", 1),
        ("RNG = random.Random(); RNG.seed(1)", 1),
        ("RNG = random.Random(); RNG.setstate(random.Random(1).getstate())", 1),
    ],
)
def test_a_generator_repeats_itself_only_if_it_has_a_seed(project, made, distinct):
    project.workflow(f"{SAVE}import random\n{made}\nrule('{{s}}.out', run=lambda t: save(t, RNG.random()))")
    assert len(set(results(project))) == distinct
    project.run("-q", *OUTPUTS)


@pytest.mark.parametrize(
    "text",
    [
        "for s in 'abc':\n @file(s + '.out')\n def a(t): save(t, s)",
        "def name(): return s\ndef a(t): save(t, name())\nfor s in 'abc': file(s + '.out', run=a)",
        "[file(s + '.out', run=lambda t: save(t, s)) for s in 'abc']",
        "def all():\n for s in 'abc': file(s + '.out', run=lambda t: save(t, s))\nall()",
        "for s in 'a': file('a.out', run=lambda t: save(t, s))\n"
        "for s in 'bc': file(s + '.out', run=lambda t: save(t, s))",
        "left = list('abc')\nwhile left:\n s = [left.pop()]\n file(s[0] + '.out', run=lambda t: save(t, *s))",
        "".join(f"s = '{s}'\nfile('{s}.out', run=lambda t: save(t, s))\n" for s in "abc"),
        "for s in 'abc': file(s + '.out', run=lambda t: save(t, name()))\ndef name(): return s",
        "for s in 'abc':\n file(s + '.out', run=lambda t: save(t, below))\n below = s",
        "T = {}\nfor s in 'abc':\n file(s + '.out', run=lambda t: save(t, T[s] + END))\n T[s] = s\nEND = ''",
        "T = None\nfor s in 'abc': file(s + '.out', run=lambda t: save(t, T[s]))\nT = dict(zip('abc', 'abc'))",
        "for s in 'abc':\n @file(s + '.out')\n def a(t, again=True): a(t, False) if again else save(t, s)",
        "for s in 'abc': file(s + '.out', run='printf {params.s} > {output}', params=lambda w: {'s': s})",
        "for s in 'abc': file(s, run=f'printf {s} > {s}'); rule(s + '.{x}', lambda w: s, 'cp {input} {output}')",
    ],
)
def test_tasks_that_are_declared_in_a_loop_get_their_own_values(project, text):
    project.workflow(SAVE + text)
    assert results(project) == ["a", "b", "c"]
    project.run("-q", *OUTPUTS)


def test_a_further_turn_of_the_loop_reruns_no_other(project):
    project.workflow(SAVE + "for s in 'ab': file(s + '.out', run=lambda t: save(t, s))")
    project.run(*OUTPUTS[:2])
    project.edit("'ab'", "'abc'")
    assert project.run(*OUTPUTS).ran == ["c.out"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("C = {}\nfor s in 'abc':\n C['s'] = s\n file(s + '.out', run=lambda t: save(t, C))", "6: this loop changes"),
        ("class C:\n def s(self): return s\nfor s in 'abc': file(s + '.out', run=lambda: C().s())", "5: a method"),
    ],
)
def test_a_loop_value_that_cannot_be_kept_is_refused(project, text, said):
    project.workflow(SAVE + text)
    assert f"Workflowfile:{said}" in project.run(*OUTPUTS, status=2).err


@pytest.mark.parametrize("action", ["save(t, queue.OWN)", "import queue; save(t, queue.OWN)"])
def test_a_module_named_like_one_of_pythons_is_for_the_project_alone(project, action):
    for name in ("random", "bisect", "json", "tempfile", "heapq", "cloudpickle", "ast"):
        project.write(f"{name}.py", "raise SystemExit('ran')")
    project.write("queue.py", "OWN = 'own'")
    pool = "from concurrent.futures import ThreadPoolExecutor as Pool; Pool().submit(int).result()"
    project.workflow(f"{SAVE}import queue\n{pool}\n@rule('{{s}}.out')\ndef a(t):\n {pool}\n {action}")
    assert results(project) == ["own"] * 3


def test_nor_does_it_reach_pwflow_that_is_run_as_a_module(project):
    project.write("json.py", "raise SystemExit('ran')")
    project.write("queue.py", "OWN = 'own'")
    project.workflow("import queue; file('out', run=f'printf {queue.OWN} > out')")
    subprocess.run([sys.executable, "-m", "pwflow"], cwd=project.path, check=True)
    assert project.read("out") == "own"


def edit_unnoticed(path):
    """Caches a module's bytecode, and then changes its value from 1 to 2 as Python would not notice."""
    path.write_text("def value(): return 1\n")
    py_compile.compile(str(path))
    before = path.stat()
    path.write_text("def value(): return 2\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_outdated_bytecode_runs_neither_on_the_master_nor_in_an_action(project):
    edit_unnoticed(project.path / "helper.py")
    project.workflow(
        f"{SAVE}import helper\nV = helper.value()\nrule('{{s}}.out', run=lambda t: save(t, V * helper.value()))"
    )
    assert results(project) == ["4"] * 3


def test_outdated_bytecode_is_removed_for_other_pythons(tmp_path):
    edit_unnoticed(tmp_path / "helper.py")
    edit_unnoticed(tmp_path / "helper2.py")
    assert remove_outdated([str(tmp_path / "helper.py")])
    assert os.listdir(tmp_path / "__pycache__") == [f"helper2.{sys.implementation.cache_tag}.pyc"]
