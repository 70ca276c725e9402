"""What a command is given: every placeholder filled in, and no path that looks like an option."""

import pytest


def test_snakemakes_spellings_are_filled_in_without_a_warning(project):
    project.workflow(
        'rule("{n}.out", run="echo {wildcards.n} {n:03d} {threads} {resources.mem_mb} > {output:q}", mem="8M")'
    )
    assert "echo 7 007 1 8 > 7.out" in project.run("-n", "7.out").out
    assert not project.run("7.out").events("warning")
    assert project.read("7.out") == "7 007 1 8\n"


@pytest.mark.parametrize(
    ("declaration", "spelling"),
    [
        ('file("a.out", run="echo {sample} > {output}")', "{sample}"),
        ('rule("{s}.out", run="echo {s} > {output} 2> {log}")', "{log}"),
        ("""rule("{s}.out", run="echo '{depth}' > {output}", params={"depth": 1})""", "{depth}"),
        ("""for each in "a": file(f"{each}.out", run="echo '{each}' > {output}")""", "{each}"),
    ],
)
def test_a_name_with_no_value_is_refused_before_anything_runs(project, declaration, spelling):
    project.workflow(f'file("first", run="touch first")\n{declaration}\n')
    assert f"Workflowfile:2: {spelling} is no placeholder" in project.run("first", "a.out", status=2).err
    assert not (project / "first").exists()


def test_a_path_that_starts_with_a_dash_is_no_option(project):
    project.write("-n", "a\n")
    project.write("-", "b\n")
    project.workflow("""
        rule("-{x}.copy", ["-n", "-"], "cat {input} | tee {output}")
        file("-named", {"one": "-n"}, "cp {input.one} {output}", atomic=True)
        task("default", ["-r.copy", "-named"])
    """)
    assert "cat ./-n ./- | tee ./-r.copy" in project.run("-n").out
    project.run()
    assert (project.read("-r.copy"), project.read("-named")) == ("a\nb\n", "a\n")


def test_each_task_of_a_long_list_gets_its_own_wildcards(project):
    numbers = range(-1, 17)
    project.workflow(f"""
        rule("{{n}}.one", run="echo {{n}} > {{n}}.tmp; mv {{n}}.tmp {{output}}")
        rule("{{n}}/{{s}}.two", "{{n}}.one", "(cat {{input}}; echo {{s}}) > {{output}}")
        task("default", expand("{{n}}/x.two", n={numbers}))
    """)
    project.run()
    assert [project.read(f"{n}/x.two") for n in numbers] == [f"{n}\nx\n" for n in numbers]
    assert project.run().ran == []


def test_a_wildcard_that_starts_with_a_dash_is_no_option_where_it_starts_a_path(project):
    project.write("-n", "a\n")
    project.workflow(r"""
        rule("{x}.out", "{x}", '''cp {x} {x}.tmp; mkdir "{x}_dir/"; mv '{x}'.tmp {x}_dir/pre_{x}
                                  cat {x}_dir/pre_{x} > {output}''')
        rule("{t}.txt", run='printf "%s\\n" {t} {t}.5 --t={t} "{t}.txt is done" > {output}')
    """)
    assert "cp ./-n ./-n.tmp" in project.run("-n", "./-n.out").out
    project.run("./-n.out", "./-1.txt")
    assert project.read("-n.out") == project.read("-n_dir/pre_-n") == "a\n"
    assert project.read("-1.txt").splitlines() == ["-1", "-1.5", "--t=-1", "-1.txt is done"]
