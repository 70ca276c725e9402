"""The real scheduler, lanes and lease in a world that one seed decides. See docs/fault-simulation.md."""
