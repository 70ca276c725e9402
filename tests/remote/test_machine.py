"""Cores and memory, within affinity and the limits of either kind of cgroup."""

import os

import pytest

from pwflow.remote.machine import usable_cores, usable_memory

V1 = "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n3:cpuset:/other\n0::/\n"
V2 = "0::/job/step\n"


def lay_out(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root)


def quota(folder, microseconds):
    return {f"cpu/{folder}cpu.cfs_quota_us": f"{microseconds}\n", f"cpu/{folder}cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 16),
        (V2, {"job/step/cpu.max": "max 100000\n"}, 16),
        (V2, {"job/step/cpu.max": "400000 100000\n"}, 4),
        (V2, {"job/step/cpu.max": "800000 100000\n", "job/cpu.max": "125000 50000\n"}, 2),
        (V2, {"job/step/cpu.max": "10000 100000\n"}, 1),
        (V2, {"job/step/cpu.max": "6400000 100000\n"}, 16),
        (V2, {"cpu.max": "300000 100000\n"}, 3),  # in a container, the top of the mount is its own cgroup
        (V1, quota("job/step/", -1), 16),
        (V1, quota("job/step/", -1) | quota("job/", 600000), 6),
        (V1, quota("other/", 100000), 16),
    ],
)
def test_the_tightest_limit_on_cores_binds(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    assert usable_cores(lay_out(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V2, {"job/step/memory.max": "max\n", "job/memory.max": "1000000\n"}),
        (V1, {"memory/memory.limit_in_bytes": f"{2**63}\n", "memory/job/step/memory.limit_in_bytes": "1000000\n"}),
    ],
)
def test_the_tightest_limit_on_memory_binds(tmp_path, membership, files):
    assert usable_memory(lay_out(tmp_path, membership, files)) == 1_000_000
