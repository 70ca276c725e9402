"""A stand-in for Vertex AI's CustomJob service, on loopback: python -m tests.testbed.vertex_server FOLDER.

It checks each request against Google's published schema, and runs the replicas with Podman, with the storage emulator
mounted under /gcs, and FOLDER at /test.

It notes requests in FOLDER/requests. A test puts faults into FOLDER/faults, one JSON object a line. Each serves the
next call of its `method` with an `error`, `after` acting or not, or gives a job `states` to go through.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
import time
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from google.cloud.aiplatform_v1 import AcceleratorType

PORT = 9024
Json = dict[str, Any]
_PAGE = 1
_OVER = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED", "PARTIALLY_SUCCEEDED")
_TYPES = {"string": str, "boolean": bool, "integer": int, "object": dict, "array": list}
_DOCUMENT = Path(importlib.util.find_spec("googleapiclient").origin).parent / "discovery_cache/documents"
_SCHEMAS = json.loads((_DOCUMENT / "aiplatform.v1.json").read_text())["schemas"]


def check(value: Any, schema: Json, where: str) -> None:
    """Raises ValueError. The schema tells required and output-only fields only in its prose."""
    schema = _SCHEMAS.get(schema.get("$ref"), schema)
    if "enum" in schema and type(value) is int:  # the client sends numbers, and a request has no other enum
        value = AcceleratorType(value).name
    pattern = {"int64": r"-?\d+", "google-duration": r"\d+(\.\d+)?s"}.get(schema.get("format"))
    if type(value) is not _TYPES[schema["type"]] or value not in schema.get("enum", [value]):
        raise ValueError(f"{where}: {value!r} is not allowed")
    if pattern and not re.fullmatch(pattern, value):
        raise ValueError(f"{where}: {value!r} is not a {schema['format']}")
    for index, item in enumerate(value if type(value) is list else ()):
        check(item, schema["items"], f"{where}[{index}]")
    if type(value) is dict:
        fields = schema.get("properties", {})
        for name, field in fields.items():
            if field.get("description", "").startswith("Required.") and not value.get(name):
                raise ValueError(f"{where}.{name} is required")
        for name, item in value.items():
            field = fields.get(name) or schema.get("additionalProperties")
            if not field or field.get("readOnly"):
                raise ValueError(f"{where}.{name} cannot be set")
            check(item, field, f"{where}.{name}")


def _mount_bucket(folder: Path) -> subprocess.Popen[bytes]:
    """As with Cloud Storage FUSE, a file reaches the bucket when it is closed."""
    folder.mkdir()
    bucket = f":gcs,anonymous,bucket_policy_only,endpoint='{os.environ['FSSPEC_GS_ENDPOINT_URL']}/storage/v1/':bucket"
    options = ["--quiet", "--vfs-cache-mode=writes", "--vfs-write-back=0", f"--cache-dir={folder}.cache"]
    mount = subprocess.Popen(["rclone", "mount", *options, "--file-perms=777", bucket, folder])
    while not os.path.ismount(folder) and mount.poll() is None:
        time.sleep(0.1)
    return mount


class Job:
    def __init__(self, name: str, request: Json, states: list[Any]) -> None:
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.resource = request | {"name": name, "createTime": now, "state": "JOB_STATE_PENDING"}
        self.states = states  # each is shown once, and the job runs after them unless one is an end
        self.is_cancelled = False
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_over(self) -> bool:
        return self.resource["state"].removeprefix("JOB_STATE_") in _OVER

    def enter(self, state: str, code: int = 0, message: str = "") -> None:
        error = {"error": {"code": code, "message": message}} if code else {}
        self.resource = self.resource | {"state": "JOB_STATE_" + state} | error

    def _run(self) -> None:
        while self.states and not self.is_cancelled:
            time.sleep(0.1)
        if self.is_over:
            return
        spec, number = self.resource["jobSpec"], self.resource["name"].rpartition("/")[2]
        mount = _mount_bucket(FOLDER / number)
        replicas = {
            f"workerpool{index}-{replica}": self._start(pool, number, index, replica)
            for index, pool in enumerate(spec["workerPoolSpecs"])
            for replica in range(int(pool.get("replicaCount", 0)))
        }
        self.enter("RUNNING")
        deadline = time.monotonic() + float(spec.get("scheduling", {}).get("timeout", "604800s")[:-1])
        end = None
        while not end:
            time.sleep(0.1)
            statuses = {name: process.poll() for name, process in replicas.items()}
            if self.is_cancelled:
                self.enter("CANCELLING")
                end = "CANCELLED", 1, "CANCELED"
            elif failed := next((name for name, status in statuses.items() if status), None):
                end = "FAILED", 3, f"The replica {failed} exited with a non-zero status of {statuses[failed]}."
            elif None not in statuses.values():
                end = ("SUCCEEDED",)
            elif time.monotonic() > deadline:
                end = "CANCELLED", 4, "The job has exceeded its timeout."
        for name, process in replicas.items():
            while process.poll() is None:
                subprocess.run(["podman", "kill", f"{number}-{name}"], capture_output=True)
        mount.terminate()
        mount.wait()
        self.enter(*end)

    def _start(self, pool: Json, number: str, index: int, replica: int) -> subprocess.Popen[bytes]:
        if spec := pool.get("containerSpec"):
            words = [spec["imageUri"], *spec.get("command", ()), *spec.get("args", ())]
        else:
            spec = pool["pythonPackageSpec"]  # its packages are not installed
            words = [spec["executorImageUri"], "python3", "-m", spec["pythonModule"], *spec.get("args", ())]
        env = {entry["name"]: entry["value"].replace("$$", "$") for entry in spec.get("env", ())}
        env["CLUSTER_SPEC"] = json.dumps({"task": {"type": f"workerpool{index}", "index": replica}})
        options = ["--rm", "--pull=never", "--network=none", f"--name={number}-workerpool{index}-{replica}"]
        options += [
            f"-v{FOLDER}/{number}:/gcs/bucket",
            f"-v{FOLDER}:/test",
            *(f"--env={name}={value}" for name, value in env.items()),
        ]
        return subprocess.Popen(["podman", "run", *options, *words], stdin=subprocess.DEVNULL)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.do_POST()

    def do_POST(self) -> None:
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = re.fullmatch(r"/v1/(projects/[^/]+/locations/[^/]+/customJobs)(/\d+)?(:cancel)?", url.path)
        method = "cancel" if path[3] else "get" if path[2] else "create" if self.command == "POST" else "list"
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        with LOCK:
            fault, request = _take_fault(method), json.loads(body or "{}")
            try:
                if "error" not in fault or fault.get("after"):
                    code, answer = 200, _serve(method, path[1] + (path[2] or ""), query, request, fault)
                if "error" in fault:
                    code, answer = (
                        fault["error"][0],
                        {"error": {"code": fault["error"][0], "message": fault["error"][1]}},
                    )
            except ValueError as error:
                code, answer = 400, {"error": {"code": 400, "message": str(error)}}
            with (FOLDER / "requests").open("a") as log:
                print(json.dumps({"method": method, "code": code, "query": query, "body": request}), file=log)
        data = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


def _take_fault(method: str) -> Json:
    faults = [json.loads(line) for line in (FOLDER / "faults").read_text().splitlines()]
    for index, fault in enumerate(faults):
        if fault["method"] == method and index not in USED_FAULTS:
            USED_FAULTS.add(index)
            return fault
    return {}


def _serve(method: str, name: str, query: dict[str, str], request: Json, fault: Json) -> Json:
    if method == "create":
        check(request, {"$ref": "GoogleCloudAiplatformV1CustomJob"}, "customJob")
        if not all(
            re.fullmatch(r"[a-z0-9_-]{1,64}", text) for pair in request.get("labels", {}).items() for text in pair
        ):
            raise ValueError("a label is not allowed")
        if request["jobSpec"]["workerPoolSpecs"][0].get("replicaCount") != "1":
            raise ValueError("the first worker pool must have one replica")
        name += f"/{len(JOBS) + 1}"
        JOBS[name] = Job(name, request, fault.get("states", []))
    elif method == "list":
        terms = [term.replace('"', "").split("=") for term in query["filter"].split(" OR ")]

        def has(job: Json, key: str, value: str) -> bool:
            return value == (job["labels"].get(key[7:]) if key.startswith("labels.") else job[key])

        found = [job.resource for job in JOBS.values() if any(has(job.resource, *term) for term in terms)]
        start = int(query.get("pageToken", 0))
        more = {"nextPageToken": str(start + _PAGE)} if start + _PAGE < len(found) else {}
        return {"customJobs": found[start : start + _PAGE]} | more
    job = JOBS[name]
    if method == "cancel":
        if job.is_over:
            raise ValueError("the job is over")
        job.is_cancelled = True
        return {}
    if method == "get" and job.states:
        job.enter(*job.states[0])
        del job.states[0]
    return job.resource


if __name__ == "__main__":
    FOLDER, LOCK = Path(sys.argv[1]), threading.Lock()
    JOBS: dict[str, Job] = {}
    USED_FAULTS: set[int] = set()
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
