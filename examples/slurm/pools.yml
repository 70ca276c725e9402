# For `pwflow -j pools.yml` on a login node. Add your site's partition and account.
slurm:
  time: 30m
  cores: 4
  max_jobs: 2
