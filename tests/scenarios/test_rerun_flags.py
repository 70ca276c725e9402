"""The flags that look, force, accept and clean, and the outputs that `keep` guards from them."""

from tests.scenarios.rerunning import CHAIN, GROWING, chain, forget, set_time, snapshot


def test_question_exits_with_1_only_while_there_is_work(project):
    chain(project)
    assert project.run("-q").out == ""
    project.write("src", "new\n")
    assert project.run("-q", status=1).out == ""
    assert project.read("end") == "one\n"


def test_why_traces_a_target_back_to_the_part_that_changed(project):
    chain(project)
    assert project.run("--why", "end").out == "end (Workflowfile:1): it is up to date\n"
    assert "source" in project.run("--why", "src").out
    project.edit("-n1", "-n2")
    assert project.run("--why", "end").out.splitlines() == [
        "end (Workflowfile:1): its input mid will be remade",
        "  mid: its command changed",
    ]


def test_what_if_reruns_the_readers_of_a_file_and_leaves_it_alone(project):
    chain(project)
    assert project.run("-n", "-W", "src").reasons["mid"] == "its input src is taken as changed"
    assert project.run("-W", "./mid").ran == ["end"]
    assert project.run().ran == []
    assert "no task reads other" in project.run("-W", "other", status=2).err


def test_always_make_reruns_everything_and_force_just_the_named(project):
    chain(project, CHAIN + '    task("both", ["mid", "end"])')
    assert project.run("-B").ran == ["end", "mid"]
    assert project.run("-n", "--force", "end").reasons == {"end": "it is forced"}
    assert project.run("--force", "end").ran == ["end"]
    assert project.run("--force", "both").ran == ["end", "mid"]
    project.run("--force", status=2)


def test_touch_accepts_existing_outputs_without_changing_them(project):
    chain(project)
    project.edit("-n1", "-n2")
    project.write("end", "by hand\n")
    stamps = [(project / name).stat().st_mtime_ns for name in ("mid", "end")]
    assert project.run("-nt").out == "would accept mid\nwould accept end\n"
    project.run("-q", status=1)
    assert project.run("-t").out == "accepted mid\naccepted end\n"
    assert project.run().ran == []
    assert [(project / name).stat().st_mtime_ns for name in ("mid", "end")] == stamps
    project.run("--clean", status=2)
    assert project.files() == ["end", "src"]


def test_touch_makes_no_file_and_accepts_a_half_written_one_only_by_name(project):
    project.workflow(CHAIN.replace("{input} > {output}", "{input} > {output}; false"))
    project.write("src", "one\n")
    assert "mid is not accepted: mid does not exist" in project.run("-t", status=2).err
    assert project.files() == ["src"]
    project.run("--failed-target", "leave", status=2)
    assert "may be half written" in project.run("-t", status=2).err
    project.run("-q", "mid", status=1)
    project.run("-t", "mid")
    project.run("-q", "mid")


def test_clean_removes_what_the_targets_made_and_can_be_previewed(project):
    chain(project)
    before = snapshot(project)
    assert project.run("--clean", "-n").out == "would remove end\nwould remove mid\n"
    assert snapshot(project) == before
    assert project.run("--clean", "mid").out == "removed mid\n"
    project.run("--clean")
    assert project.files() == ["src"]
    assert project.run().ran == ["end", "mid"]


def test_clean_leaves_what_was_adopted_or_altered(project):
    chain(project)
    project.write("end", "edited\n")
    assert "end stays: it was altered after it was made" in project.run("--clean", status=2).err
    project.run()
    forget(project)
    project.run()
    assert "mid stays: pwflow did not make it" in project.run("--clean", status=2).err
    assert project.files() == ["end", "end._old_", "mid", "src"]


def test_clean_removes_directories_side_files_and_checkpoints(project):
    project.workflow("""
        task("default", ["d/", "x.bam", "mine/"])
        file("d/", run="mkdir {output}sub; echo 1 > {output}sub/f; touch state", checkpoint="state")
        file("mine/", run="echo 1 > {output}f")
        file("x.bam", run="echo 1 > {output}; echo 2 > {output}.bai", atomic=True)
    """)
    project.run()
    project.edit(".bai", ".csi")
    project.run()
    project.write("mine/notes", "by hand")
    assert project.files() == ["d/sub/f", "mine/f", "mine/notes", "state", "x.bam", "x.bam.csi"]
    project.run("--clean", status=2)
    assert project.files() == ["mine/f", "mine/notes"]
    assert not (project / "d").exists()


def test_clean_reaches_behind_later_and_says_when_it_cannot(project):
    project.workflow(GROWING)
    project.write("names", "a b")
    project.run()
    project.run("--clean")
    assert project.files() == ["names"]
    project.run()
    project.write("names", "a")
    assert "what later(list) would add stays" in project.run("--clean", status=2).err
    assert project.files() == ["a.out", "b.out", "names"]


DECLARED_LATE = """
    task("default", later("list", lambda: file("late", "list", "cp {input} {output}")))
    file("list", run="date +%N > {output}")
"""


def test_forcing_a_group_forces_what_later_adds_to_it_and_not_what_that_waits_for(project):
    project.workflow(DECLARED_LATE)
    project.run()
    assert list(project.run("-n", "--force", "default").reasons) == project.run("--force", "default").ran == ["late"]


def test_why_finds_a_task_that_later_declares(project):
    project.workflow(DECLARED_LATE)
    project.run()
    project.edit("cp", "cp -p")
    assert project.run("--why", "late").out == "late (Workflowfile:1): its command changed\n"
    assert project.run("late").ran == ["late"]
    (project / "list").unlink()
    assert "unknown until list is built" in project.run("--why", "late").out


KEPT = CHAIN.replace('-n1 {input} > {output}"', '-n1 {input} > {output}", keep=True')


def test_a_kept_output_is_remade_only_when_forced_by_name(project):
    chain(project, KEPT)
    project.write("src", "new\n")
    for flags, ran in ([], []), (["-W", "src"], []), (["-B"], ["end"]), (["--force", "end"], ["end"]):
        run = project.run(*flags)
        assert run.ran == ran and "mid is kept although its input src changed" in run.err
    assert "mid stays: it is marked keep" in project.run("--clean").err
    assert project.run("--force", "mid").ran == ["mid"]
    assert (project.read("mid"), project.read("mid._old_")) == ("new\n", "one\n")


def test_touch_ends_the_warning_about_a_kept_output(project):
    chain(project, KEPT)
    project.write("src", "new\n")
    assert project.run("-t").out == "accepted mid\n"
    assert "warning" not in project.run().err


def test_readers_follow_an_edit_to_a_stale_kept_output_that_has_no_record(project):
    project.workflow(KEPT)
    project.write("src")
    for seconds, text in enumerate(["first\n", "second\n"]):
        project.write("mid", text)
        set_time(project, seconds, "mid")
        assert project.run().ran == ["end"]
        assert project.read("end") == text
