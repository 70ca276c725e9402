"""Which edits change the fingerprint of a Python action or of a param."""

import array
import collections
import datetime
import json
import os
import re
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path

import pytest

from pwflow.frontends.workflowfile.python import source
from pwflow.frontends.workflowfile.python.fingerprint import Fingerprinter
from tests.checkout import CHECKOUT
from tests.python_actions import load, other_pythons

WORKFLOW = '''
import abc, collections, contextlib, dataclasses, datetime, decimal, enum, fractions, functools, logging, os, re, typing
from os.path import normpath
from pathlib import Path
from random import choice

def file(*outputs, **properties):
    return lambda function: function

THRESHOLD = 30
UNUSED = 1
NAMES = {"ann", "bob", "cy", frozenset({"di", "ed"})}
LENGTHS = {name: len(name) for name in NAMES}
HERE = os.path.dirname(__file__)
REFERENCE = Path(HERE) / "ref.fa"
PATTERN = re.compile("chr[0-9]+")
LOOP = {"size": 1}
LOOP["self"] = [LOOP]
LOG = logging.getLogger("calls")
OTHERS = datetime.date(2020, 1, 2), decimal.Decimal("1.5"), fractions.Fraction(1, 3), collections.Counter("aab")

class Strand(enum.IntFlag):
    PLUS = 1
    MINUS = 2

class Span(typing.NamedTuple):
    start: int
    stop: int = 9

@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Limits:
    depth: int = 10
    tags: list[str] = dataclasses.field(default_factory=list)

class Model(abc.ABC):
    """A model."""
    rate = 0.5
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
    @property
    def fit(self):
        return self.seed * self.rate

MODEL, LIMITS = Model(7), Limits(depth=12)

def even(n):
    return n == 0 or odd(n - 1)

@functools.cache
def odd(n):
    return n != 0 and even(n - 1)

@contextlib.contextmanager
def clean(text, fill="N"):
    yield text.strip(fill)

def unrelated():
    return UNUSED

def make(sample):
    @file("out.txt", mem="8G")
    def action(t, width=4):
        """Count."""
        import lib.util
        # Nothing else matters.
        with clean(sample) as name:
            print(f"{name!r:>{width}} " "and" f" {THRESHOLD=:.2f}{{}}{name:}", u"é", 1e3, b"x", [x for x in NAMES if x])
        class Local:
            found = LENGTHS, REFERENCE, PATTERN, LOOP, LOG, OTHERS
        return even(2), Strand.PLUS, Span(1), LIMITS, MODEL.fit, normpath(HERE), choice, sh, {**t.params, 1: ...}
    return action

action = make("s1")
'''

FILES = {
    "Workflowfile": WORKFLOW,
    "lib/__init__.py": "VERSION = 1",
    "lib/util.py": '"""Tools."""\nimport json, installed\ndef tidy():\n    from . import deep\n    return deep.SCALE',
    "lib/deep.py": "SCALE = 2",
    "lib/spare.py": "SPARE = 3",
    "env/pyvenv.cfg": "",
    "env/lib/installed.py": "RELEASE = 5",
}

