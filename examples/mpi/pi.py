"""Integrates 4 / (1 + x^2) from 0 to 1. Each rank takes a share of the steps, and the first writes the sum."""

import socket
import sys
from pathlib import Path

from mpi4py import MPI

steps, output = int(sys.argv[1]), Path(sys.argv[2])
world = MPI.COMM_WORLD
share = sum(4 / (1 + ((step + 0.5) / steps) ** 2) for step in range(world.rank, steps, world.size))
total = world.reduce(share)
hosts = world.gather(socket.gethostname())
if world.rank == 0:
    output.write_text(f"pi is {total / steps:.9f}, from {world.size} ranks on {', '.join(sorted(set(hosts)))}\n")
