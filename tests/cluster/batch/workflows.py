"""Workflowfiles that several modules run."""

# Each task says where it began, and then waits for the file `go`.
HELD = """
    rule("{n}.out", [], "echo $PWFLOW_HOST >> {n}.began; until test -e go; do sleep 0.05; done; "
         "echo $PWFLOW_HOST $PWFLOW_ATTEMPT ${SLURM_JOB_ID:-none} > {output}", **%r)
    task("default", expand("{n}.out", n=range(%d)))
"""
# Its first attempt runs until it is told to stop, and saves its work then. Slurm says that twice, and may
# reach a child of the shell first, whose death must not end the task.
SAVING = """
    file("model", [], "if test -e saved; then cp saved {output}; exit; fi; "
         "save() { trap '' TERM; sleep 0.2; echo $SLURM_JOB_ID > saved; exit 1; }; "
         "trap save TERM; : > began; while :; do sleep 0.1 || :; done", checkpoint="saved")
"""
PARENTS = "p=$$; while test $p -gt 1; do cat /proc/$p/comm; p=$(ps -o ppid= -p $p | tr -d ' '); done"


def held(tasks, **properties):
    return HELD % (properties, tasks)


def begun(project):
    return sorted(host for path in project.path.glob("*.began") for host in path.read_text().split())
