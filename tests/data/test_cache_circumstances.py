"""What a task asks about its user and its project is part of its key in the result cache."""

from tests.data.test_result_cache import cache, copy  # noqa: F401 (fixtures)


def test_the_user_and_the_files_that_a_task_tests_for_count(project, cache, copy):  # noqa: F811
    project.workflow("""
        import os
        from pathlib import Path
        task("default", ["user", "py-user", "flag.out", "beside", "py-os", "py-path", "plain"])
        file("user", [], "echo $USER > {output}")
        file("py-user", [], lambda t: Path(t.output).write_text(os.environ["LOGNAME"]))
        rule("{n}.out", [], "if [ -f {n} ]; then echo yes; else echo no; fi > {output}")
        file("beside", "in", "(test -e {input}.idx || echo no; echo .) > {output}")
        file("py-os", [], lambda t: Path(t.output).write_text(str(os.path.exists("flag"))))
        file("py-path", [], lambda t: Path(t.output).write_text(str(Path("flag").exists())))
        file("plain", "in", "test -e in && cp in plain && test -s plain")
    """)
    project.env |= {"USER": "ann", "LOGNAME": "ann"}
    project.run()
    bob, flagged = copy(), copy()
    bob.env |= {"USER": "bob", "LOGNAME": "bob"}
    assert bob.run().ran == ["py-user", "user"]
    assert bob.read("user") + bob.read("py-user") == "bob\nbob"
    flagged.write("flag")
    flagged.write("in.idx")
    assert flagged.run().ran == ["beside", "flag.out", "py-os", "py-path"]
