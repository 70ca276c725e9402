"""Runs a Workflowfile, and keeps what it declares."""
