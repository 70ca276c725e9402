"""Background processes that open an output only long after their command has ended."""

import sys

COMPUTE = """
import sys, time
while time.process_time() < 3:
    pass
open(sys.argv[1] + "part", "w").write("computed")
"""


def test_those_that_will_write_are_waited_for_and_a_monitor_is_not(project):
    project.write("compute.py", COMPUTE)
    project.workflow(f"""
        task("default", [
            file("appended", run="echo first > {{output}}; (sleep 4; echo second >> {{output}}) &"),
            file("looped/", run="for n in 1 2; do sleep 2; touch {{output}}$n; done &"),
            file("computed/", run="{sys.executable} compute.py {{output}} &"),
            file("watched/", run="while true; do date >> {{output}}log; sleep 600; done & touch {{output}}f"),
        ])
    """)
    run = project.run("-j4")
    assert (project.read("appended"), project.read("computed/part")) == ("first\nsecond\n", "computed")
    assert (project / "looped/2").exists()
    assert [event["task"] for event in run.events("attempt_ended") if "stragglers" in event] == ["watched"]
