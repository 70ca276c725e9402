"""Runs the tests of batch systems against Debian 13's Slurm and HTCondor, which are too slow to set up for each change.

It needs root and debootstrap. Further arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.checkout import CHECKOUT
from tests.testbed import debian13

SLURM = ("allocation", "cancelled_jobs", "example", "joining", "lingering", "makefiles", "mpi", "pools", "slurm_sites")
FILES = {"slurm": [f"test_{name}.py" for name in SLURM], "condor": ["condor_checks.py"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FILES)
    parser.add_argument("--root", type=Path, default="/var/tmp/pwflow-debian13", help="is built once, and kept")
    options, for_pytest = parser.parse_known_args()
    debian13.build(options.root)
    files = [f"tests/cluster/batch/{name}" for key in FILES if options.only in (None, key) for name in FILES[key]]
    # Without an accounting database, Slurm 24.11 lets any account into any partition.
    files += ["--deselect", "tests/cluster/batch/test_slurm_sites.py::test_a_job_that_can_never_start[account]"]
    variables = os.environ | {debian13.VARIABLE: str(options.root.resolve()), "PWFLOW_TEST_NO_SKIP": "1"}
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", *files, *for_pytest], cwd=CHECKOUT, env=variables))


if __name__ == "__main__":
    main()
