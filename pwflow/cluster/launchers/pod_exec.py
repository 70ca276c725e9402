"""The launcher for pods, and the program that it runs: what `kubectl exec -i` does, with Kubernetes' Python client.

As ssh does, the program exits with 255 and gives the cause on stderr, unless the command has ended by itself.
"""

from __future__ import annotations

import json
import os
import select
import shlex
import sys
import time
from contextlib import suppress
from typing import Any

from pwflow.cluster.backends.base import BackendError
from pwflow.cluster.backends.kubernetes import Namespace, worker_status
from pwflow.cluster.launchers.commands import CommandLauncher
from pwflow.cluster.spec import HostSpec, child_command
from pwflow.remote.machine import POD, POD_IMAGE
from pwflow.remote.wire import protocol

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)  # the first byte of each frame
_KILLED = 137
_LOOKS_AT_STATUS = 20


class PodLauncher(CommandLauncher):
    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        context, namespace, container, image_id = host.step_options
        script = f"{POD}={shlex.quote(host.name)} {POD_IMAGE}={shlex.quote(image_id)} exec {shell_command}"
        return [*child_command(__name__), context, namespace, host.name, container, script]


def main() -> None:
    context, name, pod, container, script = sys.argv[1:]
    try:
        namespace = Namespace(context, name)
        from kubernetes.stream import stream

        streams = dict.fromkeys(("stdin", "stdout", "stderr", "binary"), True) | {"_preload_content": False}
        with namespace.errors():
            start = namespace.api.connect_get_namespaced_pod_exec
            session = stream(start, pod, name, container=container, command=["bash", "-c", script], **streams)
        status = _relay(session.sock)
        if status in (None, _KILLED):
            _tell_end(namespace, pod)
    except BackendError as error:
        protocol.exit_with(str(error), 255)
    os._exit(status or 0)


def _relay(socket: Any) -> int | None:
    """Returns the command's exit status, if that was told. The client's own reading cannot also watch our input."""
    from websocket import ABNF, WebSocketException

    unfinished = b""  # only whole lines are passed on once there is one, so that `_tell_end` can add its own
    has_lines = False
    with suppress(OSError, WebSocketException):
        while socket.connected:
            is_buffered = getattr(socket.sock, "pending", int)()  # by TLS, where `select` does not see it
            ready = select.select([0, socket.sock], [], [], 0 if is_buffered else None)[0]
            if 0 in ready:
                if not (data := os.read(0, 1 << 16)):
                    return 0
                socket.send_binary(bytes([_STDIN]) + data)
            if is_buffered or socket.sock in ready:
                kind, frame = socket.recv_data(control_frame=True)
                if kind == ABNF.OPCODE_CLOSE:
                    break
                if kind != ABNF.OPCODE_BINARY or len(frame) < 2:
                    continue
                if frame[0] == _STATUS:
                    return _exit_status(json.loads(frame[1:]))
                data = frame[1:]
                if frame[0] == _STDOUT and (has_lines := has_lines or b"\n" in data):
                    lines, end, unfinished = (unfinished + data).rpartition(b"\n")
                    data = lines + end
                _write(frame[0], data)
    return None


def _write(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _exit_status(report: dict[str, Any]) -> int | None:
    if report["status"] == "Success":
        return 0
    causes = report.get("details", {}).get("causes", ())
    if codes := [int(cause["message"]) for cause in causes if cause.get("reason") == "ExitCode"]:
        return codes[0]
    _write(_STDERR, f"{report.get('message')}\n".encode())
    return None


def _tell_end(namespace: Namespace, name: str) -> None:
    """Says why the worker was cut off. If its container has ended, the master need not wait out its lease."""
    for _ in range(_LOOKS_AT_STATUS):  # the kubelet takes a moment to report
        pod = namespace.pods(name=name)[0].get(name)
        if pod is None:
            raise BackendError("its pod was deleted")
        if ended := worker_status(pod)["state"].get("terminated"):
            cause = pod["status"].get("message") or f"its pod has ended with status {ended['exitCode']}"
            if ended.get("reason") == "OOMKilled":
                limit = pod["spec"]["containers"][0]["resources"].get("limits", {}).get("memory")
                cause = f"its pod was killed for using too much memory (OOMKilled; the limit is {limit or 'unset'})"
            _write(_STDOUT, protocol.encode({"op": "swept", "cause": cause}))
            raise BackendError(cause)
        time.sleep(0.25)
    raise BackendError("the connection through the API server was cut")
