"""bin/pwflow sets up its own environment. It is tried on a stand-in project, which needs no package index."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.checkout import CHECKOUT

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "stand_in"\nbackend-path = ["."]\n'
STAND_IN = """
import json, os, sys, zipfile

def main():
    print(json.dumps({"args": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "file": __file__}))

def build_editable(folder, config_settings=None, metadata_directory=None):
    assert not os.path.exists("broken")
    with zipfile.ZipFile(folder + "/pwflow-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pwflow.pth", os.getcwd())
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\\nName: pwflow\\nVersion: 1\\n",
            "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
            "entry_points.txt": "[console_scripts]\\npwflow = stand_in:main\\n",
            "RECORD": "",
        }.items():
            wheel.writestr("pwflow-1.dist-info/" + name, text)
    return "pwflow-1-py3-none-any.whl"
"""
ENV = {
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
    "LC_ALL": "C.UTF-8",
    "odd.name": "kept",
    "name": "mine",
}


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(CHECKOUT / "bin", root / "bin")
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "stand_in.py").write_text(STAND_IN)
    return root


def start(*command, cwd=None, env=ENV):
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What the stand-in saw, and whether a set-up came first."""
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out), "pwflow: setting up" in err


@pytest.mark.timeout(600)
def test_set_up_happens_once_and_again_when_needed(checkout, tmp_path):
    """In one test, since each new .venv/ takes seconds. The first set-up fails, and leaves one that lacks pip."""
    (checkout / "broken").touch()
    failed = start(checkout / "bin/pwflow")
    assert "could not set up" in failed.communicate()[1]
    assert failed.returncode == 2
    (checkout / "broken").unlink()
    (site_packages,) = checkout.glob(".venv/lib/*/site-packages")
    shutil.rmtree(site_packages / "pip")

    both = [start(checkout / "bin/pwflow") for _ in range(2)]
    assert sorted(finish(process)[1] for process in both) == [False, True]

    (tmp_path / "link").symlink_to("a checkout/bin/pwflow")
    seen, set_up = finish(start("./link", "a b", "", cwd=tmp_path))
    assert (seen["args"], seen["cwd"], set_up) == (["a b", ""], str(tmp_path), False)
    assert {name: value for name, value in seen["env"].items() if name not in ("PWD", "SHLVL", "_")} == ENV

    (checkout / "pyproject.toml").write_text(PYPROJECT + "# changed\n")
    assert finish(start("bin/pwflow", cwd=checkout))[1]

    moved = checkout.rename(tmp_path / "moved")
    assert finish(start(moved / "bin/pwflow"))[0]["file"] == str(moved / "stand_in.py")


def test_a_venv_that_the_user_made_is_not_emptied(checkout):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    (checkout / ".venv/mine").touch()
    assert finish(start(checkout / "bin/pwflow"))[1]
    assert (checkout / ".venv/mine").exists()


@pytest.mark.parametrize(
    ("python3", "message"),
    [
        ("exit 127", "there is no python3"),
        ('case "$*" in -V) echo Python 3.8.1;; *version_info*) exit 1;; esac', "but python3 is Python 3.8.1"),
        ('case "$*" in *ensurepip*) exit 1;; esac', "apt install python3-venv"),
    ],
)
def test_a_python_that_will_not_do_is_explained(checkout, tmp_path, python3, message):
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    (tmp_path / "python3").write_text(f"#!/bin/sh\n{python3}\n")
    (tmp_path / "python3").chmod(0o755)
    process = start(checkout / "bin/pwflow", env={"PATH": str(tmp_path)})
    assert message in process.communicate()[1]
    assert process.returncode == 2