_PRINT = """
import json, sys
from pathlib import Path
from pwflow.frontends.workflowfile.python.fingerprint import Fingerprinter
from tests.python_actions import load
path = Path(sys.argv[1], "Workflowfile")
print(json.dumps(Fingerprinter(sys.argv[1]).action(load(path.read_text("utf-8"), path)["action"])))
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")


def fingerprint(root, files):
    write(root, files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(root), str(root / "env/lib"), *sys.path])
        try:
            return Fingerprinter(str(root)).action(load(files["Workflowfile"], root / "Workflowfile")["action"])
        finally:
            for name in files:
                sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)


def changed(tmp_path, files, old, new):
    """The parts that differ after an edit. The project also moves, which must make no difference."""
    files = {"Workflowfile": files} if isinstance(files, str) else files
    edited = {name: text.replace(old, new) for name, text in files.items()}
    assert edited != files
    before, after = fingerprint(tmp_path / "before", files), fingerprint(tmp_path / "after", edited)
    labels = sorted({label for label, _ in before.parts.items() ^ after.parts.items()})
    assert (before.digest != after.digest) == bool(labels)
    return ", ".join(labels)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("even(2)", "even(4)", "its code"),
        (":.2f", ":.3f", "its code"),
        ("1e3", "1000", "its code"),
        ("THRESHOLD = 30", "THRESHOLD = 30.0", "the value THRESHOLD"),
        ("len(name)", "-len(name)", "the value LENGTHS"),
        ('"s1"', '"s2"', "the value sample"),
        ("width=4", "width=5", "the value width"),
        ("ref.fa", "ref2.fa", "the value REFERENCE"),
        ('+")', '+", re.I)', "the value PATTERN"),
        ('"size": 1', '"size": 2', "the value LOOP"),
        ("Model(7)", "Model(8)", "the value MODEL"),
        ("depth=12", "depth=13", "the value LIMITS"),
        ("n != 0", "n > 0", "the function odd"),
        ('fill="N"', 'fill="X"', "the function clean"),
        ("import normpath", "import abspath as normpath", "the function normpath"),
        ("MINUS = 2", "MINUS = 4", "the class Strand"),
        ("stop: int = 9", "stop: int = 8", "the class Span"),
        ("default_factory=list", "default_factory=list, compare=False", "the class Limits"),
        ("rate = 0.5", "rate = 0.6", "the class Model"),
        ("seed * self", "seed + self", "the class Model"),
        ("return deep", "return -deep", "the module lib/util.py"),
        ("SCALE = 2", "SCALE = 3", "the module lib/deep.py"),
        ("SCALE = 2", "SCALE = = 2", "the module lib/deep.py"),
        ("VERSION = 1", "VERSION = 2", "the module lib/__init__.py"),
        ("Nothing else matters.", "Another remark.\n\n", ""),
        ("import abc", "\n\n\nimport abc", ""),
        ("Count.", "Count reads.", ""),
        ('"""A model."""', "", ""),
        ('"""Tools."""', "# Tools.\n", ""),
        ("even(2)", "even(\n(2),\n)", ""),
        ("8G", "16G", ""),
        ("(t, width=4)", "(t: object, width: int = 2 + 2)", ""),
        ("UNUSED = 1", "UNUSED = 2", ""),
        ("return UNUSED", "return 0", ""),
        ("SPARE = 3", "SPARE = 4", ""),
        ("RELEASE = 5", "RELEASE = 6", ""),
    ],
)
def test_an_edit_changes_just_the_part_that_it_should(tmp_path, old, new, part):
    assert changed(tmp_path, FILES, old, new) == part


def test_digests_are_the_same_everywhere_and_in_every_release(tmp_path):
    write(tmp_path, FILES)
    here = fingerprint(tmp_path, FILES)
    assert here.incomparable == []
    pythons = [sys.executable] + [python for version, python in other_pythons().items() if version >= (3, 10)]
    for seed, python in enumerate(pythons):
        env = {**os.environ, "PYTHONHASHSEED": str(seed)}
        printed = subprocess.check_output([python, "-Bc", _PRINT, tmp_path], cwd=CHECKOUT, env=env)
        assert json.loads(printed)[1] == here.parts, python
    # Journals hold these. If they change, everyone's Python actions run again.
    assert here.digest == "44cab81b19731337460866dcd2826ca7"
    values = ["a", 1, 0.5, None, {"k": [True, (b"x",)]}]
    pinned = "633a7d2a4d1237da 5635854c7b127ebe a5a808d12c88a117 0b1fb7e235007d8f ac0aed143779f9d2"
    assert " ".join(map(Fingerprinter("/project").value, values)) == pinned


LAMBDAS = "early, action, late = dict(mem=1, run=lambda t: 10), lambda t: t.x + 20, lambda t: t.x - 20"
CALLABLES = """
import functools
def repeat(times):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(t): return [function(t) for _ in range(times)]
        return wrapper
    return decorate
@repeat(2)
def decorated(t): return "body"
def scale(factor, t): return factor * 3
class Job:
    def __init__(self, size): self.size = size
    def run(self, t): return self.size
    def __call__(self, t): return "called"
action = """


@pytest.mark.parametrize(
    ("text", "old", "new", "part"),
    [
        (LAMBDAS, "mem=1", "mem=1000", ""),
        (LAMBDAS, "t: 10", "t: 11", ""),
        (LAMBDAS, "- 20", "- 21", ""),
        (LAMBDAS, "+ 20", "+ 21", "its code"),
        (CALLABLES + "decorated", "body", "other", "its code"),
        (CALLABLES + "decorated", "repeat(2)", "repeat(3)", "its decorator"),
        (CALLABLES + "functools.partial(scale, 5)", "5", "6", "its arguments"),
        (CALLABLES + "functools.partial(scale, 5)", "* 3", "* 4", "its code"),
        (CALLABLES + "Job(5).run", "5", "6", "its object"),
        (CALLABLES + "Job(5)", "called", "other", "the class Job"),
        ("exec('N = 1\\ndef action(): return N + 2')", "+ 2", "+ 3", "its code"),
        ("exec('N = 1\\ndef action(): return N + 2')", "N = 1", "N = 5", "the value N"),
        ("exec('def action():\\n \"doc\"\\n return 2')", '"doc"', '"other"\\n', ""),
        ("import threading\nV = [threading.Lock(), 1]\naction = lambda: V", "1]", "2]", "the value V"),
        ("def action(): return 1" + " + t" * 400, "return 1", "return 2", "its code"),
    ],
    ids=lambda text: text[-20:],
)
def test_other_forms_of_action(tmp_path, text, old, new, part):
    assert changed(tmp_path, text, old, new) == part


STEPS = """
def helper(): return "helps"
def step(t): return helper(), "steps"
def other(): return "apart"
def declare(mem="8G"):
    return lambda t: helper()
