"""Many tasks that read one long list, each beside an input of its own."""

import os
import random

import pytest

from pwflow.frontends.workflowfile.planning.lists import join
from pwflow.state.journal import Journal
from pwflow.state.records import Records

SHAPES = {
    "list": '["own/{i}", SHARED, "last"], "echo {input} > {output}"',
    "group": '["own/{i}", group, "last"], "echo {input} > {output}"',
    "names": '{"own": "own/{i}", "all": SHARED, "end": "last"}, "echo {input.own} {input.all} {input.end} > {output}"',
    "needed list": '"own/{i}", "echo {input} > {output}", needs=[SHARED, "last"]',
    "needed group": '"own/{i}", "echo {input} > {output}", needs=[group, "last"]',
}


def declare(project, shape, shared=200, readers=3):
    for name in [*(f"in/{i}" for i in range(shared + 1)), *(f"own/{i}" for i in range(readers)), "last"]:
        project.write(name, name)
    project.workflow(f"""
        SHARED = expand("in/{{i}}", i=range({shared}))
        group = task("group", SHARED)
        rule("out/{{i}}", {SHAPES[shape]})
        task("default", expand("out/{{i}}", i=range({readers})))
    """)


def why(project):
    reasons = project.run("-n").reasons
    assert project.run().ran == sorted(reasons)
    return reasons


def everyone(reason):
    return {f"out/{i}": reason for i in range(3)}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_change_reruns_just_its_readers_and_is_named(project, shape):
    declare(project, shape)
    project.run()
    shared = [] if "needed" in shape else [*(f"in/{i}" for i in range(200)), "last"]
    assert project.read("out/1").split() == ["own/1", *shared]
    project.write("own/1", "other")
    assert why(project) == {"out/1": "its input own/1 changed"}
    project.write("in/150", "other")
    assert why(project) == everyone("its input in/150 changed")
    os.utime(project / "in/7")
    assert why(project) == {}
    project.edit("range(200)", "range(201)")
    assert why(project) == everyone("its input in/200 was added")
    project.edit("range(201)", "range(1, 201)")
    assert why(project) == everyone("its input in/0 was removed")
    project.edit("range(1, 201)", "range(200, 0, -1)")
    assert why(project) == everyone("the order of its inputs changed")


def test_the_same_inputs_in_other_pieces_rerun_nothing(project):
    declare(project, "list")
    project.run()
    for pieces in ['"in/0", task("rest", SHARED[1:])', 'SHARED[:100], task("rest", SHARED[100:])']:
        project.edit('SHARED, "last"', pieces + ', "last"')
        assert why(project) == {}
        project.edit(pieces + ', "last"', 'SHARED, "last"')
    assert why(project) == {}


def test_outputs_with_no_record_are_adopted_unless_one_shared_input_is_newer(project):
    declare(project, "needed group")
    for number, seconds in enumerate([30, 10, 30]):
        project.write(f"out/{number}", "by hand")
        os.utime(project / f"out/{number}", (2e9 + seconds,) * 2)
    os.utime(project / "in/150", (2e9 + 20,) * 2)
    assert project.run("-n").reasons == {"out/1": "it has no record, and its input in/150 is newer"}


def test_a_record_does_not_grow_with_the_shared_list_and_outlives_a_rewrite(project):
    declare(project, "needed list", shared=2000)
    project.run()
    journal = Journal(str(project / ".pwflow/journal"))
    journal._compact()
    records = Records(Journal(journal.path))
    stored = records.success(["out/2"]).inputs
    assert len(stored) == 2
    assert [entry[0] for entry in records.load_inputs(stored)] == ["own/2", *(f"in/{i}" for i in range(2000)), "last"]


def test_joined_lists_read_as_one_tuple():
    chance = random.Random(1)
    for _ in range(300):
        lists = [tuple(f"{at}/{i}" for i in range(chance.choice([0, 1, 5, 17, 40]))) for at in range(4)]
        joined, whole = join(lists), sum(lists, ())
        part = slice(
            *(chance.choice([None, chance.randint(-50, 50)]) for _ in "ab"), chance.choice([None, None, -1, 2])
        )
        assert (tuple(joined), len(joined), tuple(joined[part])) == (whole, len(whole), whole[part])
        assert [joined[at] for at in range(-len(whole), len(whole))] == [*whole, *whole]
        assert ("1/3" in joined) == ("1/3" in whole)


def test_an_optional_member_that_fails_leaves_the_list_of_every_reader(project):
    project.workflow("""
        rule("in/{i}", run="test {i} != 7; touch {output}")
        group = task("group", optional(expand("in/{i}", i=range(20))))
        rule("out/{i}", ["in/{i}", group], "echo {input} > {output}")
        task("default", expand("out/{i}", i=range(3)))
    """)
    project.run()
    for reader in range(3):
        assert project.read(f"out/{reader}").split() == [f"in/{i}" for i in [reader, *range(7), *range(8, 20)]]


@pytest.mark.parametrize("odd", ["plain", "-n"])
@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ('["own", SHARED]', "{input[0]} {input[-1]} {input[1]}"),
        ('{"own": "own", "all": SHARED}', "{input.own} {input.all[-1]} {input[1]}"),
    ],
)
def test_a_command_picks_paths_from_a_long_list(project, inputs, words, odd):
    for name in ["own", odd, *map(str, range(40))]:
        project.write(name)
    project.workflow(f"""
        SHARED = [*map(str, range(40)), "{odd}"]
        file("out", {inputs}, "echo {words} > {{output}}")
    """)
    project.run()
    assert project.read("out").split() == ["own", odd.replace("-", "./-"), "0"]
