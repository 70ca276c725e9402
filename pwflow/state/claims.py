"""Gives one make at a time the right to run a file's recipe, and clears away what an unfinished one left.

There is no lock. A make puts down its own mark and then looks for others, so of two that race at least one sees the
other and steps back. `unfinished.py` says where marks lie. With no unfinished target left, nothing stays behind.
"""

from __future__ import annotations

import _thread
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from stat import S_IMODE, S_ISVTX
from time import monotonic, sleep
from typing import Any

from pwflow.remote import processes
from pwflow.remote.files.aside import make_folders, numbered, share
from pwflow.remote.wire.protocol import to_json
from pwflow.state.unfinished import (
    ALIVE,
    BEAT,
    FAILED,
    RUNNING,
    Mark,
    UnfinishedTargets,
    escaped,
    listing,
    mark_name,
    own_folder_name,
    read_facts,
    sample,
    signature,
)

# Ends the recipes of a make that was killed. Nobody else would learn their status, and they may go on writing.


_PATIENCE = 10.0
_WAIT_THEN_RUN = 'while read -r folder; do set -- "$@" "$folder"; done; exec "$@"'
_MAIN = "import sys; sys.path.append(sys.argv[1]); from pwflow.state.claims import main; main(sys.argv[2:])"


def end_processes(word: str) -> None:
    """All on this machine that carry the mark."""
    deadline = monotonic() + _PATIENCE
    while word and (left := processes.find(word)) and monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        sleep(0.005)


class _Watchdog:
    """A shell that waits for this process to die, and only then starts a Python, which runs `main`.

    A later make on this machine could end the recipes itself, but one on another machine or of another user could not.
    """

    def __init__(self) -> None:
        packages = os.path.abspath(__file__).rsplit("/", 3)[0]
        argv = ["/bin/sh", "-c", _WAIT_THEN_RUN, "watchdog", sys.executable, "-I", "-c", _MAIN, packages]
        theirs, self._pipe = os.pipe()
        actions = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        environment = {name: value for name, value in os.environ.items() if name != processes.MARK}
        try:
            self._pid = os.posix_spawn(
                argv[0], argv, environment, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0), *actions], setsid=True
            )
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
    folders = [os.fsdecode(bytes.fromhex(folder)) for folder in folders_in_hex]
    for folder in folders:
        for facts in [read_facts(f"{folder}/{name}") for name in listing(folder)]:
            if "record" not in facts:  # the dispatcher ends those on hosts
                end_processes(facts.get("mark", ""))
    for folder in folders:
        with suppress(OSError):
            os.unlink(f"{folder}/{ALIVE}")


_SET_ASIDE = ".pwflow/set-aside"
_WAITING = "waiting"
_IGNORE = ".gitignore"
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)


class Claim:
    """For one run of a recipe."""

    word = ""
    """For PWFLOW_MARK."""
    blocker: Mark | None = None
    """What it waits for."""
    has_started = is_redo = False

    def __init__(self, names: list[str], facts: dict[str, Any], is_kept: Callable[[str], bool]) -> None:
        """`is_kept` says of a name whether its file must stay in place for a redo, half written or not."""
        self.names = names
        self.facts = facts
        self.is_kept = is_kept
        self.marks: dict[Mark, str] = {}
        """Those that it has put down, each with its target's name."""
        self.of_nested_makes: list[Mark] = []

    def describe(self) -> list[tuple[str, str, bool]]:
        """For each mark: its path, its file, and whether `clear_own` is to be called before another attempt."""
        return [(mark.path, mark.file, not self.is_kept(name)) for mark, name in self.marks.items()]


