"""The care of one attempt's outputs, on the host that writes them.

Nothing is removed here unless it is just as a task made it, or was written by an attempt that did not succeed.
From the run message: `out`, the paths (a directory ends in "/"); `ours`, the stamps of what earlier successes made;
`debris`, where an unfinished attempt may have written, each with what lay there before it; `private`, the folder name
of an atomic attempt; `litter`, such folders left by earlier ones; `failed_before`, if the `._fail_` files are
known to be the last attempt's; `portable`, if the outputs are to be sent to other machines; and `asks`, if the task may
have copies, so that nothing but the private folders is touched before the master's verdict.
"""

from __future__ import annotations

import os
from itertools import takewhile
from stat import S_ISREG

from pwflow.remote.aside import OLD, numbered, put_away_failed, remove, set_aside
from pwflow.remote.stamps import content_digest, digest, is_as_made, is_visible, link_target, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pwflow.remote.protocol import Message

OUTSIDE = ".pwflow/outside"
"""Where a work folder mirrors what lies outside the project."""


class OutputError(Exception):
    """The outputs are not as the task declared them."""


def private_path(output: str, private: str) -> str:
    """Where an atomic attempt writes `output`: under its own name, in a private sibling folder."""
    folder, name = os.path.split(output.rstrip("/"))
    return os.path.join(folder, private, name) + ("/" if output.endswith("/") else "")


