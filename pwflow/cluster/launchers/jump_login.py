"""Becomes the ssh command in its arguments, with each jump spelled as a ProxyCommand that checks the hop's key.

It runs as `python -c`, also on gateways, so it keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys

_FORCED = ["StrictHostKeyChecking=yes", "NoHostAuthenticationForLocalhost=no"]
_WITH_VALUE = "BbcDEeFIiJLlmOoPpQRSWw"
_MOST_HOPS = 8


def _with_checked_jumps(options: list[str], host: str, hops_left: int) -> list[str]:
    """The options for `host`, with a ProxyCommand in place of its jump. ssh itself says whether it has one."""
    asked = subprocess.run(["ssh", "-G", *options, "--", host], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if asked.returncode:
        sys.exit(255)
    lines = os.fsdecode(asked.stdout).splitlines()
    jump = next((line.split(" ", 1)[1] for line in lines if line.startswith("proxyjump ")), "none")
    if jump == "none":
        return options
    if not hops_left:
        print(f"the way to {host} has more than {_MOST_HOPS} jumps, or goes in a circle", file=sys.stderr)
        sys.exit(255)
    kept, hop_options = [], []
    words = iter(options)
    for flag in words:
        option = [flag, next(words)] if flag[1] in _WITH_VALUE else [flag]
        kept += [] if flag == "-J" else option
        hop_options += option if flag == "-F" else []
    earlier, _, last = jump.rpartition(",")
    hop_options += ["-J", earlier] if earlier else []
    hop_options += [word for setting in _FORCED for word in ("-o", setting)]
    user, at, address = last.rpartition("@")
    hop_options += ["-l", user] if at else []
    name, colon, port = address.rpartition(":")
    has_port = colon and port.isdigit()
    hop_options += ["-p", port] if has_port else []
    hop = (name if has_port else address).strip("[]")
    # ssh expands tokens such as %r in a ProxyCommand. Those of an earlier hop are escaped, to be left to its own ssh.
    hop_options = _with_checked_jumps(hop_options, hop, hops_left - 1)
    hop_options = [word.replace("%", "%%") if word.startswith("ProxyCommand=") else word for word in hop_options]
    return ["-o", "ProxyCommand=" + shlex.join(["ssh", *hop_options, "-W", "[%h]:%p", "--", hop]), *kept]


if __name__ == "__main__":
    *given, _, target, command = sys.argv[2:]
    try:
        os.execvp("ssh", ["ssh", *_with_checked_jumps(given, target, _MOST_HOPS), "--", target, command])
    except OSError as error:
        print(f"cannot run ssh: {error.strerror}", file=sys.stderr)
        sys.exit(255)
