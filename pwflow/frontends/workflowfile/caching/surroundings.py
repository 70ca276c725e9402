"""Finds what a task may use besides the files that rerun it: files outside the project, and those behind its leads.

A *lead* is a word that may stand for files without naming one: a folder, the start of names as in `-x index/genome`,
or a name with a computed part, which becomes a glob. None of this reruns a task. But a new project would read these
files as they are now, so it must not get what was made from others. A guess too many only costs a hit.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from typing import NamedTuple

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import INPUT, LEAD, WRITTEN_IN, ProjectFiles, language_of_suffix
from pwflow.frontends.workflowfile.discovery.scanner import References, text_of
from pwflow.frontends.workflowfile.freshness.mentions import Mentions
from pwflow.frontends.workflowfile.freshness.writes import NAMED_LIKE_LOG
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task, upstream
from pwflow.frontends.workflowfile.python.source import Sources
from pwflow.model.paths import addresses, key_of, parents_of
from pwflow.remote.finding import is_set_aside, starting_with

_OF_THE_KERNEL = re.compile(r"/(proc|sys|dev)(?!/shm/)(/|$)")
is_system_path = re.compile(r"/(proc|sys|dev(?!/shm/)|etc|s?bin|lib\w*|usr(?!/local/|/share/doc/))(/|$)").match
_FINDS_HOME = re.compile(r"\.home\(\)|expanduser\(")
_INPUTS_FOLDER = re.compile(r"dirname\W+\{input")
_IS_PATTERN = re.compile(r"[*?[]").search
_STARTS_A_PATH = re.compile(r"(/[\w.-]+|~|\.\.?)/.").match
_WORD = re.compile(r"[\w~./+@%-]+")
# Programs open these in place of their input's extension, unasked. So they do any file that extends its name.
_COMPANIONS = ".bai .crai .dict .bim .fam .dbf .shx .prj .hdr".split()
_NO_CONTENT = ".pwflow", ".git", "__pycache__"
_MOST_FILES, _MOST_WALKED, _LONGEST_LIST = 1000, 10_000, 1 << 16


class _AllFiles(ProjectFiles):
    """Gives outside paths a key too. They are not searched, and scripts there are not followed."""

    notes_circumstances = True

    def key(self, path: str, folder: str) -> str | None:
        key = key_of(path if path.startswith("~/") else os.path.join(folder, path), self.root)
        return super().key(path, folder) or (key if key.startswith("/") else None)

    def glob(self, pattern: str, folder: str) -> list[str]:
        return super().glob(pattern, folder) if super().key(pattern, folder) else []

    def folders_in(self, search_path: str, folder: str) -> list[str]:
        return [key for key in super().folders_in(search_path, folder) if not key.startswith("/")]


class Guess(NamedTuple):
    """The files behind a task's leads."""

    inside: list[str]
    outside: list[str]
    is_partial: bool
    """There are more than can be listed, so the result is right only for its own project."""


