"""Staged storage: runs on hosts that share no file system with the master."""
