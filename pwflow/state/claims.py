"""Records that a Makefile's recipe has started, and gives one make at a time the right to run it.

There is no lock. A make writes its own mark and then looks for others, so of two that race at least one sees the other
and steps back. Before a redo it clears away what the unfinished recipe left. `unfinished.py` says where marks lie. Once
no target is unfinished, no file of ours stays behind.
"""

from __future__ import annotations

import _thread
import errno
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from stat import S_IMODE, S_ISVTX
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from pwflow.remote import processes
from pwflow.remote.files.aside import make_folders, numbered, share
from pwflow.remote.wire.protocol import to_json
from pwflow.state.unfinished import (
    ALIVE,
    BEAT,
    FAILED,
    LONGEST_NAME,
    RUNNING,
    Mark,
    UnfinishedTargets,
    escaped,
    listing,
    mark_name,
    own_folder_name,
    read_fields,
    sample,
    signature,
)

if TYPE_CHECKING:
    from pwflow.state.lingering import LingeringAttempt
    from pwflow.state.unfinished import MarkFields

ClaimEnding = Literal["succeeded", "failed", "killed", "withdrawn"]
"""How a claim's recipe ended. A "withdrawn" one never began."""

_SET_ASIDE = ".pwflow/set-aside"
_WAITING = "waiting"
_IGNORE = ".gitignore"
_SPARE = "spare-"
_REUSED_SIZE = 128  # the marks whose files are used again are padded to this size, so that each covers the one before
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)
_PATIENCE = 10.0
_WAIT_THEN_RUN = 'while read -r folder; do set -- "$@" "$folder"; done; exec "$@"'
_MAIN = "import sys; sys.path.append(sys.argv[1]); from pwflow.state.claims import main; main(sys.argv[2:])"


class HeldMark(NamedTuple):
    """A mark that a claim holds, through which whoever runs the recipe records each attempt's start and end.

    That is the make itself or the dispatcher, to which the make sends these values.
    """

    path: str
    file: str
    is_cleared: bool  # False if the file has to stay in place for another attempt, half written or not
    is_left: bool  # True if the file is left as a dead master's attempt has it, since that may be taken over

    def start_attempt(self, is_repeat: bool, where: MarkFields | None = None) -> None:
        """A repeat starts without what the earlier attempt wrote. The dispatcher says `where` an attempt runs."""
        fields = read_fields(self.path) if (is_repeat or self.is_left) and self.is_cleared else {}
        if "before" in fields and not fields.get("delegated"):
            with suppress(OSError):
                _clear(self.file, fields["before"], None if self.is_left else sample(self.file), _root_of(self.path))
        if where:
            _add_fields(self.path, where)

    def end_attempt(self) -> None:
        """Record that no process of a dispatched attempt is left on its host."""
        _add_fields(self.path, {"host": None, "lingers": None})


class Claim:
    """The right to write some targets, which one run of a recipe asks for and then holds."""

    tag = ""
    blocker: Mark | None = None  # the mark of the recipe that this claim waits for
    has_started = is_redo = False

    def __init__(self, names: list[str], fields: MarkFields, is_kept: Callable[[str], bool]) -> None:
        """`is_kept` says of a name whether its file must stay in place for a redo, half written or not."""
        self.names = names
        self.fields = fields
        self.is_kept = is_kept
        self.marks: dict[Mark, str] = {}  # the marks that were written for this claim, each with its target's name
        self.of_nested_makes: list[Mark] = []  # marks that the makes within an earlier run of this recipe have left
        self.of_dead_masters: list[Mark] = []  # marks that stay until the start, since the recipe may still be running

    @property
    def held_marks(self) -> list[HeldMark]:
        return [
            HeldMark(mark.path, mark.file, not self.is_kept(name), bool(mark.fields.get("lingers")))
            for mark, name in self.marks.items()
        ]


