"""Deals with one attempt's outputs, on the host that writes them: makes way for them, then publishes or rejects them.

Nothing is removed here unless it is just as a task made it, or was written by an attempt that did not succeed.
"""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import filterfalse, takewhile
from stat import S_ISDIR, S_ISREG

from pwflow.remote.files import aside, stamps
from pwflow.remote.files.aside import FAILED, OLD, copy_name, make_folders, numbered, put_away_failed, remove
from pwflow.remote.files.caching import CACHES_STAT, revalidated
from pwflow.remote.files.stamps import digest, is_as_made, link_target, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

    from pwflow.remote.files.side_files import SideFiles
    from pwflow.remote.wire.messages import OutputPolicy, OutputReport, OutputStamp


OUTSIDE = ".pwflow/outside"  # where a work folder mirrors what lies outside the project
_FEW_SOURCES = 64


class OutputError(Exception):
    """The outputs are not as the task declared them."""


class MissingOutput(OutputError):
    """This host does not see an output, though it may yet."""


def private_path(output: str, private: str) -> str:
    """Where an atomic attempt writes `output`: under its own name, in a private sibling folder."""
    folder, name = os.path.split(output.rstrip("/"))
    return os.path.join(folder, private, name) + ("/" if output.endswith("/") else "")


def has_lost_source(sources: Iterable[Sequence[Any]]) -> bool:
    """Whether one of these is gone or emptied, or is a folder that has shrunk. An output may then be its only copy."""
    for path, size in sources:
        try:
            status = os.stat(path)
            if size and S_ISDIR(status.st_mode):
                if (stamp(path, -1) or (0,))[0] < size:
                    return True
            elif size and not status.st_size:
                return True
        except OSError:
            return True
    return False


