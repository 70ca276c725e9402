"""A recipe that notes its cores while it runs, and stays until a gate opens."""

from tests.testbed.waiting import wait_for

_NOTE = "$(or $(CORES),1) >> $(TOP)/log"
CROWD = f"@echo +{_NOTE}; until test -e $(TOP)/gate; do sleep 0.01; done; echo -{_NOTE}"


def most_at_once(project, run, expected):
    def totals():
        changes = [int(line) for line in project.read("log").split()] if (project / "log").exists() else []
        return [sum(changes[:end]) for end in range(len(changes) + 1)]

    wait_for(lambda: max(totals()) >= expected, f"{expected} cores to be in use")
    project.write("gate")
    run.wait()
    return max(totals())
