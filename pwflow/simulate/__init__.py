"""`--simulate`: the real scheduler on a simulated cluster and clock. No task is executed."""
