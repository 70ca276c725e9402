"""Skipping a test for want of a program, in words that say how to get it."""

from __future__ import annotations

import pytest

from tests.testbed.programs import find_program


def need(program: str, apt: str | None = None, how: str | None = None) -> str:
    """The program's path. Without it the test is skipped, naming the Debian package, or `how` else to get it."""
    path = find_program(program)
    if path is None:
        pytest.skip(f"needs {program}: {how or f'apt-get install {apt or program}'}")
    return path
