"""Measurements of speed and memory. See docs/speed.md."""
