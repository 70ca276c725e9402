"""Tasks, paths and resources, as every front end produces them."""
