"""The warning for a project script that a task runs, however it is named, and does not declare."""

import re

WORKFLOW = """
    import subprocess, sys
    TOOL = "global.sh"

    def helper(t):
        sh(f"cat /dev/null | bash helper.sh {t.output}")

    @file("action", params={"tool": "param.sh"}, needs="declared.sh")
    def action(t):
        sh(["bash", TOOL, t.output])
        sh("bash declared.sh && cat data.sh")
        command = f"bash {t.params.tool} {t.output}"
        sh(command)
        subprocess.run([sys.executable, "plain.py"] + t.output)
        helper(t)
        sh(["touch", t.output])

    file("quoted", [], 'bash "{params.tool}" > {output}', params={"tool": "two words.sh"})
    file("list", [], "{params.run} {params.data} > {output}", params={"run": ["bash", "list.sh"], "data": "data.sh"})
    file("needed", [], "bash {params.tool} > {output}", params={"tool": "declared.sh"}, needs="declared.sh")
    rule("{n}.row", [], "bash {params.tool} > {output}", params=lambda w: {"tool": f"row{w.n}.sh"})
    rule("{n}.step", [], "bash step{n}.sh > {output}", setup="source env.sh")
    task("default", ["action", "quoted", "list", "needed", "1.row", "2.row", "1.step"])
"""
BY_ACTION = ["global.sh", "helper.sh", "param.sh", "plain.py"]
BY_COMMAND = ["list.sh", "row1.sh", "row2.sh", "step1.sh", "two words.sh"]


def test_scripts_named_by_values_and_in_python_actions_get_one_warning_each(project):
    project.workflow(WORKFLOW)
    for name in (*BY_ACTION, *BY_COMMAND, "declared.sh", "data.sh", "env.sh"):
        project.write(name)
    warned = re.findall(r"Workflowfile:\d+: the (\w+) runs (.*), but .*; add needs='\2'", project.run().err)
    expected = [("action", name) for name in BY_ACTION] + [("command", name) for name in BY_COMMAND]
    assert sorted(warned) == [*expected, ("setup", "env.sh")]
