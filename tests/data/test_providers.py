"""Providers that speak the line protocol, and placement by what they say."""

import json
import re
import sys
import textwrap

import psutil
import pytest

from pwflow.cluster.hosts_file import read_hosts
from pwflow.cluster.spec import Locality
from pwflow.data.storage import HostNames
from pwflow.errors import PwflowError
from pwflow.state.journal import LOCATION, Journal

WORKFLOW = """
rule("out/{{n}}", "in/{{n}}", "cp {{input}} {{output}}", {})
task("default", expand("out/{{n}}", n=range(9)))
"""
PROVIDER = """
import os, sys, time
open("provider.pid", "a").write(f"{{os.getpid()}}\\n")
for line in sys.stdin:
    path = line.rstrip("\\n")
{}
    sys.stdout.flush()
"""
TRUTHFUL = """
hosts = ["NODE1", "node2.example", "node3"]
print(path, f"x://{path}:\\n{hosts[int(path[-1]) % 3]}" if path.startswith("in/") else f"Error: {path}", sep="\\n")
"""
ALONE = "hosts: [localhost]\n"


def prepare(project, ssh_hosts, answer, properties="", **keys):
    for number in range(9):
        project.write(f"in/{number}", "x" * 100)
    project.workflow(WORKFLOW.format(properties))
    project.write("provider.py", PROVIDER.format(textwrap.indent(answer, "    ")))
    hosts = ssh_hosts.write_hosts(project.path, cores=1) if ssh_hosts else project.write("hosts.yml", ALONE)
    locality = {"command": [sys.executable, "provider.py"], **keys}
    hosts.write_text(hosts.read_text() + f"locality: {json.dumps(locality)}\n")
    return hosts


def assert_providers_are_gone(project):
    assert not any(psutil.pid_exists(int(pid)) for pid in project.read("provider.pid").split())


@pytest.mark.parametrize(("flags", "properties"), [(["--no-steal"], ""), ([], "steal=False")])
def test_tasks_go_where_the_provider_says(project, ssh_hosts, flags, properties):
    run = project.run("-j", prepare(project, ssh_hosts, TRUTHFUL, properties), *flags)
    places = {event["task"]: event["host"] for event in run.events("attempt_started")}
    assert places == {f"out/{number}": f"node{number % 3 + 1}" for number in range(9)}
    assert re.search(r"100% of 900\D* read locally", run.err)
    assert_providers_are_gone(project)


def test_so_do_a_makefiles(project, ssh_hosts):
    hosts = prepare(project, ssh_hosts, TRUTHFUL)
    (project / "Workflowfile").unlink()
    targets = " ".join(f"out{number}" for number in range(9))
    project.write("Makefile", f"all: {targets}\nout%: in/%\n\techo $$PWFLOW_HOST > $@\n")
    project.run("-j", hosts, "--no-steal")
    assert [project.read(f"out{number}") for number in range(9)] == ["node1\n", "node2\n", "node3\n"] * 3


def test_names_are_looked_up_and_sources_outweigh_a_partition(project, lasting_hosts, metis):
    """The provider says an address, a second name of an address, and a name of no host."""
    with (lasting_hosts.folder / "hosts").open("a") as table:
        table.write(f"{lasting_hosts.addresses['node2']} storage-b\n")
    names = [lasting_hosts.addresses["node1"], "storage-b", "elsewhere node3.site"]
    answer = TRUTHFUL.replace('["NODE1", "node2.example", "node3"]', repr(names))
    hosts = prepare(project, lasting_hosts, answer)
    run = project.run("-j", hosts, "--no-steal", "--partition", prefix=lasting_hosts.prefix())
    places = {event["task"]: event["host"] for event in run.events("attempt_started")}
    assert places == {f"out/{number}": f"node{number % 3 + 1}" for number in range(9)}
    assert sum(run.events("partitioned")[0]["tasks"].values()) == 9


def test_a_busy_host_reads_its_newest_files_first(project, ssh_hosts):
    """Each reader is shorter than the makers, so by the critical path alone all makers would come first."""
    project.workflow("""
        rule("a/{n}", "seed", "echo a > {output}", time=10)
        rule("b/{n}", "a/{n}", "cp {input} {output}", time=1)
        file("seed", [], "echo > seed", allow="node1")
        task("default", expand("b/{n}", n=range(8)))
    """)
    hosts = ssh_hosts.write_hosts(project.path, ["node1", "node2"], cores=1)
    started = project.run("-j", hosts, "--no-steal").started
    assert "abab" in "".join(name[0] for name in started)


