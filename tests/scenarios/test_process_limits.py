"""Low limits on open files or processes make a worker run fewer tasks at a time."""

import pytest


@pytest.mark.parametrize("limit", ["-n 128", "-Sn 128"])
def test_a_large_j_under_a_low_limit_on_open_files(project, limit):
    project.workflow("""
        rule("o/{n}", run="sleep 0.1; echo {n} > {output}")
        task("default", expand("o/{n}", n=range(60)))
    """)
    run = project.run("-j60", "--retry", "0", prefix=("bash", "-c", f'ulimit {limit}; exec "$@"', "bash"))
    assert len(run.ran) == len(run.started) == 60