"""


@pytest.mark.parametrize(
    ("workflow", "old", "part"),
    [
        ("from kit.steps import step as action", "apart", "the module kit/steps.py"),
        ("from kit.steps import step as action", '"steps', "its code, the module kit/steps.py"),
        ("from kit.steps import step\naction = lambda: step", "helps", "the module kit/steps.py"),
        ("import kit.steps\naction = lambda: kit.steps.step", "helps", "the module kit/steps.py"),
        ("def action():\n from kit import steps", "helps", "the module kit/steps.py"),
        ("from kit.steps import declare\naction = declare()", "helps", "the function helper"),
        ("from kit.steps import declare\naction = declare()", "8G", ""),
    ],
)
def test_functions_from_project_modules(tmp_path, monkeypatch, workflow, old, part):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"Workflowfile": workflow, "kit/__init__.py": "", "kit/steps.py": STEPS}
    assert changed(tmp_path, files, old, old + "!") == part


@pytest.mark.parametrize("action", ["step", "declare()"])
def test_an_actions_code_counts_even_outside_the_root(tmp_path, monkeypatch, action):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = set()
    for name, text in (("before", STEPS), ("after", STEPS.replace("t: ", "t: not ").replace("steps", ""))):
        write(tmp_path / name, {"steps.py": text})
        monkeypatch.syspath_prepend(tmp_path / name)
        digests.add(fingerprint(tmp_path / "root", {"Workflowfile": f"from steps import *\naction = {action}"}).digest)
        del sys.modules["steps"]
    assert len(digests) == 2


def test_values_that_cannot_be_compared_are_named(tmp_path):
    text = """
    import threading
    LOCK, ROWS, N = threading.Lock(), {1: (x for x in ())}, 1
    action = lambda: (LOCK, ROWS, N)
    """
    assert fingerprint(tmp_path, {"Workflowfile": text}).incomparable == ["LOCK", "ROWS"]


def test_different_values_have_different_digests():
    def values():
        plain = [1, 1.0, True, "1", b"1", None, [1], (1,), {1}, {1: None}, [[1], 2], [[1, 2]], ["a", "b"], ["ab"], 1j]
        ordered = [collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)]
        buffers = [array.array("i", [1]), array.array("i", [2]), array.array("I", [1]), memoryview(b"ab")]
        others = [Path("1"), re.compile("1"), Fraction(1, 2), datetime.date(2020, 1, 1), "\udcff", 10**5000, len, max]
        return plain + ordered + buffers + others + [lambda: 1, lambda: 2, "a".upper, "b".upper, str.upper, str.lower]

    digests = list(map(Fingerprinter("/project").value, values()))
    assert digests == list(map(Fingerprinter("/project").value, values()))
    assert len(set(digests) - {None}) == len(digests)


def test_only_whole_mentions_of_the_root_move_with_it():
    here, there = Fingerprinter("/data/a").value, Fingerprinter("/data/b").value
    assert here(["--ref=/data/a/ref.fa", Path("/data/a")]) == there(["--ref=/data/b/ref.fa", Path("/data/b")])
    assert here("/data/a2/x") != there("/data/b2/x")
    assert here("/mnt/data/a/x") != there("/mnt/data/b/x")


def test_tangled_values_end_in_good_time():
    class Node:
        pass

    value = Fingerprinter("/project").value
    nodes = [Node() for _ in range(40)]
    for node in nodes:
        node.others = list(nodes)
    assert value(nodes[0]) is not None
    for node in nodes:
        node.others = set(nodes)
    assert value(nodes[0]) is None
    deep = []
    for _ in range(10_000):
        deep = [deep]
    assert value(deep) is None
    assert value([threading.Lock()]) is None


def test_pwflows_own_objects_say_what_stands_for_them():
    def declared(name, module="pwflow.frontends.workflowfile.tasks"):
        return type("Task", (), {"__module__": module, "lock": threading.Lock(), "_fingerprint": lambda _: name})()

    value = Fingerprinter("/project").value
    assert value(declared("a")) == value(declared("a")) != value(declared("b"))
    assert value(declared("a", "chemistry")) is None


def test_many_closures_share_the_work(tmp_path, monkeypatch):
    parsed, parse = [], source.parse
    monkeypatch.setattr(source, "parse", lambda text: parsed.append(text) or parse(text))
    text = """
    READS = []
    class Table:
        def __reduce__(self):
            READS.append(1)
            return Table, (list(range(100)),)
    TABLE = Table()
    def make(number, pair):
        return lambda: (TABLE, number, pair)
    """
    names, fingerprinter = load(text, tmp_path / "Workflowfile"), Fingerprinter(str(tmp_path))
    digests = {fingerprinter.action(names["make"](n, (n, names["TABLE"]))).digest for n in range(1000)}
    assert (len(digests), len(parsed), len(names["READS"])) == (1000, 1, 1)


def test_values_are_read_again_on_request(tmp_path):
    names = load("PAIRS = []\ndef make():\n return lambda: PAIRS", tmp_path / "Workflowfile")
    fingerprinter, first = Fingerprinter(str(tmp_path)), names["make"]()
    before = fingerprinter.action(first)
    names["PAIRS"].append(1)
    fingerprinter.forget_values()
    assert fingerprinter.action(first) is before
    assert fingerprinter.action(names["make"]()).digest != before.digest
