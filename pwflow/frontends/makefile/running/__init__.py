"""Runs jobs: as children of this process, or through a dispatcher on the hosts of a cluster."""
