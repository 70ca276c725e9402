"""What is kept in `.pwflow/`: journal, lock and run logs."""

FOLDER = ".pwflow"
LINGER = FOLDER + "/linger"
RECEIPT = FOLDER + "/runs/{}.make"
"""An empty file for a make on a cluster. While it is there, so is the journal that knows that run's attempts."""
