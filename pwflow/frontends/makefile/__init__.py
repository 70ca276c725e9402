"""The Makefile front end: it reads and builds as GNU make 4.3 does."""

USUAL_NAMES = ("GNUmakefile", "makefile", "Makefile")

SUBMAKE = "PWFLOW_SUBMAKE"
"""Set for a command that names $(MAKE): what it starts is to read a Makefile, even beside a Workflowfile."""
DISPATCHER = "PWFLOW_DISPATCHER"
"""The variable that tells a nested make how to reach the dispatcher of the make around it."""
