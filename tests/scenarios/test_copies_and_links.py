"""Copies that are set aside reach no reader, and links in outputs keep leading to their files."""

import os

import pytest

FLAKY = 'file("res/a", run="echo partial > {output}; [ -e fixed ]; echo whole > {output}")\n'


def test_the_copy_of_a_failure_goes_with_the_next_success(project):
    project.workflow(FLAKY)
    project.run(status=2)
    assert project.files() == ["res/a._fail_"]
    project.write("fixed")
    project.run()
    assert project.files() == ["fixed", "res/a"]


def test_a_failed_copy_that_the_user_has_edited_is_never_deleted(project):
    project.workflow(FLAKY)
    project.run(status=2)
    project.write("res/a._fail_", "my notes")
    project.run(status=2)
    project.write("fixed")
    project.run()
    assert sorted(map(project.read, project.files())) == ["", "my notes", "whole\n"]


def test_copies_that_stay_are_moved_out_of_a_folder_before_a_task_reads_it(project):
    project.workflow(FLAKY + 'file("out", "res/", "cat res/* > {output}", after="res/a")')
    project.write("fixed")
    project.write("res/b._old_", "no copy of ours\n")
    project.run()
    project.write("res/a", "edited by hand\n")
    assert "the copies set aside in it are now in res._old_/" in project.run("out").err
    assert project.read("out") == "whole\nno copy of ours\n"
    assert project.read("res._old_/a._old_") == "edited by hand\n"
    assert project.run("out").ran == []


@pytest.mark.parametrize("name", ["x" * 255, "é" * 127], ids=["ascii", "utf-8"])
@pytest.mark.parametrize("atomic", [False, True])
def test_an_output_may_have_the_longest_name(project, name, atomic):
    project.workflow(f'file({name!r}, "in", "cat {{input}} > {{output}}; grep -q good {{input}}", atomic={atomic})')
    for text, status in [("good", 0), ("bad", 2), ("worse", 2), ("good again", 0)]:
        project.write("in", text)
        project.run(status=status)
    assert (project.files(), project.read(name)) == (["in", name], "good again")


LINKS = {
    "relative": "ln -sr {input} LINK",
    "absolute": "ln -s $PWD/{input} LINK",
    "for the final place": "ln -s $(realpath -m --relative-to=$(dirname FINAL) {input}) LINK",
    "to a side file": "cp {input} SIDE; ln -sr SIDE LINK",
    "absolute, to a side file": "cp {input} SIDE; ln -s $PWD/SIDE LINK",
    "to another output": "cp {input} {output[1]}; ln -sr {output[1]} LINK",
}


@pytest.mark.parametrize("output, inner", [("res/x", ""), ("res/x/", "link"), ("x/", "a/b/link")])
def test_links_lead_to_the_same_files_after_an_atomic_task_has_published_them(project, output, inner):
    for number, command in enumerate(LINKS.values()):
        outputs = [output.replace("x", f"x{number}"), f"other/{number}"]
        link = "{output[0]}" + inner
        command = command.replace("LINK", link).replace("FINAL", outputs[0] + inner)
        command = command.replace("SIDE", f"$(dirname {{output[0]}})/side{number}")
        command = f"mkdir -p $(dirname {link}); touch {{output[1]}}; {command}"
        with (project / "Workflowfile").open("a") as file:
            print(f"file({outputs}, 'in', {command!r}, atomic=True)", file=file)
    project.write("in", "data")
    targets = [f"other/{number}" for number in range(len(LINKS))]
    project.run(*targets)
    for number, kind in enumerate(LINKS):
        link = project / (output.replace("x", f"x{number}") + inner)
        assert (link.read_text(), os.readlink(link).startswith("/")) == ("data", "absolute" in kind), kind
    assert project.run(*targets).ran == []


@pytest.mark.parametrize("link", ["ln -sr {input}/f", "ln -s $PWD/{input}"])
def test_a_link_deep_in_a_directory_keeps_its_temp_also_in_runs_for_other_targets(project, link):
    project.workflow(f"""
        file("bundle/", "reads/", "mkdir {{output}}a; {link} {{output}}a/link")
        file("reads/", run="echo data > {{output}}f", temp=True)
        file("count", "reads/", "wc -l < reads/f > {{output}}")
    """)
    for target in ("bundle", "bundle", "count"):
        assert "the temp reads stays, since bundle links to it" in project.run(target).err
        assert project.read("reads/f") == "data\n"
    project.edit(link, "cp -r {input}")
    project.run("bundle")
    assert not (project / "reads").exists()
