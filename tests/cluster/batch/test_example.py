"""examples/slurm, run both ways that its README gives."""

import shutil
from pathlib import Path

from tests.checkout import CHECKOUT
from tests.project import PWFLOW
from tests.testbed import account

EXAMPLE = CHECKOUT / "examples/slurm"


def test_the_job_script_and_the_pool(project, slurm):
    shutil.copytree(EXAMPLE, project.path, dirs_exist_ok=True)
    account.hand_over(project.path)
    path = f"PATH={Path(PWFLOW).parent}:{project.env['PATH']}"
    # One minute is less than pwflow needs to leave in with this grace, so the first job only submits the second.
    job = slurm.run("env", path, "sbatch", "--parsable", "-t1", "job.sh", "--grace=100", "pieces=10", cwd=project.path)
    project.await_file("primes.txt", "78498\n")
    slurm.await_no_jobs()
    assert "reaches its time limit" in project.read(f"slurm-{job}.out")
    assert "11 tasks done" in project.read(f"slurm-{int(job) + 1}.out")
    assert len(project.run("-j", "pools.yml", "pieces=20").ran) == 11
    assert project.read("primes.txt") == "148933\n"
