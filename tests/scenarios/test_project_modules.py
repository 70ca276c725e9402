"""Python actions and the user's own modules: what reruns them, and what cannot reach a host."""

import pytest

WRITE = """
@file("out")
def write(t):
    open(t.output, "w").write(str({}))
"""


def test_a_module_beside_a_workflowfile_elsewhere_counts_wherever_the_folder_is(project):
    folder = project.scratch / "flow"
    folder.mkdir()
    (folder / "Workflowfile").write_text("import lib\nHERE = __file__" + WRITE.format("lib.value(HERE)"))
    (folder / "lib.py").write_text("def value(_): return 1")
    project.run("-f", folder / "Workflowfile")
    folder = folder.rename(project.scratch / "moved")
    assert project.run("-f", folder / "Workflowfile").ran == []
    (folder / "lib.py").write_text("def value(_): return 22")
    assert "the module lib.py" in project.run("-n", "-f", folder / "Workflowfile").reasons["out"]
    project.run("-f", folder / "Workflowfile")
    assert project.read("out") == "22"


@pytest.mark.parametrize("read", ["cfg.C['a']", "helper()"])
def test_data_that_a_module_loads_counts_if_the_action_reads_it(project, read):
    project.write("cfg.py", "import json, time\nC = json.load(open('c.json'))\nUNREAD = time.time()")
    project.write("c.json", '{"a": 1}')
    project.workflow("import cfg\ndef helper(): return cfg.C['a']" + WRITE.format(read))
    project.run()
    assert project.run().ran == []
    project.write("c.json", '{"a": 2}')
    assert "the value cfg.C" in project.run("-n").reasons["out"]
    project.run()
    assert project.read("out") == "2"


CONFIG = "DEPTH = 1\nOTHER = 1\nSIZES = dict(a=1)\ndef depth(): return DEPTH"


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("cfg.DEPTH = param('depth', 5)", "cfg.DEPTH"),
        ("cfg.DEPTH += 1", "cfg.depth()"),
        ("cfg.NEW = 5", "cfg.NEW"),
        ("cfg.SIZES['a'] = 5", "cfg.SIZES"),
        ("cfg.SIZES.update(a=5)", "cfg.SIZES"),
        ("def configure(): cfg.DEPTH = 5\nconfigure()", "cfg.DEPTH"),
    ],
)
def test_a_setting_that_would_stay_on_the_master_is_refused(project, change, read):
    project.write("cfg.py", CONFIG)
    project.workflow(f"import cfg\n{change}" + WRITE.format(read))
    run = project.run(status=2)
    assert "Workflowfile:2" in run.err and "`params`" in run.err
    assert not (project / "out").exists()


def test_settings_that_the_action_makes_itself_or_never_reads_are_allowed(project):
    project.write("cfg.py", CONFIG)
    head = "import cfg\ncfg.OTHER = 5\ndef configure(): cfg.DEPTH = 7"
    project.workflow(head + WRITE.format("configure() or cfg.DEPTH"))
    project.run()
    assert project.read("out") == "7"


def test_unpickling_a_class_that_the_action_does_not_name_says_what_to_do(project):
    project.workflow("""
        import pickle
        class Model: pass
        file("out", "m.pkl", run=lambda t: open(t.output, "w").write(str(pickle.load(open(t.input, "rb")))))
        file("m.pkl", run=lambda t: pickle.dump(Model(), open(t.output, "wb")))
    """)
    assert "name Model in this action, or move it to a module" in project.run(status=2).err
    project.edit("str(pickle", "str(Model and pickle")
    assert project.run().ran == ["out"]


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
