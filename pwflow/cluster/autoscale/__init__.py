"""Hosts that come and go during a run."""