class TargetClaims:
    """All the claims of one make. It keeps the make's folders of marks, and their heartbeat."""

    def __init__(self, unfinished: UnfinishedTargets, heartbeat: float, say: Callable[[str], object]) -> None:
        self._unfinished = unfinished
        self._say = say
        self._top = _outermost_folder(unfinished.outer_tags)
        self._keeps_out = False
        self._moved_out: list[tuple[str, str]] = []  # where each thing belongs, and where it is meanwhile
        self._name = own_folder_name(unfinished.run, heartbeat)
        self._beat = min(BEAT, heartbeat)
        self._folders: dict[str, str] = {}  # this make's folders of marks, by their roots
        self._visited: set[str] = set()  # the roots that have to be tidied at the end
        self._occupied: set[str] = set()  # the roots that have had a mark of ours since they were last vacated
        self._spares: dict[str, list[str]] = {}  # for each root, the files of marks whose recipes have succeeded
        self._held: dict[str, Mark] = {}
        self._open: set[Claim] = set()
        self._waiting: set[Claim] = set()
        self._published: dict[str, object] = {}
        self.has_waited = False  # True once a claim has had to wait for another make's recipe
        self._lingering: dict[str, LingeringAttempt] = {}
        self._watchdog: _Watchdog | None = None
        self._closed = _thread.allocate_lock()

    def new_claim(self, names: list[str], fields: MarkFields, is_kept: Callable[[str], bool]) -> Claim:
        return Claim(names, fields, is_kept)

    def keep_out(self) -> None:
        """Use the folder above until `come_back`, since a recipe is about to read or pack all of the current one."""
        here = self._unfinished.here
        self._keeps_out = True
        if not (parent := _shared_parent(here)):
            return
        start = escaped(here.rpartition("/")[2]) + "%2F"
        # A name that is cut short holds a digest of the path from its root, so it is valid only there.
        names = [name for name in listing(f"{here}/{FAILED}") if len(start + name) <= LONGEST_NAME and "~" not in name]
        moves = [(f"{FAILED}/{name}", f"{FAILED}/{start}{name}") for name in names if not name.startswith("%2F")]
        moves += [(f"{_SET_ASIDE}/{name}", f"{_SET_ASIDE}/{start}{name}") for name in listing(f"{here}/{_SET_ASIDE}")]
        for home, away in moves:
            if _move(here, home, parent, away):
                self._moved_out.append((home, away))

    def come_back(self) -> None:
        here, self._keeps_out = self._unfinished.here, False
        while self._moved_out:
            home, away = self._moved_out.pop()
            if home.startswith(_SET_ASIDE):  # a newer copy may have taken its name
                names = chain([home], numbered(home.rstrip("0123456789")))
                home = next(name for name in names if not os.path.lexists(f"{here}/{name}"))
            _move(here.rpartition("/")[0], away, here, home)

    def acquire(self, claim: Claim, may_go_unmarked: Callable[[], bool]) -> bool:
        """Returns False if the claim has to wait. Raises OSError if a mark or an old file cannot be dealt with."""
        claim.tag = self._unfinished.new_tag()
        files = {name: self._unfinished.files_of(name) for name in claim.names}
        busy = [self._held[file] for own in files.values() for file in own if file in self._held]
        claim.blocker = busy[0] if busy else None
        found: list[Mark] = []
        if not claim.blocker:
            self._open.add(claim)
            try:
                for name, own in files.items():
                    for file in own:
                        self._put_mark(claim, name, file, through_link=file != own[0])
            except OSError:
                if not may_go_unmarked():
                    raise
            if found := self._marks_of(files):
                claim.blocker = next((mark for mark in found if self._blocks(mark, claim)), None)
        if claim.blocker:
            self.end(claim, "withdrawn")
            self._waiting.add(claim)
            self.has_waited |= claim.blocker.owner is not None
            return False
        # A make that was found dead may have finished its recipe since we read the mark, so we read it again.
        tags = {mark.tag for mark in found}
        found = [mark for mark in self._marks_of(files) if mark.tag in tags or not mark.owner] if found else []
        left = {
            mark.file: mark
            for mark in found
            if mark.fields.get("lingers") and self._is_fenced(mark, claim) and not mark.is_running
        }
        for mark in found:
            if mark.file in left and not self._unfinished.is_outer(mark):
                claim.is_redo = True
                claim.of_dead_masters.append(mark)
            else:
                self._take_over(mark, claim)
        for ours in claim.marks:
            if ours.file in left:
                theirs, kept = left[ours.file].fields, ("before", "host", "receipt", "lingers")
                self._note(ours, cast("MarkFields", {key: value for key, value in theirs.items() if key in kept}))
        return True

    def _marks_of(self, files: dict[str, list[str]]) -> list[Mark]:
        return [mark for name, own in files.items() for mark in self._unfinished.all_marks(name, own)]

    def _put_mark(self, claim: Claim, name: str, file: str, through_link: bool) -> None:
        here = self._unfinished.here
        before = signature(file)
        is_special = before and not (os.path.isfile(file) or os.path.isdir(file) or os.path.islink(file))
        if is_special or file in self._held or f"{here}/".startswith(file.rstrip("/") + "/"):
            return
        if through_link and not os.access(file, os.W_OK) and before:
            return
        fields: MarkFields = {**claim.fields, "mark": claim.tag, "before": before}
        if through_link:
            fields["through_link"] = True
        is_plain = fields.keys() == {"recipe", "mark", "before"} and not (before and os.path.isdir(file))
        for root in self._roots_to_try(file):
            try:
                path = self._write(root, mark_name(file, root), fields, is_plain)
            except OSError as error:
                if error.errno not in _FORBIDDEN and os.path.isdir(root + "/"):  # a recipe may have deleted it
                    raise
            else:
                self._held[file] = mark = Mark(path, file, None, fields)
                claim.marks[mark] = name
                self._occupied.add(root)
                return
        if os.path.isfile(file) and os.access(file, os.W_OK):  # else the recipe cannot write it either
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _roots_to_try(self, file: str) -> Iterator[str]:
        """The outermost make's folder or ours comes first, since recipes list their targets' folders."""
        here = self._unfinished.here
        is_below_top = self._top and here.startswith(self._top + "/")
        first = _shared_parent(here) if self._keeps_out and not is_below_top else ""
        yield from (root for root in (*filter(None, (first, self._top)), here) if file.startswith(root + "/"))
        nearest = file.rpartition("/")[0]
        while nearest and not os.path.isdir(nearest):
            nearest = nearest.rpartition("/")[0]
        yield from (nearest, here) if nearest not in ("", "/dev") and not nearest.startswith("/proc/") else (here,)

    def _write(self, root: str, name: str, fields: Mapping[str, object], is_plain: bool = False) -> str:
        """Write a file in this make's folder. A plain mark takes a spare file, which costs far less than a new one.

        After a power cut that file may still hold the earlier mark. But any plain mark only says to redo its target.
        """
        path, text = f"{root}/{RUNNING}/{self._name}/{name}", to_json(fields)
        line = text.ljust(_REUSED_SIZE - 1 if is_plain else 0) + "\n"
        if is_plain and (spares := self._spares.get(root)):
            spare = spares.pop()
            with suppress(OSError):
                _write_file(spare, line, 0)
                os.rename(spare, path)
                return path
        try:
            _write_file(path, line, os.O_CREAT | os.O_TRUNC)
        except FileNotFoundError:  # this is the first mark, or a recipe has cleaned the root
            self._make_folder(root)
            _write_file(path, line, os.O_CREAT | os.O_TRUNC)
        return path

    def _remove(self, mark: Mark) -> None:
        """Remove a mark of ours. Its file becomes a spare if the mark is plain, and nobody has added to it."""
        with suppress(OSError):
            if len(mark.fields) == 3 and os.lstat(mark.path).st_size == _REUSED_SIZE:
                spare = f"{mark.path.rpartition('/')[0]}/{_SPARE}{mark.fields['mark']}"
                os.rename(mark.path, spare)
                self._spares.setdefault(_root_of(mark.path), []).append(spare)
            else:
                os.unlink(mark.path)

    def _make_folder(self, root: str) -> None:
        top = f"{root}/{RUNNING}"
        folder = f"{top}/{self._name}"
        self._visited.add(root)
        while not os.path.isdir(folder):  # another make may just be removing `top`
            with _keeping_mtime(root), suppress(FileExistsError):
                os.mkdir(top)
                share(top)
                if (mode := os.stat(root + "/").st_mode) & S_ISVTX:
                    os.chmod(top, S_IMODE(mode))
            try:
                os.mkdir(folder)
            except FileNotFoundError:
                if os.path.islink(top):
                    raise
        share(folder)
        if not self._folders:
            self._closed.acquire()
            _thread.start_new_thread(self._send_heartbeats, ())
        if self._watchdog and root not in self._folders:
            self._watchdog.watch(folder)
        self._folders[root] = folder
        with open(f"{folder}/{ALIVE}", "wb"):
            hide_from_git(folder)

    def _send_heartbeats(self) -> None:
        while not self._closed.acquire(timeout=self._beat):
            for folder in list(self._folders.values()):
                with suppress(OSError):
                    os.utime(f"{folder}/{ALIVE}")

    def _blocks(self, mark: Mark, claim: Claim) -> bool:
        if not self._unfinished.concerns(mark, claim.fields.get("recipe")):
            return False
        if mark.is_running:
            # A recipe that is still queued may be waiting for the very cores that this make holds.
            return not ("record" in mark.fields and mark.fields.get("host") is None and "PWFLOW_TASK" in os.environ)
        return not self._is_fenced(mark, claim) and (mark.may_run_on_a_host or self._lingers(mark))

    @staticmethod
    def _is_fenced(mark: Mark, claim: Claim) -> bool:
        """Whether the claim's dispatcher knows the mark's attempt, and so will end it or take it over."""
        record = claim.fields.get("record")
        return bool(record) and record == mark.fields.get("record") and os.path.exists(mark.fields.get("receipt", ""))

    def _lingers(self, mark: Mark) -> bool:
        """Whether the mark's recipe may have outlived its master, and still be running."""
        attempt = mark.fields.get("lingers")
        if attempt and attempt not in self._lingering:
            from pwflow.state.lingering import LingeringAttempt

            with suppress(ValueError, AttributeError):  # the mark is damaged
                self._lingering[attempt] = LingeringAttempt(attempt, mark.fields.get("receipt", ""))
        return bool(attempt and attempt in self._lingering and self._lingering[attempt].may_run())

    def _take_over(self, mark: Mark, claim: Claim) -> None:
        """Replace a mark that does not block the claim with our own, and clear what its recipe left."""
        fields, recipe = mark.fields, claim.fields.get("recipe")
        ours = next((own for own in claim.marks if own.file == mark.file), None)
        if ours is None:
            return
        if self._unfinished.is_outer(mark):
            if not fields.get("delegated"):
                _add_fields(mark.path, {"delegated": True})
            self._note(ours, {"within": fields.get("recipe")})
            return
        # A recipe for a link may only set the link, and leave the file behind it as it is.
        is_ours_by_link = "through_link" in ours.fields and "through_link" not in fields
        is_for_the_link = is_ours_by_link and fields.get("recipe") != recipe
        if mark.is_running:
            return
        is_repaired = mark.is_repaired
        claim.is_redo |= not is_repaired
        if is_for_the_link:
            return
        is_inner = not fields.get("runs_make") and (claim.fields.get("runs_make") or fields.get("within") == recipe)
        if is_inner and fields.get("recipe", recipe) != recipe:
            claim.of_nested_makes.append(mark)
            return
        if "format_1" in fields or (mark.owner and ("record" not in fields or fields.get("host") == "")):
            _end_processes(mark.tag)
        if not is_repaired:
            before = fields.get("before", [])
            is_in_doubt = fields.get("delegated") or (fields.get("through_link") and before and not fields.get("left"))
            if not (is_in_doubt or claim.is_kept(claim.marks[ours])):
                if kept := _clear(mark.file, before, fields.get("left"), _root_of(ours.path)):
                    self._say(f"'{claim.marks[ours]}' may be half written, and is moved to '{os.path.relpath(kept)}'")
            inherited: MarkFields = {"before": before if signature(mark.file) else None}
            if mark.may_run_on_a_host:
                inherited["host"] = fields["host"]
                if "receipt" in fields:
                    inherited["receipt"] = fields["receipt"]
            self._note(ours, inherited)
        self.discard(mark)

    def discard(self, mark: Mark) -> None:
        """Remove a mark that another make has left, unless its recipe may still write."""
        if not self._lingers(mark):
            self._unmark(mark)

    def _unmark(self, mark: Mark) -> None:
        if mark.path:
            mark.remove()
            self._visited.add(_root_of(mark.path))

    def _note(self, mark: Mark, fields: MarkFields) -> None:
        mark.fields |= fields
        _add_fields(mark.path, fields)

    def must_await_maker(self, claim: Claim) -> bool:
        """Whether another make's recipe is writing a file that this make only reads."""
        marks = self._unfinished.marks(claim.names[0], None)
        claim.blocker = next((mark for mark in marks if mark.is_running), None)
        if claim.blocker:
            self._waiting.add(claim)
        return bool(claim.blocker)

    def may_try_again(self, claim: Claim) -> bool:
        """Whether the recipe that a claim waits for is over, or waits for us in turn."""
        blocker = claim.blocker
        if blocker is None:
            return True
        if self._held.get(blocker.file) is blocker:
            return False
        for mark in self._unfinished.all_marks(claim.names[0], [blocker.file]):
            if mark.path == blocker.path and self._blocks(mark, claim):
                if not self._waits_for_us(mark):
                    self._publish(_root_of(mark.path))
                    return False
                self._unfinished.outer_tags.append(mark.tag)
        self._waiting.discard(claim)
        return True

    def _publish(self, root: str) -> None:
        """Write down which recipes this make waits for, so that other makes can find a deadlock."""
        tags = sorted(claim.blocker.tag for claim in self._waiting if claim.blocker)
        if self._published.get(root) != tags:
            with suppress(OSError):
                self._write(root, _WAITING, {"within": self._unfinished.outer_tags, "for": tags})
                self._published[root] = tags

    def _waits_for_us(self, mark: Mark) -> bool:
        """Whether makes nested in that recipe wait, perhaps through others, for a recipe within which we run."""
        unfinished = self._unfinished
        roots = {*unfinished.roots_of(mark.file), *unfinished.roots_of(unfinished.here + "/")}
        folders = [owner.folder for root in roots for owner in unfinished.owners_in(root)]
        waits: list[Any] = [read_fields(f"{folder}/{_WAITING}") for folder in folders]
        reached = [mark.tag]
        for tag in reached:
            awaited = {other for wait in waits if tag in wait.get("within", ()) for other in wait.get("for", ())}
            reached += awaited.difference(reached)
        return not set(reached).isdisjoint(unfinished.outer_tags)

    def start(self, claim: Claim, is_here: bool) -> None:
        claim.has_started = True
        for mark, held in (
            zip(claim.marks, claim.held_marks, strict=True) if is_here and "record" in claim.fields else ()
        ):
            if self._lingers(mark):  # no dispatcher will take it over
                self._lingering[str(mark.fields["lingers"])].stop()
            held.start_attempt(is_repeat=False)
            self._note(mark, {"host": "", "lingers": None})  # nor say where this runs
        while claim.of_dead_masters:
            self._unmark(claim.of_dead_masters.pop())
        if is_here and claim.marks and not self._watchdog:
            with suppress(OSError):  # with no room for a process, the recipe will fail to start as well
                self._watchdog = _Watchdog()
                for folder in self._folders.values():
                    self._watchdog.watch(folder)

    def end(self, claim: Claim, ending: ClaimEnding) -> None:
        """Give the claim up. Its marks stay if its targets may be half written."""
        succeeded, is_withdrawn = ending == "succeeded", ending == "withdrawn"
        self._open.discard(claim)
        for mark, name in claim.marks.items():
            if self._held.get(mark.file) is mark:
                del self._held[mark.file]
            if succeeded or (is_withdrawn and not claim.is_redo):
                self._remove(mark)
            else:
                self._record_failure(mark, name, was_killed=ending == "killed")
        for mark in claim.of_nested_makes if succeeded else ():
            if read_fields(mark.path) == mark.fields:  # no nested make has a rule for that file any more
                self.discard(mark)
        if is_withdrawn:
            claim.marks, claim.of_nested_makes, claim.of_dead_masters, claim.is_redo = {}, [], [], False

    def _record_failure(self, mark: Mark, name: str, was_killed: bool) -> None:
        fields = mark.fields | read_fields(mark.path)
        # This machine may not yet see what a host has written, and a process that is left may still write.
        is_settled = fields.get("host") is None and not processes.find(mark.tag)
        is_absent = not (os.path.lexists(mark.file) or name.endswith(")") or "receipt" in fields)
        if is_settled and (is_absent or (fields.get("through_link") and not mark.is_touched)):
            mark.remove()
            return
        left = sample(mark.file) if os.path.lexists(mark.file) else []
        fields |= {"ended": True, "left": left if is_settled else None}
        root, here = _root_of(mark.path), self._unfinished.here
        if root != self._top and mark.file.startswith(here + "/") and here.startswith(root + "/"):
            root = here  # a lasting mark has to move with the project
        failed = f"{root}/{FAILED}/{mark_name(mark.file, root)}"
        try:
            if (path := self._write(root, os.path.basename(failed), fields)) != mark.path:
                mark.remove()
                mark.path = path
            if fields.get("delegated") and os.path.exists(failed):
                mark.remove()  # the nested make's mark says more
            elif is_settled and not was_killed:
                _make_state_folder(root, FAILED)
                os.rename(mark.path, failed)
        except OSError as error:
            if not os.path.exists(mark.path):
                self._say(f"'{name}' may be half written, and that cannot be noted: {error.strerror}")

    def close(self) -> None:
        self.come_back()
        for claim in list(self._open):
            if not claim.has_started:
                self.end(claim, "withdrawn")
        if self._watchdog and not self._open:
            self._watchdog.dismiss()
        if self._folders:
            self._closed.release()
        for root in self._visited:
            self.tidy(root, has_ended=not self._open)

    def vacate(self) -> None:
        """Leave each root in which no mark is held, so that a recipe which packs it finds nothing of ours."""
        for root in list(self._occupied):
            if not any(_root_of(mark.path) == root for mark in reversed(self._held.values())):
                self._occupied.remove(root)
                self.tidy(root)

    def tidy(self, root: str, has_ended: bool = False) -> None:
        """Remove from the root all that is no mark, and that no mark needs."""
        self._spares.pop(root, None)
        self._published.pop(root, None)
        ours = f"{root}/{RUNNING}/{self._name}"
        for folder in [ours, *(owner.folder for owner in self._unfinished.owners_in(root) if not owner.is_alive)]:
            names = set(listing(folder))
            unwanted = {name for name in names if name.startswith(_SPARE) and "@" not in name}
            if names - unwanted <= {ALIVE, _WAITING, _IGNORE}:
                unwanted = names
            elif folder == ours and has_ended:
                unwanted |= {ALIVE, _WAITING}
            for name in unwanted:
                with suppress(OSError):
                    os.unlink(f"{folder}/{name}")
            with suppress(OSError):
                os.rmdir(folder)
        with _keeping_mtime(root):
            _remove_empty_folders(root)


