"""Python actions and params on their way to a real runner, of any version of Python."""

import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import pytest

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.python.packing import Packer
from tests.checkout import CHECKOUT
from tests.python_actions import Runner, load, other_pythons

FUNCTIONS = '''
import contextlib, functools, os.path, re, sys, xml.dom.minidom
from os import environ
from pathlib import Path
from random import random

ROOT, WORD, COUNT = Path("a/b"), re.compile("x+", re.I), 0
é = "é"; first, second, nested = lambda: é, lambda x=2: x, lambda: (lambda: 3, lambda: 4)
long = (lambda x:  # ü
    x +
    1)

def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)
    return wrapper

@doubled
@functools.lru_cache(maxsize=None)
def paths(n: int, *, step: list[int] | None = None) -> int:
    return 1 if n < 2 else paths(n - 1) + paths(n - 2)

@contextlib.contextmanager
def counted():
    global COUNT
    COUNT += 1
    yield

@functools.singledispatch
def flat(x): return [x]

@flat.register(list)
def _(items): return [x for item in items for x in flat(item)]

def counter(zebra, apple):
    def add():
        nonlocal zebra
        zebra += apple
        return """a
  b"""
    def down(n):
        return down(n - 1) if n else zebra
    return add, down

add, down = counter(10, 1)
fourth = nested()[1]

def action():
    class Inner:
        root = ROOT
    with counted():
        assert add() == "a\\n  b" and down(3) == 11 and COUNT == 1
    assert (first(), second(), fourth(), long(1), paths(3)) == ("é", 2, 4, 2, 20)
    assert Inner.root / "c" == Path("a/b/c") and WORD.match("X") and environ is os.environ
    assert xml.dom.minidom.parseString("<a/>") and random is sys.modules["random"].random
    assert flat([1, [2]]) == [1, 2]
    print("functions work")
'''

CLASSES = """
import abc, collections, dataclasses, enum, functools, typing

class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
    def __init__(self): self.__secret = 1
    def secret(self): return self.__secret

@functools.total_ordering
class Square(Shape):
    sides: list[int] = 4
    def __init__(self, side):
        super().__init__()
        self.side = side
    def area(self): return self.side ** 2
    def __lt__(self, other): return self.side < other.side
    @property
    def double(self): return 2 * self.side
    @functools.cached_property
    def triple(self): return 3 * self.side
    @classmethod
    def unit(cls): return cls(1)
    @staticmethod
    def name(): return "square"

@dataclasses.dataclass(frozen=True, order=True)
class Base:
    name: str
    tags: list[str] = dataclasses.field(default_factory=list, compare=False)
    kind: typing.ClassVar[str] = "base"

@dataclasses.dataclass(frozen=True)
class Sample(Base):
    depth: int = 30
    scale: dataclasses.InitVar[int] = 1
    def __post_init__(self, scale): object.__setattr__(self, "depth", self.depth * scale)
    def __repr__(self): return "sample " + self.name

@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: int = 1

class Point(typing.NamedTuple):
    x: int
    y: int = 5
    def total(self): return self.x + self.y

class Span(collections.namedtuple("Span", "start stop")):
    __slots__ = ()
    def __len__(self): return self.stop - self.start

class Strand(str, enum.Enum):
    PLUS = "+"
    FORWARD = "+"
    MINUS = "-"
    def flip(self): return Strand.MINUS if self is Strand.PLUS else Strand.PLUS

class Planet(enum.Enum):
    EARTH = (6, 1)
    def __init__(self, mass, moons): self.moons = moons

class Box(typing.Generic[typing.TypeVar("T")]):
    size = 2

class Refused(Exception): pass

Mode = enum.Flag("Mode", "READ WRITE")
VALUES = Square(3), Sample("s"), Slotted(7), Point(1), Mode.READ | Mode.WRITE
PARAMS = {"strand": Strand.MINUS, "sample": Sample("p")}

def action(t):
    square, sample, slotted, point, mode = VALUES
    assert (square.area(), square.secret(), square.double, square.triple, square.name()) == (9, 1, 6, 9, "square")
    assert square >= Square.unit() and Square.sides == 4 and Shape.__abstractmethods__ == {"area"}
    assert sample == Sample("s", ["x"]) and repr(sample) == "sample s" and Sample("s", scale=2).depth == 60
    assert dataclasses.asdict(sample) == {"name": "s", "tags": [], "depth": 30} and Sample.kind == "base"
    assert Base("a") < Base("b") and len({Base("a"), Base("a")}) == 1 and repr(Base("a")) == "Base(name='a', tags=[])"
    assert slotted == Slotted(7) and Slotted().x == 1
    assert point._replace(x=2).total() == 7 and repr(Point(0)) == "Point(x=0, y=5)" and len(Span(2, 9)) == 7
    assert Strand("+").flip() is t.params.strand and Strand.FORWARD is Strand.PLUS == "+" and Planet.EARTH.moons == 1
    assert isinstance(t.params.sample, Sample) and Mode.READ in mode and Box[int]().size == 2
    assert issubclass(Refused, Exception)
    print("classes work")
"""

