"""What a run learns from all of the workflow's files, and not only from the one that defines an action."""


def test_a_module_beside_an_included_file_counts(project):
    (project.scratch / "part.py").write_text("import lib")
    (project.scratch / "lib.py").write_text("def value(): return 1")
    project.workflow("""
        include("../scratch/part.py")
        file("out", run=lambda t: open(t.output, "w").write(str(lib.value())))
    """)
    project.run()
    (project.scratch / "lib.py").write_text("def value(): return 22")
    project.run()
    assert project.read("out") == "22"


def test_a_setting_for_an_action_from_a_module_is_refused(project):
    project.write("cfg.py", "DEPTH = 1\ndef work(t): open(t.output, 'w').write(str(DEPTH))")
    project.write("settings.py", "import cfg\ncfg.DEPTH = 5")
    project.workflow("include('settings.py')\nfile('out', run=cfg.work)")
    assert "settings.py:2" in project.run(status=2).err


def test_a_placeholder_of_snakemakes_gets_a_warning(project):
    project.workflow("file('out', run='echo {threads} > {output}')")
    assert "write {cores}" in project.run().err
    assert project.read("out") == "{threads}\n"
