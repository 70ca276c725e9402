"""An emulator of Google Cloud Storage on the loopback of a namespace host, which has no route to the real one."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts
from tests.testbed.waiting import wait_for

_PORT = 9023
CLIENT = {
    "FSSPEC_GS_ENDPOINT_URL": f"http://127.0.0.1:{_PORT}",
    "FSSPEC_GS_TOKEN": "anon",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
}
"""With these, gcsfs looks for neither a server nor keys anywhere else, and asks no metadata server where it is."""
_LIST = f"""import http.client
server = http.client.HTTPConnection("127.0.0.1", {_PORT})
server.request("GET", "/storage/v1/b/bucket/o")
print(server.getresponse().read().decode())
"""


def objects(hosts: NetnsHosts) -> dict[str, int]:
    """The names and sizes of what `gs://bucket` holds."""
    return {
        item["name"]: int(item["size"]) for item in json.loads(hosts.run(HEAD, sys.executable, "-c", _LIST))["items"]
    }


@contextmanager
def gcs_emulator(hosts: NetnsHosts) -> Iterator[None]:
    """It serves `gs://bucket` on the head. Leaving kills that host."""
    argv = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={_PORT}"]
    argv += ["--in-memory", "--default-bucket=bucket", "--quiet"]
    server = subprocess.Popen([*hosts.prefix(HEAD), *argv], cwd=hosts.folder, stdin=subprocess.DEVNULL)
    try:
        wait_for(
            lambda: hosts.run(HEAD, need("ss", apt="iproute2"), "-Hltn", f"sport = {_PORT}"), "the storage emulator"
        )
        yield
    finally:
        hosts.kill(HEAD)
        server.wait()
