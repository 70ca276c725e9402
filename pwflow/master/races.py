"""The master's side of speculation: it passes on questions and verdicts, and holds workers to them."""

from __future__ import annotations

from collections.abc import Sequence

from pwflow.cluster.spec import Cluster
from pwflow.cluster.validation import Message
from pwflow.model.frontend import TaskSpec
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m


class SpeculativeAttempts:
    """The attempts that ask before they publish."""

    def __init__(self) -> None:
        self._folders: dict[int, list[str]] = {}
        """For each, the private folders of all in its race."""
        self._asked: set[int] = set()
        self._publishers: set[int] = set()
        self.beaten: set[int] = set()
        """The winner may remove their files before they are killed, so their last words and failures would mislead."""

    def add(self, attempt: m.Start, private: str) -> None:
        self._folders[attempt.id] = self._folders[attempt.copy_of] if attempt.copy_of else []
        self._folders[attempt.id].append(private)

    def finished(self, message: Message) -> m.Finished:
        """Raises ProtocolError."""
        if message["id"] not in self._folders or message["id"] in self._asked:
            raise ProtocolError("a wish to publish out of turn")
        self._asked.add(message["id"])
        return m.Finished(message["id"], message["succeeded"])

    def verdict(self, action: m.Verdict) -> Message:
        attempt = action.start
        if action.may_publish:
            self._publishers.add(attempt.id)
        elif action.is_beaten:
            self.beaten.add(attempt.id)
        rivals = self._folders[attempt.id] if action.may_publish else []
        return {"op": "verdict", "id": attempt.id, "may_publish": action.may_publish, "folders": rivals}

    def check_result(self, result: Message) -> None:
        """Raises ProtocolError."""
        if result["cause"] == "ok" and result["id"] in self._folders and result["id"] not in self._publishers:
            raise ProtocolError("a result that it had no leave to publish")

    def forget(self, attempt: m.Start) -> None:
        self._folders.pop(attempt.id, None)
        self._asked.discard(attempt.id)
        self._publishers.discard(attempt.id)
        self.beaten.discard(attempt.id)


def why_no_copies(nodes: Sequence[TaskSpec], cluster: Cluster) -> str | None:
    if not any(node.rule.may_copy or node.awaits_expansion for node in nodes):
        return "no task of this run is atomic, so --speculate has nothing to copy"
    if cluster.is_one_host:
        return "this run has only one host, so --speculate can start no copy"
    return None
