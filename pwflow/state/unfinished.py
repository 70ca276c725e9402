"""Tells which Makefile targets may be half written, from their marks and from signs of a power cut.

A mark is a file of JSON lines, each adding fields to the earlier ones; `claims.py` writes it. It lies under a *root*,
which is any folder above the target's real path, so every spelling of the target finds it. While the recipe runs, and
after a kill, the mark is in its make's own folder under `RUNNING`, which outlasts the deletion of `.pwflow/`. After a
failure it is in `FAILED`. A *tag* is the word in PWFLOW_MARK by which one recipe's processes are found.

A running recipe's mark is `RUNNING/RUN@HOST@MACHINE@BORN@HEARTBEAT/FILE@2`, where FILE is the `escaped` real path from
the root. In format 1, a mark was the empty file `unfinished-1/TARGET@TAG`.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache
from math import inf
from stat import S_ISDIR, S_ISREG, S_ISVTX
from time import monotonic, time, time_ns
from typing import TYPE_CHECKING
from zlib import crc32

from pwflow.remote.files.aside import sync_paths
from pwflow.remote.files.caching import CACHES_STAT, refresh_folders
from pwflow.remote.files.stamps import digest
from pwflow.remote.processes import MARK, find, stat_fields
from pwflow.state.user_folder import make_user_folder, user_folder

if TYPE_CHECKING:
    from typing import TypedDict

    class MarkFields(TypedDict, total=False):
        """Any of these may be missing, as after a power cut."""

        mark: str  # the recipe's tag
        recipe: int | None  # a checksum of its text
        before: list[int] | None  # the file's size and mtime at the start
        left: list[int] | None  # its size, checksum and mtime after the failure
        ended: bool
        through_link: bool  # the target is a link to this file
        runs_make: bool  # the recipe calls a make
        delegated: bool  # that make has begun on the same file
        within: int | None  # the outer recipe's checksum
        record: str  # on a cluster, the task; then its host, and the path of its run's RECEIPT
        host: str | None
        receipt: str
        lingers: str | None  # the attempt's lasting id, if it may outlive its master
        format_1: bool  # never stored: the mark is an empty file of that format
        power_cut: bool  # never stored: the mark only stands for what a witness shows


RUNNING = ".pwflow-running"
FAILED = ".pwflow/unfinished-2"
ALIVE = "alive"
"""A file in a make's folder, which it touches at least every `BEAT` seconds. It is removed when the make has ended."""
BEAT = 1.0
DISPATCHED = "^"
"""Comes before the outer recipes' tags in a dispatched job, which must not be killed as one of their processes."""
_FORMAT_1 = ".pwflow/unfinished-1"
LONGEST_NAME = 200
_ANY = "*"  # in a set of marked names, stands for one that was too long to be kept whole
_SAMPLED = 1 << 16
_LEAST_WATCH = 4 * BEAT  # clocks may differ, so a file that seems long silent is watched for this long all the same
_CACHE_NS = 100_000_000
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
"""How far an mtime may lag behind the clock. The second is for file systems with whole seconds only."""
_escape = re.compile(rb"[^\w.,+=-]").sub
_is_plain_below = re.compile(r"(?a)\w[\w.+-]*(/\w[\w.+-]*)*").fullmatch
_TAG = r"make(\d{1,9})x[0-9a-f]{6}\.\d+\."
_OWNER = r"make(\d{1,9})x[0-9a-f]{6}@([^@]*)@([^@]*)@(\d*)@(\d+\.\d+)"

_WITNESSES = "witnesses"
_OPEN, _ENDED = "witness-1.open.", "witness-1.ended."
_AT_RISK_NS = 60 * 10**9
_TOUCH_SECONDS = 1
_BLOCK = 4096
Period = tuple[int, int]


def escaped(text: str) -> str:
    """Turn any text into one file name of bounded length."""
    if _is_plain_below(text):
        name = text.replace("/", "%2F")
    else:
        name = _escape(lambda found: b"%%%02X" % found[0][0], os.fsencode(text)).decode()
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 20]}~{digest(name)}"


@lru_cache(64)
def mark_name(file: str, root: str) -> str:
    return escaped(file.removeprefix(root + "/")) + "@2"


