"""Draws a workflow's graph as DOT, Mermaid, GraphML, JSON, SVG or PNG, folded into rules if it is large.

Whatever a name holds, it stays text in each format.
"""

from __future__ import annotations

import json
import re
import subprocess
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.config.units import count
from pwflow.errors import PwflowError
from pwflow.model.grouping import Grouping
from pwflow.model.paths import show_name

if TYPE_CHECKING:
    from networkx import DiGraph

    Graph = DiGraph[str]

STALE, UNKNOWN, FRESH, SOURCE, GROUP = STATES = "stale", "unknown", "fresh", "source", "group"
_FEW = 4  # up to this many tasks from one line are not folded
_MAKER = "made by pwflow"
_LONGEST_NAME = 80
# Fill and outline. Orange and blue stay apart for eyes that confuse red and green.
_COLOURS = {
    STALE: ("#fed7aa", "#c2410c"),
    UNKNOWN: ("#fef9c3", "#a16207"),
    FRESH: ("#dbeafe", "#1d4ed8"),
    SOURCE: ("#f1f5f9", "#64748b"),
    GROUP: ("#ffffff", "#64748b"),
}
_MEANINGS = {STALE: "would run", UNKNOWN: "not yet known", FRESH: "up to date", SOURCE: "source"}


class Vertex(NamedTuple):
    """A task or a source file, as either front end describes it for drawing."""

    name: str
    family: Hashable  # Vertices of one family fold into one. For a source it is not used.
    label: str  # the pattern of its rule, or else its name
    state: str
    reason: str
    needs: Sequence[int]  # indexes into the list of vertices


def build(vertices: Sequence[Vertex], fold_over: int) -> Graph:
    """A node for each vertex or, over `fold_over` of them, for each rule. Edges lead from an input to its reader."""
    import networkx

    graph: Graph = networkx.DiGraph(generator="pwflow", folded=len(vertices) > fold_over)
    grouping = Grouping()
    rules = grouping.add(_families(vertices), [vertex.label for vertex in vertices])
    if not graph.graph["folded"]:
        for number, (vertex, rule) in enumerate(zip(vertices, rules, strict=True)):
            texts = {"name": vertex.name, "rule": grouping.labels[rule], "reason": vertex.reason}
            graph.add_node(f"n{number}", state=vertex.state, **{key: show_name(text) for key, text in texts.items()})
        graph.add_edges_from((f"n{need}", f"n{n}") for n, vertex in enumerate(vertices) for need in vertex.needs)
        return graph
    tallies = Counter(zip(rules, (vertex.state for vertex in vertices), strict=True))
    for rule, label in enumerate(grouping.labels):
        counts = {state: tallies[rule, state] for state in STATES}
        state = next(state for state in STATES if counts[state])
        graph.add_node(f"n{rule}", name=show_name(label), state=state, count=sum(counts.values()), stale=counts[STALE])
    edges = Counter((rules[need], rule) for vertex, rule in zip(vertices, rules, strict=True) for need in vertex.needs)
    graph.add_edges_from((f"n{need}", f"n{rule}", {"count": n}) for (need, rule), n in edges.items())
    return graph


def _families(vertices: Sequence[Vertex]) -> list[Hashable]:
    """Sources fold together if one rule reads them and their names end alike.

    A few tasks from one line stay apart: they often come from a helper function, and from different stages.
    """
    sizes = Counter(vertex.family for vertex in vertices)
    families: list[Hashable] = [v.family if sizes[v.family] > _FEW else (v.family, v.label) for v in vertices]
    for vertex in vertices:
        for need in vertex.needs:
            if vertices[need].state == SOURCE:
                name = vertices[need].name
                families[need] = SOURCE, vertex.family, name.rpartition(".")[2] if "." in name else ""
    return families


def _caption(node: dict[str, Any]) -> list[str]:
    name = node["name"] if len(node["name"]) <= _LONGEST_NAME else "..." + node["name"][3 - _LONGEST_NAME :]
    if node.get("count", 1) == 1:
        return [name]
    size = count(node["count"], "file" if node["state"] == SOURCE else "task")
    return [name, size + f", {node['stale']:,} stale" * bool(node["stale"])]


