"""Recognises a glob, a wildcard or a shell variable that was written where a path belongs."""

from __future__ import annotations

import os
import re

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_name
from pwflow.remote.finding import glob
from pwflow.workflow.planning.task import FILE, Task

_SIGNS = "*?[{$"


def advice_for(path: str) -> str | None:
    """None for a name that merely holds such a character, as HLA-A*02:01 or x[1] does."""
    if re.match(r"\$(\w+|\{\w+\})/", path):
        return "variables are not filled in; use os.environ, or ~ for the home folder"
    if re.search(r"\{[A-Za-z_][\w.]*(:[^/]*)?\}|\{\}", path):
        return "only a `rule` has wildcards; for one file use an f-string, and for several `expand`"
    if re.search(r"\{[^/{}]*(,|\.\.)[^/{}]*\}", path):
        return "braces are not expanded; list the paths, or use `expand`"
    if re.search(r"(?<![^\W_])\*|\*(?![^\W_])", path) or (re.search(r"[*?\[]", path) and _fits_others(path)):
        return "a glob is not expanded; name the files, with `glob` or `expand`, or make the output a folder"
    return None


def _fits_others(path: str) -> bool:
    try:
        return bool(glob(path))
    except OSError:
        return False


def refuse_patterns(tasks: list[Task]) -> None:
    """No task makes a file of such a name, unless the name comes from an input or the file is there already."""
    text = "".join([key for task in tasks for key in task.makes])
    if not any(sign in text for sign in _SIGNS):
        return
    for task in tasks:
        for key in task.makes if task.role is FILE else ():
            signs = {sign for sign in _SIGNS if sign in key}
            if task.declaration.kind == "rule":  # its own braces are doubled, and so are meant
                signs -= {"{"} - set("".join((task.wildcards or {}).values()))
            inputs = [item for item in task.parts.input if type(item) is str] if task.parts else task.input
            if signs and signs.isdisjoint("".join(inputs)) and not os.path.lexists(key) and (advice := advice_for(key)):
                raise PwflowError(f"this task would make a file called '{show_name(key)}': {advice}", task.place)
