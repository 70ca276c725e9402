"""Notes what a Python action uses: files, variables of the environment, commands and libraries.

It sees what goes through Python, by an audit hook and a watch on `os.environ`, and not what C code opens itself.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from stat import S_ISDIR

from pwflow.remote.python.isolation import is_installed, is_users
from pwflow.remote.variables import variables_sought

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import FrameType
    from typing import Any

    from pwflow.remote.wire.messages import ObservedUse

_KINDS = ("opened", "wrote", "outside", "variables", "commands")
_MOST_BYTES = 3 << 20  # of JSON for each kind, so that all fit in one message
_LONGEST_COMMAND = 200_000
_LONGEST_NAME = 1000
_DEPTH = 8  # frames from the audit hook up to whoever had a file opened
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# These look a variable up on behalf of their caller.
_GO_BETWEENS = ("os", "collections.abc", "_collections_abc", "posixpath", "string", "collections")
_MEASURES, _TESTS = ("stat", "getsize", "getmtime"), ("exists", "isfile", "is_file", "isdir", "is_dir")
# These list a folder on behalf of their caller.
_LISTERS = ("os", "glob", "pathlib", "pwflow.remote.finding", __name__)


class Accesses:
    """The record of one action. Making it starts the watch, which lasts as long as the process."""

    def __init__(self, inputs: Iterable[str]) -> None:
        """`inputs` are the declared ones, which the worker itself guards against loss."""
        self._inputs = set(map(os.path.normpath, inputs))
        self._began = time.time() - 0.02  # files get their times from a coarser clock
        self._root = os.path.join(os.getcwd(), "")
        self._noted: dict[tuple[str, Any], None] = {}
        self._imported: list[str] = []
        self._listed: dict[str, str] = {}
        self._databases: dict[str, int | None] = {}
        self._from_children = 0
        """Once the action has forked, the descriptor of the unnamed file to which its children add their notes."""
        self._is_child = False
        self._is_as_started = True
        """False once the environment or the current folder has changed, which a library may read as it is imported."""
        self.started_processes = False
        self._took_source = False
        self._handlers: dict[str, Any] = {
            "open": self._open,
            "os.rename": self._rename,
            **dict.fromkeys(("os.remove", "os.truncate"), self._remove),
            "os.symlink": lambda _, path, *__: self._write(path),
            **dict.fromkeys(("os.link", "os.chmod", "os.chown"), lambda *_: self._note("commands", ("chmod",))),
            **dict.fromkeys(("os.listdir", "os.scandir"), self._list),
            **dict.fromkeys(("os.putenv", "os.unsetenv", "os.chdir"), self._change_setting),
            "sqlite3.connect": self._connect,
            "os.system": self._run_script,
            "pwflow.sh": self._run_script,
            "subprocess.Popen": self._run,
        }
        sys.addaudithook(self._audit)
        sys.meta_path.insert(0, self)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        self._watch_environment()
        _WatchedStat(self._note).install()

    def report(self) -> ObservedUse:
        """Stop the watch, and return the fields for the attempt's result. Empty ones are left out."""
        self._handlers = {}
        noted = list(self._noted)
        if self._from_children:
            with suppress(OSError, ValueError):  # the action has closed it
                lines = os.pread(self._from_children, os.fstat(self._from_children).st_size, 0).split(b"\n")
                noted += map(json.loads, lines[:-1])
        noted += [("opened" if _mtime(path) == was else "wrote", path) for path, was in self._databases.items()]
        found: dict[str, list[Any]] = {kind: [item for its, item in noted if its == kind] for kind in _KINDS}
        environments: dict[str, bool] = {}
        wrote = dict.fromkeys(self._in_project(found["wrote"], environments))
        # A file that it looked for in vain counts too, since the result would be another if that were there.
        tried = (path for path in found["opened"] if os.path.isfile(path) or not os.path.lexists(path))
        opened = self._in_project(tried, environments)
        # An output of another task is not waited for merely because of a test, so these go the way of a shell's tests.
        # A file that was first missed and then found has been waited for.
        missed, seen = ({path for kind, path in noted if kind == answer} for answer in ("missed", "found"))
        tested = (path for path in sorted(missed ^ seen) if path in seen or not os.path.isdir(path))
        names = (name for name in self._in_project(tested, environments) if name not in wrote)
        found["commands"] += [("test", "-e", name) for name in names]
        if found["outside"]:
            files = filter(os.path.isfile, set(found["outside"]).difference(found["wrote"]))
            found["outside"] = sorted(path for path in files if not os.path.realpath(path).startswith(self._root))
        found.update(wrote=list(wrote), opened=[path for path in opened if path not in wrote])
        used: ObservedUse = {kind: _bounded(items) for kind, items in found.items() if items}  # type: ignore[assignment]
        return {**used, "took_source": True} if self._took_source else used

    def libraries(self) -> list[list[str]]:
        """The name and file of each library that might as well have been imported before the action began."""
        files = [(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__")) for name in self._imported]
        return [[name, file] for name, file in files if isinstance(file, str) and is_installed(file)]

    def find_spec(self, name: str, *_: object) -> None:
        """Note an import. This is a finder in `sys.meta_path` that finds nothing, so the real ones are asked next."""
        if self._is_as_started and not name.startswith("pwflow") and not _is_importing_library():
            self._imported.append(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers:
            try:
                self._handlers[event](*arguments)
            except (OSError, TypeError, ValueError):
                pass  # the arguments are bad, which the call itself is about to say

    def _note(self, kind: str, item: object) -> None:
        if (kind, item) not in self._noted:
            self._noted[kind, item] = None
            if self._is_child and self._from_children:
                os.write(self._from_children, json.dumps([kind, item]).encode() + b"\n")

    def _open(self, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        path = os.path.abspath(os.fsdecode(path))
        if is_installed(path):
            return
        callers = [frame.f_globals.get("__name__") for frame, _ in zip(_frames(), range(_DEPTH))]
        if "linecache" in callers:  # it reads a source to show a warning or a traceback
            return
        if path.endswith(".pyc") and "importlib._bootstrap_external" in callers:
            folder, name = os.path.split(path)
            folder = folder[len(sys.pycache_prefix) :] if sys.pycache_prefix else os.path.dirname(folder)
            path = os.path.join(folder, name.partition(".")[0] + ".py")
        self._note("wrote" if flags & _WRITING else "opened", path)
        if not path.startswith(self._root):
            if not (flags & _WRITING or _is_importing_library()):
                self._note("outside", path)
        elif _is_importing_library():
            # The library reads a file such as matplotlibrc, so each action has to import it anew.
            self._is_as_started, self._imported = False, []

    def _write(self, *paths: Any) -> None:
        for path in paths:
            if not isinstance(path, int):
                self._note("wrote", os.path.abspath(os.fsdecode(path)))

    def _rename(self, source: Any, target: Any, *_: object) -> None:
        self._note_taking(source)
        self._write(source, target)

    def _remove(self, path: Any, *_: object) -> None:
        if not isinstance(path, int) and ("opened", os.path.abspath(os.fsdecode(path))) in self._noted:
            self._note_taking(path)
        self._write(path)

    def _note_taking(self, path: Any) -> None:
        """Note if the action moves or removes an older file, whose only copy may now be in the outputs."""
        path = os.path.abspath(os.fsdecode(path))
        if ("wrote", path) not in self._noted and os.lstat(path).st_mtime < self._began:
            self._took_source = self._took_source or os.path.relpath(path, self._root) not in self._inputs

    def _list(self, folder: Any) -> None:
        """Report a listing by the user's code as an `ls` command, which depends on the same names."""
        frames = (
            frame for frame in _frames() if str(frame.f_globals.get("__name__")).partition("._")[0] not in _LISTERS
        )
        if isinstance(folder, int) or not ((caller := next(frames, None)) and is_users(caller.f_globals)):
            return
        name = os.path.relpath(os.fsdecode(folder or "."), self._root)
        if name == "." or not name.startswith("."):
            self._note("commands", ("ls", "./" + name))

    def _connect(self, database: Any) -> None:
        """Note a database's mtime. SQLite opens its file in C, and for writing whether or not it then writes."""
        name = os.fsdecode(database)
        path = os.path.abspath(name[5:].partition("?")[0] if name.startswith("file:") else name)
        self._databases.setdefault(path, _mtime(path))

    def _change_setting(self, *_: object) -> None:
        self._is_as_started = self._is_as_started and _is_importing_library()

    def _run_script(self, script: Any) -> None:
        self._run(None, ["sh", "-c", script], None, None)

    def _run(self, _: object, arguments: Any, folder: Any, __: object) -> None:
        import shlex

        self.started_processes = True
        words = tuple(map(os.fsdecode, arguments))
        if _is_importing_library() or sum(map(len, words)) > _LONGEST_COMMAND or "\0" in "".join(words):
            return
        if "_pwflow_watch" in words[-1]:  # `sh` has rewritten a script, and has announced the one that it was given
            return
        is_script = os.path.basename(words[0]) in ("sh", "bash") and "-c" in words[-3:-1]
        command = words[-1] if is_script and words[-2] in ("-c", "--") else words
        folder = os.path.relpath(os.fsdecode(folder or "."), self._root)
        if folder != ".":
            command = f"cd {shlex.quote(folder)}\n{command if isinstance(command, str) else shlex.join(command)}"
        self._note("commands", command)

    def _watch_environment(self) -> None:
        """Note the variables that are looked up or searched for, but not all those of a copy of the environment.

        A copy is told by its use of the very string objects that iteration gave it.
        """
        kind: Any = type(os.environ)
        look_up, iterate = kind.__getitem__, kind.__iter__

        def watched_look_up(environment: Any, name: Any) -> Any:
            if isinstance(name, (str, bytes)) and self._listed.get(name) is not name:  # type: ignore[arg-type]
                self._look_up(os.fsdecode(name))
            return look_up(environment, name)

        def watched_iteration(environment: Any) -> Iterator[Any]:
            if caller := _users_caller():
                for name in variables_sought(_strings_in(caller.f_code)):
                    self._note("variables", name)
            return (self._listed.setdefault(name, name) for name in iterate(environment))

        kind.__getitem__, kind.__iter__ = watched_look_up, watched_iteration

    def _look_up(self, name: str) -> None:
        """Note a variable if the user's code reads it. Libraries read many, such as DISPLAY, that change no result."""
        if ("variables", name) not in self._noted and len(name) < _LONGEST_NAME and name.isprintable():
            if _users_caller():
                self._note("variables", name)

    def _before_fork(self) -> None:
        """Open the file for the notes of child processes, since those of a pool read files too."""
        self.started_processes = True
        if not self._from_children:
            import fcntl
            import tempfile

            handlers, self._handlers = self._handlers, {}
            try:
                with tempfile.TemporaryFile("wb", buffering=0) as file:
                    self._from_children = os.dup(file.fileno())
                fcntl.fcntl(self._from_children, fcntl.F_SETFL, os.O_APPEND)
            finally:
                self._handlers = handlers

    def _after_fork(self) -> None:
        self._is_child = True

    def _in_project(self, paths: Any, environments: dict[str, bool]) -> Iterator[str]:
        for path in paths:
            if not path.startswith(self._root):
                path = os.path.realpath(path)  # the working folder may go by another name
            name = path[len(self._root) :] if path.startswith(self._root) else ""
            if name and "/.pwflow" not in "/" + name and "/__pycache__/" not in path and len(name) < 4096:
                if "\0" not in name and not self._is_in_environment(os.path.dirname(name), environments):
                    yield name

    def _is_in_environment(self, folder: str, known: dict[str, bool]) -> bool:
        if folder and folder not in known:
            known[folder] = self._is_in_environment(os.path.dirname(folder), known) or any(
                os.path.exists(os.path.join(self._root, folder, mark)) for mark in _ENVIRONMENT_MARKS
            )
        return known.get(folder, False)


class _WatchedStat:
    """Stands in for `os.stat`, which has no audit event. Asking if a file exists, or its size, counts as reading it."""

    __name__ = __qualname__ = "stat"

    def __init__(self, note: Callable[[str, object], None]) -> None:
        self.__module__, self._stat, self._note = "os", os.stat, note

    def install(self) -> None:
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(self)
        os.stat = self

    def __reduce__(self) -> str:
        return "stat"

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        caller, kind = sys._getframe(1), "opened"
        while caller.f_back and caller.f_code.co_name in (*_MEASURES, *_TESTS) and not is_users(caller.f_globals):
            caller, kind = caller.f_back, "found" if caller.f_code.co_name in _TESTS else kind
        if isinstance(path, int) or options.get("dir_fd") or not is_users(caller.f_globals):
            return self._stat(path, **options)
        try:
            status = self._stat(path, **options)
        except FileNotFoundError:
            self._note("missed" if kind == "found" else kind, os.path.abspath(os.fsdecode(path)))
            raise
        # Code that makes folders asks about one only to learn whether that is still to be done.
        if not (S_ISDIR(status.st_mode) and {"mkdir", "makedirs"}.intersection(caller.f_code.co_names)):
            self._note(kind, os.path.abspath(os.fsdecode(path)))
        return status


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _users_caller() -> FrameType | None:
    """The frame that is using the environment, if its code is the user's."""
    frames = (frame for frame in _frames() if frame.f_globals.get("__name__") not in (*_GO_BETWEENS, __name__))
    caller = next(frames, None)
    return caller if caller and is_users(caller.f_globals) else None


def _strings_in(value: object) -> Iterator[str]:
    """The strings among the constants of some code, and of the comprehensions in it."""
    if isinstance(value, str):
        yield value
    for inner in value if isinstance(value, (tuple, frozenset)) else getattr(value, "co_consts", ()):
        yield from _strings_in(inner)


def _is_importing_library() -> bool:
    tops = (frame.f_globals for frame in _frames() if frame.f_code.co_name == "<module>")
    return any(is_installed(str(names.get("__file__"))) and names.get("__name__") != "__main__" for names in tops)


def _mtime(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


def _bounded(items: list[Any]) -> list[Any]:
    """The distinct items, as many as fit in a message."""
    kept, room = [], _MOST_BYTES
    for text, item in {json.dumps(item): item for item in items}.items():
        room -= len(text) + 2
        if room > 0:
            kept.append(item)
    return kept
