"""A declaration's keyword arguments, and which of them go together. Mistakes raise ValueError."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pwflow.errors import suggest
from pwflow.graph.properties import READERS, read_property
from pwflow.graph.resources import CORE

COMPUTABLE = ("cores", "mem", "gpus", "time", "timeout")
_OF_FILES = ("temp", "keep", "atomic")
_ELSEWHERE = {"threads": "cores", "ncore": "cores", "shell": "run", "protected": "keep", "envmodules": "setup"}
_ELSEWHERE |= {"conda": "software", "singularity": "container", "image": "container"}


class Properties:
    """Those in COMPUTABLE may hold a function of `t` instead."""

    params: Any = None
    needs: Any = ()
    after: Any = ()
    cores: Any = CORE
    mem: Any = 0
    gpus: Any = 0
    time: Any = None
    timeout: Any = None
    uses: tuple[tuple[str, int], ...] = ()
    exclusive = reserve = local = temp = keep = atomic = False
    steal = True
    nodes: int | None = None
    replicas = False
    first: dict[str, Any] | None = None
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    untracked: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    retry: int | None = None
    priority: float = 0
    checkpoint: str | None = None
    env: dict[str, str] | None = None
    setup: str | None = None
    software: Any = None
    container: Any = None
    """These two are False where a task does without the workflow's."""
    caches: tuple[tuple[str, str], ...] = ()
    desc: str | None = None

    def __init__(self, given: Mapping[str, Any], kind: str) -> None:
        for name, value in given.items():
            if name not in READERS:
                hint = suggest(_ELSEWHERE.get(name, name), [*READERS, "input", "output", "run"])
                raise ValueError(f"there is no property '{name}'{hint}")
            if value is not None:
                setattr(self, name, value if name in COMPUTABLE and callable(value) else read_property(name, value))
        if kind == "task":
            for name in _OF_FILES:
                if getattr(self, name):
                    raise ValueError(f"'{name}' is about output files, and a named task has none")
        elif self.args:
            raise ValueError("only a named task takes 'args'")
        if self.nodes or self.replicas or self.first:
            self._check_nodes()
        if self.temp and self.keep:
            raise ValueError("an output cannot be both 'temp' and 'keep'")

    def _check_nodes(self) -> None:
        if self.nodes is None:
            name = "replicas" if self.replicas else "first"
            raise ValueError(f"'{name}' is about several hosts, so it needs nodes=N")
        if self.first and "run" in self.first and not self.replicas:
            raise ValueError(
                "first: a command of its own needs replicas=True; without that only the first host runs one"
            )
        if self.local and self.nodes > 1:
            raise ValueError("only one host is local; to put the first there, write first={'local': True}")

    @property
    def may_copy(self) -> bool:
        return self.atomic and not (self.checkpoint or self.nodes)


DEFAULTS = Properties({}, "file")