class Outputs:
    """A worker calls `prepare` before the action runs, and `accept` or `reject` after it."""

    _side_files: SideFiles | None = None

    def __init__(
        self, policy: OutputPolicy, hash_limit: int, failed_target: str, staged_as: list[str] | None = None
    ) -> None:
        """`staged_as` are the outputs' paths in a work folder, from which they will be sent to other machines."""
        self._on_master = policy["paths"]
        if staged_as is not None:  # what the records know is about the master's files
            policy = {**policy, "paths": staged_as}
            policy.update({"ours": {}, "sources": (), "partial_outputs": {}, "stale_folders": ()})
        self._policy = policy
        self._hash_limit = hash_limit
        self._failed_target = failed_target
        self._declared = list(policy["paths"])  # these differ from `_paths` only by the slash that ends a directory
        self._paths = self.written = [path.rstrip("/") for path in self._declared]
        self._has_directory = self._paths != self._declared
        self._ours = policy.get("ours", {})
        self._sources = policy.get("sources", ())
        self._failed_copies = policy.get("failed_copies", {})
        self._private_folders: list[str] = []
        self.is_atomic = "private" in policy
        self.is_staged = staged_as is not None
        self.is_slow = (
            self._has_directory or self.is_staged or bool(self._failed_copies) or "wants_side_files" in policy
        )
        """Whether the methods may take long enough to need a thread."""
        if self._sources:
            self.is_slow |= len(self._sources) > _FEW_SOURCES or any(path[-1] == "/" for path, _ in self._sources)
        self.replaces_any = bool(self._ours or self._failed_copies)
        self.kept: list[str] = []  # the copies that stay because they may hold the user's data
        if self.is_atomic:
            self.written = [private_path(path, policy["private"]) for path in self._paths]
            self._private_folders = list(dict.fromkeys(map(os.path.dirname, self.written)))

    def make_way(self, side_files: Iterable[str] = ()) -> None:
        """Set aside whatever lies at the outputs' paths."""
        for path in filter(os.path.lexists, side_files):
            self._keep_unless_ours(path)
        for folder in self._policy.get("stale_folders", ()):
            remove(folder)
        for declared, path in zip(self._declared, self._paths):
            if os.path.lexists(path):
                if declared == path and os.path.isdir(path) and not os.path.islink(path):
                    raise OutputError(f"{path} is a directory; an output that is one must end in '/'")
                self._clear(path)

    def prepare(self, is_speculative: bool = False) -> None:
        """Make way, which a speculative attempt does only once it has won, and make the folders to write in."""
        if not is_speculative:
            self.make_way()
        if self.is_staged and "checkpoint" in self._policy:
            make_folders(os.path.dirname(self._policy["checkpoint"]))
        for declared, path, written in zip(self._declared, self._paths, self.written):
            folder = os.path.dirname(written) if declared == path else written
            try:
                make_folders(folder)
            except (FileExistsError, NotADirectoryError):
                raise OutputError(f"the folder {folder} cannot be made for {path}: a file is in its way") from None
        if (self.is_staged or "wants_side_files" in self._policy) and not self.is_atomic:
            from pwflow.remote.files.side_files import SideFiles

            self._side_files = SideFiles(self._paths, self.is_staged)

    def _clear(self, path: str) -> None:
        partial_outputs = self._policy.get("partial_outputs", {})
        with suppress(FileNotFoundError):  # it was there only in this host's cache
            if path in partial_outputs and not ((before := partial_outputs[path]) and stamps.is_visible(path, *before)):
                # Most likely half a file, but the user may have put a good one there since.
                self.kept.append(put_away_failed(path, path, replace=False))
            else:
                self._keep_unless_ours(path)

    def _keep_unless_ours(self, path: str) -> None:
        """Set the file aside. If an earlier success made it, `drop_old_copies` will remove it."""
        is_ours = path in self._ours and is_as_made(path, self._ours[path])
        copy = aside.set_aside(path)
        if not is_ours:
            self.kept.append(copy)

    def verify(self) -> None:
        """Raises OutputError unless the action has made each output as it was declared."""
        for declared, path, written in zip(self._declared, self._paths, self.written):
            if self.is_atomic and os.path.islink(written) and not os.path.exists(written):
                target = os.path.join(os.path.dirname(path), _published_target(written, self._policy["private"]))
                if os.path.exists(target) if declared == path else os.path.isdir(target):
                    continue  # it leads there once it is published
            if os.path.isdir(written):
                if declared == path and not os.path.islink(written):
                    raise OutputError(f"it made a directory of {path}; an output that is one must end in '/'")
            elif declared != path or not os.path.exists(written):
                what = "a link to nothing" if os.path.islink(written) else "missing"
                if path.startswith(OUTSIDE + "/"):
                    what += "; with staged storage, write {output} for a path outside the project"
                raise MissingOutput(f"it ended with status 0, but its output {declared} is {what}")

    def accept(self) -> OutputReport:
        """Publish the outputs, drop the copies that they replace, and return their stamps."""
        plain = None if self.is_atomic or self._has_directory else self._report_plain_files()
        if plain is None:
            self.verify()
        side_files = self._publish() if self.is_atomic else []
        if self._has_directory:
            for declared in set(self._declared).difference(self._paths):
                aside.share_inner_folders(declared.rstrip("/"))
        if plain is None and self.is_staged:
            for path in filter(os.path.islink, self._paths):
                _replace_link(path)
        result = plain or {"stamps": [self._stamp(path) for path in self._paths]}
        if side_files:
            result["side"] = {
                self._for_master(path): self._stamp(path) for path in filter(self._can_travel, side_files)
            }
        if self._side_files and (beside := self._side_files.changed(self._hash_limit)):
            result["beside"] = {self._for_master(path): beside[path] for path in filter(self._can_travel, beside)}
        if "usual_readers" in self._policy:
            made = zip(self._paths, result["stamps"])
            result["digests"] = [seen[2] or (stamp(path, seen[0]) or seen)[2] for path, seen in made]
            result["modes"] = [stamps.odd_modes(path, self._policy["usual_readers"]) for path in self._paths]
        if self._sources and has_lost_source(self._sources):
            result["took_source"] = True
        self.drop_old_copies(side_files)
        if not (plain and all(plain["evidence"])):
            result["evidence"] = [stamps.evidence_of(path, self._hash_limit) for path in self._paths]
        return result

    def _can_travel(self, side_file: str) -> bool:
        if self.is_staged and os.path.islink(side_file) and os.path.isfile(side_file):
            _replace_link(side_file)
        return not (self.is_staged and os.path.islink(side_file))

    def _for_master(self, side_file: str) -> str:
        """Its path on the master, where a folder outside the project has another name than in a work folder."""
        folders = {
            os.path.dirname(own): os.path.dirname(its.rstrip("/")) for own, its in zip(self._paths, self._on_master)
        }
        folder, name = os.path.split(side_file)
        return os.path.join(folders.get(folder, folder), name)

    def needing_sync(self, result: OutputReport) -> list[str]:
        """The accepted files that have no digest, since nothing could show their loss in a power cut."""
        made = [*zip(self._paths, result["stamps"]), *result.get("side", {}).items()]
        return [] if self.is_staged else [path for path, (_, _, content, _) in made if not content]

    def drop_old_copies(self, side_files: Sequence[str]) -> None:
        """Remove the replaced outputs and the last failure's copies. One that cannot be removed does no harm."""
        for path, made in self._ours.items():
            if path in self._paths or path in side_files:
                with suppress(OSError):
                    self._drop_old_copy(path, made)
        for path in filter(self._has_own_failed_copy, self._failed_copies):
            with suppress(OSError):
                _drop(copy_name(path, FAILED), path)

    def _drop_old_copy(self, path: str, made: Sequence[Any]) -> None:
        copies = list(takewhile(os.path.lexists, numbered(copy_name(path, OLD))))
        is_ours = copies and copies[-1] not in self.kept and is_as_made(copies[-1], made)
        _drop(copies[-1] if is_ours else None, path)

    def _has_own_failed_copy(self, path: str) -> bool:
        mark = self._failed_copies.get(path)
        return bool(mark) and mark == mark_of_failed_copy(path, self._hash_limit)

    def _report_plain_files(self) -> OutputReport | None:
        """The stamps, and the evidence of small files, from one `lstat` each. None if any is not a regular file."""
        report: OutputReport = {"stamps": [], "evidence": []}
        for path in self._paths:
            try:
                status = os.lstat(path)
                if CACHES_STAT[status.st_dev]:
                    status = revalidated(path, status)
            except OSError:
                return None
            if not S_ISREG(status.st_mode):
                return None
            is_small = status.st_size <= self._hash_limit
            content = stamps.content_digest(path, status.st_size) if is_small else ""
            report["stamps"].append((status.st_size, status.st_mtime_ns, content, ""))
            report["evidence"].append(str(status.st_ctime_ns) if is_small else "")
        return report

    def _publish(self) -> list[str]:
        """Move all that an atomic attempt wrote into place. Returns the side files."""
        moves = {}
        for folder in self._private_folders:
            _adjust_links(folder)
            for name in sorted(os.listdir(folder)):
                moves[os.path.join(os.path.dirname(folder), name)] = os.path.join(folder, name)
        side_files = [path for path in moves if path not in self._paths]
        for path in side_files + self._paths:  # an output that is there promises that its side files are too
            if os.path.lexists(path):
                self._keep_unless_ours(path)
            os.rename(moves[path], path)
        for folder in self._private_folders:
            os.rmdir(folder)
        return [path for path in side_files if os.path.exists(path)]

    def _stamp(self, path: str) -> OutputStamp:
        found = stamp(path, self._hash_limit)
        if found is None:
            raise OutputError(f"its output {path} vanished")
        return (*found, link_target(path))

    def discard(self, private: str) -> None:
        """Remove a losing attempt's private folders. One that is being killed may still write, and removes them too."""
        took_source = has_lost_source(self._sources)
        for folder in {os.path.dirname(private_path(path, private)) for path in self._paths}:
            with suppress(OSError):
                if took_source and os.listdir(folder):
                    self.kept.append(aside.keep_private_folder(folder, self._paths[0]))
                remove(folder)

    def take_over(self, privates: list[str]) -> None:
        """For the speculative attempt that has won: discard what the others wrote, and make way."""
        for private in privates:
            if private != self._policy["private"]:
                self.discard(private)
        self.make_way()

    def reject(self) -> OutputReport:
        """Put away what was written. If a source is gone, it may be among that, so nothing is removed, now or later."""
        if self._side_files:
            self._side_files.close()
        if self._failed_target == "leave":
            return {"cleared": True}
        took_source = has_lost_source(self._sources)
        for path, written in zip(self._paths, self.written):
            if self._failed_target == "delete" and not took_source:
                remove(written)
            is_written = os.path.lexists(written)
            copy = put_away_failed(written, path, replace=self._has_own_failed_copy(path))
            if took_source and is_written:
                self.kept.append(copy)
        for folder in self._private_folders:
            if took_source and os.path.isdir(folder) and os.listdir(folder):
                self.kept.append(aside.keep_private_folder(folder, self._paths[0]))
            remove(folder)
        marks = ["" if took_source else mark_of_failed_copy(path, self._hash_limit) for path in self._paths]
        return {"cleared": True, "failed_copies": marks} if any(marks) else {"cleared": True}


