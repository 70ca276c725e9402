"""Reads the marks of Makefile targets whose recipes have begun and not succeeded. `claims.py` writes them.

A mark lies in a *home*: any folder above the real path of its file, so that all spellings of the file find it. While
the recipe runs, and after a kill, the mark is in its make's own folder under `RUNNING`, which is beside `.pwflow/` and
so outlasts its deletion. After a failure the mark is in `FAILED`. A mark is lines of JSON, each adding to the last.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from stat import S_ISDIR, S_ISREG, S_ISVTX
from time import monotonic, time, time_ns
from typing import Any

from pwflow.remote.files.stamps import CACHES_STAT, current_stat
from pwflow.remote.processes import MARK, read_proc
from pwflow.remote.wire.protocol import LOST_BEATS

# Tells whether a power cut may have emptied the targets that a make had just written, at the cost of no sync.
#
# The kernel stores names and times within seconds, but contents up to half a minute later, the oldest first. So a run
# keeps an empty *witness* file, and ends by writing a new one. If that comes back empty, or the machine was restarted
# while the first was there, the contents of the last minute's targets may be lost as well.


_FOLDER = ".pwflow/runs"
_OPEN, _ENDED = "witness-1.open.", "witness-1.ended."
_AT_RISK_NS = 60 * 10**9
_TOUCH_SECONDS = 1
_BLOCK = 4096

Period = tuple[int, int]


def _machine() -> str:
    from pwflow.state.lock import machine_id

    return f"{machine_id().split()[0]}@{os.uname().nodename}"


class Witness:
    """It is kept only where there are run logs, so that it is no trace of its own."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._touched_at: float | None = None
        self._is_kept = os.geteuid() != 0 or os.stat(".").st_uid == 0  # `sudo make install` leaves nothing of root's

    def touch(self) -> None:
        if self._is_kept and (self._touched_at is None or monotonic() > self._touched_at + _TOUCH_SECONDS):
            with suppress(OSError), open(f"{_FOLDER}/{_OPEN}{self._run}@{_machine()}", "wb"):
                self._touched_at = monotonic()

    def close(self) -> None:
        """The new witness speaks for the earlier ones that show no cut."""
        self.touch()
        if self._touched_at is None:
            return
        new = f"{_FOLDER}/witness-1.new.{self._run}"
        with suppress(OSError):
            earlier = [name for name in _witnesses(_FOLDER) if not _lost_period(_FOLDER, name)]
            try:
                with open(new, "wb") as file:
                    file.write(b"ended\n")
                os.rename(new, f"{_FOLDER}/{_ENDED}{self._run}")
            finally:
                for path in (new, *(f"{_FOLDER}/{name}" for name in earlier)):
                    with suppress(OSError):
                        os.unlink(path)


def _witnesses(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.startswith((_OPEN, _ENDED))]
    except OSError:
        return []


def _lost_period(folder: str, name: str) -> Period | None:
    try:
        status = os.stat(f"{folder}/{name}")
    except OSError:
        return None
    end = status.st_mtime_ns
    if name.startswith(_ENDED):
        return None if status.st_size else (end - _AT_RISK_NS, end)
    was_restarted = name.endswith("@" + os.uname().nodename) and not name.endswith(_machine())
    return (end - _AT_RISK_NS, end + 2 * _TOUCH_SECONDS * 10**9) if was_restarted else None


def lost_periods(homes: list[str]) -> list[Period]:
    """The mtimes, from and to, of the files that runs in these folders may have lost."""
    folders = [f"{home}/{_FOLDER}" for home in homes]
    return [period for folder in folders for name in _witnesses(folder) if (period := _lost_period(folder, name))]


def may_be_lost(file: str, periods: list[Period]) -> bool:
    """Content is stored in whole blocks, so a damaged file ends at a block's edge, or in zeros."""
    with suppress(OSError):
        status = os.lstat(file)
        if S_ISREG(status.st_mode) and any(start <= status.st_mtime_ns <= end for start, end in periods):
            with open(file, "rb") as stream:
                return status.st_size % _BLOCK == 0 or os.pread(stream.fileno(), 1, status.st_size - 1) == b"\0"
    return False


