"""Which task should go first: the one with the longest path of work still behind it.

On its own that rule would make every temp before it reads any. So a temp is ranked as its reader is, with the time
of the temps before it counted in, and ties go by position in the graph, which finishes one chain before the next.
Once a temp is made, what follows it outranks the temps of its kind for as long as the file is there.
"""

from __future__ import annotations

from math import inf, nextafter

from pwflow.core.state import Node


def assign_ranks(nodes: list[Node], gate: Node | None = None) -> None:
    """Rank new nodes, given each after its inputs. `gate` is what asked for them."""
    lead: dict[Node, float] = {}
    for node in nodes:
        if gate:
            node.path, node.depth = gate.path, gate.depth + 1
            if gate.priority > 0:
                node.priority = max(node.priority, gate.priority)
        for dep in node.deps:
            if dep.temp or dep.group:
                lead[node] = max(lead.get(node, 0.0), lead.get(dep, 0.0) + dep.seconds)
    first = nodes[0].id if nodes else 0
    urgent: dict[Node, float] = {}
    for node in reversed(nodes):
        node.path += node.seconds
        if not ((node.temp or node.group) and node.rank):
            node.rank = node.path + lead.get(node, 0.0)
        if node in urgent:
            node.priority = max(node.priority, urgent[node])
        for dep in node.deps:
            if dep.id >= first:
                dep.path = max(dep.path, node.path)
                dep.depth = max(dep.depth, node.depth + (not node.group))
                if dep.temp or dep.group:
                    dep.rank = max(dep.rank, node.rank)
                if node.priority > 0:  # what an urgent task waits for is urgent too
                    urgent[dep] = max(urgent.get(dep, 0), node.priority)


def hurry(node: Node, temp: Node) -> None:
    """Put a task that follows a temp just ahead of that temp's rivals."""
    node.frees = temp
    node.rank = max(node.rank, nextafter(temp.rank, inf))


def revise_rank(node: Node, seconds: float) -> None:
    """Its duration could be computed only once its inputs were there."""
    if not node.temp and not (node.frees and seconds < node.seconds):
        node.rank += seconds - node.seconds
        node.seconds = seconds
