"""What only some tasks need around their attempts: those with a temp, a directory input, a log or a checkpoint."""

from __future__ import annotations

import os
import re
import time
from _thread import allocate_lock
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.commands.filling import filled_path
from pwflow.frontends.workflowfile.discovery.process import language_of_suffix
from pwflow.frontends.workflowfile.freshness.writes import NAMED_LIKE_LOG, left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.frontend import CheckResult, Deferred, Fresh, TaskId, TaskSpec
from pwflow.model.paths import key_of, parents_of, show_name
from pwflow.remote.files.aside import FAILED, OLD, copy_name, free_name, make_folders, set_aside
from pwflow.remote.files.outputs import links_in
from pwflow.remote.files.stamps import is_visible, last_written
from pwflow.state.journal import LOGS
from pwflow.state.records import Output

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.building.multihost import Visibility

_MOST_HOPS = 40
_COPY = re.compile(f"(?P<output>.+?)(?P<digest>~[0-9a-f]{{8}})?({re.escape(OLD)}|{re.escape(FAILED)})[0-9]*", re.DOTALL)


class TempNodes:
    """Shows the scheduler a task with `temp=[names]` as two: the task, and then a temp that stands for those outputs.

    Only the readers of those outputs wait for the temp, so it is held, deleted and remade as any other. To remake it is
    to run the task again.
    """

    def __init__(self, loaded: LoadedWorkflow, tasks: list[Task]) -> None:
        """`tasks` is the front end's list by ids, in which each temp gets a place."""
        self._loaded = loaded
        self._temps = loaded.freshness.partial_temps
        self._tasks = tasks
        self._ids: dict[Task, TaskId] = {}
        self._may_be_remade: set[Task] = set()
        self.is_present: dict[Task, bool] = {}
        """For each task that is done, whether its temporary outputs are there."""

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Call before `specs_for` any of these."""
        makers = {maker for task in tasks for maker in self._temps.read_by(task)}.union(self._temps.asked_for())
        known = [maker for maker in makers if self._loaded.records.knows(maker.name) or os.path.exists(maker.name)]
        self._may_be_remade.update(maker for maker in known if not all(map(os.path.exists, maker.temps)))

    def specs_for(self, task: Task, spec: TaskSpec) -> list[TaskSpec]:
        """A task's other outputs are replaced when its temp is remade, so their readers then wait for that too."""
        makers = [dep for dep in task.file_deps() if dep in self._may_be_remade] if task.has_action else []
        if more := self.read_by(task) + [self._ids[maker] for maker in makers if maker in self._ids]:
            spec = spec._replace(deps=list(dict.fromkeys([*spec.deps, *more])))
        if not task.is_partly_temp:
            return [spec]
        self._ids[task] = len(self._tasks)
        self._tasks.append(task)
        kept = [key for key in task.makes if key not in task.temps]
        temp = spec._replace(id=self._ids[task], deps=[*spec.deps, spec.id], wanted=False, kept=kept)
        is_read_by_later = not self._loaded.plan.read_by_later.isdisjoint(task.temps)
        return [spec, temp._replace(temp=not is_read_by_later)]

    def read_by(self, task: Task) -> list[TaskId]:
        return [self._ids[maker] for maker in self._temps.read_by(task) if maker in self._ids]

    def targets(self) -> list[TaskId]:
        return [self._ids[maker] for maker in self._temps.asked_for() if maker in self._ids]

    def check(self, spec: TaskSpec, wanted: bool, visibility: Visibility | None) -> CheckResult | None:
        """None if this is not such a temp, or if it is gone and wanted."""
        if not spec.kept:
            return None
        task = self._tasks[spec.id]
        if not self.is_present[task]:
            return None if wanted else Fresh(False)
        unseen = visibility.before_deletion(task) if visibility else []
        return Deferred(lambda: Fresh(True), unseen) if unseen else Fresh(True)


class TempLinks:
    """Keeps a temp while a link in another task's outputs leads to it."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self._unsearched: list[tuple[Output, bool]] = []
        """Outputs that may hold links, each with whether this machine may not see it yet."""
        self._has_noted_the_rest = False
        self._lock = allocate_lock()
        self._linked_from: dict[str, str] = {}
        """For the real path that a link leads to, and each folder above it, the output that holds the link."""

    def note(self, task: Task, outputs: list[Output], is_from_other_host: bool = False) -> None:
        for path, output in zip(task.output, outputs, strict=False):
            if output.link or path[-1] == "/":
                self._unsearched.append((output, is_from_other_host and not output.link))

    def note_recorded(self, names: Iterable[str]) -> None:
        """Another run has made these tasks, which need not be in this run's plan."""
        self._unsearched.extend([(output, False) for name in names for output in self._outputs_to_search(name)])

    def unless_linked(self, task: Task, delete: Callable[[], object]) -> Callable[[], str | None]:
        """A function for a thread, which calls `delete` or returns why the temp stays."""
        record, others = self._loaded.records.success(task.makes), self._records_outside_the_plan()

        def search_and_delete() -> str | None:
            with self._lock:
                self._unsearched += [(output, False) for other in others for output in self._outputs_to_search(other)]
                while self._unsearched:
                    self._search(*self._unsearched.pop())
            for path in task.temps if task.is_partly_temp else record.made_files if record else ():
                if holder := self._linked_from.get(_real_path(path)):
                    return f"{show_name(holder)} links to it"
            delete()
            return None

        return search_and_delete

    def _records_outside_the_plan(self) -> list[str]:
        """A run for other targets never checks these tasks, but must not break their links either."""
        if self._has_noted_the_rest:
            return []
        self._has_noted_the_rest = True
        return list(self._loaded.records.done.keys() - self._loaded.plan.producers.keys())

    def _outputs_to_search(self, name: str) -> list[Output]:
        record = self._loaded.records.success([name])
        if record is None or not record.inputs:
            return []
        return [output for output in record.outputs if output.link or os.path.isdir(output.path)]

    def _search(self, output: Output, may_lag: bool) -> None:
        deadline = time.monotonic() + self._loaded.settings.file_wait * may_lag
        while time.monotonic() < deadline and not is_visible(output.path, output.size, output.mtime):
            time.sleep(0.1)
        try:
            targets = [(link, os.readlink(link)) for link in links_in(output.path)]
        except OSError:
            targets = []  # it is gone, or cannot be read
        if output.link and not targets and output.path in self._loaded.plan.producers:  # it does not show here yet
            targets = [(output.path, output.link)]
        for link, target in targets:
            for _ in range(_MOST_HOPS):  # each link of a chain is needed
                link = _real_path(os.path.join(os.path.dirname(link), target))
                for path in (link, *parents_of(link)):
                    self._linked_from.setdefault(path, output.path)
                if not os.path.islink(link):
                    break
                target = os.readlink(link)


