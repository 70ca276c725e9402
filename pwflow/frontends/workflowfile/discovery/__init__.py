"""Finds the files and variables that a task names without declaring them. Start at scanner.py.

Commands and scripts are interpreted approximately. Nothing is executed or imported.
"""
