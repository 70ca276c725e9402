"""Batch systems: reading an allocation, and submitting, polling and cancelling jobs. Start with `base.py`."""
