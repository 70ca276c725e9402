"""`pip install` gives a pwflow that works away from the checkout. These tests need a package index."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import pwflow
from tests.checkout import CHECKOUT
from tests.testbed.web import web_server

WORKFLOWFILE = """
file("greeting.txt", [], "echo hello > {output}")

@file("loud.txt", "greeting.txt")
def shout(t):
    with open(t.input) as source, open(t.output, "w") as out:
        out.write(source.read().upper())
"""

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode and "NewConnectionError" in output:
        pytest.skip("pip cannot reach a package index; go online, or set PIP_INDEX_URL")
    assert done.returncode == 0, output
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is missing; apt install git")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_pwflow_builds_a_workflow(package, tmp_path):
    # A copy, so that changes that are not committed count and the build leaves nothing in the checkout.
    source, project = tmp_path / "source", tmp_path / "project"
    shutil.copytree(CHECKOUT / "pwflow", source / "pwflow", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    install = [sys.executable, "-m", "pip", "--python", "venv", "install", "--no-compile", package(source)]
    run(*install, *["--no-deps"] * (package is as_git_url), cwd=tmp_path)
    if package is as_git_url:  # the wheel has shown that the dependencies are declared, so ours are borrowed
        (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
        (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    project.mkdir()
    (project / "Workflowfile").write_text(WORKFLOWFILE)
    assert pwflow.__version__ in run(tmp_path / "venv/bin/pwflow", "--version", cwd=project)
    run(tmp_path / "venv/bin/pwflow", "loud.txt", cwd=project)
    assert (project / "loud.txt").read_text() == "HELLO\n"
    run(tmp_path / "venv/bin/pwflow", "--report", "report.html", cwd=project)  # its templates are not Python files
    assert "loud.txt" in (project / "report.html").read_text()
    with web_server(tmp_path / "site") as url:
        (tmp_path / "site/page").write_text("text")
        (project / "Workflowfile").write_text(f'file("copy", "{url}/page", "cp {{input}} copy")')
        run(tmp_path / "venv/bin/pwflow", cwd=project)
    assert (project / "copy").read_text() == "text"
