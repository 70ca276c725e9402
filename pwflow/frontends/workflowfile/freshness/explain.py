"""Says in words how a task differs from its record, once the digest test has failed. It writes no record."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from itertools import chain, filterfalse, islice
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.stat_cache import (
    TO_BE_MADE,
    StatCache,
    dependable_ctime,
    is_as_in_format_1,
)
from pwflow.frontends.workflowfile.freshness.undeclared import Undeclared
from pwflow.frontends.workflowfile.planning.lists import PerList, join, pieces_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import OPTIONAL, UNLISTED, Task, upstream
from pwflow.model.paths import parents_of, show_name, show_some
from pwflow.remote.files.stamps import last_written, link_target, stamp, times_of, walk
from pwflow.state.records import DISTURBED, Label, Output, Records, Success

if TYPE_CHECKING:
    from pwflow.remote.files.stamps import Times

_WILL_BE_REMADE = "will be remade"
_UNFINISHED = "its last attempt did not finish"
_MOST_NAMED = 4

_SHOWN_AS = {Label.ORDER + Label.TEXT: ""}
"""The text that messages have for the start of a label. A label that is not here is shown as it is stored."""

InputChanges = tuple[list[str], list[str]]
"""The reasons to run, and the files whose content is not what the task read."""


class Differences:
    """What one comparison of a task with its record has found."""

    def __init__(self, record: Success | None, stamps: dict[str, Times | None]) -> None:
        self.record = record
        self.stamps = stamps
        self.missing = [key for key, seen in stamps.items() if seen is None]
        self.unaltered: dict[str, Output] = {}
        """The outputs that hold what the task wrote, each as it should be recorded now."""
        self.reasons: list[str] = []
        """Empty if the task need not run."""
        self.changed: list[str] = []
        """The inputs and outputs that no longer hold what the task read or wrote."""
        self.removed: Sequence[str] = ()
        """The inputs that it no longer has, unless it is forced."""
        self.is_usable = True
        """False if the task is forced, did not finish, or lacks an output."""
        self.recipe_only = False
        """True if the only changes are to its recipe or to what it names undeclared, or inputs that will be remade."""
        self.inputs_only = False
        """True if its declared inputs differ, while its outputs exist, its recipe is the same and it is not forced."""

    @property
    def was_cut_short(self) -> bool:
        """Whether nothing has changed since a success, but a later attempt did not finish."""
        return self.record is not None and self.reasons == [_UNFINISHED]


class _ListChanges(NamedTuple):
    """How a list of inputs differs from its record."""

    changed: Sequence[str]
    added: Sequence[str]
    removed: Sequence[str]
    coming: Sequence[str]
    gained: int
    """How much longer it is."""
    is_other_list: bool


class Explainer:
    """Compares flattened file tasks with their records, as one stat cache sees the files."""

    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        stat_cache: StatCache,
        undeclared: Undeclared,
        remade: Container[Task],
        revived: Container[Task],
        altered_at: dict[str, int],
    ) -> None:
        """The last three are those of `Freshness`. Outputs that are found altered are added to `altered_at`."""
        self._plan = plan
        self._records = records
        self._recipes = recipes
        self._stat_cache = stat_cache
        self._undeclared = undeclared
        self._remade = remade
        self._revived = revived
        self._altered_at = altered_at
        self._long_lists: PerList[_ListChanges] = PerList()
        self._telling: PerList[Sequence[str]] = PerList()

    def compare(self, task: Task, stamps: list[Times | None] | None, forced: str | None) -> Differences:
        """`stamps` are those of the outputs, if they are known already. `forced` is a reason that the user gave."""
        is_unfinished = self._records.unfinished(task.makes) is not None
        found = self.look_at_outputs(task, stamps, trusts_them=not is_unfinished)
        reasons, record = found.reasons, found.record
        if forced:
            reasons.append(forced)
        if is_unfinished:
            reasons.append(_UNFINISHED)
        elif (missing := [key for key in found.missing if key not in task.temps]) and not self._records.is_left(
            task.name
        ):
            reasons.append(self.missing_reason(task, missing))
        found.is_usable = not reasons
        if record is None:
            found.reasons = reasons or self._against_mtimes(task, found)
            return found
        if [output.path for output in record.outputs] != list(task.makes):
            reasons.append("its list of outputs changed")
        elif not is_unfinished and (altered := self._altered_outputs(record, found)):
            reasons.append(f"its output {show_some(altered)} was altered")
            found.changed += altered
        of_inputs, inputs, removed = self._in_inputs(task, record)
        found.removed = () if forced else removed
        if not of_inputs:
            of_inputs, inputs = self._read_while_altered(task, record)
        of_undeclared, undeclared, variables = self._in_undeclared(task, record, not found.missing, inputs)
        of_recipe = [f"{name} changed" for name in (*self._in_recipe(task, record, bool(of_inputs)), *variables)]
        reasons += of_inputs + of_undeclared + of_recipe
        found.changed += inputs + undeclared
        found.inputs_only = bool(of_inputs) and not (found.missing or of_recipe or forced)
        found.recipe_only = all(why in of_recipe + of_undeclared or why.endswith(_WILL_BE_REMADE) for why in reasons)
        return found

    @staticmethod
    def missing_reason(task: Task, keys: Sequence[str]) -> str:
        return "it is missing" if len(task.makes) == 1 else f"its output {show_some(keys)} is missing"

    def look_at_outputs(
        self, task: Task, stamps: list[Times | None] | None = None, trusts_them: bool = True
    ) -> Differences:
        """The first step of a comparison, which gives no reasons yet."""
        record = self._records.success(task.makes)
        found = Differences(record, dict(zip(task.makes, stamps or map(times_of, task.makes), strict=True)))
        for made in record.outputs if record and trusts_them else ():
            seen = found.stamps.get(made.path)
            if seen and (output := self._if_unaltered(made, seen, bool(record and record.undeclared is None))):
                found.unaltered[made.path] = output
        return found

    def outputs_as_found(self, task: Task, found: Differences, basis: Callable[[Task], str]) -> list[Output]:
        """The outputs for a record that takes them as they are.

        A temp that is gone and has no record gets the task's `basis` as its version, so that its readers still notice
        a change to what it is made from.
        """
        made = {output.path: output for output in found.record.outputs} if found.record else {}
        return [
            (found.unaltered.get(key) or self._as_found(key, made.get(key), seen))
            if seen
            else (made.get(key) or Output(key, 0, 0, "", "", basis(task), False))
            for key, seen in found.stamps.items()
        ]

    def _if_unaltered(self, made: Output, seen: Times, is_format_1: bool) -> Output | None:
        """The record of an output with its present times, or None if its content is another."""
        size, mtime, ctime = seen
        if seen == (made.size, made.mtime, made.ctime):
            return made
        if size == made.size and self._stat_cache.has_same_content(made, mtime):
            return made._replace(mtime=mtime, ctime=dependable_ctime(ctime))
        if is_format_1 and os.path.isdir(made.path) and is_as_in_format_1(*made[:4]):
            return self._as_found(made.path, made, seen)._replace(version=made.version, ours=made.ours)
        return None

    def _as_found(self, key: str, made: Output | None, seen: Times) -> Output:
        """The record of a file that is taken as it is: adopted, accepted by -t, or changed behind its link."""
        size, mtime, content = stamp(key, self._stat_cache.hash_limit) or (*seen[:2], "")
        link = link_target(key)
        version = content or f"{size}:{mtime}"
        if not content:
            self._stat_cache.large.note(key, size, mtime)
            if made and (made.size, made.mtime) == (size, mtime):
                version += f":{seen[2]}"
        ours = bool(made and made.ours and link and link == made.link)
        return Output(key, size, mtime, content, link, version, ours, dependable_ctime(seen[2]))

    def _altered_outputs(self, record: Success, found: Differences) -> list[str]:
        altered = []
        for made in record.outputs:
            seen = found.stamps[made.path]
            if seen and made.path not in found.unaltered and not (made.link and made.link == link_target(made.path)):
                altered.append(made.path)
                written, changed = last_written(made.path), _changed_at(made.path)
                is_directory = written != seen[1]  # a directory's stamp holds no time to compare with
                self._altered_at[made.path] = written if is_directory or made.mtime < written <= changed else changed
        return altered

    def _in_inputs(self, task: Task, record: Success) -> tuple[list[str], list[str], Sequence[str]]:
        """As `InputChanges`, and then the inputs that it no longer has."""
        if disturbed := [label.removeprefix(DISTURBED) for label in record.settings if label.startswith(DISTURBED)]:
            return [f"its input {show_some(disturbed)} changed while it ran"], disturbed, ()
        found = self._piece_by_piece(task.reads, record.inputs) if len(task.reads) > LONG_LIST else None
        changed, added, removed, coming, _, is_other_list = found or self._compare_list(task.reads, record.inputs)
        reasons = _about(changed, "changed") + _about(added, "was added") + _about(removed, "was removed")
        if is_other_list and not (added or removed):
            reasons.append("the order of its inputs changed")
        return reasons + _about(coming, _WILL_BE_REMADE), list(changed), removed

    def _piece_by_piece(self, reads: Sequence[str], stored: list[Any]) -> _ListChanges | None:
        """Compare a shared piece once for all its readers. None if the record's pieces may be cut in other places."""
        pieces = pieces_of(reads)
        if not stored or type(stored[0]) is not str or len(pieces) not in (1, len(stored)):
            return None
        if len(pieces) == 1:
            return self._long_lists.get(reads, partial(self._compare_list, stored=stored), tuple(stored))
        each = [
            self._long_lists.get(piece, partial(self._compare_list, stored=[reference]), (reference,))
            for piece, reference in zip(pieces, stored, strict=True)
        ]
        changed, added, removed, coming, gained, are_other = zip(*each, strict=True)
        if any(gained) and not sum(gained):
            return None
        return _ListChanges(join(changed), join(added), join(removed), join(coming), sum(gained), any(are_other))

    def _compare_list(self, keys: Sequence[str], stored: list[Any]) -> _ListChanges:
        recorded = self._records.load_inputs(stored)
        before = {entry[0]: entry for entry in recorded}
        added, changed, coming = [], [], []
        for key in keys:
            if (entry := before.get(key)) is None:
                added.append(key)
            elif (state := self._stat_cache.state(key, entry)) is TO_BE_MADE:
                coming.append(key)
            elif self._stat_cache.has_changed(entry, state):
                changed.append(key)
        is_other = [entry[0] for entry in recorded] != list(keys)
        removed = list(filterfalse(set(keys).__contains__, before)) if is_other else []
        return _ListChanges(changed, added, removed, coming, len(keys) - len(recorded), is_other)

    def _read_while_altered(self, task: Task, record: Success) -> InputChanges:
        """An altered input may have been remade as it was, but a reader that ended after the edit may have seen it."""
        altered_at = self._altered_at
        keys = [path for key in task.reads for path in self._behind(key) if path in altered_at] if altered_at else []
        if keys:
            made = record.outputs[0]
            ended = _changed_at(made.path) or (0 if task.output[0][-1] == "/" else made.mtime)
            keys = [key for key in keys if self._altered_at[key] < ended]
        return _about(keys, "was altered before it ended"), keys

    def _behind(self, key: str) -> list[str]:
        """An input and, if it is another task's output, what it leads to as a link and any temp that it lies in."""
        if not self._plan.producers.get(key):
            return [key]
        paths = [key, *self._plan.locations.chain(key)]
        above = [] if self._stat_cache.is_source(key) else [folder for path in paths for folder in parents_of(path)]
        return list(dict.fromkeys(paths + above))

    def _in_undeclared(
        self, task: Task, record: Success, has_outputs: bool, already_named: list[str]
    ) -> tuple[list[str], list[str], list[str]]:
        """The reasons that undeclared files give, those files, and the changed variables. Format 1 recorded none."""
        if record.undeclared is None:
            return [], [], []
        changed, coming, variables = self._undeclared.differences(task, record)
        # Files that are not on record were `untracked`, or out of the scanner's sight, when the task ran.
        if not changed and has_outputs and (unrecorded := self._undeclared.unrecorded(task, record)):
            changed = list(filter(_is_newer_than(task.makes), unrecorded))
        changed = [key for key in changed if key not in already_named]
        reasons = _about(changed, "changed") + _about(coming, _WILL_BE_REMADE)
        return reasons, changed, ["$" + name for name in variables[:_MOST_NAMED]]

    def _in_recipe(self, task: Task, record: Success, inputs_changed: bool) -> list[str]:
        """The parts of the recipe that have changed, as messages name them."""
        labels, has_new_action = [], self._recipes.action(task) != record.action
        if has_new_action and isinstance(task.declaration.run, str):
            labels.append("its command")
        elif has_new_action:
            before = self._records.shared("#" + record.action)
            parts = [] if before is None else _differing(before, self._recipes.fingerprint(task).parts)
            # New code brings its own values and helpers, and naming those would only be noise.
            labels += [Label.CODE] if Label.CODE in parts else parts or ["its action"]
        settings = {key: text for key, text in record.settings.items() if not key.startswith((Label.ORDER, DISTURBED))}
        for label in _differing(settings, self._recipes.settings(task)):
            if not ((label == Label.SHAPE and inputs_changed) or (labels and label.startswith(Label.WILDCARD))):
                labels.append(label)
        if not labels:
            # Both an order and the way it is written have to differ. A record that has no order stands.
            for label, order in self._recipes.orders(task).items():
                if label in record.settings and set(record.settings[label].split()).isdisjoint(order.split()):
                    labels.append(label)
        return [_shown(label) for label in labels[:_MOST_NAMED]]

    def _against_mtimes(self, task: Task, found: Differences) -> list[str]:
        """The reason to run a task that has no record. A temp that is gone is as new as what it is made from."""
        present = [key for key, seen in found.stamps.items() if seen]
        if any(map(self._records.journal.may_have_lost, present)):
            return ["its record may have been lost when the journal was damaged"]
        if made := next((pair for key in present for pair in self._made_for_others(task, key)), None):
            return [f"it has no record, and {show_name(made[0])} was made by the task of {show_name(made[1])}"]
        is_newer = _is_newer_than(present) if present else None
        pending, seen = [task], {task}
        while pending:
            reader = pending.pop()
            declared = self._telling.each(reader.reads, self._may_outdate)
            for key in chain(*declared, self._undeclared.unrecorded(reader, None)):
                producer = self._plan.producers.get(key)
                if producer in self._remade:
                    return [f"it has no record, and its input {show_name(key)} is made anew"]
                if is_newer is None:
                    continue
                if producer and producer.temps and (producer in self._revived or not os.path.exists(key)):
                    if producer not in seen:
                        seen.add(producer)
                        pending.append(producer)
                elif key in self._plan.known.url_tokens:
                    if self._stat_cache.state(key)[1] > min(map(last_written, present)):
                        return [f"it has no record, and its input {show_name(key)} is newer"]
                elif os.path.exists(key) and is_newer(key):
                    return [f"it has no record, and its input {show_name(key)} is newer"]
        return []

    def _made_for_others(self, task: Task, key: str) -> Iterator[tuple[str, str]]:
        """The files at an output that records show to be another task's work, each with that task.

        The task before this one may well write its output for it.
        """
        if not self._records.done:
            return
        inside = [f"{key}/{name}" for name, _ in walk(key, only_readable=True)] if os.path.isdir(key) else []
        found = [(key, folder) for folder in parents_of(key) if folder in self._records.done]
        found += [(path, path) for path in inside if self._records.knows(path)]
        found += [(path, by) for path in (key, *inside) if (by := self._undeclared.last_writer(path))]
        before = {path for dep in upstream([task]) for path in dep.makes} if found else set()
        yield from (pair for pair in found if pair[1] not in before)

    def refuse_leftovers(self, task: Task, found: Differences) -> None:
        """Raises PwflowError if a former input, which a fresh build would not make, would be read all the same."""
        if not (found.record and found.removed):
            return
        makers = ((key, self._plan.producers.get(key)) for key in found.removed if self._records.knows(key))
        unneeded = [
            key for key, maker in makers if not maker or maker.status == UNLISTED or maker in self._plan.only_named
        ]
        if matched := self._undeclared.still_matched(task, found.record, [*filter(os.path.lexists, unneeded)]):
            raise PwflowError(
                f"{show_some(sorted(dict(matched)))} is no longer its input, but it would still read that through "
                f"{show_name(matched[0][1])}. Delete the file, as --prune does, or have the task read only its inputs; "
                f"--force {show_name(task.name)} runs it as it is",
                task.place,
            )

    def _may_outdate(self, keys: Sequence[str]) -> Sequence[str]:
        """Of a long list, the few inputs that can give `_against_mtimes` a reason if any can."""
        if len(keys) <= LONG_LIST:
            return keys
        special, written = [], {}
        for key in keys:
            producer = self._plan.producers.get(key)
            if producer in self._remade or (producer and producer.temps) or key in self._plan.known.url_tokens:
                special.append(key)
            elif os.path.exists(key):
                written[key] = last_written(key)
        newest_first = sorted(written, key=written.__getitem__, reverse=True)
        plausible = (key for key in newest_first if written[key] <= _changed_at(key))
        return [*special, *newest_first[:1], *islice(plausible, 1)]

    def has_lost_inputs(self, task: Task, found: Differences) -> bool:
        """Whether a whole kind of inputs has vanished, or a directory is empty, as when a data folder is not mounted.

        Raises PwflowError if the task is left with no input at all.
        """
        if not (found.record and found.inputs_only) or len(task.reads) > LONG_LIST:
            return False
        stat_cache, recorded = self._stat_cache, self._records.load_inputs(found.record.inputs)
        emptied = [
            key for key, size, *_ in recorded if size and key in stat_cache.directories and not stat_cache.state(key)[0]
        ]
        if inputs := task.reads[: len(task.input)]:
            endings = {os.path.splitext(key)[1] for key in task.reads}
            vanished = emptied + [entry[0] for entry in recorded if os.path.splitext(entry[0])[1] not in endings]
        else:
            vanished = [entry[0] for entry in recorded if entry[0] not in task.reads]
        # Sources that are all still there have been taken out of the workflow on purpose.
        is_deliberate = not emptied and all(os.path.exists(key) and not self._records.knows(key) for key in vanished)
        if not is_deliberate and set(inputs) <= set(emptied) and not any(dep.role is OPTIONAL for dep in task.deps):
            raise PwflowError(
                f"it was made from {show_some(vanished)}, and now it would be made from nothing, so it is left as it "
                f"is. If those inputs are gone for good, run with --force {show_name(task.name)}",
                task.place,
            )
        return bool(vanished)


def _about(inputs: Sequence[str], what: str) -> list[str]:
    return [f"its input {show_some(inputs)} {what}"] if inputs else []


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [label for label in sorted(one.keys() | other.keys()) if one.get(label) != other.get(label)]


def _shown(label: str) -> str:
    return next((text + label[len(start) :] for start, text in _SHOWN_AS.items() if label.startswith(start)), label)


def _is_newer_than(outputs: Sequence[str]) -> Callable[[str], bool]:
    """A test of whether a file was written after the oldest of these, for the few cases where no record can tell.

    An mtime may come from any host's clock, or be set at will. A ctime cannot be set, and on most file systems one
    clock makes them all; but a copy or a `chmod` renews it. So an mtime counts while it is plausible, and the ctime
    keeps an output from the future from hiding what was plainly written after it.
    """
    written, changed = min(map(last_written, outputs)), min(map(_changed_at, outputs))
    return lambda path: (mtime := last_written(path)) > written or changed < mtime <= _changed_at(path)


def _changed_at(path: str) -> int:
    """A time no earlier than the last write to the file, or to the newest one in the directory. 0 if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_ctime_ns, last_written(path)) if S_ISDIR(status.st_mode) else status.st_ctime_ns
