"""Tells a bad host from bad tasks. A host is blamed only for failures of tasks that then succeed elsewhere.

Each host has a streak: the tasks that failed on it since its last success. An entry is *open* until its task is tried
elsewhere; then it is *proved*, or *excused* if it fails there too. It is *unknown* if the task gets no other try.
"""

from __future__ import annotations

from pwflow.core.host import UP, Host
from pwflow.core.state import Node

OPEN, PROVED, EXCUSED, UNKNOWN = "open", "proved", "excused", "unknown"


class Blame:
    def __init__(self, hosts: list[Host], allowed: int) -> None:
        self._hosts = hosts
        self._allowed = allowed
        self._streaks: dict[Host, dict[Node, str]] = {}

    def has_others(self, host: Host, node: Node) -> bool:
        """Whether some other task has failed there that is not known to fail everywhere."""
        return any(other is not node for other in self._streaks.get(host, ()))

    def failed(self, node: Node, host: Host) -> None:
        """Call before the host is added to `node.avoid`."""
        elsewhere = node.avoid - {host.id}
        self._streaks.setdefault(host, {})[node] = EXCUSED if elsewhere else OPEN
        self._review(host)
        self._judge(node, elsewhere, EXCUSED)

    def given_up(self, node: Node) -> None:
        for host in self._judge(node, node.avoid, UNKNOWN):
            streak = self._streaks[host]
            # Only open and proved entries can count, and one unknown entry makes a host as suspect as many.
            if streak[node] == EXCUSED or len(self._entries(host, UNKNOWN)) > 1:
                del streak[node]
                self._review(host)

    def succeeded(self, node: Node, host: Host) -> list[tuple[Host, int]]:
        """Returns the hosts to retire, each with its number of proved failures."""
        self.forget(host)
        blamed = self._judge(node, node.avoid, PROVED) if node.avoid else []
        proved = [(other, len(self._entries(other, PROVED))) for other in blamed if other.state == UP]
        return [(other, failures) for other, failures in proved if failures > self._allowed]

    def forget(self, host: Host) -> list[Node]:
        """End a host's streak, and return the tasks that were in it."""
        host.is_suspect = host.on_probation = False
        return list(self._streaks.pop(host, ()))

    def _judge(self, node: Node, host_ids: frozenset[int], verdict: str) -> list[Host]:
        hosts = [self._hosts[number] for number in sorted(host_ids)]
        hosts = [host for host in hosts if node in self._streaks.get(host, ())]
        for host in hosts:
            if verdict == PROVED or self._streaks[host][node] == OPEN:
                self._streaks[host][node] = verdict
            self._review(host)
        return hosts

    def _review(self, host: Host) -> None:
        host.is_suspect = bool(self._streaks[host])
        # A host that fails at once would otherwise run through the whole queue before anything is proved.
        host.on_probation = bool(self._entries(host, OPEN)) and len(self._entries(host, OPEN, PROVED)) > self._allowed

    def _entries(self, host: Host, *verdicts: str) -> list[Node]:
        return [node for node, verdict in self._streaks.get(host, {}).items() if verdict in verdicts]
