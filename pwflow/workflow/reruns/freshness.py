"""Whether a file task has to run, and why. One that need not has its record renewed, or gets its first."""

from __future__ import annotations

import os
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import Warn
from pwflow.graph.paths import show_name, show_some
from pwflow.remote.stamps import digest, last_written, link_target, same_time, stamp
from pwflow.store.records import DIGEST, Output, Records, Success, digest_versions
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.changes import WILL_BE_REMADE, Changes
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.quick import QuickCheck
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.reruns.stock import Stock, version_of
from pwflow.workflow.reruns.times import changed_at, is_newer

if TYPE_CHECKING:
    from pwflow.remote.stamps import Stamp
    from pwflow.workflow.reruns.listings import Listings

ALWAYS_RUNS = "it is a named task"
_UNFINISHED = "its last attempt did not finish"


class Verdict(NamedTuple):
    reasons: list[str]
    """Empty if the task is up to date."""
    present: bool = True
    same_again: bool = False
    """It is a temp that would be made as before, so that its other readers stay up to date."""
    recipe_only: bool = False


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
        warn: Warn,
    ) -> None:
        self._plan = plan
        self._records = records
        self._recipes = recipes
        self._forcing = forcing
        self._hash_limit = hash_limit
        self._warn = warn
        self.stock = Stock(plan, records, hash_limit, tokens)
        self.quick = QuickCheck(plan, records, recipes, self.stock, forcing)
        self._changes = Changes(records, recipes, self.stock)
        self.remade: set[Task] = set()
        """Tasks that have run in this run, or in a preview would."""
        self.revived: set[Task] = set()
        """Temps that this run makes as they were before, so that their other readers stay up to date."""
        self.spares_kept = True
        """Whether a stale `keep` passes for up to date, with a warning."""
        self.listings: Listings | None = None
        self.stamped: dict[Task, list[Stamp | None]] = {}
        """Outputs that were stamped ahead of the check."""
        self._tampered: dict[str, int] = {}
        """Outputs that were found altered, and when that was done."""

    def judge(self, task: Task, wanted: bool) -> Verdict:
        """For a flattened task whose inputs are done. A temp that is gone has to run only if it is `wanted`."""
        properties = task.declaration.properties
        forced = self._forcing.reason(task) if self._forcing.is_active and task not in self.remade else None
        stamps = self.stamped.pop(task, None)
        if len(task.makes) == 1 and not (forced or stamps or properties.temp or self._records.knows(task.name)):
            if self.listings and self.listings.surely_lack(task.name):
                return _MISSING
            stamps = [stamp(task.name, -1)]
            if stamps[0] is None:
                return _MISSING
        if not (forced or stamps or self._tampered) and self.quick.passes(task):
            return _gone(task, list(task.makes), wanted) if properties.temp else Verdict([])
        stamps = stamps or [stamp(key, -1) for key in task.makes]
        missing = [key for key, seen in zip(task.makes, stamps, strict=True) if seen is None]
        unfinished = self._records.unfinished(task.makes)
        record = self._records.success(task.makes)
        reasons = [forced] if forced else []
        if unfinished:
            reasons.append(_UNFINISHED)
        elif missing and not properties.temp:
            reasons.append(_missing(task, missing))
        may_stand = not reasons
        recipe: list[str] = []
        if record is None:
            reasons = reasons or self._older_than_inputs(task, stamps)
        else:
            if [output.path for output in record.outputs] != list(task.makes):
                reasons.append("its list of outputs changed")
            elif not unfinished and (altered := self._altered(record, stamps)):
                reasons.append(f"its output {show_some(altered)} was altered")
            inputs = self._changes.in_inputs(task, record) or self._read_while_altered(task, record)
            recipe = self._changes.in_recipe(task, record, bool(inputs))
            reasons += inputs + recipe
        if not reasons:
            self.accept(task, record, stamps)
            return _gone(task, missing, wanted) if missing else Verdict([])
        if properties.keep and may_stand and self.spares_kept:
            self._warn(f"{show_some(task.makes)} is kept although {reasons[0]}; --force remakes it", task.place)
            self.accept(task, record, stamps, as_stale=True)
            return Verdict([])
        same_again = properties.temp and record is not None and reasons == [_UNFINISHED]
        recipe_only = bool(recipe) and all(reason in recipe or reason.endswith(WILL_BE_REMADE) for reason in reasons)
        return Verdict(reasons, same_again=same_again, recipe_only=recipe_only)

    def _altered(self, record: Success, stamps: list[Stamp | None]) -> list[str]:
        altered = []
        for made, seen in zip(record.outputs, stamps, strict=True):
            if (
                seen is None
                or seen[:2] == (made.size, made.mtime)
                or (made.link and made.link == link_target(made.path))
            ):
                continue
            if seen[0] != made.size or (made.content and made.content != (stamp(made.path, made.size) or seen)[2]):
                altered.append(made.path)
                written, changed = last_written(made.path), changed_at(made.path)
                is_directory = written != seen[1]  # its stamp holds no time to compare with
                self._tampered[made.path] = written if is_directory or made.mtime <= written <= changed else changed
        return altered

    def _read_while_altered(self, task: Task, record: Success) -> list[str]:
        """An altered input may have been remade as it was, but a reader that ended after the edit may have seen it."""
        keys = [key for key in task.reads if key in self._tampered] if self._tampered else None
        if not keys:
            return []
        made = record.outputs[0]
        ended = changed_at(made.path) or (0 if task.output[0][-1] == "/" else made.mtime)
        keys = [key for key in keys if self._tampered[key] < ended]
        return [f"its input {show_some(keys)} was altered before it ended"] if keys else []

    def _older_than_inputs(self, task: Task, stamps: list[Stamp | None]) -> list[str]:
        """With no record, mtimes decide. A temp that is gone is as new as what it would be made from."""
        present = [key for key, seen in zip(task.makes, stamps, strict=True) if seen]
        made = min(map(last_written, present), default=None)
        changed = min(map(changed_at, present), default=0)
        pending, seen = [task], {task}
        while pending:
            for key in pending.pop().reads:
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
        self.accept(task, self._records.success(task.makes), [stamp(key, -1) for key in task.makes])

    def accept(self, task: Task, record: Success | None, stamps: list[Stamp | None], as_stale: bool = False) -> None:
        """Record the outputs as they are. With `as_stale`, the reasons to run the task stay for the next check."""
        made = {output.path: output for output in record.outputs} if record else {}
        outputs = [
            self._as_found(key, made.get(key), seen) if seen else made.get(key) or self._never_made(task, key)
            for key, seen in zip(task.makes, stamps, strict=True)
        ]
        if not as_stale:
            as_run = (record.side_files, record.seconds, record.host) if record else ({}, None, None)
            self.quick.record(task, self.success(task, outputs, *as_run))
        elif record:
            never = "-" * DIGEST
            self.stock.note_made(outputs, self._records.put_success(never, record._replace(outputs=outputs)))
        else:
            self.stock.note_made(outputs, digest_versions(outputs))

    def success(
        self, task: Task, outputs: list[Output], side_files: dict[str, Any], seconds: float | None, host: str | None
    ) -> Success:
        action, settings = self._recipes.action(task), self._recipes.settings(task)
        if not isinstance(task.declaration.run, str):
            action = self._records.share(self._recipes.fingerprint(task).parts, action)[1:]
            settings |= self._recipes.orders(task)
        return Success(action, settings, self.stock.stored_inputs(task.reads), outputs, side_files, seconds, host)

    def basis(self, task: Task) -> str:
        """A digest of all that a task's result follows from."""
        versions = [(key, self.stock.state(key)[2]) for key in task.reads]
        return digest(f"{self._recipes.action(task)}{sorted(self._recipes.settings(task).items())}{versions}")

    def _never_made(self, task: Task, key: str) -> Output:
        """For a temp that is gone and has no record. Its readers still have to notice a change to what is behind it."""
        return Output(key, 0, 0, "", "", self.basis(task), False)

    def _as_found(self, key: str, made: Output | None, seen: Stamp) -> Output:
        size, mtime, _ = seen
        if made and made.size == size and (made.mtime == mtime or (not made.content and same_time(made.mtime, mtime))):
            return made._replace(mtime=mtime)
        size, mtime, content = stamp(key, self._hash_limit) or seen
        if made and content and content == made.content:
            return made._replace(mtime=mtime)
        link = link_target(key)
        ours = bool(made and made.ours and link and link == made.link)
        return Output(key, size, mtime, content, link, version_of(size, mtime, content), ours)


def _missing(task: Task, keys: list[str]) -> str:
    return "it is missing" if len(task.makes) == 1 else f"its output {show_some(keys)} is missing"


def _gone(task: Task, missing: list[str], wanted: bool) -> Verdict:
    return Verdict([_missing(task, missing)], same_again=True) if wanted else Verdict([], present=False)
