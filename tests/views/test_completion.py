"""Tab in real shells."""

import subprocess
from pathlib import Path

import pytest

from tests.project import PWFLOW
from tests.testbed.needs import need

SHELLS = {
    "bash": (["--norc", "--noprofile"], ""),
    "zsh": (["-f"], "autoload -U compinit; compinit -u -D; "),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_flags_values_and_targets(project, terminal, shell):
    flags, preparation = SHELLS[shell]
    project.write(
        "sub/Workflowfile",
        """
print("noise")
param("depth", 3)
rule("made/{n}.txt", [], "true")
with namespace("qc"):
    task("plots", [], "true")
task("default", ["made/only.txt", file("it's $(here)", [], "true")])
""",
    )
    terminal.resize(160, 24)
    options = terminal.options(PS1="ready> ", PATH=f"{Path(PWFLOW).parent}:{project.env['PATH']}", HISTFILE="")
    options["env"] = project.env | options["env"]
    process = subprocess.Popen([need(shell), *flags], cwd=project.path, **options)
    try:
        terminal.await_text("ready>")
        terminal.type(f'{preparation}eval "$(pwflow --completion {shell})"; echo loaded$((1+1))\n')
        terminal.await_text("loaded2\nready>")
        terminal.type("pwflow --stat\t--on-failure=co\t-C su\t qc:p\tm\t\tdep\t5 it\t\x01printf '<%s>' \n")
        terminal.await_text(
            "<--status><--on-failure=continue><-C><sub/><qc:plots><made/only.txt><depth=5><it's $(here)>"
        )
        assert "noise" not in terminal.text
    finally:
        process.kill()
        process.wait()


def test_logged_tasks_are_offered_and_a_broken_workflow_is_silent(finished):
    finished.write("Workflowfile", "raise SystemExit(")
    assert finished.run("--completion", "zsh", "--", "pwflow --log fl").out == "flaky\n"
    broken = finished.run("--completion", "zsh", "--", "pwflow fl")
    assert broken.out + broken.err == ""
