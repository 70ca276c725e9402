"""Running Python actions on a host."""
