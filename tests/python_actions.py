"""Helpers for the tests of Python actions: load a Workflowfile's text, and talk to a real runner."""

from __future__ import annotations

import functools
import json
import linecache
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from pwflow.frontends.workflowfile.python.packing import Packer
from pwflow.remote.shell import sh
from tests.checkout import CHECKOUT

# Like the worker, it gives the runner a `pwflow` that holds only `remote`. -I -S hides all installed packages.
_START = """
import os, sys, types
os.dup2(int(sys.argv[2]), 3)
package = sys.modules["pwflow"] = types.ModuleType("pwflow")
remote = sys.modules["pwflow.remote"] = types.ModuleType("pwflow.remote")
package.__path__, remote.__path__ = [], [os.path.join(sys.argv[1], "pwflow", "remote")]
from pwflow.remote.shell import sh
package.sh = sh
from pwflow.remote.python.runner import main
if sys.argv[2] != "3":
    os.close(int(sys.argv[2]))
main()
"""


def load(text: str, path: Path, **names: object) -> dict[str, Any]:
    """Run a Workflowfile that exists only in linecache, and return its globals."""
    text = textwrap.dedent(text).removeprefix("\n")
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    namespace = {"__name__": "__workflow__", "__file__": str(path), "sh": sh, **names}
    exec(compile(text, str(path), "exec", dont_inherit=True), namespace)
    return namespace


@functools.cache
def other_pythons() -> dict[tuple[int, int], str]:
    """One working interpreter of each other version, from PWFLOW_TEST_PYTHONS, PATH and pyenv."""
    candidates = os.environ.get("PWFLOW_TEST_PYTHONS", "").split(os.pathsep)
    candidates += map(str, sorted(Path.home().glob(".pyenv/versions/3.*/bin/python")))
    candidates += [shutil.which(f"python3.{minor}") or "" for minor in range(8, 16)]
    found: dict[tuple[int, int], str] = {}
    for python in filter(None, candidates):
        asked = subprocess.run([python, "-ISc", "import sys; print(sys.version_info[1])"], capture_output=True)
        if asked.returncode == 0 and 8 <= int(asked.stdout) != sys.version_info[1]:
            found.setdefault((3, int(asked.stdout)), python)
    return found


class Runner:
    """A runner process in `folder`. After a call, `out` and `err` hold what that call printed."""

    def __init__(self, python: str, folder: Path) -> None:
        self.folder = folder
        self.packer = Packer(["."])
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [python, "-I", "-S", "-B", "-c", _START, CHECKOUT, str(theirs.fileno())],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._replies = self.socket.makefile("rb")
        self._sent: set[str] = set()
        self.out = self.err = ""
        self.send(op="library", data=self.packer.library())

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *error: object) -> None:
        self.hang_up()
        self.process.kill()
        self.process.__exit__(None, None, None)

    def hang_up(self) -> None:
        self._replies.close()
        self.socket.close()

    def send(self, **message: object) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def start(self, packed: tuple[str, str], env: dict[str, str] | None = None, **view: object) -> None:
        if packed[0] not in self._sent:
            self._sent.add(packed[0])
            self.send(op="action", id=packed[0], data=packed[1])
        plain = {"name": "job", "input": [], "input_spans": {}, "output": ["out"], "output_spans": {}, "wildcards": {}}
        plain |= {"params": None, "args": {}, "input_bytes": 0, "attempt": 1, "cores": 1, "mem_mb": None}
        self.send(
            op="call",
            action=packed[0],
            env=env or {},
            view=plain | {"host": "here", "checkpoint": None, "log": None, "scratch": None} | view,
        )

    def reply(self) -> dict[str, Any] | None:
        line = self._replies.readline()
        self.out, self.err = _drain(self.process.stdout), _drain(self.process.stderr)
        self.whole_reply = reply = json.loads(line) if line else None
        return reply and {key: value for key, value in reply.items() if key in ("status", "error", "memory")}

    def call(self, action: Any, params: dict[str, Any] | None = None, **details: Any) -> Any:
        self.start(self.packer.pack(action), params=params and self.packer.pack_values(params), **details)
        return self.reply()

    def run(self, text: str, **details: Any) -> Any:
        """Call the `action` of a Workflowfile."""
        self.packer = Packer(["."])
        return self.call(load(text, self.folder / "Workflowfile")["action"], **details)

    def printed(self, text: str, **details: Any) -> str:
        assert self.run(text, **details) == {"status": 0}, self.err
        return self.out.removesuffix("\n")

    def printed_twice(self, text: str) -> list[str]:
        """By two attempts of one packed action. Packing it anew need not give the same bytes."""
        action = load(text, self.folder / "Workflowfile")["action"]
        printed = []
        for _ in range(2):
            assert self.call(action) == {"status": 0}, self.err
            printed.append(self.out.removesuffix("\n"))
        return printed


def _drain(pipe: Any) -> str:
    os.set_blocking(pipe.fileno(), False)
    return os.fsdecode(pipe.raw.readall() or b"")