class Outputs:
    def __init__(self, order: Message, hash_limit: int, failed_target: str) -> None:
        self._order = order
        self._hash_limit = hash_limit
        self._policy = failed_target
        self._declared: list[str] = order["out"]
        self._paths = self.written = [path.rstrip("/") for path in self._declared]
        self._folders: list[str] = []
        self._ours: dict[str, Any] = order.get("ours", {})
        self.is_atomic = "private" in order
        self._has_directory = self._paths != self._declared
        self.is_slow = self._has_directory or "portable" in order
        """Whether looking after them may take long."""
        self.replaces_any = bool(self._ours)
        self.kept: list[str] = []
        if self.is_atomic:
            self.written = [private_path(path, order["private"]) for path in self._paths]
            self._folders = list(dict.fromkeys(map(os.path.dirname, self.written)))

    def make_way(self) -> None:
        for folder in self._order.get("litter", ()):
            remove(folder)
        for declared, path in zip(self._declared, self._paths):
            if os.path.lexists(path):
                if declared == path and os.path.isdir(path) and not os.path.islink(path):
                    raise OutputError(f"{path} is a directory; an output that is one must end in '/'")
                self._clear(path)

    def prepare(self) -> None:
        if "asks" not in self._order:
            self.make_way()
        if "portable" in self._order and "checkpoint" in self._order:
            os.makedirs(os.path.dirname(self._order["checkpoint"]) or ".", exist_ok=True)
        for declared, path, written in zip(self._declared, self._paths, self.written):
            folder = os.path.dirname(written) if declared == path else written
            if folder and not os.path.isdir(folder):
                try:
                    os.makedirs(folder, exist_ok=True)
                except (FileExistsError, NotADirectoryError):
                    raise OutputError(f"the folder {folder} cannot be made for {path}: a file is in its way") from None

    def _clear(self, path: str) -> None:
        debris = self._order.get("debris", {})
        try:
            if path in debris and not (debris[path] and is_visible(path, *debris[path])):
                # Most likely half a file, but the user may have put a good one there since.
                self.kept.append(put_away_failed(path, path, replace=False))
            else:
                self._set_aside(path)
        except FileNotFoundError:
            pass  # it was there only in this host's cache

    def _set_aside(self, path: str) -> None:
        ours = path in self._ours and is_as_made(path, self._ours[path])
        copy = set_aside(path)
        if not ours:
            self.kept.append(copy)

    def verify(self) -> None:
        for declared, path, written in zip(self._declared, self._paths, self.written):
            if os.path.isdir(written):
                if declared == path and not os.path.islink(written):
                    raise OutputError(f"it made a directory of {path}; an output that is one must end in '/'")
            elif declared != path or not os.path.exists(written):
                what = "a link to nothing" if os.path.islink(written) else "missing"
                if path.startswith(OUTSIDE + "/"):
                    what += "; with staged storage, write {output} for a path outside the project"
                raise OutputError(f"it ended with status 0, but its output {declared} is {what}")

    def accept(self) -> Message:
        """Publish the outputs, drop the copies that they replace, and return their stamps."""
        stamps = None if self.is_atomic or self._has_directory else self._stamp_plain_files()
        if stamps is None:
            self.verify()
        side_files = self._publish() if self.is_atomic else []
        if stamps is None and "portable" in self._order:
            for path in filter(os.path.islink, self._paths):
                _replace_link(path)
        result: Message = {"stamps": stamps or [self._stamp(path) for path in self._paths]}
        if side_files:
            result["side"] = {path: self._stamp(path) for path in side_files}
        self.drop_old_copies(side_files)
        return result

    def drop_old_copies(self, side_files: Sequence[str] = ()) -> None:
        for path, made in self._ours.items():
            if path in self._paths or path in side_files:
                self._drop_old_copy(path, made)

    def _drop_old_copy(self, path: str, made: list[Any]) -> None:
        # Half a directory would pass for one that the user has altered. Under this name, the next attempt knows it.
        dropped = os.path.join(os.path.dirname(path), f".pwflow-dropped-{digest(path)}")
        remove(dropped)
        for copy in list(takewhile(os.path.lexists, numbered(path + OLD)))[-1:]:
            if copy not in self.kept and is_as_made(copy, made):
                os.rename(copy, dropped)
                remove(dropped)

    def _stamp_plain_files(self) -> list[Any] | None:
        """The usual case, at one call for each file. None if any output is something else."""
        stamps = []
        for path in self._paths:
            try:
                status = os.lstat(path)
            except OSError:
                return None
            if not S_ISREG(status.st_mode):
                return None
            size = status.st_size
            stamps.append(
                [size, status.st_mtime_ns, content_digest(path, size) if size <= self._hash_limit else "", ""]
            )
        return stamps

    def _publish(self) -> list[str]:
        moves = {}
        for folder in self._folders:
            for name in sorted(os.listdir(folder)):
                moves[os.path.join(os.path.dirname(folder), name)] = os.path.join(folder, name)
        side_files = [path for path in moves if path not in self._paths]
        for path in side_files + self._paths:  # an output that is there promises that its side files are too
            if os.path.lexists(path):
                self._set_aside(path)
            _move_out(moves[path], path)
        for folder in self._folders:
            os.rmdir(folder)
        return [path for path in side_files if os.path.exists(path)]

    def _stamp(self, path: str) -> list[Any]:
        found = stamp(path, self._hash_limit)
        if found is None:
            raise OutputError(f"its output {path} vanished")
        return [*found, link_target(path)]

    def discard(self, private: str) -> None:
        """What this attempt or a rival wrote. A rival that is being killed may still add to it, and then clears it."""
        for folder in {os.path.dirname(private_path(path, private)) for path in self._paths}:
            try:
                remove(folder)
            except OSError:
                pass

    def take_over(self, privates: list[str]) -> None:
        """For the one of a race that may publish."""
        for private in privates:
            if private != self._order["private"]:
                self.discard(private)
        self.make_way()

    def reject(self) -> None:
        for path, written in zip(self._paths, self.written):
            if self._policy == "delete":
                remove(written)
            if self._policy != "leave":
                put_away_failed(written, path, replace="failed_before" in self._order)
        if self._policy != "leave":
            for folder in self._folders:
                remove(folder)


def _move_out(written: str, path: str) -> None:
    target = link_target(written)
    if target.startswith("../"):  # a relative link moves up one level with everything else
        os.symlink(target[3:], path)
        os.unlink(written)
    else:
        os.rename(written, path)


def _replace_link(path: str) -> None:
    """On another machine a link could lead nowhere, so the file that it names takes its place."""
    import shutil

    target = os.path.realpath(path)
    if not os.path.isfile(target):
        raise OutputError(f"its output {path} is a link to a directory, which staged storage cannot send; copy it")
    os.unlink(path)
    shutil.copy2(target, path)
