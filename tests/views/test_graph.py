"""`--graph`."""

import json
import re
from xml.etree import ElementTree

import networkx

from pwflow.model.grouping import Grouping
from tests.testbed.needs import need


def graph_of(project, *args):
    project.run("--graph", "g.json", *args)
    graph = networkx.node_link_graph(json.loads(project.read("g.json")), edges="edges")
    return networkx.relabel_nodes(graph, dict(graph.nodes(data="name")))


def test_it_tells_what_is_stale_and_runs_nothing(finished):
    finished.write("source.txt", "changed")
    graph = graph_of(finished, "last")
    states = dict(graph.nodes(data="state"))
    assert (states["wide"], states["last"], states["source.txt"]) == ("fresh", "stale", "source")
    assert set(graph.predecessors("last")) == {"wide", "source.txt"}
    assert "source.txt" in graph.nodes["last"]["reason"]
    assert len(finished.logs()) == 2


def test_a_large_graph_folds_into_rules(project):
    project.workflow("""
        rule("mid/{n}.x", "in/{n}.txt", "cp {input} {output}")
        task("default", [file(f"out/{n}.y", f"mid/{n}.x", "cp {input} {output}") for n in range(100)])
    """)
    for n in range(100):
        project.write(f"in/{n}.txt")
    project.run("mid/0.x")
    graph = graph_of(project)
    assert list(networkx.topological_sort(graph)) == ["in/*.txt", "mid/{n}.x", "out/*.y", "default"]
    assert (graph.nodes["mid/{n}.x"]["count"], graph.nodes["mid/{n}.x"]["stale"]) == (100, 99)
    assert len(graph_of(project, "--fold", "1000")) == 301


def test_a_line_for_each_task_is_grouped_by_name():
    grouping = Grouping()
    grouping.add(range(1000), [f"obj/{n}.o" if n % 2 else f"{n}.d" for n in range(1000)])
    assert grouping.labels == ["*.d", "obj/*.o"]


def test_names_stay_text_in_every_format(finished):
    need("dot", apt="graphviz")
    for name in ("g.svg", "g.png", "g.png", "g.graphml", "g.mmd"):
        finished.run("--graph", name)
    names = {*finished.hostile[:3], repr(finished.hostile[3])}
    drawn = ElementTree.parse(finished / "g.svg").iter("{http://www.w3.org/2000/svg}text")
    assert names <= {text.text for text in drawn}
    assert names <= {name for _, name in networkx.read_graphml(finished / "g.graphml").nodes(data="name")}
    captions = re.findall(r'^  n\d+\["([^"<>]*)"\]:::\w+$', finished.read("g.mmd"), re.M)
    assert names <= {re.sub(r"#(\d+);", lambda code: chr(int(code[1])), caption) for caption in captions}
    assert (finished / "g.png").read_bytes().startswith(b"\x89PNG")


def test_without_graphviz_it_says_so(finished):
    assert "install Graphviz" in finished.run("--graph", "g.svg", env={"PATH": "/nowhere"}, status=2).err
    assert not (finished / "g.svg").exists()
