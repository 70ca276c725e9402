"""A listing that could not be written is an error."""

import pytest


@pytest.mark.parametrize("flag", ["-n", "-T", "--help", "--show-config"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_listing_onto_a_full_disk_is_an_error(project, flag, unbuffered):
    project.workflow('task("default", [file(f"out{n}", run="touch {output}") for n in range(1000)])')
    with open("/dev/full", "w") as full:
        run = project.run(flag, stdout=full, env={"PYTHONUNBUFFERED": unbuffered}, status=2)
    assert run.err.endswith("pwflow: cannot write to standard output: No space left on device\n")
