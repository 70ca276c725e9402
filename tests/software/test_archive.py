"""`archive`: what is stored of a run, however it ends, and what happens if that fails."""

import json
import shutil
import signal
import subprocess

import pytest

from tests.checkout import CHECKOUT, FIXTURES

WORKFLOW = """
RATE, HOW = param("rate", 0.1), param("how", "true")
file("results/score", run=f"echo {RATE} > {{output}}")
file("results/plots/", run="echo plot > {output}/a.svg")
file("results/last", ["results/score", "results/plots/"], f"echo half > {{output}}; {HOW}")
file("scratch", run="touch {output}")
task("default", ["scratch", "results/last"])
"""
HANGS = "how=touch begun; sleep 1000"


@pytest.fixture
def archive(project):
    project.workflow(WORKFLOW)
    project.write("pwflow.yml", f"archive: {project.scratch}/archive\narchive_outputs: [results]\n")
    return project.scratch / "archive"


def contents(folder):
    record = json.loads((folder / "run.json").read_text())
    return record, sorted(
        str(path.relative_to(folder / "outputs")) for path in folder.glob("outputs/**/*") if path.is_file()
    )


def test_a_run_is_stored_with_its_commit_parameters_and_chosen_outputs(project, archive):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@localhost"]
    for words in ("init -q", "add Workflowfile", "commit -qm first", "remote add origin https://me:token@localhost/a"):
        subprocess.run(git + words.split(), cwd=project.path, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.path, text=True).strip()
    project.run("rate=0.5", "how=true a-secret-value", "--trial", "rate=0.5", env={"KEY": "a-secret-value"})
    [log] = project.logs()
    record, outputs = contents(folder := archive / "rate=0.5" / log.stem)
    assert (record["outcome"], record["parameters"]) == ("done", {"rate": 0.5, "how": "true ${KEY}"})
    assert (record["git"]["commit"], record["git"]["modified"]) == (commit, False)
    assert record["git"]["remote"] == "https://localhost/a"
    assert outputs == ["results/last", "results/plots/a.svg", "results/score"]
    assert (folder / "log.jsonl").read_bytes() == log.read_bytes()
    assert "made by pwflow" in (folder / "report.html").read_text()
    page = (CHECKOUT / "docs/archives.md").read_text()
    assert [key for key in record if f"`{key}`" not in page] == []


def test_a_private_output_stays_private_and_a_password_in_a_url_is_left_out(project, archive):
    project.run("how=chmod 600 results/last; true ftp://me:pass@word@host/file")
    record, _ = contents(folder := archive / project.logs()[-1].stem)
    assert (folder / "outputs/results/last").stat().st_mode & 0o777 == 0o600
    assert record["parameters"]["how"].endswith(" ftp://host/file")


def test_a_failed_run_has_neither_half_written_nor_outdated_outputs(project, archive):
    project.run()
    project.edit("echo {RATE}", "false; echo {RATE}")
    project.run("--failed-target", "leave", status=2)
    record, outputs = contents(archive / project.logs()[-1].stem)
    assert (record["outcome"], outputs) == ("failed", ["results/plots/a.svg"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_is_stored_at_once_and_a_killed_one_on_request(project, archive, number):
    run = project.start(HANGS)
    project.await_file("begun")
    assert "no run is waiting" in project.run("--archive-pending").err
    run.process.send_signal(number)
    run.wait(130 if number == signal.SIGINT else -number)
    if number == signal.SIGKILL:
        project.run("--archive-pending")
    record, outputs = contents(folder := archive / project.logs()[0].stem)
    expected = ("interrupted", ["results/plots/a.svg", "results/score"]) if number == signal.SIGINT else ("killed", [])
    assert (record["outcome"], outputs) == expected
    assert (folder / "report.html").exists()


def test_a_failed_upload_keeps_the_runs_result_and_is_repeated_with_that_runs_outputs(project, archive, s3):
    project.env |= s3.env
    flags, wrong = ("--archive", "s3://bucket/runs", "--keep-runs", 1), {"FSSPEC_S3_SECRET": "wrong"}
    assert "this run is not archived in s3://bucket/runs" in project.run("rate=1", *flags, env=wrong).err
    second = project.run("rate=2", "how=false", *flags, env=wrong, status=2)
    assert "1 failed: results/last" in second.err
    assert "1 earlier run could not be archived" in second.err
    (project / "pwflow.yml").unlink()
    project.run("--archive-pending", env=wrong, status=2)

    project.run("--archive-pending")
    folders = sorted(s3.bucket.glob("runs/*"))
    assert [(folder / "outputs/results/score").read_text() for folder in folders] == ["1.0\n", "2.0\n"]
    assert all((folder / name).stat().st_size for folder in folders for name in ("log.jsonl", "report.html"))
    assert list(project.path.glob(".pwflow/archiving/*")) == []


def test_a_pattern_that_matches_nothing_is_warned_of(project, archive):
    assert "'reslts/*' matches no output" in project.run("--archive-outputs", "reslts/*").err


def test_a_stored_sample_of_a_pending_run_can_be_archived(project, archive):
    shutil.copytree(FIXTURES / "software-1/archiving", project / ".pwflow/archiving")
    project.run("--archive-pending")
    [folder] = archive.glob("first/*")
    assert contents(folder)[0]["outcome"] == "done"
    assert (folder / "log.jsonl").exists()
