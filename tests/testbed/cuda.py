"""A stand-in for CUDA's driver, whose numbers are not the machine's, as in a job that is confined to some GPUs."""

import subprocess
from pathlib import Path

from tests.testbed.needs import need

CARDS = ["GPU-00010203-0405-0607-0809-0a0b0c0d0e0f", "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f"]
"""In CUDA's own order. With CUDA_DEVICE_ORDER=PCI_BUS_ID it is the reverse."""

_SOURCE = """
#include <stdlib.h>
#include <string.h>

static const char *visible;
static int by_slot;

int cuInit(unsigned flags) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    by_slot = order && !strcmp(order, "PCI_BUS_ID");
    visible = getenv("CUDA_VISIBLE_DEVICES");
    return 0;
}

int cuDeviceGet(int *device, int number) {
    if (!visible || 2 * number >= strlen(visible)) return 101;
    *device = number;
    return 0;
}

int cuDeviceGetUuid(char *uuid, int device) {
    for (int at = 0; at < 16; at++) uuid[at] = 16 * ((visible[2 * device] == '1') ^ by_slot) + at;
    return 0;
}
"""


def build_driver(folder: Path) -> dict[str, str]:
    """Returns the variables with which programs load it."""
    argv = [need("gcc"), "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(argv, input=_SOURCE, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
