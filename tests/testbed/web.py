"""A real web server on loopback, which is rclone's, and a relay that counts requests and breaks connections."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.testbed.needs import need
from tests.testbed.waiting import wait_for


@contextmanager
def web_server(folder: Path, *options: str) -> Iterator[str]:
    """Serves a folder, and yields its URL."""
    rclone = need("rclone", how="micromamba install -c conda-forge rclone")
    folder.mkdir()
    (log := folder.with_suffix(".log")).touch()
    command = [rclone, "serve", "http", "--addr", "127.0.0.1:0", "--dir-cache-time", "0", "--log-file", str(log)]
    server = subprocess.Popen([*command, "--config", os.devnull, *options, str(folder)])
    try:
        yield wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()), "the web server")[0]
    finally:
        server.kill()
        server.wait()


class Relay:
    """Passes connections on to a server on loopback."""

    cut_answers_at: int | None = None
    cut_requests_at: int | None = None
    """A connection breaks once so many bytes have passed in that direction."""

    def __init__(self, url: str) -> None:
        self._target = "127.0.0.1", int(url.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests: list[str] = []
        self.answered_bytes = 0
        self.on_cut = lambda: None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source: socket.socket, target: socket.socket, is_request: bool) -> None:
        passed = 0
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                limit = self.cut_requests_at if is_request else self.cut_answers_at
                if limit is not None and (passed := passed + len(data)) > limit:
                    self.on_cut()
                    break
                if is_request:
                    self.requests += map(bytes.decode, re.findall(rb"\A([A-Z]+ \S+) HTTP/1", data))
                else:
                    self.answered_bytes += len(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
