"""Pictures of a workflow's graph, from plain data that any front end can give."""
