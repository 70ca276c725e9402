"""What is kept in `.pwflow/`: journal, lock and run logs."""

FOLDER = ".pwflow"
LINGER = FOLDER + "/linger"
