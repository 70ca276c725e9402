"""Debian 13's Slurm and HTCondor, which the namespace hosts can use in place of this machine's programs."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.testbed.netns import HEAD, NetnsHosts

VARIABLE = "PWFLOW_TEST_DEBIAN13"
"""Names a folder that `build` has made."""
_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "munge", "condor", "python3")


def build(root: Path) -> None:
    """Takes some minutes and 620 MB. The packages are configured with no network, and start no daemon."""
    if (root / "is-built").exists():
        return
    subprocess.run(["debootstrap", "--variant=minbase", "trixie", root], check=True)
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    for name in ("hosts", "resolv.conf"):
        shutil.copy(f"/etc/{name}", root / "etc")
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "chroot", str(root), "apt-get", "-qqy", "--no-install-recommends"]
    apart = ["unshare", "--net", "--uts", "--pid", "--fork", f"--mount-proc={root}/proc"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "--download-only", "install", *_PACKAGES], check=True)
    subprocess.run([*apart, *apt, "install", *_PACKAGES], check=True)
    (root / "usr/bin/python3").unlink()  # so that this machine's shows through, which the virtual environment needs
    (root / "is-built").touch()


def lay_over(hosts: NetnsHosts) -> None:
    """Does nothing unless the variable is set."""
    if root := os.environ.get(VARIABLE):
        plugins = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/slurm-wlm"  # two versions must not be mixed
        for host in (HEAD, *hosts.names):
            hosts.run(host, "mount", "-t", "overlay", "-o", f"lowerdir={root}/usr:/usr", "none", "/usr")
            hosts.run(host, "mount", "--bind", root + plugins, plugins)
