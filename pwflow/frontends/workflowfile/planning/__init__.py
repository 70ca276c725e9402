"""Turns a run's targets into tasks. Start at plan.py, which drives the search in search.py."""
