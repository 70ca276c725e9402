"""What git says of the project's folder. Outside a repository, or with no git, every answer is empty."""

from __future__ import annotations

import os
import subprocess
from functools import cached_property

from pwflow.config.logins import hide_logins


class Checkout:
    """The git repository around the working folder. git is asked only for what is used."""

    @cached_property
    def project(self) -> str:
        return os.path.basename(os.getcwd())

    @cached_property
    def branch(self) -> str:
        return _git("symbolic-ref", "--quiet", "--short", "HEAD")

    @cached_property
    def remote(self) -> str:
        """The URL of the remote that the branch follows, else of origin, else of the first."""
        names = _git("remote").split()
        followed = _git("config", f"branch.{self.branch}.remote") if names else ""
        name = next((name for name in (followed, "origin", *names) if name in names), None)
        return hide_logins(_git("remote", "get-url", "--", name)) if name else ""

    def describe(self) -> dict[str, object] | None:
        commit = _git("rev-parse", "--verify", "--quiet", "HEAD")
        if not commit:
            return None
        is_modified = bool(_git("status", "--porcelain", "--untracked-files=no"))
        return {"commit": commit, "modified": is_modified, "branch": self.branch, "remote": self.remote}


def _git(*arguments: str) -> str:
    try:
        argv = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else os.fsdecode(done.stdout).strip()
