"""A builder's talk with the master, over the socket on descriptor 3. Here it is fine to block."""

from __future__ import annotations

import json
import os
from binascii import a2b_base64, b2a_base64

from pwflow.remote.protocol import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from pwflow.remote.protocol import Message

_CHANNEL = 3
WINDOW = 4
"""Pieces on their way. More would hold up the heartbeats on a slow link."""


class Errand:
    def __init__(self) -> None:
        os.set_inheritable(_CHANNEL, False)
        os.set_blocking(_CHANNEL, True)
        self._lines = open(_CHANNEL, "rb", closefd=False)
        self._unanswered = 0
        self.request = self._listen()

    def _listen(self) -> Message:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            os._exit(1)
        message: Message = json.loads(line)
        return message

    def say(self, what: str, text: str = "", key: str = "", store: str = "") -> None:
        data = encode(
            {"op": "software", "errand": self.request["errand"], "say": what, "text": text, "key": key, "store": store}
        )
        while data:
            data = data[os.write(_CHANNEL, data) :]

    def ask(self, what: str, text: str, key: str, store: str) -> Message:
        self._catch_up(0)
        self.say(what, text, key, store)
        return self._listen()

    def _catch_up(self, most: int) -> None:
        while self._unanswered > most:
            self._unanswered -= 1
            self._listen()

    def download(self) -> Iterator[bytes]:
        receipt = ""
        while True:
            while self._unanswered < WINDOW:
                self._unanswered += 1
                self.say("more", receipt)
            self._unanswered -= 1
            message = self._listen()
            piece, receipt = a2b_base64(message["data"]), message["receipt"]
            if not piece:
                return
            yield piece

    def upload(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._catch_up(WINDOW - 1)
            self._unanswered += 1
            self.say("piece", b2a_base64(piece, newline=False).decode("ascii"))
        self._catch_up(0)
