"""What an action would not find on its host as it is on the master is refused."""

import textwrap

import pytest

CONFIG = """
    import functools
    DEPTH, TABLE, CACHE = 1, {"a": [1]}, {}
    class Settings:
        size = 1
        def load(self): self.size = 2
        @functools.cached_property
        def double(self): return 2 * self.size
    SETTINGS = Settings()
    def load():
        global DEPTH
        DEPTH = 2
    def fill(): TABLE["a"].append(2)
    def depth(): return DEPTH
    def cached(key):
        if key not in CACHE: CACHE[key] = 2 * key
        return CACHE[key]
"""


def workflow(project, top, value):
    project.write("config.py", textwrap.dedent(CONFIG))
    project.write("plugin.py", "import config; config.DEPTH = 2")
    project.workflow(f"import config\n{top}\nfile('out', run=lambda t: open(t.output, 'w').write(str({value})))")


@pytest.mark.parametrize(
    ("top", "value", "said"),
    [
        ("setattr(config, 'DEPTH', 2)", "config.DEPTH", "config.DEPTH was changed"),
        ("config.load(); import plugin", "config.depth()", "config.DEPTH was changed"),
        ("config.fill()", "config.TABLE", "config.TABLE was changed"),
        ("config.SETTINGS.load()", "config.SETTINGS.size", "config.SETTINGS was changed"),
        ("DEPTH = 2", "globals().get('DEPTH', 1)", "on its host, globals()"),
        ("out = 2", "globals().get(t.name)", "on its host, globals()"),
        ("DEPTH = 2", "globals()['DEPTH']", "on its host, globals()"),
    ],
)
def test_what_only_the_master_has_is_refused(project, top, value, said):
    workflow(project, top, value)
    assert f"Workflowfile:3: {said}" in project.run(status=2).err


@pytest.mark.parametrize(
    ("top", "value"),
    [
        ("config.load()", "config.load() or config.depth()"),
        ("config.SETTINGS.load()", "config.SETTINGS.load() or config.SETTINGS.size"),
        ("config.cached(5)", "config.cached(1)"),
        ("config.SETTINGS.double", "config.SETTINGS.double"),
        ("config.fill()", "config.depth() + 1"),
        ("import plugin", "plugin and config.depth()"),
        ("config.load(); from config import DEPTH", "DEPTH"),
        ("", "globals().get('UNSET', eval('1 + 1'))"),
    ],
)
def test_what_the_action_sets_itself_or_does_not_read_is_not(project, top, value):
    workflow(project, top, value)
    project.run()
    assert project.read("out") == "2"


@pytest.mark.parametrize(("old", "new"), [("SIZE = 1", "SIZE = 3"), ("SIZE + 1", "SIZE + 3")])
def test_a_class_that_a_library_rebuilds_counts_by_its_text(project, old, new):
    meta = "class Meta(type):\n def __new__(m, n, b, d): return super().__new__(m, n, b, {'__all__': d.pop('size', 0)})"
    project.write("env/site-packages/models.py", meta)
    project.workflow("""
        import models
        SIZE = 1
        class Model(metaclass=models.Meta):
            size = SIZE + 1
        file("out", run=lambda t: open(t.output, "w").write(str(Model.__all__)))
    """)
    env = {"PYTHONPATH": str(project.path / "env/site-packages")}
    project.run(env=env)
    project.run("-q", env=env)
    project.edit(old, new)
    project.run(env=env)
    assert project.read("out") == "4"
