"""A real file system on a loop device, which is stopped without a flush, as by a power cut."""

import fcntl
import os
import struct
import subprocess
from pathlib import Path

import pytest

from tests.testbed.needs import need
from tests.testbed.netns import can_make_namespaces

SHUTDOWN, NO_FLUSH = 0x8004587D, 2


@pytest.fixture
def disk(project):
    """Mounts an image on `disk/`, in a mount namespace. Gives the prefix that enters it, and a function for the cut."""
    enter, mkfs = need("nsenter", apt="util-linux"), need("mkfs.ext4", apt="e2fsprogs")
    if not (can_make_namespaces() and os.path.exists("/dev/loop-control")):
        pytest.skip("needs mount namespaces and loop devices: run as root (in a container, a privileged one)")
    image, folder = project.scratch / "image", project / "disk"
    folder.mkdir()
    subprocess.run([mkfs, "-q", image, "32M"], check=True, capture_output=True)
    script = 'while mount -o loop "$0" "$1" && echo mounted && read -r line; do umount "$1"; done'
    command = ["unshare", "--mount", "sh", "-c", script, image, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        inside = Path(f"/proc/{holder.pid}/root{folder}")

        def cut():
            fd = os.open(inside, os.O_RDONLY)
            assert os.major(os.fstat(fd).st_dev) == 7 and os.fstat(fd).st_dev != folder.stat().st_dev, "not the image"
            with open(inside / "unrelated", "w") as other:  # this commits the sizes and mtimes of all files
                os.fsync(other.fileno())
            fcntl.ioctl(fd, SHUTDOWN, struct.pack("I", NO_FLUSH))
            os.close(fd)
            holder.stdin.write(b"\n")
            assert holder.stdout.readline() == b"mounted\n"

        yield [enter, f"--mount=/proc/{holder.pid}/ns/mnt", "env", "-C", project.path], cut, inside


@pytest.mark.parametrize("count", [1, 20])
def test_outputs_are_on_disk_when_a_run_has_ended(project, disk, count):
    prefix, cut, inside = disk
    project.workflow(f"""
        fill = "fallocate -l {{size}} {{output}}; head -c {{size}} /dev/zero | tr -c x x 1<> {{output}}"
        rule("disk/{{size}}", run=fill)
        task("default", expand("disk/{{size}}", size=[2_000_000, *range(1000, {1000 + count})]))
    """)
    project.run("-j1", prefix=prefix)
    cut()
    for size in [2_000_000, *range(1000, 1000 + count)]:
        assert set((inside / str(size)).read_bytes()) == set(b"x"), size
    assert project.run(prefix=prefix).ran == []


def test_a_make_syncs_a_disk_that_can_hold_no_witness_and_leaves_nothing_there(project, disk):
    prefix, cut, inside = disk
    (inside / "Makefile").write_text("out: ; echo text > $@\n")
    project.run("-C", "disk", "-f", "Makefile", prefix=prefix)
    cut()
    assert (inside / "out").read_text() == "text\n"
    assert {*os.listdir(inside)} - {"unrelated", "lost+found"} == {"Makefile", "out"}
