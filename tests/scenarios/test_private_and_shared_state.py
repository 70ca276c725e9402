"""Who can read and write what pwflow stores, and that it holds no value of `env`."""

import json
import os
import stat

import pytest

TOKEN = "dummy-token-0123456789"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("source", ['open("../token").read()', 'param("token", "")'], ids=["file", "parameter"])
def test_no_stored_file_holds_a_value_of_env(project, source):
    (project.path.parent / "token").write_text(TOKEN)
    project.workflow(f"""
        token = {source}
        file("out", run="echo using $DB; echo $DB > ../seen; touch {{output}}", env={{"DB": token}})
        file("other", "out", "cat ../seen; false")

        @file("action", env={{"URL": "https://" + token[::-1]}})
        def action(t):
            raise ValueError(__import__("os").environ["URL"])
    """)
    project.write("pwflow.yml", "archive: archive\n")
    run = project.run("-k", "other", "action", *[f"token={TOKEN}"] * ("param" in source), status=2)
    assert f"using {TOKEN}" in run.out
    assert any(name.endswith("report.html") for name in project.files())
    for path in filter(os.path.isfile, project.path.rglob("*")):
        assert TOKEN.encode() not in path.read_bytes() and TOKEN[::-1].encode() not in path.read_bytes(), path
    shown = project.run("--log", "out").out
    assert "using ${DB}" in shown and "with $DB as it was" in shown


def test_values_that_differ_between_tasks_are_masked_in_their_own_events(project):
    project.workflow("""
        task("default", [
            file(f"sample{n}", run="echo $ID $NAME; touch {output}",
                 env={"ID": f"patient-{n}", "NAME": f"sample{n}", "CODE": "4821", "PATH": f"/opt/{n}:/usr/bin:/bin"})
            for n in range(3)
        ])
    """)
    run = project.run()
    assert sorted(event["text"] for event in run.events("output")) == [f"${{ID}} sample{n}\n" for n in range(3)]
    assert "4821" not in json.dumps([event["env"] for event in run.events("attempt_started")])
    assert "$TASK_PATH set to the task's PATH" in project.run("--log", "sample1").out


@pytest.mark.parametrize("wanted", [0o600, 0o664])
def test_the_journal_keeps_its_mode_when_it_is_rewritten(project, wanted):
    project.workflow('rule("o/{n}", run="echo > {output}")\ntask("default", expand("o/{n}", n=range(1200)))')
    project.run("-s", "o/0")
    journal = project / ".pwflow/journal"
    journal.chmod(wanted)
    before = journal.stat().st_ino
    project.run("-s")
    assert (journal.stat().st_ino != before, mode(journal)) == (True, wanted)


@pytest.mark.parametrize(
    "folder, umask, made, journal",
    [
        (0o2775, 0o22, 0o2775, 0o664),
        (0o755, 0o22, 0o755, 0o644),
        (0o2770, 0o77, 0o2700, 0o600),
        (0o1777, 0o22, 0o755, 0o644),
    ],
    ids=["group folder", "own folder", "private umask", "sticky"],
)
def test_what_is_made_in_a_group_folder_is_the_groups(project, folder, umask, made, journal):
    project.workflow("""
        file("res/deep/d/", "Workflowfile", "mkdir {output}own; stat -c %a .pwflow/lists > {output}f; cat {input_list}")
    """)
    project.path.chmod(folder)
    project.run(umask=umask)
    folders = [".pwflow", ".pwflow/runs", "res", "res/deep", "res/deep/d", "res/deep/d/own"]
    assert {mode(project / name) for name in folders} | {int(project.read("res/deep/d/f"), 8)} == {made}
    assert mode(project / ".pwflow/journal") == journal


def test_no_stored_file_or_failed_command_holds_the_password_of_a_url(project):
    project.workflow("""
        task("default", ["a", "b", "c", "d"])
        file("d", run="true https://example.invalid/x?token=hunter2; touch {output}")
        file("a", run="echo https://bob:hunter2@example.invalid/x https://hunter2@example.invalid; touch {output}")
        file("b", run="false 'https://example.invalid/x?v=1&token=hunter2' ftp://bob:$FTP_PASSWORD@example.invalid")
        file("c", run=lambda t: int("postgres://bob:hunter2@example.invalid"))
    """)
    failure = project.run("-k", status=2).err
    assert "x?v=1&token=${URL_SECRET}' ftp://bob:$FTP_PASSWORD@example.invalid" in failure
    project.run("--report", "report.html")
    for path in [project / "report.html", *(project / ".pwflow").rglob("*")]:
        assert not (path.is_file() and b"hunter2" in path.read_bytes()), path
    assert "https://bob:${URL_SECRET}@example.invalid/x" in project.run("--log", "a").out
