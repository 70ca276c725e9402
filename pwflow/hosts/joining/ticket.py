"""The file that lets a worker join: where the master listens, its public key, and the one secret key that it admits."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

from pwflow.errors import PwflowError
from pwflow.hosts.ranges import check_name
from pwflow.yamlfile import read_text

FORMAT = 1
"""Of the ticket, and of the frames that its holder exchanges with the master."""

_is_key = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}").fullmatch


class Ticket(NamedTuple):
    addresses: list[str]
    port: int
    master_key: str
    secret_key: str
    witness: str
    """A file that shows a folder to be the master's working folder."""

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=1) + "\n"


def write_ticket(path: str, ticket: Ticket) -> None:
    """No one else can read it at any moment. Raises OSError."""
    draft = path + ".new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            os.unlink(draft)
            raise OSError(0, "this file system cannot keep a file from other users")
        file.write(ticket.text())
    os.replace(draft, path)


def remove_ticket(path: str, ticket: Ticket) -> None:
    """Unless the next master has put its own there."""
    with suppress(OSError, PwflowError):
        if read_text(path) == ticket.text():
            os.unlink(path)


def read_ticket(path: str) -> Ticket:
    if not os.path.lexists(path):
        raise PwflowError("there is no such ticket; one exists only while a run with --listen is going", (path, 0))
    try:
        fields = json.loads(read_text(path))
        if fields["format"] != FORMAT:
            raise PwflowError("this ticket is from another version of pwflow; use the same on both sides", (path, 0))
        ticket = Ticket(*(fields[name] for name in Ticket._fields))
        has_keys = _is_key(ticket.master_key) and _is_key(ticket.secret_key)
        has_place = type(ticket.addresses) is list and [check_name(address) for address in ticket.addresses]
        if has_keys and has_place and type(ticket.port) is int and 0 < ticket.port < 65536 and ticket.witness + "":
            return ticket
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise PwflowError("this is not a ticket, or only part of one; a run with --listen writes .pwflow/ticket", (path, 0))
