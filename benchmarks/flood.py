"""A task prints gigabytes with no newline over real sshd, while a chain of others runs on its host.

python -m benchmarks.flood [--gigabytes N]

It fails if a byte or the host is lost, the chain is held up, or memory grows.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import precompile
from tests.project import Project
from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.testbed.ssh import SshHosts, loopback_hosts

_WORKFLOW = """
task("flood", [], "touch flooding; head -c SIZE /dev/zero; test -e 20.step; cat /proc/$PPID/status > worker")
file("0.step", [], "until [ -e flooding ]; do sleep 0.01; done; touch {output}")
rule("{n}.step", lambda w: f"{int(w.n) - 1}.step", "touch {output}")
task("default", ["flood", "20.step"])
"""


def flood(project: Project, servers: SshHosts, size: int) -> None:
    project.workflow(REPORT_PEAK + _WORKFLOW.replace("SIZE", str(size)))
    hosts = servers.write_hosts(project.path, ["node1 2"])
    began = time.monotonic()
    run = project.start("-s", "-j", hosts, "--heartbeat", "1", stdout=subprocess.PIPE)
    with run.process.stdout as pipe:
        received = sum(map(len, iter(lambda: pipe.read1(1 << 20), b"")))
    run.wait()
    master, worker, losses = peak_mib(project), peak_mib(project, "worker"), len(run.events("host_lost"))
    print(f"{received:,} bytes in {time.monotonic() - began:.0f} s, with {losses} losses of the host")
    print(f"peak memory: master {master:.0f} MiB, worker {worker:.0f} MiB")
    if received != size or losses or master > 80 or worker > 60:
        raise SystemExit("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=5)
    size = int(parser.parse_args().gigabytes * 10**9)
    precompile()
    with tempfile.TemporaryDirectory() as folder, loopback_hosts() as servers:
        project = Project(Path(folder, "project"), Path(folder, "scratch"))
        try:
            flood(project, servers, size)
        finally:
            project.close()


if __name__ == "__main__":
    main()
