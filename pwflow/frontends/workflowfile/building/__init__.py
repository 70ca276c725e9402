"""Building a Workflowfile's tasks with a master: checks, attempts and their records."""
