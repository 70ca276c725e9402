"""Hosts that come and go during a run: the jobs of pools, joiners, draining, and the end of the master's own job."""
