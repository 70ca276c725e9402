"""The action of a Python `script`: it runs the file as `python` would, with `t` bound."""

from __future__ import annotations

import os
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.view import TaskView


class PythonScript:
    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, t: TaskView) -> None:
        from pwflow.remote.finding import glob, match
        from pwflow.remote.patterns import expand
        from pwflow.remote.shell import sh

        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__file__=os.path.abspath(self.path), t=t, sh=sh, glob=glob, match=match, expand=expand)
        sys.argv = [self.path]
        sys.path.insert(0, os.path.dirname(os.path.realpath(self.path)))
        with open(self.path, "rb") as file:
            code = compile(file.read(), self.path, "exec", dont_inherit=True)
        exec(code, vars(main))
