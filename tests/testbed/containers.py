"""Podman, Docker and Apptainer for the user of the namespace hosts, with an image of BusyBox."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.testbed import account
from tests.testbed.docker import SOCKET, docker_daemon
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

IMAGE = "localhost/busybox"
REGISTRY = "127.0.0.1:5000"
"""On the head's own loopback."""
# crun does not run on hybrid cgroups, and there is neither systemd nor a journal on these hosts.
_PODMAN = '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'


class ContainerHosts:
    def __init__(self, hosts: NetnsHosts) -> None:
        self.hosts = hosts
        self.env = {"XDG_RUNTIME_DIR": "/run/user"}  # Podman stalls if its path is long
        self.env |= {"DOCKER_HOST": SOCKET, "DOCKER_CONTEXT": "", "DOCKER_TLS_VERIFY": ""}
        self.archive = hosts.home / "busybox.tar"
        self.sif = hosts.home / "busybox.sif"

    def run(self, *command: str | Path, host: str = HEAD) -> str:
        settings = (f"{name}={value}" for name, value in self.env.items())
        return self.hosts.run(host, "env", *settings, *command, user=True)

    def start(self) -> None:
        self.start_podman()
        home = self.hosts.home
        self.run("docker", "import", "--change", "ENV PATH=/bin:/usr/bin", home / "rootfs.tar", IMAGE)
        self.run("podman", "save", "--quiet", "--output", self.archive, IMAGE)
        self.run("apptainer", "--silent", "build", self.sif, home / "rootfs")

    def start_podman(self) -> None:
        home, root = self.hosts.home, self.hosts.home / "rootfs"
        for folder in ("bin", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "usr"):
            (root / folder).mkdir(parents=True)
        for folder in ("tmp", "var/tmp"):
            (root / folder).chmod(0o1777)
        busybox = shutil.copy(need("busybox", apt="busybox-static"), root / "bin")
        for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
            (root / "bin" / name).symlink_to("busybox")
        for name in ("lib", "lib64"):  # for tests that mount the host's /usr, to have its Python
            (root / name).symlink_to("usr/" + name)
        for name, text in {"passwd": "", "group": "", "os-release": "ID=busybox\n"}.items():
            (root / "etc" / name).write_text(text)
        subprocess.run(["tar", "-C", root, "--owner=0", "--group=0", "-cf", home / "rootfs.tar", "."], check=True)
        (config := home / ".config/containers").mkdir(parents=True)
        (config / "containers.conf").write_text(_PODMAN)
        (config / "registries.conf").write_text(f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n')
        (config / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{self.hosts.scratch}/images"\n'
        )
        account.hand_over(home)
        for host in self.hosts.addresses:
            self.hosts.run(host, "install", "-d", "-m700", f"-o{account.USER}", self.env["XDG_RUNTIME_DIR"])
        self.run("podman", "import", "--quiet", "--change", "ENV PATH=/bin:/usr/bin", home / "rootfs.tar", IMAGE)

    def tag(self, name: str, word: str, engine: str = "podman", host: str = HEAD) -> None:
        """Gives this name to an image that differs from the usual one by the file /word."""
        folder = self.hosts.user_folder()
        (folder / "word").write_text(word)
        shutil.copy(self.hosts.home / "rootfs.tar", folder)
        subprocess.run(["tar", "--owner=0", "--group=0", "-rf", "rootfs.tar", "./word"], cwd=folder, check=True)
        self.run(engine, "import", "--change", "ENV PATH=/bin:/usr/bin", folder / "rootfs.tar", name, host=host)

    def add_gpus(self, *ids: str) -> None:
        """Devices that Podman takes for GPUs, on the head. Each shows as a file /gpu-ID."""
        mounts = ({"hostPath": "/etc/hosts", "containerPath": f"/gpu-{gpu}", "options": ["bind"]} for gpu in ids)
        devices = [{"name": gpu, "containerEdits": {"mounts": [one]}} for gpu, one in zip(ids, mounts, strict=True)]
        spec = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
        self.hosts.run(HEAD, "sh", "-c", 'mkdir -p /run/cdi; echo "$0" > /run/cdi/nvidia.json', spec)

    @contextmanager
    def registry(self) -> Iterator[str]:
        """Gives the name of the image there, which no engine has until it pulls it."""
        program, folder = need("docker-registry", apt="docker-registry"), self.hosts.user_folder()
        storage = {"filesystem": {"rootdirectory": str(folder / "images")}}
        (folder / "config").write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}}))
        with (log := folder / "log").open("w") as file:
            argv = [*self.hosts.prefix(HEAD, user=True), program, "serve", folder / "config"]
            server = subprocess.Popen(argv, cwd="/", stdout=file, stderr=file, start_new_session=True)
        try:
            wait_for(lambda: "listening on" in log.read_text(), "the registry")
            name = f"{REGISTRY}/busybox:1"
            self.run("podman", "push", "--quiet", IMAGE, name)
            yield name
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def containers(self, engine: str) -> list[str]:
        """Those on the head, also if they have stopped. Apptainer keeps none."""
        return [] if engine == "apptainer" else self.run(engine, "ps", "--all", "--quiet").split()


@contextmanager
def container_hosts() -> Iterator[ContainerHosts]:
    need_namespaces()
    need("podman", apt="podman")
    need("runc", apt="runc")
    need("apptainer", how="micromamba install -c conda-forge apptainer")
    with namespace_hosts(with_user=True) as hosts, docker_daemon(hosts):
        bed = ContainerHosts(hosts)
        bed.start()
        yield bed
