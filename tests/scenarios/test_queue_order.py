"""The order in which ready tasks start, on a real worker."""

import pytest

ORDERED = """
    def step(name, input=(), **properties):
        return file(name, input, "touch {output}", **properties)

    task("default", [step("a2", step("a1")), step("b3", step("b2", step("b1"))), step("c1", EXTRA)])
"""


@pytest.mark.parametrize(
    ("policy", "extra", "order"),
    [
        ("critical", "()", "b1 a1 b2 a2 b3 c1"),
        ("critical", "time='1h'", "c1 b1 a1 b2 a2 b3"),
        ("fifo", "()", "a1 b1 c1 a2 b2 b3"),
        ("lifo", "()", "c1 b1 b2 b3 a1 a2"),
        ("lifo", "priority=-1", "b1 b2 b3 a1 a2 c1"),
        ("lifo-hrf", "()", "b1 b2 a1 a2 b3 c1"),
    ],
)
def test_the_queue_policy_sets_the_order(project, policy, extra, order):
    project.workflow(ORDERED.replace("EXTRA", extra))
    assert " ".join(project.run("-j1", "--queue", policy).started) == order


def test_the_default_order_learns_from_earlier_runs(project):
    project.workflow("""
        task("default", [file(f"quick{i}", run="touch {output}") for i in range(3)])
        task("default", file("slow", run="sleep 2; touch {output}"))
    """)
    assert project.run("-j1").started[-1] == "slow"
    assert project.run("-j1", "-B").started[0] == "slow"