UNRESOLVED = """
import dataclasses, functools, sys, threading, typing

UNUSED = threading.Lock()
if sys.version_info < (3, 14):
    Missing = Options = int

@dataclasses.dataclass
class Options:
    depth: Missing = 1
    parent: Options | None = None
    def deeper(self) -> Options: return self.depth + 1

class Point(typing.NamedTuple):
    x: Missing = 3

@functools.lru_cache
def same(x: Missing): return x

def action(t: Missing):
    print(Options().deeper(), Point().x, same(4))
"""

_PACK = """
import sys
from pathlib import Path
from pwflow.frontends.workflowfile.python.packing import Packer
from tests.python_actions import load
names, packer = load(sys.stdin.read(), Path("Workflowfile")), Packer([])
print(*packer.pack(names["action"]), packer.pack_values(names.get("PARAMS", {})))
"""


@pytest.fixture
def runner(tmp_path):
    with Runner(sys.executable, tmp_path) as runner:
        yield runner


@pytest.fixture
def old_runner(tmp_path, python38):
    with Runner(str(python38), tmp_path) as runner:
        yield runner


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Writes a module in the working folder, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)

    def add(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield add
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    ("text", "printed"),
    [(FUNCTIONS, "functions work\n"), (CLASSES, "classes work\n"), (UNRESOLVED, "2 3 4\n")],
    ids="fcu",
)
def test_every_master_is_understood_by_every_host(tmp_path, python38, text, printed):
    pythons = {**other_pythons(), (3, 8): str(python38), sys.version_info[:2]: sys.executable}
    libraries = tmp_path / "libraries"
    libraries.mkdir()
    (libraries / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    env = {**os.environ, "PYTHONPATH": f"{CHECKOUT}:{libraries}"}
    packed = {
        version: subprocess.check_output([python, "-Bc", _PACK], input=text, encoding="utf-8", env=env).split()
        for version, python in pythons.items()
        if version >= (3, 10)
    }
    for host, python in pythons.items():
        for master, (name, data, params) in packed.items():
            with Runner(python, tmp_path) as runner:
                for _ in range(2):
                    runner.start((name, data), params=params)
                    assert (runner.reply(), runner.out) == ({"status": 0}, printed), (master, host, runner.err)


@pytest.mark.parametrize(
    "action",
    ["functools.partial(show, 'made')", "Job('made').run", "Job('made')", "functools.partial(Job, 'made', True)"],
)
def test_any_callable_is_an_action(old_runner, action):
    text = f"""
    import functools
    def show(word, t): print(word)
    class Job:
        def __init__(self, word, now=False):
            self.word = word
            if now: print(word)
        def run(self, t): show(self.word, t)
        __call__ = run
    action = {action}
    """
    assert old_runner.printed(text) == "made"


def test_syntax_that_is_too_new_is_explained(old_runner):
    error = old_runner.run("\n\ndef action(t):\n  match t:\n    case _: pass")["error"]
    for part in ("Workflowfile:3", "too new", "Python {}.{}".format(*sys.version_info), "runs 3.8", "`python:`"):
        assert part in error


def test_code_without_source_needs_the_same_python(runner, old_runner):
    action = eval("lambda: print('ran')", {})
    assert (runner.call(action), runner.out) == ({"status": 0}, "ran\n")
    error = old_runner.call(action)["error"]
    assert "no source" in error and "`python:`" in error


def test_project_modules_are_imported_by_the_host(old_runner, add_module):
    add_module("helpers", "import os\nfrom pwflow.remote.shell import sh\nPID = os.getppid()\ndef pid(): return PID")
    text = "from helpers import pid\naction = lambda: print(pid())"
    assert old_runner.printed(text) == str(old_runner.process.pid)


def test_a_module_that_the_host_lacks_is_named(runner):
    error = runner.run("import yaml\naction = lambda: yaml")["error"]
    assert "No module named 'yaml'" in error and "`python:`" in error


@pytest.mark.parametrize(
    "head",
    [
        "from pwflow.frontends.workflowfile.python.packing import Packer",
        "import pwflow\ndef main() -> 'pwflow.Workflow': pass",
    ],
)
def test_a_module_that_needs_the_master_travels_by_value(runner, add_module, head):
    module = add_module("pipeline", f"{head}\nprint('imported')\nclass C: n = 4\ndef action(): print(C.n)")
    assert (runner.call(module.action), runner.out) == ({"status": 0}, "4\n")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("import threading\nLOCK = threading.Lock()\ndef action(): action, LOCK", 3, "uses LOCK, .*lock"),
        ("LOG = open(OWN)\nLOG.close()\naction = lambda: LOG", 3, "uses LOG, .*open the file inside"),
        ("G = [(x for x in ())]\ndef f(): action, G\ndef action(): f", 2, r"uses G \(through f\), .*generator"),
        ("def make(rows):\n return lambda: rows\naction = make(x for x in ())", 2, "uses rows, "),
        ("class C:\n def run(self): pass\nc = C(); c.rows = (x for x in ()); action = c.run", 0, "uses rows, "),
        ("from pwflow.errors import suggest\naction = lambda: suggest", 2, "the master"),
    ],
)
def test_what_cannot_travel_is_named(tmp_path, text, line, message):
    with pytest.raises(PwflowError, match=message) as caught:
        Packer([]).pack(load(text, tmp_path / "Workflowfile", OWN=__file__)["action"])
    assert caught.value.place == ((str(tmp_path / "Workflowfile"), line) if line else None)


