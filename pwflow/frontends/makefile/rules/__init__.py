"""Targets and rules as they were read, and the searches for rules and files."""
