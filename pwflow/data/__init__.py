"""Where files are, and the moving of them: storages, transfers, partitions and object stores."""