RUNNING = ".pwflow-running"
FAILED = ".pwflow/unfinished-2"
ALIVE = "alive"
"""A file in a make's folder, which it touches at least every `BEAT` seconds. It is removed when the make has ended."""
BEAT = 1.0
_FORMAT_1 = ".pwflow/unfinished-1"
_LONGEST_NAME = 200
_ANY = "*"
"""Stands for a name that was too long to be kept whole."""
_SAMPLED = 1 << 16
_LEAST_WATCH = 4 * BEAT
"""Clocks may differ, so a file that seems long silent is watched for this long all the same."""
_CACHE_NS = 100_000_000
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
"""By so much an mtime may lag behind the clock; by the second where a file system has whole seconds only."""
_escape = re.compile(rb"[^\w.,+=-]").sub
_WORD = r"make(\d{1,9})x[0-9a-f]{6}\.\d+\."
_OWNER = r"make(\d{1,9})x[0-9a-f]{6}@([^@]*)@([^@]*)@(\d*)@(\d+\.\d+)"


def escaped(text: str) -> str:
    name = _escape(lambda found: b"%%%02X" % found[0][0], os.fsencode(text)).decode()
    if len(name) <= _LONGEST_NAME:
        return name
    from pwflow.remote.files.stamps import digest

    return f"{name[: _LONGEST_NAME - 20]}~{digest(name)}"


def mark_name(file: str, home: str) -> str:
    return escaped(file.removeprefix(home + "/")) + "@2"


def signature(file: str) -> list[int] | None:
    """Tells whether a recipe has touched the file. None if there is no such file."""
    try:
        status = os.lstat(file)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def sample(file: str) -> list[int] | None:
    """A regular file's size, a checksum of its two ends, and its mtime."""
    from zlib import crc32

    with suppress(OSError):
        if S_ISREG(os.lstat(file).st_mode):
            with open(file, "rb") as stream:
                status, start = os.fstat(stream.fileno()), stream.read(_SAMPLED)
                stream.seek(max(0, status.st_size - _SAMPLED))
                return [status.st_size, crc32(start + stream.read(_SAMPLED)), status.st_mtime_ns]
    return None


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder) if os.access(folder, os.F_OK) else []
    except OSError:
        return []


def read_facts(path: str) -> dict[str, Any]:
    """A line that a crash has damaged is left out."""
    import json

    facts: dict[str, Any] = {}
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                facts.update(json.loads(line))
    return facts


class MarkOwner:
    """A make, as the name of its folder describes it."""

    def __init__(self, folder: str, fields: re.Match[str]) -> None:
        from pwflow.state.lock import machine_id

        self.folder = folder
        self.pid, self.host, self._born = int(fields[1]), fields[2], fields[4]
        self.is_here = fields[3] == escaped(machine_id())
        self._patience = LOST_BEATS * float(fields[5])
        self._last_change: dict[str, tuple[float, float]] = {}

    @property
    def is_alive(self) -> bool:
        if self.is_here and self._born:
            fields = _process(self.pid)
            if fields or os.path.exists("/proc/1"):  # else /proc hides the processes of other users
                return bool(fields) and fields[0] != "Z" and fields[19] == self._born
        return self.was_touched_lately(f"{self.folder}/{ALIVE}")

    def was_touched_lately(self, path: str) -> bool:
        try:
            fd = os.open(path, os.O_RDONLY)  # opening makes NFS look at the file anew
        except OSError:
            return False
        touched = os.fstat(fd).st_mtime
        os.close(fd)
        if self._last_change.get(path, (None,))[0] != touched:
            self._last_change[path] = touched, monotonic()
        watched = monotonic() - self._last_change[path][1]
        return watched < _LEAST_WATCH or max(watched, time() - touched) < self._patience

    @property
    def is_ancestor(self) -> bool:
        pid = os.getppid() if self.is_here else 0
        while pid not in (0, self.pid):
            pid = int((_process(pid) or "00")[1])
        return bool(pid)


