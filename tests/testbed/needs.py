"""Skipping a test for want of a program, in words that say how to get it."""

from __future__ import annotations

from pathlib import Path

import pytest

from tests.testbed.programs import find_program


def need(program: str, apt: str | None = None, how: str | None = None) -> str:
    """The program's path. Without it the test is skipped, naming the Debian package, or `how` else to get it."""
    path = find_program(program)
    if path is None:
        pytest.skip(f"needs {program}: {how or f'apt-get install {apt or program}'}")
    return path


def need_openssh() -> None:
    need("ssh", apt="openssh-client")
    need("sshd", apt="openssh-server")


def need_variant_calling() -> Path:
    """For the example of that name. Returns the folder of its data."""
    for program in ("bowtie2", "samtools", "bcftools"):
        need(program)
    data = Path("/usr/share/doc/bowtie2/examples")
    if not (data / "reads/reads_1.fq.gz").exists():
        pytest.skip("needs Bowtie 2's example data: apt-get install bowtie2-examples")
    return data