def signature(file: str) -> list[int] | None:
    """A file's size and mtime, which tell whether a recipe has touched it. None if there is no such file."""
    try:
        status = os.lstat(file)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def sample(file: str) -> list[int] | None:
    """A regular file's size, a checksum of its two ends, and its mtime."""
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


def read_fields(path: str) -> MarkFields:
    """Read a mark, leaving out any line that a crash has damaged."""
    import json

    fields: MarkFields = {}
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                fields.update(json.loads(line))
    return fields


class MarkOwner:
    """The make that owns a folder of marks, as that folder's name describes it."""

    def __init__(self, folder: str, parts: re.Match[str]) -> None:
        from pwflow.remote.wire.protocol import LOST_BEATS
        from pwflow.state.lock import machine_id

        self.folder = folder
        self.pid, self.host, self._born = int(parts[1]), parts[2], parts[4]
        self.is_here = parts[3] == escaped(machine_id())
        self._patience = LOST_BEATS * float(parts[5])
        self._last_change: dict[str, tuple[float, float]] = {}

    @property
    def is_alive(self) -> bool:
        if self.is_here and self._born:
            stat = stat_fields(self.pid)
            if stat or os.path.exists("/proc/1"):  # else /proc hides the processes of other users
                return bool(stat) and stat[0] != b"Z" and stat[19].decode() == self._born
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
            pid = int(stat[1]) if (stat := stat_fields(pid)) else 0
        return bool(pid)


def own_folder_name(run: str, heartbeat: float) -> str:
    from pwflow.state.lock import birth, machine_id

    born = birth(os.getpid()) or ""
    return f"{run}@{escaped(os.uname().nodename)}@{escaped(machine_id())}@{born}@{heartbeat:f}"


class Mark:
    """The record that a recipe has begun to write `file`. It has an `owner` while it is under `RUNNING`."""

    def __init__(self, path: str, file: str, owner: MarkOwner | None, fields: MarkFields) -> None:
        self.path = path
        self.file = file
        self.owner = owner
        self.fields = fields

    @property
    def tag(self) -> str:
        found = re.fullmatch(_TAG, str(self.fields.get("mark")))
        return found[0] if found else ""

    @property
    def is_running(self) -> bool:
        """Whether the recipe's make is alive and has not seen the recipe end."""
        if self.owner is None:
            found = re.fullmatch(_TAG, self.tag) if "format_1" in self.fields else None
            return bool(found and stat_fields(int(found[1]))[:1] not in ([], [b"Z"]) and find(self.tag))
        return not self.fields.get("ended") and self.owner.is_alive

    @property
    def may_run_on_a_host(self) -> bool:
        """Whether the make has lost contact with an attempt whose host's lease has yet to run out."""
        owner, host = self.owner, self.fields.get("host")
        if owner is None or host is None or (not host and owner.is_here):
            return False
        beat = f"{owner.folder}/{ALIVE}"
        last_sign = self.path if self.fields.get("ended") else beat if os.path.exists(beat) else owner.folder
        return owner.was_touched_lately(last_sign)

    @property
    def is_touched(self) -> bool:
        return signature(self.file) not in (None, self.fields.get("before"))

    @property
    def is_repaired(self) -> bool:
        """Whether, since the failure, someone has given the file other content, or touched one that was left whole."""
        left = self.fields.get("left")
        with suppress(OSError):
            if left is not None and (now := sample(self.file)):
                compared = 3 if left[::2] == self.fields.get("before") else 2
                is_later = os.lstat(self.file).st_ctime_ns >= os.lstat(self.path).st_mtime_ns  # a backup's mtime is old
                return is_later and now[:compared] != left[:compared]
        return False

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)


