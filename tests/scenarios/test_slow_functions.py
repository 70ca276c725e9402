"""Functions of the Workflowfile that take long on the master."""

import pytest

# It returns only if the ticking task has gone on for far longer than a lease, and its output has been taken.
WAIT = """
    import os, time

    def slow(value):
        end = time.monotonic() + 60
        while not os.path.exists("ticked") and time.monotonic() < end:
            time.sleep(0.05)
        assert os.path.exists("ticked")
        return value

    tick = "touch began; for n in $(seq 50); do seq 10000; sleep 0.05; done; touch {output}"
    file("ticked", run=tick)
    file("first", run="until [ -e began ]; do sleep 0.02; done; touch {output}")
"""


@pytest.mark.parametrize(
    "second",
    ['later("first", lambda *_: slow([]))', 'file("second", "first", "touch {output}", cores=lambda t: slow(1))'],
    ids=["later", "cores"],
)
def test_tasks_go_on_meanwhile(project, second):
    project.workflow(WAIT + f'    task("default", ["ticked", {second}])')
    run = project.run("-j2", "--heartbeat", "0.25")
    assert run.started.count("ticked") == 1
    assert not run.events("host_lost")