BAD = {
    "dies": ('sys.exit("the name server is down")', "it ended (the name server is down)"),
    "hangs": ("time.sleep(600)", "no answer within 1 s"),
    "no echo": ('print("hello")', "it echoed 'hello'"),
    "no colon": ('print(path); print("node1")', "it answered 'node1'"),
    "binary": ('print(path + "\\nx:\\n\\0\\1")', "it answered"),
    "endless line": ('while True: sys.stdout.write("x" * 9999)', "a line of over 65,536 bytes"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_provider_costs_one_warning(project, fault):
    answer, cause = BAD[fault]
    run = project.run("-j", prepare(project, None, answer, timeout=1 if fault == "hangs" else 60))
    [warning] = run.events("warning")
    assert cause in warning["text"]
    assert len(run.ran) == 9
    if fault != "hangs":  # which may be stopped before it has written its pid
        assert_providers_are_gone(project)


def located(run):
    return {path: hosts for event in run.events("located") for path, hosts in event["files"].items()}


def test_without_a_provider_a_file_is_where_it_was_written(project, ssh_hosts):
    project.workflow('file(["a", "b"], [], "touch a b", allow="node2")\nfile("c", "a", "touch c", allow="node1")')
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node1", "node2"]), "c")
    assert located(run) == {"a": ["node2"], "b": ["node2"], "c": ["node1"]}
    assert '"node2"' in Journal(str(project / ".pwflow/journal")).tables["D"]["a"]


def test_no_task_waits_for_the_answer_about_an_output_and_another_host_is_kept_in_the_journal(project):
    """The second task ends only once the provider has been asked about the first, and the provider answers after it."""
    answer = 'open("asked", "w")\nwhile not os.path.exists("b"): time.sleep(0.02)\n'
    answer += 'print(path + "\\nx:\\n127.0.0.8 127.0.0.9")'
    hosts = prepare(project, None, answer, timeout=60)
    project.workflow("""
        file("a", [], "touch a")
        file("b", "a", "until [ -e asked ]; do sleep 0.02; done; touch b")
    """)
    run = project.run("-s", "-j", hosts, "b")
    assert (located(run), run.err) == ({"a": ["127.0.0.8", "127.0.0.9"], "b": ["127.0.0.8", "127.0.0.9"]}, "")
    assert Journal(str(project / ".pwflow/journal")).tables[LOCATION] == dict.fromkeys(
        "ab", '["127.0.0.8","127.0.0.9"]'
    )
    project.run("-B", "b")
    assert Journal(str(project / ".pwflow/journal")).tables[LOCATION] == {}


def test_a_provider_that_is_not_there(project):
    project.workflow('file("a", "Workflowfile", "touch a")')
    project.write("hosts.yml", "hosts: [localhost]\nlocality: {command: ./nope --fast}")
    assert "cannot run ./nope: No such file" in project.run("-j", "hosts.yml").err


def test_the_writer_of_an_earlier_run_is_remembered(project, ssh_hosts):
    project.workflow("""
        for n in "123": file("a" + n, [], "echo a > {output}", allow="node" + n)
        for n in "123": file("b" + n, "a" + str(4 - int(n)), "cp {input} {output}")
    """)
    hosts = ssh_hosts.write_hosts(project.path)
    project.run("-j", hosts, "a1", "a2", "a3")
    run = project.run("-j", hosts, "--no-steal", "b1", "b2", "b3")
    assert {e["task"]: e["host"] for e in run.events("attempt_started")} == {
        "b1": "node3",
        "b2": "node2",
        "b3": "node1",
    }


def test_gfarm_is_asked_for_but_not_there(project):
    project.workflow('file("a", [], "touch a")')
    project.write("hosts.yml", "hosts: [localhost]\nlocality: gfarm")
    assert "not in a gfarm2fs mount" in project.run("-j", "hosts.yml", status=2).err


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        ("n1.Site.org.", {0}),
        ("n2", {1}),
        ("n2.other.org", set()),
        ("twin", set()),
        ("twin.b.org", {3}),
        ("real-name", {0}),
        ("10.0.0.2", {1}),
        ("n2-fast", {1}),
        ("n5", {4}),
        ("10.0.0.50", set()),
        ("10", set()),
    ],
)
def test_names(name, hosts):
    names = HostNames()
    for host, listed in enumerate(["n1", "n2.site.org", "twin.a.org", "twin.b.org", "10.0.0.5"]):
        names.add(host, listed, is_listed=True)
    names.add(0, "real-name.site.org", is_listed=False)
    names.add_addresses({"n2.site.org": {"10.0.0.2"}, "n2-fast": {"10.0.0.2"}, "n5": {"10.0.0.5"}})
    assert names.match(name) == hosts


def read(tmp_path, text):
    (tmp_path / "hosts.yml").write_text("hosts: [a]\n" + text)
    return read_hosts(str(tmp_path / "hosts.yml"))


def test_the_sections_of_a_hosts_file(tmp_path):
    assert read(tmp_path, "storage: Staged\nlocality:").storage == "staged"
    assert read(tmp_path, "locality: writer").locality == Locality("writer")
    text = "locality: {command: \"where --in 'a b'\", processes: 4, timeout: 1m}"
    assert read(tmp_path, text).locality == Locality("auto", ("where", "--in", "a b"), 4, 60)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("storage: stage", "did you mean 'staged'"),
        ("storage: [staged]", "a single value"),
        ("locality: /bin/where", "a program goes in"),
        ("locality: [gfarm]", "'key: value' pairs"),
        ("locality: {comand: x}", "did you mean 'command'"),
        ("locality: {command: []}", "must name a program"),
        ('locality: {command: "\'x"}', "quotation"),
        ("locality: {command: x, provider: gfarm}", "not both"),
        ("locality: {command: x, processes: 0}", "1 or more"),
        ("locality: {command: x, timeout: 0}", "longer than 0"),
        ("locality: gfarm\nstorage: staged", "leave out 'locality'"),
    ],
)
def test_mistakes_in_them(tmp_path, text, cause):
    with pytest.raises(PwflowError, match=cause) as caught:
        read(tmp_path, text)
    assert caught.value.place[1] == 2