def mark_of_failed_copy(path: str, hash_limit: int) -> str:
    """Text that changes when someone alters or replaces the output's failed copy. Empty if there is no copy."""
    copy = copy_name(path, FAILED)
    try:
        seen = link_target(copy) or stamp(copy, hash_limit)
    except OSError:
        return ""
    return digest(str(seen)) if seen else ""


def _drop(copy: str | None, output: str) -> None:
    """Remove a copy of an output, under a hidden name: half a directory would pass for one that the user has altered.

    What could not be removed before, as when a file in it was open on NFS, is tried again.
    """
    dropped = os.path.join(os.path.dirname(output), f".pwflow-dropped-{digest(output)}")
    names = list(takewhile(os.path.lexists, numbered(dropped)))
    if copy:
        names.append(aside.free_name(dropped))
        os.rename(copy, names[-1])
    for name in reversed(names):
        with suppress(OSError):
            remove(name)


def sync_outputs(outputs: list[str]) -> None:
    files = []
    for path in filterfalse(os.path.islink, outputs):
        if os.path.isdir(path):
            files += [f"{path}/{name}" for name, status in stamps.walk(path) if status]
        else:
            files.append(path)
    aside.sync_paths(aside.fewest_paths(files))


def _replace_link(path: str) -> None:
    """Replace a link by the file that it names, since on another machine it could lead nowhere."""
    import shutil

    target = os.path.realpath(path)
    if not os.path.isfile(target):
        raise OutputError(f"its output {path} is a link to a directory, which staged storage cannot send; copy it")
    os.unlink(path)
    shutil.copy2(target, path)


