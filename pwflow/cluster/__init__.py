"""The hosts of a run: which they are, and how they are reached."""
