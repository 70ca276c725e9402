"""What a host is sent to start from, in a real Python of the master's version and of another."""

import ast
import subprocess
import sys
from importlib.util import MAGIC_NUMBER

import pytest

from pwflow.remote.wire.payload import MARKER, build_payload, part_asked_for, python_arguments, without_remarks
from tests.checkout import CHECKOUT

# Runs in place of the worker's `main`, once the modules are loaded.
REPORT = """
import os, sys
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and str(args[1]).startswith("<pwflow") and compiled.append(1))
def stop(frame, event, _):
    if event == "call" and frame.f_code.co_name == "main":
        print(len(compiled), sys.stdin.buffer.read().decode(), flush=True)
        os._exit(0)
sys.setprofile(stop)
"""


def test_only_remarks_are_left_out_of_the_sources():
    def meaning(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        return ast.dump(tree), [node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)]

    for path in CHECKOUT.glob("pwflow/remote/**/*.py"):
        assert meaning(without_remarks(path.read_text())) == meaning(path.read_text()), path


def boot(python, payload):
    """The bytes that a worker asks for, and the number of modules that it compiles."""
    arguments = python_arguments("worker", payload)
    arguments[arguments.index("-c") + 1] = f"exec({REPORT!r}, {{}});" + arguments[arguments.index("-c") + 1]
    with subprocess.Popen([python, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        part = part_asked_for(payload, worker.stdout.readline().removesuffix(MARKER))
        compiled, rest = worker.communicate(part + b"greeting")[0].split()
    assert rest == b"greeting"
    return part, int(compiled)


@pytest.fixture(scope="module")
def payload():
    return build_payload()


def test_a_python_like_the_masters_compiles_nothing(payload):
    assert boot(sys.executable, payload) == (payload, 0)


def test_another_python_is_sent_no_bytecode(payload, python38):
    part, compiled = boot(python38, payload)
    assert compiled and len(part) < 0.6 * len(payload)


def test_bytecode_with_another_magic_number_is_not_used(payload):
    assert boot(sys.executable, payload.replace(MAGIC_NUMBER.hex().encode(), b"00000d0a"))[1]
