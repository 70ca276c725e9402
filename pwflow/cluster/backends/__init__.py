"""Batch systems: reading an allocation, and submitting, watching and cancelling jobs."""
