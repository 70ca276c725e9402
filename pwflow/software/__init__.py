"""The software that tasks ask for: reading it on the master, and having hosts build or restore it."""
