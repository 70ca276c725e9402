"""Turns the lines of makefiles into variables and rules."""
