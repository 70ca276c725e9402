"""Batch systems: the allocation that a run is in, and the jobs that it submits."""