def _shared_parent(folder: str) -> str:
    """The folder above, if all who may write in this one can reach it and remove marks from it. Else ""."""
    parent = folder.rpartition("/")[0]
    with suppress(OSError):
        own, above = os.stat(folder), os.stat(parent)
        is_private = own.st_uid == os.geteuid() and not own.st_mode & 0o022
        is_alike = (own.st_uid, own.st_gid, own.st_mode) == (above.st_uid, above.st_gid, above.st_mode)
        if own.st_dev == above.st_dev and (is_private or is_alike):
            return parent
    return ""


def _move(root: str, path: str, new_root: str, new_path: str) -> bool:
    """Move a mark or a set-aside copy to another root, unless its place there is taken. Returns whether it has."""
    old, new = f"{root}/{path}", f"{new_root}/{new_path}"
    with suppress(OSError):
        if os.path.lexists(old) and not os.path.lexists(new):
            _make_state_folder(new_root, os.path.dirname(new_path))
            os.rename(old, new)
            with _keeping_mtime(root):
                _remove_empty_folders(root)
            return True
    return False


def _outermost_folder(tags: list[str]) -> str:
    """Where the outermost make on this machine runs, or "" if that is not known."""
    with suppress(OSError):
        if tags and (found := re.match(r"make(\d+)x", tags[0])):
            return os.readlink(f"/proc/{found[1]}/cwd").rstrip("/")
    return ""


