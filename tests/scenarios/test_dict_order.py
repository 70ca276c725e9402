"""The order of a dict counts wherever it came from, unless a set or a listing decided it."""

import textwrap

import pytest

from pwflow.state.folder import StateFolder

WORKFLOW = """
    {}

    @file("out", params={})
    def write(t):
        with open(t.output, "w") as out:
            print(VALUE, *t.params.items(), file=out)

    file("other", [], "touch {{output}}", params={{"rows": VALUE}})
    task("default", ["out", "other"])
"""
ONE, OTHER = '{"a": 1, "b": 2}', '{"b": 2, "a": 1}'


@pytest.mark.parametrize(
    ("value", "params", "old", "new", "part"),
    [
        (f"VALUE = [{ONE}]", "{}", ONE, OTHER, "the value VALUE"),
        ("VALUE = dict(a=1, b=2)", "{}", "a=1, b=2", "b=2, a=1", "the value VALUE"),
        ("VALUE = {n: 0 for n in (-1, 1)}", "{}", "-1, 1", "1, -1", "the value VALUE"),
        ("VALUE = 0", f'lambda w: {{"weights": {ONE}}}', ONE, OTHER, "params"),
        ("VALUE = 0", ONE, ONE, OTHER, "params"),
    ],
)
def test_reordering_a_dict_reruns_the_action_that_uses_it_and_no_command(project, value, params, old, new, part):
    project.workflow(WORKFLOW.format(value, params))
    project.run()
    before = project.read("out")
    project.edit(old, new)
    assert project.run("-n").reasons == {"out": f"the order of the keys in {part} changed"}
    assert project.run().ran == ["out"]
    assert project.read("out") != before
    project.run("-q")


def test_a_dict_from_a_module_of_the_project_counts_too(project):
    project.workflow(WORKFLOW.format("from config import VALUE", "{}"))
    project.write("config.py", f"VALUE = {ONE}")
    project.run()
    project.write("config.py", f"VALUE = {OTHER}  # with another size")
    assert project.run().ran == ["out"]


def test_a_dict_built_from_a_set_and_the_order_of_another_dict_rerun_nothing(project):
    value = f'UNUSED = {ONE}; VALUE = dict.fromkeys(set(["p", "q", "r", "s", "t"])); print(*VALUE)'
    project.workflow(WORKFLOW.format(value, '{"rows": VALUE}'))
    orders = {project.run(env={"PYTHONHASHSEED": "1"}).out}
    project.edit(ONE, OTHER)
    for seed in "23":
        run = project.run(env={"PYTHONHASHSEED": seed})
        orders.add(run.out)
        assert run.started == []
    assert len(orders) == 3


def test_an_edit_that_leaves_the_order_as_it_is_reruns_nothing(project):
    project.workflow(WORKFLOW.format(f"VALUE = dict(sorted({ONE}.items()))", "{}"))
    project.run()
    project.edit(ONE, OTHER)
    assert project.run().started == []


def test_a_record_that_has_no_order_stays_fresh_and_gets_one(project, monkeypatch):
    project.workflow(WORKFLOW.format(f"VALUE = {ONE}", "{}"))
    project.run()
    monkeypatch.chdir(project.path)
    with StateFolder(15, print) as folder:
        folder.records.put_success("0" * 16, folder.records.success(["out"])._replace(settings={}))
    assert project.run().started == []
    project.edit(ONE, OTHER)
    assert project.run().ran == ["out"]


@pytest.mark.parametrize(
    "value",
    [
        "import json; VALUE = json.load(open('data'))",
        "SKIP = {'x'}\nVALUE = {}\n"
        "for key in open('data').read().split('\"')[1::2]:\n if key not in SKIP: VALUE[key * 2] = 0",
        "import json; VALUE = {key: {size} for key, size in json.load(open('data')).items()}",
        "import json, os\ndef load(name): return json.load(open(name))\nNAMES = os.listdir(); VALUE = load('data')",
    ],
)
def test_an_order_that_comes_from_data_counts(project, value):
    project.workflow(textwrap.dedent(WORKFLOW).format(value, "{}"))
    project.write("data", ONE)
    project.run()
    project.run("-q")
    project.write("data", OTHER)
    assert project.run().ran == ["out"]


@pytest.mark.parametrize(
    "value",
    [
        "VALUE = {key: 0 for key in {*KEYS}}",
        "VALUE = {}\nfor key in set(KEYS):\n if key: VALUE[key] = 0",
        "VALUE = {}\ndef add(key): VALUE[key] = 0\nfor key in set(KEYS): add(key)",
        "def fill(table):\n for key in set(KEYS): table[key] = 0\nVALUE = {}; fill(VALUE)",
        "def keys():\n for key in set(KEYS): yield key\nVALUE = dict.fromkeys(keys())",
        "ALL = dict.fromkeys(KEYS); VALUE = dict.fromkeys(list(ALL.keys() & ALL.keys()))",
        "import collections; BY = collections.defaultdict(set); BY[0].update(KEYS); VALUE = dict.fromkeys(BY[0])",
        "VALUE = {key: 0 for held in map(set, [KEYS]) for key in held}",
        "ROWS = []\nfor key in frozenset(KEYS): ROWS = ROWS + [(key, 0)]\nVALUE = [dict(ROWS)]",
        "import os, types; VALUE = types.SimpleNamespace(); VALUE.of = dict.fromkeys(set(os.listdir('/')))",
    ],
)
def test_an_order_that_comes_from_a_set_by_any_way_does_not(project, value):
    project.workflow(textwrap.dedent(WORKFLOW).format("KEYS = 'pqrstuvw'\n" + value, '{"rows": VALUE}'))
    project.run(env={"PYTHONHASHSEED": "1"})
    project.run("-q", env={"PYTHONHASHSEED": "2"})


def test_a_param_from_a_set_hides_no_change_in_one_from_data(project):
    params = '{"any": dict.fromkeys(set("pqrstuvw")), "read": json.load(open("data"))}'
    project.workflow(WORKFLOW.format("import json; VALUE = 0", params))
    project.write("data", ONE)
    project.run(env={"PYTHONHASHSEED": "1"})
    project.run("-q", env={"PYTHONHASHSEED": "2"})
    project.write("data", OTHER)
    assert project.run("-n").reasons == {"out": "the order of the keys in params.read changed"}
