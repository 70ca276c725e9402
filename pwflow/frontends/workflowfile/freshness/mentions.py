"""Which files and variables tasks name without declaring them.

To what `TaskText` finds, this adds what the scripts and config files among the inputs name, and the files behind globs,
computed names and folders. What is found holds for one pass of a run.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial

from pwflow.frontends.workflowfile.commands.filling import fill_text, filled_env
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, CallSite, fill
from pwflow.frontends.workflowfile.discovery.process import (
    INPUT,
    OUTPUT,
    Invocation,
    ProjectFiles,
    has_stand_in,
    may_be_script,
)
from pwflow.frontends.workflowfile.discovery.scanner import NOTHING, Keys, References, Scanner
from pwflow.frontends.workflowfile.freshness.completions import Completions, Word, is_in
from pwflow.frontends.workflowfile.freshness.listed import ListedFiles
from pwflow.frontends.workflowfile.freshness.places import Places
from pwflow.frontends.workflowfile.freshness.project_modules import ProjectModules
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.task_text import TaskText, strings_in
from pwflow.frontends.workflowfile.freshness.writes import UndeclaredWrites
from pwflow.frontends.workflowfile.planning.lists import PerList, pieces_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of, parents_of
from pwflow.state.records import Records

_NAMES_OUTPUT = re.compile(r"[{.]output\b")
_FEW, _MOST_PAIRS = 100, 100_000
"""A guess of over `_FEW` files goes into `References.lists` if its tasks times its files exceed `_MOST_PAIRS`."""


class Mentions:
    """What the text of each task names."""

    def __init__(
        self, plan: Plan, records: Records, recipes: Recipes, hash_limit: int, disk: type[ProjectFiles] = ProjectFiles
    ) -> None:
        self._records = records
        self._plan = plan
        self._recipes = recipes
        self.scanner = Scanner(plan.root, self.output_at, disk)
        self.modules = ProjectModules(plan.root, recipes)
        self._text = TaskText(plan.root, recipes, self.scanner, self._is_there, self._join)
        self.plain_rules = self._text.plain_rules
        self._long_lists: PerList[References | None] = PerList()
        self.places = Places(plan, records, hash_limit, self.scanner.disk, self.may_be_made)
        self.writes = UndeclaredWrites(plan, records, self.places, lambda task: self.of(task).written)
        self._completions = Completions(plan, self.places, self._is_there, self.is_made)
        self.listed = ListedFiles(plan, self.scanner.disk, self)
        self._of_sheets: dict[tuple[Keys, CallSite], Keys] = {}
        self.places_of: dict[Keys, Keys] = {}
        """For a list that covers the other rows of a long sample sheet, the places that those rows name."""
        self._long_large: PerList[list[str]] = PerList()
        self._left_out: tuple[Task | None, set[str]] = None, set()
        """For the task that was asked about last, the paths that it does not track."""
        self.links: dict[str, set[str]] = {}
        """For an output, the other paths by which tasks name it."""
        self.changes_status = False
        """Whether a task of this run sets modes or makes hard links, either of which moves a file's ctime."""
        self.comes_before: dict[str | Keys, set[str]] = {}
        """For a task or a list, the tasks that name its outputs but cannot read them, since it depends on them."""

    def of(self, task: Task) -> References:
        named, is_action = self.in_own_text(task), callable(task.declaration.run)
        if named.is_opaque or named.opens_unknown:
            named = self._with_listed(task, named, is_action)
        return self._with_guesses(task, named, self.outputs_fitting(task, named.globs), False) if named.globs else named

    def outputs_fitting(self, task: Task | None, patterns: Iterable[str]) -> set[Keys]:
        """The planned outputs that these globs give, except those of the task's own line of the workflow."""
        site, planned = task and task.declaration.site, map(self.places.planned, patterns)
        return {keys for by_line in planned for line, keys in by_line.items() if line is not site}

    def in_own_text(self, task: Task) -> References:
        named = self._text.names(task)
        runs = named.runs
        if beside := [key for key in named.files if INPUT in key]:  # such as {input}.bai
            filled = {key.replace(INPUT, path) for key in beside for path in task.reads[: len(task.input)]}
            filled = filled if len(task.input) <= LONG_LIST else set(filter(self._is_there, filled))
            named = named._replace(files=named.files.difference(beside).union(filled))
        for piece in pieces_of(task.reads):
            if scripts := self._long_lists.get(piece, partial(self._in_scripts, runs), runs):
                named = self._join([named, scripts])
        if beside := [pattern for pattern in named.globs if INPUT in pattern]:
            inputs = [*map(glob.escape, task.reads[: min(len(task.input), LONG_LIST)])]
            filled = {pattern.replace(INPUT, path) for pattern in beside for path in inputs}
            named = named._replace(globs=named.globs.difference(beside).union(filled))
        if named.pieces:
            named = self._with_guesses(task, named, self._completions.named_after_inputs(task, named.pieces))
        if named.computed or named.given:
            named = self._completed(task, named, bool(_NAMES_OUTPUT.search(self.code_of(task))))
        if named.guessed:  # a folder that holds the task's outputs, or only what tasks write, is there to write in
            own = {folder for key in task.makes for folder in (key, *parents_of(key))}
            filled = {each for at, each in named.guessed if each and (at in own or self.places.is_for_outputs(at))}
            named = named._replace(globs=named.globs - filled)
        return named

    def _completed(self, task: Task, named: References, names_output: bool) -> References:
        if named.computed:
            params = strings_in(self._recipes.params(task)) if task.declaration.properties.params else ()
            guesses, open_ended = self._completions.of(task, [*params], named)
            named = self._with_guesses(task, named._replace(gathered=named.gathered | open_ended), guesses)
        return self._with_given(task, named, names_output) if named.given else named

    def _with_given(self, task: Task, named: References, names_output: bool) -> References:
        """Add the files in the folders, or with the starts of names, that the task passes on."""
        given, guesses, wildcards = set(), set[Keys](), task.wildcards or {}
        sure, first_words = (self._text.filled(places, wildcards) for places in (named.sure_places, named.first_words))
        is_one_of_many = task.has_wildcards or self._plan.count_of_line(task) > 1
        for place in self._text.filled(named.given, wildcards):
            if place in task.reads or place in task.makes or self.is_untracked(task, place):
                continue
            if place == ".":  # a task that is one of many is taken to work in the top folder, not to read it all
                named = named if is_one_of_many else named._replace(globs=named.globs | {"**", "**/.*"})
                continue
            # A place that is named twice, as in `multiqc qc -o qc`, is not only the one to write in.
            is_destination = not (names_output or place in named.written)
            if any(is_in(place, key) for key in task.makes):
                if not self._completions.may_read_beside_outputs(task, place, is_destination):
                    continue
            else:
                is_destination = False
            given.add(place)
            kind = Word.PATH
            if is_one_of_many and not ("/" in place or place in sure):
                kind = Word.SUBCOMMAND if place in first_words else Word.LABEL
            guesses.update(self._completions.given(task, place, kind, is_destination))
        named = named._replace(given=frozenset(given), gathered=named.gathered | given)
        return self._with_guesses(task, named, guesses, follow=False)

    def visited(self, named: References) -> Keys:
        """The places in which a task may write, with the missing paths in its config files."""
        handed = (place for place, _ in named.guessed if not has_stand_in(place))
        return named.gathered.union(named.files & self.listed.missing, handed)

    def has_hidden_results(self, task: Task) -> bool:
        """Whether a task may pass on more than its outputs show, so that its readers have to run whenever it has.

        That is so if it fills a place, and in a chain of tasks that may each read the outputs of all before them.
        """
        named, site = self.of(task), task.declaration.site
        is_in_chain = bool(named.globs or named.gathered) and any(dep.declaration.site is site for dep in task.deps)
        return is_in_chain or any(self.places.contents(place).is_filled for place in self.visited(named))

    def reads_hidden_results(self, task: Task) -> bool:
        """Whether a task shares a place, in which tasks have left files, with one of those that it waits for."""
        own = self.visited(self.of(task))
        deps = task.file_deps() if own else ()
        return any(self.places.is_filled(place) for dep in deps for place in own & self.visited(self.of(dep)))

    def reads_generated_text(self, task: Task) -> bool:
        """Whether another task has made a script or a config file of this one's."""
        made = filter(self._plan.producers.get, (*task.reads[:LONG_LIST], *self.of(task).files))
        return any(
            self.listed.names_files(key) or (may_be_script(key) and self.scanner.disk.language(key)) for key in made
        )

    def large_places(self, named: References) -> list[str]:
        """Those of a task's places that have too many files to list."""
        sheets = (self.places_of[keys] for keys in self.places_of.keys() & named.lists)
        found = (self._long_large.get(places, self._large_among) for places in sheets)
        return sorted({*self._large_among(named.gathered)}.union(*found))

    def _large_among(self, places: Iterable[str]) -> list[str]:
        return [place for place in places if self.places.contents(place).large]

    def stamps(self, named: References) -> list[str]:
        return [self.places.contents(place).stamp for place in self.large_places(named)]

    def _with_listed(self, task: Task, named: References, is_observed: bool) -> References:
        if not (listed := self.listed.of(task, named, is_observed)):
            return named
        lists = listed.of_other_samples | {self._in_sheet(task, places) for places in listed.sheets}
        others = self._completed(task, listed.others._replace(lists=frozenset(lists)), False)
        return self._with_guesses(task, self._join([named, others]) if any(others) else named, listed.guesses)

    def _in_sheet(self, task: Task, places: Keys) -> Keys:
        """The files in the places of all rows of a sheet, found once for the tasks of a line."""
        key = places, task.declaration.site
        if key not in self._of_sheets:
            found = (keys for place in places for keys in self._completions.in_place(task, place))
            self._of_sheets[key] = keys = frozenset[str]().union(*found)
            self.places_of[keys] = places
        return self._of_sheets[key]

    def end_pass(self) -> None:
        self.places.end_pass()
        self._of_sheets.clear()

    def _with_guesses(self, task: Task, named: References, guesses: set[Keys], follow: bool = True) -> References:
        """Add files that the task may read, and with `follow` what the scripts among them name in turn."""
        found = (self._long_lists.get(keys, partial(self._in_scripts, ())) for keys in guesses if follow)
        if scripts := [*filter(None, found)]:
            named = self._join([named, *scripts])
        shared = {keys for keys in guesses if self._is_costly(task, keys)}
        return named._replace(files=named.files.union(*guesses - shared), lists=named.lists | shared)

    def _is_costly(self, task: Task, keys: Keys) -> bool:
        """Whether it would take long to look at these files around each attempt of the tasks of this one's line."""
        return len(keys) > _FEW and (tasks := self._plan.count_of_line(task)) > 1 and tasks * len(keys) > _MOST_PAIRS

    def code_of(self, task: Task) -> str:
        return self._text.code_of(task)

    def _in_scripts(self, runs: Iterable[Invocation], keys: Iterable[str]) -> References | None:
        found = [script for key in keys if any(script := self.scanner.script(key, runs))]
        return self._join(found) if found else None

    def _is_there(self, key: str) -> bool:
        return os.path.lexists(key) or self.is_made(key) or bool(self.writes.writers_of(key))

    def of_commands(self, task: Task, commands: list[str | list[str]]) -> References:
        """What a Python action names, together with the commands that it has run."""
        env = filled_env(task)
        found = self._join([self.scanner.command(command, env) for command in commands])
        found = self._with_given(task, found, False) if found.given else found
        may_read_list = found.is_opaque or found.opens_unknown
        return self._join([self.of(task), self._with_listed(task, found, False) if may_read_list else found])

    def forget(self, key: str) -> None:
        """Call when a file has been made or edited. If it is a script, it may name other files now."""
        self.listed.forget(key)
        if self.scanner.forget(key):
            self._text.forget()
            self._long_lists.clear()

    def _join(self, parts: list[References]) -> References:
        """Unite what several texts name, without the stand-ins, and note what they write."""
        parts = [part for part in parts if any(part)]
        if not parts:
            return NOTHING
        files, written, variables, globs, changes_status, runs, appended, *rest = zip(*parts, strict=True)
        is_opaque, appends_unseen, opens_unknown, circumstances, *others = rest
        joint = References(
            frozenset(key for keys in files for key in keys if key != INPUT and OUTPUT not in key),
            frozenset(key for keys in written for key in keys if key == INPUT or not (INPUT in key or OUTPUT in key)),
            frozenset().union(*variables),
            frozenset(key for keys in globs for key in keys if OUTPUT not in key),
            any(changes_status),
            frozenset().union(*runs),
            frozenset(key for keys in appended for key in keys if INPUT not in key and OUTPUT not in key),
            any(is_opaque),
            any(appends_unseen),
            any(opens_unknown),
            frozenset(name for names in circumstances for name in names if name != INPUT and OUTPUT not in name),
            *[frozenset().union(*sets) for sets in others],
        )
        self.writes.expected |= joint.written
        self.writes.logs |= joint.appended
        self.changes_status |= joint.changes_status
        return joint if any(joint) else NOTHING

    def is_untracked(self, task: Task, name: str) -> bool:
        """`name` is a key, or a variable with its `$`. A file in `after`, and the task's checkpoint, never count."""
        properties = task.declaration.properties
        if name.startswith("$"):
            entries = [entry[1:].strip("{}") for entry in properties.untracked if entry[:1] == "$"]
            return any(fnmatchcase(name[1:], entry) for entry in entries)
        if not (properties.untracked or properties.after or properties.checkpoint):
            return False
        if self._left_out[0] is not task:
            after = fill(properties.after, None, task.wildcards)[0] if task.wildcards else properties.after
            own = [fill_text(text, task.wildcards) for text in (*properties.untracked, properties.checkpoint) if text]
            paths = [os.path.expanduser(path) for path in (*own, *after) if isinstance(path, str)]
            self._left_out = task, {key_of(path, self._plan.root) for path in paths}
        if not self._left_out[1].isdisjoint([name, ".", *parents_of(name)]):
            return True
        return any(fnmatchcase(name, key_of(entry, self._plan.root)) for entry in properties.untracked if entry)

    def output_at(self, key: str) -> str | None:
        """The output that a path is, or leads to through links."""
        if self.is_made(key):
            return key
        if output := next(filter(self.is_made, self._plan.locations.chain(key)), None):
            self.links.setdefault(output, set()).add(key)
        return output

    def is_for_outputs(self, place: str) -> bool:
        return self.places.is_for_outputs(place)

    def has_record(self, key: str) -> bool:
        return self._records.knows(key)

    def may_be_made(self, key: str) -> bool:
        """`is_made`, or made before by a task that a `later` may yet declare."""
        return self.is_made(key) or (bool(self._plan.unexpanded) and self._records.knows(key))

    def is_made(self, key: str) -> bool:
        """Whether a task that is declared, planned or on record makes this file or log, or a directory above it."""
        registry, producers = self._plan.registry, self._plan.producers
        paths = [key, *parents_of(key)] if registry.has_directories else [key]
        if (registry.logs or registry.rule_logs) and producers.get(key, key) is not None:
            paths += registry.outputs_with_log(key)
        return any(
            path in registry.files
            or producers.get(path)
            or (self._records.knows(path) and registry.rules.matches(path))
            for path in paths
        )
