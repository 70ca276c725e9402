"""What the tests of kills and partitions share: a task that can be caught half way, and ways to catch it."""

import signal
from contextlib import suppress
from itertools import groupby

import psutil

from tests.testbed.roles import by_role, is_gone, send
from tests.testbed.waiting import wait_for

QUICK = ("--heartbeat", "0.5")
"""A lease of 2 s, and a host is lost after 3 s."""

# It appends by name, so a second writer spoils the output, and it signs `trace` for as long as it runs.
_WRITER = """
me="$PWFLOW_HOST $PWFLOW_MARK"
echo first >> "$1"
until echo "$me" >> trace; [ -e go ]; do sleep 0.05; done
echo second >> "$1"
"""
WHOLE = "first\nsecond\n"


def slow_workflow(project, command="bash writer {output}", properties=""):
    """One task, `out`, that stays half written until `finish`."""
    project.write("writer", _WRITER)
    project.workflow(f"file('out', [], {command!r}, {properties})")


def writers(project):
    """The host of each stretch of writing. Two attempts that ran at once show as many stretches."""
    trace = project / "trace"
    lines = trace.read_text().split("\n")[:-1] if trace.exists() else []
    return [line.split()[0] for line, _ in groupby(lines)]


def await_writer(project, number=1):
    """The host of that attempt, once it has written its first half."""
    wait_for(lambda: len(writers(project)) >= number, f"attempt {number} to write", timeout=60)
    return writers(project)[number - 1]


def finish(project, run):
    project.write("go")
    run.wait()
    assert project.read("out") == WHOLE


def roles(project, ssh_hosts=None):
    """A branch carries no sign of its project, so it is looked for under the servers."""
    logins = [process for server in ssh_hosts.servers.values() for process in server.processes()] if ssh_hosts else []
    return by_role({*project.processes(), *logins})


def kill_together(processes):
    """All are stopped first, so that none sees another die."""
    assert send(processes, signal.SIGSTOP)
    send(processes, signal.SIGKILL)


def await_gone(processes):
    wait_for(lambda: all(map(is_gone, processes)), "the processes to end")


def is_paused(processes):
    """A parent that waits for a stopped child to `exec` counts too."""
    states = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if not is_gone(process):
                states.add(process.status())
    return psutil.STATUS_STOPPED in states and states <= {psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP}


def stale_folders(project):
    names = (str(path.relative_to(project.path)) for path in project.path.rglob("*"))
    return [name for name in names if any(sign in name for sign in ("._old_", ".pwflow-", "/lists/", "/lock."))]