class UnfinishedTargets:
    """One make's reader of marks."""

    def __init__(self) -> None:
        self.run = f"make{os.getpid()}x{os.urandom(3).hex()}"
        self.outer_tags = os.environ.get(MARK, "").replace(DISPATCHED, "").split()
        """The tags of the recipes within which this make runs."""
        self.here = os.getcwd().rstrip("/")
        self._owners: dict[str, MarkOwner] = {}
        self._folders: dict[str, tuple[str, frozenset[str]]] = {}
        self._roots: dict[str, frozenset[str]] = {}
        self._cached_until = self._new_after = self._coarse_new_after = 0
        self._caches_lookups = CACHES_STAT[os.stat(".").st_dev]
        self._tags = 0
        self._lost = _lost_periods()

    def new_tag(self) -> str:
        self._tags += 1
        return f"{self.run}.{self._tags}."

    def may_be_marked(self, name: str, mtime: int) -> bool:
        """A quick test for a name that is no link: False means that the file has no mark.

        Listings are cached for a moment, so they may lack the mark of a recipe that has only just begun. But a file
        that such a recipe has written is new, and the answer for a new file is always True.
        """
        now = time_ns()
        if now > self._cached_until:
            self._cached_until, self._folders, self._roots = now + _CACHE_NS, {}, {}
            self._new_after, self._coarse_new_after = now - _TICK_NS, now - _COARSE_TICK_NS
            self._revalidate(self.here)
        if mtime > self._coarse_new_after and (mtime > self._new_after or not mtime % 10**9):
            return True
        if self._lost and _is_within(mtime, self._lost):
            return True
        folder, slash, last = name.rpartition("/")
        marked = (self._folders.get(folder + slash) or self._read_folder(folder + slash))[1]
        return (_ANY in marked or not last or escaped(last) in marked) if marked else False

    def _read_folder(self, folder: str) -> tuple[str, frozenset[str]]:
        """Return and cache the folder's real path, with the marked names that may lie in it."""
        parent, _, last = folder[:-1].rpartition("/")
        if not folder:
            real = self.here
        elif last in ("", ".", "..") or os.path.islink(folder[:-1]):
            real = os.path.realpath(folder).rstrip("/")
        else:
            parent += "/" * (folder != last + "/")
            real = f"{(self._folders.get(parent) or self._read_folder(parent))[0]}/{last}"
        marked = self._marked_in(real)
        is_below = f"{real}/".startswith(self.here + "/")
        self._folders[folder] = found = real, marked if is_below else marked | self._marked_in(self.here)
        return found

    def _marked_in(self, root: str) -> frozenset[str]:
        """The last parts of the names of the files that have marks in this root, or in one above it."""
        if root not in self._roots:
            folders = [f"{root}/{FAILED}", f"{root}/{_FORMAT_1}"] if os.access(f"{root}/.pwflow", os.F_OK) else []
            folders += [owner.folder for owner in self.owners_in(root)]
            keys = [name.rpartition("@")[0] for folder in folders for name in listing(folder) if "@" in name]
            above = self._marked_in(root.rpartition("/")[0]) if root else frozenset()
            own = {_ANY if "~" in key or key.endswith("%2F") else key.rpartition("%2F")[2] for key in keys}
            self._roots[root] = above | own if own else above
        return self._roots[root]

    def files_of(self, name: str) -> list[str]:
        """The name's real path. For a link that is the link's own, and then that of the file which it leads to."""
        if _is_plain_below(name) and not _has_link_above(name):
            file = f"{self.here}/{name}"
        else:
            folder, last = os.path.split(os.fsdecode(os.fsencode(name)).rstrip("/"))
            real = os.path.realpath(folder).rstrip("/") if folder else self.here
            file = os.path.normpath(f"{real}/{last}")
        return [file, os.path.realpath(file)] if os.path.islink(file) else [file]

    def roots_of(self, file: str) -> list[str]:
        """The folders that may hold the file's mark. The current one counts too, as the others may be read-only."""
        return _roots(file.rpartition("/")[0], self.here)

    def owners_in(self, root: str) -> list[MarkOwner]:
        """The other makes that have a folder of marks under this root."""
        owners = []
        for name in listing(f"{root}/{RUNNING}"):
            if not name.startswith(self.run) and (parts := re.fullmatch(_OWNER, name)):
                if (folder := f"{root}/{RUNNING}/{name}") not in self._owners:
                    self._owners[folder] = MarkOwner(folder, parts)
                owners.append(self._owners[folder])
        return owners

    @property
    def has_seen_other_makes(self) -> bool:
        """Whether any make has been seen beside this one, other than those within which it runs."""
        around = tuple(tag.partition(".")[0] for tag in self.outer_tags)
        return any(not os.path.basename(folder).startswith(around) for folder in self._owners)

    def all_marks(self, name: str, files: list[str]) -> list[Mark]:
        """Every mark of these files. A mark moves from `RUNNING` to `FAILED`, so a search in that order finds it."""
        marks = []
        for file in files:
            for root in self.roots_of(file):
                self._revalidate(root)
                for owner in self.owners_in(root):
                    marks += self._mark_in(owner.folder, owner, file, root)
                if os.access(f"{root}/.pwflow", os.F_OK):
                    marks += self._of_format_1(name, file, root) + self._mark_in(f"{root}/{FAILED}", None, file, root)
        if self._lost and _may_be_lost(files[0], self._lost):
            marks.append(Mark("", files[0], None, {"power_cut": True}))
        return marks

    def failures_here(self) -> list[Mark]:
        """The marks that failed recipes have left in the current folder, for files that exist."""
        marks = []
        for name in listing(folder := f"{self.here}/{FAILED}"):
            from urllib.parse import unquote

            if os.path.lexists(file := unquote(name.removesuffix("@2"), errors="surrogateescape")):
                marks.append(Mark(f"{folder}/{name}", file, None, {}))
        return marks

    def _mark_in(self, folder: str, owner: MarkOwner | None, file: str, root: str) -> list[Mark]:
        self._revalidate(folder)
        path = f"{folder}/{mark_name(file, root)}"
        return [Mark(path, file, owner, read_fields(path))] if _is_trusted(path, root) else []

    def _revalidate(self, folder: str) -> None:
        """An NFS client remembers that a name was missing, until it sees that the folder has changed."""
        if self._caches_lookups:
            refresh_folders([folder])

    def _of_format_1(self, name: str, file: str, root: str) -> list[Mark]:
        """Marks of format 1 are empty files `TARGET@TAG`, with the target spelled as the make in that folder did."""
        marks = []
        for entry in listing(f"{root}/{_FORMAT_1}"):
            key, _, tag = entry.rpartition("@")
            if key in (escaped(file.removeprefix(root + "/")), root == self.here and escaped(name)):
                marks.append(Mark(f"{root}/{_FORMAT_1}/{entry}", file, None, {"mark": tag, "format_1": True}))
        return [mark for mark in marks if _is_trusted(mark.path, root)]

    def is_outer(self, mark: Mark) -> bool:
        """Whether this make runs within the mark's recipe. Ancestors count, as a recipe may empty the environment."""
        if mark.tag in self.outer_tags:
            return True
        run = mark.tag.partition(".")[0] + "."
        return bool(mark.owner and not any(tag.startswith(run) for tag in self.outer_tags) and mark.owner.is_ancestor)

    def concerns(self, mark: Mark, recipe: int | None) -> bool:
        """Whether a make with this recipe must heed the mark. If the mark's recipe calls a make, only the same must."""
        if self.is_outer(mark) or mark.tag.startswith(self.run):
            return False
        fields = mark.fields
        if "power_cut" in fields:
            return recipe is not None  # a source may well be empty
        is_other = fields.get("recipe") != recipe
        if is_other and (fields.get("delegated") or (fields.get("runs_make") and mark.is_running)):
            return False
        return not fields.get("through_link") or mark.is_touched or mark.is_running

    def marks(self, name: str, recipe: int | None) -> list[Mark]:
        """The marks that forbid a make with this recipe, or with none, to trust the file."""
        return [mark for mark in self.all_marks(name, self.files_of(name)) if self.concerns(mark, recipe)]


