"""The step after each task that asks where its outputs are."""

import textwrap

import pytest

from pwflow.state.journal import LOCATION, Journal

# The second task ends only once the provider has been asked about the first, so there are two questions.
WORKFLOW = """
import threading
from pwflow.locality import inquiry, providers

def locate(self, files):
    open("asked", "a").write("?")
{answer}

providers.WritingHost.locate = locate
inquiry.PATIENCE = {patience}
file("a", [], "touch a")
file("b", "a", "until [ -e asked ]; do sleep 0.02; done; touch b")
task("default", "b")
"""


def run_with(project, answer, patience=60):
    project.workflow(WORKFLOW.format(answer=textwrap.indent(answer, "    "), patience=patience))
    return project.run("-s")


def located(run):
    return {path: hosts for event in run.events("located") for path, hosts in event["files"].items()}


def test_a_file_is_where_it_was_written(project, ssh_hosts):
    project.workflow('file(["a", "b"], [], "touch a b", allow="node2")\nfile("c", "a", "touch c", allow="node1")')
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node1", "node2"]), "c")
    assert located(run) == {"a": ["node2"], "b": ["node2"], "c": ["node1"]}
    assert '"node2"' in Journal(str(project / ".pwflow/journal")).tables["D"]["a"]


def test_another_answer_is_kept_in_the_journal(project):
    run = run_with(project, 'return [["disk1", "disk2"] for file in files]')
    assert located(run) == {"a": ["disk1", "disk2"], "b": ["disk1", "disk2"]}
    assert Journal(str(project / ".pwflow/journal")).tables[LOCATION] == dict.fromkeys("ab", '["disk1","disk2"]')


def test_no_task_waits_for_the_answer(project):
    answer = 'import os\nwhile not os.path.exists("b"): threading.Event().wait(0.02)\nreturn [["disk"]] * len(files)'
    run = run_with(project, answer)
    assert (located(run), run.err) == ({"a": ["disk"], "b": ["disk"]}, "")


@pytest.mark.parametrize(
    ("answer", "patience", "cause"),
    [
        ('raise OSError("the server is down")', 60, "the server is down"),
        ("return [[object()]]", 60, "not a list of hosts"),
        ("threading.Event().wait()", 0.5, "no answer within 0.5 s"),
    ],
    ids=["fails", "nonsense", "hangs"],
)
def test_a_bad_provider_costs_one_warning(project, answer, patience, cause):
    run = run_with(project, answer, patience)
    [warning] = run.err.splitlines()
    assert cause in warning
    assert (run.ran, project.read("asked")) == (["a", "b"], "?")
