"""Carries out the scheduler's actions, and turns what happens into events for it. Start at `master.py`."""
