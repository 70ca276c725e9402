"""Finds the files and variables that a task names without declaring them. Nothing is executed or imported."""