def links_in(path: str) -> Iterator[str]:
    """`path` if it is a link, and otherwise the links at any depth under it."""
    if os.path.islink(path):
        yield path
    elif os.path.isdir(path):
        with os.scandir(path) as listing:
            entries = [entry.path for entry in listing if entry.is_symlink() or entry.is_dir()]
        for entry in entries:
            yield from links_in(entry)


def _published_target(link: str, private: str) -> str:
    """What a link in an atomic attempt's folder has to say once the folders named `private` are out of all paths."""
    target = os.readlink(link)
    if os.path.isabs(target):
        return _without(private, target)
    folder = os.path.realpath(os.path.dirname(link))
    # A target that leads nowhere from here was written for the link's final place.
    if private not in target.split("/") and not os.path.lexists(os.path.join(folder, target)):
        return target
    steps = target.split("/")
    start = folder
    while steps and steps[0] in (".", ".."):  # a later `..` may follow a link, so it stays as it is
        start = os.path.normpath(os.path.join(start, steps.pop(0)))
    if private in start.split("/") and private not in steps:  # both ends move together
        return target
    way = os.path.relpath(_without(private, start), _without(private, folder))
    rest = [step for step in steps if step != private]
    return "/".join(rest if way == "." and rest else [way, *rest])


def _adjust_links(folder: str) -> None:
    """Prepare the links in a private folder for the move of its content into the folder above."""
    for link in links_in(folder):
        target = _published_target(link, os.path.basename(folder))
        if target != os.readlink(link):
            holder = os.path.dirname(link)
            is_read_only, mode = not os.access(holder, os.W_OK), os.stat(holder).st_mode
            if is_read_only:
                os.chmod(holder, 0o700)
            os.unlink(link)
            os.symlink(target, link)
            if is_read_only:
                os.chmod(holder, mode)


def _without(private: str, path: str) -> str:
    return "/".join(step for step in path.split("/") if step != private)
