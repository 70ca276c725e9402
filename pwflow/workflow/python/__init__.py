"""Looks inside Python actions, for `packing` and `fingerprint`."""
