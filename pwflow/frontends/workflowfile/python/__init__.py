"""Python actions on the master: packing.py sends them to hosts, and fingerprint.py tells when they have changed."""