def test_a_param_that_cannot_travel_is_named():
    with pytest.raises(PwflowError, match=r"^params\.guard cannot be sent"):
        Packer([]).pack_values({"fine": Path(), "guard": threading.Lock()})


def test_params_arrive_exactly(old_runner):
    params = {"a": (1, [2.0, {3: None}]), "b": b"\xff", "c": {True}, "d": "\udcff", "e": "x" * 10_000}
    for each in (params, params | {"path": Path("p"), "range": range(3)}):
        assert old_runner.printed("action = lambda t: print(ascii(t.params))", params=each) == ascii(each)


def test_a_function_is_packed_once_and_closures_apart(tmp_path):
    make = load("def make(x):\n return lambda: x", tmp_path / "Workflowfile")["make"]
    packer, one = Packer([]), make(1)
    assert packer.pack(one) is packer.pack(one)
    assert len({packer.pack(make(number))[0] for number in range(50)}) == 50
    assert (packer.library() + packer.pack(one)[1]).isascii()


def test_plain_params_do_not_import_cloudpickle():
    script = "import sys; from pwflow.frontends.workflowfile.python.packing import Packer\n"
    script += "Packer([]).pack_values({'a': (1,)}); print(*sys.modules)"
    assert "cloudpickle" not in subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)


def test_typed_dicts_and_unions_cross_versions(tmp_path, python38):
    text = """
        import typing

        class Row(typing.TypedDict):
            size: int

        KINDS = typing.Optional[int], int | str

        def action(t):
            print(Row(size=1), list(Row.__annotations__), [len(kind.__args__) for kind in KINDS])
    """
    for python in (str(python38), *other_pythons().values()):
        with Runner(python, tmp_path) as runner:
            assert runner.printed(text) == "{'size': 1} ['size'] [2, 2]"