class Surroundings:
    """Folders are listed once in a pass. What tasks put there meanwhile is known from the plan."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self._plan = loaded.plan
        self._mentions = Mentions(loaded.plan, loaded.records, loaded.recipes, loaded.stat_cache.hash_limit, _AllFiles)
        self._sources = Sources()
        self._finds_home: dict[int, bool] = {}
        self._scratch = {"/", "/tmp", "/var/tmp", "/scratch", os.path.normpath(os.environ.get("TMPDIR") or "/")}
        self._listing = cache(_listing)
        self._names = cache(lambda folder: set(self._listing(folder)))
        self._loose_files = cache(self._find_loose_files)
        self._outputs_behind = cache(self._find_outputs)
        self._tasks_seen = 0

    def named(self, task: Task, commands: list[str | list[str]] | None = None) -> References:
        return self._mentions.of_commands(task, commands) if commands else self._mentions.of(task)

    def outside(self, task: Task, named: References) -> list[str]:
        """The absolute paths that the task may read undeclared, whether or not they exist."""
        mentions = self._mentions
        files = named.files.union(*named.lists) - named.written
        paths = {key for key in files if key.startswith("/") and not _OF_THE_KERNEL.match(key)}
        paths.difference_update(task.reads if paths else ())
        return [path for path in sorted(paths) if not (mentions.is_made(path) or mentions.is_untracked(task, path))]

    def tested(self, task: Task, named: References) -> list[str]:
        """The project's files of which the task asks whether they are there."""
        names = _with_inputs(task, named.circumstances).difference(task.reads, task.makes)
        return sorted(
            name
            for name in names
            if name[0] not in "/$" + LEAD + WRITTEN_IN and not self._mentions.is_untracked(task, name)
        )

    def circumstances(self, task: Task, named: References) -> str:
        """Text with who the user is, if the task asks, and whether each file that it tests for is there."""
        asked = sorted(name for name in named.circumstances if name[0] == "$")
        user = [
            os.environ.get(name[1:]) or os.getuid() for name in asked if not self._mentions.is_untracked(task, name)
        ]
        tested = self.tested(task, named)
        return ascii(
            [user, [(key, os.path.exists(key), os.path.isfile(key) and os.path.getsize(key) > 0) for key in tested]]
        )

    def unaccounted(self, task: Task, keys: Iterable[str], known: set[str]) -> set[str]:
        """The keys that count for the task, and neither are nor lie in one of `known`."""
        keys = (key for key in keys if known.isdisjoint([key, *parents_of(key)]) and not is_system_path(key))
        return {key for key in keys if not self._mentions.is_untracked(task, key)}

    def home(self, task: Task, named: References) -> str:
        """The home folder if the task names a path there."""
        home, run = os.path.expanduser("~/"), task.declaration.run
        if callable(run) and id(run) not in self._finds_home:
            self._finds_home[id(run)] = bool(_FINDS_HOME.search(text_of(run, self._sources)))
        is_named = self._finds_home.get(id(run)) or any(f"{p}/".startswith(home) for p in self.outside(task, named))
        return home if is_named else ""

    def guess(self, task: Task, named: References) -> Guess:
        """The files behind the leads in the task's text and in its inputs' names."""
        return self.behind(task, named, *self._leads(task, named))

    def behind(self, task: Task, named: References, leads: Iterable[Sequence[str]], is_partial: bool = False) -> Guess:
        if self._tasks_seen < len(self._plan.tasks):
            self._tasks_seen = len(self._plan.tasks)
            self._outputs_behind.cache_clear()
        own = {*task.reads, *task.makes}
        found: set[str] = set()
        made_before: set[str] | None = None
        covered = frozenset(self._loaded.freshness.mentions.large_places(self._loaded.freshness.mentions.of(task)))
        for lead, joints in leads:
            if own.isdisjoint(parents_of(lead)) and not self._mentions.is_untracked(task, lead):
                loose = self._loose_files(lead, joints, covered)
                is_partial |= loose is None
                found.update(loose or ())
                # Of other tasks' outputs, a task can count only on those that are made before it.
                if not (outputs := self._outputs_behind(lead, joints)) <= own:
                    made_before = made_before or {key for dep in upstream([task]) for key in dep.makes}
                    found |= made_before & outputs
        found.difference_update(own, named.files, named.written, *named.lists)
        if len(found) > _MOST_FILES:
            return Guess([], [], True)
        keys = sorted(self.unaccounted(task, found, own))
        outside = [key for key in keys if key[0] == "/" and not self._plan.producers.get(key)]
        return Guess(sorted({*keys}.difference(outside)), outside, is_partial)

    def _leads(self, task: Task, named: References) -> tuple[set[tuple[str, str]], bool]:
        """Each lead with the characters by which a file's name may go on from it, and whether some are unknown."""
        words = {name[1:] for name in _with_inputs(task, named.circumstances) if name[0] == LEAD}
        words.update(pattern.partition("/**")[0] for pattern in named.globs if pattern[0] == "/")
        unknown = {word for word in words if "*" in word and not re.search(r"[^\W_]|\?", word)}
        words -= unknown
        reads = [key for key in task.reads if key not in addresses]
        folders = {os.path.dirname(key) for key in reads[:LONG_LIST]} - {""}
        # A computed start may be the folder of an input.
        words.update([f"{at}/{word.removeprefix('*/')}" for word in words if word[0] == "*" for at in folders])
        if isinstance(run := task.declaration.run, str) and _INPUTS_FOLDER.search(run):
            words |= folders
        leads = {(word, "/._" if named.is_opaque else "/") for word in words.difference(reads, task.makes)}
        is_partial = bool(unknown) and not (named.is_opaque or named.runs)
        if named.is_opaque:
            leads.update((key, ".") for key in reads)
            stems = {os.path.splitext(key)[0] for key in reads[:LONG_LIST]}
            leads.update((stem + ending, "") for stem in stems for ending in _COMPANIONS)
            # Scripts outside the project are not followed, and may import those beside them.
            scripts = (key for key in (*reads[:LONG_LIST], *named.files) if key[0] == "/" and language_of_suffix(key))
            leads.update((f"{glob.escape(os.path.dirname(key))}/*{os.path.splitext(key)[1]}", "") for key in scripts)
        return leads, is_partial

    def listed(self, task: Task, named: References) -> tuple[list[list[str]], bool]:
        """The leads in the lists and config files that a program has read, and whether more may follow."""
        if not (named.is_opaque or any(name[0] == LEAD and "*" in name for name in named.circumstances)):
            return [], False
        words: set[str] = set()
        is_cut = False
        for key in (*task.reads[:LONG_LIST], *sorted(named.files)[:LONG_LIST]):
            if not (language_of_suffix(key) or is_system_path(key)) and os.path.isfile(key):
                with open(key, "rb") as file:
                    data = file.read(_LONGEST_LIST)
                if not (b"\0" in data or data.startswith(b"#!")):
                    words |= self._paths_in(data, key)
                    rest = self._paths_in(data[-1000:], key) if len(data) == _LONGEST_LIST else ()
                    is_cut |= any(len(path) > 3 and os.path.isfile(path) for path in rest)
        leads = [[word, "/._" if "/" in word else "/"] for word in sorted(words.difference(task.reads, task.makes))]
        if len(leads) > _MOST_FILES:
            return [], True
        return [lead for lead in leads if any(self.behind(task, named, [lead]))], is_cut

    def _paths_in(self, data: bytes, file: str) -> set[str]:
        """They may start from the project's folder or from the file's."""
        words = set(_WORD.findall(os.fsdecode(data)))
        found = set(filter(_STARTS_A_PATH, words))
        for folder in {"", os.path.dirname(file)}:
            there = self._names(folder)
            found.update(os.path.join(folder, word) for word in words if word.partition("/")[0] in there)
        found.update(filter(self._is_output, words))
        return {key_of(path, self._plan.root) for path in found}

    def strays(self, task: Task, named: References, since: int) -> list[str]:
        """New files that a task may have written and no entry would hold: behind its leads, or where its text writes.

        The worker has looked in the folders of its outputs.
        """
        watched = {*map(os.path.dirname, task.makes), *task.makes, *task.reads, ".", ".."}
        found: list[str] = []
        for place in (name[1:] for name in named.circumstances if name[0] == WRITTEN_IN and name[1] not in "/*"):
            if not (place in watched or os.path.isfile(place) or os.path.dirname(place) in watched - {"", "."}):
                found += islice(glob.iglob(place if "*" in place else place + "/**/*", recursive=True), _MOST_WALKED)
        found = [*filter(os.path.isfile, found)]
        leads = [name[1:] for name in named.circumstances if name[0] == LEAD and name[1] != "/"]
        for lead in sorted(leads) if named.is_opaque else ():
            folder, name = os.path.split(lead)
            if lead in watched or _IS_PATTERN(lead):
                continue
            if os.path.isdir(lead):
                paths = (f"{at}/{each}" for at, _, names in os.walk(lead) for each in names)
                found += islice(paths, _MOST_FILES)
            elif folder and folder not in watched and _is_newer(folder, since):
                found += [f"{folder}/{each}" for each in starting_with(_listing(folder), name)]
        is_written = self._loaded.freshness.undeclared.is_written
        new = [path for path in found if not any(map(self._is_output, [path, *parents_of(path)]))]
        new = [path for path in new if _is_newer(path, since) and not re.search(NAMED_LIKE_LOG + r"|/\.pwflow", path)]
        return sorted(self.unaccounted(task, (path for path in new if not is_written(path)), {*task.reads}))

    def _find_outputs(self, lead: str, joints: str) -> frozenset[str]:
        """The plan's outputs that a lead stands for, or lies in."""
        if _IS_PATTERN(lead):
            fixed = self._plan.outputs_like(re.split(r"[*?[]", lead)[0])
            keys = [key for key in fixed if fnmatchcase(key, lead) or fnmatchcase(key, lead + "/*")]
        else:
            keys = [key for joint in joints for key in self._plan.outputs_like(lead + joint)]
        return frozenset([*keys, *filter(self._is_output, [lead, *parents_of(lead)])])

    def _is_output(self, key: str) -> bool:
        producer = self._plan.producers.get(key)
        return producer is not None and producer.role is FILE

    def _find_loose_files(self, lead: str, joints: str, covered: frozenset[str]) -> list[str] | None:
        """The files behind a lead that no task of this run makes or writes. None if there are too many to look at.

        The folders that are `covered` count by their content anyway.
        """
        folder, name = os.path.split(lead)
        fixed = os.path.dirname(re.split(r"[*?[]", lead)[0]) if _IS_PATTERN(lead) else lead
        if fixed in self._scratch or is_system_path(lead) or not lead.strip("./"):
            return []
        if _IS_PATTERN(lead):
            pending = list(islice(glob.iglob(lead), _MOST_WALKED + 1))
        else:
            names = self._listing(folder)
            longer = [each for joint in joints.strip("/") for each in starting_with(names, name + joint)]
            pending = [lead] * (joints != ".") + [os.path.join(folder, each) for each in longer]
        found, is_written = [], self._loaded.freshness.undeclared.is_written
        for path in pending:  # the list grows meanwhile
            if len(pending) > _MOST_WALKED:
                return None
            if path in covered or any(map(self._is_output, [path, *parents_of(path)])):
                continue
            if os.path.isdir(path):
                pending += [f"{path}/{each}" for each in self._listing(path)]
            elif os.path.isfile(path) and not is_written(path):
                found.append(path)
        return found


def _listing(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return []
    return [name for name in names if not (name.startswith(_NO_CONTENT) or is_set_aside(name))]


def _is_newer(path: str, since: int) -> bool:
    try:
        return os.stat(path).st_mtime_ns > since
    except OSError:
        return False


def _with_inputs(task: Task, names: Iterable[str]) -> set[str]:
    """Fills in names such as {input}.bai."""
    inputs = task.reads[: len(task.input)]
    return {name.replace(INPUT, path) for name in names for path in (inputs if INPUT in name else [""])}