class TargetClaims:
    def __init__(self, unfinished: UnfinishedTargets, heartbeat: float, say: Callable[[str], object]) -> None:
        self._unfinished = unfinished
        self._say = say
        self._name = own_folder_name(unfinished.run, heartbeat)
        self._beat = min(BEAT, heartbeat)
        self._folders: dict[str, str] = {}
        """Ours, by their homes."""
        self._visited: set[str] = set()
        self._held: dict[str, Mark] = {}
        self._open: set[Claim] = set()
        self._waiting: set[Claim] = set()
        self._published: dict[str, object] = {}
        self.has_waited = False
        """For another make's recipe."""
        self._watchdog: _Watchdog | None = None
        self._closed = _thread.allocate_lock()

    def acquire(self, claim: Claim, may_go_unmarked: Callable[[], bool]) -> bool:
        """False if it has to wait. Raises OSError if a mark cannot be written, or an old file not be cleared."""
        claim.word = self._unfinished.new_word()
        files = {name: self._unfinished.files_of(name) for name in claim.names}
        claim.blocker = next((self._held[file] for own in files.values() for file in own if file in self._held), None)
        found: list[Mark] = []
        if not claim.blocker:
            self._open.add(claim)
            try:
                for name, own in files.items():
                    for file in own:
                        self._put_down(claim, name, file, through_link=file != own[0])
            except OSError:
                if not may_go_unmarked():
                    raise
            found = self._marks_of(files)
            claim.blocker = next((mark for mark in found if self._blocks(mark, claim)), None)
        if claim.blocker:
            self.end(claim, None)
            self._waiting.add(claim)
            self.has_waited |= claim.blocker.owner is not None
            return False
        # A make that was found dead may have finished its recipe since we read the mark, so we read it again.
        words = {mark.word for mark in found}
        for mark in self._marks_of(files) if found else ():
            if mark.word in words or not mark.owner:
                self._take_over(mark, claim)
        return True

    def _marks_of(self, files: dict[str, list[str]]) -> list[Mark]:
        return [mark for name, own in files.items() for mark in self._unfinished.all_marks(name, own)]

    def _put_down(self, claim: Claim, name: str, file: str, through_link: bool) -> None:
        here = self._unfinished.here
        before = signature(file)
        is_special = before and not (os.path.isfile(file) or os.path.isdir(file) or os.path.islink(file))
        if is_special or file in self._held or f"{here}/".startswith(file.rstrip("/") + "/"):
            return
        if through_link and not os.access(file, os.W_OK) and before:
            return
        facts = claim.facts | {"mark": claim.word, "before": before} | ({"through_link": True} if through_link else {})
        for home in self._homes_to_try(file):
            try:
                path = self._write(home, mark_name(file, home), facts)
            except OSError as error:
                if error.errno not in _FORBIDDEN:
                    raise
            else:
                self._held[file] = mark = Mark(path, file, None, facts)
                claim.marks[mark] = name
                return
        if os.path.isfile(file) and os.access(file, os.W_OK):  # else the recipe cannot write it either
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _homes_to_try(self, file: str) -> Iterator[str]:
        """The current folder comes first where it is above the file, since recipes list their targets' folders."""
        here = self._unfinished.here
        if file.startswith(here + "/"):
            yield here
        nearest = file.rpartition("/")[0]
        while nearest and not os.path.isdir(nearest):
            nearest = nearest.rpartition("/")[0]
        yield from (nearest, here) if nearest not in ("", "/dev") and not nearest.startswith("/proc/") else (here,)

    def _write(self, home: str, name: str, facts: dict[str, Any]) -> str:
        path = f"{home}/{RUNNING}/{self._name}/{name}"
        try:
            _create(path, facts)
        except FileNotFoundError:  # it is the first, or a recipe has cleaned the home
            self._make_folder(home)
            _create(path, facts)
        return path

    def _make_folder(self, home: str) -> None:
        top = f"{home}/{RUNNING}"
        folder = f"{top}/{self._name}"
        self._visited.add(home)
        while not os.path.isdir(folder):  # another make may just be removing `top`
            with keeping_mtime(home), suppress(FileExistsError):
                os.mkdir(top)
                share(top)
                if (mode := os.stat(home + "/").st_mode) & S_ISVTX:
                    os.chmod(top, S_IMODE(mode))
            try:
                os.mkdir(folder)
            except FileNotFoundError:
                if os.path.islink(top):
                    raise
        share(folder)
        if not self._folders:
            self._closed.acquire()
            _thread.start_new_thread(self._keep_touching, ())
        self._folders[home] = folder
        if self._watchdog:
            self._watchdog.watch(folder)
        with open(f"{folder}/{ALIVE}", "wb"):
            _hide_from_git(folder)

    def _keep_touching(self) -> None:
        while not self._closed.acquire(timeout=self._beat):
            for folder in list(self._folders.values()):
                with suppress(OSError):
                    os.utime(f"{folder}/{ALIVE}")

    def _blocks(self, mark: Mark, claim: Claim) -> bool:
        if not self._unfinished.concerns(mark, claim.facts.get("recipe")):
            return False
        if mark.is_running:
            # A recipe that is still queued may be waiting for the very cores that this make holds.
            return not ("record" in mark.facts and mark.facts.get("host") is None and "PWFLOW_TASK" in os.environ)
        record = claim.facts.get("record")
        is_fenced = record and record == mark.facts.get("record") and os.path.exists(mark.facts.get("log", ""))
        return mark.may_run_on_a_host and not is_fenced  # the dispatcher knows that attempt, and may end it sooner

    def _take_over(self, mark: Mark, claim: Claim) -> None:
        facts, recipe = mark.facts, claim.facts.get("recipe")
        ours = next((own for own in claim.marks if own.file == mark.file), None)
        if ours is None:
            return
        if self._unfinished.is_around_us(mark):
            if not facts.get("delegated"):
                add_facts(mark.path, {"delegated": True})
            self._note(ours, {"within": facts.get("recipe")})
            return
        # A recipe for a link may only set the link, and leave the file behind it as it is.
        is_for_the_link = "through_link" in ours.facts and "through_link" not in facts and facts.get("recipe") != recipe
        if mark.is_running:
            return
        is_repaired = mark.is_repaired
        claim.is_redo |= not is_repaired
        if is_for_the_link:
            return
        is_inner = not facts.get("runs_make") and (claim.facts.get("runs_make") or facts.get("within") == recipe)
        if is_inner and facts.get("recipe", recipe) != recipe:
            claim.of_nested_makes.append(mark)
            return
        if "format_1" in facts or (mark.owner and ("record" not in facts or facts.get("host") == "")):
            end_processes(mark.word)
        if not is_repaired:
            before = facts.get("before", [])
            is_in_doubt = facts.get("delegated") or (facts.get("through_link") and before and not facts.get("left"))
            if not (is_in_doubt or claim.is_kept(claim.marks[ours])):
                if kept := clear(mark.file, before, facts.get("left"), _home_of(ours)):
                    self._say(f"'{claim.marks[ours]}' may be half written, and is moved to '{os.path.relpath(kept)}'")
            inherited = {key: facts[key] for key in ("host", "log") if key in facts and mark.may_run_on_a_host}
            self._note(ours, inherited | {"before": before if signature(mark.file) else None})
        self.discard(mark)

    def discard(self, mark: Mark) -> None:
        """Another make's mark."""
        if mark.path:
            mark.remove()
            self._visited.add(_home_of(mark))

    def _note(self, mark: Mark, facts: dict[str, Any]) -> None:
        mark.facts |= facts
        add_facts(mark.path, facts)

    def must_await_maker(self, claim: Claim) -> bool:
        """For a file that this make only reads."""
        marks = self._unfinished.marks(claim.names[0], None)
        claim.blocker = next((mark for mark in marks if mark.is_running), None)
        if claim.blocker:
            self._waiting.add(claim)
        return bool(claim.blocker)

    def may_try_again(self, claim: Claim) -> bool:
        """For a claim that waits."""
        blocker = claim.blocker
        if blocker is None:
            return True
        if self._held.get(blocker.file) is blocker:
            return False
        for mark in self._unfinished.all_marks(claim.names[0], [blocker.file]):
            if mark.path == blocker.path and self._blocks(mark, claim):
                if not self._waits_for_us(mark):
                    self._publish(_home_of(mark))
                    return False
                self._unfinished.around.append(mark.word)
        self._waiting.discard(claim)
        return True

    def _publish(self, home: str) -> None:
        words = sorted(claim.blocker.word for claim in self._waiting if claim.blocker)
        if self._published.get(home) != words:
            with suppress(OSError):
                self._write(home, _WAITING, {"within": self._unfinished.around, "for": words})
                self._published[home] = words

    def _waits_for_us(self, mark: Mark) -> bool:
        """Whether makes nested in that recipe wait, perhaps through others, for a recipe within which we run."""
        unfinished = self._unfinished
        homes = {*unfinished.homes_of(mark.file), *unfinished.homes_of(unfinished.here + "/")}
        waits = [read_facts(f"{owner.folder}/{_WAITING}") for home in homes for owner in unfinished.owners_in(home)]
        reached = [mark.word]
        for word in reached:
            awaited = {other for wait in waits if word in wait.get("within", ()) for other in wait.get("for", ())}
            reached += awaited.difference(reached)
        return not set(reached).isdisjoint(unfinished.around)

    def start(self, claim: Claim, is_here: bool) -> None:
        claim.has_started = True
        if is_here and claim.marks and not self._watchdog:
            with suppress(OSError):  # with no room for a process, the recipe will fail to start as well
                self._watchdog = _Watchdog()
                for folder in self._folders.values():
                    self._watchdog.watch(folder)

    def end(self, claim: Claim, succeeded: bool | None, was_killed: bool = False) -> None:
        """`succeeded` is None if the recipe never began."""
        self._open.discard(claim)
        for mark, name in claim.marks.items():
            if self._held.get(mark.file) is mark:
                del self._held[mark.file]
            if succeeded or (succeeded is None and not claim.is_redo):
                mark.remove()
            else:
                self._record_failure(mark, name, was_killed)
        for mark in claim.of_nested_makes if succeeded else ():
            if read_facts(mark.path) == mark.facts:  # no nested make has a rule for that file any more
                self.discard(mark)
        if succeeded is None:
            claim.marks, claim.of_nested_makes, claim.is_redo = {}, [], False

    def _record_failure(self, mark: Mark, name: str, was_killed: bool) -> None:
        from pwflow.remote.processes import find

        facts = mark.facts | read_facts(mark.path)
        # This machine may not yet see what a host has written, and a process that is left may still write.
        is_settled = facts.get("host") is None and not find(mark.word)
        is_absent = not (os.path.lexists(mark.file) or name.endswith(")") or "log" in facts)
        if is_settled and (is_absent or (facts.get("through_link") and not mark.is_touched)):
            mark.remove()
            return
        left = sample(mark.file) if os.path.lexists(mark.file) else []
        facts |= {"ended": True, "left": left if is_settled else None}
        home = _home_of(mark)
        failed = f"{home}/{FAILED}/{os.path.basename(mark.path)}"
        try:
            self._write(home, os.path.basename(mark.path), facts)
            if facts.get("delegated") and os.path.exists(failed):
                mark.remove()  # the nested make's mark says more
            elif is_settled and not was_killed:
                _make_state_folder(home, FAILED)
                os.rename(mark.path, failed)
        except OSError as error:
            if not os.path.exists(mark.path):
                self._say(f"'{name}' may be half written, and that cannot be noted: {error.strerror}")

    def close(self) -> None:
        for claim in list(self._open):
            if not claim.has_started:
                self.end(claim, None)
        if self._watchdog and not self._open:
            self._watchdog.dismiss()
        if self._folders:
            self._closed.release()
        for home in self._visited:
            ours = f"{home}/{RUNNING}/{self._name}"
            for folder in [ours, *(owner.folder for owner in self._unfinished.owners_in(home) if not owner.is_alive)]:
                names = set(listing(folder))
                is_spent = names <= {ALIVE, _WAITING, _IGNORE}
                for name in names if is_spent else (ALIVE, _WAITING) if folder == ours and not self._open else ():
                    with suppress(OSError):
                        os.unlink(f"{folder}/{name}")
                with suppress(OSError):
                    os.rmdir(folder)
            with keeping_mtime(home):
                _remove_empty_folders(home)


