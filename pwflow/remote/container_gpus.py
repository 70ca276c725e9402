"""The leased GPUs, in words that Podman and Docker cannot mistake.

A lease is in CUDA's numbers, which put the fastest first, and count only those that a job's cgroup allows. The engines
count all of the machine's, by their slots. Only a UUID means the same to both.
"""

from __future__ import annotations

import glob
import os
import subprocess
import sys

from pwflow.remote.machine import read_or_empty

_CDI_SPECS = ("/etc/cdi/*", "/var/run/cdi/*")
_PATIENCE = 120
# In a process of its own, since the driver reads its variables only once.
_ASK_CUDA = """
import ctypes, sys, uuid
cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == 0:
    for number in range(int(sys.argv[1])):
        if cuda.cuDeviceGet(ctypes.byref(device), number) == 0 and cuda.cuDeviceGetUuid(raw, device) == 0:
            print("GPU-" + str(uuid.UUID(bytes=raw.raw)))
"""
_known: dict[tuple[str, str], list[str]] = {}


def devices_for(engine: str, ids: list[str], numbering: str) -> list[str]:
    """`numbering` is the task's CUDA_DEVICE_ORDER. Where no UUIDs will do, the ids stay as they are. Raises OSError."""
    leased = ",".join(ids)
    if "MIG-" in leased:  # CUDA would name the whole card, and not the slice
        return ids
    uuids = _known.get((leased, numbering)) or _ask_cuda(leased, numbering, len(ids))
    if len(uuids) != len(ids):
        return ids
    _known[leased, numbering] = uuids
    return uuids if engine == "docker" or _are_in_cdi(uuids) else ids


def _ask_cuda(leased: str, numbering: str, count: int) -> list[str]:
    argv = [sys.executable, "-I", "-S", "-c", _ASK_CUDA, str(count)]
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": leased, "CUDA_DEVICE_ORDER": numbering}
    try:
        answer = subprocess.run(argv, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise OSError(f"CUDA's driver did not name GPU {leased} within {_PATIENCE} s") from None
    return [line for line in os.fsdecode(answer.stdout).splitlines() if line.startswith("GPU-")]


def _are_in_cdi(uuids: list[str]) -> bool:
    """Specifications from older NVIDIA toolkits have only numbers."""
    paths = (path for pattern in _CDI_SPECS for path in glob.glob(pattern) if path.endswith((".json", ".yaml")))
    specs = "\n".join(map(read_or_empty, paths))
    return all(uuid in specs for uuid in uuids)
