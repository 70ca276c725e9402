"""Whether one more job may start on this machine: by -j, by -l, and by what its `# pwflow:` comment asks for."""

from __future__ import annotations

import os
import re
from collections import Counter, deque
from functools import cached_property
from stat import S_ISFIFO
from time import monotonic

from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.output import MakeError
from pwflow.model.resources import CORE, Request

# The pipe of tokens by which all the makes and compilers of one build share its cores.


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


_PLAIN = Request()
_FEW_JOBS = 8  # so few fit any usable limit, and need no look at it
_LOAD_OF_A_NEW_JOB = 0.25
"""The kernel's average takes seconds to show a job."""


class JobSlots:
    def __init__(self, jobs: int, jobserver: Jobserver | None, load: float | None, limits: dict[str, int]) -> None:
        """`jobs` is 0 for no limit."""
        self.jobserver = jobserver
        self._jobs = jobs
        self._load = load
        self._limits = limits
        self._taken: dict[MakeJob, tuple[Request, list[str]]] = {}
        self._cores = self._mem = 0
        self._units: Counter[str] = Counter()
        self._is_exclusive = False
        self._recent_starts: deque[float] = deque()
        self.lacks_tokens = False

    @cached_property
    def _memory(self) -> int:
        from pwflow.remote.machine import usable_memory

        return usable_memory()

    @cached_property
    def _free_gpus(self) -> list[str]:
        from pwflow.remote.machine import usable_gpus

        return usable_gpus()

    @cached_property
    def _most_jobs(self) -> int:
        """By the limits on open files, of which -O takes two a job, and on processes: a shell and a short pipe."""
        from pwflow.remote.machine import file_limit, spare_processes

        return min((file_limit() - 32) // 2, spare_processes() // 4 + _FEW_JOBS)

    def take(self, job: MakeJob) -> bool:
        """A job that asks for more cores or memory than there are runs by itself, as it would under make."""
        request: Request = job.properties.request if job.properties else _PLAIN
        if request is not _PLAIN:
            total = (self._jobs or os.cpu_count() or 1) * CORE
            cores = request.cores if request.cores > 0 else max(CORE, total + request.cores)
            request = request._replace(cores=min(cores, total) if self._jobs else cores)
        self.lacks_tokens = False
        if self._taken and not self._has_room(request):
            return False
        if self.jobserver and not self.jobserver.gather(self._tokens_for(self._cores + request.cores)):
            # With nothing running here, the missing tokens may be with makes that wait for ours.
            self.lacks_tokens = bool(self._taken)
            if self._taken:
                return False
        self._taken[job] = request, self._lease_gpus(job, request) if request.gpus else []
        self._count(request, 1)
        if self._load is not None:
            self._recent_starts.append(monotonic())
        return True

    def _lease_gpus(self, job: MakeJob, request: Request) -> list[str]:
        free = self._free_gpus
        if request.gpus > len(free):
            raise MakeError(
                f"'{job.target.name}' needs {request.gpus} GPUs, and this machine has {len(free)}", job.place
            )
        leased, free[:] = free[: request.gpus], free[request.gpus :]
        job.environment[b"CUDA_VISIBLE_DEVICES"] = ",".join(leased).encode()
        return leased

    def _has_room(self, request: Request) -> bool:
        if len(self._taken) >= _FEW_JOBS and len(self._taken) >= self._most_jobs:
            return False
        if self._is_exclusive or (self._load is not None and self._present_load() >= self._load):
            return False
        return request is _PLAIN or not (
            request.exclusive
            or (request.mem and self._mem + request.mem > self._memory)
            or (request.gpus and request.gpus > len(self._free_gpus))
            or any(
                self._units[name] + units > self._limits[name] for name, units in request.uses if name in self._limits
            )
        )

    def _present_load(self) -> float:
        while self._recent_starts and self._recent_starts[0] < monotonic() - 1:
            self._recent_starts.popleft()
        return os.getloadavg()[0] + _LOAD_OF_A_NEW_JOB * len(self._recent_starts)

    def give_back(self, job: MakeJob) -> None:
        request, gpus = self._taken.pop(job, (None, []))
        if request:
            self._count(request, -1)
        if gpus:
            self._free_gpus.extend(gpus)

    def _count(self, request: Request, sign: int) -> None:
        self._cores += sign * request.cores
        self._mem += sign * request.mem
        self._is_exclusive = request.exclusive and sign > 0
        for name, units in request.uses:
            self._units[name] += sign * units

    def return_spare_tokens(self) -> None:
        if self.jobserver and not self.lacks_tokens:
            self.jobserver.keep_only(self._tokens_for(self._cores))

    @staticmethod
    def _tokens_for(cores: int) -> int:
        return max(0, (cores - 1) // CORE)
