"""Says which hosts store each file of a Gfarm mount, in the line protocol of Pwrake's `gfwhere-pipe`.

It reads a path a line and echoes it. Then it prints the file's URL with a colon, and on another line its hosts; or the
one line `Error: PATH`. It needs only the standard library and libgfarm, and runs as a script.
"""

from __future__ import annotations

import ctypes
import os
import sys

_LIBRARY = "libgfarm.so.1"


class Gfarm:
    """A session with Gfarm's client library. Creating one may raise OSError."""

    def __init__(self) -> None:
        try:
            self._library = library = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise OSError(f"{_LIBRARY} is not installed; it comes with Gfarm's client") from None
        library.gfarm_error_string.restype = library.gfs_replica_info_nth_host.restype = ctypes.c_char_p
        if error := library.gfarm_initialize(None, None):
            raise OSError(f"cannot reach Gfarm: {library.gfarm_error_string(error).decode()}")

    def hosts(self, url: bytes) -> list[bytes] | None:
        """Returns the hosts that are up and hold a whole replica, or None for a directory or a missing file."""
        library, replicas = self._library, ctypes.c_void_p()
        if library.gfs_replica_info_by_name(url, 0, ctypes.byref(replicas)):
            return None
        count = library.gfs_replica_info_number(replicas)
        hosts = [library.gfs_replica_info_nth_host(replicas, number) for number in range(count)]
        library.gfs_replica_info_free(replicas)
        return hosts


def _answer(gfarm: Gfarm, path: bytes) -> bytes:
    try:
        url = os.getxattr(os.path.realpath(path), "gfarm2fs.url")
    except (OSError, ValueError):
        url = b""
    hosts = gfarm.hosts(url) if url and b"\n" not in url else None
    return b"Error: " + path if hosts is None else url + b":\n" + b" ".join(hosts)


def main() -> None:
    if sys.argv[1:]:
        print(__doc__)
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    try:
        gfarm = Gfarm()
    except OSError as error:
        sys.exit(f"gfwhere-pipe: {error}")
    for line in sys.stdin.buffer:
        path = line.rstrip(b"\n")
        sys.stdout.buffer.write(path + b"\n" + _answer(gfarm, path) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
