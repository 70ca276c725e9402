"""What a master needs of a workflow for each attempt: its order, its records, and where its files are."""