def _remove_empty_folders(root: str) -> None:
    for folder in (RUNNING, FAILED, _SET_ASIDE, ".pwflow/unfinished-1"):
        with suppress(OSError):
            os.rmdir(f"{root}/{folder}")
            if folder != RUNNING:
                remove_if_unused(f"{root}/.pwflow")


def remove_if_unused(state_folder: str) -> None:
    """Remove `.pwflow/` if it holds nothing but what hides it from git."""
    with suppress(OSError):
        if set(os.listdir(state_folder)) <= {_IGNORE}:
            with suppress(FileNotFoundError):
                os.unlink(f"{state_folder}/{_IGNORE}")
            try:
                os.rmdir(state_folder)
            except OSError:  # another run has just come
                hide_from_git(state_folder)


@contextmanager
def _keeping_mtime(folder: str) -> Iterator[None]:
    """A folder may be a prerequisite, and pwflow's own files are to put nothing out of date."""
    try:
        status = os.stat(folder + "/")
    except OSError:
        status = None
    yield
    with suppress(OSError):
        if status and os.stat(folder + "/").st_mtime_ns != status.st_mtime_ns:
            os.utime(folder + "/", ns=(status.st_atime_ns, status.st_mtime_ns))


def _root_of(mark_path: str) -> str:
    return mark_path.rsplit("/", 3)[0]


