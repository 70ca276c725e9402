"""The real master in a world that one seed decides. See docs/fault-simulation.md."""
