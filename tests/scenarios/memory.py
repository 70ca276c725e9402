"""Learning how much memory a master took at most."""

import re

REPORT_PEAK = "import atexit; atexit.register(lambda: open('peak', 'w').write(open('/proc/self/status').read()))\n"
"""A line for a Workflowfile."""


def peak_mib(project, name="peak"):
    """From a copy of a process's status file."""
    return int(re.search(r"VmHWM:\s*(\d+)", project.read(name))[1]) / 1024
