"""A gathered result survives the loss of its inputs."""

import pytest


@pytest.fixture
def data(project):
    project.write("ref.fa", "ref\n")
    return project.write("data/a.txt", "precious\n")


@pytest.mark.parametrize("inputs", ['glob("data/*.txt")', '"data/"'])
def test_a_gather_with_no_input_left_is_refused_until_it_is_forced(project, data, inputs):
    project.workflow(f'file("all", {inputs}, "cat data/*.txt > {{output}} || :", needs="ref.fa")')
    project.run()
    data.unlink()
    assert "would be made from nothing" in project.run(status=2).err
    assert project.read("all") == "precious\n"
    project.run("--force", "all")
    assert project.read("all") == ""


def test_a_gather_that_loses_one_kind_of_input_keeps_its_old_result(project, data):
    project.workflow('file("all", ["ref.fa", glob("data/*.txt")], "cat {input} > {output}")')
    other = project.write("data/b.txt")
    project.run()
    other.unlink()
    project.run()
    assert not (project / "all._old_").exists()
    data.unlink()
    project.run()
    assert (project.read("all"), project.read("all._old_")) == ("ref\n", "ref\nprecious\n")


def test_a_source_that_is_taken_out_of_the_workflow_is_no_loss(project, data):
    project.workflow('file("all", "ref.fa", "echo {input} > {output}")')
    project.run()
    project.edit('"ref.fa"', "[]")
    assert project.run().ran == ["all"]
