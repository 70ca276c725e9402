"""Performs the core's actions and turns what happens into events."""
