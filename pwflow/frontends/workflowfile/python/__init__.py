"""Python actions: packing them for the hosts, and telling when they have changed."""
