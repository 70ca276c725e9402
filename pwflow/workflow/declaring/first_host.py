"""The properties of a multi-node task that have to agree with each other. Mistakes raise ValueError."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pwflow.errors import suggest

PLACEHOLDERS = ("hostfile", "mpirun")
"""Only a task with `nodes` has them. In any other these names are plain text, or wildcards."""

_OWN = ("cores", "mem", "gpus", "exclusive", "allow", "deny", "labels", "local", "run")


def read_first(given: dict[str, Any], read: Callable[[str, object], Any]) -> dict[str, Any]:
    """What the first host has in place of the task's own."""
    for name, value in given.items():
        if name not in _OWN:
            raise ValueError(f"it has no key '{name}'{suggest(name, _OWN)}; the keys are {', '.join(_OWN)}")
        if name == "run" and not (isinstance(value, str) and value.strip()):
            raise ValueError(f"run must be a command, not {value!r}")
    return {name: value if name == "run" else read(name, value) for name, value in given.items() if value is not None}


def check_nodes(nodes: int | None, replicas: bool, first: dict[str, Any] | None, local: bool) -> None:
    if nodes is None:
        raise ValueError(f"'{'replicas' if replicas else 'first'}' is about several hosts, so it needs nodes=N")
    if first and "run" in first and not replicas:
        raise ValueError("first: a command of its own needs replicas=True; without that only the first host runs one")
    if local and nodes > 1:
        raise ValueError("only one host is local; to put the first there, write first={'local': True}")
