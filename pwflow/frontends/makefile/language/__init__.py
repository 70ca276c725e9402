"""Variables, their expansion, and the built-in functions."""