def _remove_empty_folders(home: str) -> None:
    for folder in (RUNNING, FAILED, ".pwflow/unfinished-1"):
        with suppress(OSError):
            os.rmdir(f"{home}/{folder}")
            if folder != RUNNING and set(os.listdir(f"{home}/.pwflow")) <= {_IGNORE}:
                with suppress(FileNotFoundError):
                    os.unlink(f"{home}/.pwflow/{_IGNORE}")
                os.rmdir(f"{home}/.pwflow")


@contextmanager
def keeping_mtime(folder: str) -> Iterator[None]:
    """A folder may be a prerequisite, and pwflow's own files are to put nothing out of date."""
    try:
        status = os.stat(folder + "/")
    except OSError:
        status = None
    yield
    with suppress(OSError):
        if status and os.stat(folder + "/").st_mtime_ns != status.st_mtime_ns:
            os.utime(folder + "/", ns=(status.st_atime_ns, status.st_mtime_ns))


def _home_of(mark: Mark) -> str:
    return mark.path.rsplit("/", 3)[0]


def _create(path: str, facts: dict[str, Any]) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
    try:
        os.write(fd, to_json(facts).encode() + b"\n")
    finally:
        os.close(fd)


def add_facts(path: str, facts: dict[str, Any]) -> None:
    """A mark that is gone stays gone."""
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
        file.write(to_json(facts).encode() + b"\n")


def _hide_from_git(folder: str) -> None:
    with suppress(OSError), open(f"{folder}/{_IGNORE}", "x") as file:
        file.write("*\n")


def _make_state_folder(home: str, folder: str) -> None:
    with keeping_mtime(home):
        make_folders(f"{home}/{folder}")
    _hide_from_git(f"{home}/.pwflow")


def clear(file: str, before: list[int] | None, left: list[int] | None, home: str) -> str | None:
    """Takes away what a recipe has touched. Returns where it went, unless it was surely all that recipe's own work.

    A copy beside the file would be found by the recipes that list its folder.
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

    _make_state_folder(home, _SET_ASIDE)
    names = numbered(f"{home}/{_SET_ASIDE}/{escaped(file.removeprefix(home + '/'))}._fail_")
    return shutil.move(file, next(name for name in names if not os.path.lexists(name)))


def clear_own(path: str, file: str) -> None:
    """Between two attempts under one claim, whose mark is at `path`."""
    mark = Mark(path, file, None, read_facts(path))
    if "before" in mark.facts and not mark.facts.get("delegated"):
        with suppress(OSError):
            clear(file, mark.facts["before"], sample(file), _home_of(mark))
