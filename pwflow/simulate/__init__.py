"""`--simulate`: the real core on a pretend cluster and clock. Nothing is executed."""
