"""The branch process on a gateway: it runs the launch commands that it is handed, and relays lines unread.

What it holds is bounded: a worker that sends faster than the master reads has to wait.
"""

from __future__ import annotations

import os
from time import monotonic

from pwflow.remote.machine import raise_file_limit
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Branch
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import received_payload
from pwflow.remote.wire.protocol import Channel, take_standard_streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.wire.protocol import Message

_MOST_UNSENT = 1 << 20
_ECHO = protocol.encode({"op": "echo"})[:-2]


class Gateway:
    _branch: Branch

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._heard_at = monotonic()
        self._paused: set[int] = set()
        self._echoed_at: dict[int, float] = {}
        self._master = Channel(loop, *take_standard_streams(), protocol.DOWNWARD_LIMIT, self._from_master, self._end)

    def _from_master(self, line: bytes) -> None:
        self._heard_at = monotonic()
        number, _, rest = line.partition(b" ")
        if number != b"0":
            self._pass_down(int(number), rest)
            return
        message = protocol.decode(rest)
        if message["op"] == "setup":
            self._set_up(message)
        elif message["op"] == "launch":
            greeting = message["greeting"].encode("ascii")
            self._branch.launch(message["number"], message["argv"], received_payload(), greeting)
        elif message["op"] == "drop":
            self._branch.drop(message["number"], message["cause"])

    def _pass_down(self, number: int, line: bytes) -> None:
        if line.startswith(_ECHO) and self._branch.backlog(number) > _MOST_UNSENT:
            # The master cannot see that this worker sends beats but reads nothing.
            if monotonic() - self._echoed_at.get(number, 0.0) < self._heartbeat / 2:
                return
            self._echoed_at[number] = monotonic()
        self._branch.send(number, line + b"\n")

    def _set_up(self, message: Message) -> None:
        self._heartbeat: float = message["heartbeat"]
        try:
            os.chdir(message["workdir"])
        except OSError:
            pass  # only relative paths among the ssh options need it, and ssh will name those
        self._branch = Branch(self._loop, message["launches"], message["timeout"], self._relay, self._report_end)
        self._beat()

    def _beat(self) -> None:
        if monotonic() - self._heard_at > protocol.ABANDON_SECONDS + protocol.LOST_BEATS * self._heartbeat:
            self._end(None)
        self._say({"op": "beat"})
        self._loop.call_later(self._heartbeat, self._beat)

    def _relay(self, number: int, line: bytes) -> None:
        self._master.send(b"%d %s\n" % (number, line))
        if self._master.backlog > _MOST_UNSENT and number not in self._paused:
            self._paused.add(number)
            self._branch.pause(number, True)

    def turn(self) -> None:
        while self._paused and self._master.backlog < _MOST_UNSENT // 2:
            self._branch.pause(self._paused.pop(), False)
        self._loop.turn(0.05 if self._paused else 60.0)  # the turn's own flush may make the room

    def _report_end(self, number: int, cause: str) -> None:
        self._echoed_at.pop(number, None)
        self._say({"op": "closed", "number": number, "cause": cause})

    def _say(self, message: Message) -> None:
        self._master.send(b"0 " + protocol.encode(message))

    def _end(self, problem: str | None) -> None:
        if hasattr(self, "_branch"):
            for number in list(self._branch.open):
                self._branch.drop(number, "the master is gone")
        try:
            os.write(2, (problem or "").encode())  # the master shows it as the cause
        finally:
            os._exit(0)


def main() -> None:
    raise_file_limit()
    gateway = Gateway(Loop())
    while True:
        gateway.turn()
