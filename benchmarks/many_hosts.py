"""The master with many hosts: 100 real SSH logins, and 1,000 pretend workers behind real branches."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, timed
from tests.testbed.ssh import loopback_hosts

_MANY = """
import atexit, resource
atexit.register(lambda: open("used", "w").write(str(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))))
rule("out/{i}", run="touch {output}")
task("default", [f"out/{i}" for i in range(param("tasks", 0))])
"""


def logins(root: Path, repeats: int, size: int = 100) -> None:
    """Each host runs one task. The servers and the workers share the master's cores."""
    with loopback_hosts() as hosts:
        names, server = [f"many{number}" for number in range(size)], hosts.servers["node1"]
        for name in names:
            hosts.register(name, server.address, server.port, hosts.host_key)

        def ours() -> Sample:
            folder = project(root, f'task("default", [file(h, run="touch {{output}}", allow=h) for h in {names}])')
            return timed([PWFLOW, "-j", str(hosts.write_hosts(folder, names, cores=1))], folder)

        folder = project(root, "\n".join(names), "names")
        for name, command in ("true", "true"), ("python", f"{sys.executable} -c 'import json, selectors, zlib'"):
            peer = ["xargs", "-a", "names", "-P32", "-I@", "ssh", "-F", str(hosts.config), "@", command]
            compare(f"{size} SSH hosts", ours, partial(timed, peer, folder), f"xargs ssh {name}", repeats)


def master_alone(root: Path, sizes: tuple[int, ...] = (100_000, 1_000_000), racks: int = 10) -> None:
    """In CPU time of the master's process, with its start, plan, journal and log. One run of each size.

    If PWFLOW_PEER names another checkout, that is given the same run after each of ours.
    """
    ssh = project(root, "", "ssh") / "ssh"
    ssh.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{Path(__file__).with_name("pretend_ssh.py")}" "$@"\n')
    ssh.chmod(0o755)
    groups = [{"name": f"rack{rack}-[1-100]", "cores": 8, "branch": f"gateway{rack}"} for rack in range(racks)]

    def run(size: int, *program: str) -> tuple[float, str]:
        folder = project(root, _MANY)
        (folder / "hosts.yml").write_text(json.dumps({"defaults": {"python": sys.executable}, "hosts": groups}))
        path = f"PATH={ssh.parent}:{os.environ['PATH']}"
        sample = timed(["env", path, *program, "-s", "-j", "hosts.yml", f"tasks={size}"], folder)
        rate = size / float((folder / "used").read_text())
        [log] = folder.glob(".pwflow/runs/*")
        hosts = subprocess.check_output(["grep", "-c", '^{"event":"host_up"', log], text=True).strip()
        return rate, f"on {hosts} pretend workers: {rate:,.0f} a second, {sample.megabytes:.0f} MB"

    first = None
    for size in sizes:
        rate, text = run(size, PWFLOW)
        first = first or rate
        print(f"the master alone, {size:,} tasks {text}, {first / rate:.2f}x the cost each", flush=True)
        if peer := os.environ.get("PWFLOW_PEER"):
            peer_rate, text = run(size, f"PYTHONPATH={os.path.abspath(peer)}", sys.executable, "-m", "pwflow")
            print(f"  {rate / peer_rate:.2f}x the rate of {peer}, {text}", flush=True)
