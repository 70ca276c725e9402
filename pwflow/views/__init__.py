"""What people see of a run, drawn from its events."""
