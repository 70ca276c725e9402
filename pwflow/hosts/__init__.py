"""Hosts files, and the commands that reach a host."""