def _dot_text(lines: list[str]) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def to_dot(graph: Graph) -> str:
    states = {node["state"] for node in graph.nodes.values()}
    key = "".join(f'<td bgcolor="{_COLOURS[s][0]}">{words}</td>' for s, words in _MEANINGS.items() if s in states)
    lines = [
        f"// {_MAKER}",
        "digraph workflow {",
        '  graph [fontname="Helvetica", fontsize=10, nodesep=0.2, ranksep=0.35, pad=0.2];',
        *[f'  label=<<table border="0" cellpadding="4" cellspacing="6"><tr>{key}</tr></table>>;'] * bool(key),
        # Many tasks side by side read better as a column.
        *["  rankdir=LR;"] * (not graph.graph["folded"]),
        '  node [fontname="Helvetica", fontsize=11, shape=box, height=0.3];',
        '  edge [color="#94a3b8", arrowsize=0.7];',
    ]
    for number, node in graph.nodes.items():
        fill, outline = _COLOURS[node["state"]]
        style = {SOURCE: "filled", GROUP: "filled,rounded,dashed"}.get(node["state"], "filled,rounded")
        looks = f'style="{style}", fillcolor="{fill}", color="{outline}"'
        tooltip = f", tooltip={_dot_text([node['reason']])}" if node.get("reason") else ""
        lines.append(f"  {number} [label={_dot_text(_caption(node))}, {looks}{tooltip}];")
    return "\n".join([*lines, *(f"  {need} -> {reader};" for need, reader in graph.edges), "}\n"])


def to_mermaid(graph: Graph) -> str:
    lines = ["flowchart " + ("TD" if graph.graph["folded"] else "LR"), f"  %% {_MAKER}"]
    for number, node in graph.nodes.items():
        caption = (re.sub(r"[^\w ,./{}-]", lambda sign: f"#{ord(sign[0])};", line) for line in _caption(node))
        lines.append(f'  {number}["{"<br>".join(caption)}"]:::{node["state"]}')
    lines += (f"  {need} --> {reader}" for need, reader in graph.edges)
    lines += (f"  classDef {state} fill:{fill},stroke:{line},color:#000" for state, (fill, line) in _COLOURS.items())
    return "\n".join(lines) + "\n"


def to_graphml(graph: Graph) -> str:
    import networkx

    coloured = graph.copy()
    for node in coloured.nodes.values():
        node["color"] = _COLOURS[node["state"]][0]
    start = ['<?xml version="1.0" encoding="utf-8"?>', f"<!-- {_MAKER} -->"]
    return "\n".join([*start, *networkx.generate_graphml(coloured)]) + "\n"


def to_json(graph: Graph) -> str:
    import networkx

    return json.dumps(networkx.node_link_data(graph, edges="edges")) + "\n"


def _graphviz(graph: Graph, kind: str) -> bytes:
    try:
        done = subprocess.run(["dot", f"-T{kind}"], input=to_dot(graph).encode(), capture_output=True)
    except OSError as error:
        hint = "install Graphviz, or ask for a .dot, .mmd, .graphml or .json file"
        raise PwflowError(f"cannot run `dot`, which draws SVG and PNG: {error.strerror}; {hint}") from None
    if done.returncode or not done.stdout:
        raise PwflowError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()[-500:]}")
    return done.stdout


def to_svg(graph: Graph) -> bytes:
    return _graphviz(graph, "svg").replace(b"?>\n", f"?>\n<!-- {_MAKER} -->\n".encode(), 1)


def to_png(graph: Graph) -> bytes:
    picture, note = _graphviz(graph, "png"), b"tEXtComment\0" + _MAKER.encode()
    chunk = (len(note) - 4).to_bytes(4, "big") + note + zlib.crc32(note).to_bytes(4, "big")
    header = 33  # the signature and the IHDR chunk
    return picture[:header] + chunk + picture[header:]


FORMATS: dict[str, Callable[[Graph], str | bytes]] = {
    ".svg": to_svg,
    ".png": to_png,
    ".dot": to_dot,
    ".gv": to_dot,
    ".mmd": to_mermaid,
    ".mermaid": to_mermaid,
    ".graphml": to_graphml,
    ".json": to_json,
}
