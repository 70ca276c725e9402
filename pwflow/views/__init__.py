"""What people see of a run: its progress, status, reports and exports, the picture of its graph, and its archive."""