def _has_link_above(name: str) -> bool:
    while name := name.rpartition("/")[0]:
        if os.path.islink(name):
            return True
    return False


@lru_cache(1024)
def _roots(folder: str, here: str) -> list[str]:
    roots = [folder[:at] for at, letter in enumerate(folder + "/") if letter == "/"]
    return roots if here in roots else [*roots, here]


def _is_trusted(path: str, root: str) -> bool:
    """Whether the mark exists. Anyone could write one in a folder such as /tmp, so only ours count there."""
    try:
        status = os.lstat(path)
        is_public = os.stat(root + "/").st_mode & (S_ISVTX | 0o002) == S_ISVTX | 0o002
    except OSError:
        return False
    return not S_ISDIR(status.st_mode) and (status.st_uid == os.geteuid() or not is_public)


@lru_cache(1)
def _machine() -> str:
    from pwflow.state.lock import machine_id

    return f"{machine_id().split()[0]}@{os.uname().nodename}"


class Witness:
    """Lets a later make tell whether a power cut may have emptied this run's targets, which saves a sync.

    The kernel stores names and times within seconds, but contents up to half a minute later, the oldest first. So a run
    keeps an empty witness file, and ends by writing a new one. If that comes back empty, or the machine was restarted
    while the first was there, the contents of the last minute's targets may be lost as well. Witnesses are in the
    user's own folder. A final one says nothing of another disk, so a run in a folder there ends with a sync instead.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._folder = f"{user_folder()}/{_WITNESSES}"
        self._open = f"{self._folder}/{_OPEN}{run}@{_machine()}"
        self._touched_at = -inf
        self._is_on_same_disk = False
        with suppress(OSError):
            make_user_folder()
            os.makedirs(self._folder, exist_ok=True)
            self._is_on_same_disk = os.stat(self._folder).st_dev == os.stat(".").st_dev

    def touch(self) -> None:
        if monotonic() > self._touched_at + _TOUCH_SECONDS:
            with suppress(OSError), open(self._open, "wb") as file:
                if self._touched_at == -inf and not self._is_on_same_disk:  # the targets' disk may store names sooner
                    os.fsync(file.fileno())
            self._touched_at = monotonic()

    def close(self) -> None:
        """Write the final witness, which replaces the earlier ones that show no power cut."""
        new, earlier = f"{self._folder}/witness-1.new.{self._run}", [self._open]
        with suppress(OSError):
            try:
                if self._is_on_same_disk:
                    earlier += _replaceable(self._folder)
                    with open(new, "wb") as file:
                        file.write(b"ended\n")
                    os.rename(new, f"{self._folder}/{_ENDED}{self._run}")
                else:
                    sync_paths(["."])
            finally:
                for path in (new, *earlier):
                    with suppress(OSError):
                        os.unlink(path)


def _replaceable(folder: str) -> list[str]:
    """Machines may share the folder, and each can judge only its own open witnesses."""
    names = [name for name in _witnesses(folder) if name.startswith(_ENDED) or name.endswith(_machine())]
    return [f"{folder}/{name}" for name in names if not _lost_period(folder, name)]


def _witnesses(folder: str) -> list[str]:
    return [name for name in listing(folder) if name.startswith((_OPEN, _ENDED))]


def _lost_period(folder: str, name: str) -> Period | None:
    try:
        status = os.stat(f"{folder}/{name}")
    except OSError:
        return None
    end = status.st_mtime_ns
    if name.startswith(_ENDED):
        return None if status.st_size else (end - _AT_RISK_NS, end)
    was_restarted = name.endswith("@" + os.uname().nodename) and not name.endswith(_machine())
    return (end - _AT_RISK_NS, end + _AT_RISK_NS // 2) if was_restarted else None  # its last touches may be lost too


@lru_cache(1)  # a forked make goes by what its parent has found
def _lost_periods() -> list[Period]:
    """The mtimes, from and to, of the files that this user's runs may have lost."""
    folder = f"{user_folder()}/{_WITNESSES}"
    return [period for name in _witnesses(folder) if (period := _lost_period(folder, name))]


def _is_within(mtime: int, periods: list[Period]) -> bool:
    return any(start <= mtime <= end for start, end in periods)


def _may_be_lost(file: str, periods: list[Period]) -> bool:
    """Content is stored in whole blocks, so a damaged file ends at a block's edge, or in zeros."""
    with suppress(OSError):
        status = os.lstat(file)
        if S_ISREG(status.st_mode) and _is_within(status.st_mtime_ns, periods):
            with open(file, "rb") as stream:
                return status.st_size % _BLOCK == 0 or os.pread(stream.fileno(), 1, status.st_size - 1) == b"\0"
    return False
