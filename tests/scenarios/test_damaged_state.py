"""A journal that is cut or damaged, a disk that fills, and how much .pwflow/ holds."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.testbed.needs import need
from tests.testbed.netns import can_make_namespaces

CHAIN = """
    file("a", "source", "cat {input} > {output}")
    file("b", "a", "cat {input} > {output}")
    file("c", "b", "cat {input} > {output}")
    task("default", "c")
"""
MANY = """
    rule("out/{n}", [], "touch {output}")
    task("default", expand("out/{n}", n=range(param("count", 0))))
"""


@pytest.fixture
def journal(project):
    project.workflow(CHAIN)
    project.write("source", "text")
    project.run()
    return project / ".pwflow/journal"


def test_after_a_cut_only_what_is_in_doubt_runs_again(project, journal):
    whole = journal.read_bytes()
    lines = whole.splitlines(keepends=True)
    ends = [len(b"".join(lines[: number + 1])) for number in range(len(lines))]
    for cut in [0, 7, *(end - 1 - 20 * (number % 2) for number, end in enumerate(ends))]:
        journal.write_bytes(whole[:cut])
        kept = [line.decode().split("\t")[1:3] for line in whole[:cut].split(b"\n")[1:-1]]
        doubtful = {name for kind, name in kept if kind == "S"} - {name for kind, name in kept if kind == "D"}
        ran = project.run().ran
        # What has no record is judged by mtimes, so it follows an input that is made again.
        assert ran == [name for name in "abc" if doubtful and name >= min(doubtful)], cut
        assert journal.read_bytes().startswith(whole[: max([0, *(end for end in ends if end <= cut)])])
        assert project.read("c") == "text"
        project.run("-q")


def test_a_newer_format_is_reported_and_the_file_is_kept(project, journal):
    newer = journal.read_bytes().replace(b"pwflow journal 2", b"pwflow journal 99")
    journal.write_bytes(newer)
    for args in ([], ["-n"], ["--clean"]):
        assert "format 99, and this pwflow reads format 2" in project.run(*args, status=2).err
    assert journal.read_bytes() == newer
    assert project.files() == ["a", "b", "c", "source"]
    assert not list(project.path.glob(".pwflow/lock*"))


@pytest.mark.parametrize(
    ("old", "new", "redone"),
    [(b"\tS\ta\t", b"\tS\tz\t", []), (b"\tD\tb\t", b"\tD\tz\t", ["b"]), (b"pwflow journal 2", b"other", [])],
    ids=["start", "success", "header"],
)
def test_after_damage_what_is_in_doubt_runs_again_and_the_file_is_kept(project, journal, old, new, redone):
    damaged = journal.read_bytes().replace(old, new)
    journal.write_bytes(damaged)
    assert list(project.run("-n").reasons)[:1] == redone
    assert journal.read_bytes() == damaged
    run = project.run()
    assert (run.ran, "is kept as .pwflow/journal.damaged" in run.err) == (redone, True)
    assert (project / ".pwflow/journal.damaged").read_bytes() == damaged
    assert project.run().err == "pwflow: nothing to do\n"


def test_an_output_whose_every_record_was_damaged_is_not_adopted_even_runs_later(project, journal):
    journal.write_bytes(journal.read_bytes().replace(b"\tc\t", b"\t?\t"))
    assert project.run("a").ran == []
    assert project.run("-n").reasons == {"c": "its record may have been lost when the journal was damaged"}
    assert project.run().ran == ["c"]


@pytest.fixture
def small_disk(project):
    """Mounts 256 KiB on a folder, in a mount namespace. Gives the prefix that enters it, and the path from here."""
    enter = need("nsenter", apt="util-linux")
    if not can_make_namespaces():
        pytest.skip("needs to make mount namespaces: run as root (in a container, a privileged one)")
    holders = []

    def mount(folder):
        folder.mkdir(exist_ok=True)
        script = 'mount -t tmpfs -o size=256k tmpfs "$0" && echo mounted && read -r line'
        command = ["unshare", "--mount", "sh", "-c", script, folder]
        holders.append(holder := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"mounted\n"
        proc = f"/proc/{holder.pid}"
        return [enter, f"--mount={proc}/ns/mnt", "env", "-C", project.path], Path(f"{proc}/root{folder}")

    yield mount
    for holder in holders:
        holder.communicate()


@pytest.mark.parametrize("room", [0, 4, 48], ids=lambda room: f"{room} KiB")
def test_a_full_disk_stops_the_run_and_the_same_command_resumes(project, small_disk, room):
    project.workflow(MANY.replace("touch {output}", "echo {n} >> executions; touch {output}"))
    prefix, disk = small_disk(project / ".pwflow")
    (disk / "filler").write_bytes(bytes((256 - room) * 1024))
    run = project.run("-s", "-j2", "count=200", prefix=prefix, status=2)
    assert "cannot keep records in .pwflow/: No space left on device" in run.err
    assert not list(disk.glob("lock*"))
    project.await_no_processes()
    text = "".join(path.read_text() for path in disk.glob("journal"))
    started, done = (set(re.findall(rf"\t{kind}\tout/(\d+)\t.*\n", text)) for kind in "SD")
    assert {path.name for path in project.path.glob("out/*")} <= started, "a task ran with no record of its start"
    assert bool(done) == (room == 48)

    (disk / "filler").unlink()
    project.run("-s", "-j2", "count=200", prefix=prefix)
    project.run("-q", "count=200", prefix=prefix)
    executions = project.read("executions").split()
    assert len(set(executions)) == 200
    assert all(executions.count(name) == 1 for name in done)


def test_a_task_that_fills_the_disk_fails_and_is_redone(project, small_disk):
    project.workflow('file("disk/out", [], "head -c 200000 /dev/zero > {output}")')
    prefix, disk = small_disk(project / "disk")
    (disk / "filler").write_bytes(bytes(200_000))
    assert "No space left on device" in project.run("--failed-target", "delete", prefix=prefix, status=2).err
    (disk / "filler").unlink()
    assert project.run(prefix=prefix).ran == ["disk/out"]
    assert (disk / "out").stat().st_size == 200_000


def state_files(project):
    return sorted(str(path.relative_to(project / ".pwflow")) for path in project.path.glob(".pwflow/**/*"))


def test_many_silent_tasks_leave_a_handful_of_files_and_old_runs_are_pruned(project):
    project.workflow(MANY + '    task("list", expand("out/{n}", n=range(9)), "wc -l < {input_list}")\n')
    project.write("pwflow.yml", "keep_runs: 3\n")
    first = project.run("-s", "count=3000")
    assert (len(os.listdir(project / "out")), first.out, first.err) == (3000, "", "")
    [oldest] = project.logs()
    assert state_files(project) == ["journal", "runs", f"runs/{oldest.name}"]
    for _ in range(3):
        project.run("list")
    assert len(project.logs()) == 3
    assert oldest not in project.logs()
    assert set(state_files(project)) <= {"journal", "lists", "runs", *(f"runs/{log.name}" for log in project.logs())}
    assert (project / ".pwflow/journal").read_bytes().count(b"\n") < 3100


def test_runs_with_nothing_to_do_leave_the_log_of_the_last_real_one(project):
    project.workflow('file("out", run="echo made; touch {output}")')
    for _ in range(5):
        project.run("--keep-runs", 3)
    assert len(project.logs()) == 3
    assert "made" in project.run("--log", "out").out


def test_run_logs_can_be_deleted_at_any_time(project):
    project.workflow('file("out", [], "rm -r .pwflow/runs; touch {output}")')
    project.run()
    assert not project.logs()
    assert project.run().started == []
