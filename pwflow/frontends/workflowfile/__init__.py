"""The Workflowfile front end: declarations, rule search, commands and freshness."""
