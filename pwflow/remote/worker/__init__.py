"""The process that runs tasks on a host."""
