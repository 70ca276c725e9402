"""The stand-in for Vertex AI and the storage emulator, on a namespace host that has no route to Google."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from tests.checkout import CHECKOUT
from tests.testbed import account, gcs
from tests.testbed.containers import ContainerHosts
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

_PORT = 9024
SECTION = {"project": "lab", "location": "europe-west4", "endpoint": f"http://127.0.0.1:{_PORT}"}
SECTION |= {"output_uri_prefix": "gs://bucket/jobs"}


class Vertex:
    def __init__(self, containers: ContainerHosts) -> None:
        self.hosts, self.containers = containers.hosts, containers
        self.folder = self.hosts.user_folder()
        self.server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        for name in ("faults", "requests"):
            (self.folder / name).touch()
        account.hand_over(self.folder)
        self.hosts.run(HEAD, "mount", "--make-rshared", "/")  # or Podman would not see the mounts of later jobs
        self.containers.start_podman()
        settings = [f"{name}={value}" for name, value in (self.containers.env | gcs.CLIENT).items()]
        command = ["env", *settings, sys.executable, "-m", "tests.testbed.vertex_server", str(self.folder)]
        argv = [*self.hosts.prefix(HEAD, user=True), *command]
        self.server = server = subprocess.Popen(argv, cwd=CHECKOUT, stdin=subprocess.DEVNULL)
        listening = ("ss", "-Hltn", f"sport = {_PORT}")
        wait_for(lambda: server.poll() is not None or self.hosts.run(HEAD, *listening), "the server", 150, 0.5)
        assert server.poll() is None

    def add_fault(self, method: str, **fault: object) -> None:
        with (self.folder / "faults").open("a") as file:
            print(json.dumps({"method": method, **fault}), file=file)

    def requests(self, method: str) -> list[dict[str, Any]]:
        lines = (self.folder / "requests").read_text().split("\n")[:-1]
        return [request for request in map(json.loads, lines) if request["method"] == method]

    def jobs(self) -> list[dict[str, Any]]:
        """Each job that was asked for and not refused."""
        return [request["body"] for request in self.requests("create") if request["code"] == 200]


def need_vertex() -> None:
    if not importlib.util.find_spec("googleapiclient"):
        pytest.skip("needs Google's client and schema: pip install '.[vertex]' google-api-python-client")


@contextmanager
def vertex_service() -> Iterator[Vertex]:
    need_namespaces()
    need_vertex()
    need("podman", apt="podman")
    need("rclone", how="micromamba install -c conda-forge rclone")
    with namespace_hosts(with_user=True) as hosts:
        vertex = Vertex(ContainerHosts(hosts))
        try:
            with gcs.gcs_emulator(hosts):
                vertex.start()
                yield vertex
        finally:
            if vertex.server:  # it has ended with the head
                vertex.server.wait()
