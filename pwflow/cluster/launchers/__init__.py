"""The ways of starting a worker on a host. `base.py` has the protocol and the table that chooses among them."""
