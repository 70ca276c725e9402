"""Walks a plan without running anything: for -n, -q, --why and -t, and to price a redo before it starts."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate

from pwflow.config.units import show_duration
from pwflow.errors import PwflowError, cannot_look
from pwflow.frontends.workflowfile.freshness.check import ALWAYS_RUNS, Judgement
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, NAMED, UNSETTLED, Task
from pwflow.model.paths import addresses, show_circle, show_name, show_some
from pwflow.model.resources import whole_cores

_ASKED_BEFORE_LISTING = 64
_MOST_COUNTED = 10_000
UNSENT = Judgement(["it is made, and only has to be sent to its URL"])


class Preview:
    """What a run would do. A task whose input will be remade is listed, though that input may come out the same."""

    def __init__(
        self,
        loaded: LoadedWorkflow,
        before_run: bool = False,
        on_stale: Callable[[Task], bool] | None = None,
        in_cache: Callable[[Task], float | None] | None = None,
    ) -> None:
        """With `before_run`, `loaded` stays fit for a build, and errors are left for that to meet.

        `on_stale` may make a task fresh, and then returns True. `in_cache` is `CacheLookup.foresee`.
        """
        self._loaded = loaded
        self._before_run = before_run
        self._on_stale = on_stale
        self._in_cache = in_cache
        self._freshness = loaded.freshness
        if before_run:
            self._freshness = loaded.freshness.fork(ChainMap({}, loaded.plan.tokens), loaded.forcing)
        self._freshness.stat_cache.to_be_made = self._freshness.remade
        self._freshness.is_surely_missing = Listings().surely_lack
        self.order: list[Task] = []
        """The unsettled tasks, with those that `later` has added, each after its inputs."""
        self.stale: dict[Task, Judgement] = {}
        self.cached: dict[Task, float] = {}
        """The stale tasks that the cache has, each with the seconds that this saves."""
        self.unknown: dict[Task, Task] = {}
        """Tasks that wait on a `later` which cannot be expanded yet, each with that `later`."""
        self._gone: set[Task] = set()
        """Temps that are up to date but deleted, and that no task has needed so far."""
        self._waiting: set[Task] = set()
        """Tasks with no action that stand for one that will run."""
        self._walk()

    def _walk(self) -> None:
        """Visit each task after its inputs. What a `later` adds may need tasks that were further down the list."""
        stale, unexpanded = self.stale, self._loaded.plan.unexpanded
        others: set[Task] = set()  # the visited tasks that are not stale
        entered: dict[Task, None] = {}
        pending = self._loaded.unsettled[::-1]
        while pending:
            task = pending.pop()
            if task in stale or task in others:
                continue
            ahead = task.deps and [d for d in task.deps if d.status == UNSETTLED and not (d in stale or d in others)]
            if ahead:
                if task in entered:
                    raise _circle(task, list(entered))
                entered[task] = None
                pending += [task, *ahead[::-1]]
                continue
            if entered:
                entered.pop(task, None)
            if unexpanded and task in unexpanded and self._expand(task):
                pending.append(task)
                continue
            self._visit(task)
            if task not in stale:
                others.add(task)
            self.order.append(task)
        for target in self._loaded.plan.targets:
            if self._gone and target.role is not NAMED:
                tasks = [target] if target.role is FILE else target.file_deps()
                self._remake([task for task in tasks if not task.is_partly_temp], "it is missing")
        if self._gone and self._loaded.plan.registry.has_partial_temps:
            self._remake(self._freshness.partial_temps.asked_for(), "it is missing")
        if self.unknown and self._gone:
            for task in sure_readers(self.order, self._freshness.left):
                if task in self.unknown and task.has_action:
                    self._revive(task)

    def _expand(self, later: Task) -> bool:
        self._revive(later)
        if self._waits(later) or any(dep in self.unknown for dep in later.deps):
            return False
        if self._before_run:
            return self._loaded.expand_ahead(later)
        self._loaded.expand(later)
        return True

    def _visit(self, task: Task) -> None:
        if task in self._loaded.plan.unexpanded:
            self.unknown[task] = task
        elif self.unknown and (later := next((self.unknown[dep] for dep in task.deps if dep in self.unknown), None)):
            self.unknown[task] = later
        elif task.has_action:
            try:
                self._judge(task)
            except PwflowError:
                if not self._before_run:
                    raise
                self.unknown[task] = task
        elif self._waits(task):
            self._waiting.add(task)

    def _waits(self, task: Task) -> bool:
        return any(dep in self.stale or dep in self._waiting for dep in task.deps)

    def _judge(self, task: Task) -> None:
        if task.parts:
            self._loaded.plan.flatten(task)
        try:
            judgement = self._freshness.judge(task, False) if task.role is FILE else ALWAYS_RUNS
        except OSError as error:
            raise cannot_look(error, task.place) from None
        except PwflowError as error:
            raise PwflowError(f"{task.name}: {error.message}", error.place or task.place) from None
        if not judgement.present:
            self._gone.add(task)
        elif addresses and not (judgement.reasons or self._on_stale) and self._loaded.plan.unsent(task):
            self.stale[task] = UNSENT
        elif judgement.reasons and not (self._on_stale and self._on_stale(task)):
            self.stale[task] = judgement
            if self._is_cached(task):
                if any(task in group.deps for group in self._loaded.plan.directories.values()):
                    self._freshness.remade.add(task)  # what that folder will hold is not known
                return
            if self._gone:
                self._revive(task)
            if not judgement.same_again:
                self._freshness.remade.add(task)
            elif record := self._loaded.records.success(task.makes):
                self._freshness.revived.add(task)
                self._freshness.stat_cache.note_made(record.outputs, "?")

    def _is_cached(self, task: Task) -> bool:
        if self._in_cache and (saved := self._in_cache(task)) is not None:
            self.cached[task] = saved
        return task in self.cached

    def _revive(self, reader: Task) -> None:
        if self._gone:
            self._remake(
                self._freshness.partial_temps.needed_by(reader), f"it is missing, and {show_name(reader.name)} needs it"
            )

    def _remake(self, tasks: list[Task], reason: str) -> None:
        """Those of the tasks that are temps which are gone will run, and so will the same among their inputs."""
        pending = list(tasks)
        while pending:
            temp = pending.pop()
            if temp in self._gone:
                self._gone.remove(temp)
                subject = f"its output {show_some(temp.temps)}" if temp.is_partly_temp else "it"
                self.stale[temp] = Judgement([reason.replace("it", subject, 1)], same_again=True)
                pending += [] if self._is_cached(temp) else self._freshness.partial_temps.needed_by(temp)

    def steps(self) -> Iterator[tuple[Task, str]]:
        """What would run, in an order that would work, each with its reason."""
        for task in self.order:
            if judgement := self.stale.get(task):
                saving = [f"from the cache, saving {show_duration(self.cached[task])}"] if task in self.cached else []
                yield task, "; ".join(judgement.reasons + saving)
            elif task in self.unknown and (task.has_action or self.unknown[task] is task):
                later = self.unknown[task]
                after = show_some([dep.name for dep in later.deps] or ["its input"])
                yield task, f"unknown until {after} is built" + ("" if later is task else ", since it waits on `later`")

    def command(self, task: Task) -> str | None:
        """The command of a stale task, as far as it can be filled in before the task has a host."""
        if (
            not isinstance(task.declaration.run, str)
            or task not in self.stale
            or task in self.cached
            or self.stale[task] is UNSENT
        ):
            return None
        loaded, properties = self._loaded, task.declaration.properties
        if properties.vertex is not None and (job := loaded.vertex_job(task)):
            return job.show()
        template = loaded.templates.to_run(task)
        if (wildcards := task.wildcards) and (shown := template.show_plain(task.input, task.output, wildcards)):
            return shown
        cores, mem = properties.cores, properties.mem
        cores = cores[0] if isinstance(cores, tuple) else cores  # the least of a range
        is_fixed = isinstance(cores, int) and cores > 0
        if ("cores" in template.uses and not is_fixed) or ("mem_mb" in template.uses and callable(mem)):
            return template.text.strip()
        cores, mem = whole_cores(cores) if is_fixed else 1, 0 if callable(mem) else mem
        try:
            return template.show(loaded.actions.values(task, template, cores, mem, "INPUT_LIST"))
        except ValueError as error:
            raise PwflowError(str(error), task.place) from None


def _circle(task: Task, entered: list[Task]) -> PwflowError:
    names = [step.name for step in [*entered[entered.index(task) :], task]]
    return PwflowError(f"'{show_name(task.name)}' depends on itself: {show_circle(names)}", task.place)


def sure_readers(tasks: Sequence[Task], left: Container[Task]) -> Iterator[Task]:
    """Of `tasks`, each after its inputs, those that will read theirs however these come out. The last come first.

    That is a named task; a file task with a missing output, unless it is a temp or `left` in the cache and no such
    reader needs it; and a task that stands for others, for such a reader.
    """
    wanted: set[Task] = set()
    for task in reversed(tasks):
        if task.role is FILE:
            spared = task.makes if task in left else task.temps
            spared = () if task in wanted and (task.is_temp or task in left) else spared
            is_sure = not all(key in spared or os.path.exists(key) for key in task.makes)
        else:
            is_sure = task.role is NAMED or task in wanted
        if is_sure:
            wanted.update(task.deps)
            yield task


class Listings:
    """Tells from one listing of a folder that many outputs are missing. It goes stale, so only a preview uses it.

    That spares a tenth of the time of -n on a new project, and on a network file system one request for each task.
    """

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
                pass  # each file is then looked at, and any error is reported for it


def costly_redo(loaded: LoadedWorkflow) -> tuple[list[Task], float, str] | None:
    """Price the work that a run would redo only because an action, a parameter or an undeclared file changed.

    Returns the tasks, their recorded seconds and the first reason, if that is over `ask_over`. To see behind a `later`
    this may expand it, which adds to `loaded.unsettled`.
    """
    limit = loaded.settings.ask_over
    done = loaded.records.done
    names = done if loaded.plan.unexpanded else [task.name for task in loaded.unsettled if task.name in done]
    if not any(total > limit for total in accumulate(loaded.records.seconds(name) or 0.0 for name in names)):
        return None
    preview = Preview(loaded, before_run=True)
    loaded.unsettled = preview.order
    redone = _redone(preview)
    seconds = {task: taken for task in redone if (taken := loaded.records.seconds(task.name)) is not None}
    if sum(seconds.values()) <= limit:
        return None
    reason = f"{redone[0].name}: {preview.stale[redone[0]].reasons[0]}"
    return list(seconds), sum(seconds.values()), reason


def _redone(preview: Preview) -> list[Task]:
    """The tasks whose recipe changed, those that run only because of them, and the temps that these need again."""
    redone: dict[Task, None] = {}
    for task in preview.order:
        judgement = preview.stale.get(task)
        if task.role is not FILE:
            continue
        if judgement and not judgement.same_again:
            if judgement.recipe_only and all(dep in redone for dep in _stale_inputs(preview, task, same_again=False)):
                redone[task] = None
        elif task in preview.unknown and any(dep in redone for dep in task.file_deps()):
            redone[task] = None
    pending = list(redone)
    while pending:
        temps = [temp for temp in _stale_inputs(preview, pending.pop(), same_again=True) if temp not in redone]
        redone.update(dict.fromkeys(temps))
        pending += temps
    return list(redone)


def _stale_inputs(preview: Preview, task: Task, same_again: bool) -> list[Task]:
    return [dep for dep in task.file_deps() if dep in preview.stale and preview.stale[dep].same_again == same_again]
