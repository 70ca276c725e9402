"""A Makefile whose target can be caught half written."""

HALVES = """\
whole: half ; cp half whole
half: source
\techo first > half; test ! -e hold || { echo $$$$ > pid; exec sleep 60; }; test ! -e fail
\techo second >> half
"""


def start_and_hold(project, *args):
    project.write("hold")
    run = project.start(*args)
    project.await_file("pid", "\n")
    (project / "hold").unlink()
    return run
