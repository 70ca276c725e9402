"""The result cache as a Workflowfile's tasks use it. A run with no cache imports none of this."""