def _write_file(path: str, text: str, flags: int) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o666)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def _add_fields(path: str, fields: MarkFields) -> None:
    """Append to a mark, unless it has been removed."""
    with suppress(OSError):
        _write_file(path, to_json(fields) + "\n", os.O_APPEND)


def hide_from_git(folder: str) -> None:
    """A recipe may ask git whether the tree is clean."""
    with suppress(OSError), open(f"{folder}/{_IGNORE}", "x") as file:
        file.write("*\n")


def _make_state_folder(root: str, folder: str) -> None:
    with _keeping_mtime(root):
        make_folders(f"{root}/{folder}")
    hide_from_git(f"{root}/.pwflow")


def _clear(file: str, before: list[int] | None, left: list[int] | None, root: str) -> str | None:
    """Remove what a recipe has written. Returns where it was moved, unless it was surely that recipe's own work.

    It is not moved beside the file, where recipes that list the folder would find it.
    """
    now = signature(file)
    if now is None or now == before or (os.path.isdir(file) and not os.path.islink(file) and before is not None):
        return None
    if os.path.isfile(file) and (now[0] == 0 or (before is None and left and sample(file) == left)):
        os.unlink(file)
        return None
    if os.path.isdir(file) and not os.path.islink(file) and not os.listdir(file):
        os.rmdir(file)
        return None
    import shutil

    _make_state_folder(root, _SET_ASIDE)
    names = numbered(f"{root}/{_SET_ASIDE}/{escaped(file.removeprefix(root + '/'))}._fail_")
    return shutil.move(file, next(name for name in names if not os.path.lexists(name)))


