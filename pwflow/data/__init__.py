"""Where files are stored, and how they get to the hosts that need them."""
