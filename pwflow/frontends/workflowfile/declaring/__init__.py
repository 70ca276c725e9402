"""Running a Workflowfile, and what it declares."""
