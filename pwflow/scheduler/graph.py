"""Who waits for whom, and how long each temp file has to stay. Nothing here recurses.

A temp is deleted once it has no holders and no open gate lies downstream. A group, and a temp that is not there,
hold their own inputs for as long as they are held, since a reader may yet need to get at those through them.
"""

from __future__ import annotations

from math import inf, nextafter

from pwflow.scheduler.messages import Abandon, Action, Check, Delete
from pwflow.scheduler.state import CHECKING, DONE, FAILED, SKIPPED, WAITING, Node, States

# Which task should go first: the one with the longest path of work still behind it.
#
# On its own that rule would make every temp before it reads any. So a temp is ranked as its reader is, with the time
# of the temps before it counted in, and ties go by position in the graph, which finishes one chain before the next.
# Once a temp is made, what follows it outranks the temps of its kind for as long as the file is there.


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


class Graph:
    def __init__(self, states: States, actions: list[Action], by_rank: bool) -> None:
        self._states = states
        self._actions = actions
        self._by_rank = by_rank
        self._required: set[Node] = set()
        """What a target cannot do without. Worked out only once a target is lost."""
        self._open_gates = 0
        self._left_over: list[Node] = []
        """Temps of an earlier run that nothing needs so far. It may have kept them for what a gate has yet to add."""
        self.nodes: list[Node] = []
        self.target_lost = False
        """Some target has failed or been skipped."""

    def add(self, nodes: list[Node], targets: list[Node]) -> None:
        self.nodes += nodes
        self._states.count[WAITING] += len(nodes)
        for node in nodes:
            self._hold(node)
            if node.awaits_expansion:
                self._open_gates += 1
                self._count_gate(node.deps, 1)
                self._pin(node.deps)  # its function reads them in every run
        for target in targets:
            target.target = True
        self._pin(targets)
        for node in sorted(nodes, key=lambda node: (-node.priority, -node.rank * self._by_rank)):
            if node.state == WAITING:
                self.wait(node, node.deps)

    def grow(self, gate: Node, nodes: list[Node], deps: list[Node]) -> None:
        """Close a gate, which now waits for `deps` as well."""
        earlier, gate.deps = gate.deps, gate.deps + deps
        self._states.move(gate, WAITING)
        if gate.pinned:
            self._pin(deps)
        if gate.gates:
            self._count_gate(deps, 1)
        if gate in self._required and not gate.tolerant:
            _require(deps, self._required)
        self.add(nodes, [])
        for dep in deps:
            dep.holders += 1
            if _sees_through(dep):
                self._hold(dep)
        gate.awaits_expansion = False
        if not gate.gates:
            self._count_gate(earlier, -1)
        self._open_gates -= 1
        if not self._open_gates:
            self._let_go(self._left_over)
        self.wait(gate, deps)

    def wait(self, node: Node, deps: list[Node]) -> None:
        """Have a waiting node checked once these are done. Temps among them are remade if it must have them."""
        pending = [(node, deps)]
        while pending:
            node, deps = pending.pop()
            if not node.tolerant and any(dep.state in (FAILED, SKIPPED) for dep in deps):
                self._states.move(node, SKIPPED)
                self._spread_failure(node)
                continue
            for dep in deps:
                if dep.state not in (DONE, FAILED, SKIPPED):
                    dep.waiters.append(node)
                    node.unmet += 1
            if node.unmet:
                continue
            absent = self.absent_inputs(node) if node.awaits_expansion or (node.pinned and node.group) else None
            if absent:
                pending += [(temp, []) for temp in self._revive(absent)] + [(node, absent)]
            else:
                self._states.move(node, CHECKING)
                self._actions.append(Check(node))

    def absent_inputs(self, node: Node) -> list[Node]:
        """The temps and lost files that a node reads and that are gone, are being remade, or could not be remade."""
        is_optional: dict[Node, bool] = {}
        pending, seen = [(node, node.tolerant)], set()
        while pending:
            reader, optional = pending.pop()
            for dep in reader.deps:
                if optional and dep.state in (FAILED, SKIPPED):
                    continue
                if not dep.present:
                    is_optional[dep] = optional and is_optional.get(dep, True)
                elif dep.covers_temps and (dep, optional) not in seen:
                    seen.add((dep, optional))
                    pending.append((dep, optional or dep.tolerant))
        if is_optional:
            node.may_lack = frozenset(temp for temp, optional in is_optional.items() if optional)
        return list(is_optional)

    def fetch(self, node: Node, absent: list[Node]) -> None:
        """A node that has to run goes back to waiting, until these temps are there again."""
        self._states.move(node, WAITING)
        for temp in self._revive(absent):
            self.wait(temp, [])
        self.wait(node, absent)

    def _revive(self, absent: list[Node]) -> list[Node]:
        revived = [temp for temp in absent if temp.state == DONE]
        for temp in revived:
            temp.wanted = True
            self._states.move(temp, WAITING)
        return revived

    def lose(self, lost: list[Node]) -> list[Node]:
        """The files of these done tasks are gone. Returns their readers. A temp is remade once it is wanted."""
        readers: dict[Node, list[Node]] = {}
        for node in self.nodes:
            for dep in node.deps:
                readers.setdefault(dep, []).append(node)
        for node in lost:
            node.present = False
        affected: dict[Node, None] = {}
        pending = list(lost)
        while pending:
            node = pending.pop()
            if node.holders:
                self._hold(node)
            for reader in readers.get(node, ()):
                if reader not in affected and reader.state == DONE and reader.stands_for_inputs:
                    reader.covers_temps = True
                    pending.append(reader)
                affected[reader] = None
        required: set[Node] = set()
        _require([node for node in self.nodes if node.target], required)
        revived = self._revive([node for node in lost if node.wanted or not node.temp])
        for node in revived:
            # What reads it may be done, and would not pass a failure on.
            node.target |= node in required and (node.pinned or not node.temp)
            self._hold(node)
            for reader in readers.get(node, ()):
                if reader.state == WAITING:
                    node.waiters.append(reader)
                    reader.unmet += 1
        for node in revived:
            if not node.unmet:
                self.wait(node, [])
        return list(affected)

    def finish(self, node: Node, present: bool = True) -> None:
        self._states.move(node, DONE)
        node.present = present
        if node.stands_for_inputs:
            node.covers_temps = any(
                dep.covers_temps or not dep.present or (dep.temp and not dep.pinned) for dep in node.deps
            )
        self._let_go([node])
        self._wake(node)

    def _wake(self, node: Node) -> None:
        waiters, node.waiters = node.waiters, []
        temp = node if node.temp else node.frees
        for waiter in waiters:
            if waiter.state == WAITING:
                if temp and temp.present and not temp.pinned:
                    hurry(waiter, temp)
                waiter.unmet -= 1
                if not waiter.unmet:
                    self.wait(waiter, [])

    def fail(self, node: Node) -> bool:
        """Skip all that needs a failed node. True if a target does, even one that is lost already."""
        if self._spread_failure(node):
            return True
        if self.target_lost and not self._required:
            _require([node for node in self.nodes if node.target], self._required)
        return node in self._required

    def _spread_failure(self, node: Node) -> bool:
        """Skip all that needs a failed or skipped node. True if a target is among them."""
        reached = False
        pending = [node]
        while pending:
            node = pending.pop()
            reached |= node.target
            self._actions.append(Abandon(node))
            for waiter in node.waiters:
                if waiter.state == WAITING and not (waiter.tolerant or node in waiter.may_lack):
                    self._states.move(waiter, SKIPPED)
                    pending.append(waiter)
            self._wake(node)
        self.target_lost |= reached
        return reached

    def find_cycle(self) -> list[Node]:
        """When nothing can move although some node waits: the ring that it waits in."""
        node = next(node for node in self.nodes if node.state == WAITING)
        trail: dict[Node, int] = {}
        while node not in trail:
            trail[node] = len(trail)
            node = next(dep for dep in node.deps + self.absent_inputs(node) if dep.state == WAITING)
        return list(trail)[trail[node] :]

    def _hold(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if not node.holding:
                node.holding = True
                for dep in node.deps:
                    dep.holders += 1
                    if not dep.holding and _sees_through(dep):
                        pending.append(dep)

    def _let_go(self, pending: list[Node]) -> None:
        """Empties the list."""
        while pending:
            node = pending.pop()
            if node.state != DONE:
                continue
            if node.holding and not (node.holders and _sees_through(node)):
                node.holding = False
                for dep in node.deps:
                    dep.holders -= 1
                    if not dep.holders and (dep.temp or dep.covers_temps):
                        pending.append(dep)
            if node.temp and node.present and not (node.holders or node.gates or node.pinned):
                if self._open_gates and not node.tries:
                    self._left_over.append(node)
                else:
                    node.present = node.wanted = False
                    self._actions.append(Delete(node))

    def _pin(self, nodes: list[Node]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.pinned:
                node.pinned = node.wanted = True
                if node.group:
                    pending += node.deps

    def _count_gate(self, deps: list[Node], change: int) -> None:
        pending, freed = list(deps), []
        while pending:
            node = pending.pop()
            node.gates += change
            if node.gates == max(change, 0) and not node.awaits_expansion:
                pending += node.deps
                if node.temp and not node.gates:
                    freed.append(node)
        self._let_go(freed)


def _require(nodes: list[Node], required: set[Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in required:
            required.add(node)
            if not node.tolerant:
                pending += node.deps


def _sees_through(node: Node) -> bool:
    return node.covers_temps or not node.present
