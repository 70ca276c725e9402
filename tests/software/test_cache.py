"""`software_cache`: bundles of environments and of named folders, in a folder or a bucket."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.software.workflows import ONE, did
from tests.testbed import gcs

MODELS = """
fetch = "echo fetched >> $NOTES/builds; echo 42 > models/weights; ln -s weights models/best"
use = "[ -e models/weights ] || (" + fetch + "); cat models/best > {output}; "
file("out", run=use + param("then", "true"), caches={"models": "models"})
"""


def forget(project):
    shutil.rmtree(project / ".pwflow/software")


def test_a_bucket(project, kit, s3):
    project.workflow(ONE)
    project.env |= s3.env
    project.write("pwflow.yml", "software_cache: s3://bucket/software\n")
    assert did(project.run()) == ["building", "built", "stored"]
    assert len(list(s3.bucket.glob("software/*.bundle"))) == 1
    forget(project)
    assert did(project.run("-B")) == ["restored"]
    assert project.read("out") == "first\n"

    forget(project)
    refused = project.run("-B", env={"FSSPEC_S3_SECRET": "wrong"})
    assert "warning: cannot look for kit in s3://bucket/software" in refused.err
    assert (did(refused), refused.ran) == (["building", "built"], ["out"])


def test_googles_client_keeps_bundles_and_archives_in_an_emulator(project, kit, netns_hosts):
    project.workflow(ONE)
    project.env |= gcs.CLIENT
    project.write("pwflow.yml", "software_cache: gs://bucket/software\narchive_outputs: [out]\n")
    with gcs.gcs_emulator(netns_hosts):
        first = project.run("--archive", "gs://absent/runs", prefix=netns_hosts.prefix())
        forget(project)
        second = project.run("-B", "--archive", "gs://bucket/runs", prefix=netns_hosts.prefix())
        stored = gcs.objects(netns_hosts)
    assert (did(first), did(second)) == (["building", "built", "stored"], ["restored"])
    assert "not archived in gs://absent/runs: no such bucket" in first.err
    top = "runs/" + project.logs()[-1].stem
    assert stored[f"{top}/outputs/out"] == len("first\n")
    assert {f"{top}/{name}" for name in ("run.json", "log.jsonl", "report.html")} <= stored.keys()


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data[:-1] + b"?", lambda data: b"<html>"])
def test_a_damaged_bundle_is_built_anew_and_replaced(project, kit, damage):
    project.workflow(ONE)
    project.write("pwflow.yml", "software_cache: cache\n")
    project.run()
    [bundle] = project.path.glob("cache/*")
    bundle.write_bytes(damage(bundle.read_bytes()))
    forget(project)
    run = project.run("-B")
    assert "the cache's bundle of kit is passed over" in run.err
    assert did(run) == ["building", "built", "stored"]
    forget(project)
    assert did(project.run("-B")) == ["restored"]


def test_a_named_folder_is_kept_when_it_has_changed_and_no_task_has_failed(project, kit):
    project.workflow(MODELS)
    project.write("pwflow.yml", "software_cache: cache\n")
    assert did(project.run("then=false", status=2)) == []
    assert did(project.run()) == ["stored"]

    shutil.rmtree(project / "models")
    assert did(project.run("-B")) == ["restored"]
    assert (project.read("out"), kit()) == ("42\n", ["fetched"])
    assert (project / "models/best").is_symlink()

    project.write("models/weights", "mine\n")
    assert did(project.run("-B")) == ["stored"]
    assert project.read("out") == "mine\n"


@pytest.mark.parametrize("flag", ["--software-cache", "--archive"])
def test_without_the_extra_a_url_gives_the_install_command(project, flag):
    project.workflow('file("out", run="touch out")')
    start = "import sys; sys.modules['s3fs'] = None; from pwflow.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", start, flag, "s3://b/x"], cwd=project.path, capture_output=True, text=True
    )
    assert (done.returncode, project.files()) == (2, [])
    assert done.stderr.endswith("s3:// needs more packages: pip install s3fs\n")


def test_a_silent_server_holds_up_neither_the_tasks_nor_the_end(project, kit, s3):
    project.workflow(ONE)
    start = "from pwflow.data import object_store as o; o._PATIENCE = 0.4; from pwflow.cli.main import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = project.env | s3.env | {"FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        argv = [sys.executable, "-c", start, "--software-cache", "s3://b/x", "--archive", "s3://b/y"]
        done = subprocess.run(argv, cwd=project.path, env=env, capture_output=True, text=True)
    assert (done.returncode, project.read("out")) == (0, "first\n")
    assert done.stderr.count("its server has not answered") == 2
