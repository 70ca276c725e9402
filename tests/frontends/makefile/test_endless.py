"""A makefile that never ends is refused before it fills the memory."""

import pytest


@pytest.mark.parametrize("name", ["/dev/zero", "-"])
def test_an_endless_makefile_is_refused(project, name):
    with open("/dev/zero", "rb") as zeros:
        assert "limit of 256 MiB" in project.run("-f", name, stdin=zeros, status=2).err
