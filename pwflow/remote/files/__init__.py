"""Stamps of files, the care of a task's outputs, and file transfers."""
