"""Settings and values as users write them, and their checks."""