def _process(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the program's name."""
    return read_proc(pid, "stat").rpartition(b")")[2].decode().split()


def own_folder_name(run: str, heartbeat: float) -> str:
    from pwflow.state.lock import machine_id

    born = "".join(_process(os.getpid())[19:20])
    return f"{run}@{escaped(os.uname().nodename)}@{escaped(machine_id())}@{born}@{heartbeat:f}"


class Mark:
    """docs/state.md lists the `facts`. Any of them may be missing, as after a power cut."""

    def __init__(self, path: str, file: str, owner: MarkOwner | None, facts: dict[str, Any]) -> None:
        self.path = path
        self.file = file
        self.owner = owner
        self.facts = facts
        found = re.fullmatch(_WORD, str(facts.get("mark")))
        self.word = found[0] if found else ""
        """What the recipe's processes have in PWFLOW_MARK."""
        self.pid = int(found[1]) if found else 0

    @property
    def is_running(self) -> bool:
        """Whether its make is still seeing to it."""
        if self.owner is None:
            from pwflow.remote.processes import find

            return "format_1" in self.facts and _process(self.pid)[:1] not in ([], ["Z"]) and bool(find(self.word))
        return not self.facts.get("ended") and self.owner.is_alive

    @property
    def may_run_on_a_host(self) -> bool:
        """Its make has lost sight of the attempt, and the host's lease has yet to run out."""
        owner, host = self.owner, self.facts.get("host")
        if owner is None or host is None or (not host and owner.is_here):
            return False
        beat = f"{owner.folder}/{ALIVE}"
        last_sign = self.path if self.facts.get("ended") else beat if os.path.exists(beat) else owner.folder
        return owner.was_touched_lately(last_sign)

    @property
    def is_touched(self) -> bool:
        return signature(self.file) not in (None, self.facts.get("before"))

    @property
    def is_repaired(self) -> bool:
        """Whether someone gave the file other content after the recipe had failed."""
        left = self.facts.get("left")
        if left is None:
            return False
        now, failed_at = sample(self.file), signature(self.path)
        return bool(now and failed_at and now[:2] != left[:2] and now[2] >= failed_at[1])

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)


