"""Lines that stay below a terminal's cursor and can be redrawn.

The cursor is always put back and never hidden. So whatever else writes, be it a task with an open line, the shell
after Ctrl-Z or ssh, loses nothing, and a killed master leaves the terminal as it should be.
"""

from __future__ import annotations

import os
import stat

ERASE = b"\x1b7\x1b[B\r\x1b[J\x1b8"


def draw(lines: list[str]) -> bytes:
    make_room = "\x1bD" * len(lines) + f"\x1b[{len(lines)}A"
    text = "".join(f"\r\n{line}\x1b[K" for line in lines)
    return f"{make_room}\x1b7{text}\x1b[J\x1b8".encode("utf-8", "backslashreplace")


def can_redraw(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


def has_terminal_alone() -> bool:
    """Standard error is a terminal, and standard output leads to no pager or `tee` that may write there too."""
    return can_redraw(2) and not stat.S_ISFIFO(os.fstat(1).st_mode)


def is_in_front(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return True  # it is not this process's own terminal, so there is no job control


def size_of(fd: int) -> tuple[int, int]:
    """The columns and lines that may be used. The last column is not, since terminals differ on when it wraps."""
    try:
        columns, lines = os.get_terminal_size(fd)
    except OSError:
        columns = lines = 0
    return max(1, (columns or 80) - 1), lines or 24
