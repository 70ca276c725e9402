"""A real S3-compatible server on loopback: rclone's, which keeps its buckets as folders."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.testbed.needs import need
from tests.testbed.waiting import wait_for


class S3(NamedTuple):
    bucket: Path
    """The files of `s3://bucket`, only to be read: rclone caches its listings, and spins if it is told not to."""
    env: dict[str, str]
    """With these, a client looks for neither a server nor keys anywhere else."""


@contextmanager
def s3_server(folder: Path) -> Iterator[S3]:
    rclone = need("rclone", how="micromamba install -c conda-forge rclone")
    (bucket := folder / "buckets" / "bucket").mkdir(parents=True)
    key, secret, log = "tester", os.urandom(12).hex(), folder / "log"
    log.touch()
    command = [rclone, "serve", "s3", "--addr", "127.0.0.1:0", "--auth-key", f"{key},{secret}", "--log-file", str(log)]
    server = subprocess.Popen([*command, "--config", os.devnull, str(bucket.parent)])
    try:
        endpoint = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()), "the S3 server")[0]
        env = {"FSSPEC_S3_ENDPOINT_URL": endpoint, "FSSPEC_S3_KEY": key, "FSSPEC_S3_SECRET": secret}
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
        yield S3(bucket, env | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull})
    finally:
        server.kill()
        server.wait()
