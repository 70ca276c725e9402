"""The Makefile front end: it reads and builds as GNU make 4.4 does."""

MAKE_VERSION = "4.4.1"
MAKE_PROGRAMS = ("make", "gmake", "gnumake")
USUAL_NAMES = ("GNUmakefile", "makefile", "Makefile")

SUBMAKE = "PWFLOW_SUBMAKE"
"""Set for a command that names $(MAKE): what it starts is to read a Makefile, even beside a Workflowfile."""
DISPATCHER = "PWFLOW_DISPATCHER"
"""The variable that tells a nested make how to reach the dispatcher of the make around it."""
OVERRIDES = "PWFLOW_RULES"
"""The variable that hands `rules:` and `--set` down to nested makes."""
REQUESTS = "PWFLOW_REQUESTS"
"""Under -n on a cluster, names the file in which each make notes what its recipes ask for."""
