"""The graph to draw, and its folding into rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.graph.grouping import Grouping
from pwflow.graph.paths import show_name

if TYPE_CHECKING:
    from typing import TypeAlias

    import networkx

    Graph: TypeAlias = "networkx.DiGraph[str]"

STALE, UNKNOWN, FRESH, SOURCE, GROUP = STATES = "stale", "unknown", "fresh", "source", "group"
_FEW = 4


class Vertex(NamedTuple):
    name: str
    family: Hashable
    """Vertices of one family fold into one. For a source it is not used."""
    label: str
    """The pattern of its rule, or else its name."""
    state: str
    reason: str
    needs: Sequence[int]
    """Places in the list of vertices."""


def build(vertices: Sequence[Vertex], fold_over: int) -> Graph:
    """Edges lead from what is needed to what needs it."""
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
