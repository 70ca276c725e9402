"""The settings of a run, and their defaults."""

from __future__ import annotations

from typing import NamedTuple


class Settings(NamedTuple):
    file: str | None = None
    jobs: int | None = None
    hosts: str | None = None
    retry: int | None = None
    host_failures: int = 2
    failed_target: str = "rename"
    on_failure: str = "wait"
    heartbeat: float = 15.0
    grace: float = 10.0
    connect_timeout: float = 60.0
    launches: int = 32
    file_wait: float = 60.0
    queue: str = "critical"
    limit: tuple[tuple[str, int], ...] = ()
    hash_limit: int = 1 << 20
    pass_env: tuple[str, ...] | None = None
    ask_over: float = 3600.0
    keep_runs: int = 20
    silent: bool = False
    yes: bool = False
