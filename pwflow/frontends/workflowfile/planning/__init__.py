"""From targets to tasks: the search through declarations and rules."""
