"""Makes OpenSSH check the host keys of `ProxyJump` hops, to which it passes none of its options.

A login that may jump runs `jump_login.py` first. Any other costs one look at the ssh config for the whole run.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from functools import cache

from pwflow.hosts.ssh_options import split_options


def with_checked_jumps(command: list[str], options: tuple[str, ...], python: str | None) -> list[str]:
    """`command` runs ssh with the user's `options`. `python` is that of the gateway, if it runs on one."""
    if not _may_jump(options):
        return command
    arguments = ["-I", "-S", "-c", _source(), *command]
    return ["sh", "-c", f'exec {python} "$@"', "sh", *arguments] if python else [sys.executable, *arguments]


@cache
def _source() -> str:
    with open(os.path.join(os.path.dirname(__file__), "jump_login.py"), encoding="utf-8") as file:
        return file.read()


@cache
def _may_jump(options: tuple[str, ...]) -> bool:
    """Whether the options or the config mention a jump, for any host."""
    pairs = [(flag, value or "") for flag, value in split_options(options)]
    if any(flag == "-J" or (flag == "-o" and "proxyjump" in value.lower()) for flag, value in pairs):
        return True
    home = os.path.expanduser(f"~{_user()}/.ssh")
    pending = [(value, home) for flag, value in pairs if flag == "-F"]
    pending = pending or [(f"{home}/config", home), ("/etc/ssh/ssh_config", "/etc/ssh")]
    seen = set()
    while pending:
        path, folder = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        try:
            with open(path, errors="surrogateescape") as file:
                text = file.read()
            if re.search(r'(?im)^\s*"?proxyjump\b', text):
                return True
            for line in re.findall(r"(?im)^\s*include[ \t=]+(.*)", text):
                for word in shlex.split(line, comments=True):
                    if "%" in word or "$" in word:
                        return True  # only ssh knows which file that is
                    pending += [(found, folder) for found in glob.glob(os.path.join(folder, os.path.expanduser(word)))]
        except (OSError, ValueError):
            pass  # ssh names such a file, if it matters
    return False


def _user() -> str:
    """ssh finds its config by the account, whatever HOME says."""
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""
