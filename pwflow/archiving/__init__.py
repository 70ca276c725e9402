"""A record of each run, kept in the folder or at the URL that `archive` names."""
