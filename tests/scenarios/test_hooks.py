"""`@on("success")` and `@on("failure")`."""

WORKFLOW = """
    file("a", run="test ! -e broken; touch {output}", untracked="broken")

    @on("success")
    def well(result):
        print("well", *result.ran)

    @on("failure")
    def badly(result):
        print("badly", *result.failed)
"""


def test_a_hook_is_called_only_after_a_run_that_did_work(project):
    project.workflow(WORKFLOW)
    project.write("broken")
    assert project.run(status=2).out == "badly a\n"
    (project / "broken").unlink()
    assert "well" not in project.run("-n").out
    assert project.run().out == "well a\n"
    assert project.run().out == ""


def test_a_hook_that_fails_is_reported_and_the_others_are_called(project):
    project.workflow('    on("success")(lambda: 1 / 0)' + WORKFLOW)
    run = project.run(status=2)
    assert "Workflowfile:1: ZeroDivisionError" in run.err
    assert run.out == "well a\n"
    assert project.run().started == []


def test_an_error_after_work_began_is_a_failure(project):
    project.workflow(WORKFLOW + '    task("default", later("a", lambda: 1 / 0))')
    assert project.run(status=2).out.startswith("badly")


def test_an_unknown_event_is_refused(project):
    project.workflow('on("sucess")(print)')
    assert "Workflowfile:1: on takes 'success' or 'failure', not 'sucess'" in project.run(status=2).err
