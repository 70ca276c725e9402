"""What people see of a run, drawn from its events; and the pictures and archives made of it."""
