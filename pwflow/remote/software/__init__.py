"""Building and entering environments and containers on a host."""
