"""Whether a file task has to run, and why. One that need not has its record renewed, or gets its first."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Container, MutableMapping, Sequence
from functools import cached_property
from os import stat
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import PwflowError, Warn
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.freshness.recipes import ORDER, SHAPE, Recipes, is_reordered
from pwflow.frontends.workflowfile.freshness.stat_cache import TO_BE_MADE, Alterations, StatCache, changed_at, is_newer
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.sources import look_ahead, token_of, token_of_made, token_of_status
from pwflow.frontends.workflowfile.planning.task import DORMANT, FILE, FRESH, GROUP, OPTIONAL, UNSETTLED, Task
from pwflow.model.paths import show_name, show_some
from pwflow.remote.files.stamps import digest, last_written, link_target, times_of
from pwflow.state.records import (
    DISTURBED,
    NEVER_FRESH,
    NOTHING_UNDECLARED,
    Input,
    Output,
    Records,
    Success,
    digest_versions,
)

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.freshness.undeclared import Mentions, Undeclared
    from pwflow.remote.files.stamps import Times


# The quick test of freshness: one digest of all that a task depends on, against the one in its record.
#
# A match proves the task up to date. A mismatch proves nothing, and leaves the task to `freshness.py`.


class QuickCheck:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        stat_cache: StatCache,
        forcing: Forcing,
        undeclared_token: Callable[[str], str],
    ) -> None:
        self._flatten = plan.flatten
        self._records = records
        self._recipes = recipes
        self._stat_cache = stat_cache
        self._forcing = forcing
        self._undeclared_token = undeclared_token
        self._has_dormant = False
        self._ahead: dict[str, str] = {}
        """The tokens of outputs, only while `settle` runs."""
        self.have_run: Container[str] = ()
        """Named tasks that an earlier pass of this run has done. They run again only after one of their inputs."""

    def record(self, task: Task, success: Success, disturbed: Sequence[str] = ()) -> None:
        """`disturbed` are inputs that changed while the task ran. Its record then says that it has to run again."""
        self._stat_cache.large.save()
        if disturbed:
            success = success._replace(settings=success.settings | {DISTURBED + key: "?" for key in disturbed})
            quick = NEVER_FRESH
        else:
            text = self._recipes.identity(task)
            temp = task.declaration.properties.temp
            for made in success.outputs:
                # A temp's digest is that of the task once its outputs are gone, which is how it is found most often.
                text += token_of_made(made.path) if temp else token_of(made.path, made.size, made.mtime, made.ctime)
            text += "\0\0\0" + self._stat_cache.joint_token(task.reads)
            quick = digest(text + self._undeclared_token(success.undeclared) if success.undeclared else text)
        self._stat_cache.note_made(success.outputs, self._records.put_success(quick, success))

    def passes(self, task: Task) -> bool:
        """For a flattened file task whose inputs are done."""
        records = self._records
        record = records.done.get(task.name)
        if record is None or task.name in records.started:
            return False
        text = self._recipes.identity(task)
        for key in task.makes:
            if key in self._ahead:
                text += self._ahead[key]
                continue
            try:
                status = stat(key)
                if S_ISDIR(status.st_mode):
                    text += token_of(key, *(times_of(key) or (0, 0, 0)))
                else:
                    text += token_of_status(key, status)
            except OSError:
                if not task.declaration.properties.temp:
                    return False
                text += token_of_made(key)
        reads, stat_cache = task.reads, self._stat_cache
        text += "\0\0\0" + ((len(reads) == 1 and stat_cache.tokens.get(reads[0])) or stat_cache.joint_token(reads))
        if not record.endswith(NOTHING_UNDECLARED) and (reference := records.undeclared(task.name)):
            text += self._undeclared_token(reference)
        return record.startswith(digest(text))

    def settle(self, tasks: list[Task], wanted: list[Task]) -> list[Task]:
        """Mark what is plainly up to date, and return the rest, each after its inputs.

        A temp that is gone is among the rest if it may have to be remade: for one of them, or for `wanted`.
        """
        done = self._records.done
        if done and len(tasks) > LONG_LIST:
            look_ahead((key for task in tasks if task.name in done for key in task.makes), self._ahead)
        try:
            unsettled = self._mark(tasks)
        finally:
            self._ahead.clear()
        return _with_dormant(unsettled, wanted) if self._has_dormant else unsettled

    def _mark(self, tasks: list[Task]) -> list[Task]:
        unsettled = []
        forcing = self._forcing if self._forcing.is_active else None
        done, passes = self._records.done, self.passes
        for task in tasks:
            status = FRESH
            for dep in task.deps:
                if dep.status != FRESH:
                    status = DORMANT if dep.status == DORMANT else UNSETTLED
                    if status == UNSETTLED:
                        break
            if task.role is not FILE:
                if task.role is not GROUP and task.role is not OPTIONAL and task.name not in self.have_run:
                    status = UNSETTLED
            elif status != UNSETTLED:
                if task.parts:
                    self._flatten(task)
                try:
                    if not (done and passes(task)) or (forcing and forcing.reason(task)):
                        status = UNSETTLED
                    elif task.declaration.properties.temp:
                        status, self._has_dormant = DORMANT, True
                    else:
                        status = FRESH
                except (OSError, PwflowError):
                    status = UNSETTLED  # the full check reports it
            task.status = status
            if status == UNSETTLED:
                unsettled.append(task)
        return unsettled


def _with_dormant(unsettled: list[Task], wanted: list[Task]) -> list[Task]:
    ordered = []
    pending = [(task, False) for task in wanted if task.status == DORMANT]
    pending += [(task, False) for task in reversed(unsettled)]
    seen = set()
    while pending:
        task, inputs_are_in = pending.pop()
        if inputs_are_in:
            task.status = UNSETTLED
            ordered.append(task)
        elif task not in seen:
            seen.add(task)
            pending.append((task, True))
            pending += [(dep, False) for dep in task.deps if dep.status == DORMANT]
    return ordered


# What differs between a task's record and the present, in words.


WILL_BE_REMADE = "will be remade"


class InputChanges(NamedTuple):
    reasons: list[str]
    changed: list[str]
    """The files whose content is not what the task read."""


class Changes:
    def __init__(self, records: Records, recipes: Recipes, stat_cache: StatCache) -> None:
        self._records = records
        self._recipes = recipes
        self._stat_cache = stat_cache
        self._long_lists: dict[tuple[int, tuple[Any, ...]], tuple[object, InputChanges]] = {}

    def in_inputs(self, task: Task, record: Success) -> InputChanges:
        if disturbed := [label.removeprefix(DISTURBED) for label in record.settings if label.startswith(DISTURBED)]:
            return InputChanges([f"its input {show_some(disturbed)} changed while it ran"], disturbed)
        if len(task.reads) <= LONG_LIST or not record.inputs or type(record.inputs[0]) is not str:
            return self._compare_inputs(task, record)
        pair = id(task.reads), tuple(record.inputs)
        if pair not in self._long_lists:
            self._long_lists[pair] = task.reads, self._compare_inputs(task, record)
        return self._long_lists[pair][1]

    def _compare_inputs(self, task: Task, record: Success) -> InputChanges:
        recorded = self._records.load_inputs(record.inputs)
        before = {entry[0]: entry for entry in recorded}
        added, changed, coming = [], [], []
        for key in task.reads:
            entry = before.get(key)
            if entry is None:
                added.append(key)
                continue
            state = self._stat_cache.state(key, entry)
            if state is TO_BE_MADE:
                coming.append(key)
            elif self._stat_cache.has_changed(entry, state):
                changed.append(key)
        reasons = [f"its input {show_some(changed)} changed"] if changed else []
        if added:
            reasons.append(f"its input {show_some(added)} was added")
        if [entry[0] for entry in recorded] != list(task.reads):
            reads = set(task.reads)
            if removed := [key for key in before if key not in reads]:
                reasons.append(f"its input {show_some(removed)} was removed")
            elif not added:
                reasons.append("the order of its inputs changed")
        if coming:
            reasons.append(f"its input {show_some(coming)} {WILL_BE_REMADE}")
        return InputChanges(reasons, changed)

    def in_recipe(self, task: Task, record: Success, inputs_changed: bool) -> list[str]:
        labels = []
        if self._recipes.action(task) != record.action:
            before = self._records.shared("#" + record.action)
            if isinstance(task.declaration.run, str) or before is None:
                labels.append("its command" if isinstance(task.declaration.run, str) else "its action")
            else:
                parts = _differing(before, self._recipes.fingerprint(task).parts)
                # New code brings its own values and helpers, and naming those would only be noise.
                labels += ["its code"] if "its code" in parts else parts or ["its action"]
        settings = {
            label: value for label, value in record.settings.items() if not label.startswith((ORDER, DISTURBED))
        }
        for label in _differing(settings, self._recipes.settings(task)):
            if not ((label == SHAPE and inputs_changed) or (labels and label.startswith("the wildcard"))):
                labels.append(label)
        if not labels:
            orders = self._recipes.orders(task).items()
            labels = [label for label, order in orders if is_reordered(record.settings.get(label), order)]
            labels = [label.replace(ORDER + "the text of ", "") for label in labels]
        return [f"{label} changed" for label in labels[:4]]


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [label for label in sorted(one.keys() | other.keys()) if one.get(label) != other.get(label)]


# Protects a gathered result when its inputs have vanished, as they do when a data folder is not mounted.


def vanished_inputs(
    task: Task, recorded: list[Input], stat_cache: StatCache, was_made: Callable[[str], bool]
) -> list[str]:
    """The recorded inputs of which the task has no more of that kind, and the input directories that are empty now.

    Raises PwflowError if the task is left with no input at all.
    """
    endings = {os.path.splitext(key)[1] for key in task.reads}
    emptied = [
        entry[0]
        for entry in recorded
        if entry[1] and entry[0] in stat_cache.directories and not stat_cache.state(entry[0])[0]
    ]
    vanished = emptied + [entry[0] for entry in recorded if os.path.splitext(entry[0])[1] not in endings]
    inputs = task.reads[: len(task.input)]
    if not inputs:
        vanished = [entry[0] for entry in recorded if entry[0] not in task.reads]
    # Sources that are all still there have been taken out of the workflow on purpose.
    is_deliberate = not emptied and all(os.path.exists(key) and not was_made(key) for key in vanished)
    if not is_deliberate and set(inputs) <= set(emptied) and not any(dep.role is OPTIONAL for dep in task.deps):
        raise PwflowError(
            f"it was made from {show_some(vanished)}, and now it would be made from nothing, so it is left as it is. "
            f"If those inputs are gone for good, run with --force {show_name(task.name)}",
            task.place,
        )
    return vanished


ALWAYS_RUNS = "it is a named task"
_UNFINISHED = "its last attempt did not finish"


class Verdict(NamedTuple):
    reasons: list[str]
    """Empty if the task is up to date."""
    present: bool = True
    same_again: bool = False
    """It is a temp that is made only because it is gone. If it comes out as before, its other readers do not rerun."""
    recipe_only: bool = False
    changed: Sequence[str] = ()
    """The inputs and outputs that no longer hold what the task read or wrote."""


_MISSING = Verdict(["it is missing"])  # shared by the many tasks of a first run


class Freshness:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        forcing: Forcing,
        hash_limit: int,
        tokens: MutableMapping[str, str],
        mentions: Callable[[], Mentions],
        warn: Warn,
    ) -> None:
        self._plan = plan
        self._records = records
        self._recipes = recipes
        self._forcing = forcing
        self._mentions = mentions
        self._warn = warn
        self.stat_cache = StatCache(plan, records, hash_limit, tokens)
        self.quick = QuickCheck(plan, records, recipes, self.stat_cache, forcing, lambda to: self.undeclared.token(to))
        self._alterations = Alterations(self.stat_cache.large, hash_limit)
        self._changes = Changes(records, recipes, self.stat_cache)
        self.remade: set[Task] = set()
        """Tasks that have run in this run, or in a preview would."""
        self.revived: set[Task] = set()
        """Temps that this run makes only because they are gone."""
        self.spares_kept = True
        """Whether a stale `keep` passes for up to date, with a warning."""
        self.listings: Listings | None = None
        self.stamped: dict[Task, list[Times | None]] = {}
        """Outputs that were stamped ahead of the check."""
        self.trusted: Collection[Task] = ()
        """Tasks whose outputs are taken from their records, without a look at the files."""
        self.irreplaceable: set[Task] = set()
        """Tasks that have lost a whole kind of their inputs, so that their old outputs must be kept."""
        self.tampered: dict[str, int] = {}
        """Outputs that were found altered, and when that was done."""

    @cached_property
    def undeclared(self) -> Undeclared:
        from pwflow.frontends.workflowfile.freshness.undeclared import Undeclared

        return Undeclared(self._plan, self._records, self.stat_cache, self._mentions(), self._recipes.portable)

    def judge(self, task: Task, wanted: bool) -> Verdict:
        """For a flattened task whose inputs are done. A temp that is gone has to run only if it is `wanted`."""
        properties = task.declaration.properties
        forced = self._forcing.reason(task) if self._forcing.is_active and task not in self.remade else None
        stamps = self.stamped.pop(task, None)
        if len(task.makes) == 1 and not (forced or stamps or properties.temp or self._records.knows(task.name)):
            if self.listings and self.listings.surely_lack(task.name):
                return _MISSING
            stamps = [times_of(task.name)]
            if stamps[0] is None:
                return _MISSING
        if not (forced or stamps or self.tampered) and self.quick.passes(task):
            return _gone(task, list(task.makes), wanted) if properties.temp else Verdict([])
        unfinished = self._records.unfinished(task.makes)
        record = self._records.success(task.makes)
        if record and task in self.trusted:
            stamps = [(made.size, made.mtime, made.ctime) for made in record.outputs]
        stamps = stamps or [times_of(key) for key in task.makes]
        missing = [key for key, seen in zip(task.makes, stamps, strict=True) if seen is None]
        reasons = [forced] if forced else []
        if unfinished:
            reasons.append(_UNFINISHED)
        elif missing and not properties.temp:
            reasons.append(_missing(task, missing))
        may_stand = not reasons
        unaltered = self._unaltered(record, task, stamps) if record and not unfinished else {}
        recipe: list[str] = []
        changed: list[str] = []
        if record is None:
            reasons = reasons or self._older_than_inputs(task, stamps)
        else:
            if [output.path for output in record.outputs] != list(task.makes):
                reasons.append("its list of outputs changed")
            elif not unfinished and (changed := self._altered(record, stamps, unaltered)):
                reasons.append(f"its output {show_some(changed)} was altered")
            inputs = self._changes.in_inputs(task, record)
            inputs = inputs if inputs.reasons else self._read_while_altered(task, record)
            undeclared, variables = self._in_undeclared(task, record, stamps, inputs.changed)
            recipe = self._changes.in_recipe(task, record, bool(inputs.reasons)) + variables
            reasons += inputs.reasons + undeclared.reasons + recipe
            changed += inputs.changed + undeclared.changed
        if not reasons:
            self._accept(task, record, stamps, unaltered)
            return _gone(task, missing, wanted) if missing else Verdict([])
        if properties.keep and may_stand and self.spares_kept:
            self._warn(f"{show_some(task.makes)} is kept although {reasons[0]}; --force remakes it", task.place)
            self._keep_stale(task, record, stamps, unaltered)
            return Verdict([])
        if record and inputs.reasons and not (missing or recipe or forced):
            self._guard_result(task, record)
        same_again = properties.temp and record is not None and reasons == [_UNFINISHED]
        recipe_only = bool(recipe) and all(reason in recipe or reason.endswith(WILL_BE_REMADE) for reason in reasons)
        return Verdict(reasons, same_again=same_again, recipe_only=recipe_only, changed=changed)

    def _guard_result(self, task: Task, record: Success) -> None:
        if len(task.reads) <= LONG_LIST and vanished_inputs(
            task, self._records.load_inputs(record.inputs), self.stat_cache, self._records.knows
        ):
            self.irreplaceable.add(task)

    def _unaltered(self, record: Success, task: Task, stamps: list[Times | None]) -> dict[str, Output]:
        """The outputs that hold what the task wrote, each as it should be recorded now."""
        seen_of = dict(zip(task.makes, stamps, strict=True))
        renewed = (
            self._alterations.renewed(made, seen, is_format_1=record.undeclared is None)
            for made in record.outputs
            if (seen := seen_of.get(made.path))
        )
        return {output.path: output for output in renewed if output}

    def _altered(self, record: Success, stamps: list[Times | None], unaltered: dict[str, Output]) -> list[str]:
        altered = []
        for made, seen in zip(record.outputs, stamps, strict=True):
            if seen and made.path not in unaltered and not (made.link and made.link == link_target(made.path)):
                altered.append(made.path)
                written, changed = last_written(made.path), changed_at(made.path)
                is_directory = written != seen[1]  # its stamp holds no time to compare with
                self.tampered[made.path] = written if is_directory or made.mtime < written <= changed else changed
        return altered

    def _read_while_altered(self, task: Task, record: Success) -> InputChanges:
        """An altered input may have been remade as it was, but a reader that ended after the edit may have seen it."""
        keys = [key for key in task.reads if key in self.tampered] if self.tampered else []
        if keys:
            made = record.outputs[0]
            ended = changed_at(made.path) or (0 if task.output[0][-1] == "/" else made.mtime)
            keys = [key for key in keys if self.tampered[key] < ended]
        return InputChanges([f"its input {show_some(keys)} was altered before it ended"] if keys else [], keys)

    def _in_undeclared(
        self, task: Task, record: Success, stamps: list[Times | None], already_named: list[str]
    ) -> tuple[InputChanges, list[str]]:
        """The changes in its undeclared files, and the reasons that variables give. Format 1 recorded neither."""
        if record.undeclared is None:
            return InputChanges([], []), []
        changed, to_be_made, variables = self.undeclared.differences(task, record)
        if not changed and all(stamps):  # these were `untracked`, or out of the scanner's sight, when it ran
            changed = self._newer(self.undeclared.unrecorded(task, record), task.makes)
        changed = [key for key in changed if key not in already_named]
        reasons = [f"its input {show_some(changed)} changed"] if changed else []
        if to_be_made:
            reasons.append(f"its input {show_some(to_be_made)} {WILL_BE_REMADE}")
        return InputChanges(reasons, changed), [f"${name} changed" for name in variables[:4]]

    def _newer(self, sources: list[str], outputs: Sequence[str]) -> list[str]:
        if not (sources and outputs):
            return []
        made, changed = min(map(last_written, outputs)), min(map(changed_at, outputs))
        return [key for key in sources if is_newer(key, made, changed)]

    def _older_than_inputs(self, task: Task, stamps: list[Times | None]) -> list[str]:
        """With no record, mtimes decide. A temp that is gone is as new as what it would be made from."""
        present = [key for key, seen in zip(task.makes, stamps, strict=True) if seen]
        if any(map(self._records.journal.may_have_lost, present)):
            return ["its record may have been lost when the journal was damaged"]
        made = min(map(last_written, present), default=None)
        changed = min(map(changed_at, present), default=0)
        pending, seen = [task], {task}
        while pending:
            reader = pending.pop()
            for key in (*reader.reads, *self.undeclared.unrecorded(reader, None)):
                producer = self._plan.producers.get(key)
                if producer in self.remade:
                    return [f"it has no record, and its input {show_name(key)} is made anew"]
                if made is None:
                    continue
                if producer and producer.is_temp and (producer in self.revived or not os.path.exists(key)):
                    if producer not in seen:
                        seen.add(producer)
                        pending.append(producer)
                elif os.path.exists(key) and is_newer(key, made, changed):
                    return [f"it has no record, and its input {show_name(key)} is newer"]
        return []

    def accept_existing(self, task: Task) -> None:
        """Record the outputs as up to date, whatever they hold."""
        record, stamps = self._records.success(task.makes), [times_of(key) for key in task.makes]
        self._accept(task, record, stamps, self._unaltered(record, task, stamps) if record else {})

    def _accept(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> None:
        success = self.success(task, self._as_they_are(task, record, stamps, unaltered))
        if record:
            success = record._replace(
                action=success.action, settings=success.settings, inputs=success.inputs, outputs=success.outputs
            )
        self.quick.record(task, success._replace(undeclared=self.undeclared.store_again(task, record)))

    def _keep_stale(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> None:
        """Tell readers of the outputs as they are. The reasons to run the task stay for the next check."""
        outputs = self._as_they_are(task, record, stamps, unaltered)
        if record:
            self.stat_cache.large.save()
            self.stat_cache.note_made(outputs, self._records.put_success(NEVER_FRESH, record._replace(outputs=outputs)))
        else:
            self.stat_cache.note_made(outputs, digest_versions(outputs))

    def _as_they_are(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> list[Output]:
        made = {output.path: output for output in record.outputs} if record else {}
        return [
            (unaltered.get(key) or self._alterations.as_found(key, made.get(key), seen))
            if seen
            else (made.get(key) or self._never_made(task, key))
            for key, seen in zip(task.makes, stamps, strict=True)
        ]

    def success(self, task: Task, outputs: list[Output]) -> Success:
        """A record of the task's present action and inputs, with nothing of how it ran."""
        action, settings = self._recipes.action(task), self._recipes.settings(task)
        if not isinstance(task.declaration.run, str):
            action = self._records.share(self._recipes.fingerprint(task).parts, action)[1:]
            settings |= self._recipes.orders(task)
        return Success(action, settings, self.stat_cache.stored_inputs(task.reads), outputs, {}, None, None)

    def basis(self, task: Task) -> str:
        """A digest of all that a task declares and its result follows from."""
        versions = [(key, self.stat_cache.state(key)[2]) for key in task.reads]
        return digest(f"{self._recipes.action(task)}{sorted(self._recipes.settings(task).items())}{versions}")

    def _never_made(self, task: Task, key: str) -> Output:
        """For a temp that is gone and has no record. Its readers still have to notice a change to what is behind it."""
        return Output(key, 0, 0, "", "", self.basis(task), False)