class UnfinishedTargets:
    def __init__(self) -> None:
        self.run = f"make{os.getpid()}x{os.urandom(3).hex()}"
        self.around = os.environ.get(MARK, "").split()
        """The marks of the recipes within which this make runs."""
        self.here = os.getcwd().rstrip("/")
        self._owners: dict[str, MarkOwner | None] = {}
        self._folders: dict[str, tuple[str, frozenset[str]]] = {}
        self._homes: dict[str, frozenset[str]] = {}
        self._cached_at = 0
        self._caches_lookups = CACHES_STAT[os.stat(".").st_dev]
        self._words = 0
        self._lost = lost_periods(self.homes_of(self.here + "/"))

    def new_word(self) -> str:
        """For one recipe's PWFLOW_MARK."""
        self._words += 1
        return f"{self.run}.{self._words}."

    def may_be_marked(self, name: str, mtime: int) -> bool:
        """A quick test for a name that is no link. What folders held is remembered for a moment, so it may miss the
        mark of a recipe that has only just begun. A file that such a recipe has written is new, and passes the test.
        """
        now = time_ns()
        if now > self._cached_at + _CACHE_NS:
            self._cached_at, self._folders, self._homes = now, {}, {}
            self._revalidate(self.here)
        if mtime > self._cached_at - (_TICK_NS if mtime % 10**9 else _COARSE_TICK_NS):
            return True
        if self._lost and any(start <= mtime <= end for start, end in self._lost):
            return True
        cut = name.rfind("/") + 1
        marked = (self._folders.get(name[:cut]) or self._look_at(name[:cut]))[1]
        return bool(marked) and (_ANY in marked or cut == len(name) or escaped(name[cut:]) in marked)

    def _look_at(self, folder: str) -> tuple[str, frozenset[str]]:
        """The folder's real path, and `_marked_in` it."""
        parent, _, last = folder[:-1].rpartition("/")
        if not folder:
            real = self.here
        elif last in ("", ".", "..") or os.path.islink(folder[:-1]):
            real = os.path.realpath(folder).rstrip("/")
        else:
            parent += "/" * (folder != last + "/")
            real = f"{(self._folders.get(parent) or self._look_at(parent))[0]}/{last}"
        marked = self._marked_in(real)
        is_below = f"{real}/".startswith(self.here + "/")
        self._folders[folder] = found = real, marked if is_below else marked | self._marked_in(self.here)
        return found

    def _marked_in(self, home: str) -> frozenset[str]:
        """The last parts of the names of the files that have marks in this home, or in one above it."""
        if home not in self._homes:
            folders = [f"{home}/{FAILED}", f"{home}/{_FORMAT_1}"] if os.access(f"{home}/.pwflow", os.F_OK) else []
            folders += [owner.folder for owner in self.owners_in(home)]
            keys = [name.rpartition("@")[0] for folder in folders for name in listing(folder) if "@" in name]
            above = self._marked_in(home.rpartition("/")[0]) if home else frozenset()
            own = {_ANY if "~" in key or key.endswith("%2F") else key.rpartition("%2F")[2] for key in keys}
            self._homes[home] = above | own if own else above
        return self._homes[home]

    def files_of(self, name: str) -> list[str]:
        """The name's real path. For a link that is the link's own, and then that of the file which it leads to."""
        folder, last = os.path.split(os.fsdecode(os.fsencode(name)).rstrip("/"))
        real = os.path.realpath(folder).rstrip("/") if folder else self.here
        file = os.path.normpath(f"{real}/{last}")
        return [file, os.path.realpath(file)] if os.path.islink(file) else [file]

    def homes_of(self, file: str) -> list[str]:
        """The current folder is a home for any file, in case no folder above that file can be written to."""
        homes = [file[:at] for at, letter in enumerate(file) if letter == "/"]
        return homes if self.here in homes else [*homes, self.here]

    def owners_in(self, home: str) -> list[MarkOwner]:
        """The other makes that have a folder there."""
        names = listing(f"{home}/{RUNNING}")
        owners = [self._owner(f"{home}/{RUNNING}/{name}") for name in names if not name.startswith((self.run, "."))]
        return [owner for owner in owners if owner]

    @property
    def has_met_others(self) -> bool:
        """Whether any make has been seen beside this one, other than those within which it runs."""
        around = tuple(word.partition(".")[0] for word in self.around)
        return any(owner and not os.path.basename(folder).startswith(around) for folder, owner in self._owners.items())

    def _owner(self, folder: str) -> MarkOwner | None:
        if folder not in self._owners:
            fields = re.fullmatch(_OWNER, os.path.basename(folder))
            self._owners[folder] = MarkOwner(folder, fields) if fields else None
        return self._owners[folder]

    def all_marks(self, name: str, files: list[str]) -> list[Mark]:
        """A mark moves from `RUNNING` to `FAILED`, so a look in that order cannot miss it."""
        marks = []
        for file in files:
            for home in self.homes_of(file):
                self._revalidate(home)
                places: list[tuple[str, MarkOwner | None]] = [(owner.folder, owner) for owner in self.owners_in(home)]
                if os.access(f"{home}/.pwflow", os.F_OK):
                    places.append((f"{home}/{FAILED}", None))
                    marks += self._of_format_1(name, file, home)
                for folder, owner in places:
                    self._revalidate(folder)
                    if _is_trusted(path := f"{folder}/{mark_name(file, home)}", home):
                        marks.append(Mark(path, file, owner, read_facts(path)))
        if self._lost and may_be_lost(files[0], self._lost):
            marks.append(Mark("", files[0], None, {"power_cut": True}))
        return marks

    def _revalidate(self, folder: str) -> None:
        """An NFS client remembers that a name was missing, until it sees that the folder has changed."""
        if self._caches_lookups:
            with suppress(OSError):
                current_stat(folder + "/")

    def _of_format_1(self, name: str, file: str, home: str) -> list[Mark]:
        """These are empty files `TARGET@MARK`, where the target is spelled as the make in that folder spelled it."""
        marks = []
        for entry in listing(f"{home}/{_FORMAT_1}"):
            key, _, word = entry.rpartition("@")
            if key in (escaped(file.removeprefix(home + "/")), home == self.here and escaped(name)):
                marks.append(Mark(f"{home}/{_FORMAT_1}/{entry}", file, None, {"mark": word, "format_1": True}))
        return [mark for mark in marks if _is_trusted(mark.path, home)]

    def is_around_us(self, mark: Mark) -> bool:
        """A recipe may have emptied the environment, so the processes above this one are asked as well."""
        if mark.word in self.around:
            return True
        run = mark.word.partition(".")[0] + "."
        return bool(mark.owner and not any(word.startswith(run) for word in self.around) and mark.owner.is_ancestor)

    def concerns(self, mark: Mark, recipe: int | None) -> bool:
        """A recipe that leaves its target to a nested make says nothing of the file to a make with another recipe."""
        if self.is_around_us(mark) or mark.word.startswith(self.run):
            return False
        facts = mark.facts
        if "power_cut" in facts:
            return recipe is not None  # a source may well be empty
        if facts.get("recipe") != recipe and (facts.get("delegated") or (facts.get("runs_make") and mark.is_running)):
            return False
        return not facts.get("through_link") or mark.is_touched or mark.is_running

    def marks(self, name: str, recipe: int | None) -> list[Mark]:
        """Those that forbid a make with this recipe, or with none, to trust the file."""
        return [mark for mark in self.all_marks(name, self.files_of(name)) if self.concerns(mark, recipe)]


def _is_trusted(path: str, home: str) -> bool:
    """Whether the mark exists. In a folder such as /tmp anyone could have put it down, and only our own count."""
    try:
        status = os.lstat(path)
        is_public = os.stat(home + "/").st_mode & (S_ISVTX | 0o002) == S_ISVTX | 0o002
    except OSError:
        return False
    return not S_ISDIR(status.st_mode) and (status.st_uid == os.geteuid() or not is_public)
