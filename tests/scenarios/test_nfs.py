"""Real NFS with its default options, where a client goes by what it saw up to a minute ago.

Each test first has a client look, so that it has something to remember. `benchmarks/nfs.py` has the slow scenarios.
"""

import pytest

pytestmark = pytest.mark.timeout(600)  # the guests boot and run slowly
# Were a client's cache waited out, which takes 30 s at least, a task would fail.
IMPATIENT = ("-j", "hosts.yml", "--file-wait", "10", "--retry", "0")


def test_what_one_client_writes_is_used_on_the_other_at_once(nfs, nfs_project):
    project = nfs_project
    project.workflow(f"""
        file("one", [], "echo 1 > {{output}}", allow="node2")
        file("deep/er/two", "one", "(cat {{input}}; echo 2) > {{output}}", allow="node1")
        file("parts/", "deep/er/two", "cp {{input}} {{output}}/three; echo 3 >> {{output}}/three", allow="node2")
        file("four", later("parts/", lambda: glob("parts/*")),
             "ssh -F {nfs.config} node2 \\"cd $PWD; (cat parts/three; echo 4) > four\\"", allow="node1")
        task("default", "four")
    """)
    run = project.run(*IMPATIENT, prefix=nfs.prefix("node1"))
    assert (project.read("four").split(), len(run.ran)) == (["1", "2", "3", "4"], 4)


EDITS = """
    echo new >> in/grown
    mv in/saved in/saved~; echo new > in/saved
    echo new > in/other; ln -sf other in/link
    mkdir more; echo new > more/added
    mv tools/say.sh tools/say.sh~; echo 'echo new' > tools/say.sh
    mv Workflowfile Workflowfile~; sed 's/echo old/echo new/' Workflowfile~ > Workflowfile
"""


def test_sources_just_edited_on_a_third_machine_are_seen_by_the_master_and_by_the_host(nfs, nfs_project):
    project = nfs_project
    project.workflow("""
        rule("{name}.out", "in/{name}", "tail -n 1 {input} > {output}", allow="node2")
        file("added.out", glob("more/*"), "cat /dev/null {input} > {output}", allow="node2")
        file("script.out", [], "sh tools/say.sh > {output}", allow="node2")
        file("rule.out", [], "echo old > {output}", allow="node2")
        task("default", expand("{name}.out", name="grown saved link added script rule".split()))
    """)
    for name in ("grown", "saved", "target"):
        project.write(f"in/{name}", "old\n")
    project.write("tools/say.sh", "echo old\n")
    nfs.shell("server", "ln -s target in/link", project.path)
    outputs = project.run(*IMPATIENT, prefix=nfs.prefix("node1")).ran
    nfs.shell("server", EDITS, project.path)
    project.run(*IMPATIENT, prefix=nfs.prefix("node1"))
    assert [project.read(name) for name in outputs] == ["new\n"] * 6


def test_checking_hosts_tries_the_folder(nfs, nfs_project):
    run = nfs_project.run(*IMPATIENT, "--check-hosts", prefix=nfs.prefix("node1"))
    assert "2 of 2 hosts usable" in run.out and "the shared folder: a new file shows within" in run.err
    assert nfs_project.files() == ["hosts.yml"]


def test_a_makefile_sees_an_edit_and_its_recipes_see_each_other(nfs, nfs_project):
    project, recipe = nfs_project, "\tmkdir -p out; cat $^ > $@\n"
    rules = {"node1": "out/b: out/a", "node2": "out/a: src/in $(wildcard src/new)"}
    project.write("Makefile", "".join(f"# pwflow: allow={host}\n{rule}\n{recipe}" for host, rule in rules.items()))
    project.write("src/in", "old\n")
    project.run(*IMPATIENT, prefix=nfs.prefix("node1"))
    nfs.shell("node2", "mv src/in src/in~; echo edited > src/in; echo new > src/new", project.path)
    project.run(*IMPATIENT, prefix=nfs.prefix("node1"))
    assert project.read("out/b") == "edited\nnew\n"