def _missing(task: Task, keys: list[str]) -> str:
    return "it is missing" if len(task.makes) == 1 else f"its output {show_some(keys)} is missing"


def _gone(task: Task, missing: list[str], wanted: bool) -> Verdict:
    return Verdict([_missing(task, missing)], same_again=True) if wanted else Verdict([], present=False)


# Tells from one listing of a folder that many outputs are missing. A listing goes stale, so only previews use it.


_ASKED_BEFORE_LISTING = 64
_MOST_COUNTED = 10_000


class Listings:
    def __init__(self) -> None:
        self._asked: dict[str, int] = {}
        self._names: dict[str, set[str]] = {}

    def surely_lack(self, key: str) -> bool:
        """Some file systems ignore case or normalise accents, so a name that could match in that way is not sure."""
        folder, slash, name = key.rpartition("/")
        names = self._names.get(folder + slash)
        if names is None:
            self._count(folder + slash)
            return False
        return name.isascii() and name.lower() not in names

    def _count(self, folder: str) -> None:
        if len(self._asked) > _MOST_COUNTED:
            self._asked.clear()
        self._asked[folder] = asked = self._asked.get(folder, 0) + 1
        if asked == _ASKED_BEFORE_LISTING:
            try:
                self._names[folder] = set(map(str.casefold, os.listdir(folder + ".")))
            except FileNotFoundError:
                self._names[folder] = set()
            except OSError:
                pass  # each file is looked at, and any error is told for it
