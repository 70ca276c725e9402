"""What a task prints may be a result, so a run that could not write it has failed."""


def test_a_full_disk_under_standard_output_fails_the_run_but_loses_no_work(project):
    project.workflow('file("out", run="seq 1000; touch {output}")')
    with open("/dev/full", "w") as full:
        assert "cannot write to standard output: No space left" in project.run(stdout=full, status=2).err
    assert project.run().ran == []
