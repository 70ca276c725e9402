"""The ways of starting a worker on a host."""
