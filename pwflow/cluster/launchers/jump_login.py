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


def _checked(options: list[str], host: str, hops_left: int) -> list[str]:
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
    kept, of_hop = [], []
    words = iter(options)
    for flag in words:
        option = [flag, next(words)] if flag[1] in _WITH_VALUE else [flag]
        kept += option * (flag != "-J")
        of_hop += option * (flag == "-F")
    earlier, _, hop = jump.rpartition(",")
    of_hop += ["-J", earlier] if earlier else []
    of_hop += [word for setting in _FORCED for word in ("-o", setting)]
    user, at, hop = hop.rpartition("@")
    of_hop += ["-l", user] if at else []
    name, colon, port = hop.rpartition(":")
    if colon and port.isdigit():
        hop = name
        of_hop += ["-p", port]
    hop = hop.strip("[]")
    # ssh expands tokens such as %r in a ProxyCommand. Those of an earlier hop are escaped, to be left to its own ssh.
    of_hop = _checked(of_hop, hop, hops_left - 1)
    of_hop = [word.replace("%", "%%") if word.startswith("ProxyCommand=") else word for word in of_hop]
    return ["-o", "ProxyCommand=" + shlex.join(["ssh", *of_hop, "-W", "[%h]:%p", "--", hop]), *kept]


if __name__ == "__main__":
    *given, _, target, command = sys.argv[2:]
    os.execvp("ssh", ["ssh", *_checked(given, target, _MOST_HOPS), "--", target, command])
