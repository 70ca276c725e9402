"""A user without privileges, who exists only on the namespace hosts. Nothing about this machine is changed."""

from __future__ import annotations

import os
import pwd
import shlex
import stat
import sys
from itertools import count
from pathlib import Path

from tests.checkout import CHECKOUT
from tests.testbed.programs import find_program, find_python38

USER = "pwtester"
_TAKEN = {entry.pw_uid for entry in pwd.getpwall()}
UID = next(number for number in count(2000) if number not in _TAKEN)


def create(folder: Path, home: Path, identity: Path) -> None:
    """Write `account.sh`, which each host runs as it boots."""
    folder.chmod(0o755)
    hand_over(home)
    hand_over(identity)  # ssh minds the mode of a key only if it is the caller's, so root can use it too
    entries = {"passwd": f"{USER}:*:{UID}:{UID}::{home}:/bin/bash\n", "group": f"{USER}:x:{UID}:\n"}
    commands = [["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]]
    for name, entry in entries.items():
        (folder / name).write_text(Path("/etc", name).read_text() + entry)
        commands.append(["mount", "--bind", str(folder / name), f"/etc/{name}"])
    if os.path.exists("/dev/fuse"):  # without udev it is for root alone
        commands.append(["mknod", "-m", "666", "/run/fuse", "c", "10", "229"])
        commands.append(["mount", "--bind", "/run/fuse", "/dev/fuse"])
    needed = [sys.base_prefix, sys.prefix, CHECKOUT, folder, find_python38() or "/"]
    for closed, children in _closed_above([Path(path).resolve() for path in needed]).items():
        commands += _show_only(closed, children)
    (folder / "account.sh").write_text("".join(shlex.join(command) + "\n" for command in commands))


def become(home: Path) -> list[str]:
    """Words that run a command as the user."""
    setpriv = [find_program("setpriv") or "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
    return [*setpriv, "env", f"HOME={home}", f"USER={USER}", f"LOGNAME={USER}"]


def hand_over(path: Path) -> None:
    """Give the user a file, or a folder with all that is in it."""
    for each in (path, *path.rglob("*")):
        os.chown(each, UID, UID, follow_symlinks=False)


def _closed_above(paths: list[Path]) -> dict[Path, set[str]]:
    """The folders that others may not enter, outermost first, each with its entries that lead to these paths."""
    closed: dict[Path, set[str]] = {}
    for path in paths:
        for below in (path, *path.parents):
            if not below.parent.stat().st_mode & stat.S_IXOTH:
                closed.setdefault(below.parent, set()).add(below.name)
    return dict(sorted(closed.items()))


def _show_only(closed: Path, children: set[str]) -> list[list[str]]:
    """Python or the checkout may lie in root's home. On the hosts, an open folder with just those takes its place."""
    stage = Path("/run/stage")
    commands = [["mkdir", "-p", str(stage)], ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", str(stage)]]
    for name in sorted(children):
        commands += [["mkdir", str(stage / name)], ["mount", "--rbind", str(closed / name), str(stage / name)]]
    return [*commands, ["mount", "--move", str(stage), str(closed)]]
