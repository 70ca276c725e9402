"""Whether a task gets another attempt. Failures and lost hosts have separate budgets."""

from __future__ import annotations

from pwflow.core.blame import Blame
from pwflow.core.host import RETIRED, UP, Host
from pwflow.core.pool import Pool
from pwflow.core.state import RUNNING, Attempt, Node
from pwflow.graph.resources import Request

_MOST_LOSSES = 3


class Budgets:
    def __init__(self, pool: Pool, blame: Blame) -> None:
        self._pool = pool
        self._blame = blame

    def charge_failure(self, attempt: Attempt, outcome: str) -> bool:
        """True if the task may try again."""
        node, host = attempt.node, attempt.host
        avoid = node.avoid | {host.id}
        can_move = self._pool.has_alternative(node.request, avoid)
        free = host.state == RETIRED
        if outcome == "memory":
            node.mem_floor = 2 * attempt.request.mem
        elif not free and (can_move or node.avoid - {host.id}):
            if can_move and not node.had_free_try and self._blame.has_others(host, node):
                free = node.had_free_try = True
            self._blame.failed(node, host)
        node.avoid = avoid
        node.failures += not free
        return node.failures <= node.retries

    def charge_loss(self, attempt: Attempt, hosts_left: int) -> bool:
        """True if the task may try again."""
        node = attempt.node
        if node.state != RUNNING:
            node.was_stranded = True
            return True
        node.lost_on += (attempt.host.id,)
        node.avoid |= {attempt.host.id}
        # It may be the task that brings hosts down, so if it has lost two it does not get the last one.
        return len(node.lost_on) < _MOST_LOSSES and (hosts_left > 1 or len(set(node.lost_on)) < 2)

    def hosts_up(self) -> list[Host]:
        return [host for host in self._pool.hosts if host.state == UP and not host.only_local_tasks]

    def retire(self, host: Host) -> bool:
        """Take a host out of the run and refund its failures, unless it is the last."""
        if all(other is host for other in self.hosts_up()):
            return False
        host.state = RETIRED
        for node in self._blame.forget(host):
            node.failures = max(0, node.failures - 1)
        return True

    def with_enough_memory(self, node: Node, request: Request) -> Request:
        """After a kill for memory: twice what it had, or all that a host has."""
        most = max((host.mem or 0 for host in self._pool.able(request)), default=0)
        return request._replace(mem=max(request.mem, min(node.mem_floor, most)))
