"""Tasks that show how many of them run at once, by files and not by clocks."""

from itertools import accumulate

MEET = """
def meet(number, group="all"):
    '''A command that logs its start and end, and cannot end until `number` of its group have started.'''
    return (
        f"echo + $PWFLOW_HOST $PWFLOW_TASK $CUDA_VISIBLE_DEVICES >> log; echo >> met.{group};"
        f"until [ $(wc -l < met.{group}) -ge {number} ]; do sleep 0.02; done;"
        "echo - $PWFLOW_HOST $PWFLOW_TASK $CUDA_VISIBLE_DEVICES >> log; touch {output}"
    )
"""


def workflow(project, text):
    project.write("meeting.py", MEET)
    project.workflow(text)
    project.write("Workflowfile", "from meeting import meet\n" + project.read("Workflowfile"))


def moments(project):
    """After each start or end, what is running: a list of (host, task, gpus)."""
    running = []
    for line in project.read("log").splitlines():
        sign, host, task, *gpus = line.split()
        entry = host, task, tuple(gpus[0].split(",")) if gpus else ()
        running = [*running, entry] if sign == "+" else [other for other in running if other != entry]
        yield running


def most_at_once(project, host=None):
    steps = (
        1 if line[0] == "+" else -1 for line in project.read("log").splitlines() if host in (None, line.split()[1])
    )
    return max(accumulate(steps))
