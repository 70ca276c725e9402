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


LEADS = """
    import os
    from pathlib import Path
    file("computed", "in", "cat data/$(cut -c1-4 < in).txt > {output}")
    file("listed", "list", "xargs cat < {input} > {output}")
    file("looped", "list", "while read -r name; do cat $name; done < {input} > {output}")
    file("scripted", "in", "python3 script.py > {output}")
    file("configured", "conf.json", "python3 conf.py {input} > {output}")
    file("folder", [], "perl -e 'open F, shift() . q(/text.txt); print <F>' data > {output}")
    file("prefix", [], "perl -e 'open F, shift() . q(.txt); print <F>' data/text > {output}")
    file("beside", "data/text", "perl -e 'open F, shift() . q(.txt); print <F>' {input} > {output}")
    file("size", "in", lambda t: Path(t.output).write_text(str(os.path.getsize(f"data/{open(t.input).read(4)}.txt"))))
    file("plain", "in", "perl -pe 1 {input} > {output}")
    ALL = "beside computed configured folder listed looped prefix scripted size".split()
    task("default", [*ALL, "plain"])
"""


def test_files_behind_a_computed_name_a_list_or_a_folder_count(project, cache, copy):  # noqa: F811
    project.workflow(LEADS)
    files = {
        "data/text": "x",
        "data/text.txt": "one\n",
        "list": "data/text.txt\n",
        "conf.json": '{"path": "data/text.txt"}',
        "script.py": "print(open('data/%s.txt' % open('in').read(4)).read(), end='')",
        "conf.py": "import json, sys; print(open(json.load(open(sys.argv[1]))['path']).read(), end='')",
    }
    for name, text in files.items():
        project.write(name, text)
    made = project.run().ran
    same, other = copy(*files), copy(*files)
    same.write("notes.md", "of no task")
    assert same.run().ran == ["looped"]  # nothing at all is known of the names that it reads
    other.write("data/text.txt", "another\n")
    assert other.run().ran == [name for name in made if name != "plain"]
    assert {other.read(name) for name in made} == {"another\n", "8", "text\n"}


def test_outputs_further_upstream_count_behind_a_list_or_a_folder(project, cache, copy):  # noqa: F811
    project.workflow("""
        task("default", ["joined", "sizes"])
        file("res/part", "in", "cp in {output}")
        file("list", "res/part", "echo {input} > {output}")
        file("joined", "list", "xargs cat < {input} > {output}")
        file("sizes", "list", "ls -l res | awk 'NR > 1 {{print $5}}' > {output}")
    """)
    project.run()
    same = copy()
    assert same.run().ran == [] and same.files() == ["in", "joined", "pwflow.yml", "sizes"]
    other = copy()
    other.write("in", "another\n")
    other.run("list")
    for each in (copy(), other):
        each.write("in", "another\n")
        each.run()
        assert (each.read("joined"), each.read("sizes")) == ("another\n", "8\n")


def test_folders_and_computed_names_outside_the_project_count(project, cache, copy, tmp_path):  # noqa: F811
    (lab := tmp_path / "lab").mkdir()
    (lab / "run.py").write_text("import lib")
    project.workflow(f"""
        from pathlib import Path
        file("folder", [], "perl -e 'open F, shift() . q(/db.1); print <F>' {lab} > {{output}}")
        file("prefix", [], "perl -e 'open F, shift() . q(.1); print <F>' {lab}/db > {{output}}")
        file("glob", [], "cat {lab}/db.* > {{output}}")
        file("script", [], "python3 -B {lab}/run.py > {{output}}")
        file("opened", [], lambda t: Path(t.output).write_text(Path("{str(lab / "db.1")[::-1]}"[::-1]).read_text()))
        file("untracked", [], "perl -e 'print 1' {lab} > {{output}}", untracked=["{lab}/"])
        task("default", ["folder", "glob", "opened", "prefix", "script", "untracked"])
    """)

    def fill(text):
        (lab / "db.1").write_text(text)
        (lab / "lib.py").write_text(f"print({text!r}, end='')")

    fill("old")
    made = project.run().ran[:-1]
    assert copy().run().ran == ["opened"]
    fill("new")
    project.run("--clean")
    for each in (project, copy()):
        each.run()
        assert {each.read(name) for name in made} == {"new"}


def test_a_folder_of_too_many_files_keeps_a_result_to_its_project(project, cache, copy, tmp_path):  # noqa: F811
    (lab := tmp_path / "lab").mkdir()
    for number in range(1001):
        (lab / str(number)).touch()
    project.workflow(f"""file("out", [], "perl -e 'print 1' {lab} > out")""")
    project.run()
    assert copy().run().ran == ["out"]
    project.run("--clean")
    assert project.run().ran == []


def test_an_outside_file_that_is_edited_while_it_is_read_is_not_taken_for_the_tasks(project, cache, copy):  # noqa: F811
    (ref := project.scratch / "ref.txt").write_text("old")
    project.workflow(f"""file("out", [], "cat {ref} > out; until [ -e {ref.parent}/go ]; do sleep .02; done")""")
    run = project.start()
    project.await_file("out", "old")
    ref.write_text("new")
    (project.scratch / "go").touch()
    run.wait()
    other = copy()
    assert other.run().ran == ["out"] and other.read("out") == "new"


def test_the_modes_of_inputs_count(project, cache, copy):  # noqa: F811
    project.workflow("""
        file("last", ["b", "d/"], "cp b last")
        file("a", "in", "cp in a")
        file("b", "a", "cp a b")
        file("d/", "a", "cp a d/f")
    """)
    project.run()
    for mode in (0o755, 0o600):
        for has_run in (False, True):
            other = copy()
            (other / "in").chmod(mode)
            assert len(other.run().ran) == (0 if has_run else 4)
            other.run("d/")
            assert [(other / name).stat().st_mode & 0o777 for name in ("last", "d/f")] == [mode, mode]
    other = copy()
    (other / "in").chmod(0o664)
    assert other.run("a").ran == []
    (other / "a").chmod(0o744)
    other.run("b")
    assert (other / "b").stat().st_mode & 0o100


def test_a_staged_result_that_lacked_or_lost_a_file_serves_no_other_project(project, cache, copy, ssh_hosts):  # noqa: F811
    project.workflow("""
        task("default", ["plain", "logged", "stranded", "tested", "unsent"])
        file("plain", "in", "cp in plain; cp in plain.side")
        file("logged", "in", "cp in logged; mkdir -p logs; echo ran >> logs/all")
        file("stranded", "in", "cp in stranded; mkdir -p stats; wc -c < in > stats/size")
        file("tested", [], "if [ -e flag ]; then echo yes; else echo no; fi > {output}")
        file("unsent", "in", "perl -e 'open F, shift() . q(.more); print 1, <F>' {input} > {output}")
    """)
    project.write("flag")
    project.write("in.more", "more")
    project.run("-j", ssh_hosts.write_hosts(project.scratch, ["node1"], storage="staged", cores=1))
    other = copy("flag", "in.more")
    assert other.run().ran == ["stranded", "tested", "unsent"]
    assert [other.read(name) for name in ("stats/size", "tested", "unsent")] == ["5\n", "yes\n", "1more"]
