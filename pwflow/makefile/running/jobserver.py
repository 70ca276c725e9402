"""The pipe of tokens by which all the makes and compilers of one build share its cores."""

from __future__ import annotations

import os
import re
from stat import S_ISFIFO

_MOST_TOKENS = 4096  # what the smallest pipe holds


class Jobserver:
    """Each member may run one job for nothing, and needs a token for each further one."""

    def __init__(self, auth: str, read_fd: int, write_fd: int, inherited_fds: tuple[int, ...]) -> None:
        self.auth = auth
        self.fds = inherited_fds
        """What a recursive command has to inherit."""
        self._write_fd = write_fd
        self._held = bytearray()
        for fd in inherited_fds:
            os.set_inheritable(fd, False)
        try:
            # Opened anew, so that the other members' reads go on blocking, if that is what they expect.
            self.read_fd = os.open(f"/proc/self/fd/{read_fd}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self.read_fd = read_fd
            os.set_blocking(read_fd, False)

    @classmethod
    def create(cls, jobs: int) -> Jobserver:
        read_fd, write_fd = os.pipe()
        os.write(write_fd, b"+" * min(jobs - 1, _MOST_TOKENS))
        return cls(f"{read_fd},{write_fd}", read_fd, write_fd, (read_fd, write_fd))

    @classmethod
    def join(cls, auth: str) -> Jobserver | None:
        """None if the parent has not let us in."""
        try:
            if auth.startswith("fifo:"):
                fd = os.open(auth.removeprefix("fifo:"), os.O_RDWR)
                return cls(auth, fd, fd, ()) if S_ISFIFO(os.fstat(fd).st_mode) else None
            found = re.fullmatch(r"(\d{1,6}),(\d{1,6})", auth)
            fds = tuple(map(int, found.groups())) if found else ()
            if fds and all(S_ISFIFO(os.fstat(fd).st_mode) and os.get_inheritable(fd) for fd in fds):
                return cls(auth, fds[0], fds[1], fds)
        except OSError:
            pass
        return None

    def gather(self, count: int) -> bool:
        """Try to hold this many tokens."""
        if len(self._held) < count:
            try:
                self._held += os.read(self.read_fd, count - len(self._held))
            except BlockingIOError:
                pass
        return len(self._held) >= count

    def keep_only(self, count: int) -> None:
        if len(self._held) > count:
            os.write(self._write_fd, self._held[count:])
            del self._held[count:]
