"""A terminal, and projects with runs to look at."""

import shutil

import pytest

from tests.checkout import FIXTURES
from tests.project import Project
from tests.views.terminal import Terminal

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "<script>document.title='owned'<.script>",
    '=HYPERLINK("x")',
    "[red]{{7*7}} \x1b[2J '\\\" é\udcff",
]
LOUD = "</pre></template></script><script>document.title=1</script><img src=//example.invalid/x>"


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.close()


@pytest.fixture(scope="session")
def finished_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    project = Project(folder / "project", folder / "scratch")
    project.workflow(f"""
        rule("part/{{n}}.txt", [], "echo making {{n}}; echo {{n}} > {{output}}")
        parts = expand("part/{{n}}.txt", n=range(6))
        file("wide", parts, "sleep 0.6; cat {{input}} > {{output}}", cores=4, mem="1G")
        file("last", ["wide", "source.txt"], "cp wide last")
        file("flaky", [], "[ $PWFLOW_ATTEMPT = 2 ]; touch {{output}}", retry=1)
        odd = [file(name, [], "touch -- {{output}}") for name in {HOSTILE!r}]
        rule("bad/{{n}}", [], "echo {{params.x}} >&2; echo no sample {{n}} >&2; exit 3", params={{"x": {LOUD!r}}})
        file("never", "bad/0", "touch never")
        task("default", ["last", "flaky", odd, "never", expand("bad/{{n}}", n=range(30))])
    """)
    project.write("source.txt")
    project.run("-j4", "part/0.txt")
    project.closing = project.run("-j4", "-k", status=2).err
    yield project
    project.close()


@pytest.fixture
def finished(finished_once, project):
    """A copy of a project with two runs: one of a single task, then one with retries, failures and odd names."""
    shutil.copytree(finished_once.path, project.path, dirs_exist_ok=True)
    project.closing, project.hostile, project.loud = finished_once.closing, HOSTILE, LOUD
    return project


@pytest.fixture
def released(project):
    """The logs of the first release: a failed run, then a killed one."""
    shutil.copytree(FIXTURES / "runs-1", project / ".pwflow/runs")
    return project