def _real_path(path: str) -> str:
    """The path with the links among its folders followed, but not a link at its end."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


class StrayCopies:
    """Keeps the `._old_` and `._fail_` copies of outputs from a task that reads the whole folder in which they lie."""

    def __init__(self, loaded: LoadedWorkflow, say: Callable[[str], object]) -> None:
        self._loaded = loaded
        self._say = say
        self._cleared: set[str] = set()

    def clear_inputs(self, task: Task) -> None:
        """Call before an attempt starts. Raises OSError."""
        for folder in self._loaded.stat_cache.directories.intersection(task.reads) - self._cleared:
            # The working folder and those above it have no place beside them in the project.
            if os.path.basename(folder) not in ("", ".", ".."):
                self._clear(folder)
            self._cleared.add(folder)

    def _clear(self, folder: str) -> None:
        """The copies may hold what the user put there, so they are kept, in a new folder beside this one."""
        copies = []
        for top, inner, files in os.walk(folder):
            found = {name for name in inner + files if "._" in name and self._is_copy(f"{top}/{name}")}
            copies += [f"{top}/{name}" for name in found]
            inner[:] = [name for name in inner if name not in found]
        if copies:
            beside = free_name(copy_name(os.path.realpath(folder) if os.path.islink(folder) else folder, OLD))
            for copy in copies:
                make_folders(os.path.dirname(moved := beside + copy[len(folder) :]))
                os.rename(copy, moved)
            self._say(
                f"a task reads {show_name(folder)}/, so the copies set aside in it are now in {show_name(beside)}/"
            )

    def _is_copy(self, path: str) -> bool:
        """Files that are no copies of this project's outputs stay where they are, whatever their names."""
        found, plan = _COPY.fullmatch(path), self._loaded.plan
        if not found:
            return False
        key = key_of(found["output"], plan.root)
        if found["digest"]:
            return any(name.startswith(key) for name in (*self._loaded.records.done, *self._loaded.records.started))
        return self._loaded.records.knows(key) or plan.producers.get(key) is not None


def prepare_log(loaded: LoadedWorkflow, task: Task, say: Callable[[str], object]) -> None:
    """An attempt empties its log, so a file there that is not known as a log is set aside, unless it may be needed."""
    path, journal = filled_path(task, "log") or os.devnull, loaded.records.journal
    key = key_of(path, loaded.plan.root)
    if re.match(r"/(proc|dev)/(?!shm/)", key):
        return
    displaced = journal.tables[LOGS].get(key)
    found = left_state(path) if os.path.isfile(path) and os.path.getsize(path) else None
    if found and displaced in (None, found):  # the user may have moved it back
        is_input = key in loaded.plan.known.logs and not re.search(NAMED_LIKE_LOG, key)
        if is_input or language_of_suffix(key) or key in loaded.freshness.mentions.of(task).files:
            cause = f"log: {path} would empty a script, or a file that a task names"
            raise PwflowError(f"{cause}; give the log a path of its own, or remove that file", task.place)
        say(f"{path} was not known as a log, so it is now {set_aside(path)}")
        journal.put(LOGS, key, found)
    elif displaced is None:
        journal.put(LOGS, key, "new")


def prepare_checkpoint(loaded: LoadedWorkflow, task: Task, say: Callable[[str], object]) -> None:
    """Before an attempt, set aside a checkpoint that another action or other inputs have led to."""
    path, declared = str(loaded.actions.checkpoint(task)), loaded.freshness.basis(task)
    basis = declared + loaded.freshness.undeclared.basis(task)
    recorded, is_ours = loaded.records.checkpoint(task.name)
    if recorded == declared != basis:  # a record of format 1 covers only what is declared
        loaded.records.put_checkpoint(task.name, basis, is_ours)
    elif recorded != basis:
        if os.path.exists(path):
            inputs = [last_written(key) for key in task.reads if os.path.exists(key)]
            if recorded or max(inputs, default=0) > last_written(path):
                say(f"{task.name} starts anew; its checkpoint is now {set_aside(path.rstrip('/'))}")
        loaded.records.put_checkpoint(task.name, basis, ours=not os.path.exists(path))
    make_folders(os.path.dirname(path))
