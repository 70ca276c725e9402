"""Installers that look at no index and leave no cache, and the S3 server."""

import sys
from pathlib import Path

import pytest

from tests.software.packages import write_wheel
from tests.testbed.s3 import s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def with_pip(project):
    """PATH has a Python and no uv. `wheels/` has two versions of greeter."""
    (tools := project.scratch / "tools").mkdir()
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    project.env |= {"PATH": f"{tools}:/usr/bin:/bin", "PIP_NO_CACHE_DIR": "1", "PIP_NO_INDEX": "1"}
    for version in ("1.0", "2.0"):
        write_wheel(project / "wheels", version=version)
    project.write("requirements.txt", "--no-index\n--find-links wheels\ngreeter==1.0\n")
    return tools


@pytest.fixture
def with_uv(project, with_pip):
    (with_pip / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    project.env |= {"UV_CACHE_DIR": str(project.scratch / "uv"), "UV_OFFLINE": "1"}


@pytest.fixture
def kit(project):
    """The folder `kit`, whose script installs a command `tool`. It notes each build, and waits while `hold` exists."""
    project.env["NOTES"] = str(project.scratch)
    script = """
echo "$PWFLOW_HOST" >> "$NOTES/builds"
mkdir bin share
printf '#!/bin/sh\\ncat "%s/share/word"\\n' "$PWFLOW_SOFTWARE" > bin/tool
chmod +x bin/tool
while [ -e "$NOTES/hold" ]; do sleep 0.05; done
cp word share/word
"""
    project.write("kit/setup.sh", script)
    project.write("kit/word", "first\n")
    (builds := project.scratch / "builds").touch()
    return lambda: builds.read_text().split()
