"""The properties of a multi-node task that have to agree with each other. Mistakes raise ValueError."""

from __future__ import annotations

from typing import Any

PLACEHOLDERS = ("hostfile", "mpirun")
"""Only a task with `nodes` has them. In any other these names are plain text, or wildcards."""


def check_nodes(nodes: int | None, replicas: bool, first: dict[str, Any] | None, local: bool) -> None:
    if nodes is None:
        raise ValueError(f"'{'replicas' if replicas else 'first'}' is about several hosts, so it needs nodes=N")
    if first and "run" in first and not replicas:
        raise ValueError("first: a command of its own needs replicas=True; without that only the first host runs one")
    if local and nodes > 1:
        raise ValueError("only one host is local; to put the first there, write first={'local': True}")