def _end_processes(tag: str) -> None:
    """Kill every process on this machine that carries the tag, and wait until they are gone."""
    deadline = monotonic() + _PATIENCE
    while tag and (left := processes.find(tag)) and monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        sleep(0.005)


class _Watchdog:
    """Kills the recipes of a make that was killed, since they may go on writing and nobody would learn their status.

    It is a shell that waits for the make to die, and only then starts a Python, which runs `main`. A later make on this
    machine could kill the recipes itself, but one on another machine or of another user could not.
    """

    def __init__(self) -> None:
        packages = os.path.abspath(__file__).rsplit("/", 3)[0]
        argv = ["/bin/sh", "-c", _WAIT_THEN_RUN, "watchdog", sys.executable, "-I", "-c", _MAIN, packages]
        theirs, self._pipe = os.pipe()
        silencing = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        environment = {name: value for name, value in os.environ.items() if name != processes.MARK}
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 0), *silencing]
        try:
            self._pid = os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsid=True)
        finally:
            os.close(theirs)

    def watch(self, folder: str) -> None:
        with suppress(OSError):
            os.write(self._pipe, os.fsencode(folder).hex().encode() + b"\n")

    def dismiss(self) -> None:
        with suppress(ChildProcessError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        os.close(self._pipe)


def main(folders_in_hex: list[str]) -> None:
    """The watchdog's work, once the make that owns these folders has died."""
    folders = [os.fsdecode(bytes.fromhex(folder)) for folder in folders_in_hex]
    for folder in folders:
        for fields in [read_fields(f"{folder}/{name}") for name in listing(folder) if "@" in name]:
            if "record" not in fields or "receipt" not in fields:  # the dispatcher ends those on hosts
                _end_processes(fields.get("mark", ""))
    for folder in folders:
        with suppress(OSError):
            os.unlink(f"{folder}/{ALIVE}")
