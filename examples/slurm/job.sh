#!/bin/bash
#SBATCH --job-name=primes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=30:00
#
# sbatch job.sh [pwflow's arguments]
#
# pwflow finds the job's nodes and starts a worker on each, so it needs neither -j nor srun.

pwflow "$@"
status=$?

# 143 in a job that is still running: pwflow has stopped ahead of the time limit, and a new job can go on from there.
# A task that is longer than any job needs a checkpoint, or this never ends.
if ((status == 143)) && [[ $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
    sbatch job.sh "$@"
fi
exit $status
